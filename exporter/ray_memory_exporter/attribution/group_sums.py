"""Sums holders into groups, and adds the groups that are no process's."""

from collections.abc import Sequence

from ray_memory_exporter.attribution.holders import OwnerSum, scopes_around
from ray_memory_exporter.model.readings import COMMIT, CONTAINER, HOST, Readings
from ray_memory_exporter.model.readings import OBJECT_STORE as OBJECT_STORE
from ray_memory_exporter.model.snapshot import GpuLabels, GroupLabels

UNATTRIBUTED = "unattributed"


class Sum:
    __slots__ = ("gpu", "memory", "processes", "started")

    def __init__(self, memory: int, started: float, processes: int = 0) -> None:
        self.memory, self.processes = memory, processes
        self.started = started  # seconds since boot
        self.gpu: dict[GpuLabels, int] = {}

    def add(self, other: "Sum") -> None:
        self.memory += other.memory
        self.processes += other.processes
        self.started = min(self.started, other.started)
        for gpu, size in other.gpu.items():
            self.gpu[gpu] = self.gpu.get(gpu, 0) + size


def main_scope(readings: Readings) -> str:
    """Returns the scope for what has none of its own: a GPU's remainder, a config's log file."""
    names = [scope.name for scope in readings.scopes]
    return next((name for name in (CONTAINER, HOST, *names) if name in names), CONTAINER)


def sum_groups(readings: Readings, holders: Sequence[OwnerSum]) -> dict[GroupLabels, Sum]:
    """Returns each group's sums. They add up to each scope's usage, and to each GPU's."""
    by_name: dict[tuple[str, str, str, str], Sum] = {}
    for holder in holders:
        owner = holder.owner
        name = holder.scope, owner.ray_session, owner.role, owner.group
        if (total := by_name.get(name)) is None:
            total = by_name[name] = Sum(0, owner.key[1])
        total.memory += holder.memory
        total.processes += 1
        if owner.key[1] < total.started:
            total.started = owner.key[1]
        for gpu, size in holder.gpu.items():
            total.gpu[gpu] = total.gpu.get(gpu, 0) + size
    sums = {GroupLabels(*name): total for name, total in by_name.items()}

    def add(labels: GroupLabels, memory: int, started: float) -> None:
        sums.setdefault(labels, Sum(0, started)).add(Sum(memory, started))

    names = {scope.name for scope in readings.scopes}
    first_raylet: dict[str, float] = {}
    for raylet in sorted((r for r in readings.raylets if r.up), key=lambda r: r.key[1]):
        first_raylet.setdefault(COMMIT, raylet.key[1])
        if raylet.scope in names:
            first_raylet.setdefault(raylet.scope, raylet.key[1])
            labels = GroupLabels(raylet.scope, raylet.ray_session, OBJECT_STORE, OBJECT_STORE)
            add(labels, raylet.store_resident, raylet.key[1])
        if COMMIT in names and raylet.store_capacity:
            # Windows commits the whole store when the raylet maps it, and charges no process.
            labels = GroupLabels(COMMIT, raylet.ray_session, OBJECT_STORE, OBJECT_STORE)
            add(labels, raylet.store_capacity, raylet.key[1])
    for scope in readings.scopes:
        around = [scope.inside] if scope.inside else []
        if scope.cgroup is not None:
            wider = [each for each in readings.scopes if each.cgroup != scope.cgroup]
            around = scopes_around(wider, scope.cgroup, scope.pid_namespace)
        for outer in around[:1]:
            started = first_raylet.get(scope.name, readings.uptime)
            add(GroupLabels(outer, "", "other", scope.name), scope.used, started)

    for scope in readings.scopes:
        attributed = sum(
            total.memory for labels, total in sums.items() if labels.scope == scope.name
        )
        rest = Sum(max(0, scope.used - attributed), first_raylet.get(scope.name, 0.0))
        for device in readings.gpus if scope.name == main_scope(readings) else ():
            gpu = GpuLabels(device.gpu, device.uuid)
            rest.gpu[gpu] = max(
                0, device.used - sum(each.gpu.get(gpu, 0) for each in sums.values())
            )
        sums[GroupLabels(scope.name, "", UNATTRIBUTED, UNATTRIBUTED)] = rest
    return sums
