"""Finds the climbs that may be a danger, and measures what the rule asks of each."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ray_memory_exporter.forecast.blame import steady_gain
from ray_memory_exporter.forecast.by_calls import call_shares
from ray_memory_exporter.forecast.climb import (
    WINDOWS,
    Climb,
    find_climb,
    find_peak_climb,
    has_stalled,
    levels_off,
    new_ground,
    spread_out,
)
from ray_memory_exporter.forecast.rule import Rule, Signs
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.forecast.time_left import room_above_peaks
from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.forecast.trend import (
    SURE_WINDOWS,
    EarlierClimb,
    climbs,
    earlier_climbs,
    is_new_life,
    stands_out,
)
from ray_memory_exporter.history.levels import Resource
from ray_memory_exporter.model.snapshot import GroupLabels

# A holder is searched again once it has taken this share of the room, or this share of its age has
# passed, and in any case this often.
_LOOK_ROOM, _LOOK_AGE, _LOOK_SECONDS = 1 / 16, 1 / 20, 300.0
# Shares of a normal climb: a spike's length, and the time for a process to start.
_SPIKE, _START = 1 / 30, 1 / 10
_LUMP = 1 / 16  # What comes within this share of a climb's time has come at once.
_MANY_CLASSES = 1 / 8  # of all the gain, for the classes after the first two
_SPECK = 1 / 1000  # of a gain: too little to matter
_IDLE = 0.3  # of today's usage. A node that held less was between two jobs.
_RELAPSE_PACE = 2.0  # A leaker's next life grows within this factor of its last.
_CLOSE_CALL = 1 / 4  # of what a life gained. One that left less room than this was ended for it.


class Risk(NamedTuple):
    """What the rule judges a climb by."""

    gain: float
    room: float
    lasting: float  # how far it has outlasted a normal climb, from 0 to 1
    by_calls: float  # the share of it that stayed after repeated calls
    signs: Signs


def least_gain(scene: Scene, settings: ForecastSettings) -> float:
    """Returns the smallest climb that can be a danger: the least rise, in each of its thirds."""
    return 3 * settings.leak_least_rise_ratio * scene.level.capacity


class ClimbSearch:
    """Finds the climbs of each group and of the total. Each waits its turn, to save CPU."""

    def __init__(self, settings: ForecastSettings) -> None:
        self._settings = settings
        # When each one's next turn is, and its lowest size since its last.
        self._turns: dict[GroupLabels | None, tuple[float, int]] = {}

    def climbs(self, scene: Scene) -> Iterator[tuple[GroupLabels | None, Climb]]:
        level, now, least = scene.level, scene.now, least_gain(scene, self._settings)
        step = _LOOK_ROOM * max(scene.room, least)
        before, self._turns = self._turns, {}
        for holder, size in (*level.groups.items(), (None, level.used)):
            if size < least:
                continue
            due_at, lowest = before.get(holder, (now, size))
            if now < due_at <= now + _LOOK_SECONDS and size - lowest < step:
                self._turns[holder] = due_at, min(lowest, size)
                continue
            series = scene.series(holder)
            age = now - scene.history.starts[series.first]
            self._turns[holder] = now + min(_LOOK_AGE * age, _LOOK_SECONDS), size
            if max(series.peaks) - min(series.floors) > least and holder not in scene.bounded:
                found = self._of_floor(scene.trace(holder), least)
                if holder is None:
                    found += self._of_peaks(scene.trace(), least)
                yield from ((holder, climb) for climb in found)

    def _of_floor(self, trace: Trace, least: float) -> list[Climb]:
        found = list(climbs(trace, WINDOWS[0], SURE_WINDOWS, least))
        # A death within a minute leaves time for no more than three readings.
        fast = find_climb(trace, trace.spacing, SURE_WINDOWS - 1)
        if fast and len(fast.rates) < SURE_WINDOWS and fast.gained > least:
            found += [fast] * stands_out(trace, fast)
        return found

    def _of_peaks(self, trace: Trace, least: float) -> list[Climb]:
        shortest = self._settings.leak_normal_climb_seconds / 2
        longest = (trace.now - trace.starts[0]) / SURE_WINDOWS
        found = (find_peak_climb(trace, each) for each in WINDOWS if shortest < each < longest)
        climb = max(filter(None, found), key=lambda each: each.gained, default=None)
        if climb is None or climb.gained < least:
            return []
        return [] if has_stalled(trace, climb.since, (0.0, math.inf), of_peaks=True) else [climb]


def weigh(
    scene: Scene, holder: GroupLabels | None, climb: Climb, settings: ForecastSettings, rule: Rule
) -> Risk | None:
    """Returns what the rule needs to know of a climb, or None if it cannot be a danger."""
    trace, since, normal = scene.trace(holder), climb.since, settings.leak_normal_climb_seconds
    gain, seconds = climb.gained, climb.seconds
    if holder is None:
        gain -= sum(scene.trace(each).kept_between(since, scene.now) for each in scene.bounded)
    # A room of 0 would make any rise fatal, so a rise that counts as noise is added to it.
    noise = settings.leak_least_rise_ratio * scene.level.capacity
    room = room_above_peaks(scene, since, climb.rate) + noise
    is_far_off = room > climb.rate * settings.horizon(scene.level.resource.kind)
    if is_far_off or gain < least_gain(scene, settings):
        return None
    # What a restarted leaker gained in its last life counts too.
    if last_life := _last_life(scene, holder, climb):
        gain, seconds = gain + last_life.height, seconds + last_life.ended - last_life.began
    if gain * rule.long_reach < room or levels_off(trace, since, scene.room):
        return None
    beyond = 1 - normal / seconds if last_life else 0.0
    if scene.now - since > normal:
        beyond = max(beyond, spread_out(trace, since, normal, climb.of_peaks))
    lasting = math.sqrt(_share(beyond))
    # Over hours even loads add up to a leak, as when actors are never released.
    short = 1 - _share(beyond)
    loaded, first_call, by_calls = call_shares(scene, holder, climb)
    gain -= short * loaded * climb.gained
    if gain * rule.most_reach(lasting, by_calls) < room:
        return None

    loading = 0.0 if last_life else _loading(scene, holder, climb, _START * normal)
    loading *= short * (1 - by_calls)
    together, classes = _spread(scene, climb) if loading else (0.0, 0.0)
    later = zip(trace.floors[climb.first :], trace.kept[climb.first :], strict=True)
    forgotten = max(scene.after_last_death, _after_last_idle(scene.trace(), since))
    familiar = _familiar(scene.trace(), climb, forgotten, last_life)
    repeated = 0.0 if last_life or not familiar else 1 - new_ground(trace, climb, forgotten)
    at_once = 1 - spread_out(trace, since, _LUMP * (scene.now - since), climb.of_peaks)
    signs = Signs(
        familiar=familiar,
        repeated=min(familiar, _share(repeated)),
        sudden=math.exp(-seconds / (_SPIKE * normal)),
        lumpy=(1 - by_calls) * _share(at_once),
        fading=_share(1 - climb.rates[0] / climb.rate),
        unsteady=_share(max(floor - kept for floor, kept in later) / climb.gained),
        shared=0.0 if holder or lasting == 1 else (1 - lasting) * _shared(scene, climb),
        first_call=0.0 if last_life else short * first_call,
        loading_together=loading * together,
        loading_classes=(loading * classes) ** 2,  # so that a small bystander counts for little
        loading_gpu=loading * (scene.level.resource.kind == "gpu"),
    )
    # Memory that only moves from one group to another fills nothing.
    filled = 1.0 if climb.of_peaks else _share_in_total(scene.trace(), trace, climb)
    return Risk(gain * filled, room, lasting, by_calls, signs)


def _share(value: float) -> float:
    return min(1.0, max(0.0, value))


def _last_life(scene: Scene, holder: GroupLabels | None, climb: Climb) -> EarlierClimb | None:
    """Returns the rise of this group's earlier processes, if they ended in the midst of it."""
    if holder is None or not (rises := earlier_climbs(scene.trace(holder), climb)):
        return None
    rise = rises[0]
    seconds = max(1.0, rise.ended - rise.began)
    is_alike = 1 / _RELAPSE_PACE < rise.height / seconds / climb.rate < _RELAPSE_PACE
    was_cut_short = rise.fell - rise.ended < seconds / 2
    if not (is_alike and was_cut_short and is_new_life(climb, rise, lambda: scene.parts(holder))):
        return None
    # One restart may have been a rescue. Several, with room to spare, are the job's routine.
    total = scene.trace()
    peak = max(total.peaks[total.index(rise.began) : total.index(rise.fell) + 1])
    earlier = max(scene.trace(holder).peaks[: scene.trace(holder).index(rise.began)], default=0.0)
    is_first = earlier < scene.trace(holder).kept[climb.first] + rise.height / 2
    return rise if is_first or scene.level.threshold - peak < _CLOSE_CALL * rise.height else None


