"""Incidents, in words, and which of them are worth a message."""

import operator

from ray_memory_exporter.incidents.recorder import Recorded
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.snapshot import Snapshot

# The guard speaks for itself, and RayDiskCritical for a nearly full disk.
_SAID_ELSEWHERE = ("guard_restart", "disk_full_warning")
# Good runs often end with one of these, so it counts only if the job or the node outlives it.
_MAY_BE_A_SHUTDOWN = ("worker_crash", "raylet_gone")
_REMEMBERED = 100


class DeathWatch:
    """Each method returns the notices to publish now."""

    def __init__(self, shutdown_seconds: float) -> None:
        self._shutdown_seconds = shutdown_seconds
        self._waiting: dict[str, Recorded] = {}
        self._said: dict[str, tuple[str, bool, bool, bool, bool]] = {}

    def hear(self, recorded: Recorded, ended_the_job: bool = False) -> list[Notice]:
        event = recorded.incident.event
        if event in _SAID_ELSEWHERE:
            return []
        if event in _MAY_BE_A_SHUTDOWN and not ended_the_job:
            self._waiting[recorded.path] = recorded
            return []
        self._waiting.pop(recorded.path, None)
        return self._say(recorded)

    def observe(self, snapshot: Snapshot) -> list[Notice]:
        notices = []
        for path, recorded in list(self._waiting.items()):
            incident = recorded.incident
            if snapshot.time - incident.time >= self._shutdown_seconds:
                del self._waiting[path]
                if incident.event == "raylet_gone" or _job_outlived(incident.time, snapshot):
                    notices += self._say(recorded)
        return notices

    def _say(self, recorded: Recorded) -> list[Notice]:
        """A storm of kills is one message, and another only to name someone or a worse end."""
        incident, verdict, path = recorded
        worse = bool(incident.vanished_raylets), "kernel_oom_kill" in incident.event_counts
        known = verdict.cause, bool(verdict.victims), bool(verdict.culprit), *worse
        said = self._said.get(path)
        if said and said[0] == known[0] and all(map(operator.ge, said[1:], known[1:])):
            return []
        self._said[path] = known
        if len(self._said) > _REMEMBERED:
            del self._said[next(iter(self._said))]
        culprit = incident.culprit
        notice = Notice(
            incident.time,
            incident.event,
            f"Update: {verdict.line}" if said else verdict.line,
            (*(f"Try: {advice}" for advice in verdict.advice[:1]), f"Incident: {path}"),
            hostname=incident.hostname,
            scope=incident.scope.scope,
            group=culprit.group if culprit else None,
            pid=culprit.pid if culprit else None,
        )
        return [notice]


def _job_outlived(time: float, snapshot: Snapshot) -> bool:
    """An actor or driver from before must still run or, where there are none, a task worker."""
    processes = snapshot.memory_by_process
    starts = [p.key[1] for p in processes if p.labels.role in ("actor", "driver")]
    if starts:
        return snapshot.boot_time + min(starts) < time
    return any(process.labels.role == "task" for process in processes)
