"""What a snapshot says of each thing that can fill, in one shape for all of them."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ray_memory_exporter.history.calls import MeasuredCall
from ray_memory_exporter.model.readings import Disk
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, ProcessLabels, Snapshot

Kind = Literal[
    "memory", "gpu", "gpu_cache", "object_store", "objects", "spill", "disk", "overflows"
]
# Of a disk that only the job writes to, the forecast considers this many saves, or times its room.
_SAVES, _ROOMS = 32, 16


class Resource(NamedTuple):
    """`labels` are the values of its metrics' labels.

    memory, objects (those that its processes own), overflows: scope.
    gpu, gpu_cache: gpu, uuid. disk: device.
    object_store: scope, ray_session, node_id. spill: the same, and device.
    """

    kind: Kind
    labels: tuple[str, ...]


Holder = GroupLabels | Identity | None


class Subject(NamedTuple):
    """What a group or a process holds of a resource or, with no holder, all that is in use."""

    resource: Resource
    holder: Holder = None


class Level(NamedTuple):
    resource: Resource
    used: int  # bytes; for overflows, the count so far
    capacity: int = 0  # 0 where there is none
    threshold: int = 0  # the usage at which the job fails
    groups: Mapping[GroupLabels, int] = {}
    processes: Mapping[Identity, int] = {}
    extremes: tuple[int, int] | None = None  # lowest and highest usage since the level before
    ceilings: Mapping[GroupLabels, int] = {}  # for groups that have a limit of their own
    calls: Sequence[MeasuredCall] = ()  # those that run, or have ended since the level before
    retries: Mapping[Identity, int] = {}  # on a GPU, each allocator's near misses so far
    # On a GPU, those whose size is the driver's figure alone, and may be mostly a cache.
    driver_only: Collection[Identity | GroupLabels | None] = ()
    # Whose calls may come again: the node's processes, and their jobs by Ray session and id.
    living: Collection[Identity] = ()
    jobs: Collection[tuple[str, str]] = ()

    def is_over(self, call: MeasuredCall) -> bool:
        """Whether the job that made a call has ended or, where that is not known, its group."""
        if call.process in self.living:
            return False
        if call.ray_job:
            return (call.process.labels.ray_session, call.ray_job) not in self.jobs
        return call.process.group not in self.groups


def memory_of(scope: str) -> Resource:
    return Resource("memory", (scope,))


def objects_of(scope: str) -> Resource:
    return Resource("objects", (scope,))


def overflows_of(scope: str) -> Resource:
    return Resource("overflows", (scope,))


def levels(snapshot: Snapshot) -> list[Level]:
    found = [*_memory(snapshot), *gpu_levels(snapshot), *_storage(snapshot)]
    found += [*object_levels(snapshot), *_overflows(snapshot)]
    living = snapshot.memory_by_process
    jobs = {(p.labels.ray_session, p.info.ray_job) for p in snapshot.processes if p.info}
    calls = _calls(snapshot) if snapshot.calls else {}
    return [
        each._replace(calls=calls.get(each.resource, each.calls), living=living, jobs=jobs)
        for each in found
    ]


def _calls(snapshot: Snapshot) -> dict[Resource, list[MeasuredCall]]:
    """A call counts in its process's scope, in those around that, and on each of its GPUs."""
    found: dict[Resource, list[MeasuredCall]] = {}
    infos = {process.key: process.info for process in snapshot.processes}
    around = snapshot.scopes_around()
    for call in snapshot.calls:
        if call.ended is None and call.process not in snapshot.memory_by_process:
            continue  # Its process died in it, so what it would have kept is not known.
        changes = {Resource("gpu", tuple(gpu)): change for gpu, change in call.gpus.items()}
        scope = call.process.labels.scope
        while call.host and scope and memory_of(scope) not in changes:
            changes[memory_of(scope)], scope = call.host, around.get(scope, "")
        _, ray_job, rank = infos.get(call.process.key) or ("", "", "")
        rank = call.rank or rank
        when = call.process, call.method, call.began, call.ended
        for resource, change in changes.items():
            sizes = change.level, change.rise, change.kept, change.joint_rise
            measured = MeasuredCall(*when, *sizes, call.calls, call.is_first, rank, ray_job)
            found.setdefault(resource, []).append(measured)
    return found


def _memory(snapshot: Snapshot) -> Iterator[Level]:
    for scope in snapshot.scopes:
        name, processes = scope.name, snapshot.memory_by_process
        groups = {
            group.labels: group.memory
            for group in snapshot.groups
            if group.labels.scope == name and group.memory is not None
        }
        if len(snapshot.scopes) > 1:
            processes = {who: size for who, size in processes.items() if who.labels.scope == name}
        sizes = scope.used, scope.limit, scope.kill_threshold
        yield Level(
            memory_of(name), *sizes, groups, processes, scope.extremes, _ceilings(snapshot, groups)
        )


