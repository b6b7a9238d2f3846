"""The lowest and highest value of one subject in each interval, and a copy of all such series."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ray_memory_exporter.history.calls import Records
from ray_memory_exporter.history.levels import Resource, Subject
from ray_memory_exporter.model.snapshot import Event


class Series:
    """Its values belong to the intervals from `first` on. One that has ended stops early.

    Single precision halves the memory, and is exact for whole pages up to 64 GiB.
    """

    __slots__ = ("first", "floors", "peaks")

    def __init__(self, first: int, floors: "array[float]", peaks: "array[float]") -> None:
        self.first, self.floors, self.peaks = first, floors, peaks

    @classmethod
    def starting_at(cls, first: int) -> "Series":
        return cls(first, array("f"), array("f"))

    @property
    def stop(self) -> int:
        """The index of the interval after its last."""
        return self.first + len(self.floors)

    def copy(self) -> "Series":
        return Series(self.first, self.floors[:], self.peaks[:])

    def merge(self, runs: Sequence[tuple[int, int]]) -> None:
        """Makes one interval of each run of intervals. The runs come newest first."""
        floors, peaks, first = self.floors, self.peaks, self.first
        for start, stop in runs:
            low, high = start - first, stop - first
            if low < 0:
                first = start if high > 0 else first - (stop - start - 1)
                low = 0
            if high > low + 1 and low < len(floors):
                floors[low], peaks[low] = min(floors[low:high]), max(peaks[low:high])
                del floors[low + 1 : high], peaks[low + 1 : high]
        self.first = first

    def drop_oldest(self, count: int) -> None:
        own = max(0, count - self.first)
        del self.floors[:own], self.peaks[:own]
        self.first = max(0, self.first - count)


class Point(NamedTuple):
    time: float  # the end of the interval
    floor: float
    peak: float


@dataclass(frozen=True)
class Past:
    """A copy of the history, for other threads and for the store. Everything is oldest first."""

    starts: Sequence[float] = ()  # the time of each interval's first reading
    ends: Sequence[float] = ()  # and of its last
    series: Mapping[Subject, Series] = field(default_factory=dict)
    events: Sequence[Event] = ()
    calls: Mapping[Resource, Records] = field(default_factory=dict)

    def points(self, subject: Subject) -> list[Point]:
        if (series := self.series.get(subject)) is None:
            return []
        return list(map(Point, self.ends[series.first :], series.floors, series.peaks))
