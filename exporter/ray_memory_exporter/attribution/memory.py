"""How much host memory each process is to blame for, with shared pages counted once.

The kernel can tell exactly, but only by walking page tables, which stalls a large process for
seconds. These are estimates from counters. They mostly err low, and what they miss shows as
`unattributed`. They err high for a process that reads objects and also has a large nameless
shared mapping that it has not touched.
"""

from collections.abc import Hashable, Mapping

from ray_memory_exporter.attribution.owners import image_of
from ray_memory_exporter.readings import Process, ProcessKey, Segments

Inherited = Mapping[ProcessKey, int]


def blame(
    processes: Mapping[int, Process], segments: Mapping[ProcessKey, Segments], before: Inherited
) -> tuple[dict[ProcessKey, int], Inherited]:
    """Bytes by process, and what each fork is taken to have inherited, for the next call."""
    sizes = {process.key: process.anonymous for process in processes.values()}
    inherited = _discount_forks(processes, sizes, before)
    _add_shared(processes, segments, sizes)
    return sizes, inherited


def _discount_forks(
    processes: Mapping[int, Process], sizes: dict[ProcessKey, int], before: Inherited
) -> Inherited:
    """A fork's anonymous memory includes its parent's pages. It answers for its growth."""
    forks = sorted((p for p in processes.values() if p.forked), key=_age)
    families: dict[Hashable, Process] = {}
    if images := {fork.image for fork in forks if fork.image}:
        for process in sorted((p for p in processes.values() if p.image in images), key=_age):
            families.setdefault(image_of(process), process)
    inherited: dict[ProcessKey, int] = {}
    still_counted: dict[ProcessKey, int] = {}
    for fork in forks:
        source = processes.get(fork.parent)
        if not source or source.image != fork.image or source.started > fork.started:
            source = families.get(image_of(fork))  # An orphan shares with its oldest relative.
        if source is None or source is fork or not (source.anonymous or source.key in inherited):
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


def _add_shared(
    processes: Mapping[int, Process],
    segments: Mapping[ProcessKey, Segments],
    sizes: dict[ProcessKey, int],
) -> None:
    """Resident shared memory is the object store's or the process's own, such as CUDA's pinned
    pages. Its own cannot exceed its own mappings, and each mapping goes to its oldest user."""
    claimed: dict[tuple[str, int, int], int] = {}
    for process in sorted(
        (p for p in processes.values() if p.shared and segments.get(p.key)), key=_age
    ):
        mappings = segments.get(process.key, {})
        mapped = sum(mappings.values())
        resident = min(mapped, process.shared)
        for mapping, size in mappings.items():
            own = size * resident // mapped - claimed.get(mapping, 0) if mapped else 0
            if own > 0:
                claimed[mapping] = claimed.get(mapping, 0) + own
                sizes[process.key] += own


def _age(process: Process) -> tuple[float, bool, int]:
    return process.key[1], process.forked, process.key[0]
