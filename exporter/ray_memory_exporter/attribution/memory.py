"""How much host memory each process is charged, with shared pages counted once.

The kernel can tell exactly, but only by walking page tables, which stalls a large process for
seconds. These are estimates from counters and spot checks. They mostly err low, and what they miss
shows as `unattributed`. They err high for a process that reads objects and also has a large
nameless shared mapping that it has not touched.
"""

from collections.abc import Mapping

from ray_memory_exporter.model.families import birth_order, forks_with_sources
from ray_memory_exporter.model.readings import Process, ProcessKey, Readings, Segments

Inherited = Mapping[ProcessKey, int]


def charged_sizes(readings: Readings, before: Inherited) -> tuple[dict[ProcessKey, int], Inherited]:
    """Returns the bytes by process, and what each fork inherited, to be passed in next time."""
    processes = readings.processes
    sizes = {process.key: process.anonymous for process in processes.values()}
    inherited = _discount_forks(processes, sizes, before)
    _add_copies(readings, sizes)
    _add_shared(processes, readings.segments, sizes)
    return sizes, inherited


def _discount_forks(
    processes: Mapping[int, Process], sizes: dict[ProcessKey, int], before: Inherited
) -> Inherited:
    """Takes the pages that each fork inherited off its size, and returns those amounts."""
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
    """Charges a fork for the pages that were copied on a write, which spot checks have found."""
    for key, overlap in readings.overlaps.items():
        if key in sizes:
            sizes[key] = max(sizes[key], readings.processes[key[0]].anonymous - overlap)


def _add_shared(
    processes: Mapping[int, Process],
    segments: Mapping[ProcessKey, Segments],
    sizes: dict[ProcessKey, int],
) -> None:
    """Charges shared memory outside the object store, such as CUDA's pinned pages.

    A process is charged at most the size of its own mappings, and each mapping goes to its oldest
    user.
    """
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
