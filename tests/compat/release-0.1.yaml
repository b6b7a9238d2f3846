# What release 0.1.0 offered. test_release_0_1.py holds it against the code.
flags:
  ? ''
  : [--collector.disk, --collector.gpu, --collector.logs, --collector.memory, --collector.object_store,
    --collector.owned_objects, --collector.processes, --config.file, --help, --incidents.directory,
    --log.level, --max-processes, --no-collector.disk, --no-collector.gpu, --no-collector.logs, --no-collector.memory,
    --no-collector.object_store, --no-collector.owned_objects, --no-collector.processes, --path.procfs,
    --path.sysfs, --ray.address, --ray.token-file, --version, --web.config.file, --web.listen-address]
  status: [--collector.disk, --collector.gpu, --collector.logs, --collector.memory, --collector.object_store,
    --collector.owned_objects, --collector.processes, --config.file, --help, --incidents.directory,
    --json, --max-processes, --no-collector.disk, --no-collector.gpu, --no-collector.logs, --no-collector.memory,
    --no-collector.object_store, --no-collector.owned_objects, --no-collector.processes, --path.procfs,
    --path.sysfs, --ray.address, --ray.token-file]
  explain: [--help, --json]
  demo: [--duration, --help, --slack-webhook-file]
  bundle: [--grafana-url, --help, --prometheus-url, --runbook-url, --slack-webhook-file, --threshold]
