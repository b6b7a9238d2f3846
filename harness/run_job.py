"""A Ray job for `run`: python run_job.py ADDRESS FOLDER SECONDS CLASS...

Each actor prints its pid at the start, and the kernel's record of its peak at the end.
"""

import os
import re
import sys
import time
from pathlib import Path

import ray

MIB = 1 << 20


class Holder:
    """It holds `wanted(seconds)` MiB."""

    def __init__(self):
        self.held, self.began = [], time.monotonic()

    def step(self):
        wanted = int(self.wanted(time.monotonic() - self.began))
        del self.held[wanted:]
        self.held += [b"x" * MIB for _ in range(wanted - len(self.held))]

    def pid(self):
        return os.getpid()

    def peak(self):
        """Without mapped files and the object store, which are not a process's own."""
        status = Path("/proc/self/status").read_text()
        size = {name: int(kib) << 10 for name, kib in re.findall(r"(\w+):\s+(\d+) kB", status)}
        return size["VmHWM"] - size["RssFile"] - size["RssShmem"]


class Leaker(Holder):
    def wanted(self, seconds):
        return 3 * seconds


class SlowLeaker(Holder):
    def wanted(self, seconds):
        return seconds


class FastLeaker(Holder):
    def wanted(self, seconds):
        return min(80 * seconds, 2000)


class Sawtooth(Holder):
    def wanted(self, seconds):
        return 6 * (seconds % 25)


class Loader(Holder):
    def wanted(self, seconds):
        return min(10 * seconds, 250)


class Spiker(Holder):
    """Its peak lasts a fraction of a second."""

    def wanted(self, seconds):
        if not self.held:
            b"x" * (300 * MIB)
        return 20


class Sender(Holder):
    def step(self):
        return b"x" * (4 * MIB)


class Crasher(Holder):
    def wanted(self, seconds):
        return os.abort() if seconds > 3 else 1


def main(address, folder, seconds, *names):
    own = {"num_cpus": 1, "object_store_memory": 100 * MIB, "_temp_dir": folder}
    ray.init(address, **own | {"include_dashboard": False} if address == "local" else {})
    actors = [(n, ray.remote(globals()[n]).options(num_cpus=0).remote()) for n in names]
    for name, actor in actors:
        print(f"{name} has pid {ray.get(actor.pid.remote())}")
    print("WARNING | Token overflow detected at step 1")
    end = time.monotonic() + float(seconds)
    while time.monotonic() < end:
        ray.get([actor.step.remote() for _, actor in actors])
        time.sleep(0.25)
    for name, actor in actors:
        print(f"{name} peaked at {ray.get(actor.peak.remote())}")


if __name__ == "__main__":
    main(*sys.argv[1:])
