"""How a series of sizes came to its last value: a leak of hours, or a runaway of seconds."""

from collections.abc import Sequence
from typing import NamedTuple

Points = Sequence[tuple[float, float]]

_SPANS = (12 * 3600.0, 2 * 3600.0, 1200.0, 180.0, 30.0)
_PLAIN_SPAN = 600.0
_LEAST_BYTES, _LEAST_SHARE = 16 << 20, 0.02
_ONSET = 0.1  # A climb begins where it leaves the lowest tenth of its rise for good.
_LATE_SHARE = 0.2  # of the rise, in its second half: less means that it has levelled off
_CYCLE_SECONDS = 1800.0


class Growth(NamedTuple):
    bytes: float
    seconds: float
    climbing: bool  # to the end, and to a new high


def is_notable(change: float, size: float) -> bool:
    return abs(change) >= max(_LEAST_BYTES, _LEAST_SHARE * size)


def growth(points: Points) -> Growth | None:
    """The longest climb that lasts to the end, else the plain change in the last ten minutes."""
    if len(points) < 2 or points[-1][0] <= points[0][0]:
        return None
    end, size = points[-1]
    for span in _SPANS:
        if climb := _climb(points, end - span):
            return climb
    start, before = next((p for p in points[:-1] if p[0] >= end - _PLAIN_SPAN), points[-2])
    return Growth(size - before, end - start, False) if start < end else None


def _climb(points: Points, since: float) -> Growth | None:
    end, size = points[-1]
    window = [point for point in points if point[0] >= since]
    low = min(value for _, value in window)
    if not is_notable(size - low, size):
        return None
    start, before = [p for p in window if p[1] <= low + _ONSET * (size - low)][-1]
    rise, middle = size - before, (start + end) / 2
    halfway = [value for time, value in window if time <= middle][-1]
    # The upstroke of a training step is no climb: it has been there before.
    earlier = max(value for time, value in points if start - _CYCLE_SECONDS <= time <= start)
    if start >= end or size - halfway < _LATE_SHARE * rise or size - earlier < rise / 2:
        return None
    return Growth(rise, end - start, True)
