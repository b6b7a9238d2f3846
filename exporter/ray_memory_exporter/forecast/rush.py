"""The fast path: who is climbing, and how fast, when the threshold is only moments away."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise

from ray_memory_exporter.attribution.group_sums import UNATTRIBUTED
from ray_memory_exporter.forecast.blame import Culprit
from ray_memory_exporter.forecast.climb import WINDOWS, Climb, has_stalled, new_ground
from ray_memory_exporter.forecast.outlook import Phase, Rush
from ray_memory_exporter.forecast.phases import PhaseCall, is_expected, running_calls
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.forecast.trend import LEAST_GAIN, climbs
from ray_memory_exporter.model.snapshot import Identity

_AHEAD_SECONDS = 120.0
_PEAK_SECONDS = 4 * 3600.0  # The job's own peaks are learned from this much of its past.
_LATELY_SECONDS = 60.0
_LEAST_WINDOWS = 3
_STILL = 1 << 20
_NEW_GROUND = 0.5  # of a climb, which must lie above all that its holder has held before
_PACE_SECONDS = 20.0  # over which the total's pace is taken
_PAUSED, _SHORTEST_PAUSE_SECONDS = 1 / 8, 2.0  # Below this share of its rate, a climb may be over.
_SAME_PACE = 3.0  # A rise within this factor of the climb before a pause continues that climb.
_STEP_READINGS = 30  # The largest step is taken from this many.
_CYCLES = 3  # The next peak is taken to be as high as the highest of this many.


def near_enough(threshold: int) -> float:
    """Returns how close to the threshold counts as having reached it.

    Healthy jobs peak within 5% of it on a small node, and within 2% on a large one.
    """
    return min(0.03 * threshold, max(0.01 * threshold, 64 << 20))


def close_call(threshold: int) -> float:
    """Returns the usage above which a job has only just escaped, or is about to be killed."""
    return threshold - 2 * near_enough(threshold)


def find_rush(
    scene: Scene, known_rate: float, phases: Sequence[Phase], is_warned: bool
) -> Rush | None:
    """Returns a rush if the threshold is minutes away or a warning stands, and someone climbs.

    `known_rate` is that of the steady growth, which may be too slow to show within seconds.
    """
    total, threshold, now = scene.trace(), scene.level.threshold, scene.now
    line = close_call(threshold)
    expected = [each for each in phases if is_expected(each, now)]
    # At most this much lies between the usage and the peak of a phase.
    used, ahead = scene.level.used, 0.0
    for each in expected:
        ahead = max(ahead, each.rise + each.growth, threshold - each.headroom - used)
    if len(total.starts) <= _LEAST_WINDOWS or not (
        is_warned or _highest_soon(total, known_rate, used + ahead) > line
    ):
        return None
    in_phase = running_calls(scene, phases)
    rising, others, growers = _sort_out([scene, *scene.nested.values()], in_phase)
    if not rising:
        return None
    rate = sum(climb.rate for _, climb in rising.values())
    # Memory that is being freed is unattributed for a moment, which is no peak of the job's.
    cyclers = [t for who, t in others.items() if getattr(who, "role", "") != UNATTRIBUTED]
    rise, swing = _next_peak(cyclers, total)
    own_rise = sum(_below_own_peak(*each) for each in rising.values())
    peak = used + rise + own_rise
    # A leaker goes on leaking during a call, which will not give that part back.
    passing = {
        who: max(0.0, call.held - (growers[who].rate if who in growers else 0) * (now - call.began))
        for who, call in in_phase.items()
    }
    floor = used - sum(passing.values())
    phase_peak = max((_phase_peak(each, scene, floor, growers) for each in expected), default=0.0)
    if not is_warned and max(peak, phase_peak) + rate * _AHEAD_SECONDS < line:
        return None
    longest = max((climb for _, climb in rising.values()), key=lambda climb: climb.gained)
    lately = now - min((now - longest.since) / 3, _LATELY_SECONDS)
    risers = {who: _risen(trace, lately) for who, trace in others.items()}
    for who, held in passing.items():  # Only what a call takes beyond its usual rise is news.
        if who.group in risers:
            risers[who.group] -= held
        risers[who] = max(risers.get(who, 0.0), held) - in_phase[who].usual
    return Rush(
        rate,
        peak,
        swing + own_rise,
        sum(_largest_step(*each) for each in rising.values()),
        {who: climb.growth for who, climb in growers.items()},
        {who: risen for who, risen in risers.items() if risen > LEAST_GAIN},
        phase_peak,
        passing,
    )


def _phase_peak(
    phase: Phase, scene: Scene, floor: float, growers: Mapping[Culprit, Climb]
) -> float:
    """Returns the usage that a phase would reach if it came now.

    Its headroom counts new memory only once that has stayed a while, which is too late here. So the
    phase is put on top of `floor`, as far as the growers' gain since its last call explains that.
    """
    known = scene.level.threshold - phase.headroom
    since = (scene.of(who).trace(who).kept_between(phase.last_began, scene.now) for who in growers)
    return min(max(known, floor + phase.rise + phase.growth), known + sum(since))


def _highest_soon(total: Trace, known_rate: float, phase_peak: float) -> float:
    """Returns the highest that usage could soon be. It is cheap, and rules most moments out."""
    now, first = total.now, total.index(total.now - _PEAK_SECONDS)
    lately = min(total.index(now - _PACE_SECONDS), len(total.starts) - 2)
    moved = (total.peaks[-1] - total.kept[lately]) / (now - total.starts[lately])
    peaks = zip(total.peaks[first:], total.ends[first:], strict=True)
    highest = max(peak + known_rate * (now - time) for peak, time in peaks)
    return max(highest, phase_peak) + max(moved, known_rate) * _AHEAD_SECONDS


def _sort_out(
    scenes: Sequence[Scene], in_phase: Mapping[Identity, PhaseCall]
) -> tuple[dict[Culprit, tuple[Trace, Climb]], dict[Culprit, Trace], dict[Culprit, Climb]]:
    """Returns those that climb, the others, and the climbs that are not a running phase's.

    A group counts as one holder, unless a process of it climbs.
    """
    rising: dict[Culprit, tuple[Trace, Climb]] = {}
    others: dict[Culprit, Trace] = {}
    growers: dict[Culprit, Climb] = {}
    began: dict[Culprit, float] = {}
    for who, call in sorted(in_phase.items(), key=lambda each: -each[1].began):
        began[who] = began[who.group] = call.began

    def is_rising(scene: Scene, who: Culprit) -> bool:
        climb = lasting = _climb(scene, who)
        if who in began:
            lasting = _climb(scene, who, until=began[who])
        if lasting:
            growers[who] = lasting
        if climb := climb or lasting:
            rising[who] = scene.trace(who), climb
        return climb is not None

    for scene in scenes:
        split = {who.group for who in scene.level.processes if is_rising(scene, who)}
        for process in scene.level.processes:
            if process not in rising and process.group in split:
                others[process] = scene.trace(process)
        for group in scene.level.groups:
            if not (group in split or group in scenes[0].nested or is_rising(scene, group)):
                others[group] = scene.trace(group)
    return rising, others, growers


def _climb(scene: Scene, holder: Culprit, until: float = math.inf) -> Climb | None:
    """Returns a holder's climb. One that has resumed after a pause counts from its first start."""
    series, history = scene.series(holder), scene.history
    stop = min(series.stop, bisect_left(history.ends, until))
    if stop - series.first <= _LEAST_WINDOWS or series.floors[-1] - min(series.floors) < LEAST_GAIN:
        return None
    trace = Trace(history.starts, history.ends, series, stop)
    rate_now = (trace.kept[-1] - trace.kept[-3]) / (trace.now - trace.ends[-3])
    climb = _largest_climb(trace)
    # There is no time to wait and see whether a pause is over, so one rise ends it.
    patience = _SHORTEST_PAUSE_SECONDS, math.inf
    if climb and rate_now < _PAUSED * climb.rate and has_stalled(trace, climb.since, patience):
        return None
    if rate_now > 0 and (pause := _last_pause(trace)):
        before = _largest_climb(Trace(history.starts, history.ends, series, series.first + pause))
        if before and 1 / _SAME_PACE < rate_now / before.rate < _SAME_PACE:
            gained = trace.kept[-1] - trace.kept[before.first]
            return before._replace(gained=gained) if not climb or gained > climb.gained else climb
    return climb


