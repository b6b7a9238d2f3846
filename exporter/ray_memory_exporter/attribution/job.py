"""Under `run`: leaves out other Ray clusters, and makes the job a scope if it has a limit."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ray_memory_exporter.attribution.holders import scopes_around
from ray_memory_exporter.attribution.owners import Owners
from ray_memory_exporter.model.readings import (
    JOB,
    Disk,
    JobReading,
    ProcessKey,
    Readings,
    ScopeReading,
    Worker,
)
from ray_memory_exporter.model.snapshot import JobProcess, JobUsage
from ray_memory_exporter.support.peak import Peak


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
    """Remembers which drivers and raylets are the job's."""

    def __init__(self) -> None:
        self.drivers: dict[str, Worker] = {}  # by Ray's id
        self.ray_jobs: set[str] = set()
        self.started: set[ProcessKey] = set()  # raylets that the job started,
        self.joined: set[ProcessKey] = set()  # and those that it only uses
        self.outer = ""  # the scope around the job
        self._writes_to: dict[str, bool] = {}  # for each device that some job writes to
        self._peak = Peak()

    def narrow(
        self, readings: Readings, job: JobReading, sizes: Mapping[ProcessKey, int]
    ) -> Readings:
        """Returns the job's raylets, scopes and disks. `sizes` is what each process holds."""
        self.drivers |= {driver.worker_id: driver for driver in job.drivers}
        self.ray_jobs |= {*job.ray_jobs, *(driver.job for driver in job.drivers)}
        self.started |= {raylet.key for raylet in readings.raylets if raylet.key in job.processes}
        self.joined |= {r.key for r in readings.raylets if r.ray_session in job.sessions}
        raylets = [r for r in readings.raylets if r.key in self.started or r.key in self.joined]
        if members := [p for p in readings.processes.values() if p.key in job.processes]:
            first = min(members, key=lambda process: process.started)
            around = scopes_around(readings.scopes, first.cgroup, first.pid_namespace)
            self.outer = around[0] if around else ""
        wanted = {self.outer, *(raylet.scope for raylet in raylets)}
        scopes = [each for each in readings.scopes if each.cgroup is None or each.name in wanted]
        disks = self._own_disks(readings.disks, job, has_ray=bool(raylets))
        if limit := job.memory_limit:
            used = _own_store(readings, job) + sum(sizes[key] for key in job.processes)
            peak = self._peak.add(readings.uptime, used)
            scopes.append(ScopeReading(JOB, used, peak, limit, inside=self.outer))
            raylets = [replace(r, scope=JOB) if r.key in self.started else r for r in raylets]
        return replace(readings, scopes=scopes, raylets=raylets, disks=disks)

    def _own_disks(self, disks: Sequence[Disk], job: JobReading, has_ray: bool) -> list[Disk]:
        """Returns Ray's, and those that the job writes to, without other jobs' bursts."""
        found = []
        for disk in disks:
            bursts = tuple(each for each in disk.bursts if each.writer in job.processes)
            if disk.bursts:
                self._writes_to[disk.device] = bool(bursts or self._writes_to.get(disk.device))
            is_lead = not disk.is_rays and bool(self.joined)  # for a failed write that nobody saw
            is_own = self._writes_to.get(disk.device, is_lead)
            if is_own or disk.has_failed or (has_ray and disk.is_rays):
                found.append(replace(disk, bursts=bursts))
        return found
