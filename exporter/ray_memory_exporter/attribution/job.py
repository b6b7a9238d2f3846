"""Under `run`: leaves out other Ray clusters, and makes the job a scope if it has a limit."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ray_memory_exporter.attribution.holders import scopes_around
from ray_memory_exporter.attribution.owners import Owners
from ray_memory_exporter.peak import Peak
from ray_memory_exporter.readings import (
    COMMIT,
    JOB,
    JOB_OUTPUT,
    EventReading,
    JobReading,
    ProcessKey,
    Readings,
    ScopeReading,
    Worker,
)
from ray_memory_exporter.snapshot import JobProcess, JobUsage

_REMEMBER_SECONDS = 60.0  # A log can name a process after its end.
_KERNEL_KILL_SECONDS = 5.0  # A large process takes a while to go.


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
        self._held_back: list[tuple[float, EventReading]] = []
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

        if members:
            first = min(members, key=lambda process: process.started)
            around = scopes_around(readings.scopes, first.cgroup, first.pid_namespace)
            self._outer = around[0] if around else ""
        wanted = {self._outer, *(raylet.scope for raylet in raylets)}
        scopes = [each for each in readings.scopes if each.cgroup is None or each.name in wanted]
        disks = readings.disks if raylets else ()
        narrowed = replace(readings, raylets=raylets, scopes=scopes, disks=disks)
        events = self._own_events(narrowed, job)
        if limit := job.memory_limit:
            used = _own_store(readings, job) + sum(sizes[key] for key in job.processes)
            peak = self._peak.add(now, used)
            scopes = [*scopes, ScopeReading(JOB, used, peak, limit, inside=self._outer)]
            raylets = [replace(r, scope=JOB) if r.key in self._started else r for r in raylets]
            events = [each if each.scope == COMMIT else replace(each, scope=JOB) for each in events]
        return replace(narrowed, scopes=scopes, raylets=raylets, events=events)

    def _own_events(self, readings: Readings, job: JobReading) -> list[EventReading]:
        now = readings.uptime
        events, kernel_kills = [], self._held_back
        for event in readings.events:
            if event.file_group == JOB_OUTPUT:
                events.append(self._from_driver(event, readings, job))
            elif event.event == "kernel_oom_kill":
                kernel_kills.append((now, event))
            elif not event.ray_session or self._is_own(event, readings):
                events.append(event)
        # The kernel counts kills and names no one, so a kill is the job's if it lost a process.
        kernel_kills = [each for each in kernel_kills if now - each[0] < _KERNEL_KILL_SECONDS]
        if any(0 < now - seen < _KERNEL_KILL_SECONDS for seen, _ in self._seen.values()):
            events, kernel_kills = events + [event for _, event in kernel_kills], []
        self._held_back = kernel_kills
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
        origin = event.ray_session, event.node_id
        for raylet in (r for r in readings.raylets if (r.ray_session, r.node_id) == origin):
            if raylet.key in self._started:
                return True
            if event.worker and event.worker.job:
                return any(event.worker.job == driver.job for driver in self._drivers.values())
            pids = (event.worker.ray_pid,) if event.worker else event.pids
            return not pids or any(pid in pids for _, pid in self._seen.values())
        return False
