"""Today's floor: the usage without whatever is likely to be given back before a phase comes."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.forecast.trend import LEAST_GAIN

_LONGER = 3.0  # Memory is passing until it has been held this many times as long as ever before.
_LAG_SECONDS = 1.0

Spans = Sequence[tuple[float, float]]  # when each began and ended


class _Plateau(NamedTuple):
    """A time for which usage stayed at a level or above it, and after which it fell."""

    level: float
    began: float
    ended: float  # its last reading


class Floor:
    """Tells memory that has come to stay from that of parts of a job that take turns."""

    def __init__(self, total: Trace, calls: Spans) -> None:
        """Finds the levels that usage has held and then left, except within one of `calls`."""
        self._total, self.now = total, total.now
        self._plateaus: list[_Plateau] = []
        rising: list[tuple[float, float]] = []  # each level that still stands, and since when
        # A reading can still show what a call has only just given back.
        starts = [began for began, _ in sorted(calls)]
        ends = list(accumulate((ended + _LAG_SECONDS for _, ended in sorted(calls)), max))
        for index, level in enumerate(total.floors):
            began, before = total.starts[index], total.ends[index - 1]
            while rising and rising[-1][0] > level:
                height, began = rising.pop()
                around = bisect_right(starts, began)
                if height > level + LEAST_GAIN and not (around and before <= ends[around - 1]):
                    self._plateaus.append(_Plateau(height, began, before))
            rising.append((level, began))

    def before(self, time: float) -> float:
        """Returns the lowest usage in the last interval that had ended by that time."""
        return self._total.floors[max(0, bisect_right(self._total.ends, time) - 1)]

    def lowest(self, start: float, end: float) -> float:
        total = self._total
        return min(total.floors[total.index(start) : total.index(end) + 1], default=total.kept[-1])

    def level(
        self,
        most: float,
        since: float,
        settled: float,
        born: float,
        rounds: Spans,
    ) -> float:
        """Returns the lowest usage after `since`, plus memory that has come to stay, up to `most`.

        A higher level has come to stay once it has lasted `settled` seconds. If usage has held that
        level before and left it again, after `born` and outside the phase's `rounds`, then parts of
        the job take turns. The level must then last several times as long as it did that time.
        """
        total = self._total
        first = min(bisect_left(total.ends, since), len(total.ends) - 1)
        floor = below = min(most, total.kept[first])
        turns = [
            each
            for each in self._plateaus
            if each.level > below
            and each.began > born
            and not any(each.began < ended and began < each.ended for began, ended in rounds)
        ]
        for kept, start in zip(total.kept[first:], total.starts[first:], strict=True):
            if (age := self.now - start) >= settled and (level := min(most, kept)) > below:
                earlier = (each for each in turns if each.ended <= start)
                passing = (
                    t.level for t in earlier if age < _LONGER * (t.ended - t.began) + total.spacing
                )
                floor += max(0.0, level - max(below, max(passing, default=0.0)))
                below = level
        return floor
