"""Does the exporter itself leak? Heavy churn of synthetic workers, classes and raylets.

python -m benchmarks.soak [MINUTES]
"""

import collections
import itertools
import sys
import time

from benchmarks.meter import MB, Meter
from harness.exporter import Exporter
from harness.nvml import GIB, Device, NvmlStandIn
from harness.sandbox import Sandbox
from harness.synthetic import OVERFLOW, SyntheticRaylet, append

STEADY, BATCH, BATCHES_ALIVE = 200, 20, 10


def restart_second_cluster(sandbox, before):
    if before:
        raylet, workers = before
        raylet.remove(workers)
        append(raylet.logs / "raylet.out", b"received SIGTERM\n")
        raylet.process.kill()
    raylet = SyntheticRaylet(sandbox)
    return raylet, raylet.add(10)


def main(minutes):
    with Sandbox() as sandbox:
        gpus, raylet = NvmlStandIn(sandbox.dir), SyntheticRaylet(sandbox)
        raylet.add(STEADY, "Steady", busy=True)
        exporter = Exporter(sandbox, env=gpus.env)
        meter, alive, second = Meter(exporter.process), collections.deque(), None
        print("| Minute | Workers started | Resident MB | Helper MB | Descriptors | Series |")
        print("|--:" * 6 + "|")
        start, started = time.monotonic(), 0
        for second_number in itertools.count():
            time.sleep(max(0, start + second_number - time.monotonic()))
            # Classes keep changing too, so the group table runs at its cap.
            alive.append(raylet.add(BATCH, f"Class{second_number}"))
            started += BATCH
            for worker in alive[-1]:
                append(worker.err, OVERFLOW)
            gpus.set(Device("GPU-a", GIB, {alive[-1][0].pid: GIB}))
            if len(alive) > BATCHES_ALIVE:
                raylet.remove(alive.popleft())
            if second_number % 60 == 0:
                second = restart_second_cluster(sandbox, second)
            if second_number % 5 == 0:
                series = len(exporter.scrape().samples)
            if second_number % 15 == 0:
                exporter.report()
            if second_number % (minutes * 6) == 0:
                own, helper = meter.resident()
                print(
                    f"| {second_number / 60:.0f} | {started:,} | {own / MB:.1f} "
                    f"| {helper / MB:.1f} | {meter.descriptors()} | {series:,} |",
                    flush=True,
                )
            if second_number == minutes * 60:
                break
        time.sleep(5)
        counted = exporter.scrape().value("events_total", event="token_overflow")
        print(f"\n{counted:,.0f} of {started:,} overflow lines were counted.")
        return counted != started


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 30))
