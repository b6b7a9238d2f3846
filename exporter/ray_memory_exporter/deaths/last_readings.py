"""Copies what is known of one scope, at the moment of an event, into an incident's fields."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ray_memory_exporter.attribution.group_sums import OBJECT_STORE, UNATTRIBUTED
from ray_memory_exporter.deaths import incident
from ray_memory_exporter.deaths.incident import (
    EARLIER_SECONDS,
    JUMP_SECONDS,
    ROUNDING_SECONDS,
    CallState,
    GrowthState,
    MemoryState,
    MethodState,
    ProcessState,
    highest_before,
)
from ray_memory_exporter.forecast.outlook import Growth
from ray_memory_exporter.forecast.trend import last_trend, trend_at
from ray_memory_exporter.history.calls import LARGE, MeasuredCall
from ray_memory_exporter.history.levels import Holder, Resource, Subject, memory_of
from ray_memory_exporter.history.series import Past, Point
from ray_memory_exporter.model.snapshot import (
    Call,
    GpuLabels,
    GroupLabels,
    Identity,
    Scope,
    Snapshot,
)

Key = TypeVar("Key", GroupLabels, Identity)

# How many processes an incident lists for each reason.
_LARGEST, _FASTEST, _IN_CALLS, _ON_GPUS, _OWNERS = 10, 5, 8, 16, 3
_METHODS, _LAST_CALLS = 4, 6  # of each process, and of each method
_GROUPS = 5  # the largest, and as many of those that grew most
_CANDIDATES = 30  # A trend is costly, so only those furthest above their lowest size get one.
_MAX_ITEMS = 32  # of each other list
_JUST_ENDED_SECONDS = 10.0  # A log can report a death some sweeps after it happened.
_LARGE_SHARE = 0.1  # of the largest process


def scopes_around(snapshots: Sequence[Snapshot]) -> dict[str, str]:
    """Returns the scope around each nested one, also for a scope that has just ended."""
    return {name: around for each in snapshots for name, around in each.scopes_around().items()}


class LastReadings:
    """What was last known of one scope and those within it.

    `snapshots` are the last few, and the newest has the event.
    """

    def __init__(self, scope: str, snapshots: Sequence[Snapshot], past: Past) -> None:
        self._scope, self._snapshots, self._past = scope, snapshots, past
        self._now = snapshots[-1].time
        self.last_sweep_time = snapshots[-2].time if len(snapshots) > 1 else self._now
        self._since = min(self.last_sweep_time, self._now - _JUST_ENDED_SECONDS)
        nested = [name for name, around in scopes_around(snapshots).items() if around == scope]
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

    def node(self, of_gpus: bool = False) -> incident.NodeState:
        """Returns the node before the event freed anything. `of_gpus` adds GPUs' histories."""
        on_gpus = {
            identity: sum(sizes.values())
            for snapshot in self._snapshots[-2:]
            for identity, sizes in snapshot.gpu_memory_by_process.items()
            if identity.labels.scope in self._scopes
        }
        chosen = self._leading(self._processes(self.last_sweep_time), _LARGEST, _FASTEST)
        chosen += sorted(on_gpus, key=lambda identity: -on_gpus[identity])[:_ON_GPUS]
        chosen += self._in_large_calls() + self._owners()
        processes = [self._process(identity, of_gpus) for identity in dict.fromkeys(chosen)]
        events = [
            incident.EarlierEvent(e.event, e.count, round(e.time, 1), e.group)
            for e in reversed(self._past.events)
            if e.scope in self._scopes and e.count and e.time >= self._now - EARLIER_SECONDS
        ]
        spots = self._snapshots[-1].blind_spots[:_MAX_ITEMS]
        return incident.NodeState(
            scope=self.scope_state(),
            processes=processes,
            groups=self._groups(processes),
            gpus=self._gpus(of_gpus),
            disks=self._disks()[:_MAX_ITEMS],
            earlier_events=events[:_MAX_ITEMS],
            blind_spots=[incident.MissingSource(s.collector, s.reason) for s in spots],
        )

    def victim(self, ray_session: str, pid: int) -> ProcessState | None:
        """Returns the newest process with this pid for Ray, or None if no sweep saw one."""
        found = [
            each
            for each in self._processes(0)
            if (each.labels.ray_session, each.labels.pid) == (ray_session, str(pid))
        ]
        return self._process(found[-1]) if found else None

    def ray_session(self, pid: int) -> str:
        """Returns the session of the newest process with this pid, or "" if none was seen."""
        found = [each.labels for each in self._processes(0) if each.labels.pid == str(pid)]
        return found[-1].ray_session if found else ""

    def with_names(self, failed: incident.Allocation) -> incident.Allocation:
        """Returns the allocation with a class, role and rank for each pid that a sweep saw."""

        def named(share: incident.CardShare) -> incident.CardShare:
            pid = share.owner_pid or share.pid or 0
            if not (process := self.victim(self.ray_session(pid), pid)):
                return share
            rank = share.rank or process.rank
            return replace(share, group=process.group, role=process.role, owner_pid=pid, rank=rank)

        return replace(failed, own=named(failed.own), others=[*map(named, failed.others)])

    def with_its_gpu(self, logged: incident.Allocation) -> incident.Allocation:
        """Returns a logged error with the node's number for its GPU, if its process used only one.

        PyTorch counts only the GPUs that a process may see, so under Ray it mostly says "GPU 0".
        """
        pid = logged.own.pid or 0
        process = self.victim(self.ray_session(pid), pid)
        cards = process.gpu_memory if process else []
        return replace(logged, gpu=cards[0].gpu) if len(cards) == 1 else logged

    def peak(self) -> int | None:
        return max((scope.peak for scope in self._scope_readings()), default=None)

    def store_size(self) -> float:
        return sum(map(self._size, self._stores()))

    def outside_the_store_at(self, times: Iterable[float]) -> list[float]:
        """Returns what the scope held apart from the object store, at each of these times."""
        stores = self._stores()
        return [
            self._floor_at(None, time) - sum(self._floor_at(each, time) for each in stores)
            for time in times
        ]

    def _stores(self) -> list[GroupLabels]:
        lately = (each for each, end in self._ends.items() if end >= self._now - EARLIER_SECONDS)
        groups = (each for each in lately if isinstance(each, GroupLabels))
        return [each for each in groups if each.role == OBJECT_STORE]

    def _floor_at(self, holder: Holder, time: float) -> float:
        points = self._past.points(self._subject(holder))
        index = bisect_right(points, time + ROUNDING_SECONDS, key=lambda point: point.time)
        return points[index - 1].floor if index else 0

    def largest_vanished(self) -> ProcessState | None:
        """Returns the largest process that has just ended, as a guess at the kernel's victim."""
        newest = self._snapshots[-1].memory_by_process
        alive = {identity.key for identity, size in newest.items() if size}
        gone = [each for each in self._processes(self._since) if newest and each.key not in alive]
        return self._process(max(gone, key=self._size)) if gone else None

    def _processes(self, alive_at: float) -> list[Identity]:
        """Returns those that lived until `alive_at` or later, in the order of their ends.

        A task worker that became an actor is listed once, as the actor.
        """
        ends = [(end, h) for h, end in self._ends.items() if isinstance(h, Identity)]
        return list({each.key: each for end, each in sorted(ends) if end >= alive_at}.values())

    def _in_large_calls(self) -> list[Identity]:
        calls = (call for snapshot in self._snapshots[-2:] for call in snapshot.calls)
        large = [(c.host.rise, c.process) for c in calls if c.host and c.host.rise >= LARGE]
        ranked = dict.fromkeys(who for _, who in sorted(large, reverse=True) if who in self._ends)
        return list(ranked)[:_IN_CALLS]

    def _owners(self) -> list[Identity]:
        """Returns those who own most of the objects in the store or, failing that, the drivers."""
        owned = {
            who: self._owned_bytes(who) or 0
            for snapshot in self._snapshots[-2:]
            for who in snapshot.memory_by_process
            if who in self._ends
            and (who in snapshot.objects_by_process or who.labels.role == "driver")
        }
        ranked = sorted(owned, key=lambda who: (-owned[who], who.labels.role != "driver"))
        return [who for who in ranked[:_OWNERS] if owned[who] or who.labels.role == "driver"]

    def _owned_bytes(self, process: Identity) -> int | None:
        """Returns what it owns in the store, when Ray last said."""
        said = (each.objects_by_process.get(process) for each in reversed(self._snapshots))
        owned = next(filter(None, said), None)
        return sum(size for place, size in owned.items() if place != "spilled") if owned else None

    def _subject(self, holder: Holder) -> Subject:
        labels = holder.labels if isinstance(holder, Identity) else holder
        return Subject(memory_of(labels.scope if labels else self._scope), holder)

    def _size(self, holder: Holder) -> float:
        """Returns its highest size in the last readings, since the death itself causes a fall."""
        return max(self._past.series[self._subject(holder)].peaks[-3:])

    def _leading(self, holders: Iterable[Key], largest: int, fastest: int) -> list[Key]:
        """Returns so many of the largest and of those that gained most, ordered by size."""
        sizes = {holder: size for holder in holders if (size := self._size(holder))}
        by_size = sorted(sizes, key=lambda holder: -sizes[holder])
        series = self._past.series
        risen = sorted(sizes, key=lambda h: min(series[self._subject(h)].floors) - sizes[h])
        gains = {holder: self._state(holder).gain for holder in risen[:_CANDIDATES]}
        grew = sorted(filter(gains.get, gains), key=lambda holder: -gains[holder])
        chosen = set(by_size[:largest] + grew[:fastest])
        return [holder for holder in by_size if holder in chosen]

    def _points(self, holder: Holder) -> list[Point]:
        """Returns its history without the fall at the end, which the death itself caused."""
        points = self._past.points(self._subject(holder))
        while points and not points[-1].peak:
            points.pop()
        recent = [point for point in points if point.time >= self._since]
        top = max(reversed(recent), key=lambda point: point.peak, default=None)
        if top and points[-1].peak < 0.9 * top.peak:
            del points[points.index(top) + 1 :]
        return points

    def _state(self, holder: Holder, until: float | None = None) -> MemoryState:
        """Returns its size, growth, jump and history at the end, or at `until`."""
        points = self._points(holder)
        points = [point for point in points if until is None or point.time <= until] or points
        if not points:
            return MemoryState(memory_bytes=None, growth=None)
        end, _, size = points[-1]
        change = None
        if growth := last_trend(self._past, self._subject(holder), end).growth:
            change = _climb(growth, end)
        elif len(points) > 1:
            start = next((p for p in points[:-1] if p.time >= end - EARLIER_SECONDS), points[-2])
            gained, seconds = size - start.peak, end - start.time
            change = GrowthState(round(gained), round(seconds, 1), round(gained / seconds), False)
        history = _history(points)
        # A single jump makes no trend, but it can fill a node, so it is recorded apart.
        since = end - JUMP_SECONDS
        before = highest_before(history, since)
        if isinstance(holder, Identity) and self._snapshots[-1].boot_time + holder.key[1] > since:
            before = 0
        jump = max(0, int(size - (points[0].floor if before is None else before)))
        return MemoryState(memory_bytes=int(size), growth=change, jump_bytes=jump, history=history)

    def _scope_readings(self) -> list[Scope]:
        seen = [s for each in self._snapshots for s in each.scopes if s.name == self._scope]
        return seen or [s for s in self._snapshots[-1].ended_scopes if s.name == self._scope]

    def scope_state(self) -> incident.ScopeState:
        seen = self._scope_readings()
        return incident.ScopeState(
            scope=self._scope,
            ray_pod=seen[-1].ray_pod if seen else "",
            ray_namespace=seen[-1].ray_namespace if seen else "",
            peak_bytes=self.peak(),
            limit_bytes=seen[-1].limit if seen else None,
            # A raylet's own threshold goes with it.
            kill_threshold_bytes=min((scope.kill_threshold for scope in seen), default=None),
            **vars(self._state(None)),
        )

    def _process(self, identity: Identity, of_gpus: bool = False) -> ProcessState:
        usages = [p for s in self._snapshots for p in s.processes if p.labels == identity.labels]
        usage = max(reversed(usages[-2:]), key=lambda usage: usage.memory, default=None)
        on_gpus: dict[GpuLabels, int] = {}
        for snapshot in self._snapshots:
            for gpu, size in snapshot.gpu_memory_by_process.get(identity, {}).items():
                on_gpus[gpu] = max(size, on_gpus.get(gpu, 0))
        shares = {gpu: incident.GpuMemoryState(gpu.gpu, size) for gpu, size in on_gpus.items()}
        for gpu in sorted(on_gpus, key=lambda gpu: on_gpus[gpu])[-1:] if of_gpus else ():
            subject = Subject(Resource("gpu", tuple(gpu)), identity)
            growth = trend_at(self._past, subject, self.last_sweep_time).growth
            shares[gpu].growth = _climb(growth, self.last_sweep_time) if growth else None
            shares[gpu].history = _history(self._past.points(subject))
            methods = self._ended_calls(subject.resource, identity).values()
            shares[gpu].methods = sorted(methods, key=lambda m: -abs(m.kept_bytes))[:_METHODS]
        info = next((p.info for p in reversed(usages) if p.info), None)
        return ProcessState(
            **_names(identity.labels._asdict() | {"pid": int(identity.labels.pid)}),
            actor_name=info.actor_name if info else "",
            rank=(info and info.rank) or self._rank_in_calls(identity),
            children_memory_bytes=usage.children_memory if usage else None,
            owned_bytes=self._owned_bytes(identity),
            gpu_memory=list(shares.values())[:_ON_GPUS],
            methods=self._methods(identity),
            **vars(self._state(identity)),
        )

    def _rank_in_calls(self, identity: Identity) -> str:
        """Returns the rank that the agent reported with its calls, or ""."""
        running = (c.rank for s in self._snapshots for c in s.calls if c.process == identity)
        records = self._past.calls.get(self._subject(identity).resource, {})
        ended = (calls[-1].rank for (process, _), calls in records.items() if process == identity)
        return next(filter(None, (*running, *ended)), "")

    def _ended_calls(self, resource: Resource, identity: Identity) -> dict[str, MethodState]:
        """Returns what a process's calls did to a resource, by method."""
        return {
            name: MethodState(name, _call_states(calls))
            for (process, name), calls in self._past.calls.get(resource, {}).items()
            if process == identity
        }

    def _methods(self, identity: Identity) -> list[MethodState]:
        """Returns the methods that it was in at the end, and those that took or kept most."""
        methods = self._ended_calls(self._subject(identity).resource, identity)
        for call in self._running(identity):
            assert call.host
            method = methods.setdefault(call.method, MethodState(call.method, []))
            if method.calls and method.calls[-1].ended is None:
                method.calls[-1].calls += 1
            else:
                sizes, method.overlaps = call.host, list(call.overlaps[:_METHODS])
                method.calls.append(CallState(call.began, None, *sizes, is_first=call.is_first))

        def is_late(method: MethodState) -> bool:
            last = method.calls[-1]
            return last.rise_bytes >= LARGE and self._now - (last.ended or self._now) < JUMP_SECONDS

        def weight(method: MethodState) -> tuple[bool, int]:
            last = method.calls[-1]
            return last.ended is None and is_late(method), max(last.rise_bytes, method.kept_bytes)

        chosen = sorted(methods.values(), key=weight, reverse=True)[:_METHODS]
        for method in filter(is_late, chosen):
            last = method.calls[-1]
            if growth := last_trend(self._past, self._subject(identity), last.began).growth:
                # The call before it may have been at its own peak in the last reading.
                stayed = last.level_bytes - self._floor_at(identity, growth.since)
                growth = Growth(growth.bytes_per_second, growth.since, min(growth.gained, stayed))
                method.growth_before = _climb(growth, last.began) if stayed > 0 else None
        return chosen

    def _running(self, identity: Identity) -> list[Call]:
        """Returns the calls that it is in or died in, the largest rise first."""
        for snapshot in reversed(self._snapshots):
            calls = [c for c in snapshot.calls if c.process.key == identity.key]
            if calls or snapshot.memory_by_process.get(identity):
                rises = [(c.host.rise, c) for c in calls if c.host and c.ended is None]
                return [call for _, call in sorted(rises, key=lambda each: -each[0])]
        return []

    def _groups(self, processes: Sequence[ProcessState]) -> list[incident.GroupState]:
        counts: dict[GroupLabels, int] = {}
        for group in (g for snapshot in self._snapshots[-2:] for g in snapshot.groups):
            if group.labels in self._ends:
                counts[group.labels] = max(group.processes, counts.get(group.labels, 0))
        # A victim's pages are nobody's until the kernel has freed them, which is no growth.
        least = _LARGE_SHARE * max((each.memory_bytes or 0 for each in processes), default=0)
        ends = [each.history[-1][0] for each in processes if (each.memory_bytes or 0) > least]
        all_alive_at = min(ends, default=self._now) + ROUNDING_SECONDS
        return [
            incident.GroupState(
                **_names(labels._asdict()),
                processes=counts[labels],
                **vars(self._state(labels, all_alive_at if labels.role == UNATTRIBUTED else None)),
            )
            for labels in self._leading(counts, _GROUPS, _GROUPS)
        ]

    def _gpus(self, with_history: bool) -> list[incident.GpuState]:
        readings = [gpu for snapshot in self._snapshots[-2:] for gpu in snapshot.gpus]
        fullest = {gpu.labels: gpu for gpu in sorted(readings, key=lambda gpu: gpu.used)}
        states = []
        for labels, gpu in sorted(fullest.items())[:_MAX_ITEMS]:
            states.append(incident.GpuState(labels.gpu, gpu.used, gpu.capacity, labels.uuid))
            if with_history:
                subject = Subject(Resource("gpu", tuple(labels)))
                states[-1].history = _history(self._past.points(subject))
        return states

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


def _history(points: Iterable[Point]) -> list[tuple[float, int]]:
    return [(round(point.time, 1), int(point.peak)) for point in points]


def _climb(growth: Growth, end: float) -> GrowthState:
    seconds, rate = round(end - growth.since, 1), round(growth.bytes_per_second)
    return GrowthState(round(growth.gained), seconds, rate, climbing=True)


def _call_states(calls: Sequence[MeasuredCall]) -> list[CallState]:
    """Returns the first and the last few, with those between them as one."""
    states = [
        CallState(c.began, c.ended, c.level, c.rise, c.kept, c.joint_rise, c.calls, c.is_first)
        for c in calls
    ]
    if between := states[1:-_LAST_CALLS]:
        states[1:-_LAST_CALLS] = [
            replace(
                between[0],
                ended=between[-1].ended,
                rise_bytes=max(each.rise_bytes for each in between),
                kept_bytes=sum(each.kept_bytes for each in between),
                joint_rise_bytes=max(each.joint_rise_bytes for each in between),
                calls=sum(each.calls for each in between),
            )
        ]
    return states


def _names(labels: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in labels.items() if name != "scope"}
