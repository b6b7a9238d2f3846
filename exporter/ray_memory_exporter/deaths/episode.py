"""Groups events into incidents. Nothing else does.

An episode is an incident that is still going on. `now` is on a clock that never jumps.
"""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from ray_memory_exporter.deaths import gpu
from ray_memory_exporter.deaths.incident import (
    Allocation,
    Incident,
    Occurrence,
    ProcessState,
    VanishedRaylet,
    Victim,
)
from ray_memory_exporter.deaths.judge import memory_use
from ray_memory_exporter.deaths.last_readings import LastReadings, scopes_around
from ray_memory_exporter.deaths.rays_figures import with_rays_figures
from ray_memory_exporter.history.series import Past
from ray_memory_exporter.model.events import (
    CAUSES,
    CRASHES,
    DEATHS,
    FAILURES,
    KILLS,
    Cause,
)
from ray_memory_exporter.model.readings import COMMIT, JOB
from ray_memory_exporter.model.snapshot import Event, FailedAllocation, Snapshot

MAX_VICTIMS = 100
_VICTIMS_WITH_HISTORY = 10
_DISK = ("disk_full", "disk_full_warning")
TOGETHER_SECONDS = 30.0  # Events of different kinds within this time are one incident.
_LATE_SECONDS = 10.0  # by which the news of a cause can follow the news of its effect
STORM_SECONDS = 120.0  # An incident is over after this long without its event.
_DISK_SECONDS = 3600.0  # A disk that hovers at its threshold is still the same trouble.
_INDEPENDENT = {"host_memory", "gpu_memory", "disk"}  # Running out of one explains no other.
_FROM_COMMIT = {"commit_limit", *CRASHES}
_FULL = 0.9  # of a scope's kill threshold

rank = [*CAUSES, "job_failed"].index
"""Of events that come together, the one of the lowest rank explains the others."""


