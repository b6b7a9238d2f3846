"""Carries out the guard's hook and its restarts, each with the checks that go before it."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

from ray_memory_exporter.guard.decision import (
    Refusal,
    RestartRecord,
    Target,
    decide,
)
from ray_memory_exporter.guard.effects import Actors, Effects, Once, Pending
from ray_memory_exporter.guard.reporter import Reporter
from ray_memory_exporter.history.levels import Resource
from ray_memory_exporter.model.snapshot import Identity, Snapshot
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.settings import GuardSettings
from ray_memory_exporter.support.clock import Clock

FRESH_SECONDS = 1.0  # An agent is asked at most this often.
_DRAIN, _DRAIN_AGAIN_SECONDS = "drain", 20.0  # New requests wait during a drain, so not at once.
_FREEING_SECONDS, _FREED_PER_SECOND = 3.0, 1 << 30


class _Pause(NamedTuple):
    """After a restart, until the memory has come back."""

    target: Target
    scope: str
    since: float
    usage: int
    others_rate: float


class Restarter:
    def __init__(
        self,
        settings: GuardSettings,
        effects: Effects,
        reporter: Reporter,
        clock: Clock,
        pending: Pending,
        once: Once,
        actors: Actors,
    ) -> None:
        self._settings, self._effects, self._reporter = settings, effects, reporter
        self._clock, self._pending, self._once, self._actors = clock, pending, once, actors
        self.record = RestartRecord()
        self.ended: set[Identity] = set()  # by the guard, though a snapshot still has them
        self._pause: _Pause | None = None
        self._next_drain_at = float("-inf")

    def observe(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.ended &= snapshot.memory_by_process.keys()
        self.record.given_up &= {group.labels for group in snapshot.groups}

    @property
    def is_paused(self) -> bool:
        """Whether the memory of the last restart has yet to come back."""
        return self._pause is not None

    def choose(self, targets: list[Target], say_why_not: bool) -> Target | None:
        """Returns the first target that would come back after a restart, if any would."""
        decision = decide(targets, self._settings, self._actors.states, self.record.given_up)
        for refusal in decision.refusals if say_why_not else ():
            self.refuse(refusal)
        return decision.target

    def call_hook_once(self, resource: Resource, notice: Callable[[], Notice]) -> None:
        if self._settings.hook and self._once.begins(("hook", resource)):
            if self._settings.dry_run:
                self._reporter.would_call_hook(notice())
            elif self._effects.take_duty("hook"):
                self._call_hook(("hook", resource), notice())

    def _call_hook(self, name: Hashable, notice: Notice) -> None:
        done = self._effects.run_hook(notice)
        self._pending.add(name, done, partial(self._reporter.called_hook, notice))

    def has_hook_run(self, target: Target, seconds_left: float | None) -> bool:
        """Whether the hook that goes before a restart has run. The first call starts it."""
        name = "hook", target.process
        if self._settings.hook and self._may_act_on(target) and self._once.begins(name):
            self._call_hook(name, self._reporter.restart_ahead(target, seconds_left))
        return name not in self._pending

    def _may_act_on(self, target: Target) -> bool:
        """Whether a restart is allowed: no dry run, no loop, and no other guard's duty."""
        process, now = target.process, self._clock.monotonic()
        if self._settings.dry_run:
            return False
        members = sum(each.group == process.group for each in self._snapshot.memory_by_process)
        if why := self.record.loop(target, now, members):
            self._give_up(process, why)
        elif not self._effects.take_duty("restart", process):
            self.refuse(Refusal("other_guard", process))
        else:
            return True
        return False

    def restart_gently(self, target: Target, scope: str, total_rate: float) -> None:
        """Restarts it on a fresh answer of its agent, and a Serve replica once it is idle."""
        process, now = target.process, self._clock.monotonic()

        def restart_if_idle(is_idle: bool | None) -> None:
            if is_idle:
                self.restart(target, scope, total_rate)
            else:
                self._next_drain_at = self._clock.monotonic() + _DRAIN_AGAIN_SECONDS

        if _DRAIN in self._pending or not self._actors.refresh(process, 2 * FRESH_SECONDS):
            return
        if self._actors.library(process) != "serve" or self._settings.dry_run:
            self.restart(target, scope, total_rate)
        elif now >= self._next_drain_at and self._may_act_on(target):
            self._pending.add(_DRAIN, self._effects.drain(process), restart_if_idle)

    def restart(self, target: Target, scope: str, total_rate: float) -> None:
        """Kills the actor now. `total_rate` is that of all the growth in its scope."""
        process, now = target.process, self._clock.monotonic()
        if process in self.ended or process not in self._snapshot.memory_by_process:
            return
        if self._settings.dry_run and self._once.begins(("restart", process.group)):
            self._reporter.would_restart(target)
        if not self._may_act_on(target):
            return
        usage = self._effects.usage(scope) or 0
        try:
            self._effects.restart(process, self._reporter.why(target))
        except ProcessLookupError:
            self.ended.add(process)  # It has ended by itself.
        except OSError:
            self.refuse(Refusal("cannot_signal", process))  # The next step tries again.
        else:
            self.ended.add(process)
            is_replaced = self._actors.library(process) in ("serve", "train")
            self.record.add(target, now, is_replaced)
            self._reporter.restarted(target)
            own_rate = target.growth.bytes_per_second if target.growth else 0.0
            self._pause = _Pause(target, scope, now, usage, max(0.0, total_rate - own_rate))

    def check_recovery(self) -> None:
        """Ends the pause after a restart, once the memory is back or there has been time for it."""
        if (pause := self._pause) is None:
            return
        waited, target = self._clock.monotonic() - pause.since, pause.target
        expected = target.excess if target.growth else target.held
        freed = pause.usage + pause.others_rate * waited - (self._effects.usage(pause.scope) or 0)
        came_back = freed >= expected / 2
        if not came_back and waited < _FREEING_SECONDS + expected / _FREED_PER_SECOND:
            return
        self._pause = None
        if self.record.is_in_vain(target.process.group, came_back):
            self._give_up(target.process, "its last restarts gave no memory back")

    def _give_up(self, process: Identity, why: str) -> None:
        if process.group not in self.record.given_up:
            self.record.given_up.add(process.group)
            self._reporter.gave_up(process, why)

    def refuse(self, refusal: Refusal) -> None:
        about = refusal.about
        group = about.group if isinstance(about, Identity) else about
        if self._once.begins((refusal.reason, refusal.scope or group)):
            self._reporter.refused(refusal)
