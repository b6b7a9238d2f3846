"""Finds a climb: a floor that rose evenly through several adjacent windows, up to now.

One step, one spike or one finished load lifts the floor in one window only. A cycle lifts it in
none of the windows that are longer than its period. So each length of window is tried in turn.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ray_memory_exporter.forecast.outlook import Growth
from ray_memory_exporter.forecast.trace import Trace

WINDOWS = tuple(2 ** (step / 2) for step in range(31))  # from 1 second to 9 hours
MOST_WINDOWS = 6
_EVEN = 0.35  # No window's rate is below this share of the mean.
_STEEP = 3.0  # An older window that is this much steeper was something else, such as a load.
_PARTIAL = 0.8  # An oldest window with less than this share of any other's rate is partly flat.
_OLDER = 0.8  # the weight of a window, beside the next newer one
_STUDENT_80 = 1.5  # standard errors to each side of an 80% interval, for four to six windows
_JITTER = 0.05  # of a window. A reading that much too early still begins it.
_LEAST_PEAK_WINDOWS = 3
_FELL_BACK = 1 / 3  # of the peaks' gain
_SLOWING = 0.75  # A climb that levels off gains less than this share of the stretch before.
_STRETCHES = (0.15, 0.35, 0.55, 0.75, 0.95)  # of its time, which leaves out both ragged ends
_PAUSE_STEPS = 32  # A climb pauses while it gains less than one of this many equal steps.
# A pause is too long beyond this many usual ones, and this many more for a climb of a single step.
# One within this share of the climb's time never is.
_PAUSES, _MORE_PAUSES, _SHORT_PAUSE = 2.5, 8.0, 0.1


class Climb(NamedTuple):
    window: float
    rates: Sequence[float]  # one for each window, newest first
    first: int  # the trace's interval at which it starts
    since: float
    gained: float
    of_peaks: bool = False

    @property
    def whole_rates(self) -> Sequence[float]:
        """The windows' rates, less the oldest if the climb began only late in that window."""
        rates = self.rates
        return rates[:-1] if len(rates) > 2 and rates[-1] < _PARTIAL * min(rates[:-1]) else rates

    @property
    def rate(self) -> float:
        """The mean rate, in which recent windows count for more."""
        rates = self.whole_rates
        weights = [_OLDER**age for age in range(len(rates))]
        return sum(r * w for r, w in zip(rates, weights, strict=True)) / sum(weights)

    @property
    def seconds(self) -> float:
        """How long it rose: its gain over its mean rate, with each window weighted by its gain.

        A nearly flat window so adds little to the time.
        """
        return self.gained * sum(self.rates) / sum(rate * rate for rate in self.rates)

    @property
    def evenness(self) -> float:
        """The slowest window's rate as a share of the mean: 1 for a straight line."""
        return min(self.rates) * len(self.rates) / sum(self.rates)

    @property
    def interval(self) -> tuple[float, float]:
        """The rate's 80% interval, from how much its windows differ."""
        rate, rates = self.rate, self.whole_rates
        variance = sum((each - rate) ** 2 for each in rates) / (len(rates) - 1)
        error = _STUDENT_80 * (variance / len(rates)) ** 0.5
        return max(0.0, rate - error), rate + error

    @property
    def growth(self) -> Growth:
        return Growth(self.rate, self.since, self.gained)


def find_climb(trace: Trace, window: float, least_windows: int) -> Climb | None:
    """Returns the climb through windows of this length, if it spans at least so many."""
    edges = _edges(trace, window)
    if len(edges) <= least_windows:
        return None
    kept, starts = trace.kept, trace.starts
    if kept[edges[least_windows - 1]] <= kept[edges[least_windows]]:
        return None
    rises = [kept[late] - kept[early] for late, early in pairwise(edges)]
    spans = [starts[late] - starts[early] for late, early in pairwise(edges)]
    # The newest window's floor is not known yet, so there the peak must have risen as well.
    peaks, (_, one, two) = trace.peaks, edges[:3]
    peak_rise = max(peaks[one:]) - max(peaks[two:one])
    rises[0] = min(rises[0], peak_rise * spans[0] / (trace.now - trace.ends[one - 1]))
    count = _even_count([rise / span for rise, span in zip(rises, spans, strict=True)])
    if count < least_windows:
        return None
    rates = [rise / span for rise, span in zip(rises[:count], spans, strict=False)]
    return Climb(window, rates, edges[count], starts[edges[count]], sum(rises[:count]))


def find_peak_climb(trace: Trace, window: float) -> Climb | None:
    """Returns a climb of the peaks, which can grow over a floor that stays put."""
    edges = _edges(trace, window)
    if len(edges) <= _LEAST_PEAK_WINDOWS + 1:
        return None
    edges[0] += 1
    peaks = [max(trace.peaks[early:late]) for late, early in pairwise(edges)]
    rates = [(late - early) / window for late, early in pairwise(peaks)]
    if (count := _even_count(rates)) < _LEAST_PEAK_WINDOWS:
        return None
    first, gained = edges[count], peaks[0] - peaks[count]
    # A floor that rose with the peaks and has fallen back was a climb that is over.
    if min(trace.floors[edges[2] : edges[1]]) - trace.kept[edges[1]] > _FELL_BACK * gained:
        return None
    return Climb(window, rates[:count], first, trace.starts[first], gained, True)


