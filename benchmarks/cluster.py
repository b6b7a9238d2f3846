"""What `run` costs a submitted job: python -m benchmarks.cluster [NODES [SECONDS [ROUNDS]]]

It needs root, and takes about seven minutes.
"""

import contextlib
import os
import re
import statistics
import sys
import time

from harness.run import Run
from harness.sandbox import ROOT
from harness.two_nodes import DASHBOARD, TwoNodes

SUBMIT = "ray", "job", "submit", f"--address={DASHBOARD}", "--", "python"


def seconds_to_start(nodes, is_watched):
    """From the command to the first answer of an actor on the far node."""
    command, began = (*SUBMIT, ROOT / "harness/two_node_job.py", 0, "Steady@far"), time.time()
    process = Run(nodes.laptop, command).process if is_watched else nodes.laptop.start(*command)
    assert process.wait(120) == 0, process.output
    time.sleep(4)  # until the nodes are at rest again
    return float(re.search(r"has pid \d+ at ([\d.]+)", process.output)[1]) - began


def usage(machine):
    """Returns the CPU seconds, and the proportional resident bytes, of all our processes."""
    seconds = size = 0
    for process in machine.path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, TypeError):
            if (process / "comm").read_text() == "memory-exporter\n":
                ticks = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
                seconds += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
                size += int(re.search(r"Pss:\s+(\d+)", (process / "smaps_rollup").read_text())[1])
    return seconds, size << 10


def main(count=100, seconds=200, rounds=5):
    with TwoNodes() as nodes:
        seconds_to_start(nodes, False)  # Ray's own first job is slower.
        pairs = [[seconds_to_start(nodes, each) for each in (False, True)] for _ in range(rounds)]
        plain, watched = map(statistics.median, zip(*pairs, strict=True))
        first = pairs[0][1] - pairs[0][0]
        print(f"Start: {plain:.1f} s; under run {watched - plain:+.1f}, at first {first:+.1f}")

        job = ROOT / "benchmarks/workloads/simulated_nodes.py"
        run = Run(nodes.laptop, (*SUBMIT, job, count, seconds))
        run.wait_for("ALL NODES REPORT")
        machines = {"submitter": nodes.laptop, "driver's node": nodes.head, "far node": nodes.far}
        began, before = time.time(), {name: usage(each) for name, each in machines.items()}
        print(run.wait_for(r"LAST UPDATES.*", 2 * seconds)[0])
        ended = time.time()
        for name, machine in machines.items():
            cpu, size = usage(machine)
            assert size, f"no watcher runs on the {name}"
            share = (cpu - before[name][0]) / (ended - began)
            print(f"On the {name}: {share:.1%} of a core, {size / 1e6:.0f} MB")
        run.wait_for("THE JOB ENDS")
        ended, largest = time.time(), 0
        while run.process.poll() is None:
            largest = max(largest, usage(nodes.laptop)[1])
            time.sleep(0.1)
        assert (run.wait(), len(run.report["nodes"])) == (0, count + 2), run.process.output
        print(f"The report took {time.time() - ended:.1f} s more, and {largest / 1e6:.0f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