def _ceilings(snapshot: Snapshot, groups: Iterable[GroupLabels]) -> dict[GroupLabels, int]:
    """The object store has a size, and a nested scope is one group of the scope around it."""
    nested = {scope.name: scope.kill_threshold for scope in snapshot.scopes}
    ceilings = {}
    for group in groups:
        if group.role == "object_store":
            stores = (r for r in snapshot.raylets if r.ray_session == group.ray_session)
            ceilings[group] = sum(raylet.store_capacity or 0 for raylet in stores)
        elif group.role == "other" and group.group in nested:
            ceilings[group] = nested[group.group]
    return ceilings


def gpu_levels(snapshot: Snapshot) -> Iterator[Level]:
    """A GPU is judged without PyTorch's cache, which hides a leak and looks like one."""
    by_process = snapshot.gpu_memory_by_process.items()
    for gpu in snapshot.gpus:
        on = gpu.labels
        groups = {g.labels: g.gpu_memory[on] for g in snapshot.groups if on in g.gpu_memory}
        processes = {who: sizes[on] for who, sizes in by_process if on in sizes}
        allocators = {who: each[on] for who, each in snapshot.allocators.items() if on in each}
        caches: Counter[GroupLabels] = Counter()
        for who, allocator in allocators.items():
            # The driver is read a moment apart, and may already have been given the cache back.
            held = processes.get(who, allocator.reserved)
            cache = max(0, min(allocator.cache, held - allocator.allocated))
            caches[who.group] += cache
            processes[who] = held - cache
        groups = {group: max(0, size - caches[group]) for group, size in groups.items()}
        sizes = max(0, gpu.used - caches.total()), gpu.capacity, gpu.capacity
        retries = {who: allocator.retries for who, allocator in allocators.items()}
        read = {each for who in allocators for each in (who, who.group, None)}
        level = Level(Resource("gpu", tuple(on)), *sizes, groups, processes, retries=retries)
        yield level._replace(driver_only={None, *groups, *processes} - read)
        if caches:
            yield Level(Resource("gpu_cache", tuple(on)), caches.total(), groups=caches)


def _storage(snapshot: Snapshot) -> Iterator[Level]:
    for raylet in snapshot.raylets:
        if raylet.store_used is not None:
            size = raylet.store_capacity or 0
            yield Level(Resource("object_store", raylet.labels), raylet.store_used, size, size)
        for device, size in raylet.spill_bytes.items():
            yield Level(Resource("spill", (*raylet.labels, device)), size)
    yield from (_disk(disk, snapshot) for disk in snapshot.disks)


def _disk(disk: Disk, snapshot: Snapshot) -> Level:
    capacity, calls = disk.capacity, []
    used, threshold = capacity - disk.available, int(disk.threshold * capacity)
    # Noise is a share of the capacity, and a share of a shared filesystem could be many saves.
    if not disk.is_rays and (writer := snapshot.writers.get(disk.device)):
        capacity = min(capacity, max(_SAVES * writer.size, _ROOMS * disk.available))
    for write in snapshot.writes.get(disk.device, ()):
        info = next((p.info for p in snapshot.processes if p.key == write.process.key), None)
        _, ray_job, rank = info or ("", "", "")
        # Unlike memory that a call keeps, a file that stays saves the next call nothing.
        sizes = write.level, write.rise, 0 if write.ended else write.kept, write.rise
        calls.append(MeasuredCall(*write[:4], *sizes, write.calls, False, rank, ray_job))
    return Level(Resource("disk", (disk.device,)), used, capacity, threshold, calls=calls)


def object_levels(snapshot: Snapshot) -> Iterator[Level]:
    """An owner's objects count together, since spilling only moves them."""
    by_scope: dict[str, dict[Identity, int]] = {}
    for who, owned in snapshot.objects_by_process.items():
        by_scope.setdefault(who.labels.scope, {})[who] = sum(owned.values())
    for scope, owners in by_scope.items():
        yield Level(objects_of(scope), sum(owners.values()), processes=owners)


def _overflows(snapshot: Snapshot) -> Iterator[Level]:
    for scope in snapshot.scopes if snapshot.collects("logs") else ():
        counts = {
            group.labels: group.token_overflows
            for group in snapshot.groups
            if group.labels.scope == scope.name and group.token_overflows is not None
        }
        by_process = snapshot.overflows_by_process.items()
        processes = {who: count for who, count in by_process if who.labels.scope == scope.name}
        yield Level(overflows_of(scope.name), sum(counts.values()), 0, 0, counts, processes)


def stored_holder(fields: list[Any] | None) -> Holder:
    """Returns the holder that JSON has turned into lists."""
    if fields is None:
        return None
    if len(fields) == len(GroupLabels._fields):
        return GroupLabels(*fields)
    (pid, started), labels = fields
    return Identity((pid, started), ProcessLabels(*labels))


def stored_subject(fields: list[Any]) -> Subject:
    (kind, labels), holder = fields
    return Subject(Resource(kind, tuple(labels)), stored_holder(holder))
