"""The one answer to "who is to blame?": a few processes, their group, or nobody.

Gains add up, so those are named who took most of what was taken. `blame` decides that from any
amounts. The other functions measure the amounts, and call it.
"""

from collections import Counter
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple, TypeVar

from ray_memory_exporter.forecast.climb import Climb
from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.forecast.trend import LEAST_GAIN
from ray_memory_exporter.history.levels import Level
from ray_memory_exporter.model.snapshot import GroupLabels, Identity

_MOST_NAMED = 3
_RIVAL = 0.45  # of the largest gain. Whoever gained less is not named beside it.
_ENOUGH = 0.45  # of a gain. Those who are named for it must have taken this much.
_WHOLE_GROUP = 0.6  # When more than this share of a group's processes grow, the group is named.
_UNEVEN = 2.0  # A gain counts in full if its middling and its late pace are within this factor.
_LATE = 0.4  # of a climb's time
_SPECK = 1 / 1000  # of a gain. A process that rose by less is not measured.
_UNSETTLED = 1 / 4  # of a climb's newest window

Culprit = Identity | GroupLabels
_Who = TypeVar("_Who", Identity, GroupLabels)


class Blame(NamedTuple):
    """Each mapping has what they gained, largest first. With no evidence both are empty."""

    culprits: Mapping[Culprit, float] = {}
    # The processes that took a real part: the culprits themselves, or those within their groups.
    growers: Mapping[Identity, float] = {}

    @property
    def main(self) -> Culprit | None:
        return next(iter(self.culprits), None)

    @property
    def groups(self) -> set[GroupLabels]:
        return {who.group if isinstance(who, Identity) else who for who in self.culprits}

    def includes(self, process: Identity) -> bool:
        return process in self.culprits or process.group in self.culprits


def blame(
    gains: Mapping[Culprit, float], total: float = 0.0, members: Mapping[GroupLabels, int] = {}
) -> Blame:
    """Names those who took most of `total`, or of all the gains if that is more.

    `gains` may be rates or sizes too. A group that is not in it gained what its processes did.
    `members` is how many processes each group has, if `gains` does not list them all.
    """
    by_group: dict[GroupLabels, dict[Identity, float]] = {}
    for who, gain in gains.items():
        if isinstance(who, Identity):
            by_group.setdefault(who.group, {})[who] = gain
    groups = {group: sum(own.values()) for group, own in by_group.items()}
    groups |= {who: gain for who, gain in gains.items() if isinstance(who, GroupLabels)}
    leading = _leading(groups)
    whole = max(total, sum(gain for gain in groups.values() if gain > 0))
    if len(leading) > _MOST_NAMED or sum(groups[each] for each in leading) < _ENOUGH * whole:
        return Blame()
    culprits: dict[Culprit, float] = {}
    growers: dict[Identity, float] = {}
    for group in leading:
        own = by_group.get(group, {})
        rising = {who: own[who] for who in _leading(own)}
        growers |= rising
        few = min(_MOST_NAMED, max(1, _WHOLE_GROUP * members.get(group, len(own))))
        if len(rising) <= few and sum(rising.values()) >= _ENOUGH * groups[group]:
            culprits.update(rising.items())
        else:
            culprits[group] = groups[group]
    return Blame(
        dict(sorted(culprits.items(), key=lambda each: -each[1])),
        dict(sorted(growers.items(), key=lambda each: -each[1])),
    )


def _leading(gains: Mapping[_Who, float]) -> list[_Who]:
    least = _RIVAL * max(gains.values(), default=0.0)
    return [who for who, gain in gains.items() if gain >= least and gain > 0]


def grower(level: Level, outlook: Outlook) -> tuple[Culprit, float] | None:
    """Returns whom to show as a level's grower, with its rate. Whom a warning names comes first."""
    warned = {
        holder: each.growth.bytes_per_second
        for each in outlook.warnings
        if each.subject.resource == level.resource and (holder := each.subject.holder)
    }
    if warned:
        return max(warned.items(), key=lambda each: each[1])
    rates = {
        holder: growth.bytes_per_second
        for (resource, holder), growth in outlook.growth.items()
        if holder and resource == level.resource
        if holder in level.groups or holder in level.processes
    }
    members = Counter(each.group for each in level.processes) if rates else {}
    return next(iter(blame(rates, members=members).culprits.items()), None)


def blame_for(scene: Scene, holder: GroupLabels | None, climb: Climb) -> Blame:
    """Returns who is to blame for a climb of a group, or of the total, that is under way."""
    # Until a floor has had time to show itself, it may be the top of a cycle.
    until = scene.now - _UNSETTLED * climb.window
    groups = [holder] if holder else scene.level.groups.keys() - scene.bounded
    risen = [
        who
        for who in scene.members(holder)
        if who.group in groups
        and scene.level.processes[who] - min(scene.series(who).floors) > _SPECK * climb.gained
    ]
    # Those that have just ended count too, or two stuck actors would be all of a pool at rest.
    members = Counter(who.group for who in scene.ledger.processes)

    def since(start: float) -> Blame:
        gains = {who: steady_gain(scene.trace(who), start, until) for who in (*groups, *risen)}
        whole = 0.0 if holder else climb.gained * (until - start) / (scene.now - climb.since)
        excused = sum(scene.trace(each).kept_between(start, until) for each in scene.bounded)
        return blame(gains, whole - excused, members)

    # The total's climb can begin with the job's start, in which everyone took a part.
    blamed = since(climb.since)
    return blamed if blamed.main or holder else since((climb.since + until) / 2)


def steady_gain(trace: Trace, since: float, until: float) -> float:
    """Returns what a series gained in that time, but little for one step or a finished load."""
    third = (until - since) / 3
    gains = [trace.kept_between(since + n * third, since + (n + 1) * third) for n in range(3)]
    late = trace.kept_between(until - _LATE * (until - since), until) / _LATE
    return min(sum(gains), _UNEVEN * min(3 * median(gains), late))


def suspect(scene: Scene, since: float) -> Identity | None:
    """Returns the living process whose peaks explain most of the rise in the total's, if any."""

    def rise(trace: Trace) -> float:
        first = trace.index(since)
        middle = max(trace.index((trace.starts[first] + scene.now) / 2), first + 1)
        return max(trace.peaks[middle - 1 :]) - max(trace.peaks[first:middle])

    total = max(rise(scene.trace()), LEAST_GAIN)
    large = (
        who
        for who in scene.level.processes
        if max(scene.series(who).peaks) > _RIVAL * _ENOUGH * total
    )
    named = blame({who: rise(scene.trace(who)) for who in large}, total).main
    return named if isinstance(named, Identity) else None