def file_name(began: float) -> str:
    """Returns a new name for an incident's file."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(began))
    return f"incident-{stamp}-{os.urandom(3).hex()}.json"


class Episode:
    def __init__(self, first: Event, hostname: str, readings: LastReadings, now: float) -> None:
        self.file_name = file_name(first.time)
        self.scope, began = first.scope, round(first.time, 1)
        self.facts = Occurrence(event=first.event, time=began, last_time=began, hostname=hostname)
        self._node = readings.node(first.event == "gpu_oom")
        self.began = self._repeated = now
        self.failed_at = now  # when it last had a failure, or else began
        self._kernel_killed = -math.inf
        self._counts: Counter[str] = Counter()
        self._victims: dict[tuple[str, int], Victim] = {}
        self.guess: ProcessState | None = None  # at the kernel's victim, whom it does not name
        self.saw_kernel_counter = True
        self.has_news = self.has_changed = True  # since it was last reported
        # False while it has only GPU errors that a caller may yet catch, and so is not reported.
        self.is_certain = False
        self._undecided: dict[float, FailedAllocation] = {}  # by their times

    @property
    def event(self) -> str:
        return self.facts.event

    @property
    def cause(self) -> Cause:
        return CAUSES.get(self.event, "none")

    @property
    def was_caught(self) -> bool:
        """Whether all its errors were caught after all."""
        return not (self.is_certain or self._undecided)

    def is_over(self, now: float) -> bool:
        return now - self._repeated > (_DISK_SECONDS if self.event in _DISK else STORM_SECONDS)

    def is_fresh(self, now: float) -> bool:
        """Whether it began so lately that an event of another kind can be part of it."""
        return now - self.began < TOGETHER_SECONDS

    def lacks_kernels_victim(self, now: float) -> bool:
        return not self.guess and now - self._kernel_killed < TOGETHER_SECONDS

    def takes(self, event: Event, now: float) -> bool:
        """Whether the event is part of this incident, and no new one."""
        kinds = {self.event, event.event}
        if event.scope != self.scope or kinds & {"guard_restart", "job_failed"}:
            return False
        if event.allocation and (known := self.facts.allocation) and len(kinds) == 1:
            return _kind_of_error(known) == _kind_of_error(gpu.allocation_of(event.allocation))
        if len(kinds) == 1 or (self.event == "disk_full" and event.event in _DISK):
            return True
        if "disk_full_warning" in kinds:  # Jobs run for days beside it, and die of other things.
            return kinds == set(_DISK) and self.is_fresh(now)
        if len({CAUSES[each] for each in kinds} & _INDEPENDENT) > 1:
            return False
        if rank(event.event) < rank(self.event):
            return now - self.began < _LATE_SECONDS
        if self.event in KILLS and event.event in DEATHS:
            # The kernel can take most of a minute to free a very large victim.
            return now - self._repeated < 2 * TOGETHER_SECONDS
        return self.is_fresh(now)

    def has_another_culprit(self, event: Event, readings: LastReadings, now: float) -> bool:
        """Whether the event comes after a pause, and another class or disk is behind it."""
        is_repeat = event.count and event.event == self.event in (*KILLS, "disk_full")
        if not is_repeat or now - self.failed_at < TOGETHER_SECONDS:
            return False
        alone = Episode(event, self.facts.hostname, readings, now)
        alone.add(event, readings, now)
        culprits = alone._culprits()
        # A victim that Ray has restarted takes its memory again, which is still the same trouble.
        restarted = {each.group for each in self._victims.values()}
        return bool(culprits) and culprits.isdisjoint(self._culprits() | restarted)

    def _culprits(self) -> set[str]:
        """Returns the classes that filled the memory, or the disks that were full."""
        if self.event in KILLS:
            return {each.group for each in memory_use(self.incident()).blamed}
        return {disk.device for disk in self._node.disks if disk.is_full}

    def add(self, event: Event, readings: LastReadings, now: float) -> None:
        """Counts the event and its victims. One that explains the earlier ones names the whole."""
        facts, before = self.facts, (self.event, len(self._victims), self.facts.allocation)
        if event.allocation and event.allocation.was_caught is None:
            self._undecided[event.allocation.time] = event.allocation
        else:
            self.is_certain = True
        if event.allocation and not facts.allocation:
            self.explain(gpu.allocation_of(event.allocation), readings)
        if rank(event.event) < rank(self.event):
            facts.event, self._node = event.event, readings.node(event.event == "gpu_oom")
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
                self._victims[key] = with_rays_figures(victim, killed, readings)
        after = self.event, len(self._victims), facts.allocation
        self.has_news |= event.event in DEATHS or before != after
        self.has_changed = True

    def withdraw(self, caught: FailedAllocation, readings: LastReadings) -> None:
        """Forgets an error that a caller has caught. The next one takes its place."""
        if self._undecided.pop(caught.time, None) and self._undecided:
            self.explain(gpu.allocation_of(next(iter(self._undecided.values()))), readings)

    def explain(self, failed: Allocation, readings: LastReadings) -> None:
        """Records the figures of a GPU's error, and who raised it in place of who printed it."""
        self.facts.allocation = failed = readings.with_names(failed)
        if pid := failed.own.owner_pid or failed.own.pid:
            self._victims = {k: v for k, v in self._victims.items() if v.event in DEATHS}
            session = readings.ray_session(pid)
            error = Event(0, self.scope, "gpu_oom", 1, session, group=failed.own.group)
            self._add_victim(error, pid, readings)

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
            is_known = (failed := self.facts.allocation) and pid == failed.own.owner_pid
            is_echo = process.role == "driver" and not (process.gpu_memory or is_known)
            if event.event == "gpu_oom" and is_echo:  # A driver prints its workers' errors.
                return
            if len(self._victims) >= _VICTIMS_WITH_HISTORY:
                process.history, process.methods = [], []
            self._victims[key] = Victim(
                **vars(process), event=event.event, time=self.facts.last_time
            )

    def incident(self) -> Incident:
        """Returns what is known so far, as yet without a verdict."""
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


def _kind_of_error(failed: Allocation) -> tuple[str, str, str | None]:
    """Returns a GPU error's class, method and reason. Errors that differ get a verdict each."""
    return failed.own.group, failed.method, gpu.reason(failed)