def _familiar(
    total: Trace, climb: Climb, forgotten: float, last_life: EarlierClimb | None
) -> float:
    """Returns how much of a climb lies below a peak that was survived since `forgotten`."""
    if last_life:
        forgotten = max(forgotten, total.ends[total.index(last_life.fell)] + 1)
    first = total.index(climb.since)
    before = max(total.peaks[total.index(forgotten) : first], default=0.0)
    return _share(1 - (max(total.peaks[first:]) - before) / climb.gained)


def _after_last_idle(total: Trace, before: float) -> float:
    """Returns when the node last stood nearly empty. Peaks before that were another job's."""
    first = total.index(before)
    idle = (at for at in reversed(range(first)) if total.floors[at] < _IDLE * total.kept[first])
    return next((total.starts[at + 1] for at in idle), 0.0)


def _share_in_total(total: Trace, trace: Trace, climb: Climb) -> float:
    """Returns how much of a climb's later gain shows in the total's."""
    span = (climb.since + trace.now) / 2, trace.now - climb.window / 2
    own = trace.kept_between(*span)
    return max(_SPECK, _share(total.kept_between(*span) / own)) if own > 0 else 1.0


def _loading(scene: Scene, holder: GroupLabels | None, climb: Climb, start: float) -> float:
    """Returns how much of a climb is that of new processes, which hold little but their gain."""
    born_after, loaded = climb.since - max(climb.window, start), 0.0
    for process in scene.members(holder):
        if (born := scene.history.starts[scene.series(process).first]) >= born_after:
            trace = scene.trace(process)
            gain = trace.kept[-1] - (born <= climb.since) * trace.kept[trace.index(climb.since)]
            loaded += gain * gain / max(1, scene.level.processes[process])
    return _share(loaded / climb.gained) * (1 - _taken_from_cache(scene, climb))


