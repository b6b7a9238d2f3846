"""Decides when each of the guard's steps is due, gentlest first: relief, the hook, a restart."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.guard.decision import (
    LEAST_GAIN,
    Refusal,
    Target,
    Threat,
    find_threats,
    is_of_the_job,
    leakers,
    may_restart,
    near_cap,
    refusal_of,
)
from ray_memory_exporter.guard.effects import Actors, Effects, Once, Pending, Reliever
from ray_memory_exporter.guard.reporter import Reporter
from ray_memory_exporter.guard.restarter import FRESH_SECONDS, Restarter
from ray_memory_exporter.history.levels import Resource
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, Snapshot
from ray_memory_exporter.settings import GuardSettings
from ray_memory_exporter.support.clock import Clock

FAST_SECONDS = 0.015  # Ray's killer looks every 0.25 s.
_SLOW_SECONDS = 1.0
_STALE_SECONDS = 60.0
# An agent is asked again when a quarter of the time left has passed, and at least this often.
_OLDEST_SECONDS = 30.0
_MOST_WATCHED = 8  # actors whose state is kept fresh, for each threat and for the caps
_SETTLED_SECONDS = 10.0  # An actor is done starting, or ending, within this time.
# Seconds of evidence cannot tell a leak from a model that is loading. With no warning, a death
# counts as foreseen only when the growth has taken this many times the room that is left.
_UNWARNED_GAIN = 3
_LAST_MOMENT = 2 / 3  # of the margin: from here on, a restart waits for nothing
_CAPTURE_LEAD_SECONDS = 60.0


class _Urgency(NamedTuple):
    """How near a threat is at this moment."""

    room: float  # that the job's next peak will leave
    seconds_left: float
    unexplained: float
    is_warned: bool  # The forecast has warned of a leak.
    is_foreseen: bool  # It is time for relief and the hook.
    is_near: bool  # It is also time to prepare a restart.
    is_last_moment: bool  # The restart can wait for nothing any more.


class Guard:
    """Used from one thread. It never waits: `step` says when it wants its next turn."""

    def __init__(
        self, settings: GuardSettings, effects: Effects, reporter: Reporter, clock: Clock
    ) -> None:
        self._settings, self._effects, self._reporter = settings, effects, reporter
        self._clock = clock
        self._pending, self._once = Pending(), Once(clock)
        self._actors = Actors(effects, self._pending, clock)
        self._relief = Reliever(effects, reporter, self._pending, self._once, settings.dry_run)
        self._restarter = Restarter(
            settings, effects, reporter, clock, self._pending, self._once, self._actors
        )
        self._threats: list[Threat] = []
        self._near_cap: list[Target] = []
        self._warned: dict[Resource, float] = {}  # with the seconds left
        self._named_since: dict[GroupLabels, float] = {}  # infinite once the class is checked
        self._cap_too_small_at: dict[GroupLabels, float] = {}
        self._seen = float("-inf")

    def observe(self, snapshot: Snapshot, outlook: Outlook) -> None:
        self._snapshot, self._seen = snapshot, self._clock.monotonic()
        self._reporter.observe(snapshot, outlook)
        self._once.end_lapsed()
        self._actors.observe(snapshot.memory_by_process)
        self._restarter.observe(snapshot)
        self._threats = list(find_threats(snapshot, outlook))
        self._near_cap = near_cap(snapshot, self._settings)
        self._warned = {}
        for warning in outlook.warnings:
            resource = warning.subject.resource
            left = outlook.exhaustion[resource].at - outlook.time
            self._once.prolong(("hook", resource))
            is_due = left <= self._settings.hook_lead_seconds
            if warning.phase:  # No leak, so it is for the hook alone. A call can come early.
                is_due = is_due or warning.phase.spare < 0
            else:
                self._warned[resource] = left
            if is_due and (warning.phase or resource not in outlook.rushes):
                self._restarter.call_hook_once(resource, partial(self._reporter.warning, warning))
        self._relief.observe(snapshot)
        self._check_named_classes()

    def step(self) -> float | None:
        """Returns the seconds until the next step, if one is needed before the next snapshot."""
        self._pending.finish()
        self._restarter.check_recovery()
        if self._restarter.is_paused:
            return FAST_SECONDS
        if self._clock.monotonic() - self._seen > _STALE_SECONDS:
            return None
        waits = [self._meet(threat) for threat in self._threats if not self._restarter.is_paused]
        if not self._restarter.is_paused:
            self._enforce_caps()
        if self._restarter.is_paused or self._pending:
            waits.append(FAST_SECONDS if self._restarter.is_paused else 5 * FAST_SECONDS)
        return min(waits, default=None)

    # A scope that nears its threshold.

    def _meet(self, threat: Threat) -> float:
        """Takes the steps that are due, and returns the seconds until the next look."""
        usage = self._effects.usage(threat.scope)
        if usage is None:
            return _SLOW_SECONDS
        if self._restarter.ended or self._relief.helped:  # The forecast's peak is out of date.
            threat = replace(threat, rush=threat.rush._replace(swing=0.0, phase_peak=0.0))
        threat = self._without_hopeless_phase(threat, usage)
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

    def _without_hopeless_phase(self, threat: Threat, usage: int) -> Threat:
        """Returns the threat, with room kept for a phase only if it would fit without the leak.

        A phase that needs more than that is left to its own warning, which runs the hook.
        """
        rush = threat.rush
        if not rush.phase_peak:
            return threat
        urgency = self._urgency(threat, usage)
        leaks = self._leakers(threat, urgency, self._is_named, self._loaded)
        leaks = leaks or self._leakers(threat, urgency, self._is_of_the_job, self._loaded)
        if leaks and rush.phase_peak - sum(each.excess for each in leaks) < threat.threshold:
            return threat
        # While such a phase runs, it is the cause, and a smaller leak beside it is not.
        risers = dict([*rush.risers.items(), *rush.in_phases.items()]) if leaks else rush.risers
        return replace(threat, rush=rush._replace(phase_peak=0.0, risers=risers))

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
        """Takes the steps against a leak. `targets` are the culprits that may be restarted."""
        target = self._restarter.choose(
            targets, say_why_not=urgency.is_warned or urgency.is_foreseen
        )
        if target and urgency.seconds_left <= _CAPTURE_LEAD_SECONDS:
            self._capture(target, (urgency.room - threat.margin) / threat.rush.bytes_per_second)
        if urgency.is_foreseen and culprits:
            self._relief.try_on(culprits[0].process, culprits[0].held, culprits[0].excess / 2)
        if not (urgency.is_last_moment or (urgency.is_foreseen and not self._relief.is_busy)):
            return
        self._restarter.call_hook_once(
            threat.resource, partial(self._reporter.threat, threat, urgency.room)
        )
        if self._settings.restart and not targets and not self._restarter.ended:
            self._say_it_is_someone_else(threat, urgency)
        if target and urgency.is_near:
            has_hook_run = self._restarter.has_hook_run(target, urgency.seconds_left)
            if urgency.is_last_moment:
                self._restarter.restart(target, threat.scope, threat.rush.bytes_per_second)
            elif has_hook_run and urgency.room <= threat.margin:
                self._restarter.restart_gently(target, threat.scope, threat.rush.bytes_per_second)

    def _meet_load(self, threat: Threat, urgency: _Urgency) -> None:
        """Leaves a load alone, unless it is about to get a worker killed.

        A first call that gets so far may be a loop that leaks, which a restart does help.
        """
        if urgency.room > threat.brink:
            return
        self._restarter.call_hook_once(
            threat.resource, partial(self._reporter.threat, threat, urgency.room)
        )
        named = self._leakers(threat, urgency, self._is_named, lambda _: 0)
        in_a_call = [
            each._replace(in_first_call=True)
            for each in named
            if self._actors.is_loading(each.process)
            and not self._actors.is_constructing(each.process)
        ]
        if target := self._restarter.choose(in_a_call, say_why_not=True):
            self._restarter.restart(target, threat.scope, threat.rush.bytes_per_second)

    def _say_it_is_someone_else(self, threat: Threat, urgency: _Urgency) -> None:
        if sum(threat.rush.in_phases.values()) > threat.gained:
            return  # The cause is a phase, which has a warning of its own.
        is_known = urgency.unexplained <= max(threat.gained, sum(threat.rush.risers.values()))
        culprit, sizes = threat.culprit, self._snapshot.memory_by_process
        # One that it may restart is no target while its new life loads, or just after a relief.
        is_ours = any(self._is_named(each) for each in sizes if culprit in (each, each.group))
        is_due = urgency.is_near or urgency.is_warned
        if (is_due and not is_ours) or (urgency.is_near and not is_known):
            about = culprit if is_known else None
            self._restarter.refuse(Refusal("someone_else", about, threat.scope))

    def _is_named(self, process: Identity) -> bool:
        return may_restart(process, self._snapshot, self._settings.restart)

    def _is_of_the_job(self, process: Identity) -> bool:
        return is_of_the_job(process, self._snapshot)

    def _loaded(self, process: Identity) -> float:
        return self._actors.loaded(process) or self._restarter.record.size_before_leak(process)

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
        """Returns the targets that have been neither ended nor relieved since the last sweep."""
        changed = self._restarter.ended | self._relief.helped.keys()
        return [target for target in targets if target.process not in changed]

    def _refresh(self, targets: list[Target], seconds_left: float) -> bool:
        """Keeps the state of the first few actors fresh. Returns whether the first has one."""
        seconds = min(max(seconds_left / 4, FRESH_SECONDS), _OLDEST_SECONDS)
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
        if next_one := self._restarter.choose(halfway, say_why_not=False):
            self._capture(next_one, None)
        target = self._restarter.choose(over, say_why_not=True)
        if target and self._actors.refresh(target.process, 2 * FRESH_SECONDS):
            self._relief.try_on(target.process, target.cap, target.held - 0.9 * target.cap)
            if not self._relief.is_busy and self._restarter.has_hook_run(target, None):
                self._restarter.restart_gently(target, target.process.labels.scope, 0.0)

    def _say_caps_are_too_small(self, targets: list[Target]) -> None:
        now = self._clock.monotonic()
        for target in targets:
            self._cap_too_small_at[target.process.group] = now
            self._reporter.gave_up_cap(target)
        for group, last in list(self._cap_too_small_at.items()):
            # Not at once, since an actor that is ending shrinks too.
            if now - last > _SETTLED_SECONDS:
                del self._cap_too_small_at[group]
                if group not in self._restarter.record.given_up:
                    self._reporter.resumed_cap(group)

    # What both have in common.

    def _check_named_classes(self) -> None:
        """Says at a named class's start, and not in a crisis, if it could not be restarted."""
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
                    self._restarter.refuse(refusal)
            else:
                self._actors.refresh(process, FRESH_SECONDS)

    def _capture(self, target: Target, seconds_left: float | None) -> None:
        if not self._settings.dry_run and self._once.begins(("capture", target.process)):
            self._effects.capture(target.process, seconds_left)
