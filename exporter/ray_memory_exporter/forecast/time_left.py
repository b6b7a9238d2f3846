"""When a resource will reach its threshold, and how sure that is."""

import math
from collections.abc import Sequence
from itertools import pairwise

from ray_memory_exporter.forecast.climb import Climb
from ray_memory_exporter.forecast.outlook import Exhaustion
from ray_memory_exporter.forecast.rule import Rule
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.model.snapshot import Identity

_RECENT = 0.4  # Peaks within this last share of a climb's time are expected again.
# They will be higher by this share of the growth since. It is below 1 since a leak in steps may not
# have risen at all.
_LIFT = 0.6
_HELD = 0.25  # Memory that was held for this share of a climb's time was no peak.
_LARGE_FALL = 0.1  # of the room
_SPEEDING = 1.08  # A climb speeds up if each window is this much steeper than the one before.
_EVEN_DOUBT = 0.25  # of the time left, for a climb that is perfectly even
_SMOOTHING = 1 / 8  # of the time left or so far: the time over which an estimate drifts
_REAL_CHANGE = 2.5  # An estimate that changes by more than this factor is not smoothed.


def room_above_peaks(scene: Scene, since: float, rate: float) -> float:
    """Returns the room that a climb's recent peaks would leave if they came now."""
    total, now = scene.trace(), scene.now
    first = total.index(now - _RECENT * (now - since))
    highest, freed, large = float(scene.level.used), 0.0, _LARGE_FALL * scene.room
    for at in reversed(range(first, len(total.floors))):
        if at and total.floors[at - 1] - total.floors[at] > large:
            for_good = _freed_for_good(scene, at, _HELD * (now - since), rate)
            freed += for_good if for_good > large else 0.0
        highest = max(highest, total.peaks[at] - freed + _LIFT * rate * (now - total.ends[at]))
    return max(0.0, scene.level.threshold - highest)


def _freed_for_good(scene: Scene, at: int, seconds: float, rate: float) -> float:
    """Returns how much of the total's fall in interval `at` was more than the end of a peak.

    That is what had been held for `seconds` or went with ended processes, less what has been
    taken again since. The climb's own growth at `rate` is allowed for.
    """
    total, index = scene.trace(), scene.ledger.total.first + at
    floors, ends = total.floors, total.ends

    def lowest(start: float, stop: int) -> float:
        span = range(min(total.index(start), stop - 1), stop)
        return min(floors[each] + rate * (ends[at] - ends[each]) for each in span)

    ended = 0.0
    for who, life in scene.ledger.processes.items():
        if life.first < index <= life.stop <= index + 1 and not scene.held(who):
            size = life.floors[index - 1 - life.first]
            ended += _leaked(scene.trace(who), rate) if _recurs(scene, who, size, index) else size
    held = max(lowest(ends[at - 1] - seconds, at), min(floors[at] + ended, floors[at - 1]))
    return held - max(floors[at], lowest(scene.now - _HELD * (scene.now - ends[at]), len(floors)))


def _leaked(life: Trace, rate: float) -> float:
    """Returns what a process had leaked, judged by the later half of its life, at most `rate`."""
    seconds = life.now - life.starts[0]
    late_gain = life.kept_between(life.now - seconds / 2, life.now)
    return min(2 * late_gain, rate * seconds)


def _recurs(scene: Scene, process: Identity, size: float, index: int) -> bool:
    """Whether it is a task's worker, or its class had given back about as much before `index`."""
    if process.labels.role == "task" or not (group := scene.ledger.groups.get(process.group)):
        return True
    floors = group.floors[1 : max(1, index - group.first)]
    return any(peak - floor > size / 2 for peak, floor in zip(group.peaks, floors, strict=False))


def exhaustion(
    scene: Scene, climbs: Sequence[Climb], rule: Rule, before: "tuple[float, Exhaustion] | None"
) -> Exhaustion:
    """Returns when `climbs` will together have used up the room.

    `before` is when the last estimate was made, and that estimate.
    """
    now, main = scene.now, max(climbs, key=lambda climb: climb.rate)
    rate, acceleration = map(sum, zip(*map(_pace, climbs), strict=True))
    room, lasted = room_above_peaks(scene, main.since, rate), now - main.since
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