class Episodes:
    """The open episodes. `snapshots` are the last few, and the caller keeps them up to date."""

    def __init__(
        self, snapshots: Sequence[Snapshot], past: Callable[[], Past], has_kernel_counter: bool
    ) -> None:
        self._snapshots, self._past = snapshots, past
        self._has_kernel_counter = has_kernel_counter
        self.open: list[Episode] = []
        self._last_over: dict[Cause, Episode] = {}

    @property
    def kept(self) -> list[Episode]:
        """Returns the open ones and each cause's last closed one, which may yet end a job."""
        return [*self._last_over.values(), *self.open]

    def readings(self, scope: str) -> LastReadings:
        return LastReadings(scope, list(self._snapshots), self._past())

    def take(self, events: Sequence[Event], now: float) -> None:
        """Closes the episodes that are over, and adds the newest snapshot's events."""
        for caught in (e.allocation for e in events if e.allocation and e.allocation.was_caught):
            for each in (each for each in self.open if not each.is_certain):
                each.withdraw(caught, self.readings(each.scope))
        over = [each for each in self.open if each.is_over(now) and not each.was_caught]
        self._last_over |= {e.cause: e for e in sorted(over, key=lambda e: e.failed_at)}
        self.open = [each for each in self.open if not (each.is_over(now) or each.was_caught)]
        events = [e for e in events if not (e.allocation and e.allocation.was_caught)]
        events = [each for each in events if each.event in CAUSES]
        if not events and not any(each.lacks_kernels_victim(now) for each in self.open):
            return
        snapshots, past = list(self._snapshots), self._past()
        if self._is_out_of_commit(events, now):
            events = [replace(e, scope=COMMIT) if e.event in _FROM_COMMIT else e for e in events]
        for event in sorted(events, key=lambda e: (rank(e.event), not e.count)):
            readings = LastReadings(self._scope_that_ran_out(event), snapshots, past)
            takers = (each for each in reversed(self.open) if each.takes(event, now))
            taker = min(takers, key=lambda each: rank(each.event), default=None)
            if taker and not taker.has_another_culprit(event, readings, now):
                self._add(taker, event, readings, now)
            elif event.count or event.allocation:  # With neither, it only names earlier victims.
                self.begin(event, readings, now)
        for each in (each for each in self.open if each.lacks_kernels_victim(now)):
            if guess := LastReadings(each.scope, snapshots, past).largest_vanished():
                each.guess, each.has_news, each.has_changed = guess, True, True

    def begin(self, event: Event, readings: LastReadings, now: float) -> Episode:
        self.open.append(episode := Episode(event, self._snapshots[-1].hostname, readings, now))
        self._add(episode, event, readings, now)
        return episode

    def _add(self, episode: Episode, event: Event, readings: LastReadings, now: float) -> None:
        episode.add(event, readings, now)
        collectors = self._snapshots[-1].collectors
        reads_memory = any(each.name == "memory" and each.success for each in collectors)
        episode.saw_kernel_counter &= self._has_kernel_counter and reads_memory

    def _is_out_of_commit(self, events: Sequence[Event], now: float) -> bool:
        """Whether Windows has just reached its commit limit.

        Its errors and deaths are logged under the raylet's scope, whose RAM may be half free.
        """
        return any(scope.name == COMMIT for scope in self._snapshots[-1].scopes) and (
            any(event.event == "commit_limit" for event in events)
            or any(each.scope == COMMIT and each.is_fresh(now) for each in self.open)
        )

    def _scope_that_ran_out(self, event: Event) -> str:
        """Returns the event's scope or, for a kill, the one around it if that is what was full.

        Nothing enforces `run --memory-limit`, and a node can fill before any container on it does.
        """
        around = scopes_around(self._snapshots).get(event.scope)
        if event.event not in KILLS or not around:
            return event.scope
        scopes = (scope for snapshot in self._snapshots for scope in snapshot.scopes)
        full = {scope.name for scope in scopes if scope.peak >= _FULL * scope.kill_threshold}
        if event.scope == JOB:  # Ray knows nothing of this limit.
            return around if around in full or event.event == "ray_oom_kill" else JOB
        return around if around in full and event.scope not in full else event.scope
