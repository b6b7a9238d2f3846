"""The exporter's names and figures on Ray's own libraries, against Ray's State API and smaps.

python -m benchmarks.accuracy [rllib] [data] [serve] [train] [--seconds 180]

The truth for a process is its `Pss_Anon` plus the `Pss` of its shared mappings outside the object
store, which counts each page once. It is read just before and just after each scrape, and the error
is how far the exporter's figure lies outside those two readings.

It needs `make .tools/workloads/.done`.
"""

import argparse
import contextlib
import os
import re
import statistics
import sys
import time
from collections import defaultdict
from typing import NamedTuple

from harness.exporter import MIB, Exporter
from harness.sandbox import Sandbox
from harness.workload import NOT_INSTALLED, PYTHON, Workload, identity

LIBRARIES = ("rllib", "data", "serve", "train")
_INTERVAL = 5.0
_RAYS_OWN = re.compile(
    r"/site-packages/ray/(?!.*(default|setup)_worker\.py)|^ray-dashboard-"
    r"|^ray::(DashboardAgent|RuntimeEnvAgent|\w+_(Spill|Restore)Worker)"
)
_SHARED_MAPPING = re.compile(
    r"^\S+ ...s \S+ (\w+):(\w+) \d+ +(.*)\n(?:.*\n)*?Pss: +(\d+)", re.MULTILINE
)


class Measured(NamedTuple):
    parent: int
    command: str
    memory: int
    resident: int


def measure(proc):
    """Each process's share of anonymous pages, and of shared memory outside the object store.

    Shares (PSS) add up to each page once, so an actor and its forks together are exact."""
    memfd = os.memfd_create("device")
    in_memory = {os.stat("/dev/shm").st_dev, os.fstat(memfd).st_dev}
    os.close(memfd)
    processes = {}
    for folder in proc.glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            rollup = (folder / "smaps_rollup").read_text()
            sizes = {name: int(size) << 10 for name, size in re.findall(r"(\w+): +(\d+)", rollup)}
            # The rollup cannot tell the object store from other shared memory.
            mappings = (folder / "smaps").read_text() if sizes["Pss_Shmem"] else ""
            shared = sum(
                int(size) << 10
                for major, minor, path, size in _SHARED_MAPPING.findall(mappings)
                if os.makedev(int(major, 16), int(minor, 16)) in in_memory and "/plasma" not in path
            )
            processes[int(folder.name)] = Measured(
                int((folder / "stat").read_text().rpartition(") ")[2].split()[1]),
                (folder / "cmdline").read_text().replace("\0", " "),
                sizes["Pss_Anon"] + shared,
                sizes["Rss"],
            )
    return processes


def sum_by_owner(processes, driver, actors):
    """Every process goes to an actor, to the driver, or to one of three groups of processes.
    Returns the memory and the plain RSS of each."""

    def owner(pid):
        process = processes[pid]
        if pid in actors:
            return "actor", pid
        if pid == driver:
            return "driver", pid
        if _RAYS_OWN.search(process.command) or "/raylet/raylet " in process.command:
            return "system", None
        if process.parent not in processes:
            return "other", None
        is_worker = "/raylet/raylet " in processes[process.parent].command
        return ("task", None) if is_worker else owner(process.parent)

    memory, resident = defaultdict(int), defaultdict(int)
    for pid, process in processes.items():
        memory[owner(pid)] += process.memory
        resident[owner(pid)] += process.resident
    return memory, resident


class Comparison(NamedTuple):
    error: int
    truth: int
    resident: int


