"""The phases that a job has shown, and what each would leave to spare if it came now.

A phase is a method whose calls take memory for a while. It comes in rounds: one call in each of
the processes that run it together.
"""

import math
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import median_high, median_low
from typing import NamedTuple

from ray_memory_exporter.forecast.climb import Climb
from ray_memory_exporter.forecast.floor import Floor, Spans
from ray_memory_exporter.forecast.outlook import Phase
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.forecast.trend import LEAST_GAIN, SURE_WINDOWS, steady_climb
from ray_memory_exporter.history.calls import LARGE, MeasuredCall, held_by
from ray_memory_exporter.history.levels import Resource
from ray_memory_exporter.history.series import Series
from ray_memory_exporter.model.snapshot import GroupLabels, Identity

MOST_PHASES = 8  # for each resource, the largest
# A rank or a round with less than this share of the largest rise takes no part in the phase.
_PART = 1 / 3
_LEAST_STEPS = 2  # from round to round, for a climb of the rises
# A climb must gain this many of the usual falls from round to round, and of the deepest lately.
_USUAL_FALLS, _DEEPEST_FALLS, _LATELY = 5.0, 1.5, 12
_EVEN = 0.7  # The lesser step of the shortest climb is at least this share of the mean.
# The last so many rounds are checked for memory that was freed just before them, if it is at least
# this share of their rise.
_SHOWN_ROUNDS, _ROOM_MADE = 8, 0.1
# Of a call that was made once, only a word of its name can tell whether it will be made again.
_SETS_UP = re.compile(
    r"(?<![a-z])(init|set_?up|load|restore|build|prepare|start|warm_?up|compile|profile|pretrained)"
)
_SAVES = re.compile(r"(?<![a-z])(save|dump)")
_RECURS = re.compile(r"(?<![a-z])(save|checkpoint|dump|valid|eval|sync|update|step|train)")
# A task that has paused for this many of its longest pauses, and this long, was a stage of the job.
_PAUSES, _PAUSE_SECONDS = 4, 30.0
# A higher level is the floor once it has lasted this share of a phase's period, within these times.
_SETTLED, _SETTLED_SECONDS = 0.1, (2.0, 60.0)
_UNLIKE_PHASE = 3.0  # A call that holds this many times its method's rise may be a leak.


class PhaseCall(NamedTuple):
    """A running call of a known phase. What it holds is expected back."""

    began: float
    held: int
    usual: float  # the rise that is expected of it


class Round(NamedTuple):
    """The calls of one method that ranks made together."""

    call: MeasuredCall  # that of the rank which rose most
    ranks: int
    ended: float
    rise: int  # of all its ranks, without what stayed: they will not take that again
    stayed: int


