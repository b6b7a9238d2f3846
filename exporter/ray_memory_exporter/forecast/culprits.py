"""Which processes of a climbing group are to blame, if it is not the group as a whole."""

from ray_memory_exporter.forecast.climb import Climb
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.snapshot import GroupLabels, Identity

_MOST_NAMED = 3
_RIVAL_SHARE = 0.4  # of the fastest grower's gain; a slower one is not blamed


def growers(scene: Scene, group: GroupLabels, climb: Climb) -> dict[Identity, float]:
    """The members that took a real part in the climb, and what each gained.

    A process must have gained both lately and before. So one that has just loaded is not blamed,
    nor is any in a group that grows because its members are never released.
    """
    now, gains = scene.now, {}
    middle = (climb.since + now) / 2
    # Until a floor has had a window to show itself, it may be the top of a cycle.
    settled = now - climb.window / 2 if len(climb.rates) > 3 else now
    for process in scene.members(group):
        series = scene.series(process)
        if series.peaks[-1] - min(series.floors) > climb.gained / 50:
            trace = scene.trace(process)
            early, late = (
                trace.kept_between(climb.since, middle),
                trace.kept_between(middle, settled),
            )
            if late > 0:
                gains[process] = min(early + late, 4 * late, 6 * early)
    fastest = max(gains.values(), default=0.0)
    return {process: gain for process, gain in gains.items() if gain > _RIVAL_SHARE * fastest}


def culprits(scene: Scene, group: GroupLabels, climb: Climb) -> list[Identity]:
    gains = growers(scene, group, climb)
    is_everyone = len(gains) > max(1, 0.6 * len(scene.members(group)))
    if is_everyone or len(gains) > _MOST_NAMED or sum(gains.values()) < 0.45 * climb.gained:
        return []
    return list(gains)


def suspect(scene: Scene, since: float) -> Identity | None:
    """The living process whose peak has risen most since then."""
    rises = {}
    for process in scene.level.processes:
        series = scene.series(process)
        if max(series.peaks) - min(series.floors) > scene.level.capacity / 200:
            trace = scene.trace(process)
            first = trace.index(since)
            middle = max(trace.index((trace.starts[first] + scene.now) / 2), first + 1)
            rises[process] = max(trace.peaks[middle - 1 :]) - max(trace.peaks[first:middle])
    fastest = max(rises, key=rises.__getitem__, default=None)
    return fastest if fastest and rises[fastest] > scene.level.capacity / 200 else None
