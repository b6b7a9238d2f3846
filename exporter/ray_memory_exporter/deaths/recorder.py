"""Reports each incident as it develops: to the log, to `Store` and to whoever listens."""

import logging
import math
import textwrap
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray_memory_exporter.deaths import gpu
from ray_memory_exporter.deaths.death import Death
from ray_memory_exporter.deaths.ending import Failure, OutputReader, what_ended
from ray_memory_exporter.deaths.episode import Episode, Episodes
from ray_memory_exporter.deaths.incident import Incident, JobEnd
from ray_memory_exporter.deaths.incident_verdict import verdict_on
from ray_memory_exporter.deaths.verdict import Verdict
from ray_memory_exporter.history.series import Past
from ray_memory_exporter.model.events import Cause
from ray_memory_exporter.model.readings import HOST
from ray_memory_exporter.model.snapshot import Event, FailedAllocation, Identity, Snapshot
from ray_memory_exporter.support.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

# The pod may be gone in seconds, so the first news goes out at once. A long storm then slows down.
_PROMPT_REPORTS = 10
_NEWS_SECONDS, _REPEAT_SECONDS = 60.0, 900.0
_MAX_CAPTURES = 16
_ROUNDING = 0.01  # of a size in PyTorch's message


class Recorded(NamedTuple):
    incident: Incident
    verdict: Verdict
    path: str  # where its file is, or will be; the same for each update


class _Reports(NamedTuple):
    latest: Recorded
    number: int
    time: float


@dataclass(kw_only=True)
class _OwnFailure(Failure):
    """Its times are on the clock that never jumps."""

    episode: Episode

    @classmethod
    def of(cls, episode: Episode) -> "_OwnFailure":
        fields = Failure.fields_of(episode.incident())
        fields.update(time=episode.began, last_time=episode.failed_at)
        return cls(**fields, cause=episode.cause, episode=episode)