def _taken_from_cache(scene: Scene, climb: Climb) -> float:
    """Returns how much of a GPU's climb came out of PyTorch's cache. A load takes new memory."""
    history, (kind, labels) = scene.history, scene.level.resource
    if kind != "gpu" or not (ledger := history.ledgers.get(Resource("gpu_cache", labels))):
        return 0.0
    cache = Trace(history.starts, history.ends, ledger.total)
    first, last = cache.index(climb.since), cache.index(scene.now - climb.window)
    fall = max(cache.peaks[first : last + 1]) - max(cache.peaks[last:])
    return _share(fall / (climb.gained * (1 - 1 / len(climb.rates))))  # It spans one window less.


def _shared(scene: Scene, climb: Climb) -> float:
    """Returns how much of the total's climb is not the work of the group that gained most."""
    gains = (steady_gain(scene.trace(each), climb.since, scene.now) for each in scene.level.groups)
    return _share(1 - max(gains, default=climb.gained) / climb.gained)


def _spread(scene: Scene, climb: Climb) -> tuple[float, float]:
    """Returns how far the node's growth is spread over processes, and over three or more groups."""
    gains = {
        who: steady_gain(scene.trace(who), climb.since, scene.now)
        for who, size in scene.level.processes.items()
        if size - min(scene.series(who).floors) > _SPECK * climb.gained
    }
    if (whole := sum(gains.values())) <= 0:
        return 0.0, 0.0
    by_group: dict[GroupLabels, float] = defaultdict(float)
    for who, gain in gains.items():
        by_group[who.group] += gain
    further = sum(sorted(by_group.values())[:-2])
    return 1 - max(gains.values()) / whole, _share(further / whole / _MANY_CLASSES)
