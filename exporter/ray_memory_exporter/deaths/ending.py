"""Decides, on one node, what ended a job and which failures it outlived.

There are three kinds of evidence: the incidents that were recorded, the end of the job's output,
and its exit status. An incident knows most, so the other two are used to choose one, and stand in
for it only if none fits. `now` is on a clock that never jumps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ray_memory_exporter.deaths import gpu
from ray_memory_exporter.deaths.death import Death
from ray_memory_exporter.deaths.episode import STORM_SECONDS, TOGETHER_SECONDS, Episode, rank
from ray_memory_exporter.deaths.incident import Allocation
from ray_memory_exporter.deaths.incident_verdict import verdict_on
from ray_memory_exporter.deaths.verdict import Verdict
from ray_memory_exporter.model.events import UNEXPLAINED, Cause, is_orderly_end
from ray_memory_exporter.model.snapshot import Event, FailedAllocation, Snapshot

_LAST_SIGNAL = 31
_FATAL_SECONDS = 15.0  # With no word in its output, a job that went on for longer survived.
_ROUNDING = 0.01  # of a size in PyTorch's message
# The causes by which a worker dies. A driver can ask for its result at any later time.
_OF_A_WORKERS_DEATH: tuple[Cause, ...] = ("host_memory", *UNEXPLAINED)


class JobOutput(NamedTuple):
    """What the end of a failed job's output shows."""

    verdict: Verdict
    has_bug: bool  # Its last exception is a plain mistake in the code.
    has_timed_out: bool = False  # Ranks waited in vain for one of them.
    has_own_error: bool = False  # It has a bug, or failed a check and has heard of no death.


class End(NamedTuple):
    """What ended a job. It has an episode, a verdict, or both."""

    episode: Episode | None
    told: Verdict | None  # what no episode knows. It has no headline for a bare signal.
    exit_status: int


