# What `explain --json` says of each file in incidents/.
commit_limit: {cause: commit_limit, culprit_pid: null, victim_pid: 7, victims: [7], also: []}
disk_full: {cause: disk, culprit_pid: null, victim_pid: null, victims: [], also: []}
disk_full_warning: {cause: none, culprit_pid: null, victim_pid: null, victims: [], also: [disk]}
gpu_oom: {cause: gpu_memory, culprit_pid: null, victim_pid: 7, victims: [7], also: [token_overflow]}
kernel_oom_kill: {cause: host_memory, culprit_pid: 7, victim_pid: 7, victims: [7], also: []}
ray_oom_kill: {cause: host_memory, culprit_pid: 9, victim_pid: 9, victims: [9, 555], also: []}
raylet_gone: {cause: node_died, culprit_pid: null, victim_pid: 196, victims: [196], also: []}
worker_crash: {cause: worker_died, culprit_pid: null, victim_pid: 196, victims: [196], also: []}
