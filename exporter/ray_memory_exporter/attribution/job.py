"""Under `run`: leaves out other Ray clusters, and makes the job a scope if it has a limit."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ray_memory_exporter.attribution.holders import scopes_around
from ray_memory_exporter.attribution.owners import Owners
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
    Worker,
)
from ray_memory_exporter.model.snapshot import JobProcess, JobUsage
from ray_memory_exporter.support.peak import Peak

_REMEMBER_SECONDS = 60.0  # A log can name a process after its end.
_KERNEL_KILL = "kernel_oom_kill"
_TOGETHER_SECONDS = 5.0  # The counter and the victim's size do not move in the same instant.
_NEARLY_FULL = 0.8


def job_usage(
    readings: Readings, owners: Owners, sizes: Mapping[ProcessKey, int]
) -> JobUsage | None:
    if (job := readings.job) is None:
        return None
    store = _own_store(readings, job)
    processes = {
        key: JobProcess(
            owners[key].key,
            job.spikes.get(key, 0),
            sizes[key],
            readings.processes[key[0]].anonymous,
        )
        for key in job.processes
    }
    here = Counter(raylet.ray_session for raylet in readings.raylets)
    joined = (raylet for raylet in readings.raylets if raylet.ray_session in job.sessions)
    has_other_nodes = any(raylet.cluster_nodes > here[raylet.ray_session] for raylet in joined)
    return JobUsage(store + sum(sizes[key] for key in processes), store, processes, has_other_nodes)


def _own_store(readings: Readings, job: JobReading) -> int:
    return sum(r.store_resident for r in readings.raylets if r.up and r.key in job.processes)


class JobView:
    """Remembers what was the job's, since news of a process can come after its end."""

    def __init__(self) -> None:
        self._seen: dict[ProcessKey, tuple[float, int]] = {}  # when last, and its pid for Ray
        self._drivers: dict[str, Worker] = {}  # by Ray's id
        self._started: set[ProcessKey] = set()  # raylets that the job started,
        self._joined: set[ProcessKey] = set()  # and those that it only uses
        # By session and node. One that stopped cleanly is in no readings when its last lines come.
        self._raylets: dict[tuple[str, str], ProcessKey] = {}
        self._shared_until = 0.0  # Another job has had workers here.
        self._kernel_kills = _KernelKills()
        self._outer = ""
        self._peak = Peak()

    def narrow(
        self, readings: Readings, job: JobReading, sizes: Mapping[ProcessKey, int]
    ) -> Readings:
        """`sizes` is what each process is blamed for."""
        now = readings.uptime
        members = [p for p in readings.processes.values() if p.key in job.processes]
        self._seen = {
            k: seen for k, seen in self._seen.items() if now - seen[0] < _REMEMBER_SECONDS
        }
        self._seen |= {process.key: (now, process.ray_pid) for process in members}
        self._drivers |= {driver.worker_id: driver for driver in job.drivers}
        self._started |= {raylet.key for raylet in readings.raylets if raylet.key in job.processes}
        self._joined |= {r.key for r in readings.raylets if r.ray_session in job.sessions}
        raylets = [r for r in readings.raylets if r.key in self._started or r.key in self._joined]
        self._raylets |= {(raylet.ray_session, raylet.node_id): raylet.key for raylet in raylets}
        own_jobs = {"", *(driver.job for driver in self._drivers.values())}
        workers = readings.workers.values()
        if any(w.raylet in self._joined and w.job not in own_jobs for w in workers):
            self._shared_until = now + _REMEMBER_SECONDS

        if members:
            first = min(members, key=lambda process: process.started)
            around = scopes_around(readings.scopes, first.cgroup, first.pid_namespace)
            self._outer = around[0] if around else ""
        wanted = {self._outer, *(raylet.scope for raylet in raylets)}
        scopes = [each for each in readings.scopes if each.cgroup is None or each.name in wanted]
        disks = readings.disks if raylets else ()
        narrowed = replace(readings, raylets=raylets, scopes=scopes, disks=disks)
        events = self._own_events(narrowed, job)
        own_sizes = {process.key: sizes[process.key] for process in members}
        neighbours = {each.name for each in readings.scopes} - {each.name for each in scopes}
        kills = [
            e for e in readings.events if e.event == _KERNEL_KILL and e.scope not in neighbours
        ]
        events += self._kernel_kills.claim(now, kills, own_sizes, scopes)
        if limit := job.memory_limit:
            used = _own_store(readings, job) + sum(sizes[key] for key in job.processes)
            own = ScopeReading(JOB, used, self._peak.add(now, used), limit, inside=self._outer)
            scopes = [*scopes, own]
            raylets = [replace(r, scope=JOB) if r.key in self._started else r for r in raylets]
            events = [e if e.scope == COMMIT else replace(e, scope=JOB) for e in events]
        return replace(narrowed, scopes=scopes, raylets=raylets, events=events)

    def _own_events(self, readings: Readings, job: JobReading) -> list[EventReading]:
        """All but the kernel's kills."""
        events = []
        for event in readings.events:
            if event.file_group == JOB_OUTPUT:
                events.append(self._from_driver(event, readings, job))
            elif (
                self._is_own(event, readings) if event.ray_session else event.event != _KERNEL_KILL
            ):
                events.append(event)
        return events

    def _from_driver(
        self, event: EventReading, readings: Readings, job: JobReading
    ) -> EventReading:
        for driver in job.drivers or self._drivers.values():
            for raylet in (each for each in readings.raylets if each.key == driver.raylet):
                origin = raylet.scope, raylet.ray_session, driver, "", raylet.node_id
                return EventReading(event.event, event.count, *origin, values=event.values)
        return replace(event, scope=self._outer or None, file_group=job.program)

    def _is_own(self, event: EventReading, readings: Readings) -> bool:
        raylet = self._raylets.get((event.ray_session, event.node_id))
        if raylet is None or raylet in self._started:
            return raylet is not None
        if event.worker and event.worker.job:
            return any(event.worker.job == driver.job for driver in self._drivers.values())
        pids = (event.worker.ray_pid,) if event.worker else event.pids
        if not pids or any(pid in pids for _, pid in self._seen.values()):
            return True
        # A task can take its memory and be killed before any sweep has seen its worker.
        return bool(event.killed) and readings.uptime >= self._shared_until


class _Loss(NamedTuple):
    time: float
    was_largest: bool


class _KernelKills:
    """The kernel counts kills and names no one, so a kill is the job's if it lost a process."""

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
        """`sizes` are those of the job's processes. Returns the kills now known to be the job's."""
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
