"""Memory over time by class, for a whole run in a few hundred readings. Nothing here does I/O.

The exporter's history will not do: it spans two days, and soon forgets a class that has ended.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from ray_memory_exporter.attribution.group_sums import OBJECT_STORE, UNATTRIBUTED
from ray_memory_exporter.model.events import FAILURES, KILLS
from ray_memory_exporter.model.gpu_readings import Allocator
from ray_memory_exporter.model.readings import COMMIT, JOB, ProcessKey
from ray_memory_exporter.model.snapshot import Gpu, GpuLabels, Identity, JobUsage, Snapshot
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run.report import Curve, Layer, Mark

# Roles of layers: a class of the job's, and what PyTorch has taken of a GPU and does not use.
OWN, CACHE = "job", "gpu_cache"

_LATEST_POINTS = 100  # They are not thinned, so that a death can be seen closely.
_EARLIER_POINTS, _OUTLINE_POINTS = 240, 40
_LAYERS, _CLASSES_IN_A_POINT = 9, 16
_MOST_MARKS, _ONE_MARK_SECONDS = 60, 10.0
_MARKED = {*FAILURES, "guard_restart"} | {
    "RayProcessMemoryLeak",
    "RayGroupMemoryLeak",
    "RayMemoryRunningOut",
    "RayGpuMemoryLeak",
    "RayGpuMemoryRunningOut",
}

_Class = tuple[str, str]  # group and role
_OUTSIDE, _REST, _CACHE = ("", UNATTRIBUTED), ("", "rest"), ("", CACHE)


class _Point(NamedTuple):
    time: float
    used: int
    limit: int
    sizes: Mapping[_Class, int]


class _Track:
    """The points of one resource."""

    def __init__(self) -> None:
        self.points: list[_Point] = []
        self._step = 1.0  # Seconds. It only doubles, so each new step covers whole earlier ones.

    def add(self, time: float, used: int, limit: int, sizes: Counter[_Class]) -> None:
        largest = Counter(dict(sizes.most_common(_CLASSES_IN_A_POINT)))
        largest[_REST] += sizes.total() - largest.total()
        time = max(time, self.points[-1].time) if self.points else time  # Clocks can be set back.
        self.points.append(_Point(time, used, limit, largest))
        while len(self.points) > _EARLIER_POINTS + _LATEST_POINTS:
            earlier = self.points[:-_LATEST_POINTS]
            self.points[:-_LATEST_POINTS] = kept = _highest(earlier, self._step)
            if len(kept) > 0.9 * _EARLIER_POINTS:
                self._step *= 2

    def forget_the_outside(self, limit: int) -> None:
        """Leaves only the job in the points so far, which were of another scope."""
        self.points = [
            _Point(time, used - sizes.get(_OUTSIDE, 0), limit, {**sizes, _OUTSIDE: 0})
            for time, used, _, sizes in self.points
        ]

    @property
    def top(self) -> _Point:
        return max(self.points, key=lambda point: point.used)

    def curve(self, gpu: str | None, marks: list[Mark]) -> Curve:
        peaks: Counter[_Class] = Counter()
        for point in self.points:
            peaks |= Counter(point.sizes)
        # Ray's own processes must not crowd out a small class of the job's.
        ranked = sorted(peaks.keys() - {_REST}, key=lambda c: (c[1] == "system", -peaks[c], c))
        layers = [
            Layer(*each, [point.sizes.get(each, 0) for point in self.points])
            for each in ranked[:_LAYERS]
        ]
        others = [_REST, *ranked[_LAYERS:]]
        rest = [sum(point.sizes.get(each, 0) for each in others) for point in self.points]
        times, used = [round(p.time, 1) for p in self.points], [p.used for p in self.points]
        # The threshold is Ray's only while a raylet runs, as one does when the job is largest.
        return Curve(gpu, self.top.limit, times, used, [*layers, Layer(*_REST, rest)], marks)


def _highest(points: Iterable[_Point], seconds: float) -> list[_Point]:
    """Returns the highest point in each step of that length."""
    steps = groupby(points, lambda point: point.time // seconds)
    return [max(step, key=lambda point: point.used) for _, step in steps]


class Curves:
    """Follows the memory in which a job's processes on this node count, and their GPUs."""

    def __init__(self) -> None:
        self._host, self._scope = _Track(), ""
        self._outside = 0  # bytes of the scope that were not the job's, in the sweep before
        self._gpus: dict[GpuLabels, _Track] = {}
        self._failed_gpu: GpuLabels | None = None  # the last
        self._before: Mapping[Identity, int] = {}
        self._marks: list[Mark] = []

    def add(self, snapshot: Snapshot) -> None:
        if job := snapshot.job:
            own = own_sizes(snapshot, job)
            self._add_host(snapshot, job, own)
            for gpu in snapshot.gpus:
                self._add_gpu(snapshot, gpu, own.keys() | self._before.keys())
            self._before = own
        for each in snapshot.new_events:  # An incident's later kills bring no notice.
            if each.event in KILLS and each.count:
                self._mark(snapshot.time, each.event)

    def hear(self, notice: Notice) -> None:
        if notice.kind in _MARKED and notice.state != "resolved":
            self._mark(notice.time, notice.kind)

    def _mark(self, time: float, kind: str) -> None:
        if not any(m.kind == kind and abs(m.time - time) < _ONE_MARK_SECONDS for m in self._marks):
            self._marks.append(Mark(round(time, 1), kind))
            if len(self._marks) > _MOST_MARKS:
                del self._marks[_MOST_MARKS // 2]  # The first and the last say most.

    def result(self) -> list[Curve]:
        """Returns the host's curve, and that of the GPU which ran out or else was fullest."""
        curves, on_gpu = [], [each for each in self._marks if "gpu" in each.kind.lower()]
        if self._host.points:
            curves.append(self._host.curve(None, [m for m in self._marks if m not in on_gpu]))
        if gpus := self._gpus:
            gpu = max(gpus, key=lambda each: (each == self._failed_gpu, gpus[each].top.used))
            curves.append(gpus[gpu].curve(gpu.gpu, on_gpu))
        return curves

    def _add_host(self, snapshot: Snapshot, job: JobUsage, own: Mapping[Identity, int]) -> None:
        scopes = {each.name: each for each in snapshot.scopes}
        names = [JOB, *(each.scope for each in snapshot.raylets if each.up), self._scope]
        names += [who.labels.scope for who in own if not self._scope]
        if (scope := next((scopes[name] for name in names if name in scopes), None)) is None:
            return
        if scope.name != self._scope:  # A container is found only when its raylet starts.
            self._scope, self._outside = scope.name, scope.used
            self._host.forget_the_outside(scope.kill_threshold)
        # A peak between two sweeps shows in the scope's samples. It is put down to the processes
        # that are known to have been larger than they are now, or that have ended.
        spikes = spikes_of(job)
        tops = Counter(self._before) | Counter({w: n + spikes[w.key] for w, n in own.items()})
        for call in snapshot.calls:
            if call.host and call.process in tops and (call.ended or call.process not in own):
                tops[call.process] = max(tops[call.process], call.host.level + call.host.rise)
        used = max(scope.used, scope.extremes[1] if scope.extremes else scope.used + spikes.total())
        # The pages of a process that is ending are nobody's for a moment.
        outside, self._outside = min(self._outside, scope.used - job.used), scope.used - job.used
        unexplained = used - job.used - max(0, outside)
        share = min(1, max(0, unexplained) / max(1, tops.total() - sum(own.values())))
        sizes = Counter({(OBJECT_STORE, OBJECT_STORE): job.store})
        for who, top in tops.items():
            size = own.get(who, 0)
            sizes[_class_of(who)] += size + round(share * (top - size))
        sizes[_OUTSIDE] = max(0, outside, scope.used - sizes.total())
        self._host.add(snapshot.time, used, scope.kill_threshold, sizes)

    def _add_gpu(self, snapshot: Snapshot, gpu: Gpu, own: set[Identity]) -> None:
        on = gpu.labels
        for failed in (event.allocation for event in snapshot.new_events if event.count):
            if failed and failed.gpu == on:  # Its process may be gone by the time of the sweep.
                self._failed_gpu = on
                shares = (s for s in (failed.own, *failed.others) if s.owner and s.held)
                held = [(s.owner, s.held or 0, s.allocator) for s in shares if s.owner in own]
                self._add_card(gpu, failed.time, failed.total - failed.free, held, {})
        tops: Counter[Identity] = Counter()
        for call in snapshot.calls:
            if call.ended and (change := call.gpus.get(on)):
                tops[call.process] = max(tops[call.process], change.level + change.rise)
        held = [
            (who, sizes[on], snapshot.allocators.get(who, {}).get(on))
            for who, sizes in snapshot.gpu_memory_by_process.items()
            if who in own and on in sizes
        ]
        # Where the driver hides who holds what, the job may use any card that is in use.
        if held or on in self._gpus or (gpu.used and not snapshot.gpu_memory_by_process):
            self._add_card(gpu, snapshot.time, gpu.used, held, tops)

    def _add_card(
        self,
        gpu: Gpu,
        time: float,
        used: int,
        held: Sequence[tuple[Identity | None, int, Allocator | None]],
        tops: Mapping[Identity, int],
    ) -> None:
        """`tops` has the most that each process's tensors took since the sweep before."""
        sizes = Counter({_OUTSIDE: max(0, used - sum(size for _, size, _ in held))})
        for who, size, allocator in held:
            assert who
            cache = min(size, allocator.cache) if allocator else 0
            more = max(0, tops.get(who, 0) - allocator.allocated) if allocator else 0
            sizes[_class_of(who)] += size - cache + more
            sizes[_CACHE] += max(0, cache - more)
        used = min(gpu.capacity, max(used, sizes.total()))
        self._gpus.setdefault(gpu.labels, _Track()).add(time, used, gpu.capacity, sizes)


def own_sizes(snapshot: Snapshot, job: JobUsage) -> dict[Identity, int]:
    """Returns the host memory of each of the job's processes."""
    sizes = snapshot.memory_by_process.items()
    return {who: n for who, n in sizes if who.key in job.processes and who.labels.scope != COMMIT}


def spikes_of(job: JobUsage) -> Counter[ProcessKey]:
    """Returns what each process, with its children, took and freed since the sweep before."""
    spikes: Counter[ProcessKey] = Counter()
    for process in job.processes.values():
        spikes[process.owner] += process.spike
    return spikes


def _class_of(process: Identity) -> _Class:
    """Returns its layer. A script keeps it through `ray.init`, which changes its role."""
    return process.labels.group, "system" if process.labels.role == "system" else OWN


def outline(curves: Sequence[Curve]) -> list[Curve]:
    """Returns the host's curve alone, in a few points and without classes, for a lesser node."""
    outlines = []
    for curve in (each for each in curves if each.gpu is None and each.times):
        points = (_Point(t, n, 0, {}) for t, n in zip(curve.times, curve.used_bytes, strict=False))
        kept = _highest(points, (curve.times[-1] - curve.times[0]) / _OUTLINE_POINTS or 1)
        times, used = [each.time for each in kept], [each.used for each in kept]
        outlines.append(Curve(None, curve.limit_bytes, times, used, [], curve.marks[-5:]))
    return outlines


def shifted(curves: Sequence[Curve], seconds: float) -> list[Curve]:
    """Returns the curves by a clock that is `seconds` ahead."""
    return [
        replace(
            curve,
            times=[round(time + seconds, 1) for time in curve.times],
            marks=[Mark(round(mark.time + seconds, 1), mark.kind) for mark in curve.marks],
        )
        for curve in curves
    ]
