"""The warnings of one resource and its time left: when they begin, change and end."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from ray_memory_exporter.forecast.blame import Blame, blame_for, suspect
from ray_memory_exporter.forecast.climb import (
    Climb,
    find_peak_climb,
    has_stalled,
    levels_off,
)
from ray_memory_exporter.forecast.outlook import Alert, EarlyWarning, Exhaustion, Growth, Phase
from ray_memory_exporter.forecast.phases import running_calls
from ray_memory_exporter.forecast.risk import ClimbSearch, weigh
from ray_memory_exporter.forecast.rule import Rule
from ray_memory_exporter.forecast.rush import close_call
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.forecast.time_left import exhaustion
from ray_memory_exporter.history.levels import Holder, Subject
from ray_memory_exporter.model.snapshot import GroupLabels, Identity

_FREED = 0.4  # A warning ends when less than this share of the gain is still held.
_RESTART_SECONDS = 30.0  # A group's warning outlasts the restart of one of its processes.
_SHORTEST_PAUSE = 0.1  # of a normal climb. A warning outlasts a shorter pause in any case.
_OTHER_SCALE = 4.0  # A climb this much steeper, shorter or smaller than another is a separate one.
_PICKS_UP = 1.5  # times the rate at which a climb levelled off
# A warning is reviewed this many times in its life so far or its time left, and at least so often.
_REVIEWS, _REVIEW_SECONDS = 30, 300.0


class LeakWatch:
    """The warnings of one resource's growth. `warnings` are those from before a restart."""

    def __init__(
        self, settings: ForecastSettings, rule: Rule, warnings: Iterable[EarlyWarning]
    ) -> None:
        self._settings, self._rule, self._search = settings, rule, ClimbSearch(settings)
        self._standing = {warning.subject.holder: warning for warning in warnings}
        self._climbs: dict[Holder, Climb] = {}  # the last one seen, for each standing warning
        self._reviewed_at = self._review_after = 0.0
        self._levelled_off = 0.0, 0.0  # when a warning last ended for that reason, and its rate
        self.exhaustion: Exhaustion | None = None  # only while a warning stands

    @property
    def warnings(self) -> Iterable[EarlyWarning]:
        return self._standing.values()

    def update(self, scene: Scene, phases: Sequence[Phase]) -> None:
        if any(who and not scene.of(who).level.groups for who in self._standing):
            return  # The processes could not be read, which says nothing of any of them.
        before = list(self._standing)
        for holder, warning in list(self._standing.items()):
            if _is_over(scene.of(holder), warning) and not _rate_after_a_loss(scene, warning):
                self._end(holder)
        for holder, climb in self._search.climbs(scene):
            if self._is_news(scene, holder, climb) and not _is_a_phase(scene, climb, phases):
                self._judge(scene, holder, climb)
        is_due = not 0 <= scene.now - self._reviewed_at < self._review_after
        if self._standing and (is_due or list(self._standing) != before):
            self._review(scene)
        if not self._standing:
            self.exhaustion = None

    def _warned_rate(self, scene: Scene, group: GroupLabels | None) -> float:
        """Returns the growth that warnings put down to a group, or with None to anyone."""
        inner = group and scene.nested.get(group)
        within = (inner, *inner.nested.values()) if inner else ()
        return sum(
            warning.growth.bytes_per_second
            for holder, warning in self._standing.items()
            if (holder and group in (None, holder, getattr(holder, "group", None)))
            or scene.of(holder) in within
        )

    def _is_news(self, scene: Scene, holder: GroupLabels | None, climb: Climb) -> bool:
        """Whether a climb is not yet warned of, nor the tail of one that has levelled off."""
        ended, rate = self._levelled_off
        is_its_tail = ended - climb.since > (scene.now - climb.since) / _OTHER_SCALE
        if is_its_tail and climb.rate < _PICKS_UP * rate:
            return False
        return climb.rate > _OTHER_SCALE * self._warned_rate(scene, holder)

    def _judge(self, scene: Scene, holder: GroupLabels | None, climb: Climb) -> None:
        if (risk := weigh(scene, holder, climb, self._settings, self._rule)) is None:
            return
        # Near the threshold any rise looks fatal, so room that known leaks took counts as free.
        room = risk.room + sum(each.growth.gained for who, each in self._standing.items() if who)
        if risk.gain * self._rule.reach(risk.lasting, risk.by_calls, risk.signs) > room:
            self._begin(scene, holder, climb)

    def _begin(self, scene: Scene, climber: GroupLabels | None, climb: Climb) -> None:
        blamed = blame_for(scene, climber, climb)
        gains: dict[Holder, float] = dict(_within_scopes(scene, blamed, climb)) or {climber: 1.0}
        if scene.level.resource.kind == "gpu":  # Its warnings name processes where it can.
            gains = dict(blamed.growers.items()) or gains
            if None in gains:
                gains = {suspect(scene, climb.since): 1.0}
        for holder in [who for who in gains if who not in self._standing]:
            share = gains[holder] / sum(gains.values())
            own = climb._replace(rates=[rate * share for rate in climb.rates])
            trace = scene.of(holder).trace(holder)
            gained = trace.kept_between(climb.since, scene.now - climb.window)
            subject = Subject(scene.level.resource, holder)
            growth, of_peaks = Growth(own.rate, climb.since, gained), climb.of_peaks
            self._climbs[holder] = own
            alert = _alert(subject, scene)
            self._standing[holder] = EarlyWarning(
                alert, subject, scene.now, growth, 0, None, of_peaks and not blamed.main
            )

    def _end(self, holder: Holder) -> None:
        del self._standing[holder]
        self._climbs.pop(holder, None)

    def _review(self, scene: Scene) -> None:
        """Renews each warning's figures and the time left, and ends those whose growth has."""
        now, settings = scene.now, self._settings
        patience = _SHORTEST_PAUSE * settings.leak_normal_climb_seconds, settings.leak_hold_seconds
        for holder, warning in list(self._standing.items()):
            home, since = scene.of(holder), warning.growth.since
            trace = home.trace(holder)
            is_level = levels_off(trace, since, scene.room)
            has_stopped = is_level or has_stalled(trace, since, patience, warning.of_peaks)
            if has_stopped and not _rate_after_a_loss(scene, warning):
                if is_level:
                    self._levelled_off = now, warning.growth.bytes_per_second
                self._end(holder)
                continue
            climb = self._climbs[holder] = self._current_climb(scene, warning)
            settled = trace.kept_between(since, now - climb.window)
            self._standing[holder] = warning._replace(
                growth=Growth(climb.rate, since, max(warning.growth.gained, settled)),
                held=home.held(holder) or 0,
                may_be_cache=holder in scene.level.driver_only,
                suspect=None if holder else suspect(scene, since),
            )
        if not self._standing:
            return
        before = (self._reviewed_at, self.exhaustion) if self.exhaustion else None
        self.exhaustion = exhaustion(scene, self._filling(scene), self._rule, before)
        left = self.exhaustion.at - now
        lasted = now - min(warning.growth.since for warning in self._standing.values())
        if left > 2 * settings.horizon(scene.level.resource.kind):
            self._standing, self._climbs = {}, {}
        self._reviewed_at = now
        self._review_after = min(left / _REVIEWS, lasted / _REVIEWS, _REVIEW_SECONDS)

    def _current_climb(self, scene: Scene, warning: EarlyWarning) -> Climb:
        """Returns the climb behind a warning now or, during a pause, the last one seen."""
        holder, (rate, since, gained) = warning.subject.holder, warning.growth
        restored = Climb((scene.now - since) / 4, [rate] * 4, 0, since, gained)
        last = self._climbs.get(holder, restored)
        if warning.of_peaks:
            return find_peak_climb(scene.trace(holder), last.window) or last
        climb = scene.of(holder).steady_climb(holder)
        is_broken = climb is None or climb.window < last.window
        if is_broken and (rate := _rate_after_a_loss(scene, warning)):
            return last._replace(rates=[each * rate / last.rate for each in last.rates])
        if climb is None:
            return last
        # A short climb on top of a long one is often a cycle, until it has taken much of the room.
        is_passing = climb.window < last.window / _OTHER_SCALE and scene.room > climb.gained
        return last if is_passing else climb

    def _filling(self, scene: Scene) -> list[Climb]:
        """Returns the warned climbs, and those of other groups that have lasted about as long."""
        named = {holder: climb for holder, climb in self._climbs.items() if holder}
        if not named:
            return [self._climbs[None]]
        climbs = [c for h, c in named.items() if not (isinstance(h, Identity) and h.group in named)]
        main = max(climbs, key=lambda climb: climb.rate)
        for group, size in scene.level.groups.items():
            has_risen = size - min(scene.series(group).floors) > main.gained / 2 / _OTHER_SCALE
            if has_risen and group not in scene.bounded and not self._warned_rate(scene, group):
                climb = scene.steady_climb(group)
                if climb and climb.window > main.window / _OTHER_SCALE:
                    climbs.append(climb)
        return climbs


