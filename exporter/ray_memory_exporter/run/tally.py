"""Adds up a job's snapshots into its report. Nothing here does I/O."""

import math
import threading
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from ray_memory_exporter.attribution.group_sums import OBJECT_STORE
from ray_memory_exporter.forecast.buffers import Buffer, filling
from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.forecast.trend import FLAT, Trend, last_trend, trend_at, trend_since
from ray_memory_exporter.history.levels import Level, Resource, Subject, memory_of
from ray_memory_exporter.history.series import Past, Series
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.events import KILLS
from ray_memory_exporter.model.readings import COMMIT, HOST, JOB, ProcessKey
from ray_memory_exporter.model.snapshot import (
    Call,
    Gpu,
    GroupLabels,
    Identity,
    JobUsage,
    Scope,
    Snapshot,
)
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run.curves import Curves, own_sizes, spikes_of
from ray_memory_exporter.run.methods import Methods
from ray_memory_exporter.run.report import (
    LEAST_UNSEEN_PEAK,
    GpuReport,
    GroupReport,
    NodeReport,
    Report,
)

_MOST_GROUPS, _SUSPECTS_OF_A_KILL = 500, 3
# A job's last seconds go to saving and shutting down, so the forecast is asked for its figure at
# several times before a group's end.
_AT_THE_END, _BEFORE_THE_ENDING = (2.0, 8.0, 14.0), (16.0, 22.0, 28.0)
_LONG_CLIMB_SECONDS = 60.0  # A shorter one that stopped before the end was loading.
_LONGEST_ENDING = 30.0  # A group that ended earlier than this before the work did was done.
_BLIND_SWEEPS = 30  # A shorter failure spoils no figure.
_PEAKS = memory_of("peaks")  # each group with what it took and freed between two sweeps
_START = 1 / 4  # of a group's life. A peak from its start must not hide those that rise later.