class Ending:
    def __init__(self) -> None:
        self.episodes: list[Episode] = []  # the open ones, and the last failure of each cause
        self._open: Sequence[Episode] = ()
        self._caught: FailedAllocation | None = None  # the last error on a GPU, if it was caught

    def observe(self, open_episodes: Sequence[Episode], events: Sequence[Event] = ()) -> None:
        known = dict.fromkeys(e for e in (*self.episodes, *open_episodes) if not e.was_caught)
        last = {each.cause: each for each in sorted(known, key=lambda each: each.failed_at)}
        self._open = open_episodes
        self.episodes = [e for e in known if e in open_episodes or e is last[e.cause]]
        for failed in (each.allocation for each in events if each.allocation):
            self._caught = failed if failed.was_caught else None

    def survived(self, now: float) -> set[Cause]:
        """Returns the causes of failures that the job outlived, which so cannot explain its end.

        Another failure came well after each, or it was an error with minutes of work after it, or
        the job caught it.
        """
        failed_at = self._failed_at()
        newest = max(failed_at.values(), default=0.0)
        causes = {
            cause
            for cause, time in failed_at.items()
            if newest - time > TOGETHER_SECONDS
            or (now - time > STORM_SECONDS and cause not in _OF_A_WORKERS_DEATH)
        }
        if self._caught and "gpu_memory" not in failed_at:
            causes.add("gpu_memory")
        return causes

    def judge(self, exit_status: int, output: JobOutput, now: float) -> End | None:
        """Returns what ended the job, or None if it succeeded, was asked to end, or has a bug.

        `exit_status` is negative for a signal.
        """
        number = -exit_status if exit_status < 0 else exit_status - 128  # as a shell reports it
        if is_orderly_end(exit_status):
            return None
        told, was_signalled = output.verdict, 0 < number <= _LAST_SIGNAL
        if output.has_own_error and self._is_old_news(told.death, now):
            told = Verdict(Death(), "")
        if fatal := self._fatal(told.death, output.has_bug, was_signalled, now):
            is_gpus = fatal.cause == told.death.cause == "gpu_memory"
            return End(fatal, told if is_gpus and not fatal.facts.allocation else None, exit_status)
        if not was_signalled and told.death.cause in ("none", "worker_died"):
            told = self._after_a_restart(now) or told
        if told.death.cause != "none":
            return End(None, told, exit_status)
        return End(None, Verdict(Death("worker_died"), ""), -number) if was_signalled else None

    def best_record(self, logged: Allocation) -> Allocation:
        """Returns the agent's record of a logged error. A job may catch one only to exit."""
        caught = self._caught
        is_same = caught and math.isclose(caught.request, logged.request_bytes, rel_tol=_ROUNDING)
        return gpu.allocation_of(caught) if caught and is_same else logged

    def _failed_at(self) -> dict[Cause, float]:
        """Returns when each cause last had a failure."""
        in_order = sorted(self.episodes, key=lambda each: each.failed_at)
        return {each.cause: each.failed_at for each in in_order if each.cause != "none"}

    def _is_old_news(self, shown: Death, now: float) -> bool:
        """Whether an output that ends in its own error shows a failure that the job outlived."""
        failed_at = self._failed_at()
        times = [at for cause, at in failed_at.items() if shown.cause in (cause, *UNEXPLAINED)]
        if not times:  # If it was another node's, and recent, that node's watcher will say so.
            return shown.cause in _OF_A_WORKERS_DEATH
        return now - max(times) >= _FATAL_SECONDS

    def _fatal(
        self, shown: Death, has_bug: bool, was_signalled: bool, now: float
    ) -> Episode | None:
        """Returns the episode that ended a job, whose output shows this death or ends in a bug."""
        harmless = {"none", *self.survived(now)}

        def is_fatal(episode: Episode) -> bool:
            if was_signalled:
                return episode.since_kernel_kill(now) < _FATAL_SECONDS
            if episode.cause in harmless:
                return False
            if shown.cause != "none":
                fits = shown.cause in (episode.cause, *UNEXPLAINED)
                return fits and (episode in self._open or _is_shown(episode, shown))
            # A driver's own bug takes its workers with it, and an error that it met is not a bug.
            is_apart = has_bug and episode.cause in (*UNEXPLAINED, "gpu_memory")
            return now - episode.failed_at < _FATAL_SECONDS and not is_apart

        def order(episode: Episode) -> tuple[bool, int, bool, float]:
            kind = episode not in self._open, rank(episode.event)
            if not (failed := episode.facts.allocation):
                return (*kind, True, 0)
            return (*kind, failed.method != shown.method, -episode.failed_at)

        return min(filter(is_fatal, self.episodes), key=order, default=None)

    def _after_a_restart(self, now: float) -> Verdict | None:
        """Returns a verdict that points at the guard, if it has only just restarted an actor."""
        restarts = [each for each in self._open if each.event == "guard_restart"]
        if not restarts or now - restarts[-1].failed_at >= _FATAL_SECONDS:
            return None
        headline = "The job failed just after a restart by the guard, which may be why."
        advice = (
            "If its error names a dead actor or owner, that class cannot be restarted safely: take"
            " it out of the --guard flags."
        )
        facts = [("Before", verdict_on(restarts[-1].incident()).line)]
        return Verdict(Death("worker_died"), headline, facts=facts, advice=[advice])


def job_outlived(time: float, snapshot: Snapshot) -> bool:
    """Whether an actor or driver from before that time still runs or, with none, a task worker."""
    processes = snapshot.memory_by_process
    starts = [p.key[1] for p in processes if p.labels.role in ("actor", "driver")]
    if starts:
        return snapshot.boot_time + min(starts) < time
    return any(process.labels.role == "task" for process in processes)


def _is_shown(episode: Episode, shown: Death) -> bool:
    """Whether the output is about this incident of minutes ago, and not some other death.

    That takes one of its victims' pids or, in an output with no pid, a lack of memory in both.
    """
    if pids := {each.pid for each in shown.victims} - {None}:
        return any(each.pid in pids for each in episode.incident().victims)
    return shown.cause == episode.cause == "host_memory"
