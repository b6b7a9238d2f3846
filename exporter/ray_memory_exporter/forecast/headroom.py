"""The headroom of one resource, and the warning that one of its phases will soon not fit."""

import math
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from ray_memory_exporter.forecast.climb import Climb
from ray_memory_exporter.forecast.floor import Floor
from ray_memory_exporter.forecast.outlook import Alert, EarlyWarning, Exhaustion, Growth, Phase
from ray_memory_exporter.forecast.phases import Course, courses, level_before, usage_beside
from ray_memory_exporter.forecast.risk import least_gain
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.forecast.trend import SURE_WINDOWS
from ray_memory_exporter.history.levels import Kind, Subject
from ray_memory_exporter.model.snapshot import Identity

_ALERTS: dict[Kind, Alert] = {
    "memory": "RayMemoryRunningOut",
    "gpu": "RayGpuMemoryRunningOut",
    "disk": "RayDiskRunningOut",
}
# Rises that grow are expected to go on for a few rounds, and for this share of those so far.
_FEW_ROUNDS, _REACH = 3.0, 0.5
_SLOWING = 0.85  # Growth levels off if it keeps falling to this share of that of the round before.
_LEAST_PAUSE, _PAUSE = 4, 1 / 2  # Growth is over after so many rounds, or this share of its own.
_FELL_BACK = 1 / 2  # It is also over when two rounds in a row fall short by this share of its gain.
_BEGIN_SECONDS, _END_SECONDS = 1.0, 20.0  # for which a phase must not fit, and must fit again
# Beside a leak's warning, a phase is news if it fails within this share of the leak's time left,
# or if it takes this share of the capacity and its next call will not fit.
_SOONER, _LARGE = 1 / 2, 0.1
# After a GPU's allocator has had to retry, this share of the card is too little to spare, for so
# many of the phase's periods.
_TIGHT, _RETRY_PERIODS = 0.03, 10


class _Prospect(NamedTuple):
    """A phase, with what its figures were worked out from."""

    phase: Phase
    course: Course
    climb: Climb | None
    step: float  # by how much less each round leaves to spare


