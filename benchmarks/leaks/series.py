"""PromQL's range functions on numpy arrays, as Prometheus 2.x has them: closed at both ends.

Time is the last axis, with one value every STEP seconds. NaN is an absent series.
"""

import numpy as np
from numpy.typing import NDArray

STEP, MINUTE, HOUR, DAY = 15, 60, 3600, 86400
EVAL = 30  # seconds between rule evaluations

Series = NDArray[np.float64]
Mask = NDArray[np.bool_]


def offset(x: Series, seconds: int, step: int = STEP) -> Series:
    count = min(-(-seconds // step), x.shape[-1])
    shifted = np.full_like(x, np.nan)
    shifted[..., count:] = x[..., : x.shape[-1] - count]
    return shifted


def _over_time(op: np.ufunc, x: Series, seconds: int, step: int) -> Series:
    """By doubling the window, so that four hours cost ten passes."""
    have, want, x = 1, min(seconds // step + 1, x.shape[-1]), x.copy()
    while have < want:
        more = min(have, want - have)
        x[..., more:] = op(x[..., more:], x[..., :-more])
        have += more
    return x


def lowest(x: Series, seconds: int, step: int = STEP) -> Series:
    return _over_time(np.fmin, x, seconds, step)


def highest(x: Series, seconds: int, step: int = STEP) -> Series:
    return _over_time(np.fmax, x, seconds, step)


def held(condition: Mask, seconds: int) -> Mask:
    """An alert's `for` clause, looked at every EVAL seconds."""
    i = np.arange(len(condition))
    tick = condition[i - i % (EVAL // STEP)]
    return i - np.maximum.accumulate(np.where(tick, -1, i)) > seconds // STEP


def regress(x: Series, seconds: int) -> tuple[Series, Series]:
    """Least-squares slope per second and fitted current value: deriv and predict_linear."""
    i = np.arange(len(x))
    first = np.maximum(i - seconds // STEP, 0)
    n, y = i - first + 1.0, x - x.mean()
    sy, siy = (np.append(0, np.cumsum(v)) for v in (y, i * y))
    sy, siy, mid = sy[i + 1] - sy[first], siy[i + 1] - siy[first], (i + first) / 2
    slope = (siy - mid * sy) / np.where(n > 1, n * (n * n - 1) / 12, np.nan)
    return slope / STEP, x.mean() + sy / n + slope * (i - mid)