def _within_scopes(scene: Scene, blamed: Blame, climb: Climb) -> Iterator[tuple[Holder, float]]:
    """Yields the culprits and their gains. A nested scope gives way to the culprits inside it."""
    for who, gain in blamed.culprits.items():
        inner = scene.nested.get(who) if isinstance(who, GroupLabels) else None
        if inner and (inside := blame_for(inner, None, climb._replace(gained=gain))).main:
            yield from _within_scopes(inner, inside, climb)
        else:
            yield who, gain


def _is_a_phase(scene: Scene, climb: Climb, phases: Sequence[Phase]) -> bool:
    """Whether a climb began with running calls of known phases, which hold most of its gain."""
    calls = running_calls(scene, phases).values()
    return 2 * sum(c.held for c in calls if c.began < climb.since + 2 * climb.window) > climb.gained


def _is_over(scene: Scene, warning: EarlyWarning) -> bool:
    """Whether the holder has ended, given back most of its gain, or been declared a buffer."""
    holder, starts = warning.subject.holder, scene.history.starts
    held: float | None = scene.held(holder)
    if held is None or getattr(holder, "group", None) in scene.bounded or holder in scene.bounded:
        return True
    series = scene.series(holder)

    def index(time: float) -> int:
        return min(max(0, bisect_left(starts, time) - series.first), len(series.floors) - 1)

    if held and isinstance(holder, GroupLabels):
        held = max(series.peaks[index(scene.now - _RESTART_SECONDS) :])
    base = series.floors[index(warning.growth.since)]
    return not warning.of_peaks and held - base < _FREED * warning.growth.gained


