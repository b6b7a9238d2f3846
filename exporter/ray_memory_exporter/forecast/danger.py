"""Whether a climb will kill.

The future of a climb cannot be seen, but the longer it has gone on, the further it is likely to
go. So a climb is dangerous once the room that is left is small beside what it has already taken.
How small depends on what else it could be: a load, a validation pass, or one step up.

The numbers were tuned together on benchmarks/leaks. Rerun it after a change.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from ray_memory_exporter.forecast.climb import (
    Climb,
    find_climb,
    find_peak_climb,
    has_stalled,
    levels_off,
    new_ground,
    spread_out,
)
from ray_memory_exporter.forecast.culprits import growers, is_turnover, main_group
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.forecast.time_left import room_above_peaks
from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.forecast.trend import sampling_error
from ray_memory_exporter.snapshot import GroupLabels

# A "reach" is how many times its own gain a climb is expected to go on for.
LONG_REACH = 12.0  # for the part of a climb that no normal climb can account for
SHORT_REACH = 0.95  # for a climb that could all be normal
_UNNAMED_REACH = 4.0  # Shorter, so that a warning with a name comes first.
_PEAK_REACH = 2.0
_RELAPSE_REACH = 3.0  # for a process that repeats the climb that killed the one before it
_LOADING_REACH = 0.025  # for a job that has just started, and grows everywhere at once
_TURNOVER_TRUST = 0.12
_WOBBLE = 0.04  # Large holders drift more, so a gain must also exceed this share of their size.


class Danger(NamedTuple):
    group: GroupLabels | None  # None where no group is to blame
    climb: Climb


def horizon(scene: Scene, settings: ForecastSettings) -> float:
    return {"gpu": settings.gpu_horizon_seconds, "disk": settings.disk_horizon_seconds}.get(
        scene.level.resource.kind, settings.leak_horizon_seconds
    )


def dangers(
    scene: Scene, window: float, settings: ForecastSettings, warned: Mapping[GroupLabels, float]
) -> Iterator[Danger]:
    """What windows of this length show. `warned` has the rates that warnings already name."""
    search = _Search(scene, window, settings)
    named = list(search.of_groups(warned))
    yield from named if named or warned else search.of_total()


class _Search:
    def __init__(self, scene: Scene, window: float, settings: ForecastSettings) -> None:
        self._scene, self._window, self._settings = scene, window, settings
        self._normal = settings.leak_normal_climb_seconds
        # A death within a minute leaves time for no more than two or three readings.
        is_sparse = scene.trace().spacing > window / 2
        self._least_windows = (2 if window < 25 else 3) if is_sparse else 4
        self._least = 3 * settings.leak_least_rise_ratio * scene.level.capacity
        self._climbs = {
            group: climb
            for group in scene.level.groups
            if max((series := scene.series(group)).peaks) - min(series.floors) > self._least / 8
            and (climb := find_climb(scene.trace(group), window, self._least_windows))
        }

    def of_groups(self, warned: Mapping[GroupLabels, float]) -> Iterator[Danger]:
        scene = self._scene
        climbs = {g: climb for g, climb in self._climbs.items() if not scene.stops_short(g)}
        fastest = max((climb.rate for climb in climbs.values()), default=0.0)
        together = sum(climb.rate for climb in climbs.values() if climb.rate > fastest / 4)
        for group, climb in climbs.items():
            # One leak is one warning, unless a far steeper one begins within it.
            if climb.rate < max(fastest / 2, 4 * warned.get(group, 0.0)):
                continue
            # Memory that only moves from one group to another fills nothing.
            total = _floor_rate(scene.trace(), climb)
            if total > 0.6 * climb.rate and self._will_kill(group, climb, min(together, total)):
                yield Danger(group, climb)

    def of_total(self) -> Iterator[Danger]:
        """Several small leaks can add up, and peaks can grow while no floor does."""
        scene, total = self._scene, self._scene.trace()
        bounded = sum(c.rate for group, c in self._climbs.items() if scene.stops_short(group))
        climb = find_climb(total, self._window, self._least_windows)
        if not (
            climb
            and bounded < climb.rate / 2
            and self._will_kill(None, climb, climb.rate - bounded)
        ):
            climb = (
                find_peak_climb(total, self._window) if self._window > self._normal / 2 else None
            )
            if not (climb and bounded < climb.rate / 2 and self._will_peaks_kill(climb)):
                return
        group = main_group(scene, climb)
        yield Danger(group, climb._replace(of_peaks=False) if group else climb)

    def _will_peaks_kill(self, climb: Climb) -> bool:
        scene, total = self._scene, self._scene.trace()
        room = room_above_peaks(scene, climb.since, climb.rate)
        # A step up in the floor, as when a second job starts, lifts the peaks once.
        lifted = total.kept_between(climb.since, scene.now)
        step = lifted * (1 - spread_out(total, climb.since, self._normal))
        reach = self._trust(None, climb) * _PEAK_REACH * (climb.gained - step)
        return (
            climb.evenness > 0.55
            and climb.since > scene.after_last_death
            and room < reach
            and room < reach * spread_out(total, climb.since, self._normal, of_peaks=True)
            and self._is_real(total, climb, room / climb.rate)
        )

    def _trust(self, group: GroupLabels | None, climb: Climb) -> float:
        """Processes that come and go line up into a climb by chance, now and then."""
        groups = [group] if group else self._scene.level.groups
        return _TURNOVER_TRUST if any(is_turnover(self._scene, g, climb) for g in groups) else 1.0

    def _will_kill(self, group: GroupLabels | None, climb: Climb, rate: float) -> bool:
        scene, trace = self._scene, self._scene.trace(group)
        taken = climb.gained * rate / climb.rate
        if taken < self._least:
            return False
        if climb.seconds > self._normal and len(climb.rates) > 3:
            room = room_above_peaks(scene, climb.since, rate)
            has_name = group is not None or not scene.level.groups
            reach = LONG_REACH if has_name else _UNNAMED_REACH
            if room < reach * taken and self._is_real(trace, climb, room / rate):
                share = spread_out(trace, climb.since, 1.05 * self._normal)
                beyond_normal = taken * (share - 2 * _WOBBLE)
                if room < self._trust(group, climb) * reach * beyond_normal:
                    return True
        room = scene.room
        return (
            room < _RELAPSE_REACH * taken
            and (room < 2 * SHORT_REACH * taken or scene.after_last_death > 0)
            and self._is_real(trace, climb, room / rate)
            and room < self._short_reach(group, climb) * taken
        )

    def _is_real(self, trace: Trace, climb: Climb, seconds_left: float) -> bool:
        scene = self._scene
        wobble = 0.0 if scene.level.resource.kind == "disk" else _WOBBLE * trace.kept[climb.first]
        remember_from = max(scene.after_last_death, _after_last_idle(scene.trace(), climb))
        return (
            seconds_left < horizon(scene, self._settings)
            and climb.gained > self._least + wobble
            and new_ground(trace, climb, remember_from) > 0.5
            and (climb.of_peaks or climb.gained > sampling_error(trace, climb))
            and not levels_off(trace, climb.since, scene.room)
            and not has_stalled(
                trace, climb.since, (10.0, self._settings.leak_hold_seconds), climb.of_peaks
            )
        )

    def _short_reach(self, group: GroupLabels | None, climb: Climb) -> float:
        scene, seconds = self._scene, climb.seconds
        length = seconds / self._normal
        reach = min(0.45 + 2.4 * length, 0.65 + 0.6 * length, SHORT_REACH)
        young_since = climb.since - max(2 * seconds, self._normal / 8)
        if not self._climbs:
            sizes = scene.level.processes.items()
            young = sum(size for process, size in sizes if scene.started(process) >= young_since)
            return _LOADING_REACH if young > climb.gained / 2 else 0.4 * reach
        main = group or max(self._climbs, key=lambda each: self._climbs[each].rate)
        rising = growers(scene, main, self._climbs[main])
        births = [*map(scene.started, rising)] or [scene.now if scene.members(main) else 0.0]
        born = sorted(births)[(len(births) - 1) // 2]
        if born < young_since and not self._is_end_of_load(main, born):
            # One step up, or one validation pass, is seldom more than a quarter of the node.
            reach = min(reach, 0.7) + 4 * max(0.0, climb.gained / scene.level.capacity - 0.25)
            return reach if group else 0.7 * reach
        # These processes have grown almost since they started, as they do when they load.
        if group and rising and self._has_died_before(group, born, climb):
            return _RELAPSE_REACH
        is_pool = len(rising) > max(1, 0.6 * len(scene.members(main)))
        if _company(scene, main, self._climbs[main], born) > (0.03 if is_pool else 0.12):
            return _LOADING_REACH
        if scene.level.resource.kind == "gpu":
            # An engine loads its weights, and then reserves the rest of its share at once.
            trace = scene.trace(main)
            is_even = spread_out(trace, climb.since, trace.spacing / 2) > 0.75
            return min(0.15, length) if is_even else 0.0
        usual_load = 0.15 if is_pool else 0.06
        return min(0.08 + max(0.0, 8 * (length - usual_load)), reach) * (1.0 if group else 0.6)

    def _is_end_of_load(self, group: GroupLabels, born: float) -> bool:
        """Short windows see only the last part of a climb that began when its processes did."""
        scene, climb = self._scene, self._climbs[group]
        earlier = scene.trace(group).kept_between(born + (climb.since - born) / 2, climb.since)
        is_unbroken = earlier > 0.6 * climb.rate * (climb.since - born) / 2
        return scene.now - born < self._normal and is_unbroken

    def _has_died_before(self, group: GroupLabels, born: float, climb: Climb) -> bool:
        """Whether the group's last life climbed at about this pace until it was killed."""
        death = self._scene.after_last_death
        if not death or abs(born - death) > self._normal / 2 or climb.seconds < self._normal / 8:
            return False
        trace = self._scene.trace(group)
        end, start = trace.index(death) - 1, trace.index(death - climb.seconds) - 1
        if start < 0 or start >= end:
            return False
        rate = (trace.peaks[end] - trace.peaks[start]) / (trace.ends[end] - trace.ends[start])
        return 0.5 < rate / climb.rate < 2


