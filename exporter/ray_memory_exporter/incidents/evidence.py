"""Copies what is known of one scope, at the moment of an event, into an incident's JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from ray_memory_exporter.incidents.growth import Points, growth
from ray_memory_exporter.recent import Past, Subject
from ray_memory_exporter.snapshot import GroupLabels, ProcessLabels, ProcessUsage, Snapshot

Json = dict[str, Any]

_LARGEST, _FASTEST, _ON_GPUS = 10, 5, 16
_GROUPS = 5  # the largest, and as many of the fastest-growing
_MAX_ITEMS = 32  # of each other list
_JUST_ENDED_SECONDS = 10.0  # A log can report a death some sweeps after it happened.
_EARLIER_SECONDS = 600.0
_LARGE_SHARE = 0.1  # of the largest process


class Evidence:
    """`snapshots` are the last few, oldest first. The event came with the newest."""

    def __init__(self, scope: str, snapshots: Sequence[Snapshot], past: Past) -> None:
        self._scope, self._snapshots, self._past = scope, snapshots, past
        self._now = snapshots[-1].time
        before = snapshots[-2].time if len(snapshots) > 1 else self._now
        self._since = min(before, self._now - _JUST_ENDED_SECONDS)
        self._all_alive_at = self._now
        self._usages: dict[Subject, list[tuple[float, ProcessUsage]]] = {}
        for snapshot in snapshots:
            for process in snapshot.processes:
                self._usages.setdefault(process.labels, []).append((snapshot.time, process))
        self._subjects = [s for s in {**past.series, **self._usages} if not isinstance(s, str)]

    def state(self) -> Json:
        """The node as it was before the event freed anything."""
        events = [e for e in self._past.events if e.scope == self._scope and e.count]
        spots = self._snapshots[-1].blind_spots
        lists = {
            "gpus": self._gpus(),
            "disks": self._disks(),
            "earlier_events": [
                {"time": round(e.time, 1), "event": e.event, "count": e.count, "group": e.group}
                for e in reversed(events)
                if e.time >= self._now - _EARLIER_SECONDS
            ],
            "blind_spots": [{"collector": s.collector, "reason": s.reason} for s in spots],
        }
        processes = self._processes()
        least = _LARGE_SHARE * max((each["memory_bytes"] or 0 for each in processes), default=0)
        ends = [each["history"][-1][0] for each in processes if (each["memory_bytes"] or 0) > least]
        self._all_alive_at = min(ends, default=self._now) + 0.1
        return {
            "scope": self._scope_state(),
            "processes": processes,
            "groups": self._groups(),
            **{name: items[:_MAX_ITEMS] for name, items in lists.items()},
        }

    def victim(self, ray_session: str, pid: int) -> Json | None:
        """None if it had no series. A pid is Ray's, and can recur in another session."""
        found = [
            (points[-1][0], labels)
            for labels in self._subjects
            if isinstance(labels, ProcessLabels)
            and (labels.scope, labels.ray_session) == (self._scope, ray_session)
            and labels.pid == str(pid)
            and (points := self._points(labels))
        ]
        return self._process(max(found)[1]) if found else None

    def largest_vanished(self) -> Json | None:
        """The kernel counts its kills without naming them, and it picks the largest."""
        newest = self._snapshots[-1].processes
        alive = {(p.labels.ray_session, p.labels.pid) for p in newest if p.memory}
        gone = [
            self._process(labels)
            for labels in self._present(ProcessLabels)
            if newest and (labels.ray_session, labels.pid) not in alive
        ]
        return max(gone, key=lambda process: process["memory_bytes"], default=None)

    def _points(self, subject: Subject) -> Points:
        """Without the fall at the end, which is the death's own doing."""
        points = self._past.points(subject)
        # The history merges readings that are close together, a victim's last among them.
        newest = points[-1][0] if points else 0
        points += [(at, usage.memory) for at, usage in self._usages.get(subject, ()) if at > newest]
        if isinstance(subject, GroupLabels) and subject.role == "unattributed":
            # A victim's pages are nobody's until the kernel has freed them, which is no growth.
            return [point for point in points if point[0] <= self._all_alive_at] or points
        while points and not points[-1][1]:
            points.pop()
        recent = [i for i, point in enumerate(points) if point[0] >= self._since]
        if recent and points[-1][1] < 0.9 * (top := max(points[i][1] for i in recent)):
            del points[max(i for i in recent if points[i][1] == top) + 1 :]
        return points

    def _present(self, kind: type[Any]) -> Iterator[Any]:
        first = sum(time < self._since for time in self._past.times)
        for subject in self._subjects:
            if isinstance(subject, kind) and subject.scope == self._scope:
                sizes = [u.memory for at, u in self._usages.get(subject, ()) if at >= self._since]
                if any(size > 0 for size in (*sizes, *self._past.series.get(subject, ())[first:])):
                    yield subject

    def _trend(self, subject: Subject) -> Json:
        points = self._points(subject)
        change = growth(points)
        return {
            "memory_bytes": int(points[-1][1]) if points else None,
            "growth": change
            and {
                "bytes": round(change.bytes),
                "seconds": round(change.seconds, 1),
                "bytes_per_second": round(change.bytes / change.seconds),
                "climbing": change.climbing,
            },
            "history": [(round(time, 1), int(value)) for time, value in points],
        }

    def _scope_state(self) -> Json:
        seen = [s for each in self._snapshots for s in each.scopes if s.name == self._scope]
        seen = seen or [s for s in self._snapshots[-1].ended_scopes if s.name == self._scope]
        last = seen[-1] if seen else None
        return {
            "scope": self._scope,
            "ray_pod": last.ray_pod if last else "",
            "ray_namespace": last.ray_namespace if last else "",
            "peak_bytes": last and max(scope.peak for scope in seen),
            "limit_bytes": last and last.limit,
            # A raylet's own threshold goes with it.
            "kill_threshold_bytes": last and min(scope.kill_threshold for scope in seen),
            **self._trend(self._scope),
        }

    def _process(self, labels: ProcessLabels) -> Json:
        last_two = [usage for _, usage in self._usages.get(labels, ())][-2:]
        usage = max(reversed(last_two), key=lambda usage: usage.memory, default=None)
        on_gpus: dict[str, int] = {}
        for gpu, size in (item for each in last_two for item in each.gpu_memory.items()):
            on_gpus[gpu.gpu] = max(size, on_gpus.get(gpu.gpu, 0))
        names = [each.info.actor_name for each in last_two if each.info]
        return {
            **_names(labels),
            "pid": int(labels.pid),
            "actor_name": names[-1] if names else "",
            "children_memory_bytes": usage.children_memory if usage else None,
            "gpu_memory": [{"gpu": gpu, "bytes": size} for gpu, size in on_gpus.items()][:_ON_GPUS],
            **self._trend(labels),
        }

    def _leading(self, kind: type[Any], largest: int, fastest: int) -> list[Any]:
        sizes, rises = {}, {}
        for subject in self._present(kind):
            points = self._points(subject)
            sizes[subject] = points[-1][1]
            if (change := growth(points)) and change.climbing:
                rises[subject] = change.bytes
        by_size = sorted(sizes, key=lambda subject: -sizes[subject])
        chosen = {*by_size[:largest], *sorted(rises, key=lambda subject: -rises[subject])[:fastest]}
        return [subject for subject in by_size if subject in chosen]

    def _processes(self) -> list[Json]:
        on_gpus = {
            p.labels: sum(p.gpu_memory.values())
            for snapshot in self._snapshots[-2:]
            for p in snapshot.processes
            if p.gpu_memory and p.labels.scope == self._scope
        }
        chosen = self._leading(ProcessLabels, _LARGEST, _FASTEST)
        chosen += sorted(on_gpus, key=lambda labels: -on_gpus[labels])[:_ON_GPUS]
        return [self._process(labels) for labels in dict.fromkeys(chosen)]

    def _groups(self) -> list[Json]:
        counts: dict[GroupLabels, int] = {}
        for group in (g for snapshot in self._snapshots[-2:] for g in snapshot.groups):
            counts[group.labels] = max(group.processes, counts.get(group.labels, 0))
        return [
            {**_names(labels), "processes": counts.get(labels, 0), **self._trend(labels)}
            for labels in self._leading(GroupLabels, _GROUPS, _GROUPS)
        ]

    def _gpus(self) -> list[Json]:
        readings = [gpu for snapshot in self._snapshots[-2:] for gpu in snapshot.gpus]
        fullest = {gpu.labels: gpu for gpu in sorted(readings, key=lambda gpu: gpu.used)}
        return [
            {**labels._asdict(), "used_bytes": gpu.used, "capacity_bytes": gpu.capacity}
            for labels, gpu in sorted(fullest.items())
        ]

    def _disks(self) -> list[Json]:
        fullest: dict[str, Json] = {}
        for snapshot in self._snapshots[-2:]:
            for disk in snapshot.disks:
                known = fullest.get(disk.device)
                spilled = [r.spill_bytes.get(disk.device) for r in snapshot.raylets]
                if known is None or disk.available <= known["available_bytes"]:
                    fullest[disk.device] = {
                        "device": disk.device,
                        "path": disk.paths[0][0] if disk.paths else "",
                        "available_bytes": disk.available,
                        "capacity_bytes": disk.capacity,
                        "threshold_ratio": disk.threshold,
                        "spill_bytes": sum(filter(None, spilled))
                        if any(size is not None for size in spilled)
                        else None,
                    }
        return list(fullest.values())


def _names(labels: GroupLabels | ProcessLabels) -> Json:
    return {name: value for name, value in labels._asdict().items() if name != "scope"}
