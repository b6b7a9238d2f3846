"""The process table reads as little as it can, and must still be right about each process."""

import subprocess
import sys

import pytest

from ray_memory_exporter.sources import process_table
from ray_memory_exporter.sources.process_table import ProcessTable

CHILD = """
import mmap, sys
kept = []
print(flush=True)
for line in sys.stdin:
    name, size = line.split()
    with open("/proc/self/comm", "w") as comm:
        comm.write(name)
    kept.append(mmap.mmap(-1, int(size), mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    print(flush=True)
"""


@pytest.fixture
def grow(monkeypatch):
    """Has a child take a name and memory. Returns it as a warm table and a new one see it."""
    monkeypatch.setattr(process_table, "_YOUNG_SECONDS", -1.0)
    table, pipe = ProcessTable("/proc"), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-IS", "-c", CHILD], stdin=pipe, stdout=pipe) as child:
        child.stdout.readline()

        def grow(name, size):
            child.stdin.write(f"{name} {size}\n".encode())
            child.stdin.flush()
            child.stdout.readline()
            return table.read()[child.pid], ProcessTable("/proc").read()[child.pid]

        grow("first", 4096)
        yield grow


def test_small_changes_of_size_are_followed_exactly(grow):
    for _ in range(3):
        seen, truth = grow("first", 256 << 10)
        assert seen.anonymous == truth.anonymous


def test_a_process_that_has_grown_by_a_few_mebibytes_is_read_anew(grow):
    seen, truth = grow("second", 4 << 20)
    assert (seen.name, seen.anonymous) == ("second", truth.anonymous)
