"""The small reads of `/proc` that are made many times a second. Linux only."""

import mmap
import os
import re
from typing import NamedTuple

from ray_memory_exporter.model.readings import ProcessKey
from ray_memory_exporter.sources.process_table import FORKED_WITHOUT_EXEC, read_small

_SHARED = re.compile(rb"\nRssShmem:\s+(\d+)")
_ALLOCATED = re.compile(rb"\npgalloc_\w+ (\d+)")
_HELD = re.compile(rb"AnonPages: +(\d+).*?\nShmem: +(\d+)", re.DOTALL)


class KeptOpen:
    """A file of `/proc`. Reading it again costs a third of opening it again, and if it is a
    process's, it never comes to mean another process."""

    _descriptor = -1

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def read(self, size: int) -> bytes:
        """Returns its present content, or nothing once its process has gone."""
        try:
            return os.pread(self._descriptor, size, 0)
        except OSError:
            return b""


def machine_memory(meminfo: bytes) -> tuple[int, int]:
    """Returns the anonymous and the shared memory of all processes."""
    found = _HELD.search(meminfo, max(0, meminfo.find(b"AnonPages")))
    return (int(found[1]) << 10, int(found[2]) << 10) if found else (0, 0)


def ever_allocated(procfs: str) -> int | None:
    """Returns the bytes that the kernel has handed out since it booted, if it counts them."""
    counts = _ALLOCATED.findall(read_or_nothing(f"{procfs}/vmstat"))
    return sum(map(int, counts)) * mmap.PAGESIZE if counts else None


def sizes_in(statm: bytes) -> tuple[int, int] | None:
    """Returns a process's anonymous and other resident memory, or None if it has ended."""
    try:
        space, resident, mapped, _ = statm.split(b" ", 3)
        rest = int(mapped) * mmap.PAGESIZE
        return (int(resident) * mmap.PAGESIZE - rest, rest) if space != b"0" else None
    except ValueError:
        return None


def anonymous_of(procfs: str, pid: int) -> int | None:
    found = sizes_in(read_or_nothing(f"{procfs}/{pid}/statm"))
    return found[0] if found else None


def shared_of(procfs: str, pid: int) -> int | None:
    """Returns a process's resident shared memory, the object store's pages included."""
    found = _SHARED.search(read_or_nothing(f"{procfs}/{pid}/status"))
    return int(found[1]) << 10 if found else None


def children_of(procfs: str, pid: int) -> set[int]:
    """Returns the children that a process's main thread has started."""
    return set(map(int, read_or_nothing(f"{procfs}/{pid}/task/{pid}/children").split()))


def read_or_nothing(path: str) -> bytes:
    try:
        return read_small(path)
    except OSError:
        return b""


class Newcomer(NamedTuple):
    key: ProcessKey
    parent: int
    forked: bool


def newcomer(procfs: str, pid: int) -> Newcomer | None:
    try:
        stat = read_small(f"{procfs}/{pid}/stat").rpartition(b") ")[2].split(b" ", 20)
        key = pid, int(stat[19]) / os.sysconf("SC_CLK_TCK")
        return Newcomer(key, int(stat[1]), bool(int(stat[6]) & FORKED_WITHOUT_EXEC))
    except (OSError, ValueError, IndexError):
        return None