def compare(workload, exporter):
    """One scrape, between two readings of the truth. Memory moves meanwhile, so the error is how
    far the exporter's figure lies outside the two."""
    proc = workload.sandbox.path("/proc")
    before, scrape, after = measure(proc), exporter.scrape(), measure(proc)
    actors = {int(s.labels["pid"]) for s in scrape.all("process_memory_bytes", role="actor")}
    first, _ = sum_by_owner(before, workload.driver.pid, actors)
    second, resident = sum_by_owner(after, workload.driver.pid, actors)
    found = []
    for role, pid in first.keys() & second.keys():
        if pid:
            figure = scrape.value("process_memory_bytes", role=role, pid=pid)
        else:
            figure = scrape.sum("group_memory_bytes", role=role)
        low, high = sorted((first[role, pid], second[role, pid]))
        truth = min(max(figure, low), high)
        has_children = pid and scrape.all("process_children_memory_bytes", pid=pid)
        kind = f"{role} with children" if has_children else role
        found.append((kind, Comparison(figure - truth, truth, resident[role, pid])))
    return scrape, found


def watch(library, seconds):
    """Prints the library's rows of the table, and returns a line on its actors' names."""
    comparisons, labels, late, spilled = defaultdict(list), defaultdict(set), set(), 0
    with Sandbox() as sandbox:
        exporter = Exporter(sandbox, "--max-processes=0")
        workload = Workload(sandbox, library)
        until, alive_before = time.monotonic() + seconds, set()
        while time.monotonic() < until:
            scrape, found = compare(workload, exporter)
            for role, comparison in found:
                comparisons[role].append(comparison)
            for sample in scrape.all("process_info", role="actor"):
                labels[sample.labels["actor_id"]].add(frozenset(sample.labels.items()))
            spilled = max(spilled, scrape.sum("spill_bytes"))
            actors = workload.actors()
            alive = {actor_id for actor_id, row in actors.items() if row["state"] == "ALIVE"}
            shown = {s.labels["actor_id"] for s in scrape.all("process_memory_bytes")}
            late |= (alive & alive_before) - shown
            alive_before = alive
            time.sleep(_INTERVAL)
        rounds = workload.rounds

    for role, found in sorted(comparisons.items()):
        worst = max(found, key=lambda each: abs(each.error))
        print(
            f"| {library} | {role} | {len(found)} "
            f"| {statistics.median(each.truth for each in found) / MIB:.0f} "
            f"| {statistics.median(abs(each.error) / each.truth for each in found):.1%} "
            f"| {worst.error / MIB:+.1f} ({worst.error / worst.truth:+.1%}) "
            f"| {statistics.median(each.resident / each.truth - 1 for each in found):+.0%} |",
            flush=True,
        )
    wrong = [
        f"\n  Ray says {identity(actors[actor_id])}, the exporter {dict(each)}"
        for actor_id, seen in labels.items()
        for each in seen
        if not identity(actors[actor_id]).items() <= each
    ]
    groups = sorted({dict(each)["group"] for seen in labels.values() for each in seen})
    return (
        f"{library}: {rounds} rounds, up to {spilled / MIB:.0f} MiB spilled. {len(labels)} actors "
        f"named, {len(wrong)} wrongly; {sum(len(seen) > 1 for seen in labels.values())} changed "
        f"labels; {len(late)} had no series after {_INTERVAL:.0f} s. Groups: {', '.join(groups)}"
        + "".join(wrong)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("libraries", nargs="*", help=f"of {', '.join(LIBRARIES)} (default: all)")
    parser.add_argument("--seconds", type=int, default=180, help="for each (default: 180)")
    args = parser.parse_args()
    if unknown := set(args.libraries) - set(LIBRARIES):
        parser.error(f"unknown library {unknown.pop()}")
    if args.seconds < 1:
        parser.error("--seconds must be at least 1")
    if not PYTHON.exists():
        sys.exit(f"This benchmark {NOT_INSTALLED}")
    print("| Workload | Role | Readings | Median MiB | Median error | Worst MiB | Plain RSS |")
    print("|---|---" + "|--:" * 5 + "|")
    print("", *[watch(each, args.seconds) for each in args.libraries or LIBRARIES], sep="\n")


if __name__ == "__main__":
    main()
