"""When a resource will reach its threshold, and how sure that is."""

import math
from collections.abc import Sequence
from itertools import pairwise

from ray_memory_exporter.forecast.climb import Climb
from ray_memory_exporter.forecast.outlook import Exhaustion
from ray_memory_exporter.forecast.scene import Scene


def room_above_peaks(scene: Scene, since: float, rate: float, share: float = 0.4) -> float:
    """A job dies at a peak. So the room is what the peaks of that last share of a climb would
    leave, if they came now."""
    total, now = scene.trace(), scene.now
    first = total.index(now - share * (now - since))
    peaks = zip(total.peaks[first:], total.ends[first:], strict=True)
    # A leak that comes in steps has not risen since its last, so the rise counts only in part.
    highest = max(peak + 0.6 * rate * (now - end) for peak, end in peaks)
    return max(0.0, scene.level.threshold - highest)


def exhaustion(
    scene: Scene, climbs: Sequence[Climb], before: "tuple[float, Exhaustion] | None"
) -> Exhaustion:
    """`climbs` fill the resource together. `before` is the last estimate, and when it was made."""
    now, main = scene.now, max(climbs, key=lambda climb: climb.rate)
    paces = [_pace(climb) for climb in climbs]
    rate, acceleration = sum(pace[0] for pace in paces), sum(pace[1] for pace in paces)
    room = room_above_peaks(scene, main.since, rate)
    left = 2 * room / (rate + math.sqrt(rate * rate + 2 * acceleration * room))
    # The further ahead, and the less even the climb, the wider the range.
    spread = 0.13 + 0.09 * math.log1p(left / (now - main.since)) + 0.3 * (1 - main.evenness)
    soonest = left * room_above_peaks(scene, main.since, rate, 1.0) / room if room else 0.0
    earliest = soonest * math.exp(-spread)
    latest = (
        room / rate * math.exp(spread) + main.window * (1 - main.evenness) + scene.trace().spacing
    )
    if before and 0.4 < (old := before[1].at - now) / (left + 1) < 2.5:
        # A figure that people watch should drift, not jump. A real change is let through.
        keep = math.exp(-(now - before[0]) / (min(left, now - main.since) / 8 + 1))
        left = keep * old + (1 - keep) * left
    return Exhaustion(now + left, now + min(earliest, left), now + max(latest, left), rate)


def _pace(climb: Climb) -> tuple[float, float]:
    """The rate now, and how fast that rises. Any rate wanders, so it must rise again and again."""
    rates = climb.rates[:-1]
    if len(rates) < 3 or any(late < 1.08 * early for late, early in pairwise(rates)):
        return climb.rate, 0.0
    acceleration = (rates[0] - rates[-1]) / ((len(rates) - 1) * climb.window)
    return rates[0] + acceleration * climb.window / 2, acceleration