class Headroom:
    """The phases of one resource. `warning` is the one that stood before a restart."""

    def __init__(self, settings: ForecastSettings, warning: EarlyWarning | None = None) -> None:
        self._settings = settings
        self._climb: Climb | None = None  # the last one seen, of the phase that is warned of
        self._differs_since = math.inf  # since when the readings have spoken for a change
        self._retries: dict[Identity, tuple[int, float]] = {}  # so far, and when they last rose
        self.spare = 0
        self.phases: list[Phase] = []  # worst first
        self.warning = warning
        self.exhaustion: Exhaustion | None = None  # only while the warning stands

    def update(self, scene: Scene, leak: Exhaustion | None) -> None:
        """Renews the phases and their warning. `leak` is the time left by any leak's warning."""
        level = scene.level
        if not level.living and self.phases:
            return  # The processes could not be read, which says nothing of any of them.
        before, self._retries = self._retries, {}
        for who, count in level.retries.items():
            was, rose_at = before.get(who, (count, -math.inf))
            self._retries[who] = count, scene.now if count > was else rose_at
        found = courses(scene)
        spans = [span for course in found for span in course.spans]
        floor_of = cache(lambda usage: Floor(usage, spans))
        prospects = [
            self._prospect(each, scene, floor_of(usage_beside(each, scene)), leak) for each in found
        ]
        prospects.sort(key=lambda each: each.phase.spare)
        self.phases = [each.phase for each in prospects]
        self.spare = min([level.threshold - level.used, *(p.headroom for p in self.phases)])
        if level.resource.kind in _ALERTS:
            self._judge(scene, prospects, leak)

    def _prospect(
        self, course: Course, scene: Scene, floor: Floor, leak: Exhaustion | None
    ) -> _Prospect:
        """Returns what a phase's next round will leave to spare, and how many more will fit."""
        call, period = course.largest.call, course.period
        before = level_before(course, scene, floor, self._settings.leak_normal_climb_seconds)
        # Ray's threshold for a disk stops only its spilling. A save may go on to the last byte.
        limit = max(
            scene.level.threshold, scene.level.capacity * (scene.level.resource.kind == "disk")
        )
        room = limit - before - course.largest.rise
        climb, possible = course.climb(), 0.0
        if self._is_warned(course) and self._climb and _goes_on(course, self._climb):
            climb = climb or self._climb
            climb = climb._replace(since=min(climb.since, self._climb.since))
        # A climb through a few rounds is as likely chance, and counts only if its end is as near.
        if climb and len(climb.rates) < SURE_WINDOWS and not self._is_within(course, climb, room):
            possible = climb.rate if climb.since <= course.numbers[0] else 0.0
            climb = course.climb(SURE_WINDOWS)  # Shorter windows may show it in enough steps.
        growth = climb.rate if climb else 0.0
        step, spare = growth, room - growth
        if leak and period:
            step += leak.bytes_per_second * period
            spare -= leak.bytes_per_second * (_next_start(course, scene.now) - scene.now)
        phase = Phase(
            call.process,
            call.method,
            call.rank,
            course.largest.ranks,
            course.largest.rise,
            round(growth),
            round(spare),
            0 if spare < 0 else int(spare // step) + 1 if step > 0 else None,
            course.count,
            course.last.call.began,
            period,
            0 if climb else round(possible),
            round(room - growth),
        )
        return _Prospect(phase, course, climb, step)

    def _is_warned(self, course: Course) -> bool:
        call, phase = course.last.call, self.warning and self.warning.phase
        return bool(
            phase and (phase.process.group, phase.method) == (call.process.group, call.method)
        )

    def _is_within(self, course: Course, climb: Climb, room: float) -> bool:
        """Whether the growth is expected to use up the room. The bar is lower once warned of."""
        rounds, rates = _FEW_ROUNDS + _REACH * (course.count - climb.since), climb.rates
        if self._is_warned(course):
            return room < 2 * rounds * climb.rate
        ratio = math.pow(rates[0] / rates[-1], 1 / (len(rates) - 1) / climb.window)
        if ratio < _SLOWING and all(late < early for late, early in pairwise(rates)):
            return room < rates[0] * ratio * (1 - math.pow(ratio, rounds)) / (1 - ratio)
        return room < rounds * min(climb.rate, rates[0])

    def _is_a_danger(self, each: _Prospect, scene: Scene, leak: Exhaustion | None) -> bool:
        """Whether a phase is large, and its next round or one within reach will not fit."""
        phase, course, climb, _ = each
        least, is_warned = least_gain(scene, self._settings), self._is_warned(course)
        if phase.rise < least:
            return False
        left = _exhaustion(each, scene.now, self._settings).at - scene.now
        if leak and not climb:  # The leak has its own warning, so the phase must add to that.
            is_sooner = left < _SOONER * (leak.at - scene.now)
            if phase.period and (is_warned or is_sooner):
                return True
            if phase.rise < _LARGE * scene.level.capacity and not is_sooner:
                return False
        _, retried_at = self._retries.get(phase.process, (0, -math.inf))
        has_retried = scene.now - retried_at < _RETRY_PERIODS * max(phase.period or 0, _END_SECONDS)
        needed = _TIGHT * scene.level.capacity if has_retried else 0.0
        if phase.spare < needed + (least / 3 if is_warned else 0.0):  # So that it does not flap.
            return True
        is_near = left < self._settings.horizon(scene.level.resource.kind)
        is_within = climb is not None and self._is_within(course, climb, phase.spare + phase.growth)
        return is_near and is_within

    def _judge(self, scene: Scene, prospects: list[_Prospect], leak: Exhaustion | None) -> None:
        """Begins, renews or ends the warning, once the readings have agreed for long enough."""
        now = scene.now
        dangers = [each for each in prospects if self._is_a_danger(each, scene, leak)]
        warned = next((each for each in prospects if self._is_warned(each.course)), None)
        is_settled = bool(dangers) == bool(self.warning)
        self._differs_since = math.inf if is_settled else min(self._differs_since, now)
        is_time = now - self._differs_since >= (_END_SECONDS if self.warning else _BEGIN_SECONDS)
        if self.warning and not dangers:
            chosen = None if is_time else warned
        elif self.warning or is_time:
            # The name stays for as long as it is right, unless a phase of more danger appears.
            chosen = min(dangers, key=lambda each: (each.phase.calls_left != 0, each is not warned))
        else:
            chosen = None
        if chosen is None:
            self.warning = self.exhaustion = self._climb = None
            return
        phase, course, self._climb, _ = chosen
        since, gained = course.last.call.began, 0.0
        if climb := self._climb:
            since, gained = since - (course.count - climb.since) * (phase.period or 0), climb.gained
        self.exhaustion = _exhaustion(chosen, now, self._settings)
        self.warning = EarlyWarning(
            _ALERTS[scene.level.resource.kind],
            Subject(scene.level.resource),
            self.warning.began if self.warning else now,
            Growth(self.exhaustion.bytes_per_second, since, gained),
            scene.level.used,
            phase=phase,
        )


def _goes_on(course: Course, climb: Climb) -> bool:
    """Whether a climb that noise hides for now has set a record lately, and not fallen back."""
    record = course.numbers[course.rounds.index(course.largest)]
    is_recent = course.count - record < max(_LEAST_PAUSE, _PAUSE * (record - climb.since))
    fall = course.largest.rise - max(each.rise for each in course.rounds[-2:])
    return is_recent and fall < _FELL_BACK * climb.gained


def _next_start(course: Course, now: float) -> float:
    return max(now, course.last.call.began + (course.period or 0))


def _exhaustion(prospect: _Prospect, now: float, settings: ForecastSettings) -> Exhaustion:
    """Returns when the first round that does not fit is due. With no period, that is any time."""
    phase, course, climb, step = prospect
    if not phase.period:
        return Exhaustion(now, now, now + settings.leak_horizon_seconds, 0.0)
    start, left = _next_start(course, now), (phase.calls_left or 0) * phase.period
    # The range allows for one round's error, and for that of the rate.
    doubt = (climb.interval[1] - climb.rate) / step if climb else 0.0
    earliest = max(now, start + left / (1 + doubt) - phase.period)
    latest = start + left / max(1 - doubt, 1 / 2) + phase.period
    return Exhaustion(start + left, earliest, latest, step / phase.period)
