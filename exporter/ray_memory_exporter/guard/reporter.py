"""Turns each act and refusal of the guard into a notice and a count."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from ray_memory_exporter.forecast.outlook import EarlyWarning, Outlook
from ray_memory_exporter.guard.decision import Refusal, Target, Threat
from ray_memory_exporter.guard.policy import explain
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, Snapshot
from ray_memory_exporter.notices import wording
from ray_memory_exporter.notices.condition import notice_of
from ray_memory_exporter.notices.leaks import warning_notice
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.support.clock import Clock
from ray_memory_exporter.support.text import size

Action = Literal["relieve", "hook", "restart", "dry_run"]

_OUT_OF_REACH = {
    "other_guard": "another guard on this node is in charge of its class.",
    "cannot_signal": "the kernel refused the signal. The guard goes on trying. Run the exporter as"
    " the job's user or with CAP_KILL, and in the job's pid namespace or one around it.",
}


@dataclass
class GuardCounts:
    """Each key starts with a scope and a group."""

    actions: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    refusals: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    last_restart: dict[tuple[str, str], float] = field(default_factory=dict)
    given_up: set[GroupLabels] = field(default_factory=set)


class Reporter:
    def __init__(self, publish: Callable[[Notice], None], clock: Clock) -> None:
        self._publish, self._clock = publish, clock
        self.counts = GuardCounts()
        self._freed_too_little: dict[Identity, int] = {}

    def observe(self, snapshot: Snapshot, outlook: Outlook) -> None:
        self._snapshot, self._outlook = snapshot, outlook
        for ended in [
            who for who in self._freed_too_little if who not in snapshot.memory_by_process
        ]:
            del self._freed_too_little[ended]
        if self.counts.given_up:
            self.counts.given_up &= {group.labels for group in snapshot.groups}

    def warning(self, warning: EarlyWarning) -> Notice:
        return warning_notice(warning, self._snapshot, self._outlook)

    def threat(self, threat: Threat, room: float) -> Notice:
        """The forecast's warning if it has one, and else what its fast path knows."""
        for warning in self._outlook.warnings:
            if warning.subject.resource == threat.resource:
                return self.warning(warning)
        left = max(0, room) / threat.rush.bytes_per_second
        most = threat.culprit
        where = wording.capitalized(wording.resource_name(threat.resource, self._snapshot))
        text = f"{where} reaches the kill threshold in {wording.time_left(left)}."
        text += f" {wording.holder_name(most)} grew most." if most else ""
        return self._notice("RayMemoryRunningOut", text, most, threat.scope, left)

    def why(self, target: Target) -> str:
        text = f"It held {size(target.held)}"
        if target.growth is None:
            text += f", and its cap is {size(target.cap)}."
        else:
            rate = wording.rate(target.growth.bytes_per_second)
            text += f" and grew {rate}, and the kill threshold was near."
        if (freed := self._freed_too_little.get(target.process)) is not None:
            text += f" Collecting its garbage had freed {_too_little(freed)}."
        return text

    def restart_ahead(self, target: Target, seconds_left: float | None) -> Notice:
        text = f"The guard is about to restart {self._name(target.process)}. {self.why(target)}"
        return self._notice("guard_restart", text, target.process, seconds_left=seconds_left)

    def restarted(self, target: Target) -> None:
        text = f"The guard restarted {self._name(target.process)}. {self.why(target)}"
        text += " Its state is lost."
        notice = self._notice("guard_restart", text, target.process)
        self.counts.last_restart[notice.scope, notice.group or ""] = notice.time
        self._say("restart", notice)

    def relieved(self, process: Identity, returned: int, is_enough: bool) -> None:
        text = f"Collecting garbage and trimming the heap in {self._name(process)} freed "
        if is_enough:
            self._freed_too_little.pop(process, None)
            text += f"{size(returned)}, which is enough for now."
        else:
            freed = self._freed_too_little[process] = max(0, returned)
            text += f"{_too_little(freed)}, so its memory is really in use."
        self._say("relieve", self._notice("guard_relief", text, process))

    def called_hook(self, given: Notice, problem: str | None) -> None:
        text = f"The guard's hook {problem or 'ran'}. It was told: {given.text}"
        kind = "guard_hook_failed" if problem else "guard_hook"
        self._say(
            "hook", replace(given, time=self._clock.now(), kind=kind, text=text, state="event")
        )

    def would_relieve(self, process: Identity) -> None:
        self._would(f"ask the agent in {self._name(process)} to give memory back.", process)

    def would_call_hook(self, given: Notice) -> None:
        self._would(f"run its hook. {given.text}", None, given.scope)

    def would_restart(self, target: Target) -> None:
        self._would(f"restart {self._name(target.process)}. {self.why(target)}", target.process)

    def refused(self, refusal: Refusal) -> None:
        reason, about, scope, library = refusal
        if about and reason != "someone_else":
            if reason == "other_guard" or reason == "cannot_signal":
                why = _OUT_OF_REACH[reason]
            else:
                why = explain(reason, library)
            text = f"The guard will not restart {self._name(about)}: {why}"
        else:
            text = f"Memory on {wording.place(scope, self._snapshot)} is running out, but the guard"
            text += " restarts nothing: the cause is no actor that it may restart."
            text += f" {wording.holder_name(about)} grew most." if about else ""
        notice = self._notice("guard_refusal", text, about, scope)
        self.counts.refusals[notice.scope, notice.group or "", reason] += 1
        self._publish(notice)

    def gave_up(self, process: Identity, why: str) -> None:
        self.counts.given_up.add(process.group)
        text = f"The guard has given up on {self._name(process.group)}: {why}."
        text += " It restarts no more of them, so the job may now run out of memory."
        self._publish(self._notice("RayMemoryGuardGaveUp", text, process))

    def gave_up_cap(self, target: Target) -> None:
        if target.process.group not in self.counts.given_up:
            self.counts.given_up.add(target.process.group)
            text = f"The guard has given up on the cap of {self._name(target.process)}. It has"
            text += f" passed {size(target.cap)} while loading, in its constructor or a first"
            text += " call, so a restart would only load it again. Raise the cap or, if that"
            text += " call is a loop that leaks, split it into shorter calls."
            self._publish(self._notice("RayMemoryGuardGaveUp", text, target.process))

    def resumed_cap(self, group: GroupLabels) -> None:
        self.counts.given_up.discard(group)
        if any(each.group == group for each in self._snapshot.memory_by_process):
            text = f"The guard keeps {self._name(group)} to its cap again."
            notice = self._notice("RayMemoryGuardGaveUp", text, group)
            self._publish(replace(notice, state="resolved"))

    def _would(self, what: str, about: Identity | None, scope: str = "") -> None:
        text = f"Dry run: the guard would {what}"
        self._say("dry_run", self._notice("guard_dry_run", text, about, scope))

    def _say(self, action: Action, notice: Notice) -> None:
        self.counts.actions[notice.scope, notice.group or "", action] += 1
        self._publish(notice)

    def _name(self, about: Identity | GroupLabels) -> str:
        scope = about.labels.scope if isinstance(about, Identity) else about.scope
        return f"{wording.holder_name(about)} on {wording.place(scope, self._snapshot)}"

    def _notice(
        self,
        kind: str,
        text: str,
        about: Identity | GroupLabels | None,
        scope: str = "",
        seconds_left: float | None = None,
    ) -> Notice:
        notice = notice_of(self._snapshot, kind, text, (), about, scope, seconds_left)
        return replace(notice, time=self._clock.now())


def _too_little(freed: int) -> str:
    return f"only {size(freed)}" if freed else "nothing"
