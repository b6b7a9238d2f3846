"""How long a large actor's `mmap` waits: alone, beside the exporter, and beside a smaps reader.

python -m benchmarks.stall [--gibibytes 8] [--seconds 15]

It needs strace and 10 GiB of free memory.
"""

import argparse
import re
import shutil
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from harness.cluster import Cluster
from harness.exporter import COMMAND, Exporter
from harness.sandbox import Sandbox

GIB = 1 << 30
_ACTOR_CODE = Path(__file__).parent / "workloads/mapping_actor.py"
_PAGE_TABLE_FILES = {"smaps", "smaps_rollup", "numa_maps"}
_PAUSE = 0.5


def time_mappings(cluster, seconds, beside):
    """Runs `beside` twice a second while the actor times its calls."""
    with ThreadPoolExecutor() as pool:
        timing = pool.submit(cluster.in_actor, "large", f"time_mappings({seconds})")
        looks = 0
        while not timing.done():
            beside()
            looks += 1
            time.sleep(_PAUSE)
        return looks, *timing.result()


def opened_under_strace(cluster, pid):
    """How often the server and `status` open each file of the actor, or of any process."""
    trace = cluster.sandbox.dir / "trace"
    strace = "strace", "-f", "-qq", "-A", "-o", trace, "-e", "trace=open,openat,openat2"
    exporter = Exporter(cluster.sandbox, command=(*strace, *COMMAND))
    time_mappings(cluster, 5, exporter.scrape)
    exporter.status()
    opened = re.findall(r'"(?:[^"]*/)?(\d+)/(\w+)"', trace.read_text())
    every_name = set(re.findall(r'(\w+)"', trace.read_text()))
    return Counter(name for owner, name in opened if int(owner) == pid), every_name


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gibibytes", type=int, default=8, help="the actor's size (default: 8)")
    parser.add_argument("--seconds", type=int, default=15, help="for each case (default: 15)")
    args = parser.parse_args()
    if min(args.gibibytes, args.seconds) < 1:
        parser.error("--gibibytes and --seconds must be at least 1")
    if psutil.virtual_memory().available < (args.gibibytes + 2) * GIB:
        sys.exit(f"This needs {args.gibibytes + 2} GiB of free memory; lower --gibibytes")
    if not shutil.which("strace"):
        sys.exit("This needs strace")

    with Sandbox() as sandbox:
        cluster = Cluster(sandbox, env={"RAY_worker_niceness": "0"})
        pid = cluster.actor("large", "Large")["pid"]
        cluster.in_actor("large", _ACTOR_CODE.read_text())
        cluster.in_actor("large", f"held.append(small_pages({args.gibibytes * GIB}))")

        def row(name, beside):
            looks, calls, slow, worst, worst_on_clock = time_mappings(cluster, args.seconds, beside)
            print(
                f"| {name} | {looks} | {calls:,} | {slow} | {worst * 1e3:.1f} "
                f"| {worst_on_clock * 1e3:.1f} |",
                flush=True,
            )

        def scrape():
            size = exporter.scrape().value("process_memory_bytes", pid=pid)
            assert size > args.gibibytes * GIB, "the exporter does not see the actor's memory"

        print("| Beside the actor | Looks | Calls | Over 5 ms | Worst ms | With waits for a CPU |")
        print("|---" + "|--:" * 5 + "|")
        row("nothing", lambda: None)
        exporter = Exporter(sandbox)
        exporter.until(lambda s: s.all("process_memory_bytes", pid=pid), "the actor")
        row("the exporter", scrape)
        fork = cluster.in_actor("large", "fork_a_writer(held[0])")
        row("the exporter, while a fork copies its pages", scrape)
        scraped = exporter.scrape().value("process_children_memory_bytes", pid=pid)
        rollup = sandbox.path(f"/proc/{fork}/smaps_rollup").read_text()
        copied = int(re.search(r"Private_Dirty: +(\d+)", rollup)[1]) << 10
        sandbox.kill(fork)
        exporter.process.kill(signal.SIGTERM)
        row("a reader of `smaps_rollup`", sandbox.path(f"/proc/{pid}/smaps_rollup").read_bytes)
        of_actor, every_name = opened_under_strace(cluster, pid)

    print(f"\nThe fork had copied {copied >> 20} MiB, and was blamed for {int(scraped) >> 20}")
    print("With no fork, the actor's files opened under strace:", dict(of_actor.most_common()))
    if not of_actor["maps"]:
        sys.exit("The exporter never read the actor's `maps`, so this measured too little")
    if walked := every_name & _PAGE_TABLE_FILES:
        sys.exit(f"The exporter opened {', '.join(walked)}")
    print(f"Of no process did it open {', '.join(sorted(_PAGE_TABLE_FILES))}")


if __name__ == "__main__":
    main()
