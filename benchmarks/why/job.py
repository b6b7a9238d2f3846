"""The job's side: runs the cases as Ray actors, a few at a time, and asks `why` about each.

A case is a class with a `step`. A line that counts as its first site ends with `# site: NAME`.
"""

import importlib
import json
import os
import subprocess
import sys
import threading
import time

import ray

CASES = {}
_WARM_UP_SECONDS = 5


def case(kind, holder=None, pause=0.1):
    """`holder` is the end of the first holder's path, or a tuple of ends that are all right."""

    def register(cls):
        CASES[cls.__name__] = cls, pause, {"kind": kind, "holder": holder}
        return cls

    return register


def _drive(actor, arguments, pause, done):
    while not done.wait(pause):
        ray.get(actor.step.remote(*arguments()))


def _ask_at_once(names, why, modules):
    def load(_):  # Nested, so that Ray sends it by value.
        for name in modules:
            importlib.import_module(name)
        return os.getpid()

    done, actors, threads = threading.Event(), {}, []
    for name in names:
        actors[name] = ray.remote(num_cpus=0)(CASES[name][0]).remote()
    pids = ray.get([actor.__ray_call__.remote(load) for actor in actors.values()])
    for name, actor in actors.items():
        cls, pause, _ = CASES[name]
        arguments = getattr(cls, "arguments", tuple)
        ray.get(actor.step.remote(*arguments()))
        threads.append(threading.Thread(target=_drive, args=(actor, arguments, pause, done)))
    for thread in threads:
        thread.start()
    time.sleep(_WARM_UP_SECONDS)
    askers = {
        name: subprocess.Popen([*why, str(pid)], stdout=subprocess.PIPE)
        for name, pid in zip(names, pids, strict=True)
    }
    for name, asker in askers.items():
        found = json.loads(asker.communicate()[0] or "null")
        print("RESULT", json.dumps({"case": name, "truth": CASES[name][2], "found": found}))
    done.set()
    for thread in threads:
        thread.join()
    for actor in actors.values():
        ray.kill(actor)


def main():
    options = json.loads(sys.argv[1])
    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=1 << 30, **options["ray"])
    names, at_once = options["cases"] or list(CASES), options["at_once"]
    for start in range(0, len(names), at_once):
        _ask_at_once(names[start : start + at_once], options["why"], options["load"])