def _largest_climb(trace: Trace) -> Climb | None:
    """Returns the largest climb to sizes that the holder has not had, so not one of its cycle."""
    found = climbs(trace, WINDOWS[0], _LEAST_WINDOWS, is_hasty=True)
    by_gain = sorted(found, key=lambda climb: -climb.gained)
    return next((each for each in by_gain if new_ground(trace, each) > _NEW_GROUND), None)


def _last_pause(trace: Trace) -> int:
    """Returns how many intervals came before the latest time that it stood still, or 0."""
    kept = trace.kept
    still = (at for at in reversed(range(2, len(kept))) if kept[at] - kept[at - 2] < _STILL)
    return bisect_left(kept, kept[next(still, 0)] - _STILL)


def _below_own_peak(trace: Trace, climb: Climb) -> float:
    """Returns how far a climber lies below its recent peak, as one with a cycle does."""
    return max(trace.peaks[trace.index(trace.now - 2 * climb.window) :]) - trace.peaks[-1]


def _largest_step(trace: Trace, climb: Climb) -> float:
    records = trace.records(max(climb.first, len(trace.starts) - _STEP_READINGS))
    return max(late - early for early, late in pairwise(records))


def _risen(trace: Trace, since: float) -> float:
    """Returns how far it now lies above everything that it had held before that time."""
    before = trace.peaks[trace.index(trace.now - _PEAK_SECONDS) : trace.index(since)]
    return trace.peaks[-1] - max(before, default=0.0)


def _next_peak(traces: Sequence[Trace], total: Trace) -> tuple[float, float]:
    """Returns how far the sum of the traces will rise at its next peak, and its cycle's depth.

    It has a cycle only if it has peaked, fallen and peaked again. So neither a single spike nor a
    lasting fall counts.
    """
    times = total.ends[total.index(total.now - _PEAK_SECONDS) :]
    floors, peaks = [0.0] * len(times), [0.0] * len(times)
    for trace in traces:
        for back in range(-min(len(times), len(trace.starts)), 0):
            floors[back] += trace.floors[back]
            peaks[back] += trace.peaks[back]
    before, after = list(accumulate(peaks, max)), list(accumulate(reversed(peaks), max))[::-1]
    rims = {at: min(before[at - 1], after[at + 1]) for at in range(1, len(times) - 1)}
    deepest = max((rim - floors[at] for at, rim in rims.items()), default=0.0)
    if deepest < LEAST_GAIN:
        return 0.0, 0.0
    runs = groupby(rims, key=lambda at: rims[at] - floors[at] > deepest / 2)
    valleys = [list(run) for is_valley, run in runs if is_valley][-_CYCLES:]
    began, ended = times[valleys[0][0] - 1], times[valleys[-1][-1] + 1]
    if total.now - ended > 2 * (ended - began):  # The cycle has stopped.
        return 0.0, 0.0
    return max(0.0, max(rims[valley[0]] for valley in valleys) - peaks[-1]), deepest
