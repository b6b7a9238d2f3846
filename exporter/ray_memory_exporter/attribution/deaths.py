"""Says which of a sweep's log lines and counters are deaths, and whose. Nothing else does.

Sources report what they read: a line in a log, a counter that moved, a raylet that is missing.
Some of that is no death, such as the guard's own restart, and under `run` some is another job's.
`deaths/` groups the events that are left, and judges them.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ray_memory_exporter.attribution.job import JobView
from ray_memory_exporter.model.readings import (
    COMMIT,
    HOST,
    JOB,
    JOB_OUTPUT,
    EventReading,
    JobReading,
    ProcessKey,
    Readings,
    ScopeReading,
)
from ray_memory_exporter.model.snapshot import Identity

_MOST_EXPECTED = 256
_REMEMBER_SECONDS = 60.0  # A log can name a process after its end.
_KERNEL_KILL = "kernel_oom_kill"
_TOGETHER_SECONDS = 5.0  # The counter and the victim's size do not move in the same instant.
_NEARLY_FULL = 0.8


class DeathFinder:
    def __init__(self, job: JobView) -> None:
        self._expected: deque[tuple[str, str, int]] = deque(maxlen=_MOST_EXPECTED)
        self._gone: set[tuple[str, str, str]] = set()
        self._job = _JobEvents(job)

    @contextmanager
    def expecting(self, process: Identity) -> Iterator[None]:
        """For a block that kills the process: unless the block fails, its end is no crash.

        Any thread may call it.
        """
        labels = process.labels
        self._expected.append(death := (labels.ray_session, labels.node_id, int(labels.pid)))
        try:
            yield
        except OSError:
            self._expected.remove(death)
            raise

    def events(
        self, node: Readings, watched: Readings, sizes: Mapping[ProcessKey, int]
    ) -> list[EventReading]:
        """Returns the events that count. `watched` is the job's part of `node`, or all of it."""
        events = [each for each in map(self._unexpected, watched.events) if each]
        if watched.job:
            others = {s.name for s in node.scopes} - {s.name for s in watched.scopes}
            events = [e for e in events if e.event != _KERNEL_KILL or e.scope not in others]
            events = self._job.own(events, watched, watched.job, sizes)
        before = self._gone
        self._gone = {(r.scope, r.ray_session, r.node_id) for r in watched.raylets if not r.up}
        return events + [
            EventReading("raylet_gone", 1, scope, ray_session, node_id=node_id)
            for scope, ray_session, node_id in sorted(self._gone - before)
        ]

    def _unexpected(self, event: EventReading) -> EventReading | None:
        """Returns the event without the workers that the guard ended, which Ray logs as crashes."""
        origin, expected = (event.ray_session, event.node_id), self._expected.copy()
        ours = [pid for pid in event.pids if (*origin, pid) in expected]
        if event.event != "worker_crash" or not ours:
            return event
        for pid in ours:  # A later worker may get the same pid, and really crash.
            self._expected.remove((*origin, pid))
        others = tuple(pid for pid in event.pids if pid not in ours)
        count = event.count - len(ours)
        return replace(event, count=count, pids=others) if count > 0 else None