def _edges(trace: Trace, window: float) -> list[int]:
    """Returns the last interval, and the first of each earlier window that has readings."""
    starts = trace.starts
    edges = [len(starts) - 1]
    for count in range(1, MOST_WINDOWS + 1):
        edge = bisect_left(starts, trace.now - (count + _JITTER) * window)
        if edge >= edges[-1] or starts[edge] > trace.now - (count - 0.5) * window:
            break
        edges.append(edge)
    return edges


def _even_count(rates: Sequence[float]) -> int:
    """Returns how many of the newest rates are even."""
    best, total, slowest = 0, 0.0, rates[0]
    for count, rate in enumerate(rates, 1):
        if rate <= 0 or (count > 2 and rate > _STEEP * total / (count - 1)):
            break
        total, slowest = total + rate, min(slowest, rate)
        if slowest >= _EVEN * total / count:
            best = count
    return best


def new_ground(trace: Trace, climb: Climb, remember_from: float = 0.0) -> float:
    """Returns the share of a climb above where the series has already been and come back from.

    It is near 0 for the next tooth of a sawtooth, and for today's traffic after yesterday's.
    A spike that was much shorter than the climb is no precedent for it.
    """
    starts, floors, peaks, first = trace.starts, trace.floors, trace.peaks, climb.first
    oldest, highest = bisect_left(starts, remember_from), max(peaks[first:])
    if climb.of_peaks:
        return (highest - max(peaks[oldest:first], default=0.0)) / climb.gained
    reached = trace.kept[first] + climb.gained
    above = climb.gained
    for index in range(oldest, first):
        if highest - peaks[index] >= above and reached - floors[index] >= above:
            continue
        if trace.ends[index] - starts[index] > climb.window:
            # The interval is too wide to say how long its peak lasted.
            above = min(above, highest - peaks[index])
        else:
            stop = bisect_left(starts, starts[index] + climb.window / 2, index + 1)
            above = min(above, reached - min(floors[index:stop]))
    return above / climb.gained


def spread_out(trace: Trace, since: float, seconds: float, of_peaks: bool = False) -> float:
    """Returns the share of the gain after `since` that came outside its steepest `seconds`."""
    first = trace.index(since)
    levels = trace.records(first) if of_peaks else trace.kept[first:]
    starts, most = trace.starts[first:], 0.0
    for index, start in enumerate(starts[:-1]):
        end = min(bisect_left(starts, start + seconds), len(starts) - 1)
        gain = levels[end] - levels[index]
        # Old intervals are wide, and a gain within a single one may have come at once.
        most = max(
            most, gain if end == index + 1 else gain * min(1, seconds / (starts[end] - start))
        )
    return 1 - most / max(levels[-1] - levels[0], 1.0)


def levels_off(trace: Trace, since: float, room: float) -> bool:
    """Whether a climb slows so regularly that it will stop well short, as a cache's does."""
    length = trace.now - since
    marks = [since + share * length for share in _STRETCHES]
    gains = [trace.kept_between(*part) for part in pairwise(marks)]
    if not all(0 < late < _SLOWING * early for early, late in pairwise(gains)):
        return False
    return gains[-1] / (1 - _SLOWING) < room / 2


def has_stalled(
    trace: Trace, since: float, patience: tuple[float, float], of_peaks: bool = False
) -> bool:
    """Whether a climb has paused for far longer than it ever did before.

    A steady leak is soon known to have stopped, and one that comes in steps is given time for its
    next. `patience` has the shortest pause that can count, and the longest that may not.
    """
    first = trace.index(since)
    levels = trace.records(first) if of_peaks else trace.kept[first:]
    times, step = trace.starts[first:], (levels[-1] - levels[0]) / _PAUSE_STEPS
    pauses, mark, moved_at = [(0.0, since)], levels[0], times[0]
    for index, level in enumerate(levels):
        if level > mark + step:
            pauses.append((times[index - 1] - moved_at, times[index - 1]))
            mark, moved_at = level, times[index]
    pauses.append((trace.now - moved_at, trace.now))
    (longest, ended), (usual, _) = sorted(pauses, reverse=True)[:2]
    lasted = max(trace.now - since, 1.0)
    # The fewer steps it has taken, the less is known of how long a pause can be.
    expected = usual * (_PAUSES + _MORE_PAUSES * usual / lasted)
    allowed = min(max(expected, _SHORT_PAUSE * lasted, patience[0]), patience[1])
    # A rise just now may be the top of a cycle. It ends a pause only once it has lasted.
    return longest > allowed and trace.now - ended < longest / 2
