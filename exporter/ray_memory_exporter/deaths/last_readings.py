"""Copies what is known of one scope, at the moment of an event, into an incident's fields."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ray_memory_exporter.attribution.group_sums import OBJECT_STORE, UNATTRIBUTED
from ray_memory_exporter.deaths import incident
from ray_memory_exporter.deaths.incident import Change, MemoryState, ProcessState
from ray_memory_exporter.forecast.trend import last_trend
from ray_memory_exporter.history.levels import Holder, Subject, memory_of
from ray_memory_exporter.history.series import Past, Point
from ray_memory_exporter.model.events import KILLS
from ray_memory_exporter.model.readings import JOB, KilledWorker
from ray_memory_exporter.model.snapshot import (
    Event,
    GroupLabels,
    Identity,
    ProcessUsage,
    Scope,
    Snapshot,
)

Key = TypeVar("Key", GroupLabels, Identity)

_LARGEST, _FASTEST, _ON_GPUS, _OWNERS = 10, 5, 16, 3
_GROUPS = 5  # the largest, and as many of those that grew most
_CANDIDATES = 30  # for growth, by how far they stand above their lowest
_MAX_ITEMS = 32  # of each other list
_JUST_ENDED_SECONDS = 10.0  # A log can report a death some sweeps after it happened.
JUMP_SECONDS = 15.0
_CYCLE_SECONDS = 1800.0  # A size that was held this lately is no jump, but a step's upstroke.
EARLIER_SECONDS = 600.0
_LARGE_SHARE = 0.1  # of the largest process
_ROUNDING_SECONDS = 0.1  # of the times in a file
_FULL = 0.9  # of a scope's kill threshold


def scope_that_ran_out(event: Event, snapshots: Sequence[Snapshot]) -> str:
    """Returns the event's scope or, for a kill, the one around it if that is what was full.

    Nothing enforces `run --memory-limit`, and a node can fill before any container on it does.
    """
    around = _scopes_around(snapshots).get(event.scope)
    if event.event not in KILLS or not around:
        return event.scope
    scopes = (scope for snapshot in snapshots for scope in snapshot.scopes)
    full = {scope.name for scope in scopes if scope.peak >= _FULL * scope.kill_threshold}
    if event.scope == JOB:  # Ray knows nothing of this limit.
        return around if around in full or event.event == "ray_oom_kill" else JOB
    return around if around in full and event.scope not in full else event.scope


def _scopes_around(snapshots: Sequence[Snapshot]) -> dict[str, str]:
    """A scope can end with the event, so the snapshots before it count too."""
    return {name: around for each in snapshots for name, around in each.scopes_around().items()}


def highest_before(history: Sequence[tuple[float, int]], time: float) -> int | None:
    """Returns the highest size in the half hour up to `time`, or None if it had not been read."""
    earlier = [point for point in history if point[0] <= time]
    lately = [size for at, size in earlier if at >= time - _CYCLE_SECONDS]
    return max(lately, default=earlier[-1][1] if earlier else None)


class LastReadings:
    """A scope and those within it. `snapshots` are the last few, and the newest has the event."""

    def __init__(self, scope: str, snapshots: Sequence[Snapshot], past: Past) -> None:
        self._scope, self._snapshots, self._past = scope, snapshots, past
        self._now = snapshots[-1].time
        self._before = snapshots[-2].time if len(snapshots) > 1 else self._now
        self._since = min(self._before, self._now - _JUST_ENDED_SECONDS)
        nested = [name for name, around in _scopes_around(snapshots).items() if around == scope]
        self._scopes = {scope, *nested}
        resources = set(map(memory_of, self._scopes))
        # The time of each one's last reading.
        self._ends: dict[Holder, float] = {
            subject.holder: past.ends[series.stop - 1]
            for subject, series in past.series.items()
            if subject.resource in resources and series.peaks
        }
        for name in nested:  # Its own processes and groups say more than their sum.
            self._ends.pop(GroupLabels(scope, "", "other", name), None)

    def node(self) -> incident.NodeState:
        """The node as it was before the event freed anything."""
        on_gpus = {
            identity: sum(sizes.values())
            for snapshot in self._snapshots[-2:]
            for identity, sizes in snapshot.gpu_memory_by_process.items()
            if identity.labels.scope in self._scopes
        }
        chosen = self._leading(self._processes(self._before), _LARGEST, _FASTEST)
        chosen += sorted(on_gpus, key=lambda identity: -on_gpus[identity])[:_ON_GPUS]
        chosen += self._owners()
        processes = [self._process(identity) for identity in dict.fromkeys(chosen)]
        events = [
            incident.EarlierEvent(e.event, e.count, round(e.time, 1), e.group)
            for e in reversed(self._past.events)
            if e.scope in self._scopes and e.count and e.time >= self._now - EARLIER_SECONDS
        ]
        spots = self._snapshots[-1].blind_spots[:_MAX_ITEMS]
        return incident.NodeState(
            scope=self._scope_state(),
            processes=processes,
            groups=self._groups(processes),
            gpus=self._gpus()[:_MAX_ITEMS],
            disks=self._disks()[:_MAX_ITEMS],
            earlier_events=events[:_MAX_ITEMS],
            blind_spots=[incident.MissingSource(s.collector, s.reason) for s in spots],
        )

    def victim(self, ray_session: str, pid: int) -> ProcessState | None:
        """None if no sweep saw it. A pid is Ray's, and can recur in another session."""
        found = [
            each
            for each in self._processes(0)
            if (each.labels.ray_session, each.labels.pid) == (ray_session, str(pid))
        ]
        return self._process(found[-1]) if found else None

    def with_rays_figures(self, victim: incident.Victim, killed: KilledWorker) -> incident.Victim:
        """Ray measures a worker as it kills it, and so later than the last sweep did."""
        size, before = self._without_the_store(victim, killed.memory), victim.memory_bytes or 0
        victim = replace(victim, task_name=killed.task)
        if size <= 1.1 * before:  # Ray rounds, and counts a little differently.
            return victim
        jump = size - (highest_before(victim.history, victim.time) or before)
        return replace(victim, memory_bytes=size, jump_bytes=victim.jump_bytes + max(0, jump))

    def _without_the_store(self, victim: incident.Victim, size: int) -> int:
        """Ray's figure includes the object store's pages that only this worker has touched.

        So it counts only as far as the scope, apart from the store, rose after the last sweep.
        """
        groups = (each for each in self._ends if isinstance(each, GroupLabels))
        stores = [each for each in groups if each.role == OBJECT_STORE]
        seen = victim.history[-1][0] if victim.history else self._before
        store = sum(self._size(each) for each in stores)
        rest = self._floor_at(None, seen) - sum(self._floor_at(each, seen) for each in stores)
        peak = max((scope.peak for scope in self._scope_readings()), default=0)
        risen = max(0, peak - store - rest)
        return int(max(size - store, min(size, (victim.memory_bytes or 0) + risen)))

    def _floor_at(self, holder: Holder, time: float) -> float:
        points = self._past.points(self._subject(holder))
        index = bisect_right(points, time + _ROUNDING_SECONDS, key=lambda point: point.time)
        return points[index - 1].floor if index else 0

    def largest_vanished(self) -> ProcessState | None:
        """The kernel counts its kills without naming them, and it picks the largest."""
        newest = self._snapshots[-1].memory_by_process
        alive = {identity.key for identity, size in newest.items() if size}
        gone = [each for each in self._processes(self._since) if newest and each.key not in alive]
        return self._process(max(gone, key=self._size)) if gone else None

    def _processes(self, alive_at: float) -> list[Identity]:
        """In the order of their ends. A worker that became an actor is the actor alone."""
        ends = [(end, h) for h, end in self._ends.items() if isinstance(h, Identity)]
        return list({each.key: each for end, each in sorted(ends) if end >= alive_at}.values())

    def _owners(self) -> list[Identity]:
        """Those who own most of the objects in the store or, failing that, the drivers."""
        owned = {
            each.identity: _owned_bytes(each)
            for snapshot in self._snapshots[-2:]
            for each in snapshot.processes
            if each.identity in self._ends and (each.owned_objects or each.labels.role == "driver")
        }
        ranked = sorted(owned, key=lambda who: (-owned[who], who.labels.role != "driver"))
        return [who for who in ranked[:_OWNERS] if owned[who] or who.labels.role == "driver"]

    def _subject(self, holder: Holder) -> Subject:
        labels = holder.labels if isinstance(holder, Identity) else holder
        return Subject(memory_of(labels.scope if labels else self._scope), holder)

    def _size(self, holder: Holder) -> float:
        """Its highest in the last readings, since the death itself can cause a fall."""
        return max(self._past.series[self._subject(holder)].peaks[-3:])

    def _leading(self, holders: Iterable[Key], largest: int, fastest: int) -> list[Key]:
        sizes = {holder: size for holder in holders if (size := self._size(holder))}
        by_size = sorted(sizes, key=lambda holder: -sizes[holder])
        series = self._past.series
        risen = sorted(sizes, key=lambda h: min(series[self._subject(h)].floors) - sizes[h])
        rises = {holder: self._state(holder).rise for holder in risen[:_CANDIDATES]}
        grew = sorted(filter(rises.get, rises), key=lambda holder: -rises[holder])
        chosen = set(by_size[:largest] + grew[:fastest])
        return [holder for holder in by_size if holder in chosen]

    def _points(self, holder: Holder) -> list[Point]:
        """Without the fall at the end, which is the death's own doing."""
        points = self._past.points(self._subject(holder))
        while points and not points[-1].peak:
            points.pop()
        recent = [point for point in points if point.time >= self._since]
        top = max(reversed(recent), key=lambda point: point.peak, default=None)
        if top and points[-1].peak < 0.9 * top.peak:
            del points[points.index(top) + 1 :]
        return points

    def _state(self, holder: Holder, until: float | None = None) -> MemoryState:
        points = self._points(holder)
        points = [point for point in points if until is None or point.time <= until] or points
        if not points:
            return MemoryState(memory_bytes=None, growth=None)
        end, _, size = points[-1]
        change = None
        if growth := last_trend(self._past, self._subject(holder), end).growth:
            seconds, rate = round(end - growth.since, 1), round(growth.bytes_per_second)
            change = Change(round(growth.gained), seconds, rate, climbing=True)
        elif len(points) > 1:
            start = next((p for p in points[:-1] if p.time >= end - EARLIER_SECONDS), points[-2])
            gained, seconds = size - start.peak, end - start.time
            change = Change(round(gained), round(seconds, 1), round(gained / seconds), False)
        history = [(round(point.time, 1), int(point.peak)) for point in points]
        # One step is no trend, but it can fill a node.
        since = end - JUMP_SECONDS
        before = highest_before(history, since)
        if isinstance(holder, Identity) and self._snapshots[-1].boot_time + holder.key[1] > since:
            before = 0
        jump = max(0, int(size - (points[0].floor if before is None else before)))
        return MemoryState(memory_bytes=int(size), growth=change, jump_bytes=jump, history=history)

    def _scope_readings(self) -> list[Scope]:
        seen = [s for each in self._snapshots for s in each.scopes if s.name == self._scope]
        return seen or [s for s in self._snapshots[-1].ended_scopes if s.name == self._scope]

    def _scope_state(self) -> incident.ScopeState:
        seen = self._scope_readings()
        return incident.ScopeState(
            scope=self._scope,
            ray_pod=seen[-1].ray_pod if seen else "",
            ray_namespace=seen[-1].ray_namespace if seen else "",
            peak_bytes=max((scope.peak for scope in seen), default=None),
            limit_bytes=seen[-1].limit if seen else None,
            # A raylet's own threshold goes with it.
            kill_threshold_bytes=min((scope.kill_threshold for scope in seen), default=None),
            **vars(self._state(None)),
        )

    def _process(self, identity: Identity) -> ProcessState:
        usages = [p for s in self._snapshots for p in s.processes if p.labels == identity.labels]
        usage = max(reversed(usages[-2:]), key=lambda usage: usage.memory, default=None)
        on_gpus: dict[str, int] = {}
        for snapshot in self._snapshots:
            for gpu, size in snapshot.gpu_memory_by_process.get(identity, {}).items():
                on_gpus[gpu.gpu] = max(size, on_gpus.get(gpu.gpu, 0))
        return ProcessState(
            **_names(identity.labels._asdict() | {"pid": int(identity.labels.pid)}),
            actor_name=next((p.info.actor_name for p in reversed(usages) if p.info), ""),
            children_memory_bytes=usage.children_memory if usage else None,
            owned_bytes=next((_owned_bytes(p) for p in reversed(usages) if p.owned_objects), None),
            gpu_memory=[incident.GpuShare(*each) for each in on_gpus.items()][:_ON_GPUS],
            **vars(self._state(identity)),
        )

    def _groups(self, processes: Sequence[ProcessState]) -> list[incident.GroupState]:
        counts: dict[GroupLabels, int] = {}
        for group in (g for snapshot in self._snapshots[-2:] for g in snapshot.groups):
            if group.labels in self._ends:
                counts[group.labels] = max(group.processes, counts.get(group.labels, 0))
        # A victim's pages are nobody's until the kernel has freed them, which is no growth.
        least = _LARGE_SHARE * max((each.memory_bytes or 0 for each in processes), default=0)
        ends = [each.history[-1][0] for each in processes if (each.memory_bytes or 0) > least]
        all_alive_at = min(ends, default=self._now) + _ROUNDING_SECONDS
        return [
            incident.GroupState(
                **_names(labels._asdict()),
                processes=counts[labels],
                **vars(self._state(labels, all_alive_at if labels.role == UNATTRIBUTED else None)),
            )
            for labels in self._leading(counts, _GROUPS, _GROUPS)
        ]

    def _gpus(self) -> list[incident.GpuState]:
        readings = [gpu for snapshot in self._snapshots[-2:] for gpu in snapshot.gpus]
        fullest = {gpu.labels: gpu for gpu in sorted(readings, key=lambda gpu: gpu.used)}
        return [
            incident.GpuState(labels.gpu, gpu.used, gpu.capacity, labels.uuid)
            for labels, gpu in sorted(fullest.items())
        ]

    def _disks(self) -> list[incident.DiskState]:
        fullest: dict[str, incident.DiskState] = {}
        for snapshot in self._snapshots[-2:]:
            for disk in snapshot.disks:
                known, device = fullest.get(disk.device), disk.device
                spills = [
                    r.spill_bytes[device] for r in snapshot.raylets if device in r.spill_bytes
                ]
                if known is None or disk.available <= known.available_bytes:
                    path = disk.paths[0][0] if disk.paths else ""
                    sizes = disk.available, disk.capacity, disk.threshold
                    spilled = sum(spills) if spills else None
                    fullest[device] = incident.DiskState(device, path, *sizes, spilled)
                state = fullest[device]
                state.is_rays = disk.is_rays
                state.has_failed = disk.has_failed or bool(known and known.has_failed)
                if writer := snapshot.writers.get(device):
                    state.writer, state.burst_bytes = writer.name, writer.size
        return list(fullest.values())


def _owned_bytes(process: ProcessUsage) -> int:
    return sum(size for place, size in process.owned_objects.items() if place != "spilled")


def _names(labels: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in labels.items() if name != "scope"}
