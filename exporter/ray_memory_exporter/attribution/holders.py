"""Sums each owner's processes, and places the owner in a scope."""

from collections.abc import Mapping, Sequence

from ray_memory_exporter.attribution.owners import Owner, Owners
from ray_memory_exporter.model.readings import (
    COMMIT,
    HOST,
    JOB,
    Process,
    ProcessKey,
    RayletReading,
    Readings,
    ScopeReading,
    is_system_slice,
    is_under,
)
from ray_memory_exporter.model.snapshot import GpuLabels

NO_GPU: Mapping[GpuLabels, int] = {}


class OwnerSum:
    """An owner with its children: what one process series would show."""

    __slots__ = (
        "children",
        "gpu",
        "has_allocator",
        "memory",
        "owner",
        "process",
        "raylet",
        "scope",
    )

    def __init__(
        self, process: Process, owner: Owner, raylet: RayletReading | None, scope: str, memory: int
    ) -> None:
        self.process, self.owner, self.raylet, self.scope = process, owner, raylet, scope
        self.memory = memory
        self.children: int | None = None
        self.gpu = NO_GPU
        self.has_allocator = False  # The agent reads one, whether or not the driver lists it.


def find_holders(
    readings: Readings, owners: Owners, sizes: Mapping[ProcessKey, int]
) -> list[OwnerSum]:
    """Returns each owner with its children's memory, less those outside every scope."""
    holders = _sum_up(readings, owners, sizes, _Placer(readings))
    for device in readings.gpus:
        gpu = GpuLabels(device.gpu, device.uuid)
        for pid, size in device.by_pid.items():
            process = readings.processes.get(pid)
            if process and (holder := holders.get(owners[process.key].key)):
                holder.gpu = {**holder.gpu, gpu: holder.gpu.get(gpu, 0) + size}
                if device.is_host_memory and holder.scope == HOST:
                    holder.memory += size  # It is in none of the process's own counters.
    for published in readings.gpu_processes:
        process = readings.processes.get(published.pid)
        if process and published.allocators and (holder := holders.get(owners[process.key].key)):
            holder.has_allocator = True
    found = list(holders.values())
    if any(scope.name == COMMIT for scope in readings.scopes):
        commit = {process.key: process.commit for process in readings.processes.values()}
        found += _sum_up(readings, owners, commit, None).values()
    return found


def _sum_up(
    readings: Readings, owners: Owners, sizes: Mapping[ProcessKey, int], placer: "_Placer | None"
) -> dict[ProcessKey, OwnerSum]:
    raylets: dict[ProcessKey | None, RayletReading] = {r.key: r for r in readings.raylets}
    holders: dict[ProcessKey, OwnerSum] = {}
    children = []
    for process in readings.processes.values():
        key = process.key
        owner = owners[key]
        if owner.key != key:
            children.append((owner.key, sizes[key]))
            continue
        raylet = raylets.get(owner.raylet)
        if scope := placer.place(process, owner, raylet) if placer else COMMIT:
            holders[key] = OwnerSum(process, owner, raylet, scope, sizes[key])
    for key, size in children:
        if holder := holders.get(key):
            holder.memory += size
            holder.children = (holder.children or 0) + size
    return holders


class _Placer:
    def __init__(self, readings: Readings) -> None:
        self._scopes, job = readings.scopes, readings.job
        self._names = {scope.name for scope in readings.scopes} - {JOB}
        self._in_job_scope = job.processes if job and job.memory_limit else set()
        self._around: dict[tuple[str, str], list[str]] = {}

    def place(self, process: Process, owner: Owner, raylet: RayletReading | None) -> str | None:
        if process.key in self._in_job_scope:
            return JOB
        rays_scope = raylet.scope if raylet and raylet.scope in self._names else None
        is_raylet = owner.key == owner.raylet and not is_system_slice(process.cgroup)
        if rays_scope and (owner.role in ("actor", "task") or is_raylet):
            return rays_scope
        where = process.cgroup, process.pid_namespace
        if where not in self._around:
            self._around[where] = scopes_around(self._scopes, *where)
        around = self._around[where]
        if rays_scope != HOST and rays_scope in around:
            return rays_scope
        return around[0] if around else None


def scopes_around(scopes: Sequence[ScopeReading], cgroup: str, pid_namespace: str) -> list[str]:
    """Returns the names of the scopes that hold a cgroup, innermost first."""
    around = [
        scope
        for scope in scopes
        if scope.name == HOST
        or (
            scope.cgroup is not None
            and is_under(cgroup, scope.cgroup)
            and scope.pid_namespace in ("", pid_namespace)
        )
    ]
    around.sort(key=lambda scope: -1 if scope.cgroup is None else len(scope.cgroup), reverse=True)
    return [scope.name for scope in around]
