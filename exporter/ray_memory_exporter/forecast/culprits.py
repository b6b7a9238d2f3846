"""Which processes of a climbing group are to blame, if it is not the group as a whole."""

from ray_memory_exporter.forecast.climb import Climb, spread_out
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.snapshot import GroupLabels, Identity

_MOST_NAMED = 3
_RIVAL_SHARE = 0.4  # of the fastest grower's gain; a slower one is not blamed


def growers(scene: Scene, group: GroupLabels, climb: Climb) -> dict[Identity, float]:
    """The members that took a real part in the climb, and what each gained.

    A process must have gained lately, and not all at once. So one that has just loaded is not
    blamed, nor is any in a group that grows because its members are never released.
    """
    now, settled, gains = scene.now, _settled(scene, climb), {}
    for process in scene.members(group):
        series = scene.series(process)
        if series.peaks[-1] - min(series.floors) > climb.gained / 100:
            trace = scene.trace(process)
            late = trace.kept_between((climb.since + now) / 2, settled)
            gain = min(trace.kept_between(climb.since, settled), 6 * late)
            if gain > 0 and spread_out(trace, climb.since, climb.window / 2) > 0.25:
                gains[process] = gain
    fastest = max(gains.values(), default=0.0)
    return {process: gain for process, gain in gains.items() if gain > _RIVAL_SHARE * fastest}


def _settled(scene: Scene, climb: Climb) -> float:
    """Until a floor has had time to show itself, it may be the top of a cycle."""
    return scene.now - climb.window / 4 if len(climb.rates) > 3 else scene.now


def culprits(scene: Scene, group: GroupLabels, climb: Climb) -> list[Identity]:
    gains = growers(scene, group, climb)
    # Those that have just ended count too, or two stuck actors would be all of a pool at rest.
    members = sum(process.labels[:4] == group for process in scene.ledger.processes)
    is_everyone = len(gains) > max(1, 0.6 * members)
    gained = min(climb.gained, scene.trace(group).kept_between(climb.since, _settled(scene, climb)))
    if is_everyone or len(gains) > _MOST_NAMED or sum(gains.values()) < 0.45 * gained:
        return []
    return list(gains)


def is_turnover(scene: Scene, group: GroupLabels, climb: Climb) -> bool:
    """Whether a group grew only in that its members were replaced by larger ones, as trials are."""
    members, trace = scene.members(group), scene.trace(group)

    def replaced_since(time: float) -> float:
        stayed = sum(scene.level.processes[p] for p in members if scene.started(p) <= time)
        return trace.kept[trace.index(time)] - stayed

    replaced = max(replaced_since(climb.since), replaced_since((climb.since + scene.now) / 2))
    return (
        bool(members)
        and replaced > 0.35 * climb.gained
        and sum(growers(scene, group, climb).values()) < 0.45 * climb.gained
    )


def main_group(scene: Scene, climb: Climb) -> GroupLabels | None:
    """The group that kept most of what the total gained in a climb, if one did."""
    middle, settled = (climb.since + scene.now) / 2, scene.now - climb.window / 4
    for group in scene.level.groups:
        trace = scene.trace(group)
        halves = trace.kept_between(climb.since, middle), trace.kept_between(middle, settled)
        if sum(halves) > 0.55 * climb.gained and min(halves) > 0.1 * climb.gained:
            return group
    return None


def suspect(scene: Scene, since: float) -> Identity | None:
    """The living process whose peaks explain most of the rise in the total's, if one does."""

    def rise(trace: Trace) -> float:
        first = trace.index(since)
        middle = max(trace.index((trace.starts[first] + scene.now) / 2), first + 1)
        return max(trace.peaks[middle - 1 :]) - max(trace.peaks[first:middle])

    least = max(rise(scene.trace()) / 2, scene.level.capacity / 500)
    rises = {
        process: rise(scene.trace(process))
        for process in scene.level.processes
        if max(scene.series(process).peaks) > least
    }
    fastest = max(rises, key=rises.__getitem__, default=None)
    return fastest if fastest and rises[fastest] > least else None
