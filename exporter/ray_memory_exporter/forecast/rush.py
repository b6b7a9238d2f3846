"""The fast path: who is climbing, and how fast, when the threshold is only moments away."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from ray_memory_exporter.forecast.climb import WINDOWS
from ray_memory_exporter.forecast.growth import LEAST_GAIN, steady_climb
from ray_memory_exporter.forecast.outlook import Rush
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.snapshot import Identity

_AHEAD_SECONDS = 120.0
_PEAK_SECONDS = 1800.0  # The job's own peaks are learned from this much of its past.


def find_rush(scene: Scene, nested: Sequence[Scene], known_rate: float) -> Rush | None:
    """`nested` are the scopes within this one.

    `known_rate` is that of the steady growth, which may be too slow to show within seconds.
    """
    total, now, threshold = scene.trace(), scene.now, scene.level.threshold
    if len(total.starts) < 4:
        return None
    lately = min(total.index(now - 20), len(total.starts) - 2)
    moved = (max(total.peaks[lately:]) - total.kept[lately]) / (now - total.starts[lately])
    highest = max(total.peaks[total.index(now - _PEAK_SECONDS) :])
    if highest + (moved + known_rate) * _AHEAD_SECONDS < threshold:
        return None
    growers, swings = [], [0.0]
    for process, trace in _moving([scene, *nested]):
        climb = steady_climb(trace, WINDOWS[0]) or steady_climb(trace, WINDOWS[0], least_windows=3)
        if climb:
            growers.append((process, climb.growth))
        else:
            swings.append(_cycle(trace, 0.0, now - _PEAK_SECONDS)[0])
    if not growers:
        return None
    growers.sort(key=lambda grower: -grower[1].bytes_per_second)
    rate = sum(growth.bytes_per_second for _, growth in growers)
    # Only this life of the leaker counts: its last one's end was no peak of the job's.
    swing, floor = _cycle(total, rate, max(growers[0][1].since, now - _PEAK_SECONDS))
    swing = max(swing, *swings)
    peak = max(floor + swing, scene.level.used)
    return Rush(rate, swing, peak, growers) if peak + rate * _AHEAD_SECONDS > threshold else None


def _moving(scenes: Sequence[Scene]) -> Iterator[tuple[Identity, Trace]]:
    for scene in scenes:
        for process in scene.level.processes:
            series = scene.series(process)
            lately = scene.trace().index(scene.now - _PEAK_SECONDS) - len(scene.trace().starts)
            if max(series.peaks[lately:]) - min(series.floors[lately:]) >= LEAST_GAIN:
                yield process, scene.trace(process)


def _cycle(trace: Trace, rate: float, since: float) -> tuple[float, float]:
    """The deepest fall that a series has come back from, and its floor now, growth aside.

    A fall that stayed, as when an actor was restarted, is no cycle.
    """
    first, now = trace.index(since), trace.now
    span = range(first, len(trace.starts))
    floors = [trace.floors[index] + rate * (now - trace.starts[index]) for index in span]
    peaks = [trace.peaks[index] + rate * (now - trace.ends[index]) for index in span]
    before, after = accumulate(peaks, max), reversed(list(accumulate(reversed(peaks), max)))
    falls = (min(rims) - floor for floor, *rims in zip(floors, before, after, strict=True))
    return max(0.0, *falls), min(floors[len(floors) // 2 :])