class Tally:
    """Makes the report of one node from its snapshots. Any thread may call it.

    A group is known by its name alone, so a script is one group before and after `ray.init`.
    """

    def __init__(self, report: Report, buffers: Sequence[Buffer] = ()) -> None:
        self._report, self._buffers, self._lock = report, buffers, threading.Lock()
        self._groups: dict[str, GroupReport] = {}
        self._history = History()
        self._last_seen: dict[str, float] = {}  # by group
        self._spans: dict[str, tuple[float, float]] = {}  # by role
        self._gpus: dict[str, GpuReport] = {}
        self._retries: dict[str, dict[ProcessKey, int]] = {}  # by GPU
        self._methods = Methods()
        self._node, self._curves = NodeReport("", "", 0), Curves()
        self._scope = ""
        self._events: Counter[str] = Counter()
        self._blind: Counter[str] = Counter()
        # By group: when the guard or a kill last cut it back, and its trend until then.
        self._restarts: dict[str, tuple[float, Trend]] = {}

    def add(self, snapshot: Snapshot, outlook: Outlook) -> None:
        with self._lock:
            self._add(snapshot, outlook)

    def hear(self, notice: Notice) -> None:
        """Notes a notice. The guard's restarts make a sawtooth of a leak, which must not pass."""
        with self._lock:
            self._curves.hear(notice)
            if notice.kind == "guard_restart" and notice.group:
                trend = last_trend(self._history.past(), _subject(notice.group), notice.time)
                self._note_restart(notice.group, notice.time, trend)

    def report(self) -> Report:
        with self._lock:
            return self._sum_up()

    def _note_restart(self, group: str, time: float, trend: Trend) -> None:
        _, before = self._restarts.get(group, (0, FLAT))
        self._restarts[group] = time, trend if trend.growth else before

    def _note_kill(self, time: float) -> None:
        """Counts a kill as a restart of the large actors that had been growing before it."""
        actors = [each for each in self._groups.values() if each.role == "actor"]
        for each in sorted(actors, key=lambda each: -each.peak_bytes)[:_SUSPECTS_OF_A_KILL]:
            if self._last_seen.get(each.group, 0) > time - _LONGEST_ENDING:
                trend = last_trend(self._history.past(), _subject(each.group), time)
                has_lasted = trend.growth and time - trend.since >= _LONG_CLIMB_SECONDS
                if has_lasted or each.group in self._restarts:
                    self._note_restart(each.group, time, trend)

    def _add(self, snapshot: Snapshot, outlook: Outlook) -> None:
        report, job = self._report, snapshot.job
        report.hostname = snapshot.hostname
        self._add_node(snapshot)
        self._curves.add(snapshot)
        calls = self._methods.add(snapshot, outlook, job) if job else []
        if any(each.event in KILLS and each.count for each in snapshot.new_events):
            self._note_kill(snapshot.time)
        if job and job.processes:
            self._add_groups(snapshot, job)
            for gpu in snapshot.gpus:
                self._add_gpu(gpu, snapshot, outlook, job, calls)
        for event in snapshot.new_events:
            self._events[event.event] += event.count
            if event.event == "token_overflow" and event.group:
                self._group(event.group).token_overflows += event.count
        raylets = snapshot.raylets
        store = max(job.store if job else 0, sum(each.store_used or 0 for each in raylets))
        capacity = sum(each.store_capacity or 0 for each in raylets)
        spill = sum(sum(each.spill_bytes.values()) for each in raylets)
        report.object_store_peak_bytes = max(report.object_store_peak_bytes, store)
        report.object_store_capacity_bytes = max(report.object_store_capacity_bytes, capacity)
        report.spill_peak_bytes = max(report.spill_peak_bytes, spill)
        for spot in snapshot.blind_spots:  # With no raylet of its own, most are of other clusters.
            if spot.failure and (raylets or spot.collector in ("gpu", "memory")):
                self._blind[spot.cause] += 1

    def _add_node(self, snapshot: Snapshot) -> None:
        node, job = self._node, snapshot.job
        node.hostname, node.gpus = snapshot.hostname, max(node.gpus, len(snapshot.gpus))
        node.node_id = next((each.node_id for each in snapshot.raylets), "") or node.node_id
        # Ray's limit and threshold are known only while its raylet runs.
        if (snapshot.raylets or not node.node_id) and (scope := scope_of_the_node(snapshot)):
            node.limit_bytes, node.kill_bytes = scope.limit, scope.kill_threshold
            node.is_container = scope.name != HOST
            before = node.used_peak_bytes if self._scope == scope.name else 0
            node.used_peak_bytes, self._scope = max(before or 0, scope.peak), scope.name
        sessions = {each.ray_session for each in snapshot.raylets}
        rays = [g for g in snapshot.groups if g.labels.ray_session in sessions and g.memory]
        node.is_head |= any(each.labels.group == "gcs_server" for each in rays)
        if job and "raylet" not in self._groups:
            held = (g.memory or 0 for g in rays if g.labels.role in ("system", OBJECT_STORE))
            node.ray_bytes = max(node.ray_bytes, sum(held))

    def _add_gpu(
        self, gpu: Gpu, snapshot: Snapshot, outlook: Outlook, job: JobUsage, calls: list[Call]
    ) -> None:
        labels = gpu.labels
        own = self._gpus.setdefault(labels.uuid, GpuReport(labels.gpu, gpu.model, 0, gpu.capacity))
        own.peak_bytes = max(own.peak_bytes, gpu.used)
        rooms = own.headroom_bytes, outlook.headroom.get(Resource("gpu", tuple(labels)))
        own.headroom_bytes = min((each for each in rooms if each is not None), default=None)
        allocators = {
            who.key: by_gpu[labels]
            for who, by_gpu in snapshot.allocators.items()
            if who.key in job.processes and labels in by_gpu
        }
        if allocators:
            # A call's peak is usually over by the time of a sweep.
            tops = [c.gpus[labels].level + c.gpus[labels].rise for c in calls if labels in c.gpus]
            tensors = max([sum(each.allocated for each in allocators.values()), *tops])
            reserved = max(tensors, sum(each.reserved for each in allocators.values()))
            own.allocated_peak_bytes = max(own.allocated_peak_bytes or 0, tensors)
            own.reserved_peak_bytes = max(own.reserved_peak_bytes or 0, reserved)
            retries = self._retries.setdefault(labels.uuid, {})
            retries |= {key: each.retries for key, each in allocators.items() if each.retries}
            own.allocation_retries = sum(retries.values())

    def _group(self, name: str) -> GroupReport:
        if name not in self._groups and len(self._groups) >= _MOST_GROUPS:
            smallest = min(self._groups.values(), key=lambda each: each.peak_bytes).group
            del self._groups[smallest]
            self._last_seen.pop(smallest, None)
        return self._groups.setdefault(name, GroupReport(name, 0, 0.0))

    def _add_groups(self, snapshot: Snapshot, job: JobUsage) -> None:
        now, spikes = snapshot.time, spikes_of(job)
        sums = {OBJECT_STORE: GroupReport(OBJECT_STORE, job.store, 0.0, OBJECT_STORE)}
        sizes = Counter({OBJECT_STORE: job.store})
        actors: dict[Identity, int] = {}  # A trend needs them, to tell a restart from a cycle.
        for who, size in own_sizes(snapshot, job).items():
            name, role = who.labels.group, who.labels.role
            total = sums.setdefault(name, GroupReport(name, 0, 0.0, role))
            total.peak_bytes += size + spikes[who.key]
            total.processes += 1
            total.gpu_peak_bytes += sum(snapshot.gpu_memory_by_process.get(who, {}).values())
            sizes[name] += size
            if role == "actor":
                actors[_in_its_group(who)] = size
            self._spans[role] = self._spans.get(role, (now,))[0], now
        for name, total in sums.items():
            if total.peak_bytes:
                group, self._last_seen[name] = self._group(name), now
                group.role = total.role if group.role == "other" else group.role
                group.peak_bytes = max(group.peak_bytes, total.peak_bytes)
                group.processes = max(group.processes, total.processes)
                group.gpu_peak_bytes = max(group.gpu_peak_bytes, total.gpu_peak_bytes)
        self._report.peak_bytes = max(self._report.peak_bytes, job.used + spikes.total())
        groups = {_labels(name): size for name, size in sizes.items() if size}
        peaks = {_labels(name): total.peak_bytes for name, total in sums.items() if sizes[name]}
        own = Level(memory_of(JOB), job.used, groups=groups, processes=actors)
        self._history.record(now, [own, Level(_PEAKS, job.used, groups=peaks)])

    def add_kernels_record(self, largest_resident: int) -> None:
        """Raises the peak to the kernel's record, for a program that ended between two sweeps.

        That record includes mapped files, so it counts only if it is far above all that was seen.
        """
        report = self._report
        unseen = largest_resident - report.peak_bytes
        if unseen > max(LEAST_UNSEEN_PEAK, report.peak_bytes / 4):
            report.peak_bytes = largest_resident
            if len(self._groups) <= 1:
                self._group(next(iter(self._groups), report.program)).peak_bytes = largest_resident

    def _sum_up(self) -> Report:
        spans = [self._spans[role] for role in ("actor", "task") if role in self._spans]
        spans = spans or list(self._spans.values())
        past, groups, methods = self._history.past(), [], self._methods.report()
        for name, group in self._groups.items():
            end, trend, peak_growth = self._last_seen.get(name), FLAT, 0.0
            if end and spans and end >= spans[0][1] - _LONGEST_ENDING:
                trend = _trend_before_the_ending(past, name, end)
                rates = [each.growth_bytes_per_second for each in methods if each.group == name]
                if not any(rates) and not trend.growth and name not in self._restarts:
                    rates = [_trend_of_records(past, name, end).bytes_per_second]
                peak_growth = max(rates, default=0.0)
            if end and name in self._restarts:
                restarted, before = self._restarts[name]
                if not trend.growth:
                    is_cured = trend_since(past, _subject(name), restarted).state == "flat"
                    trend = FLAT if is_cured else before
                elif before.growth and end - restarted < _LONG_CLIMB_SECONDS:
                    trend = before  # The latest includes what the new process has loaded.
            # One that has only just started has no bound at all, and is no reason for doubt.
            is_doubtful = trend.state == "too_short" and trend.high < math.inf
            possible = max(trend.high if is_doubtful else 0.0, self._methods.possible_growth(name))
            buffer = filling(self._buffers, name, group.peak_bytes)
            groups.append(
                replace(
                    group,
                    growth_bytes_per_second=round(trend.bytes_per_second, 1),
                    possible_growth_bytes_per_second=round(possible, 1),
                    peak_growth_bytes_per_second=round(peak_growth, 1),
                    is_buffer=buffer is not None,
                    buffer_bytes=buffer.size if buffer else None,
                )
            )
        # A driver that joined a cluster, and whose work there was all someone else's processes.
        is_guest = "driver" in self._spans and "raylet" not in self._groups
        node = replace(self._node, peak_bytes=self._report.peak_bytes, curves=self._curves.result())
        node.ray_bytes *= "raylet" not in self._groups
        return replace(
            self._report,
            nodes=[node],
            groups=sorted(groups, key=lambda each: each.peak_bytes, reverse=True),
            work_seconds=round(max((last - first for first, last in spans), default=0.0), 1),
            gpus=[replace(each) for each in self._gpus.values()],
            methods=methods,
            workers_unseen=is_guest and not self._spans.keys() & {"actor", "task"},
            events=dict(+self._events),
            caveats=[cause for cause, count in self._blind.items() if count >= _BLIND_SWEEPS],
        )