def _rate_after_a_loss(scene: Scene, warning: EarlyWarning) -> float:
    """Returns the rate of a warned group that has lost a process while the others leak on, or 0.

    The group's sum then falls, and rises with a new process's load, so the rate is taken from the
    others. Routine restarts can keep a pool safe, so a process that started after the warning is
    among those only if usage has since neared the threshold.
    """
    group, home = warning.subject.holder, scene.of(warning.subject.holder)
    if not isinstance(group, GroupLabels) or group in home.bounded:
        return 0.0
    known = [who for who in home.ledger.processes if who.group == group]
    living = home.members(group)
    born = {who: home.history.starts[home.series(who).first] for who in living}
    if len(known) == len(living) and all(time <= warning.began for time in born.values()):
        return 0.0
    total, line = scene.trace(), close_call(scene.level.threshold)
    close_calls = (time for time, peak in zip(total.ends, total.peaks, strict=True) if peak > line)
    cutoff = max([warning.began, *close_calls])
    older = [who for who in living if born[who] <= cutoff]
    # The median leaves out a window that holds the end of a process's load.
    rate = sum(median(climb.rates) for who in older if (climb := home.steady_climb(who)))
    rate *= len(living) / max(1, len(older))
    return rate if rate > _FREED * warning.growth.bytes_per_second else 0.0


def _alert(subject: Subject, scene: Scene) -> Alert:
    if subject.resource.kind == "gpu":
        is_proven = subject.holder and subject.holder not in scene.level.driver_only
        return "RayGpuMemoryLeak" if is_proven else "RayGpuMemoryRunningOut"
    if subject.resource.kind == "disk":
        return "RayDiskRunningOut"
    if isinstance(subject.holder, Identity):
        return "RayProcessMemoryLeak"
    return "RayGroupMemoryLeak" if subject.holder else "RayMemoryRunningOut"
