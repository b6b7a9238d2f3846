"""job.py NAME [OPTIONS]: a Ray job that does what its scenario says. OPTIONS go to `ray.init`."""

import asyncio
import importlib.util
import json
import os
import socket
import sys
import time

import ray

MIB = 1 << 20
STEP_MIB, STEP_SECONDS = 8, 0.4


class Leaker:
    def __init__(self):
        self.history = []

    def pid(self):
        return os.getpid()

    def step(self, size):
        self.history.append(b"x" * size)
        return os.getpid()


class Keeper:
    def keep(self, size):
        self.kept = ray.put(b"x" * size)
        return os.getpid()


class Saver:
    """Ray puts no method into an async actor's title, so only the agent can name its calls."""

    async def save(self, size):
        staged = b"x" * size
        await asyncio.sleep(3)
        return len(staged)

    async def save_checkpoint(self, path, size):
        with open(f"{path}.new", "wb") as file:
            file.write(bytes(size))
        os.rename(f"{path}.new", path)

    async def python(self):
        return {
            "path": os.environ["PYTHONPATH"].split(":"),
            "is_customized": hasattr(sys, "is_customized"),
            "has_package": bool(importlib.util.find_spec("ray_memory_exporter")),
        }


class Job:
    def start_saver(self):
        self.saver = ray.remote(num_cpus=0)(Saver).remote()
        return ray.get(self.saver.python.remote())

    def save(self, mib):
        ray.get(self.saver.save.remote(mib * MIB))

    def save_checkpoint(self, path, mib):
        """Returns the error, if there is one."""
        try:
            return ray.get(self.saver.save_checkpoint.remote(path, mib * MIB))
        except OSError as error:
            return str(error)

    def kill(self, actor):
        ray.kill(getattr(self, actor))

    def start_keeper(self, mib):
        self.keeper = ray.remote(num_cpus=0)(Keeper).remote()
        return ray.get(self.keeper.keep.remote(mib * MIB))

    def start_leaker(self, restarts=0):
        options = {"num_cpus": 0, "max_restarts": restarts, "max_task_retries": restarts}
        self.leaker = ray.remote(**options)(Leaker).remote()
        return ray.get(self.leaker.pid.remote())

    def leak(self, mib, step_mib=STEP_MIB):
        """Returns the error that ended it early, or None."""
        for _ in range(mib // step_mib):
            try:
                ray.get(self.leaker.step.remote(step_mib * MIB))
            except ray.exceptions.RayError as error:
                return str(error)
            time.sleep(STEP_SECONDS)
        return None

    def leak_in_driver(self):
        """Ray never kills a driver, so this ends with the kernel's kill."""
        leaker = Leaker()
        while True:
            leaker.step(STEP_MIB * MIB)
            time.sleep(STEP_SECONDS)


def main(name, options="{}"):
    options = json.loads(options)
    if "address" not in options:
        small = {"include_dashboard": False, "num_cpus": 0, "object_store_memory": 80 * MIB}
        options = small | options | {"address": "local"}  # or it would join a neighbour's cluster
    ray.init(**options)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"/run/lab/{name}")
    job, stream = Job(), connection.makefile("rw", buffering=1)
    for line in stream:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(job, method)(**arguments)), file=stream, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