class Recorder:
    """Any thread may call it. `save` takes a file's name and an incident, and returns its path."""

    def __init__(
        self,
        past: Callable[[], Past],
        save: Callable[[str, Incident], str],
        has_kernel_counter: bool,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._save, self._clock = save, clock
        self._lock = threading.RLock()
        self._recent: deque[Snapshot] = deque(maxlen=3)
        self._episodes = Episodes(self._recent, past, has_kernel_counter)
        self._caught: FailedAllocation | None = None  # the last error on a GPU, if it was caught
        self._reports: dict[Episode, _Reports] = {}
        self._captures: dict[tuple[str, int], dict[str, Any]] = {}
        self._listeners: list[Callable[[Recorded], None]] = []

    def subscribe(self, listener: Callable[[Recorded], None]) -> None:
        """`listener` gets each incident, and again when its verdict changes. It must not block."""
        self._listeners.append(listener)

    def observe(self, snapshot: Snapshot) -> None:
        """Takes a snapshot's events, after the history has recorded that snapshot."""
        with self._lock:
            self._recent.append(snapshot)
            now = self._clock.monotonic()
            self._report_due(now)
            self._episodes.take(snapshot.new_events, now)
            self._reports = {e: r for e, r in self._reports.items() if e in self._episodes.kept}
            for failed in (each.allocation for each in snapshot.new_events if each.allocation):
                self._caught = failed if failed.was_caught else None
            self._report_due(now)

    def record_restart(self, victim: Identity, reason: str) -> Recorded:
        """Records that the guard has just ended a process."""
        with self._lock:
            each = self._begin_own("guard_restart", victim)
            each.facts.restart_reason = reason
            return self._report(each)

    def attach_capture(self, process: Identity, capture: Mapping[str, Any]) -> None:
        """`capture`, as `why --json` prints it, goes into each incident that names the process."""
        key = process.labels.ray_session, int(process.labels.pid)
        with self._lock:
            self._captures.pop(key, None)
            self._captures[key] = dict(capture) | {"pid": key[1]}
            if len(self._captures) > _MAX_CAPTURES:
                del self._captures[next(iter(self._captures))]
            for each, reports in list(self._reports.items()):
                if each in self._episodes.open and key in _named(reports.latest.incident):
                    self._report(each)

    def flush(self) -> None:
        """Saves what a storm has held back, and the errors that a caller might yet have caught.

        The exporter's pod may be ending with the job. Under `run`, `finish` judges those errors.
        """
        with self._lock:
            for each in self._episodes.open:
                if each.has_changed and (each.is_certain or not self._recent[-1].job):
                    self._report(each)

    def finish(self, exit_status: int, pid: int, read: OutputReader) -> Recorded | None:
        """For `run`, after the last sweep: returns what killed the job, if anything did.

        `exit_status` is negative for a signal, and `pid` is that of the job's command.
        """
        self.flush()
        with self._lock:
            failures = [_OwnFailure.of(each) for each in self._episodes.kept]
            caught: set[Cause] = {"gpu_memory"} if self._caught else set()
            end = what_ended(failures, exit_status, read, self._clock.monotonic(), caught)
            if end is None or not self._recent:
                return None
            episode, told = end.failure.episode if end.failure else None, end.told
            if episode and episode.event == "guard_restart":
                told, episode = _after_a_restart(episode.incident()), None
            if not episode:
                known = (each for snapshot in self._recent for each in snapshot.memory_by_process)
                command = next((each for each in known if each.key[0] == pid), None)
                episode = self._begin_own("job_failed", command)
            elif episode.facts.allocation or not episode.cause == told.death.cause == "gpu_memory":
                episode.is_certain, reports = True, self._reports.get(episode)
                return reports.latest if reports else self._report(episode)
            return self._with_output(episode, end.exit_status, told)

    def _with_output(self, episode: Episode, exit_status: int, told: Verdict) -> Recorded:
        """Reports an incident that only the job's output or exit status can explain."""
        death, caught = told.death, self._caught
        if logged := death.allocation:
            readings = self._episodes.readings(episode.scope)
            # A job may catch an error only to print it and exit. The agent's record knows more.
            if caught and math.isclose(caught.request, logged.request_bytes, rel_tol=_ROUNDING):
                episode.explain(gpu.allocation_of(caught), readings)
            else:
                episode.explain(readings.with_its_gpu(logged), readings)
        episode.facts.job = JobEnd(
            exit_status, death.cause, told.headline, told.advice, death.method
        )
        recorded = self._report(episode)
        if death.allocation or not told.headline:
            return recorded
        # What quotes the job's output is shown, but stays out of the file.
        return recorded._replace(verdict=told)

    def _begin_own(self, name: str, victim: Identity | None) -> Episode:
        """Begins an incident that no snapshot's event brought."""
        scopes = self._recent[-1].scopes
        event = Event(self._clock.now(), next((s.name for s in scopes), HOST), name, 1)
        if victim:
            scope, ray_session, _, group, node_id, pid, _ = victim.labels
            event = Event(event.time, scope, name, 1, ray_session, node_id, group, (int(pid),))
        readings = self._episodes.readings(event.scope)
        return self._episodes.begin(event, readings, self._clock.monotonic())

    def _report_due(self, now: float) -> None:
        for each in (each for each in self._episodes.open if each.is_certain):
            reports = self._reports.get(each)
            is_prompt = not reports or (each.has_news and reports.number < _PROMPT_REPORTS)
            pause = _NEWS_SECONDS if each.has_news else _REPEAT_SECONDS
            is_late = bool(reports and now - reports.time >= pause) or each.is_over(now)
            if is_prompt or (each.has_changed and is_late):
                self._report(each)

    def _report(self, each: Episode) -> Recorded:
        each.has_news = each.has_changed = False
        incident, before = each.incident(), self._reports.get(each)
        named = _named(incident)
        incident.captures = [capture for key, capture in self._captures.items() if key in named]
        verdict = verdict_on(incident)
        verdict.write_into(incident)
        recorded = Recorded(incident, verdict, self._save(each.file_name, incident))
        number = before.number + 1 if before else 1
        self._reports[each] = _Reports(recorded, number, self._clock.monotonic())
        if not before or before.latest.verdict.line != verdict.line:
            # The whole of it, since a pod's log may outlive its files.
            details = textwrap.indent(verdict.text().partition("\n\n")[2], "  ")
            level = logging.WARNING if verdict.death.cause == "none" else logging.ERROR
            heading = "Incident, updated" if before else "Incident"
            log.log(level, "%s: %s\n%s", heading, verdict.line, details)
            for listener in self._listeners:
                listener(recorded)
        return recorded


def _after_a_restart(restart: Incident) -> Verdict:
    headline = "The job failed just after a restart by the guard, which may be why."
    advice = (
        "If its error names a dead actor or owner, that class cannot be restarted safely: take"
        " it out of the --guard flags."
    )
    facts = [("Before", verdict_on(restart).line)]
    return Verdict(Death("worker_died"), headline, facts=facts, advice=[advice])


def _named(incident: Incident) -> set[tuple[str, int]]:
    return {(each.ray_session, each.pid) for each in (*incident.victims, *incident.processes)}
