"""The guard's steps, gentlest first: relieve, call the hook, restart."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.guard.decision import (
    LEAST_GAIN,
    Refusal,
    RestartRecord,
    Target,
    Threat,
    decide,
    find_threats,
    is_of_the_job,
    leakers,
    may_restart,
    near_cap,
    refusal_of,
)
from ray_memory_exporter.guard.effects import Actors, Effects, OncePerEpisode, Pending, Reliever
from ray_memory_exporter.guard.reporter import Reporter
from ray_memory_exporter.history.levels import Resource
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, Snapshot
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.settings import GuardSettings
from ray_memory_exporter.support.clock import Clock

FAST_SECONDS = 0.015  # Ray's killer looks every 0.25 s.
_SLOW_SECONDS = 1.0
_STALE_SECONDS = 60.0
# An agent is asked again when a quarter of the time left has passed, but within these bounds.
_FRESH_SECONDS, _OLDEST_SECONDS = 1.0, 30.0
_MOST_WATCHED = 8  # actors whose state is kept fresh, for each threat and for the caps
_SETTLED_SECONDS = 10.0  # An actor is done starting, or ending, within this time.
# Seconds of evidence cannot tell a leak from a model that is loading. With no warning, a death
# counts as foreseen only when the growth has taken this many times the room that is left.
_UNWARNED_GAIN = 3
_LAST_MOMENT = 2 / 3  # of the margin: from here on, a restart waits for nothing
_CAPTURE_LEAD_SECONDS = 60.0
_DRAIN, _DRAIN_AGAIN_SECONDS = "drain", 20.0  # New requests wait during a drain, so not at once.
_FREEING_SECONDS, _FREED_PER_SECOND = 3.0, 1 << 30


class _Pause(NamedTuple):
    """After a restart, until the memory has come back."""

    target: Target
    scope: str
    since: float
    usage: int
    others_rate: float


class _Urgency(NamedTuple):
    """How near a threat is at this moment. Each of the last three implies those before it."""

    room: float
    seconds_left: float
    unexplained: float
    is_warned: bool
    is_foreseen: bool
    is_near: bool
    is_last_moment: bool


class Guard:
    """Used from one thread. It never waits: `step` says when it wants its next turn."""

    def __init__(
        self, settings: GuardSettings, effects: Effects, reporter: Reporter, clock: Clock
    ) -> None:
        self._settings, self._effects, self._reporter = settings, effects, reporter
        self._clock = clock
        self._pending, self._episodes = Pending(), OncePerEpisode(clock)
        self._actors = Actors(effects, self._pending, clock)
        self._relief = Reliever(effects, reporter, self._pending, self._episodes, settings.dry_run)
        self._record = RestartRecord()
        self._threats: list[Threat] = []
        self._near_cap: list[Target] = []
        self._warned: dict[Resource, float] = {}  # with the seconds left
        self._named_since: dict[GroupLabels, float] = {}
        self._cap_too_small_at: dict[GroupLabels, float] = {}
        self._ended: set[Identity] = set()  # by the guard, though a snapshot still has them
        self._pause: _Pause | None = None
        self._seen = self._next_drain_at = float("-inf")

    def observe(self, snapshot: Snapshot, outlook: Outlook) -> None:
        self._snapshot, self._seen = snapshot, self._clock.monotonic()
        self._reporter.observe(snapshot, outlook)
        self._episodes.end_lapsed()
        self._actors.observe(snapshot.memory_by_process)
        self._ended &= snapshot.memory_by_process.keys()
        self._record.given_up &= {group.labels for group in snapshot.groups}
        self._threats = list(find_threats(snapshot, outlook))
        self._near_cap = near_cap(snapshot, self._settings)
        self._warned = {}
        for warning in outlook.warnings:
            resource = warning.subject.resource
            left = outlook.exhaustion[resource].at - outlook.time
            self._episodes.prolong(("hook", resource))
            is_due = left <= self._settings.hook_lead_seconds
            if warning.phase:  # No leak, so it is for the hook alone. A call can come early.
                is_due = is_due or warning.phase.spare < 0
            else:
                self._warned[resource] = left
            if is_due and (warning.phase or resource not in outlook.rushes):
                self._call_hook_once(resource, partial(self._reporter.warning, warning))
        self._relief.observe(snapshot)
        self._check_named_classes()

    def step(self) -> float | None:
        """Returns the seconds until the next step, if one is needed before the next snapshot."""
        self._pending.finish()
        if self._pause and not self._has_recovered(self._pause):
            return FAST_SECONDS
        if self._clock.monotonic() - self._seen > _STALE_SECONDS:
            return None
        waits = [self._meet(threat) for threat in self._threats if not self._pause]
        if not self._pause:
            self._enforce_caps()
        if self._pause or self._pending:
            waits.append(FAST_SECONDS if self._pause else 5 * FAST_SECONDS)
        return min(waits, default=None)

    # A scope that nears its threshold.

    def _meet(self, threat: Threat) -> float:
        """Takes the steps that are due, and returns the seconds until the next look."""
        usage = self._effects.usage(threat.scope)
        if usage is None:
            return _SLOW_SECONDS
        if self._ended or self._relief.helped:  # The forecast's peak is out of date.
            threat = replace(threat, rush=threat.rush._replace(swing=0.0))
        urgency = self._urgency(threat, usage)
        growers = self._leakers(threat, urgency, self._is_of_the_job, lambda _: 0)
        culprits = self._leakers(threat, urgency, self._is_of_the_job, self._loaded)
        targets = self._leakers(threat, urgency, self._is_named, self._loaded)
        self._refresh(targets, urgency.seconds_left)
        has_answered = self._refresh(growers, urgency.seconds_left)
        if growers and not culprits:
            self._meet_load(threat, urgency)
        elif has_answered or urgency.is_last_moment:
            self._meet_leak(threat, urgency, culprits, targets)
        rush = threat.rush
        calm = (urgency.room - 2 * (threat.margin + rush.step)) / rush.bytes_per_second
        return min(max(calm / 4, FAST_SECONDS), _SLOW_SECONDS)

    def _urgency(self, threat: Threat, usage: int) -> _Urgency:
        settings, age = self._settings, self._clock.monotonic() - self._seen
        rate, margin, room = threat.rush.bytes_per_second, threat.margin, threat.room(usage, age)
        left = max(0.0, min(room / rate, self._warned.get(threat.resource, float("inf"))))
        # The hook that goes before a restart gets some time of its own.
        hook_room = min(rate * settings.hook_timeout_seconds, margin / 3) if settings.hook else 0
        is_near, is_warned = room <= margin + hook_room, threat.resource in self._warned
        is_likely = is_warned or threat.gained >= max(LEAST_GAIN, _UNWARNED_GAIN * room)
        return _Urgency(
            room,
            left,
            threat.unexplained(usage, age),
            is_warned,
            is_foreseen=is_near or (is_likely and left <= settings.hook_lead_seconds),
            is_near=is_near,
            is_last_moment=room <= _LAST_MOMENT * margin,
        )

    def _meet_leak(
        self, threat: Threat, urgency: _Urgency, culprits: list[Target], targets: list[Target]
    ) -> None:
        target = self._choose(targets, say_why_not=urgency.is_warned or urgency.is_foreseen)
        if target and urgency.seconds_left <= _CAPTURE_LEAD_SECONDS:
            self._capture(target, (urgency.room - threat.margin) / threat.rush.bytes_per_second)
        if urgency.is_foreseen and culprits:
            self._relief.try_on(culprits[0].process, culprits[0].held, culprits[0].excess / 2)
        if not (urgency.is_last_moment or (urgency.is_foreseen and not self._relief.is_busy)):
            return
        self._call_hook_once(threat.resource, partial(self._reporter.threat, threat, urgency.room))
        if self._settings.restart and not targets and not self._ended:
            self._say_it_is_someone_else(threat, urgency)
        if target and urgency.is_near:
            has_hook_run = self._has_hook_run(target, urgency.seconds_left)
            if urgency.is_last_moment:
                self._restart(target, threat.scope, threat.rush.bytes_per_second)
            elif has_hook_run and urgency.room <= threat.margin:
                self._restart_gently(target, threat.scope, threat.rush.bytes_per_second)

    def _meet_load(self, threat: Threat, urgency: _Urgency) -> None:
        """A load is left alone, unless it is about to get a worker killed.

        A first call that goes on so far may be a loop that leaks, which a restart does help.
        """
        if urgency.room > threat.brink:
            return
        self._call_hook_once(threat.resource, partial(self._reporter.threat, threat, urgency.room))
        named = self._leakers(threat, urgency, self._is_named, lambda _: 0)
        in_a_call = [
            each._replace(in_first_call=True)
            for each in named
            if self._actors.is_loading(each.process)
            and not self._actors.is_constructing(each.process)
        ]
        if target := self._choose(in_a_call, say_why_not=True):
            self._restart(target, threat.scope, threat.rush.bytes_per_second)

    def _say_it_is_someone_else(self, threat: Threat, urgency: _Urgency) -> None:
        if urgency.is_near or urgency.is_warned:
            is_known = urgency.unexplained <= max(threat.gained, sum(threat.rush.risers.values()))
            about = threat.grew_most() if is_known else None
            self._refuse(Refusal("someone_else", about, threat.scope))

    def _is_named(self, process: Identity) -> bool:
        return may_restart(process, self._snapshot, self._settings.restart)

    def _is_of_the_job(self, process: Identity) -> bool:
        return is_of_the_job(process, self._snapshot)

    def _loaded(self, process: Identity) -> float:
        return self._actors.loaded(process) or self._record.size_before_leak(process)

    def _leakers(
        self,
        threat: Threat,
        urgency: _Urgency,
        is_suspect: Callable[[Identity], bool],
        loaded: Callable[[Identity], float],
    ) -> list[Target]:
        found = leakers(self._snapshot, threat.rush, urgency.unexplained, is_suspect, loaded)
        return self._still_as_seen(found)

    def _still_as_seen(self, targets: list[Target]) -> list[Target]:
        changed = self._ended | self._relief.helped.keys()
        return [target for target in targets if target.process not in changed]

    def _refresh(self, targets: list[Target], seconds_left: float) -> bool:
        """Keeps the state of the first few actors fresh. Returns whether the first has one."""
        seconds = min(max(seconds_left / 4, _FRESH_SECONDS), _OLDEST_SECONDS)
        actors = [each.process for each in targets if each.process.labels.role == "actor"]
        for process in actors[:_MOST_WATCHED]:
            self._actors.refresh(process, seconds)
        return not actors or actors[0] in self._actors.states

    # Caps.

    def _enforce_caps(self) -> None:
        near, loaded = self._still_as_seen(self._near_cap), self._actors.loaded
        too_small = [each for each in near if min(each.held, loaded(each.process)) > each.cap]
        self._say_caps_are_too_small(too_small)
        near = [each for each in near if each not in too_small]
        over = [each for each in near if each.held > each.cap]
        self._refresh(over, seconds_left=0)
        self._refresh([*too_small, *near], seconds_left=_OLDEST_SECONDS)
        # An actor that is half of the way from its load to its cap is likely to get there.
        halfway = [t for t in near if (t.cap + loaded(t.process)) / 2 < t.held < t.cap]
        if next_one := self._choose(halfway, say_why_not=False):
            self._capture(next_one, None)
        target = self._choose(over, say_why_not=True)
        if target and self._actors.refresh(target.process, 2 * _FRESH_SECONDS):
            self._relief.try_on(target.process, target.cap, target.held - 0.9 * target.cap)
            if not self._relief.is_busy and self._has_hook_run(target, None):
                self._restart_gently(target, target.process.labels.scope, 0.0)

    def _say_caps_are_too_small(self, targets: list[Target]) -> None:
        now = self._clock.monotonic()
        for target in targets:
            self._cap_too_small_at[target.process.group] = now
            self._reporter.gave_up_cap(target)
        for group, last in list(self._cap_too_small_at.items()):
            # Not at once, since an actor that is ending shrinks too.
            if now - last > _SETTLED_SECONDS:
                del self._cap_too_small_at[group]
                if group not in self._record.given_up:
                    self._reporter.resumed_cap(group)

    # What both have in common.

    def _check_named_classes(self) -> None:
        """Whoever names a class hears at once, and not at night, that Ray would not restart it."""
        settings, now = self._settings, self._clock.monotonic()
        globs = {*settings.restart, *(cap.group for cap in settings.caps)} - {"*"}
        members: dict[GroupLabels, Identity] = {}
        for process in self._snapshot.memory_by_process if globs else ():
            if may_restart(process, self._snapshot, globs):
                members.setdefault(process.group, process)
        groups = (group.labels for group in self._snapshot.groups)
        self._named_since = {g: self._named_since[g] for g in groups if g in self._named_since}
        for group, process in members.items():
            since = self._named_since.setdefault(group, now)
            if since == float("inf"):
                continue
            state = self._actors.states.get(process)
            is_told = state and (state.policy or now - since > _SETTLED_SECONDS)
            # Until the constructor has ended, Ray still holds its arguments.
            if state and is_told and not self._actors.is_constructing(process):
                self._named_since[group] = float("inf")
                if refusal := refusal_of(process, state, settings):
                    self._refuse(refusal)
            else:
                self._actors.refresh(process, _FRESH_SECONDS)

    def _choose(self, targets: list[Target], say_why_not: bool) -> Target | None:
        decision = decide(targets, self._settings, self._actors.states, self._record.given_up)
        for refusal in decision.refusals if say_why_not else ():
            self._refuse(refusal)
        return decision.target

    def _capture(self, target: Target, seconds_left: float | None) -> None:
        if not self._settings.dry_run and self._episodes.begins(("capture", target.process)):
            self._effects.capture(target.process, seconds_left)

    def _call_hook_once(self, resource: Resource, notice: Callable[[], Notice]) -> None:
        if self._settings.hook and self._episodes.begins(("hook", resource)):
            if self._settings.dry_run:
                self._reporter.would_call_hook(notice())
            elif self._effects.take_duty("hook"):
                self._call_hook(("hook", resource), notice())

    def _call_hook(self, name: Hashable, notice: Notice) -> None:
        done = self._effects.run_hook(notice)
        self._pending.add(name, done, partial(self._reporter.called_hook, notice))

    def _has_hook_run(self, target: Target, seconds_left: float | None) -> bool:
        """Whether the hook that goes before a restart has run. The first call starts it."""
        name = "hook", target.process
        if self._settings.hook and self._may_act_on(target) and self._episodes.begins(name):
            self._call_hook(name, self._reporter.restart_ahead(target, seconds_left))
        return name not in self._pending

    def _may_act_on(self, target: Target) -> bool:
        process, now = target.process, self._clock.monotonic()
        if self._settings.dry_run:
            return False
        members = sum(each.group == process.group for each in self._snapshot.memory_by_process)
        if why := self._record.loop(target, now, members):
            self._give_up(process, why)
        elif not self._effects.take_duty("restart", process):
            self._refuse(Refusal("other_guard", process))
        else:
            return True
        return False

    def _restart_gently(self, target: Target, scope: str, total_rate: float) -> None:
        """Restarts it on a fresh answer of its agent, and a Serve replica once it is idle."""
        process, now = target.process, self._clock.monotonic()

        def restart_if_idle(is_idle: bool | None) -> None:
            if is_idle:
                self._restart(target, scope, total_rate)
            else:
                self._next_drain_at = self._clock.monotonic() + _DRAIN_AGAIN_SECONDS

        if _DRAIN in self._pending or not self._actors.refresh(process, 2 * _FRESH_SECONDS):
            return
        if self._actors.library(process) != "serve" or self._settings.dry_run:
            self._restart(target, scope, total_rate)
        elif now >= self._next_drain_at and self._may_act_on(target):
            self._pending.add(_DRAIN, self._effects.drain(process), restart_if_idle)

    def _restart(self, target: Target, scope: str, total_rate: float) -> None:
        process, now = target.process, self._clock.monotonic()
        if process in self._ended or process not in self._snapshot.memory_by_process:
            return
        if self._settings.dry_run and self._episodes.begins(("restart", process.group)):
            self._reporter.would_restart(target)
        if not self._may_act_on(target):
            return
        usage = self._effects.usage(scope) or 0
        try:
            self._effects.restart(process, self._reporter.why(target))
        except ProcessLookupError:
            self._ended.add(process)  # It has ended by itself.
        except OSError:
            self._refuse(Refusal("cannot_signal", process))  # The next step tries again.
        else:
            self._ended.add(process)
            is_replaced = self._actors.library(process) in ("serve", "train")
            self._record.add(target, now, is_replaced)
            self._reporter.restarted(target)
            own_rate = target.growth.bytes_per_second if target.growth else 0.0
            self._pause = _Pause(target, scope, now, usage, max(0.0, total_rate - own_rate))

    def _has_recovered(self, pause: _Pause) -> bool:
        waited, target = self._clock.monotonic() - pause.since, pause.target
        expected = target.excess if target.growth else target.held
        freed = pause.usage + pause.others_rate * waited - (self._effects.usage(pause.scope) or 0)
        came_back = freed >= expected / 2
        if not came_back and waited < _FREEING_SECONDS + expected / _FREED_PER_SECOND:
            return False
        self._pause = None
        if self._record.is_in_vain(target.process.group, came_back):
            self._give_up(target.process, "its last restarts gave no memory back")
        return True

    def _give_up(self, process: Identity, why: str) -> None:
        if process.group not in self._record.given_up:
            self._record.given_up.add(process.group)
            self._reporter.gave_up(process, why)

    def _refuse(self, refusal: Refusal) -> None:
        about = refusal.about
        group = about.group if isinstance(about, Identity) else about
        if self._episodes.begins((refusal.reason, refusal.scope or group)):
            self._reporter.refused(refusal)
