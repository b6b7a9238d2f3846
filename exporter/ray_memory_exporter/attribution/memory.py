"""How much host memory each process is to blame for, with shared pages counted once.

The kernel can tell exactly, but only by walking page tables, which stalls a large process for
seconds. These are estimates from counters and spot checks. They mostly err low, and what they
miss shows as `unattributed`. They err high for a process that reads objects and also has a large
nameless shared mapping that it has not touched.
"""

from collections.abc import Mapping

from ray_memory_exporter.model.families import birth_order, forks_with_sources
from ray_memory_exporter.model.readings import Process, ProcessKey, Readings, Segments

Inherited = Mapping[ProcessKey, int]


def charged_sizes(readings: Readings, before: Inherited) -> tuple[dict[ProcessKey, int], Inherited]:
    """Bytes by process, and what each fork is taken to have inherited, for the next call."""
    processes = readings.processes
    sizes = {process.key: process.anonymous for process in processes.values()}
    inherited = _discount_forks(processes, sizes, before)
    _add_copies(readings, sizes)
    _add_shared(processes, readings.segments, sizes)
    return sizes, inherited


def _discount_forks(
    processes: Mapping[int, Process], sizes: dict[ProcessKey, int], before: Inherited
) -> Inherited:
    """A fork's anonymous memory includes its parent's pages. It answers for its growth."""
    inherited: dict[ProcessKey, int] = {}
    still_counted: dict[ProcessKey, int] = {}
    for fork, source in forks_with_sources(processes):
        if not (source.anonymous or source.key in inherited):
            continue
        share = before.get(fork.key)
        if share is None:
            # A page that it did not fault in came with the fork, even if its parent has freed it.
            share = max(source.anonymous, min(fork.anonymous - fork.faulted, source.peak_anonymous))
        share = inherited[fork.key] = min(share, fork.anonymous)
        # Pages that the parent has let go of live on in its forks; the oldest answers for them.
        counted = still_counted.get(source.key, source.anonymous)
        sizes[fork.key] = fork.anonymous - min(share, counted)
        still_counted[source.key] = max(counted, share)
    return inherited


def _add_copies(readings: Readings, sizes: dict[ProcessKey, int]) -> None:
    """Sizes cannot show a page that was copied on a write, but spot checks do."""
    for key, overlap in readings.overlaps.items():
        if key in sizes:
            sizes[key] = max(sizes[key], readings.processes[key[0]].anonymous - overlap)


def _add_shared(
    processes: Mapping[int, Process],
    segments: Mapping[ProcessKey, Segments],
    sizes: dict[ProcessKey, int],
) -> None:
    """Resident shared memory is the object store's or the process's own, such as CUDA's pinned
    pages. Its own cannot exceed its own mappings, and each mapping goes to its oldest user."""
    claimed: dict[tuple[str, int, int], int] = {}
    for process in sorted(
        (p for p in processes.values() if p.shared and segments.get(p.key)), key=birth_order
    ):
        mappings = segments.get(process.key, {})
        mapped = sum(mappings.values())
        resident = min(mapped, process.shared)
        for mapping, size in mappings.items():
            own = size * resident // mapped - claimed.get(mapping, 0) if mapped else 0
            if own > 0:
                claimed[mapping] = claimed.get(mapping, 0) + own
                sizes[process.key] += own
