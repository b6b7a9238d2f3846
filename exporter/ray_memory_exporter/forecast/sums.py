"""The growth of a sum that has risen with its parts, but has no trend of its own.

A part's growth is known sooner: a warning needs only seconds, and a sum has the noise of all.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping

from ray_memory_exporter.forecast.outlook import Growth
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.history.levels import Holder
from ray_memory_exporter.model.snapshot import GroupLabels, Identity

_SHOWS = 0.5  # A sum that took less than this share of its parts' growth has lost it elsewhere.
_SPILLED = 0.25  # Likewise for spill files, which come in steps and may be on several disks.


def with_sums(scene: Scene, growth: Mapping[Holder, Growth]) -> dict[Holder, Growth]:
    """Returns the growth, with that of each such group and of the total."""
    found, groups = dict(growth), scene.level.groups

    def add(whole: Holder, parts: Iterable[Holder]) -> None:
        if whole in found or not (growing := {each: found[each] for each in parts}):
            return
        rates, starts, gains = zip(*growing.values(), strict=True)
        since = min(starts)
        theirs = sum(scene.trace(each).kept_between(since, scene.now) for each in growing)
        if scene.trace(whole).kept_between(since, scene.now) > _SHOWS * theirs:
            found[whole] = Growth(sum(rates), since, sum(gains))

    members: dict[GroupLabels, list[Identity]] = {}
    for process in (each for each in growth if isinstance(each, Identity)):
        members.setdefault(process.group, []).append(process)
    for group in members.keys() & groups.keys():
        add(group, members[group])
    add(None, [each for each in found if each in (groups or scene.level.processes)])
    return found


def of_spill(trace: Trace, owned: Growth) -> Growth | None:
    """Returns the growth of spill files, which follow the owners' only once the store is full."""
    first = bisect_right(trace.kept, trace.kept[trace.index(owned.since)]) - 1
    since, gained = trace.starts[first], trace.kept[-1] - trace.kept[first]
    rate = min(owned.bytes_per_second, gained / max(trace.now - since, 1.0))
    return Growth(rate, since, gained) if rate >= _SPILLED * owned.bytes_per_second else None
