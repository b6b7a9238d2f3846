"""How fast `top` shows 100 nodes, and how often it asks each: python -m benchmarks.top

The nodes are stand-ins in this process, each with the report of 250 actors. Five more hang.
"""

import gzip
import json
import statistics
import subprocess
import time
from itertools import pairwise

from harness.exporter import COMMAND
from harness.stand_in_nodes import StandInNodes
from harness.status_reports import ReportedNode, climbing, steady
from harness.tmux import Tmux

NODES, HUNG, CHANGES = 100, 5, 5


def seconds_in_a_pipe(addresses):
    started = time.monotonic()
    printed = subprocess.run([*COMMAND, "top", *addresses], capture_output=True, check=True).stdout
    assert f"{NODES} ok".encode() in printed
    return time.monotonic() - started


def main():
    crowd = [(f"Class{number % 20}", steady(0.1)) for number in range(249)]
    well, leaking = (
        ReportedNode([*crowd, ("Env", size)]) for size in (steady(9), climbing(60, 45))
    )
    briefs = [node.report(brief=True) for node in (well, leaking)]
    for name, report in (("brief", briefs[1]), ("whole", leaking.report())):
        body = json.dumps(report, separators=(",", ":")).encode()
        print(f"{name} report: {len(body):,} bytes, {len(gzip.compress(body, 1)):,} compressed")
    with StandInNodes() as stand_ins:
        nodes = [stand_ins.add(briefs[0]) for _ in range(NODES)]
        addresses, hung = [n.address for n in nodes], [stand_ins.hung() for _ in range(HUNG)]
        print(f"in a pipe, start to end: {seconds_in_a_pipe(addresses):.2f} s")
        print(f"the same beside {HUNG} hung nodes: {seconds_in_a_pipe(addresses + hung):.2f} s")
        started, delays = time.monotonic(), []
        with Tmux(*COMMAND, "top", *hung, *addresses, columns=200, rows=60) as top:
            top.until(f"{NODES} ok")
            print(f"live, start to all on screen: {time.monotonic() - started:.2f} s")
            for change in range(1, CHANGES + 1):
                time.sleep(0.45 * change)  # so that the changes fall all over the cycle
                for node in nodes:
                    node.answer(briefs[change % 2])
                changed = time.monotonic()
                top.until(f"{NODES} {'warning' if change % 2 else 'ok'}")
                delays.append(time.monotonic() - changed)
        asked = [[at for at in node.asked_at if at > started] for node in nodes]
        gaps = [late - early for times in asked for early, late in pairwise(times)]
        for name, spans in (("between requests to a node", gaps), ("change to screen", delays)):
            print(f"{name}: median {statistics.median(spans):.2f} s, longest {max(spans):.2f} s")


if __name__ == "__main__":
    main()
