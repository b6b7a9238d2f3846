"""Makes incidents of the snapshots' events, and says which of them ended the job of `run`.

It logs each verdict itself, and leaves the disk to `Store`.
"""

import logging
import signal
import textwrap
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ray_memory_exporter.deaths.death import Death
from ray_memory_exporter.deaths.episode import STORM_SECONDS, TOGETHER_SECONDS, Episode, rank
from ray_memory_exporter.deaths.incident import Incident, JobEnd, Named
from ray_memory_exporter.deaths.incident_verdict import verdict_on
from ray_memory_exporter.deaths.last_readings import LastReadings, scope_that_ran_out
from ray_memory_exporter.deaths.verdict import Verdict
from ray_memory_exporter.history.series import Past
from ray_memory_exporter.model.events import CAUSES, CRASHES, UNEXPLAINED, Cause
from ray_memory_exporter.model.readings import COMMIT, HOST
from ray_memory_exporter.model.snapshot import Event, Identity, Snapshot
from ray_memory_exporter.support.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

# The pod may be gone in seconds, so the first news goes out at once. A long storm then slows down.
_PROMPT_REPORTS = 10
_NEWS_SECONDS, _REPEAT_SECONDS = 60.0, 900.0
_FROM_COMMIT = {"commit_limit", *CRASHES}
_MAX_CAPTURES = 16
_ASKED_TO_END = (1, signal.SIGINT, 13, signal.SIGTERM)  # Windows has no SIGHUP or SIGPIPE.
_LAST_SIGNAL = 31
_FATAL_SECONDS = 15.0  # With no word in its output, a job that went on for longer survived.


class Recorded(NamedTuple):
    incident: Incident
    verdict: Verdict
    path: str  # where its file is, or will be; the same for each update


class JobOutput(NamedTuple):
    """What the end of a failed job's output shows."""

    verdict: Verdict
    has_bug: bool  # Its last exception is a plain mistake in the code.


@dataclass
class _Open:
    episode: Episode
    latest: Recorded | None = None
    reports: int = 0
    reported_at: float = 0.0
    has_news: bool = True
    has_changed: bool = True

    def is_due(self, now: float) -> bool:
        if self.has_news and self.reports < _PROMPT_REPORTS:
            return True
        pause = _NEWS_SECONDS if self.has_news else _REPEAT_SECONDS
        return self.has_changed and (now - self.reported_at >= pause or self.episode.is_over(now))