class Course:
    """The rounds of one method of one group, oldest first."""

    def __init__(self, rounds: list[Round]) -> None:
        # An engine gives back what a round kept when it next sleeps. So what the last round still
        # keeps beyond the one before is only lent, and the next round will take it again.
        self.lent = max(0, rounds[-1].stayed - rounds[-2].stayed) if len(rounds) > 1 else 0
        rounds = [*rounds[:-1], rounds[-1]._replace(rise=rounds[-1].rise + self.lent)]
        self.rounds = rounds
        self.numbers = list(accumulate(each.call.calls for each in rounds))
        self.count, self.last = self.numbers[-1], rounds[-1]
        # The later half outlives a warm-up, and holds any large call that comes at a regular pace.
        half = min(self.count // 2, self.count - 2)
        self.recent = [each for each, n in zip(rounds, self.numbers, strict=True) if n > half]
        self.largest = max(self.recent, key=lambda each: each.rise)

    @property
    def period(self) -> float | None:
        """The usual time from one round to the next, unless there has been only one."""
        steps = sum(each.call.calls for each in self.recent) - 1
        return (self.last.call.began - self.recent[0].call.began) / steps if steps else None

    @property
    def spans(self) -> Spans:
        return [(each.call.began, each.ended) for each in self.rounds if each.call.calls == 1]

    @property
    def longest_pause(self) -> float:
        return max((b.call.began - a.ended for a, b in pairwise(self.rounds)), default=0.0)

    def climb(self, least_steps: int = _LEAST_STEPS) -> Climb | None:
        """Returns the trend of its rises. Its time is counted in rounds, not in seconds."""
        rises = array("f", (each.rise for each in self.rounds))
        trace = Trace(self.numbers, self.numbers, Series(0, rises, rises))
        climb = steady_climb(trace, shortest_window=1, least_windows=least_steps)
        if climb is None:
            return None
        # A climb of a few steps must be even, and must not merely come back from a trough.
        steps, before = self.count - climb.since, rises[1 : climb.first + 1][-_LATELY:]
        if steps <= _LEAST_STEPS and climb.evenness < _EVEN:
            return None
        if steps < SURE_WINDOWS and rises[climb.first + 1] <= max(before, default=0):
            return None
        # Scattered rises can line up by chance, so the gain must exceed their earlier falls.
        falls = [early - late for early, late in pairwise(rises)]
        usual, deepest = sorted(falls, reverse=True)[len(falls) // 4], max(falls[1:][-_LATELY:])
        return climb if climb.gained > max(_USUAL_FALLS * usual, _DEEPEST_FALLS * deepest) else None


def courses(scene: Scene) -> list[Course]:
    """Returns the rounds of each of the largest phases that may come again."""
    level = scene.level
    by_method: dict[tuple[GroupLabels, str], list[tuple[int, Sequence[MeasuredCall]]]] = {}
    for (process, method), own in scene.ledger.calls.records.items():
        if (rise := scene.ledger.calls.rises[process, method]) >= LARGE:
            # Without the agent, only the record can tell which call was the first.
            first = own[0]._replace(is_first=own[0].calls == 1)
            by_method.setdefault((process.group, method), []).append((rise, (first, *own[1:])))
    groups = {process.group for process in level.living} if by_method else ()
    found = []
    for (group, method), records in by_method.items():
        if method == "__init__" or not (group in groups or group.role == "task"):
            continue
        records = [each for each in records if not level.is_over(each[1][-1])]
        least = _PART * max((rise for rise, _ in records), default=0)
        calls = [call for rise, own in records if rise >= least for call in own]
        sets_up = _is_named(method, _SETS_UP) and not _is_named(method, _SAVES)
        if not calls or (sets_up and all(call.is_first for call in calls)):
            continue
        course = _course(list(_rounds(calls, scene)))
        if course.largest.rise >= LARGE and not _was_a_stage(course, scene):
            found.append(course)
    return sorted(found, key=lambda course: -course.largest.rise)[:MOST_PHASES]


def is_expected(phase: Phase, now: float) -> bool:
    """Whether a phase is likely to come again: it keeps its pace, or its name says that it will."""
    if phase.period is None:
        return _is_named(phase.method, _RECURS)
    return now - phase.last_began < max(_PAUSES * phase.period, _PAUSE_SECONDS)


def running_calls(scene: Scene, phases: Sequence[Phase]) -> dict[Identity, PhaseCall]:
    """Returns the processes that are in one of the phases, each with its largest such call."""
    rises = {(p.process.group, p.method): (p.rise + p.growth) / p.ranks for p in phases}
    found = {}
    for call in sorted((c for c in scene.level.calls if not c.ended), key=lambda c: c.kept):
        usual = rises.get((call.process.group, call.method), 0.0)
        if LEAST_GAIN < call.kept < _UNLIKE_PHASE * usual:
            found[call.process] = PhaseCall(call.began, call.kept, usual)
    return found


def _is_named(method: str, words: re.Pattern[str]) -> bool:
    return bool(words.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", method).lower()))


def _course(rounds: list[Round]) -> Course:
    """Returns a method's rounds, or only the large ones if most are small.

    That is so when every tenth step also saves a checkpoint.
    """
    whole = Course(rounds)
    least = _PART * whole.largest.rise
    single = [each.rise for each in whole.recent if each.call.calls == 1]
    large = [e._replace(call=e.call._replace(calls=1)) for e in rounds if e.rise >= least]
    return Course(large) if len(large) > 1 and single and median_high(single) < least else whole


def _rounds(calls: Sequence[MeasuredCall], scene: Scene) -> Iterator[Round]:
    together: list[list[MeasuredCall]] = []
    for call in sorted(calls, key=lambda call: call.began):
        if together and call.began < (together[-1][0].ended or 0):
            together[-1].append(call)
        else:
            together.append([call])
    for ranks in together:
        stayed = sum({call.process: _stayed(call, scene) for call in ranks}.values())
        yield Round(
            max(ranks, key=lambda call: call.rise),
            len({call.process for call in ranks}),
            max(call.ended or 0 for call in ranks),
            max(0, max(call.joint_rise for call in ranks) - stayed),
            stayed,
        )


def _stayed(call: MeasuredCall, scene: Scene) -> int:
    """Returns what a call kept, less what its process has given back at any time since."""
    kept, own = max(0, call.kept // call.calls), scene.of(call.process)
    is_a_load = call.is_first and 2 * kept > call.rise  # It is not made again, even if it is freed.
    if is_a_load or kept < LEAST_GAIN or call.process not in own.level.processes:
        return kept
    trace = own.trace(call.process)
    return max(0, min(kept, int(trace.kept[trace.index(call.ended or 0)]) - call.level))


def _was_a_stage(course: Course, scene: Scene) -> bool:
    """Whether a phase is over: its tasks have stopped, or it came once before more setting up."""
    last = course.last
    is_task = last.call.process.labels.role == "task"
    if course.count > (2 if is_task else 1):
        pause = max(_PAUSES * course.longest_pause, _PAUSE_SECONDS)
        return is_task and scene.now - last.ended > pause
    if _is_named(last.call.method, _RECURS):
        return False
    firsts = (calls[0] for calls in scene.ledger.calls.records.values())
    later = (c for c in (*firsts, *scene.level.calls) if c.began >= last.ended and c.kept > LARGE)
    return held_by(c for c in later if _is_named(c.method, _SETS_UP)) > _ROOM_MADE * last.rise


def usage_beside(course: Course, scene: Scene) -> Trace:
    """Returns the usage that a phase comes on top of.

    On a GPU that includes the cache of other groups, since an allocator can flush only its own.
    """
    history, total, level = scene.history, scene.ledger.total, scene.level
    is_gpu, floors = level.resource.kind == "gpu", total.floors[:]
    # Room that is made just as a round begins is in no reading. What lay beside the round shows
    # it, and so does a round's having fitted on its card.
    for each in course.rounds[-_SHOWN_ROUNDS:]:
        low = each.call.beside or (level.capacity - each.call.joint_rise if is_gpu else math.inf)
        times = each.call.began, each.ended
        first, last = (bisect_left(history.ends, time) - total.first for time in times)
        around = floors[max(0, first - 1) : last + 1]
        if first >= 0 and around and min(around) > low + each.stayed + _ROOM_MADE * each.rise:
            for index in range(first, min(last + 1, len(floors))):
                floors[index] = low + each.stayed
    caches = history.ledgers.get(Resource("gpu_cache", level.resource.labels)) if is_gpu else None
    for group, cache in caches.groups.items() if caches else ():
        for index, size in enumerate(cache.floors, cache.first - total.first):
            if 0 <= index < len(floors) and group != course.last.call.process.group:
                floors[index] += size
    if floors == total.floors:
        return scene.trace()
    return Trace(history.starts, history.ends, Series(total.first, floors, floors))


def level_before(course: Course, scene: Scene, floor: Floor, normal_seconds: float) -> float:
    """Returns the usage from which the phase's next round will rise.

    A call that has run for over `normal_seconds` is a loop, and what it holds is part of the floor.
    """
    last, now = course.last, scene.now
    records = scene.ledger.calls.records

    def will_end_first(call: MeasuredCall) -> bool:
        earlier = records.get((call.process, call.method), ())
        longest = max(((c.ended or 0) - c.began for c in earlier if c.calls == 1), default=0.0)
        is_own = (call.process.group, call.method) == (last.call.process.group, last.call.method)
        is_apart = bool(earlier) or is_own or call.began > last.call.began
        return is_apart and now - call.began < max(normal_seconds, 2 * longest)

    running = [c for c in scene.level.calls if not c.ended and c.kept > 0 and will_end_first(c)]
    shortest, longest = _SETTLED_SECONDS
    settled = min(max(_SETTLED * (course.period or now - last.ended), shortest), longest)
    # What came and went before the group's processes were born was an earlier life or job.
    group = scene.of(last.call.process)
    firsts = [group.series(who).first for who in group.members(last.call.process.group)]
    born = scene.history.starts[min(firsts)] if firsts else course.rounds[0].call.began
    used = max(scene.level.used, floor.before(now))
    most = used - held_by(running)
    # The usage may have been read just before a call gave memory back. So the usage from before
    # the call counts, as far as the call's rise can explain the difference.
    if running:
        least = used - held_by(call._replace(kept=call.rise) for call in running)
        most = min(most, max(least, floor.before(min(call.began for call in running))))
    if now - last.ended < max(shortest, now - scene.history.ends[-2:][0]):
        ended = (c._replace(kept=c.rise - c.kept) for c in scene.level.calls if c.ended)
        least = most - max(last.rise, held_by(ended))
        most = min(most, max(least, floor.before(last.call.began) + last.stayed))
    own = floor.level(most, last.ended, settled, born, course.spans)
    return max(own - course.lent, _usual_usage_beside(course, floor))


def _usual_usage_beside(course: Course, floor: Floor) -> float:
    """Returns the usage beside a phase that usually comes while others hold more than the floor."""
    starts = [each.call.began for each in course.rounds[-4:]]
    lows = [floor.lowest(*cycle) for cycle in pairwise([*starts, floor.now])]
    above = [
        each.call.beside - max(around)
        for each, around in zip(course.rounds[-len(starts) + 1 :], pairwise(lows), strict=False)
    ]
    return min(lows[-2:]) + median_low(above) if len(above) > 1 else 0.0
