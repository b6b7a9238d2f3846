"""The fast path: who is climbing, and how fast, when the threshold is only moments away."""

from ray_memory_exporter.forecast.climb import WINDOWS
from ray_memory_exporter.forecast.growth import LEAST_GAIN, steady_climb
from ray_memory_exporter.forecast.outlook import Rush
from ray_memory_exporter.forecast.scene import Scene

_AHEAD_SECONDS = 120.0
_PEAK_SECONDS = 1800.0  # The job's own peaks are learned from this much of its past.


def find_rush(scene: Scene, known_rate: float) -> Rush | None:
    """`known_rate` is that of the steady growth, which may be too slow to show in seconds."""
    total, now, threshold = scene.trace(), scene.now, scene.level.threshold
    if len(total.starts) < 4:
        return None
    lately = min(total.index(now - 20), len(total.starts) - 2)
    moved = (max(total.peaks[lately:]) - total.kept[lately]) / (now - total.starts[lately])
    highest = max(total.peaks[total.index(now - _PEAK_SECONDS) :])
    if highest + (moved + known_rate) * _AHEAD_SECONDS < threshold:
        return None
    growers = []
    for process, size in scene.level.processes.items():
        is_larger = size - min(scene.series(process).floors) >= LEAST_GAIN
        if is_larger and (climb := steady_climb(scene.trace(process), WINDOWS[0])):
            growers.append((process, climb.growth))
    if not growers:
        return None
    growers.sort(key=lambda grower: -grower[1].bytes_per_second)
    rate = sum(growth.bytes_per_second for _, growth in growers)
    swing, peak = _swing(scene, rate, max(growers[0][1].since, now - _PEAK_SECONDS))
    return Rush(rate, swing, peak, growers) if peak + rate * _AHEAD_SECONDS > threshold else None


def _swing(scene: Scene, rate: float, since: float) -> tuple[float, float]:
    """The deepest fall that usage has come back from, and where the next peak would lie now.

    A fall that stayed, as when an actor was restarted, is no cycle.
    """
    total, now = scene.trace(), scene.now
    first = total.index(since)
    floors = [
        f + rate * (now - t)
        for f, t in zip(total.floors[first:], total.starts[first:], strict=True)
    ]
    peaks = [
        p + rate * (now - t) for p, t in zip(total.peaks[first:], total.ends[first:], strict=True)
    ]
    swing = 0.0
    for index in range(1, len(floors) - 1):
        swing = max(swing, min(max(peaks[:index]), max(peaks[index + 1 :])) - floors[index])
    # The last stretch holds at least one whole cycle, and so the floor as it is now.
    floor = min(floors[len(floors) // 2 :])
    return swing, max(floor + swing, scene.level.used)
