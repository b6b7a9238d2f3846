"""A made-up job of calls, on a node of 100 GiB, under the real history, forecast and notices."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, replace

from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.history.levels import Resource, levels, memory_of
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.gpu_readings import Allocator
from ray_memory_exporter.model.snapshot import (
    Call,
    Change,
    Gpu,
    GpuLabels,
    Group,
    Identity,
    ProcessInfo,
    ProcessLabels,
    ProcessUsage,
    Scope,
    Snapshot,
)
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.notices.tracker import NoticeTracker

GIB = 1 << 30
HOST = memory_of("host")
CARD = GpuLabels("0", "GPU-0")
LIMIT, THRESHOLD = 100, 95


class Watcher:
    """What the exporter does with each snapshot."""

    def __init__(self, thresholds=None):
        self.history, self.said = History(), []
        self.forecaster = Forecaster(self.history, ForecastSettings())
        self._tracker = NoticeTracker(thresholds or LevelThresholds())

    def observe(self, snapshot):
        self.snapshot, current = snapshot, levels(snapshot)
        self.history.record(snapshot.time, current, snapshot.new_events)
        self.outlook = self.forecaster.update(snapshot.time, current)
        self.said += self._tracker.update(snapshot, current, self.outlook)

    @property
    def warned(self):
        """The phase that a warning names, if any does."""
        return next((each.phase for each in self.outlook.warnings if each.phase), None)


@dataclass
class _Running:
    processes: list
    method: str
    began: float
    ends: float
    rise: float
    kept: float


class PhasedJob(Watcher):
    """Sizes are GiB. A call holds its rise until it ends. `changes` has each name warned of."""

    resource = HOST

    def __init__(self, spacing=2.0, seed=0):
        super().__init__()
        self.now, self.spacing, self.random = 1e9, spacing, random.Random(seed)
        self.sizes, self.changes, self.peak = {}, [], 0
        self._info, self._running, self._called = {}, [], set()
        self._pids = itertools.count(100)

    def start(self, group, size, rank="", role="actor", job="01"):
        pid = next(self._pids)
        labels = ProcessLabels("host", "s", role, group, "n", str(pid), "")
        process = Identity((pid, self.now), labels)
        self.sizes[process], self._info[process] = size, ProcessInfo("", job, str(rank))
        return process

    def begin(self, processes, method, rise, kept=0, seconds=10):
        """`rise` and `kept` are those of each process."""
        processes = [processes] if isinstance(processes, Identity) else processes
        self._running.append(_Running(processes, method, self.now, self.now + seconds, rise, kept))

    def call(self, processes, method, rise, kept=0, seconds=10, then=0):
        self.begin(processes, method, rise, kept, seconds)
        self.wait(seconds + then)

    def wait(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now += self.spacing * self.random.uniform(0.8, 1.2)
            self.observe(self._snapshot())
            method = self.warned and self.warned.method
            if method != (self.changes or [None])[-1]:
                self.changes.append(method)

    @property
    def headroom(self):
        return self.outlook.headroom[self.resource] / GIB

    def _calls(self):
        for each in list(self._running):
            ended = each.ends if each.ends <= self.now else None
            kept = each.kept if ended else each.rise
            for process in each.processes:
                sizes = self.sizes[process], each.rise, kept, each.rise * len(each.processes)
                change = Change(*(int(size * GIB) for size in sizes))
                is_first = (process, each.method) not in self._called
                yield Call(process, each.method, each.began, ended, change, is_first=is_first)
                if ended:
                    self.sizes[process] += kept
                    self._called.add((process, each.method))
            if ended:
                self._running.remove(each)

    def _snapshot(self):
        calls = list(self._calls())
        sizes = {process: int(size * GIB) for process, size in self.sizes.items()}
        for call in calls:
            sizes[call.process] += 0 if call.ended else call.host.kept
        groups, counts = Counter(), Counter(process.group for process in sizes)
        for process, size in sizes.items():
            groups[process.group] += size
        used = sum(sizes.values())
        self.peak = max(self.peak, used / GIB)
        return Snapshot(
            time=self.now,
            hostname="gpu-7",
            scopes=[Scope("host", "gpu-7", "", "", used, used, LIMIT * GIB, THRESHOLD * GIB, 0, 0)],
            ended_scopes=[],
            groups=[Group(g, size, counts[g], 0, {}, None, {}) for g, size in groups.items()],
            processes=[
                ProcessUsage(p.labels, size, None, size, 0, self._info[p], {}, {}, None, p.key)
                for p, size in sizes.items()
            ],
            gpus=[],
            raylets=[],
            disks=[],
            event_counts=[],
            new_events=[],
            log_lag_bytes=0,
            log_read_bytes=0,
            collectors=[],
            blind_spots=[],
            memory_by_process=sizes,
            calls=calls,
        )


class GpuJob(PhasedJob):
    """The same, with the sizes as tensors on a card of 95 GiB. A process may also have a cache."""

    resource = Resource("gpu", CARD)

    def __init__(self, **options):
        super().__init__(**options)
        self.caches, self.retries = Counter(), Counter()

    def _snapshot(self):
        plain = super()._snapshot()
        allocators = {
            who: Allocator(size, size + int(self.caches[who] * GIB), retries=self.retries[who])
            for who, size in plain.memory_by_process.items()
        }
        groups = Counter()
        for who, allocator in allocators.items():
            groups[who.group] += allocator.reserved
        return replace(
            plain,
            scopes=[],
            gpus=[Gpu(CARD, "H100", "570", groups.total(), THRESHOLD * GIB)],
            groups=[g._replace(gpu_memory={CARD: groups[g.labels]}) for g in plain.groups],
            gpu_memory_by_process={who: {CARD: a.reserved} for who, a in allocators.items()},
            allocators={who: {CARD: allocator} for who, allocator in allocators.items()},
            calls=[call._replace(host=None, gpus={CARD: call.host}) for call in plain.calls],
        )
