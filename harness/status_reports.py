"""Status reports of made-up nodes, through the real history, forecast, notices and report."""

import json

from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.history.levels import levels
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.blind_spots import BlindSpot
from ray_memory_exporter.model.readings import Collector, Disk
from ray_memory_exporter.model.snapshot import (
    Gpu,
    GpuLabels,
    Group,
    GroupLabels,
    ProcessInfo,
    ProcessLabels,
    ProcessUsage,
    Raylet,
    Scope,
    Snapshot,
)
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.notices.tracker import NoticeTracker
from ray_memory_exporter.views.status_json import report

GIB = 1 << 30
NOW = 1_900_000_000
THRESHOLD = 95 * GIB
GPU = GpuLabels("0", "GPU-0")


def steady(gibibytes):
    return lambda ago: gibibytes


def climbing(gibibytes, per_hour):
    return lambda ago: gibibytes - per_hour * ago / 3600


class ReportedNode:
    """A node of 100 GiB, watched for `seconds`. Its actors have the pids from 100 on.

    `actors` is a list of (class, size). A size is GiB, as a function of the seconds before now.
    The first actor holds all that is used of a GPU of 100 GiB, and the disk has 100 GiB too.
    `events` maps seconds before now to what was logged then. `text` goes into every field that a
    user or a program can word.
    """

    def __init__(
        self, actors, seconds=1800, text="x", events=(), troubled=False, thresholds=None, **sizes
    ):
        self._actors, self._text, self._troubled = actors, text, troubled
        self._sizes = {"gpu": steady(50), "disk": steady(40), "spill": steady(1)} | sizes
        self._started, self._events = NOW - seconds - 3600, dict(events)
        self.history, self.notices = History(), NoticeBoard()
        forecaster = Forecaster(self.history, ForecastSettings())
        tracker = NoticeTracker(thresholds or LevelThresholds())
        for ago in range(seconds, -1, -15):
            self.snapshot = self._snapshot(ago)
            current = levels(self.snapshot)
            self.history.record(NOW - ago, current, self.snapshot.new_events)
            self.outlook = forecaster.update(NOW - ago, current)
            for notice in tracker.update(self.snapshot, current, self.outlook):
                self.notices.publish(notice)
        self.notices.set_standing(tracker.standing)
        self.notices.levels = tracker.levels

    def report(self, incidents=(), **detail):
        """As a client receives it."""
        past = self.history.past()
        made = report(self.snapshot, past, self.outlook, self.notices, incidents, **detail)
        return json.loads(json.dumps(made, allow_nan=False))

    def _process(self, pid, name, size, on_gpu, overflows):
        text, actor_id = self._text, f"{pid * 2654435761 % 2**32:08x}" * 4
        labels = ProcessLabels("host", text, "actor", name, "f" * 56, str(pid), actor_id)
        info, objects = ProcessInfo(text, text, text), {"spilled": pid % 2 * GIB}
        return ProcessUsage(
            labels, size, None, size, self._started, info, on_gpu, objects, overflows, (pid, 0.0)
        )

    def _snapshot(self, ago):
        text, now = self._text, NOW - ago
        gpu, disk, spill = (int(self._sizes[key](ago) * GIB) for key in ("gpu", "disk", "spill"))
        overflows = int(self._sizes.get("overflows", steady(3))(ago))
        processes, members = [], {}
        for pid, (name, size) in enumerate(self._actors, 100):
            on_gpu, logged = ({GPU: gpu}, overflows) if pid == 100 else ({}, 0)
            processes.append(self._process(pid, name, int(size(ago) * GIB), on_gpu, logged))
            members.setdefault(GroupLabels(*processes[-1].labels[:4]), []).append(processes[-1])
        groups = [
            Group(
                labels,
                sum(process.memory for process in each),
                len(each),
                self._started,
                each[0].gpu_memory,
                each[0].token_overflows,
                {},
            )
            for labels, each in members.items()
        ]
        used = sum(group.memory for group in groups)
        return Snapshot(
            time=now,
            hostname=text,
            scopes=[Scope("host", text, "", "", used, used, 100 * GIB, THRESHOLD, 0, 0)],
            ended_scopes=[],
            groups=groups,
            processes=processes,
            gpus=[Gpu(GPU, text, text, gpu, 100 * GIB)],
            raylets=[Raylet("host", text, "f" * 56, True, GIB, 4 * GIB, {text: spill})],
            disks=[Disk(text, 100 * GIB - disk, 100 * GIB, 0.95, ((text, "spill"),))],
            event_counts=[],
            new_events=self._events.get(ago, []),
            log_lag_bytes=0,
            log_read_bytes=0,
            collectors=[Collector("logs", True, 0, now)],
            blind_spots=[BlindSpot("gpu", "timeout", text, text, self._troubled)],
            boot_time=self._started,
            memory_by_process={each.identity: each.memory for each in processes},
            gpu_memory_by_process={each.identity: each.gpu_memory for each in processes[:1]},
        )