def scope_of_the_node(snapshot: Snapshot) -> Scope | None:
    """Returns the memory that the job's raylet lives in. --memory-limit is no real limit."""
    name = next((each.scope for each in snapshot.raylets), JOB)
    name = snapshot.scopes_around().get(JOB, "") if name == JOB else name
    real = [each for each in snapshot.scopes if each.name not in (JOB, COMMIT)]
    return min(real, key=lambda each: (each.name != name, each.limit), default=None)


def _trend_before_the_ending(past: Past, group: str, end: float) -> Trend:
    """Returns a group's last trend, or that before its shutdown if it had long been growing."""

    def median_at(times: Sequence[float]) -> Trend:
        trends = [trend_at(past, _subject(group), end - before) for before in times]
        return sorted(trends, key=lambda each: (each.bytes_per_second, each.high))[len(times) // 2]

    if (last := median_at(_AT_THE_END)).growth:
        return last
    earlier = median_at(_BEFORE_THE_ENDING)
    has_lasted = end - _BEFORE_THE_ENDING[1] - earlier.since >= _LONG_CLIMB_SECONDS
    return earlier if earlier.growth and has_lasted else last


def _trend_of_records(past: Past, group: str, end: float) -> Trend:
    """Returns the trend of a group's highest peak so far, for peaks outside Ray's calls."""
    if (series := past.series.get(Subject(_PEAKS, _labels(group)))) is None:
        return FLAT
    born = past.starts[series.first]
    first = min(bisect_left(past.starts, born + _START * (end - born)), series.stop - 1)
    records = array("f", accumulate(series.peaks[first - series.first :], max))
    own = replace(past, series={_subject(group): Series(first, records, records)})
    return _trend_before_the_ending(own, group, end)


def _in_its_group(actor: Identity) -> Identity:
    return actor._replace(labels=actor.labels._replace(scope=JOB, ray_session="", role=""))


def _subject(group: str) -> Subject:
    return Subject(memory_of(JOB), _labels(group))


def _labels(group: str) -> GroupLabels:
    return GroupLabels(JOB, "", "", group)
