"""The one answer to "does it grow, and how fast?": a rate, flat, or too short to tell.

A trend is a measurement. An earlier, higher peak does not change it, and neither does the room
that is left. Whether growth is a danger is decided in `risk`.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from ray_memory_exporter.forecast.climb import MOST_WINDOWS, WINDOWS, Climb, find_climb, has_stalled
from ray_memory_exporter.forecast.outlook import Growth
from ray_memory_exporter.forecast.trace import Trace, trace_until
from ray_memory_exporter.history.levels import Subject
from ray_memory_exporter.history.series import Past, Series
from ray_memory_exporter.model.snapshot import Identity

LEAST_GAIN = 4 << 20
STEADY_WINDOW = 8.0  # Four of these make the shortest growth that is published.
SURE_WINDOWS = 4  # A climb through fewer windows could be a few steps that are now over.
_STEEPER = 2.0  # A climb on top of another is a new one if it is this much steeper.
# An allocator drifts by these shares of what it holds: evenly by very little, and in steps by more.
_EVEN_DRIFT, _UNEVEN_DRIFT, _VERY_EVEN = 0.002, 0.03, 0.75
_NOISE = 5.0  # By chance, noise lines up into a climb of this many of its usual falls.
_CYCLE_READINGS = 8  # A window with fewer readings than this can miss the bottom of a cycle.
_SAME_HEIGHT, _SAME_PACE = 0.7, 4.0  # how alike the climbs of one cycle are
# How long a climb can stand still at its limit before the kill: at most, and in any case.
_LONGEST_STALL, _USUAL_STALL = 600.0, 60.0
_STALL_STEP = 1.25  # from one length of stall that is tried to the next
# Shares of a gain: its last part, much of it, and what new processes must have taken.
_LAST_PART, _MUCH, _NEW_LIFE = 0.1, 0.25, 1 / 3

Members = Callable[[], Iterable[Trace]]
"""Gives the traces of the living processes that a group or a total is made of."""


class Trend(NamedTuple):
    """Rates are bytes a second, and `low` to `high` is the rate's 80% interval.

    Unless it is growing, the rate is 0. If it is too short to tell, `high` is how fast it may be
    growing, which is infinite if it has hardly been read.
    """

    state: Literal["growing", "flat", "too_short"]
    bytes_per_second: float = 0.0
    low: float = 0.0
    high: float = 0.0
    since: float = 0.0
    gained: float = 0.0

    @property
    def growth(self) -> Growth | None:
        is_growing = self.state == "growing"
        return Growth(self.bytes_per_second, self.since, self.gained) if is_growing else None


FLAT = Trend("flat")
UNREAD = Trend("too_short", high=math.inf)


class EarlierClimb(NamedTuple):
    """An earlier climb of a series, whose gain it has since given back."""

    began: float
    ended: float  # when it was at its highest
    fell: float  # when it was back down
    height: float


def trend_of(
    trace: Trace, members: Members = tuple, shortest_window: float = STEADY_WINDOW
) -> Trend:
    """Returns the trend of a series at the end of its trace."""
    if climb := steady_climb(trace, members, shortest_window):
        return _growing(climb)
    if trace.now - trace.starts[0] < SURE_WINDOWS * max(shortest_window, trace.spacing):
        return UNREAD
    if climb := steady_climb(trace, members, shortest_window, least_windows=2):
        return Trend("too_short", high=climb.rate, since=climb.since, gained=climb.gained)
    return FLAT


def _growing(climb: Climb) -> Trend:
    return Trend("growing", climb.rate, *climb.interval, climb.since, climb.gained)


def trend_at(past: Past, subject: Subject, time: float = math.inf) -> Trend:
    """Returns the trend that was published at `time`, or when the series ended."""
    trace = trace_until(past, subject, time)
    return trend_of(trace, _members(past, subject, trace.now)) if trace else UNREAD


def trend_since(past: Past, subject: Subject, start: float) -> Trend:
    """Returns the trend of the readings after `start` alone, even if they cover only seconds."""
    first = bisect_right(past.starts, start)
    series = past.series.get(subject)
    if series is None or first >= series.stop:
        return UNREAD
    skipped = max(0, first - series.first)
    later = Series(series.first + skipped, series.floors[skipped:], series.peaks[skipped:])
    return trend_of(Trace(past.starts, past.ends, later), shortest_window=STEADY_WINDOW / 2)


def last_trend(past: Past, subject: Subject, until: float = math.inf) -> Trend:
    """Returns the trend that led up to a death at `until`, even if it lasted only seconds.

    At its limit a cgroup stands still for a while before the kernel kills. So a climb that has
    stalled still counts, if nothing else took much memory after it.
    """
    if (whole := trace_until(past, subject, until)) is None:
        return UNREAD
    total = trace_until(past, Subject(subject.resource), whole.now) or whole
    members, stall = _members(past, subject, whole.now), 0.0
    while stall <= _LONGEST_STALL and (trace := trace_until(past, subject, whole.now - stall)):
        climb = steady_climb(trace, members, WINDOWS[0])
        if climb and stall <= max(_USUAL_STALL, climb.seconds):
            # The others' rise counts from the climb's own end, which its last window may overlap.
            ended = trace.ends[bisect_left(trace.kept, trace.kept[-1] - _LAST_PART * climb.gained)]
            # Those that climbed beside it, as a pool's other leakers do, are taken as one with it.
            together = max(climb.gained, total.kept_between(climb.since, ended))
            if _rise_after(total, ended) - _rise_after(whole, ended) < _MUCH * together:
                return _growing(climb)
        stall = max(stall + 1.0, stall * _STALL_STEP)
    trend = trend_of(whole, members, WINDOWS[0])
    return FLAT if trend.growth else trend  # That growth had ended before the others' began.


def steady_climb(
    trace: Trace,
    members: Members = tuple,
    shortest_window: float = STEADY_WINDOW,
    least_windows: int = SURE_WINDOWS,
) -> Climb | None:
    """Returns the climb behind a trend: the newest one that is not one more turn of a cycle."""
    for climb in reversed(list(climbs(trace, shortest_window, least_windows))):
        rises = earlier_climbs(trace, climb)
        if not rises or is_new_life(climb, rises[0], members):
            return climb
    return None


def climbs(
    trace: Trace,
    shortest_window: float,
    least_windows: int,
    least_gain: float = LEAST_GAIN,
    is_hasty: bool = False,
) -> Iterator[Climb]:
    """Yields the longest climb that is under way, then each much steeper one on top of it.

    With `is_hasty`, which the guard needs, it yields a climb for every length of window, even one
    that could be drift or has paused.
    """
    kept, starts, now = trace.kept, trace.starts, trace.now
    least_rate, patience = 0.0, (2 * shortest_window, math.inf)
    for window in reversed(WINDOWS):
        if window < max(shortest_window, trace.spacing / math.sqrt(2)):
            return
        if (least_windows - 0.5) * window > now - starts[0]:
            continue
        gain = kept[-1] - kept[bisect_left(starts, now - (MOST_WINDOWS + 0.5) * window)]
        if gain < least_gain:
            return
        if gain < least_windows * window * least_rate:
            continue
        climb = find_climb(trace, window, least_windows)
        if not climb or climb.rate <= least_rate or climb.gained <= least_gain:
            continue
        if is_hasty:
            if climb.gained > _sampling_error(trace, climb):
                yield climb
        elif stands_out(trace, climb) and not has_stalled(trace, climb.since, patience):
            least_rate = _STEEPER * climb.rate
            yield climb


def stands_out(trace: Trace, climb: Climb) -> bool:
    """Whether the gain is more than an allocator's drift, noise, and the luck of sampling."""
    drift = _EVEN_DRIFT if climb.evenness > _VERY_EVEN else _UNEVEN_DRIFT
    if climb.gained < max(LEAST_GAIN, drift * trace.kept[climb.first]):
        return False
    moves = sorted(late - early for early, late in pairwise(trace.floors[climb.first :]))
    usual_fall = -moves[len(moves) // 4]
    return climb.gained > max(_NOISE * usual_fall, _sampling_error(trace, climb))


def _sampling_error(trace: Trace, climb: Climb) -> float:
    """Returns how far a window's lowest reading can lie above the bottom of a cycle."""
    rate, peaks, kept = climb.rate, trace.peaks, trace.kept
    swing = max(
        peaks[index] - kept[index] - rate * (trace.ends[index] - trace.starts[index])
        for index in range(climb.first, len(peaks))
    )
    return swing * min(2.0, _CYCLE_READINGS * trace.spacing / climb.window)


def earlier_climbs(trace: Trace, climb: Climb) -> list[EarlierClimb]:
    """Returns the earlier climbs of about this one's height and pace, newest first."""
    floors, peaks, base = trace.floors, trace.peaks, trace.kept[climb.first]
    # The climb's first window can hold the end of the rise before it.
    stop = floors.index(base, climb.first) + 1
    if max(peaks[:stop]) < base + _SAME_HEIGHT * climb.gained:
        return []
    lows = [at for at in range(stop) if at == 0 or floors[at] < base + _MUCH * climb.gained]
    rises = []
    for low, next_low in pairwise(lows):
        height = max(peaks[low : next_low + 1]) - base
        if height >= _SAME_HEIGHT * climb.gained:
            top = next(
                at for at in range(low, stop) if peaks[at] >= base + (1 - _LAST_PART) * height
            )
            seconds = max(trace.ends[top] - trace.starts[low], trace.spacing)
            if 1 / _SAME_PACE < (peaks[top] - floors[low]) / seconds / climb.rate < _SAME_PACE:
                rises.append(
                    EarlierClimb(
                        trace.starts[low], trace.starts[top], trace.starts[next_low], height
                    )
                )
    return rises[::-1]


def is_new_life(climb: Climb, before: EarlierClimb, members: Members) -> bool:
    """Whether a climb is that of processes which started after an earlier climb.

    If so, the fall between the two was no cycle: a process ended, as a restarted leaker does.
    """
    newer = (each for each in members() if each.starts[0] > before.ended)
    return (
        sum(each.kept_between(climb.since, each.now) for each in newer) > _NEW_LIFE * climb.gained
    )


def _members(past: Past, subject: Subject, time: float) -> Members:
    def traces() -> Iterator[Trace]:
        for each in () if isinstance(subject.holder, Identity) else past.series:
            resource, who = each
            if resource == subject.resource and isinstance(who, Identity):
                trace = subject.holder in (None, who.group) and trace_until(past, each, time)
                if trace and trace.now >= time:
                    yield trace

    return traces


def _rise_after(trace: Trace, time: float) -> float:
    peaks = trace.peaks[min(bisect_left(trace.ends, time), len(trace.ends) - 1) :]
    return max(peaks) - peaks[0]