class _JobEvents:
    """Picks out the job's own events. It remembers ended processes, whose news can come late."""

    def __init__(self, view: JobView) -> None:
        self._view = view
        self._seen: dict[int, float] = {}  # when last, by a process's pid for Ray
        # By session and node. One that stopped cleanly is in no readings when its last lines come.
        self._raylets: dict[tuple[str, str], ProcessKey] = {}
        self._shared_until = 0.0  # Until then, another job's workers may be the victims.
        self._kernel_kills = _KernelKills()

    def own(
        self,
        events: Sequence[EventReading],
        readings: Readings,
        job: JobReading,
        sizes: Mapping[ProcessKey, int],
    ) -> list[EventReading]:
        now, view = readings.uptime, self._view
        members = [p for p in readings.processes.values() if p.key in job.processes]
        self._seen = {pid: at for pid, at in self._seen.items() if now - at < _REMEMBER_SECONDS}
        self._seen |= {process.ray_pid: now for process in members}
        self._raylets |= {(r.ray_session, r.node_id): r.key for r in readings.raylets}
        own_jobs = {"", *view.ray_jobs}
        workers = readings.workers.values()
        if any(w.raylet in view.joined and w.job not in own_jobs for w in workers):
            self._shared_until = now + _REMEMBER_SECONDS

        own = [
            self._from_driver(each, readings, job) if each.file_group == JOB_OUTPUT else each
            for each in events
            if each.event != _KERNEL_KILL and self._is_own(each, now)
        ]
        kills = [each for each in events if each.event == _KERNEL_KILL]
        own_sizes = {process.key: sizes[process.key] for process in members}
        own += self._kernel_kills.claim(now, kills, own_sizes, readings.scopes)
        if job.memory_limit:
            return [each if each.scope == COMMIT else replace(each, scope=JOB) for each in own]
        return own

    def _from_driver(
        self, event: EventReading, readings: Readings, job: JobReading
    ) -> EventReading:
        """Returns a line of the job's output as its driver's, or else as its program's."""
        for driver in job.drivers or self._view.drivers.values():
            for raylet in (each for each in readings.raylets if each.key == driver.raylet):
                origin = raylet.scope, raylet.ray_session, driver, "", raylet.node_id
                return EventReading(event.event, event.count, *origin, values=event.values)
        return replace(event, scope=self._view.outer or None, file_group=job.program)

    def _is_own(self, event: EventReading, now: float) -> bool:
        """Whether an event in Ray's logs is the job's, on a node that it may share."""
        if not event.ray_session:
            return True
        raylet = self._raylets.get((event.ray_session, event.node_id))
        if raylet is None or raylet in self._view.started:
            return raylet is not None
        if event.worker and event.worker.job:
            return event.worker.job in self._view.ray_jobs
        pids = (event.worker.ray_pid,) if event.worker else event.pids
        if not pids or any(pid in self._seen for pid in pids):
            return True
        # A task can take its memory and be killed before any sweep has seen its worker.
        return bool(event.killed) and now >= self._shared_until


class _Loss(NamedTuple):
    time: float
    was_largest: bool


class _KernelKills:
    """Tells which of the kernel's nameless kills are the job's, by whether it lost a process."""

    def __init__(self) -> None:
        self._sizes: Mapping[ProcessKey, int] = {}
        self._losses: list[_Loss] = []
        self._held_back: list[tuple[float, EventReading]] = []
        self._last_sweep = 0.0

    def claim(
        self,
        now: float,
        kills: Sequence[EventReading],
        sizes: Mapping[ProcessKey, int],
        scopes: Sequence[ScopeReading],
    ) -> list[EventReading]:
        """Returns the kills now known to be the job's. `sizes` are those of its processes."""
        if not self._last_sweep and not any(sizes.values()):  # It ended before it could be seen.
            self._losses.append(_Loss(now, True))
        since, self._last_sweep = min(now - _TOGETHER_SECONDS, self._last_sweep), now
        # A victim stays listed, with a size of 0, for as long as the kernel takes to free it.
        lost = [size for key, size in self._sizes.items() if size and not sizes.get(key)]
        self._losses = [loss for loss in self._losses if loss.time >= since]
        if lost:
            self._losses.append(_Loss(now, max(lost) == max(self._sizes.values())))
        self._sizes = sizes

        # The machine's counter also moves for any container that meets a limit of its own.
        host_was_full = any(s.name == HOST and s.peak > _NEARLY_FULL * s.limit for s in scopes)
        is_hosts = any(host_was_full or loss.was_largest for loss in self._losses)
        waiting = [each for each in self._held_back if each[0] >= since]
        claimed, self._held_back = [], []
        for time, kill in (*waiting, *((now, kill) for kill in kills)):
            if is_hosts if kill.scope == HOST else self._losses:
                claimed.append(kill)
            else:
                self._held_back.append((time, kill))
        return claimed
