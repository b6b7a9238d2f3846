"""An incident that is still going on: which events belong to it, and how it stands."""

import math
import os
import time
from collections import Counter
from dataclasses import replace

from ray_memory_exporter.deaths.incident import (
    Incident,
    Occurrence,
    ProcessState,
    VanishedRaylet,
    Victim,
)
from ray_memory_exporter.deaths.last_readings import LastReadings
from ray_memory_exporter.model.events import CAUSES, DEATHS, FAILURES, KILLS, Cause
from ray_memory_exporter.model.snapshot import Event

MAX_VICTIMS = 100
_VICTIMS_WITH_HISTORY = 10
_DISK = ("disk_full", "disk_full_warning")
TOGETHER_SECONDS = 30.0
_LATE_SECONDS = 10.0  # by which the news of a cause can follow the news of its effect
STORM_SECONDS = 120.0  # An incident is over after this long without its event.
_DISK_SECONDS = 3600.0  # A disk that hovers at its threshold is still the same trouble.

rank = [*CAUSES, "job_failed"].index
"""Of events that come together, the one of the lowest rank explains the others."""


class Episode:
    """`now` is on a clock that never jumps."""

    def __init__(self, first: Event, hostname: str, readings: LastReadings, now: float) -> None:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(first.time))
        self.file_name = f"incident-{stamp}-{os.urandom(3).hex()}.json"
        self.scope, began = first.scope, round(first.time, 1)
        self.facts = Occurrence(event=first.event, time=began, last_time=began, hostname=hostname)
        self._node = readings.node()
        self._began = self._repeated = now
        self.failed_at = now  # when it last had a failure, or else began
        self._kernel_killed = -math.inf
        self._counts: Counter[str] = Counter()
        self._victims: dict[tuple[str, int], Victim] = {}
        self.guess: ProcessState | None = None  # at the kernel's victim
        self.saw_kernel_counter = True

    @property
    def event(self) -> str:
        return self.facts.event

    @property
    def cause(self) -> Cause:
        return CAUSES.get(self.event, "none")

    def is_over(self, now: float) -> bool:
        return now - self._repeated > (_DISK_SECONDS if self.event in _DISK else STORM_SECONDS)

    def is_fresh(self, now: float) -> bool:
        return now - self._began < TOGETHER_SECONDS

    def since_kernel_kill(self, now: float) -> float:
        """The kernel's kill can also be the last act of an incident that began with Ray's."""
        return now - self._kernel_killed

    def lacks_kernels_victim(self, now: float) -> bool:
        return not self.guess and self.since_kernel_kill(now) < TOGETHER_SECONDS

    def takes(self, event: Event, now: float) -> bool:
        """Whether the event is part of this incident, and no new one."""
        kinds = {self.event, event.event}
        if event.scope != self.scope or kinds & {"guard_restart", "job_failed"}:
            return False
        if len(kinds) == 1 or (self.event == "disk_full" and event.event in _DISK):
            return True
        if "disk_full_warning" in kinds:  # Jobs run for days beside it, and die of other things.
            return kinds == set(_DISK) and self.is_fresh(now)
        if rank(event.event) < rank(self.event):
            return now - self._began < _LATE_SECONDS
        if self.event in KILLS and event.event in DEATHS:
            # The kernel can take most of a minute to free a very large victim.
            return now - self._repeated < 2 * TOGETHER_SECONDS
        return self.is_fresh(now)

    def add(self, event: Event, readings: LastReadings, now: float) -> bool:
        """Returns whether it told more than that the same trouble goes on."""
        facts, before = self.facts, (self.event, len(self._victims))
        if rank(event.event) < rank(self.event):
            facts.event, self._node = event.event, readings.node()
        if event.event == self.event or event.event in _DISK:
            self._repeated = now
        if event.event in FAILURES:
            self.failed_at = now
        if event.event == "kernel_oom_kill":
            self._kernel_killed = now
        facts.last_time = round(event.time, 1)
        self._counts[event.event] += event.count
        if event.event == "raylet_gone" and len(facts.vanished_raylets) < MAX_VICTIMS:
            facts.vanished_raylets.append(VanishedRaylet(event.node_id, event.ray_session))
        for pid in event.pids:
            self._add_victim(event, pid, readings)
        for killed in event.killed:
            if victim := self._victims.get(key := (event.ray_session, killed.pid)):
                self._victims[key] = readings.with_rays_figures(victim, killed)
        return event.event in DEATHS or before != (self.event, len(self._victims))

    def _add_victim(self, event: Event, pid: int, readings: LastReadings) -> None:
        key = event.ray_session, pid
        if known := self._victims.get(key):
            self._victims[key] = replace(known, event=min(known.event, event.event, key=rank))
        elif len(self._victims) >= MAX_VICTIMS:
            self.facts.omitted_victims += event.event in DEATHS
        else:
            process = readings.victim(*key) or ProcessState(
                ray_session=event.ray_session,
                node_id=event.node_id,
                group=event.group,
                pid=pid,
                memory_bytes=None,
                growth=None,
            )
            if len(self._victims) >= _VICTIMS_WITH_HISTORY:
                process.history = []
            self._victims[key] = Victim(
                **vars(process), event=event.event, time=self.facts.last_time
            )

    def incident(self) -> Incident:
        """A copy, as yet without a verdict."""
        incident = Incident(**vars(self.facts), **vars(self._node))
        incident.event_counts = dict(self._counts)
        incident.vanished_raylets = self.facts.vanished_raylets[:]
        incident.victims = sorted(self._victims.values(), key=lambda victim: rank(victim.event))
        if (guess := self.guess) and (guess.ray_session, guess.pid) not in self._victims:
            named = max((victim.memory_bytes or 0 for victim in incident.victims), default=0)
            # A worker that Ray saw crash may have followed its driver, which Ray does not report.
            if (guess.memory_bytes or 0) > named:
                killed = Victim(**vars(guess), event="kernel_oom_kill", time=incident.time)
                incident.victims.insert(0, replace(killed, inferred=True))
        if "kernel_oom_kill" in self._counts:
            incident.kernel_kill_counter = "moved"
        elif self.saw_kernel_counter:
            incident.kernel_kill_counter = "did_not_move"
        return incident
