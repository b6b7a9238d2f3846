"""Decides what ended a job, by one rule for a node's own failures and for those of all its nodes.

When one rank dies, the others time out in NCCL, callers get ActorDiedError, and the driver's end
takes the rest. So the rule first finds the failure that the job's end points at, and then looks
just before that one for its cause. The job survived whatever came earlier still.
"""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from ray_memory_exporter.deaths.death import Death
from ray_memory_exporter.deaths.episode import STORM_SECONDS, TOGETHER_SECONDS
from ray_memory_exporter.deaths.incident import Incident
from ray_memory_exporter.deaths.verdict import Verdict
from ray_memory_exporter.model.events import (
    CAUSES,
    CRASHES,
    OF_A_WORKERS_DEATH,
    UNEXPLAINED,
    Cause,
    is_orderly_end,
    signal_in,
)

_FATAL_SECONDS = 15.0  # With no word in its output, a job that went on for longer survived.
_TIMEOUT_SECONDS = 2100.0  # Ranks wait up to this long for a dead one: 30 minutes in Gloo.


Ending = Literal["failure", "bug", "check", "other"]
"""An exception that can be the news of a failure, a plain mistake in the code, a check of the job's
own that did not hold, or anything else, such as no exception at all."""


class JobOutput(NamedTuple):
    """What the end of a failed job's output shows."""

    verdict: Verdict
    ends_in: Ending
    has_timed_out: bool  # Ranks waited in vain for one of them.


OutputReader = Callable[[Set[Cause]], JobOutput]
"""Reads a job's output, and passes over failures of these causes, which the job survived."""


@dataclass(kw_only=True)
class Failure:
    """What the rule needs to know of an incident."""

    event: str
    cause: Cause
    time: float
    last_time: float
    victims: list[int]
    method: str  # in which a GPU's allocation failed
    took_only_tasks: bool  # No rank waits for those.
    took_the_node: bool
    has_kernel_kill: bool
    is_hearsay: bool
    ended_the_job: bool = False  # by this rule on its own node, whose clock needs no correction

    @staticmethod
    def fields_of(incident: Incident) -> dict[str, Any]:
        """Returns the fields that an incident has without a verdict: all but the cause."""
        return {
            "event": incident.event,
            "time": incident.time,
            "last_time": incident.last_time,
            "victims": [each.pid for each in incident.victims],
            "method": incident.allocation.method if incident.allocation else "",
            "took_only_tasks": {each.role for each in incident.victims} == {"task"},
            "took_the_node": bool(incident.vanished_raylets),
            "has_kernel_kill": "kernel_oom_kill" in incident.event_counts,
            "is_hearsay": incident.is_hearsay,
        }

    def could_lead_to(self, time: float, has_timed_out: bool = False) -> bool:
        """Whether a failure at that time may only be a consequence of this one."""
        # The kernel can take most of a minute to free a large victim, which its peers notice then.
        reach = TOGETHER_SECONDS * (2 if self.cause in OF_A_WORKERS_DEATH else 1)
        if has_timed_out and not self.took_only_tasks:
            reach = _TIMEOUT_SECONDS
        # Clocks differ, and the news of a cause can follow that of its effect.
        return self.time - TOGETHER_SECONDS <= time <= self.last_time + reach


F = TypeVar("F", bound=Failure)


@dataclass
class End(Generic[F]):
    """What ended a job. With no `failure`, only its output or a signal tells."""

    failure: F | None  # It may be a restart by the guard, which is only a suspect.
    told: Verdict  # on the output. It has no headline if the output shows nothing.
    exit_status: int  # negative for a bare signal, also if a shell reported it


def what_ended(
    incidents: Sequence[F],
    exit_status: int,
    read: OutputReader,
    end: float,
    caught: Set[Cause] = frozenset(),
) -> End[F] | None:
    """Returns what ended a job, or None if it succeeded, was asked to end, or failed by itself.

    `end` is its time. `caught` has the causes whose last error the job caught.
    """
    if is_orderly_end(exit_status):
        return None
    failures = [each for each in incidents if each.cause != "none" and each.event != "job_failed"]
    survived = _survived(failures, end) | (caught - {each.cause for each in failures})
    output = read(survived)
    if _shows_old_news(output, failures, survived, end):
        output = output._replace(verdict=Verdict(Death(), ""))
    told, signal = output.verdict, signal_in(exit_status)
    kills = [each for each in failures if each.has_kernel_kill and _is_within(each, end)]
    if signal and kills:
        return End(max(kills, key=lambda each: each.last_time), told, exit_status)
    if signal and told.death.cause == "none":  # Of all failures, only the kernel's sends one.
        return End(None, Verdict(Death("worker_died"), ""), -signal)
    fatal = _first_failure(failures, output, end)
    if not fatal and told.death.cause in ("none", "worker_died"):
        restarts = (each for each in incidents if each.event == "guard_restart")
        fatal = next((each for each in restarts if _is_within(each, end)), None)
    return End(fatal, told, exit_status) if fatal or told.death.cause != "none" else None


