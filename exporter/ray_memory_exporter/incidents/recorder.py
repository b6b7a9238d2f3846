"""Watches the snapshots for deaths. It logs each verdict itself and leaves the disk to `Store`."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from ray_memory_exporter.incidents.evidence import Evidence, Json
from ray_memory_exporter.incidents.incident import EVENTS, Incident
from ray_memory_exporter.readings import COMMIT
from ray_memory_exporter.recent import Past
from ray_memory_exporter.snapshot import Event, Snapshot

log = logging.getLogger(__name__)

# The pod may be gone in seconds, so the first news goes out at once. A long storm then slows down.
_PROMPT_REPORTS = 10
_NEWS_SECONDS, _REPEAT_SECONDS = 60.0, 900.0
_FROM_COMMIT = ("commit_limit", "raylet_gone", "worker_crash")


@dataclass
class _Open:
    incident: Incident
    reports: int = 0
    reported_at: float = 0.0
    logged: str = ""
    has_news: bool = True
    has_changed: bool = True

    def is_due(self, now: float) -> bool:
        if self.has_news and self.reports < _PROMPT_REPORTS:
            return True
        pause = _NEWS_SECONDS if self.has_news else _REPEAT_SECONDS
        return self.has_changed and (now - self.reported_at >= pause or self.incident.is_over(now))


class Recorder:
    """`observe` is a listener of the monitor, subscribed after the history that `past` copies."""

    def __init__(
        self,
        past: Callable[[], Past],
        save: Callable[[str, Json], None],
        has_kernel_counter: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._past, self._save, self._clock = past, save, clock
        self._has_kernel_counter = has_kernel_counter
        self._recent: deque[Snapshot] = deque(maxlen=3)
        self._gone: set[tuple[str, str, str]] = set()
        self._open: list[_Open] = []

    def observe(self, snapshot: Snapshot) -> None:
        self._recent.append(snapshot)
        events = [event for event in snapshot.new_events if event.event in EVENTS]
        events += self._newly_gone(snapshot)
        if not events and not self._open:
            return
        now = self._clock()
        self._report(now)
        self._open = [each for each in self._open if not each.incident.is_over(now)]
        hunting = [
            each
            for each in self._open
            if each.incident.event == "kernel_oom_kill" and each.incident.is_fresh(now)
        ]
        if not events and not hunting:
            return
        past = self._past()
        if self._is_out_of_commit(snapshot, events, now):
            events = [replace(e, scope=COMMIT) if e.event in _FROM_COMMIT else e for e in events]
        for event in sorted(events, key=lambda e: (EVENTS.index(e.event), not e.count)):
            evidence = Evidence(event.scope, list(self._recent), past)
            if (each := self._find(event, evidence, now)) is None:
                continue
            each.has_news |= each.incident.add(event, evidence, now)
            each.has_changed = True
            each.incident.saw_kernel_counter &= self._sees_kernel_counter(snapshot)
            if event.event == "kernel_oom_kill":
                hunting.append(each)
        for each in (each for each in hunting if each.incident.guess is None):
            evidence = Evidence(each.incident.scope, list(self._recent), past)
            if guess := evidence.largest_vanished():
                each.incident.guess, each.has_news, each.has_changed = guess, True, True
        self._report(now)

    def _is_out_of_commit(self, snapshot: Snapshot, events: list[Event], now: float) -> bool:
        """Error 1455 and its deaths come with the raylet's scope, whose RAM may be half free."""
        return any(scope.name == COMMIT for scope in snapshot.scopes) and (
            any(event.event == "commit_limit" for event in events)
            or any(o.incident.scope == COMMIT and o.incident.is_fresh(now) for o in self._open)
        )

    def _newly_gone(self, snapshot: Snapshot) -> list[Event]:
        before, self._gone = self._gone, {r.labels for r in snapshot.raylets if not r.up}
        return [
            Event(snapshot.time, scope, "raylet_gone", 1, ray_session, node_id)
            for scope, ray_session, node_id in sorted(self._gone - before)
        ]

    def _sees_kernel_counter(self, snapshot: Snapshot) -> bool:
        reads_memory = any(c.name == "memory" and c.success for c in snapshot.collectors)
        return self._has_kernel_counter and reads_memory

    def _find(self, event: Event, evidence: Evidence, now: float) -> _Open | None:
        takers = [each for each in self._open if each.incident.takes(event, now)]
        if takers:
            return min(takers, key=lambda each: EVENTS.index(each.incident.event))
        if not event.count:  # the tail of a message from before the exporter's start
            return None
        self._open.append(_Open(Incident(event, self._recent[-1].hostname, evidence.state(), now)))
        return self._open[-1]

    def _report(self, now: float) -> None:
        for each in (each for each in self._open if each.is_due(now)):
            incident = each.incident.as_json()
            each.reports, each.reported_at = each.reports + 1, now
            each.has_news = each.has_changed = False
            self._save(each.incident.file_name, incident)
            if incident["verdict"] != each.logged:
                level = logging.WARNING if incident["event"].endswith("warning") else logging.ERROR
                heading = "Incident, updated" if each.logged else "Incident"
                log.log(level, "%s: %s", heading, incident["verdict"])
                each.logged = incident["verdict"]
