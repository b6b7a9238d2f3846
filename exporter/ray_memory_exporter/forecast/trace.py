"""One series with its times, and the questions that the forecast asks of it."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

from ray_memory_exporter.history.levels import Subject
from ray_memory_exporter.history.series import Past, Series


class Trace:
    """Index 0 is the series' first interval. `stop` leaves out the intervals from there on."""

    def __init__(
        self,
        starts: Sequence[float],
        ends: Sequence[float],
        series: Series,
        stop: int | None = None,
    ) -> None:
        first, stop = series.first, series.stop if stop is None else stop
        self.starts, self.ends = starts[first:stop], ends[first:stop]
        self.floors = series.floors[: stop - first].tolist()
        self.peaks = series.peaks[: stop - first].tolist()
        self.now = self.ends[-1]

    @cached_property
    def kept(self) -> list[float]:
        """For each interval, the lowest floor from then on: the memory held ever since.

        It never falls, and leaves out whatever came and went.
        """
        kept, lowest = [], self.floors[-1]
        for floor in reversed(self.floors):
            if floor < lowest:
                lowest = floor
            kept.append(lowest)
        kept.reverse()
        return kept

    @cached_property
    def spacing(self) -> float:
        """The usual time between the latest readings."""
        count = min(8, len(self.starts) - 1)
        return (self.now - self.ends[-1 - count]) / count if count else 1.0

    def index(self, time: float) -> int:
        """Returns the first interval that starts at or after `time`, or else the last."""
        return min(bisect_left(self.starts, time), len(self.starts) - 1)

    def kept_between(self, start: float, end: float) -> float:
        return self.kept[self.index(end)] - self.kept[self.index(start)]

    def records(self, first: int) -> list[float]:
        """Returns, for each interval from `first` on, the highest peak so far."""
        return list(accumulate(self.peaks[first:], max))


def trace_until(past: Past, subject: Subject, time: float) -> Trace | None:
    """Returns a subject's trace up to `time`, or None if it had not been read by then."""
    if (series := past.series.get(subject)) is None:
        return None
    stop = min(series.stop, bisect_right(past.ends, time))
    return Trace(past.starts, past.ends, series, stop) if stop > series.first else None
