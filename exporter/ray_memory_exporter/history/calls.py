"""The record of calls: what each method did to one resource, in each process."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ray_memory_exporter.model.snapshot import GroupLabels, Identity

LARGE = 16 << 20  # A smaller rise makes no phase.
MAX_RECORDS = 500  # of one method in one process, for each resource
MAX_ENTRIES = 32  # in each record
_KEPT_APART = 8  # The newest entries are never merged.


class MeasuredCall(NamedTuple):
    """A `Call` with its `Change` on one resource.

    An entry for several calls has the first one's start and level, the last one's end, the largest
    of their rises, and the sum of what they kept.
    """

    process: Identity
    method: str
    began: float
    ended: float | None  # None while it runs
    level: int
    rise: int
    kept: int
    joint_rise: int
    calls: int = 1
    is_first: bool = False
    rank: str = ""
    ray_job: str = ""
    # All else that was in use when it was read at its highest, or 0 if it fell between readings.
    beside: int = 0


Records = Mapping[tuple[Identity, str], tuple[MeasuredCall, ...]]
"""By process and method, the calls that have ended, oldest first."""


class CallLog:
    """Older calls are merged, never dropped. A process's first call of a method stays apart."""

    def __init__(self, records: Records) -> None:
        self.records = dict(records)
        self.rises = {key: max(c.joint_rise for c in calls) for key, calls in records.items()}
        # For each method that runs: the most that it was seen to hold, and the usage beside that.
        self._highest: dict[tuple[Identity, str], tuple[int, int]] = {}

    def record(self, calls: Sequence[MeasuredCall], used: int) -> None:
        before, self._highest = self._highest, {}
        for call in calls:
            if call.ended is not None:
                key = call.process, call.method
                call = call._replace(beside=before.pop(key, (0, 0))[1])
                self.records[key] = _thinned([*self.records.get(key, ()), call])
                self.rises[key] = max(self.rises.get(key, 0), call.joint_rise)
        running: dict[tuple[GroupLabels, str], list[MeasuredCall]] = {}
        for call in calls:
            if call.ended is None:
                running.setdefault((call.process.group, call.method), []).append(call)
        for ranks in running.values():
            held = held_by(ranks)
            for key in ((call.process, call.method) for call in ranks):
                self._highest[key] = max(before.get(key, (0, 0)), (held, used - held))

    def forget(self, is_over: Callable[[MeasuredCall], bool]) -> None:
        """Drops the records that are over and, if too many are left, those that moved least."""
        left = [key for key, calls in self.records.items() if not is_over(calls[-1])]
        if len(left) > MAX_RECORDS:
            left.sort(key=lambda key: -max(self.rises[key], sum(c.kept for c in self.records[key])))
        self.records = {key: self.records[key] for key in left[:MAX_RECORDS]}
        self.rises = {key: self.rises[key] for key in self.records}


def held_by(running: Iterable[MeasuredCall]) -> int:
    """Returns what running calls hold now. Those in one process share what they hold."""
    held: dict[Identity, int] = {}
    for call in running:
        held[call.process] = max(held.get(call.process, 0), call.kept)
    return sum(held.values())


def _thinned(calls: list[MeasuredCall]) -> tuple[MeasuredCall, ...]:
    """Merges the two neighbours that take the least time for their age, if there are too many."""
    while len(calls) > MAX_ENTRIES:
        ages = [abs(calls[-1].began - call.began) + 1 for call in calls]
        at = max(range(1, len(calls) - _KEPT_APART - 1), key=lambda at: ages[at + 2] / ages[at])
        early, late = calls[at], calls.pop(at + 1)
        calls[at] = early._replace(
            ended=late.ended,
            rise=max(early.rise, late.rise),
            kept=early.kept + late.kept,
            joint_rise=max(early.joint_rise, late.joint_rise),
            calls=early.calls + late.calls,
        )
    return tuple(calls)
