"""python observing_job.py [FOLDER]: runs ordinary programs, and prints what each observed.

They run as the job's children and then, given a folder for Ray, as an actor's.
"""

import json
import os
import subprocess
import sys

PROGRAMS = {
    "address space": "print(int(open('/proc/self/statm').read().split()[0]) * 4096 >> 20)",
    "threads and descriptors": """
import os, sys, threading
print(len(os.listdir('/proc/self/task')), threading.active_count(), len(sys._current_frames()))
print(sorted(os.listdir('/proc/self/fd')))
""",
    "modules, paths and hooks": """
import sys
print(sorted(sys.modules), sorted(vars(sys)), sys.path, sorted(sys.path_importer_cache))
print(len(sys.path_hooks), sys.gettrace(), sys.getprofile(), sys.excepthook is sys.__excepthook__)
import atexit, gc, warnings
print(atexit._ncallbacks(), gc.isenabled(), gc.callbacks, warnings.filters, sys.getswitchinterval())
""",
    "signals": """
import signal
print([signal.getsignal(n) for n in range(1, 32)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
print(signal.set_wakeup_fd(-1))
""",
    "under a limit on address space": """
import resource
resource.setrlimit(resource.RLIMIT_AS, (256 << 20, 256 << 20))
print(len(bytes(200 << 20)))
""",
    "a fork's warnings": """
import os, warnings
os.waitpid(os.fork() or os._exit(len(os.listdir('/proc/self/task'))), 0)
print(warnings.filters)
""",
    "a thread that forks": """
import os, sys, threading
threading.Thread(target=lambda: print(os.waitpid(os.fork() or sys.exit(), 0)[1])).start()
""",
    "a user namespace": """
import ctypes
print(ctypes.CDLL(None, use_errno=True).unshare(0x10000000), ctypes.get_errno())
""",
    "a subinterpreter": """
import sys
interpreters = __import__('_interpreters' if sys.version_info >= (3, 13) else '_xxsubinterpreters')
interpreters.destroy(interpreters.create())
print('closed')
""",
    "an exception": "import json; json.loads('{')",
    "an import that fails": "import missing_module",
    "an import of Ray that fails": "import sys; sys.modules['msgpack'] = None; import ray",
    "a reload": "import importlib, json, site; importlib.reload(json); print(json.__loader__.name)",
    "an exit status": "import sys; sys.exit(3)",
    "Ctrl-C": "raise KeyboardInterrupt",
    "Ray, unconnected": """
import os, ray, sys
print(len(sys._current_frames()), len(os.listdir('/proc/self/fd')))
""",
}


def observe():
    found = {}
    for name, code in PROGRAMS.items():
        command = sys.executable, "-Wdefault", "-c", code
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        found[name] = done.returncode, done.stdout, done.stderr
    return found


def agents_sockets():
    """How many of this process's descriptors are an agent's."""
    with open("/proc/net/unix") as table:
        inodes = {f"socket:[{line.split()[6]}]" for line in table if "ray-memory-agent" in line}
    links = (os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))
    return sum(os.path.basename(link) in inodes for link in links)


class Actor:
    def observe(self):
        found = observe()
        child = os.fork() or os._exit(10 * len(os.listdir("/proc/self/task")) + agents_sockets())
        found["a fork of the actor"] = os.waitpid(child, 0)[1] >> 8
        return found, agents_sockets()


def main(folder=None):
    of_job = observe()
    if not folder:
        return print("OBSERVED", json.dumps({"job": of_job}))
    import ray

    before = agents_sockets()
    ray.init(num_cpus=1, object_store_memory=100 << 20, include_dashboard=False, _temp_dir=folder)
    actor = ray.remote(Actor).remote()
    of_actor, in_actor = ray.get(actor.observe.remote())
    agents = [before, agents_sockets(), in_actor]
    return print("OBSERVED", json.dumps({"job": of_job, "actor": of_actor, "agents": agents}))


main(*sys.argv[1:])
