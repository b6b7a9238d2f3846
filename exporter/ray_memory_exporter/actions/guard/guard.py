"""The guard's steps, gentlest first: relieve, call the hook, restart."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ray_memory_exporter.actions.guard.decision import (
    LEAST_GAIN,
    Refusal,
    Target,
    decide,
    is_of_the_job,
    leakers,
    may_restart,
    objection,
    over_cap,
)
from ray_memory_exporter.actions.guard.errands import Episodes, Errands, Hands
from ray_memory_exporter.actions.guard.policy import RestartPolicy
from ray_memory_exporter.actions.guard.relief import Relief
from ray_memory_exporter.actions.guard.settings import GuardSettings
from ray_memory_exporter.actions.guard.tally import RestartRecord
from ray_memory_exporter.actions.guard.threats import Threat, find_threats
from ray_memory_exporter.actions.guard.voice import Voice
from ray_memory_exporter.clock import Clock
from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.history.levels import Resource
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.snapshot import GroupLabels, Identity, Snapshot

FAST_SECONDS = 0.015  # Ray's killer looks every 0.25 s.
_SLOW_SECONDS = 1.0
_STALE_SECONDS = 60.0
_ASK_AGAIN_SECONDS, _ANSWER_LASTS_SECONDS = 5.0, 30.0
_MOST_ASKED = 8
_SETTLED_SECONDS = 10.0  # An actor that has been seen for this long is done starting.
# Seconds of evidence cannot tell a leak from a model that is loading. With no warning, a death
# counts as foreseen only when the growth has taken this many times the room that is left.
_UNWARNED_GAIN = 3
_LAST_MOMENT = 2 / 3  # of the margin: from here on, a restart waits for nothing
_FREEING_SECONDS, _FREED_PER_SECOND = 3.0, 1 << 30


class _Pause(NamedTuple):
    """After a restart, until the memory has come back."""

    target: Target
    scope: str
    since: float
    usage: int
    others_rate: float


class Guard:
    """Used from one thread. It never waits: `step` says when it wants its next turn."""

    def __init__(self, settings: GuardSettings, hands: Hands, voice: Voice, clock: Clock) -> None:
        self._settings, self._hands, self._voice, self._clock = settings, hands, voice, clock
        self._errands, self._episodes = Errands(), Episodes(clock)
        self._relief = Relief(hands, voice, self._errands, self._episodes, settings.dry_run)
        self._record = RestartRecord()
        self._threats: list[Threat] = []
        self._over_cap: list[Target] = []
        self._warned: dict[Resource, float] = {}  # with the seconds left
        self._policies: dict[Identity, RestartPolicy | None] = {}
        self._asked: dict[Identity, float] = {}
        self._named_since: dict[GroupLabels, float] = {}
        self._ended: set[Identity] = set()  # by the guard, though a snapshot still has them
        self._pause: _Pause | None = None
        self._seen = float("-inf")

    def observe(self, snapshot: Snapshot, outlook: Outlook) -> None:
        self._snapshot, self._seen = snapshot, self._clock.monotonic()
        self._voice.observe(snapshot, outlook)
        self._episodes.end_lapsed()
        living = snapshot.memory_by_process
        self._ended = {who for who in self._ended if who in living}
        self._policies = {who: each for who, each in self._policies.items() if who in living}
        self._asked = {who: time for who, time in self._asked.items() if who in living}
        self._threats = list(find_threats(snapshot, outlook))
        self._over_cap = over_cap(snapshot, self._settings)
        self._warned = {}
        for warning in outlook.warnings:
            resource = warning.subject.resource
            left = self._warned[resource] = outlook.exhaustion[resource].at - outlook.time
            self._episodes.prolong(("hook", resource))
            if resource not in outlook.rushes and left <= self._settings.hook_lead_seconds:
                self._call_hook_once(resource, partial(self._voice.warning, warning))
        self._relief.observe(snapshot)
        self._check_named_classes()

    def step(self) -> float | None:
        """Returns the seconds until the next step, if one is needed before the next snapshot."""
        self._errands.finish()
        if self._pause and not self._has_recovered(self._pause):
            return FAST_SECONDS
        if self._clock.monotonic() - self._seen > _STALE_SECONDS:
            return None
        waits = [self._meet(threat) for threat in self._threats if not self._pause]
        if not self._pause:
            self._enforce_caps()
        if self._pause or self._errands:
            waits.append(FAST_SECONDS if self._pause else 5 * FAST_SECONDS)
        return min(waits, default=None)

    def _meet(self, threat: Threat) -> float:
        usage, age = self._hands.usage(threat.scope), self._clock.monotonic() - self._seen
        if usage is None:
            return _SLOW_SECONDS
        if self._ended or self._relief.helped:  # The forecast's peak is out of date.
            threat = replace(threat, rush=threat.rush._replace(swing=0.0))
        rush, margin, room = threat.rush, threat.margin, threat.room(usage, age)
        left = min(room / rush.bytes_per_second, self._warned.get(threat.resource, float("inf")))
        # The hook that goes before a restart gets some time of its own.
        hook_room = min(rush.bytes_per_second * self._settings.hook_timeout_seconds, margin / 3)
        is_near = room <= margin + (hook_room if self._settings.hook else 0)
        is_last_moment = room <= _LAST_MOMENT * margin
        is_warned = threat.resource in self._warned
        is_likely = is_warned or threat.gained >= max(LEAST_GAIN, _UNWARNED_GAIN * room)
        is_foreseen = is_near or (is_likely and left <= self._settings.hook_lead_seconds)

        unexplained = threat.unexplained(usage, age)
        targets = self._leakers(threat, unexplained, self._is_named)
        target = self._choose(targets, say_why_not=is_warned or is_foreseen)
        if is_foreseen:
            for culprit in self._leakers(threat, unexplained, self._is_of_the_job)[:1]:
                self._relief.try_on(culprit.process, culprit.held, culprit.excess / 2)
        if is_last_moment or (is_foreseen and not self._relief.is_busy):
            self._call_hook_once(threat.resource, partial(self._voice.threat, threat, room))
            if (
                (is_near or is_warned)
                and self._settings.restart
                and not targets
                and not self._ended
            ):
                is_known = unexplained <= max(threat.gained, sum(rush.risers.values()))
                about = threat.grew_most() if is_known else None
                self._refuse(Refusal("someone_else", about, threat.scope))
            if is_near and target:
                is_prepared = self._is_prepared(target, max(0.0, left))
                if is_last_moment or (is_prepared and room <= margin):
                    self._restart(target, threat.scope, usage, rush.bytes_per_second)
        calm = (room - 2 * (margin + rush.step)) / rush.bytes_per_second
        return min(max(calm / 4, FAST_SECONDS), _SLOW_SECONDS)

    def _is_named(self, process: Identity) -> bool:
        return may_restart(process, self._snapshot, self._settings.restart)

    def _is_of_the_job(self, process: Identity) -> bool:
        return is_of_the_job(process, self._snapshot)

    def _leakers(
        self, threat: Threat, unexplained: float, is_suspect: Callable[[Identity], bool]
    ) -> list[Target]:
        sizes = self._record.fresh_sizes
        found = leakers(self._snapshot, threat.rush, unexplained, is_suspect, sizes)
        return self._still_as_seen(found)

    def _still_as_seen(self, targets: list[Target]) -> list[Target]:
        changed = self._ended | self._relief.helped.keys()
        return [target for target in targets if target.process not in changed]

    def _enforce_caps(self) -> None:
        if target := self._choose(self._still_as_seen(self._over_cap), say_why_not=True):
            assert target.cap
            self._relief.try_on(target.process, target.cap, target.held - 0.9 * target.cap)
            if not self._relief.is_busy and self._is_prepared(target, None):
                scope = target.process.labels.scope
                self._restart(target, scope, self._hands.usage(scope) or 0, 0.0)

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
            self._ask_policy(process)
            policy = self._policies.get(process)
            if process in self._policies and (policy or now - since > _SETTLED_SECONDS):
                self._named_since[group] = float("inf")
                if reason := objection(process, policy, settings):
                    self._refuse(Refusal(reason, process))

    def _choose(self, targets: list[Target], say_why_not: bool) -> Target | None:
        for target in targets[:_MOST_ASKED]:
            self._ask_policy(target.process)
        decision = decide(targets, self._settings, self._policies, self._voice.counts.given_up)
        for refusal in decision.refusals if say_why_not else ():
            self._refuse(refusal)
        return decision.target

    def _ask_policy(self, process: Identity) -> None:
        now, name = self._clock.monotonic(), ("policy", process)
        known = self._policies.get(process)
        pause = _ANSWER_LASTS_SECONDS if known else _ASK_AGAIN_SECONDS
        if now >= self._asked.get(process, float("-inf")) + pause and name not in self._errands:
            self._asked[process] = now
            answer = self._hands.ask_policy(process)
            self._errands.add(
                name, answer, lambda new: self._policies.update({process: new or known})
            )

    def _call_hook_once(self, resource: Resource, notice: Callable[[], Notice]) -> None:
        if self._settings.hook and self._episodes.begins(("hook", resource)):
            if self._settings.dry_run:
                self._voice.would_call_hook(notice())
            elif self._hands.take_charge("hook"):
                self._call_hook(("hook", resource), notice())

    def _call_hook(self, name: Hashable, notice: Notice) -> None:
        self._errands.add(
            name, self._hands.run_hook(notice), partial(self._voice.called_hook, notice)
        )

    def _is_prepared(self, target: Target, seconds_left: float | None) -> bool:
        """Whether the hook that goes before a restart has run. The first call starts it."""
        name = "hook", target.process
        if self._settings.hook and self._may_act_on(target) and self._episodes.begins(name):
            self._call_hook(name, self._voice.restart_ahead(target, seconds_left))
        return name not in self._errands

    def _may_act_on(self, target: Target) -> bool:
        process = target.process
        if self._settings.dry_run:
            return False
        if loop := self._record.loop(process, self._clock.monotonic()):
            self._voice.gave_up(process, loop)
        elif not self._hands.take_charge("restart", process):
            self._refuse(Refusal("other_guard", process))
        else:
            return True
        return False

    def _restart(self, target: Target, scope: str, usage: int, total_rate: float) -> None:
        process, now = target.process, self._clock.monotonic()
        if self._settings.dry_run and self._episodes.begins(("restart", process.group)):
            self._voice.would_restart(target)
        if not self._may_act_on(target):
            return
        self._ended.add(process)
        try:
            self._hands.restart(process, self._voice.why(target))
        except ProcessLookupError:
            pass  # It has ended by itself.
        except OSError:
            self._refuse(Refusal("cannot_signal", process))
        else:
            self._record.add(target, now)
            self._voice.restarted(target)
            own_rate = target.growth.bytes_per_second if target.growth else 0.0
            self._pause = _Pause(target, scope, now, usage, max(0.0, total_rate - own_rate))

    def _has_recovered(self, pause: _Pause) -> bool:
        waited, target = self._clock.monotonic() - pause.since, pause.target
        expected = target.excess if target.growth else target.held
        freed = pause.usage + pause.others_rate * waited - (self._hands.usage(pause.scope) or 0)
        came_back = freed >= expected / 2
        if not came_back and waited < _FREEING_SECONDS + expected / _FREED_PER_SECOND:
            return False
        self._pause = None
        if self._record.is_in_vain(target.process.group, came_back):
            self._voice.gave_up(target.process, None)
        return True

    def _refuse(self, refusal: Refusal) -> None:
        reason, about, scope = refusal
        group = about.group if isinstance(about, Identity) else about
        if self._episodes.begins((reason, scope or group)):
            self._voice.refused(refusal)
