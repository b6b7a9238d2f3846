"""Incidents and caught errors, in words, and which of them are worth a message."""

import math
from collections import deque
from collections.abc import Iterator

from ray_memory_exporter.deaths.recorder import Recorded
from ray_memory_exporter.model.events import CRASHES, FAILURES
from ray_memory_exporter.model.snapshot import Snapshot
from ray_memory_exporter.notices import wording
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.support.text import size

_REMEMBERED = 100
_FIGURES_SECONDS = 5.0


class DeathWatch:
    """Each method returns the notices to publish now."""

    def __init__(self, shutdown_seconds: float) -> None:
        self._shutdown_seconds = shutdown_seconds
        self._waiting: dict[str, Recorded] = {}
        self._said: dict[str, set[str]] = {}  # by path, what its messages have told
        self._caught: deque[tuple[str, str, str]] = deque(maxlen=_REMEMBERED)

    def hear(self, recorded: Recorded, ended_the_job: bool = False) -> list[Notice]:
        event = recorded.incident.event
        if event not in (*FAILURES, "job_failed"):
            return []  # The guard speaks for itself, and RayDiskCritical for a nearly full disk.
        # Good runs often end with a crash, so it counts only if the job or the node outlives it.
        # Under `run`, a GPU error's figures come with the job's output, if it ends now.
        lacks_figures = event == "gpu_oom" and not recorded.incident.allocation
        if (event in CRASHES or lacks_figures) and not ended_the_job:
            self._waiting[recorded.path] = recorded
            return []
        self._waiting.pop(recorded.path, None)
        return self._say(recorded)

    def observe(self, snapshot: Snapshot) -> list[Notice]:
        notices = list(self._caught_errors(snapshot))
        for path, recorded in list(self._waiting.items()):
            incident = recorded.incident
            wait = _FIGURES_SECONDS if snapshot.job else -math.inf
            if incident.event in CRASHES:
                wait = self._shutdown_seconds
            if snapshot.time - incident.time >= wait:
                del self._waiting[path]
                if incident.event != "worker_crash" or _job_outlived(incident.time, snapshot):
                    notices += self._say(recorded)
        return notices

    def _caught_errors(self, snapshot: Snapshot) -> Iterator[Notice]:
        """Yields one notice for each method: a job may skip a batch at every step."""
        for event in snapshot.new_events:
            if not ((failed := event.allocation) and failed.was_caught):
                continue
            if (call := (event.ray_session, event.group, failed.method)) in self._caught:
                continue
            self._caught.append(call)
            caller, why = wording.caller_and_reason(failed)
            text = (
                f"An allocation failed on a GPU of {wording.place(event.scope, snapshot)}, and the"
                f" job caught the error. {caller} asked GPU {failed.gpu.gpu} for"
                f" {size(failed.request)}. {why}"
            )
            yield Notice(
                event.time,
                "gpu_oom_caught",
                text.strip(),
                hostname=snapshot.hostname,
                scope=event.scope,
                group=event.group or None,
                pid=event.pids[0],
            )

    def _say(self, recorded: Recorded) -> list[Notice]:
        """Returns one message for a storm of kills, and another only if there is news."""
        incident, verdict, path = recorded
        news = {
            verdict.death.cause: True,
            "a victim": verdict.death.victims,
            "a culprit": verdict.death.culprit,
            "the failed allocation": verdict.death.allocation,
            "the raylet's loss": incident.vanished_raylets,
            "the kernel's kill": "kernel_oom_kill" in incident.event_counts,
        }
        known, said = {what for what, holds in news.items() if holds}, self._said.get(path, set())
        if known <= said:
            return []
        self._said[path] = known | said
        if len(self._said) > _REMEMBERED:
            del self._said[next(iter(self._said))]
        culprit = incident.culprit
        notice = Notice(
            incident.time,
            incident.event,
            f"Update: {verdict.line}" if said else verdict.line,
            (*(f"Try: {advice}" for advice in verdict.advice[:1]), incident_line(path)),
            hostname=incident.hostname,
            scope=incident.scope.scope,
            group=culprit.group if culprit else None,
            pid=culprit.pid if culprit else None,
        )
        return [notice]


def _job_outlived(time: float, snapshot: Snapshot) -> bool:
    """Whether an actor or driver from before that time still runs or, with none, a task worker."""
    processes = snapshot.memory_by_process
    starts = [p.key[1] for p in processes if p.labels.role in ("actor", "driver")]
    if starts:
        return snapshot.boot_time + min(starts) < time
    return any(process.labels.role == "task" for process in processes)


def incident_line(path: str) -> str:
    """The last of the details in each notice of an incident."""
    return f"Incident: {path}"