def _floor_rate(total: Trace, climb: Climb) -> float:
    """How fast the total's floor rose during a group's climb, and at least lately."""
    end = total.now - climb.window if len(climb.rates) > 3 else total.now
    last, rates = total.index(end), []
    for start in (climb.since, (climb.since + end - climb.window) / 2):
        first = total.index(start)
        seconds = total.starts[last] - total.starts[first]
        rates.append((total.kept[last] - total.kept[first]) / seconds if seconds > 0 else 0.0)
    return min(rates[0], 1.25 * rates[1])


def _company(scene: Scene, main: GroupLabels, climb: Climb, born: float) -> float:
    """How fast other groups' new processes grew meanwhile, beside this one.

    A job that is loading grows in several groups at once, and a leak seldom does."""
    length = scene.now - climb.since
    marks = [climb.since + share * length for share in (0.25, 0.55, 0.85)]
    others = [
        scene.trace(process)
        for process, size in scene.level.processes.items()
        if process.labels[:4] != main
        and scene.started(process) > born - length
        and size > climb.gained / 500
    ]
    gained = sum(min(trace.kept_between(*part) for part in pairwise(marks)) for trace in others)
    return gained / max(scene.trace(main).kept_between(marks[1], marks[2]), 1.0)


def _after_last_idle(total: Trace, climb: Climb) -> float:
    """When the node last stood nearly empty. Peaks before that were another job's."""
    first = total.index(climb.since)
    idle = 0.3 * total.kept[first]
    for index in reversed(range(first)):
        if total.floors[index] < idle:
            return total.starts[index + 1]
    return 0.0