class Recorder:
    """Any thread may call it. `save` takes a file's name and an incident, and returns its path."""

    def __init__(
        self,
        past: Callable[[], Past],
        save: Callable[[str, Incident], str],
        has_kernel_counter: bool,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._past, self._save, self._clock = past, save, clock
        self._has_kernel_counter = has_kernel_counter
        self._lock = threading.RLock()
        self._recent: deque[Snapshot] = deque(maxlen=3)
        self._open: list[_Open] = []
        self._failed_at: dict[Cause, float] = {}  # It outlasts the incidents.
        self._captures: dict[tuple[str, int], dict[str, Any]] = {}
        self._listeners: list[Callable[[Recorded], None]] = []

    def subscribe(self, listener: Callable[[Recorded], None]) -> None:
        """`listener` gets each incident, and again when its verdict changes. It must not block."""
        self._listeners.append(listener)

    def observe(self, snapshot: Snapshot) -> None:
        """Call it after the history has recorded the snapshot."""
        with self._lock:
            self._recent.append(snapshot)
            events = [event for event in snapshot.new_events if event.event in CAUSES]
            if events or self._open:
                now = self._clock.monotonic()
                self._report_due(now)
                self._open = [each for each in self._open if not each.episode.is_over(now)]
                self._take(events, now)
                self._report_due(now)

    def record_restart(self, victim: Identity, reason: str) -> Recorded:
        """For the guard, just before it ends a process."""
        with self._lock:
            each = self._begin_own("guard_restart", victim)
            each.episode.facts.restart_reason = reason
            return self._report(each)

    def attach_capture(self, process: Identity, capture: Mapping[str, Any]) -> None:
        """`capture`, as `why --json` prints it, goes into each incident that names the process."""
        key = process.labels.ray_session, int(process.labels.pid)
        with self._lock:
            self._captures.pop(key, None)
            self._captures[key] = dict(capture) | {"pid": key[1]}
            if len(self._captures) > _MAX_CAPTURES:
                del self._captures[next(iter(self._captures))]
            for each in self._open:
                if each.latest and key in _named(each.latest.incident):
                    self._report(each)

    def flush(self) -> None:
        """Saves what a storm has held back."""
        with self._lock:
            for each in self._open:
                if each.has_changed:
                    self._report(each)

    def survived(self) -> set[Cause]:
        """Returns the causes of failures that the job outlived, which so cannot explain its end.

        Another failure came well after each, or it was an error with minutes of work after it.
        """
        with self._lock:
            now, newest = self._clock.monotonic(), max(self._failed_at.values(), default=0.0)
            return {
                cause
                for cause, time in self._failed_at.items()
                # A driver can ask for a killed worker's result at any later time.
                if newest - time > TOGETHER_SECONDS
                or (now - time > STORM_SECONDS and cause not in ("host_memory", *UNEXPLAINED))
            }

    def finish(self, exit_status: int, pid: int, output: JobOutput) -> Recorded | None:
        """For `run`, after the last sweep: returns what killed the job, if anything did.

        `exit_status` is negative for a signal.
        """
        self.flush()
        number = -exit_status if exit_status < 0 else exit_status - 128  # as a shell reports it
        if exit_status == 0 or number in _ASKED_TO_END or not self._recent:
            return None
        told, was_signalled = output.verdict, 0 < number <= _LAST_SIGNAL
        with self._lock:
            if fatal := self._fatal_incident(output, was_signalled):
                return fatal
            if not was_signalled and told.death.cause in ("none", "worker_died"):
                told = self._after_a_restart() or told
            cause = told.death.cause
            if cause == "none" and not was_signalled:
                return None
            known = (each for snapshot in self._recent for each in snapshot.memory_by_process)
            command = next((each for each in known if each.key[0] == pid), None)
            each = self._begin_own("job_failed", command)
            if cause == "none":
                each.episode.facts.job = JobEnd(-number, "worker_died", "", [])
                return self._report(each)
            each.episode.facts.job = JobEnd(exit_status, cause, told.headline, told.advice)
            # What quotes the job's output is shown, but stays out of the file.
            return self._report(each)._replace(verdict=told)

    def _after_a_restart(self) -> Verdict | None:
        """The guard must own up to a failure that it may have caused."""
        now = self._clock.monotonic()
        for each in reversed(self._open):
            is_last = now - each.episode.failed_at < _FATAL_SECONDS
            if each.episode.event == "guard_restart" and is_last and each.latest:
                headline = "The job failed just after a restart by the guard, which may be why."
                advice = (
                    "If its error names a dead actor or owner, that class cannot be restarted"
                    " safely: take it out of the --guard flags."
                )
                facts = [("Before", each.latest.verdict.line)]
                return Verdict(Death("worker_died"), headline, facts=facts, advice=[advice])
        return None

    def _fatal_incident(self, output: JobOutput, was_signalled: bool) -> Recorded | None:
        now, shown = self._clock.monotonic(), output.verdict.death.cause
        harmless = {"none", *self.survived()}

        def is_fatal(episode: Episode) -> bool:
            if was_signalled:
                return episode.since_kernel_kill(now) < _FATAL_SECONDS
            if episode.cause in harmless:
                return False
            if shown != "none":
                return shown in (episode.cause, *UNEXPLAINED)
            # A driver's own bug takes its workers with it, and they did not cause it.
            is_effect = output.has_bug and episode.cause in UNEXPLAINED
            return now - episode.failed_at < _FATAL_SECONDS and not is_effect

        fatal = [each for each in self._open if is_fatal(each.episode)]
        return min(fatal, key=lambda each: rank(each.episode.event)).latest if fatal else None

    def _begin_own(self, name: str, victim: Identity | None) -> _Open:
        """An incident that no snapshot brought."""
        snapshot, now = self._recent[-1], self._clock.monotonic()
        event = Event(self._clock.now(), next((s.name for s in snapshot.scopes), HOST), name, 1)
        if victim:
            scope, ray_session, _, group, node_id, pid, _ = victim.labels
            event = Event(event.time, scope, name, 1, ray_session, node_id, group, (int(pid),))
        readings = LastReadings(event.scope, list(self._recent), self._past())
        self._open.append(each := _Open(Episode(event, snapshot.hostname, readings, now)))
        self._add(each, event, readings, now)
        return each

    def _take(self, events: list[Event], now: float) -> None:
        if not events and not self._without_kernels_victim(now):
            return
        snapshots, past = list(self._recent), self._past()
        if self._is_out_of_commit(events, now):
            events = [replace(e, scope=COMMIT) if e.event in _FROM_COMMIT else e for e in events]
        for event in sorted(events, key=lambda e: (rank(e.event), not e.count)):
            readings = LastReadings(scope_that_ran_out(event, snapshots), snapshots, past)
            takers = [each for each in self._open if each.episode.takes(event, now)]
            if not takers and event.count:  # else the tail of a message from before the start
                takers = [_Open(Episode(event, snapshots[-1].hostname, readings, now))]
                self._open += takers
            if takers:
                self._add(min(takers, key=lambda e: rank(e.episode.event)), event, readings, now)
        for each in self._without_kernels_victim(now):
            if guess := LastReadings(each.episode.scope, snapshots, past).largest_vanished():
                each.episode.guess, each.has_news, each.has_changed = guess, True, True

    def _add(self, each: _Open, event: Event, readings: LastReadings, now: float) -> None:
        each.has_news |= each.episode.add(event, readings, now)
        each.has_changed = True
        if each.episode.cause != "none":
            self._failed_at[each.episode.cause] = each.episode.failed_at
        reads_memory = any(c.name == "memory" and c.success for c in self._recent[-1].collectors)
        each.episode.saw_kernel_counter &= self._has_kernel_counter and reads_memory

    def _without_kernels_victim(self, now: float) -> list[_Open]:
        return [each for each in self._open if each.episode.lacks_kernels_victim(now)]

    def _is_out_of_commit(self, events: list[Event], now: float) -> bool:
        """Error 1455 and its deaths come with the raylet's scope, whose RAM may be half free."""
        return any(scope.name == COMMIT for scope in self._recent[-1].scopes) and (
            any(event.event == "commit_limit" for event in events)
            or any(o.episode.scope == COMMIT and o.episode.is_fresh(now) for o in self._open)
        )

    def _report_due(self, now: float) -> None:
        for each in self._open:
            if each.is_due(now):
                self._report(each)

    def _report(self, each: _Open) -> Recorded:
        each.reports, each.reported_at = each.reports + 1, self._clock.monotonic()
        each.has_news = each.has_changed = False
        incident, before = each.episode.incident(), each.latest
        named = _named(incident)
        incident.captures = [capture for key, capture in self._captures.items() if key in named]
        verdict = verdict_on(incident)
        incident.verdict = verdict.line
        if (culprit := verdict.death.culprit) and culprit.pid is not None:
            incident.culprit = Named(culprit.pid, culprit.group)
        path = self._save(each.episode.file_name, incident)
        recorded = each.latest = Recorded(incident, verdict, path)
        if not before or before.verdict.line != verdict.line:
            # The whole of it, since a pod's log may outlive its files.
            details = textwrap.indent(verdict.text().partition("\n\n")[2], "  ")
            level = logging.WARNING if verdict.death.cause == "none" else logging.ERROR
            heading = "Incident, updated" if before else "Incident"
            log.log(level, "%s: %s\n%s", heading, verdict.line, details)
            for listener in self._listeners:
                listener(recorded)
        return recorded


def _named(incident: Incident) -> set[tuple[str, int]]:
    return {(each.ray_session, each.pid) for each in (*incident.victims, *incident.processes)}
