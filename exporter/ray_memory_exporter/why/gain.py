"""How much a series gained in one capture. Only its floors count, so a temporary does not.

A `Trend` will not do here. It wants an even pace and 4 MiB, but tracing slows the second half of a
capture, and a holder is measured to the byte.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

from ray_memory_exporter.why.recording import Samples

_PARTS = 8
_LEAST_POINTS = 3
_REAL_STEP = 0.08  # of the whole gain
_LATE_STEP = 0.02  # Tracing can slow the second half down a great deal.


class Gain(NamedTuple):
    amount: float = 0.0  # over the whole series; never negative
    is_steady: bool = False  # It rose both early and late, and kept what it had.

    @property
    def steady_amount(self) -> float:
        return self.amount if self.is_steady else 0.0


def gain_of(series: Samples) -> Gain:
    if len(series) < _LEAST_POINTS:
        return Gain()
    start, length = series[0][0], series[-1][0] - series[0][0]
    lows: dict[int, tuple[float, float]] = {}
    for time, value in series:
        part = min(_PARTS - 1, int(_PARTS * (time - start) / length))
        lows[part] = min(lows.get(part, (value, time)), (value, time))
    floors, times = zip(*lows.values(), strict=True)
    gain = floors[-1] - floors[0]
    if gain <= 0:
        return Gain()
    # What it never again fell below. A temporary can outlast one part, but not all that follow.
    kept = list(accumulate(reversed(floors), min))[::-1]
    steps = [max(0, after - max(before, floors[0])) for before, after in pairwise(kept)]
    fall = max(floor - low for floor, low in zip(floors, kept, strict=True))
    middle = len(steps) * 3 // 5
    is_steady = (
        sum(step >= _REAL_STEP * gain for step in steps) >= 2
        and sum(steps[:middle]) >= _REAL_STEP * gain
        and sum(steps[middle:]) >= _LATE_STEP * gain
        and fall < gain
    )
    if not is_steady:
        return Gain(gain)
    # One step far above the rest is the heap making room for a temporary, or the agent's own.
    *_, second, highest = sorted(steps)
    excess = max(0, highest - 2 * second)
    return Gain((gain - excess) * length / max(times[-1] - times[0], 0.75 * length), True)


def part_of(series: Samples, start: float = 0.0, end: float = float("inf")) -> Samples:
    return [point for point in series if start <= point[0] <= end]