config:
  patterns:
  - {event: token_overflow, regex: episode cut at \d+ tokens}
  - {event: reward_timeout, regex: reward function timed out}
  log_files:
  - {path: /var/log/train.log, group: train.log}
  - {path: /runs/*/driver.log, group: drivers}
  spill_directories: [/mnt/nvme1/spill]
  disk_threshold: 0.9
tls_keys: [cert_file, key_file, client_ca_file, cert, key, client_ca, client_auth_type, client_allowed_sans,
  min_version, max_version, cipher_suites, prefer_server_cipher_suites, curve_preferences]
routes: {/: text/html; charset=utf-8, /metrics: text/plain; version=0.0.4; charset=utf-8, /status.json: application/json,
  /-/healthy: text/plain; charset=utf-8, /runbooks/RayDiskCritical.md: text/plain; charset=utf-8,
  /runbooks/RayDiskRunningOut.md: text/plain; charset=utf-8, /runbooks/RayGpuMemoryHigh.md: text/plain;
    charset=utf-8, /runbooks/RayGpuMemoryLeak.md: text/plain; charset=utf-8, /runbooks/RayGroupMemoryLeak.md: text/plain;
    charset=utf-8, /runbooks/RayKernelOomKill.md: text/plain; charset=utf-8, /runbooks/RayMemoryCritical.md: text/plain;
    charset=utf-8, /runbooks/RayMemoryExporterBlind.md: text/plain; charset=utf-8, /runbooks/RayMemoryExporterDown.md: text/plain;
    charset=utf-8, /runbooks/RayMemoryHigh.md: text/plain; charset=utf-8, /runbooks/RayMemoryRunningOut.md: text/plain;
    charset=utf-8, /runbooks/RayObjectStoreFull.md: text/plain; charset=utf-8, /runbooks/RayObjectStoreSpilling.md: text/plain;
    charset=utf-8, /runbooks/RayOomKill.md: text/plain; charset=utf-8, /runbooks/RayProcessMemoryLeak.md: text/plain;
    charset=utf-8, /runbooks/RayTokenClipRatioHigh.md: text/plain; charset=utf-8, /runbooks/RayTokenOverflowRateHigh.md: text/plain;
    charset=utf-8, /runbooks/RayWorkerCrash.md: text/plain; charset=utf-8, /runbooks/RayletGone.md: text/plain;
    charset=utf-8}
metrics:
  raymem_scope_info: [gauge, hostname, ray_namespace, ray_pod, scope]
  raymem_memory_used_bytes: [gauge, scope]
  raymem_memory_peak_bytes: [gauge, scope]
  raymem_memory_limit_bytes: [gauge, scope]
  raymem_memory_kill_threshold_bytes: [gauge, scope]
  raymem_group_memory_bytes: [gauge, group, ray_session, role, scope]
  raymem_group_processes: [gauge, group, ray_session, role, scope]
  raymem_group_start_timestamp_seconds: [gauge, group, ray_session, role, scope]
  raymem_group_gpu_memory_bytes: [gauge, gpu, group, ray_session, role, scope, uuid]
  raymem_group_token_overflows_total: [counter, group, ray_session, role, scope]
  raymem_group_token_clip_ratio: [gauge, group, ray_session, role, scope, sequence]
  raymem_omitted_groups: [gauge, scope]
  raymem_process_memory_bytes: [gauge, actor_id, group, node_id, pid, ray_session, role, scope]
  raymem_process_children_memory_bytes: [gauge, actor_id, group, node_id, pid, ray_session, role,
    scope]
  raymem_process_memory_peak_bytes: [gauge, actor_id, group, node_id, pid, ray_session, role, scope]
  raymem_process_start_timestamp_seconds: [gauge, actor_id, group, node_id, pid, ray_session, role,
    scope]
  raymem_process_info: [gauge, actor_id, actor_name, group, node_id, pid, rank, ray_job, ray_session,
    role, scope]
  raymem_process_gpu_memory_bytes: [gauge, actor_id, gpu, group, node_id, pid, ray_session, role,
    scope, uuid]
  raymem_process_object_store_bytes: [gauge, actor_id, group, location, node_id, pid, ray_session,
    role, scope]
  raymem_process_token_overflows_total: [counter, actor_id, group, node_id, pid, ray_session, role,
    scope]
  raymem_omitted_processes: [gauge, scope]
  raymem_gpu_info: [gauge, driver_version, gpu, model, uuid]
  raymem_gpu_memory_used_bytes: [gauge, gpu, uuid]
  raymem_gpu_memory_capacity_bytes: [gauge, gpu, uuid]
  raymem_raylet_up: [gauge, node_id, ray_session, scope]
  raymem_object_store_used_bytes: [gauge, node_id, ray_session, scope]
  raymem_object_store_capacity_bytes: [gauge, node_id, ray_session, scope]
  raymem_spill_bytes: [gauge, device, node_id, ray_session, scope]
  raymem_disk_info: [gauge, device, path, purpose]
  raymem_disk_available_bytes: [gauge, device]
  raymem_disk_capacity_bytes: [gauge, device]
  raymem_disk_threshold_ratio: [gauge, device]
  raymem_events_total: [counter, event, scope]
  raymem_last_event_timestamp_seconds: [gauge, event, scope]
  raymem_log_read_bytes_total: [counter]
  raymem_log_lag_bytes: [gauge]
  raymem_collector_success: [gauge, collector]
  raymem_collector_duration_seconds: [gauge, collector]
  raymem_collector_last_success_timestamp_seconds: [gauge, collector]
  raymem_blind_spot_info: [gauge, collector, reason]
  raymem_build_info: [gauge, version]
alerts:
  RayProcessMemoryLeak: [warning, actor_id, group, node_id, pid, ray_session, role, scope]
  RayGroupMemoryLeak: [warning, group, ray_session, role, scope]
  RayMemoryRunningOut: [warning, scope]
  RayMemoryCritical: [critical, scope]
  RayMemoryHigh: [warning, scope]
  RayDiskCritical: [critical, device]
  RayDiskRunningOut: [warning, device]
  RayGpuMemoryLeak: [warning, actor_id, gpu, group, node_id, pid, ray_session, role, scope, uuid]
  RayGpuMemoryHigh: [warning, gpu, uuid]
  RayObjectStoreFull: [warning, node_id, ray_session, scope]
  RayObjectStoreSpilling: [warning, device, node_id, ray_session, scope]
  RayTokenOverflowRateHigh: [warning, group, ray_session, role, scope]
  RayTokenClipRatioHigh: [info, group, ray_session, role, scope, sequence]
  RayOomKill: [critical, scope]
  RayKernelOomKill: [critical, scope]
  RayWorkerCrash: [warning, scope]
  RayletGone: [critical, node_id, ray_session, scope]
  RayMemoryExporterDown: [warning]
  RayMemoryExporterBlind: [warning, collector]
annotations: [dashboard_url, description, runbook_url, summary]
thresholds: {memory_critical_ratio: 0.95, memory_high_margin_ratio: 0.05, leak_normal_climb_seconds: 1200,
  leak_horizon_seconds: 172800, leak_least_rise_ratio: 0.005, leak_hold_seconds: 21600, gpu_high_ratio: 0.97,
  gpu_high_for_seconds: 300, gpu_horizon_seconds: 86400, disk_critical_ratio: 0.95, disk_critical_for_seconds: 60,
  disk_horizon_seconds: 86400, object_store_full_ratio: 0.95, object_store_for_seconds: 600, spill_bytes_per_second: 20971520,
  token_overflows_per_minute: 1, token_window_seconds: 900, token_clip_ratio: 0.2, event_seconds: 900,
  shutdown_seconds: 180, exporter_for_seconds: 600, scrape_gap_seconds: 300, resolve_seconds: 900}
bundle_files: [alertmanager.yml, dashboards/actor.json, dashboards/fleet.json, dashboards/node.json,
  provisioning/dashboards/ray-memory.yml, provisioning/datasources/ray-memory.yml, ray-memory.rules.yml,
  slack.tmpl]
dashboards:
  raymem-actor: [datasource, job, ray_io_cluster, instance, scope, group, pid]
  raymem-fleet: [datasource, job, ray_io_cluster, instance]
  raymem-node: [datasource, job, ray_io_cluster, instance, scope, gpu]
status_json: ['blind_spots[].cause=str', 'blind_spots[].collector=str', 'blind_spots[].failure=bool',
  'blind_spots[].mend=str', 'blind_spots[].reason=str', collectors.logs=bool, 'disks[].available_bytes=number',
  'disks[].capacity_bytes=number', 'disks[].device=str', 'disks[].paths[].path=str', 'disks[].paths[].purpose=str',
  'disks[].threshold_ratio=number', 'events[].count=number', 'events[].event=str', 'events[].group=str',
  'events[].node_id=str', 'events[].pids[]=number', 'events[].ray_session=str', 'events[].scope=str',
  'events[].time=number', 'gpus[].capacity_bytes=number', 'gpus[].driver_version=str', 'gpus[].gpu=str',
  'gpus[].model=str', 'gpus[].used_bytes=number', 'gpus[].uuid=str', 'groups[].gpu_memory[].bytes=number',
  'groups[].gpu_memory[].gpu=str', 'groups[].gpu_memory[].uuid=str', 'groups[].group=str', 'groups[].growth_bytes_per_second=number',
  'groups[].history_bytes[]=number', 'groups[].memory_bytes=number', 'groups[].processes=number',
  'groups[].ray_session=str', 'groups[].role=str', 'groups[].scope=str', 'groups[].token_overflows=number',
  'history_times[]=number', hostname=str, 'processes[].actor_id=str', 'processes[].actor_name=str',
  'processes[].gpu_memory[].bytes=number', 'processes[].gpu_memory[].gpu=str', 'processes[].gpu_memory[].uuid=str',
  'processes[].group=str', 'processes[].growth_bytes_per_second=number', 'processes[].history_bytes[]=number',
  'processes[].memory_bytes=number', 'processes[].node_id=str', 'processes[].owned_object_bytes.spilled=number',
  'processes[].peak_bytes=number', 'processes[].pid=number', 'processes[].rank=str', 'processes[].ray_job=str',
  'processes[].ray_session=str', 'processes[].role=str', 'processes[].scope=str', 'processes[].start_time=number',
  'processes[].token_overflows=number', 'raylets[].node_id=str', 'raylets[].object_store_capacity_bytes=number',
  'raylets[].object_store_used_bytes=number', 'raylets[].ray_session=str', 'raylets[].scope=str',
  'raylets[].spill_bytes.x=number', 'raylets[].up=bool', 'scopes[].growth_bytes_per_second=number',
  'scopes[].history_bytes[]=number', 'scopes[].kill_threshold_bytes=number', 'scopes[].limit_bytes=number',
  'scopes[].omitted_groups=number', 'scopes[].omitted_processes=number', 'scopes[].peak_bytes=number',
  'scopes[].ray_namespace=str', 'scopes[].ray_pod=str', 'scopes[].scope=str', 'scopes[].used_bytes=number',
  time=number, version=str]
explain_json: ['[].also[]=str', '[].cause=str', '[].culprit_pid=number', '[].victim_pid=number', '[].victims[]=number']
incidents:
  commit_limit:
    cause: commit_limit
    culprit_pid: null
    victim_pid: 7
    victims: [7]
    also: []
  disk_full:
    cause: disk
    culprit_pid: null
    victim_pid: null
    victims: []
    also: []
  disk_full_warning:
    cause: none
    culprit_pid: null
    victim_pid: null
    victims: []
    also: [disk]
  gpu_oom:
    cause: gpu_memory
    culprit_pid: null
    victim_pid: 7
    victims: [7]
    also: [token_overflow]
  kernel_oom_kill:
    cause: host_memory
    culprit_pid: 7
    victim_pid: 7
    victims: [7]
    also: []
  ray_oom_kill:
    cause: host_memory
    culprit_pid: 9
    victim_pid: 9
    victims: [9, 555]
    also: []
  raylet_gone:
    cause: node_died
    culprit_pid: null
    victim_pid: 196
    victims: [196]
    also: []
  worker_crash:
    cause: worker_died
    culprit_pid: null
    victim_pid: 196
    victims: [196]
    also: []
functions:
  ray_memory_exporter.cli:main: [arguments]
  ray_memory_exporter.rules:render: [thresholds, grafana_url, runbook_url]
  ray_memory_exporter.bundle:write: [directory, settings]
  ray_memory_exporter.bundle:Settings: [thresholds, timings, grafana_url, prometheus_url, runbook_url,
    webhook_file]
  ray_memory_exporter.bundle:alertmanager_files: [webhook_file, timings]
