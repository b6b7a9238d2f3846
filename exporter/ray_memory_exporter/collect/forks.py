"""Finds out how much of each fork's memory is still shared with its relatives.

When a fork or its parent writes to a page that they share, the kernel copies it, and neither
process changes in size. In Python, reading an object is such a write. So a family whose page
faults have moved gets spot checks, within a budget of CPU time.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from ray_memory_exporter.model.families import families
from ray_memory_exporter.model.readings import SMALLEST_FORK, Process, ProcessKey
from ray_memory_exporter.sources.pagemap import Spots
from ray_memory_exporter.sources.probe import Probe
from ray_memory_exporter.sources.system import System
from ray_memory_exporter.support.budget import Budget
from ray_memory_exporter.support.clock import Clock

_LEAST_SPACING = 512 << 10
_MOST_SPOTS = 4096  # in one process, the untouched parts of its mappings included
_LEAST_SPOTS = 16  # that a process's size should cover; fewer tell nothing
_NOTABLE = 4 << 20  # bytes faulted in, or copied
# The pause between checks of one family doubles while they find nothing new.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 32.0
_CPU_SHARE, _CPU_SAVED_SECONDS = 0.005, 0.3


@dataclass
class _Family:
    """A process and its forks, as they were at their last check."""

    faulted: dict[ProcessKey, int] = field(default_factory=dict)
    overlaps: dict[ProcessKey, int] = field(default_factory=dict)
    checked_at: float = -math.inf
    pause: float = _SHORTEST_PAUSE

    def is_due(self, members: Sequence[Process], now: float) -> bool:
        if self.faulted.keys() != {member.key for member in members}:
            return True
        faulted = sum(member.faulted for member in members) - sum(self.faulted.values())
        return faulted >= _NOTABLE and now - self.checked_at >= self.pause


class Forks:
    def __init__(self, system: System, clock: Clock) -> None:
        self._system, self._clock = system, clock
        self.probe: Probe[None] = Probe("the pages of forked processes", clock)
        self._families: dict[ProcessKey, _Family] = {}
        self._budget = Budget(clock, _CPU_SHARE, most=_CPU_SAVED_SECONDS, first=_CPU_SAVED_SECONDS)

    @property
    def overlaps(self) -> dict[ProcessKey, int]:
        """By fork, the bytes of its anonymous memory that an older relative has too."""
        return {key: size for f in self._families.values() for key, size in f.overlaps.items()}

    def start(self, processes: Mapping[int, Process]) -> None:
        now, due, known = self._clock.monotonic(), [], self._families
        self._families = {}
        for eldest, *forks in families(processes):
            if forks := [fork for fork in forks if fork.anonymous >= SMALLEST_FORK]:
                family = self._families[eldest.key] = known.get(eldest.key) or _Family()
                if family.is_due(members := [eldest, *forks], now):
                    due.append((family, members))
        if due and self._budget.is_left:
            due.sort(key=lambda each: each[0].checked_at)
            self.probe.start(partial(self._check_while_affordable, due))

    def _check_while_affordable(self, due: Sequence[tuple[_Family, list[Process]]]) -> None:
        for family, members in due:
            now, cpu = self._clock.monotonic(), self._clock.thread_cpu()
            if not self._budget.is_left:
                return
            overlaps = self._check(members)
            change = sum(abs(size - family.overlaps.get(key, 0)) for key, size in overlaps.items())
            longer = min(2 * family.pause, _LONGEST_PAUSE)
            family.pause = _SHORTEST_PAUSE if change >= _NOTABLE else longer
            family.faulted = {member.key: member.faulted for member in members}
            family.overlaps, family.checked_at = overlaps, now
            self._budget.spend(self._clock.thread_cpu() - cpu)

    def _check(self, members: Sequence[Process]) -> dict[ProcessKey, int]:
        """Returns each fork's overlap by spot checks, leaving out any that cannot be read."""
        regions, spots = {}, {}
        for member in members:
            with contextlib.suppress(OSError):
                regions[member.key] = self._system.private_regions(member.pid)
        mapped = max((sum(b - a for a, b in each) for each in regions.values()), default=0)
        spacing = max(_LEAST_SPACING, 1 << (mapped // _MOST_SPOTS).bit_length())
        for key, within in regions.items():
            with contextlib.suppress(OSError):
                spots[key] = self._system.check_pages(key[0], within, spacing)
        return (
            _overlaps(spots.pop(members[0].key), spots, spacing) if members[0].key in spots else {}
        )


def _overlaps(
    eldest: Spots, forks: Mapping[ProcessKey, Spots], spacing: int
) -> dict[ProcessKey, int]:
    """Returns, by fork, the bytes that an older relative has too.

    Each spot stands for `spacing` bytes. A shared page is taken to be the same page in all who have
    one at its address, and is charged to the oldest of them.
    """
    counted, overlaps = set(eldest.shared), {}
    # `realloc` can move pages to another address, where they are still shared.
    moved = len(eldest.shared.difference(*(spots.shared for spots in forks.values())))
    for key, spots in forks.items():
        first = spots.shared - counted
        counted |= first
        own = len(spots.own) * spacing
        most = own + max(0, len(first) - moved) * spacing
        # Memory that was only ever read shows as shared too, but is no part of a process's size.
        size = max(own, min(most, spots.anonymous - (len(spots.shared) - len(first)) * spacing))
        if spots.anonymous >= _LEAST_SPOTS * spacing:
            overlaps[key] = max(0, spots.anonymous - size)
    return overlaps
