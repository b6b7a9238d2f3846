"""Does the exporter slow a real Ray job? One job, timed in turns with it running and stopped.

python -m benchmarks.slowdown [PAIRS]
"""

import signal
import statistics
import sys
import threading
import time

from harness.cluster import Cluster
from harness.exporter import Exporter
from harness.sandbox import Sandbox

# Eight actors that compute, allocate, log and pass objects, and keep every core busy.
JOB = """
@ray.remote(num_cpus=0)
class Env:
    def step(self, number):
        frames = bytes(bytearray(b"x") * (4 * MIB))
        print(f"step {number} reward {sum(each * each for each in range(100_000))}")
        return frames
envs = [Env.remote() for _ in range(8)]
def steps_a_second(seconds):
    start, steps = time.monotonic(), 0
    while time.monotonic() - start < seconds:
        ray.get([env.step.remote(steps) for env in envs])
        steps += 1
    return steps / (time.monotonic() - start)
"""
INTERVAL = 15


def main(pairs):
    with Sandbox() as sandbox:
        cluster = Cluster(sandbox, object_store_memory=300 << 20, log_to_driver=False)
        cluster.run(f"{JOB}\nsteps_a_second(10)")
        exporter, rates = Exporter(sandbox), {True: [], False: []}
        for turn in range(2 * pairs):
            watched = turn % 4 in (1, 2)  # off, on, on, off: a steady drift cancels
            exporter.process.kill(signal.SIGCONT if watched else signal.SIGSTOP)
            time.sleep(1)
            if watched:
                threading.Timer(INTERVAL / 2, sandbox.http, (exporter.port, "/metrics")).start()
            rates[watched].append(cluster.run(f"steps_a_second({INTERVAL})"))
    changes = [on / off - 1 for on, off in zip(rates[True], rates[False], strict=True)]
    error = statistics.stdev(changes) / pairs**0.5
    noise = statistics.stdev(rates[False]) / statistics.mean(rates[False])
    print(
        f"Throughput with the exporter: {statistics.mean(changes):+.1%}, standard error "
        f"{error:.1%} over {pairs} pairs of {INTERVAL} s. Runs without it vary by {noise:.1%}."
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 8)
