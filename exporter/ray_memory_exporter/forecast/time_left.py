"""When a resource will reach its threshold, and how sure that is."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from ray_memory_exporter.forecast.climb import Climb
from ray_memory_exporter.forecast.outlook import Exhaustion
from ray_memory_exporter.forecast.rule import Rule
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.model.snapshot import GroupLabels

_RECENT = 0.4  # The peaks of this last share of a climb are expected again,
_LIFT = 0.6  # higher by this share of the growth since. A leak in steps has not risen between them.
_SPEEDING = 1.08  # A climb speeds up if each window is this much steeper than the one before.
_EVEN_DOUBT = 0.25  # of the time left, for a climb that is perfectly even
_SMOOTHING = 1 / 8  # of the time left or so far: the time over which an estimate drifts
_REAL_CHANGE = 2.5  # An estimate that changes by more than this factor is not smoothed.


def room_above_peaks(
    scene: Scene, since: float, rate: float, leaking: Iterable[GroupLabels] = ()
) -> float:
    """Returns the room that a climb's recent peaks would leave if they came now.

    What the `leaking` groups have since given back by a restart is no part of those peaks.
    """
    total, now = scene.trace(), scene.now
    first = total.index(now - _RECENT * (now - since))
    lifts = [_LIFT * rate * (now - end) for end in total.ends[first:]]
    peaks = [peak + lift for peak, lift in zip(total.peaks[first:], lifts, strict=True)]
    for group in leaking:
        for back, freed in _freed_by_restarts(scene.of(group), group, lifts):
            peaks[back] -= freed
    return max(0.0, scene.level.threshold - max(peaks))


def _freed_by_restarts(
    scene: Scene, group: GroupLabels, lifts: Sequence[float]
) -> Iterator[tuple[int, float]]:
    """Yields how far a group's lifted size lay above today's, in processes that have since ended.

    `lifts` are those of the last intervals. Each figure comes with its index from the end.
    """
    stop, held = len(scene.history.ends), scene.held(group)
    ended = [s for who, s in scene.ledger.processes.items() if s.stop < stop and who.group == group]
    if not ended or held is None:
        return
    own = scene.series(group)
    for at in range(max(stop - len(lifts), own.first), stop):
        gone = sum(each.floors[at - each.first] for each in ended if each.first <= at < each.stop)
        yield at - stop, min(gone, max(0.0, own.floors[at - own.first] + lifts[at - stop] - held))


def exhaustion(
    scene: Scene,
    climbs: Sequence[Climb],
    leaking: Iterable[GroupLabels],
    rule: Rule,
    before: "tuple[float, Exhaustion] | None",
) -> Exhaustion:
    """Returns when `climbs` will together have used up the room.

    `leaking` are the groups that are warned of. `before` is when the last estimate was made, and
    that estimate.
    """
    now, main = scene.now, max(climbs, key=lambda climb: climb.rate)
    rate, acceleration = map(sum, zip(*map(_pace, climbs), strict=True))
    room, lasted = room_above_peaks(scene, main.since, rate, leaking), now - main.since
    left = 2 * room / (rate + math.sqrt(rate * rate + 2 * acceleration * room))
    if before and 1 / _REAL_CHANGE < (old := before[1].at - now) / (left + 1) < _REAL_CHANGE:
        keep = math.exp(-(now - before[0]) / (_SMOOTHING * min(left, lasted) + 1))
        left = keep * old + (1 - keep) * left
    # The end is less sure the further off it is, and the less even the climb.
    doubt = (left + main.window) * (_EVEN_DOUBT + 1 - main.evenness) + scene.trace().spacing
    earliest = left * math.exp(-rule.earliest * doubt / (left + 1))
    return Exhaustion(now + left, now + earliest, now + left + rule.latest * doubt, rate)


def _pace(climb: Climb) -> tuple[float, float]:
    """Returns the rate now, and how fast that rises."""
    rates = climb.rates[:-1]
    if len(rates) < 3 or any(late < _SPEEDING * early for late, early in pairwise(rates)):
        return climb.rate, 0.0
    acceleration = (rates[0] - rates[-1]) / ((len(rates) - 1) * climb.window)
    return rates[0] + acceleration * climb.window / 2, acceleration
