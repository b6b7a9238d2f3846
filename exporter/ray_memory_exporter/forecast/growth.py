"""Steady growth as a plain fact: exactly nothing for what is flat, cycles or has stopped."""

import math
from bisect import bisect_left, bisect_right

from ray_memory_exporter.forecast.climb import (
    MOST_WINDOWS,
    WINDOWS,
    Climb,
    find_climb,
    has_stalled,
    new_ground,
)
from ray_memory_exporter.forecast.outlook import Growth
from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.history.levels import Subject
from ray_memory_exporter.history.series import Past

LEAST_GAIN = 4 << 20
STEADY_WINDOW = 8.0  # Four of these make the shortest growth that is published.
_LONGEST_STALL = 600.0


def steady_climb(
    trace: Trace,
    shortest_window: float = STEADY_WINDOW,
    remember_from: float = 0.0,
    least_windows: int = 4,
) -> Climb | None:
    """The longest climb, unless a much steeper one has begun on top of it."""
    kept, starts, now = trace.kept, trace.starts, trace.now
    best = None
    for window in reversed(WINDOWS):
        if window < max(shortest_window, 0.7 * trace.spacing):
            break
        if (least_windows - 0.5) * window > now - starts[0]:
            continue
        gain = kept[-1] - kept[bisect_left(starts, now - (MOST_WINDOWS + 0.05) * window)]
        if gain < LEAST_GAIN:
            break
        if best and gain < 8 * window * best.rate:
            continue
        climb = find_climb(trace, window, least_windows)
        if (
            climb
            and (best is None or climb.rate > 2 * best.rate)
            and _stands_out(trace, climb)
            and new_ground(trace, climb, remember_from) > 0.5
            and not has_stalled(trace, climb.since, (2 * shortest_window, math.inf))
        ):
            best = climb
    return best


def _stands_out(trace: Trace, climb: Climb) -> bool:
    """Whether the gain is more than an allocator's drift, and more than the luck of sampling."""
    size = trace.kept[climb.first]
    if climb.gained < max(LEAST_GAIN, (0.002 if climb.evenness > 0.75 else 0.03) * size):
        return False
    return climb.gained > sampling_error(trace, climb)


def sampling_error(trace: Trace, climb: Climb) -> float:
    """The fewer readings a window has, the more its lowest can miss the bottom of a cycle."""
    rate, peaks, kept = climb.rate, trace.peaks, trace.kept
    swing = max(
        peaks[index] - kept[index] - rate * (trace.ends[index] - trace.starts[index])
        for index in range(climb.first, len(peaks))
    )
    return swing * min(2.0, 8 * trace.spacing / climb.window)


def growth_at(past: Past, subject: Subject, time: float = math.inf) -> Growth | None:
    """The growth that was published at that time, or when the series ended."""
    trace = _until(past, subject, time)
    climb = steady_climb(trace) if trace else None
    return climb.growth if climb else None


def last_growth(past: Past, subject: Subject, until: float | None = None) -> Growth | None:
    """The growth that led up to a death, even if it lasted only seconds.

    At its limit a cgroup stands still for a while before the kernel kills. So a climb that has
    stalled still counts, if nothing else took much memory after it.
    """
    whole = _until(past, subject, math.inf if until is None else until)
    total = whole and _until(past, Subject(subject.resource), whole.now)
    stall = 0.0
    while whole and stall <= _LONGEST_STALL and (trace := _until(past, subject, whole.now - stall)):
        climb = steady_climb(trace, WINDOWS[0])
        if climb and stall <= max(60.0, 1.5 * climb.seconds):
            peaks = total.peaks[total.index(trace.now) :] if total else [0.0]
            own = max(whole.peaks[whole.index(trace.now) :]) - trace.peaks[-1]
            if max(peaks) - peaks[0] - own < 0.25 * climb.gained:
                return climb.growth
        stall += max(1.0, stall / 4)
    return None


def _until(past: Past, subject: Subject, time: float) -> Trace | None:
    if (series := past.series.get(subject)) is None:
        return None
    stop = min(series.stop, bisect_right(past.ends, time))
    return Trace(past.starts, past.ends, series, stop) if stop > series.first else None