def _survived(failures: Sequence[Failure], end: float) -> set[Cause]:
    """Returns the causes whose last failure had an unrelated one after it, or minutes of work.

    A worker's death does not age in that way, since a driver can ask for its result at any time.
    """
    last = {each.cause: each for each in sorted(failures, key=lambda each: each.last_time)}
    newest = max((each.last_time for each in failures), default=end)
    return {
        cause
        for cause, each in last.items()
        if not each.could_lead_to(newest)
        or (end - each.last_time > STORM_SECONDS and cause not in OF_A_WORKERS_DEATH)
    }


def _shows_old_news(
    output: JobOutput, failures: Sequence[Failure], survived: Set[Cause], end: float
) -> bool:
    """Whether the output shows a failure that the job went on from, and ends in something else."""
    shown = output.verdict.death
    if output.ends_in == "failure" or output.has_timed_out:
        return False
    if same := [each for each in failures if each.cause == shown.cause or _is_named(each, shown)]:
        return all(end - each.last_time >= _FATAL_SECONDS for each in same)
    return shown.cause in survived or (
        shown.cause in OF_A_WORKERS_DEATH and output.ends_in != "other"
    )


def _first_failure(failures: Sequence[F], output: JobOutput, end: float) -> F | None:
    """Returns the failure with which the job's end began."""
    shown = output.verdict.death
    # A driver's own bug takes its workers with it, and an error that it met is not a bug.
    is_bug = output.ends_in == "bug" and shown.cause == "none"
    fitting = [
        each
        for each in failures
        if shown.cause in (each.cause, "none", *UNEXPLAINED)
        and not (is_bug and each.cause in (*UNEXPLAINED, "gpu_memory"))
    ]
    named = [each for each in fitting if _is_named(each, shown)]
    pointed_at = named or [each for each in fitting if _is_recent(each, output, end)]
    if not pointed_at:
        return None
    last = max(pointed_at, key=lambda each: (not each.is_hearsay, each.last_time))
    # Only a crash, or an error that the driver passed on, can be the echo of another failure. A
    # task's death reaches only its caller, so it is not why a process that the output names died.
    is_echo = last.event in CRASHES or last.is_hearsay
    others = (each for each in fitting if is_echo and not (named and each.took_only_tasks))
    causes = (
        each
        for each in (*pointed_at, *others)
        if each.could_lead_to(last.last_time, output.has_timed_out)
    )

    def precedence(each: Failure) -> tuple[int, bool, bool, float]:
        # A process can catch an error and meet it again, so of those the last one was fatal.
        time = each.time if each.cause in OF_A_WORKERS_DEATH else -each.last_time
        kind = [*CAUSES.values()].index(each.cause)
        return kind, each.is_hearsay, each.method != shown.method, time

    return min(causes, key=precedence)


def _is_named(failure: Failure, shown: Death) -> bool:
    """Whether the output tells of this very failure, however long ago it was."""
    if shown.cause == "node_died":
        return failure.took_the_node
    is_a_death = shown.cause == "worker_died" and failure.cause in OF_A_WORKERS_DEATH
    is_alike = is_a_death or shown.cause == failure.cause
    return is_alike and any(each.pid in failure.victims for each in shown.victims)


def _is_recent(failure: Failure, output: JobOutput, end: float) -> bool:
    """Whether it can have ended a job whose output does not say which failure it means."""
    shown, limit = output.verdict.death, STORM_SECONDS
    if output.has_timed_out and not failure.took_only_tasks:
        limit = _TIMEOUT_SECONDS
    elif shown.cause == "none":
        limit = _FATAL_SECONDS
    elif shown.cause == failure.cause == "host_memory" and not any(v.pid for v in shown.victims):
        limit = math.inf  # Ray's summary of its kills has no pids.
    return _is_within(failure, end, limit)


def _is_within(failure: Failure, end: float, seconds: float = _FATAL_SECONDS) -> bool:
    return failure.ended_the_job or end - failure.last_time < seconds
