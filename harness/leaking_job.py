"""A Ray job for the guard's trials: a trainer whose state must last, and Envs that take memory.

Its one argument is JSON, as guard_trial.py makes it. Its last line of output is its result.
"""

import gc
import json
import os
import subprocess
import sys
import time

import psutil
import ray

MIB = 1 << 20
ACTIVATIONS = 20 * MIB
OUTSIDER = """
import sys, time
held = []
for _ in range(int(sys.argv[1]) // int(sys.argv[2])):
    held.append(b"x" * int(sys.argv[2]))
    time.sleep(0.1)
time.sleep(3)
"""


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self):
        self.weights, self.steps = b"w" * (100 * MIB), 0

    def step(self):
        self.steps += 1
        self.activations = b"a" * ACTIVATIONS if self.steps % 30 < 10 else None
        return self.steps


@ray.remote(num_cpus=0)
class Env:
    def __init__(self, argument=None):
        self.held = []
        gc.disable()

    def share(self):
        return ray.put(b"x" * MIB)

    def load(self, size, seconds):
        for _ in range(size // MIB):
            self.held.append(b"x" * MIB)
            time.sleep(seconds * MIB / size)

    def step(self, size, as_garbage=False, is_full=False):
        block = [b"x" * size]
        if as_garbage:
            block.append(block)
        elif is_full:
            self.held.clear()
        else:
            self.held.append(block)
        return os.getpid()


def usage(meter):
    if meter == "container":
        with open("/sys/fs/cgroup/memory.current") as file:
            return int(file.read())
    sizes = [each.memory_info() for each in (psutil.Process(), *psutil.Process().children(True))]
    return sum(size.rss - size.shared for size in sizes)


def main(shape, rate, actors, restartable, threshold, limit, meter, rooms, temp_dir, load=0):
    ray.init(num_cpus=1, object_store_memory=80 * MIB, include_dashboard=False, _temp_dir=temp_dir)
    options = {"max_restarts": -1, "max_task_retries": -1} if restartable else {}
    argument = b"x" * 200_000 if shape == "large_argument" else None
    envs = [Env.options(**options).remote(argument) for _ in range(actors)]
    ray.get([env.step.remote(0) for env in envs])
    # Ray's killer takes the newest restartable worker first, and so would wipe this one's state.
    trainer = Trainer.options(max_restarts=-1, max_task_retries=-1).remote()
    steps = ray.get(trainer.step.remote())
    room = threshold - usage(meter)
    print(json.dumps({"room": room}), flush=True)

    if shape == "load":  # in one first call, to 93% of the limit or else by the given size
        size = load or int(0.93 * limit) - usage(meter)
        ray.get(envs[0].load.remote(size, size / rate))
        print(f"loaded to {usage(meter) / limit:.1%}", flush=True)
        time.sleep(5)
        return
    shared = ray.get(envs[0].share.remote()) if shape == "shared_object" else None

    period = min(0.1, 10 * MIB * actors / rate) * (2 if actors > 1 else 1)
    size = int(rate * period / actors)
    count = int(rooms * room / actors / size)
    if shape == "outsider":  # It stops just short of the threshold, while the Env grows a little.
        subprocess.Popen([sys.executable, "-c", OUTSIDER, str(int(0.9 * room)), str(size)])
        size //= 12
    lives, working, due = {}, 0.0, time.monotonic()
    for _ in range(count):
        # By the meter, since Ray's own processes can still be starting and growing.
        spike = 0 if steps % 30 < 10 else ACTIVATIONS
        is_full = shape == "sawtooth" and usage(meter) + spike + size > 0.9 * limit
        calls = [env.step.remote(size, shape == "garbage", is_full) for env in envs]
        steps += 1
        assert ray.get(trainer.step.remote()) == steps, "the trainer lost its state"
        for pid in ray.get(calls):
            lives[pid] = lives.get(pid, 0) + size
        started, due = due, max(due + period, time.monotonic())
        working += due - started if due - started < 0.5 else period  # Restarts do not count.
        time.sleep(max(0, due - time.monotonic()))
    if shared:
        ray.get(shared)
    reached = count * size * actors / working
    print(json.dumps({"room": room, "lives": list(lives.values()), "rate": reached}), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
