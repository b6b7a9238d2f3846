"""A job for `TwoNodes`: python two_node_job.py SECONDS CLASS@NODE...

Each actor prints a line with its pid, and the job's last line is its result.
"""

import os
import sys
import time

import ray

MIB = 1 << 20


class Steady:
    mib_per_second = 0

    def __init__(self):
        self.held, self.began = [], time.monotonic()

    def step(self, number):
        while len(self.held) < min(2000, self.mib_per_second * (time.monotonic() - self.began)):
            self.held.append(b"x" * MIB)  # the leak
        return number * number

    def pid(self):
        return os.getpid()


class Other(Steady):
    pass


class Leaker(Steady):
    mib_per_second = 4


class FastLeaker(Steady):
    mib_per_second = 80


def main(seconds, *places):
    ray.init()
    actors = []
    for name, node in (each.split("@") for each in places):
        actor = ray.remote(num_cpus=0, resources={node: 1})(globals()[name]).remote()
        print(f"{name} has pid {ray.get(actor.pid.remote())} at {time.time()}", flush=True)
        actors.append(actor)
    total = 0
    for number in range(int(4 * float(seconds))):
        total += sum(ray.get([actor.step.remote(number) for actor in actors]))
        time.sleep(0.25)
    print(f"RESULT {total}")


if __name__ == "__main__":
    main(*sys.argv[1:])
