"""Turns each sweep's readings into a Snapshot, and carries over what must outlive a sweep."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from functools import partial

from ray_memory_exporter.attribution.allocators import Allocators, Sweep
from ray_memory_exporter.attribution.calls import Calls
from ray_memory_exporter.attribution.deaths import DeathFinder
from ray_memory_exporter.attribution.events import AFTER_END_SECONDS, EventCounters, WorkerOverflows
from ray_memory_exporter.attribution.gpu_failures import GPU_OOM, Counted, GpuFailures
from ray_memory_exporter.attribution.group_sums import main_scope, sum_groups
from ray_memory_exporter.attribution.groups import Groups
from ray_memory_exporter.attribution.holders import OwnerSum, find_holders
from ray_memory_exporter.attribution.job import JobView, job_usage
from ray_memory_exporter.attribution.memory import Inherited, charged_sizes
from ray_memory_exporter.attribution.owners import TASK_GROUP, Owners, find_owners
from ray_memory_exporter.attribution.series import ChosenSeries, SeriesChooser
from ray_memory_exporter.attribution.usages import Usages
from ray_memory_exporter.attribution.writes import Writers
from ray_memory_exporter.model.readings import (
    CONTAINER,
    HOST,
    EventReading,
    ProcessKey,
    RayletReading,
    Readings,
    ScopeReading,
)
from ray_memory_exporter.model.snapshot import (
    Event,
    Gpu,
    GpuLabels,
    GroupLabels,
    Identity,
    Raylet,
    Scope,
    Snapshot,
)

_THRESHOLD_WITHOUT_RAY = 0.95
_SHUTDOWN_SECONDS = 60.0  # Workers follow their raylet out within this time.


class Assembler:
    def __init__(self, max_processes: int, event_names: Iterable[str]) -> None:
        self._owners: Owners = {}
        self._inherited: Inherited = {}
        self._chooser = SeriesChooser(max_processes)
        self._groups = Groups()
        self._counters = EventCounters(event_names)
        self._overflows = WorkerOverflows()
        self._objects: Mapping[Identity, Mapping[str, int]] = {}
        self._scopes: dict[str, tuple[Scope, float]] = {}
        self._raylets: dict[ProcessKey, tuple[RayletReading, float]] = {}  # and when last seen
        self._job = JobView()
        self._calls = Calls()
        self._allocators = Allocators()
        self._gpu_failures = GpuFailures(self._allocators)
        self.deaths = DeathFinder(self._job)
        self._writers = Writers()

    def assemble(self, readings: Readings, growing: Container[ProcessKey] = ()) -> Snapshot:
        """Returns the snapshot. The processes in `growing` get a series before others do."""
        now, owners_before = readings.uptime, self._owners
        sizes, inherited = charged_sizes(readings, self._inherited)
        watched = self._job.narrow(readings, readings.job, sizes) if readings.job else readings
        readings = replace(watched, events=self.deaths.events(readings, watched, sizes))
        with_stopped = self._with_stopped_raylets(readings)
        owners = find_owners(with_stopped, owners_before)
        holders = find_holders(with_stopped, owners, sizes)
        limits = {scope.name: scope.limit for scope in readings.scopes}
        chosen: list[tuple[ChosenSeries, OwnerSum]] = []
        omitted: Counter[str] = Counter()
        if holders:  # A sweep that failed is no reason to forget.
            self._owners, self._inherited = owners, inherited
            chosen, omitted = self._chooser.choose(holders, limits, now, growing)
        omitted_groups = self._groups.admit(readings, sum_groups(readings, holders))

        if CONTAINER in limits and HOST not in limits:  # A sidecar that started before Ray did.
            self._counters.forget(HOST)
            self._scopes.pop(HOST, None)
        for name in limits:
            self._counters.see(name, now)
        for group in readings.log_file_groups:
            self._groups.note(GroupLabels(main_scope(readings), "", "other", group))
        identities, allocators = self._chooser.identities, self._allocators
        allocators.update(Sweep(readings, owners, identities))
        events = [
            self._count(e, readings, owners_before) for e in readings.events if e.event != GPU_OOM
        ]
        calls = self._calls.label(readings.calls, identities, events, now, allocators.measured)
        events += [
            self._count_failure(e, readings) for e in self._gpu_failures.settle(readings, calls)
        ]
        events += [
            self._count(e, readings, owners_before)
            for e in self._gpu_failures.only_logged(readings)
        ]
        self._overflows.forget_ended(readings)

        scopes = [_scope(each, readings, omitted, omitted_groups) for each in readings.scopes]
        remembered = self._scopes | {scope.name: (scope, now) for scope in scopes}
        self._scopes = {n: s for n, s in remembered.items() if now - s[1] <= AFTER_END_SECONDS}
        groups = self._groups.publish(readings)
        everyone = list(zip(self._chooser.identities, holders, strict=False))
        usages = Usages(readings, everyone, self._overflows, self._objects)
        self._objects = usages.objects
        return Snapshot(
            time=readings.time,
            hostname=readings.hostname,
            scopes=scopes,
            ended_scopes=[scope for name, (scope, _) in self._scopes.items() if name not in limits],
            groups=groups if readings.processes else [g._replace(memory=None) for g in groups],
            processes=[usages.of_series(series, holder) for series, holder in chosen],
            gpus=[
                Gpu(GpuLabels(g.gpu, g.uuid), g.model, g.driver_version, g.used, g.capacity)
                for g in readings.gpus
            ],
            raylets=[
                Raylet(
                    r.scope,
                    r.ray_session,
                    r.node_id,
                    r.up,
                    r.store_used,
                    r.store_capacity,
                    r.spill_bytes,
                    knows_actor_names=r.actor_names is not None,
                )
                for r in readings.raylets
            ],
            disks=readings.disks,
            event_counts=self._counters.publish(now),
            new_events=[event for event in events if event.count or event.pids],
            log_lag_bytes=readings.log_lag_bytes,
            log_read_bytes=readings.log_read_bytes,
            collectors=readings.collectors,
            blind_spots=readings.blind_spots,
            boot_time=readings.boot_time,
            memory_by_process={identity: holder.memory for identity, holder in everyone},
            gpu_memory_by_process={i: holder.gpu for i, holder in everyone if holder.gpu},
            objects_by_process=usages.objects,
            overflows_by_process=usages.overflows,
            without_series=partial(usages.without_series, chosen),
            job=job_usage(readings, owners, sizes),
            allocators=allocators.by_owner,
            pinned_memory=allocators.pinned,
            calls=calls,
            writes=self._writers.update(readings.disks, identities, calls),
            writers=self._writers.largest,
            methods=self._calls.methods(group.labels for group in groups),
        )

    def _with_stopped_raylets(self, readings: Readings) -> Readings:
        """Adds the raylets that have just stopped, so that their ending workers keep labels."""
        now, current = readings.uptime, {raylet.key: raylet for raylet in readings.raylets}
        stopped = {
            key: (replace(raylet, up=False, owned_objects={}), seen)
            for key, (raylet, seen) in self._raylets.items()
            if key not in current and now - seen < _SHUTDOWN_SECONDS
        }
        self._raylets = {key: (raylet, now) for key, raylet in current.items()} | stopped
        if not stopped:
            return readings
        # A driver can go on without Ray, as a notebook does.
        workers = readings.workers.items()
        return replace(
            readings,
            raylets=[raylet for raylet, _ in self._raylets.values()],
            workers={key: w for key, w in workers if w.role != "driver" or w.raylet not in stopped},
        )

    def _count(self, reading: EventReading, readings: Readings, owners_before: Owners) -> Event:
        scope, worker = reading.scope or main_scope(readings), reading.worker
        group = self._group_of(reading, scope, owners_before)
        if reading.count and reading.event != "raylet_gone":  # which has a gauge instead
            self._counters.add(scope, reading.event, reading.count, readings)
        if group and reading.event == "clip_ratio":
            self._groups.note(group, clip_ratios=reading.values)
        elif group and reading.event == "token_overflow":
            self._groups.note(group, overflows=reading.count)
            if worker:
                self._overflows.add(worker, reading.count, readings.uptime)
        writer = (worker.ray_pid,) if worker and worker.ray_pid and reading.count else ()
        return Event(
            readings.time,
            scope,
            reading.event,
            reading.count,
            reading.ray_session,
            reading.node_id,
            group.group if group else "",
            reading.pids or writer,
            reading.killed,
        )

    def _count_failure(self, counted: Counted, readings: Readings) -> Event:
        allocation, times = counted
        scope, session, group, node_id, pid = main_scope(readings), "", "", "", allocation.own.pid
        if owner := allocation.own.owner:
            scope, session, _, group, node_id, own_pid, _ = owner.labels
            pid = int(own_pid)
        self._counters.add(scope, GPU_OOM, times, readings, allocation)
        origin = session, node_id, group, (pid,)
        return Event(readings.time, scope, GPU_OOM, times, *origin, allocation=allocation)

    def _group_of(self, reading: EventReading, scope: str, before: Owners) -> GroupLabels | None:
        worker = reading.worker
        if worker is None:
            return (
                GroupLabels(scope, "", "other", reading.file_group) if reading.file_group else None
            )
        name = worker.actor_class or TASK_GROUP
        if worker.role == "driver":
            owners = (*self._owners.values(), *before.values()) if worker.worker_id else ()
            name = next((o.group for o in owners if o.worker_id == worker.worker_id), "driver")
        return GroupLabels(scope, reading.ray_session, worker.role, name)


def _scope(
    reading: ScopeReading, readings: Readings, omitted: Counter[str], omitted_groups: Counter[str]
) -> Scope:
    name, limit = reading.name, reading.limit
    thresholds = [r.kill_thresholds[name] for r in readings.raylets if name in r.kill_thresholds]
    return Scope(
        name=name,
        hostname=readings.hostname,
        ray_pod=reading.ray_pod,
        ray_namespace=reading.ray_namespace,
        used=reading.used,
        peak=reading.peak,
        limit=limit,
        kill_threshold=min(*thresholds, limit)
        if thresholds
        else int(_THRESHOLD_WITHOUT_RAY * limit),
        omitted_processes=omitted[name],
        omitted_groups=omitted_groups[name],
        extremes=reading.extremes,
    )
