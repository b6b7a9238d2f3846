"""A made-up node through all that a running exporter does with its readings."""

import json
from dataclasses import replace
from types import SimpleNamespace

from harness.made_up_node import GIB, Node
from ray_memory_exporter.attribution.assembler import Assembler
from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.history.levels import levels
from ray_memory_exporter.history.series import Past
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.readings import Details, EventReading, GpuReading, Worker
from ray_memory_exporter.model.snapshot import Identity
from ray_memory_exporter.monitor import Moment
from ray_memory_exporter.notices.announcer import Announcer
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.views.status import Status

MIB = 1 << 20


def actor_id(pid):
    return f"{pid * 2654435761 % 2**32:08x}" * 3 + "01000000"


class WatchedNode(Node):
    """Each of `memory`, `gpu`, `spilled` and `overflows` maps pids to functions of the seconds
    since the first sweep. The last gives the overflows so far."""

    def __init__(self, max_processes=250):
        super().__init__(max_processes)
        self.memory, self.gpu, self.spilled, self.overflows = {}, {}, {}, {}
        self.names, self.incidents, self.seconds = {}, [], 0
        self._cap, self._logged = max_processes, {}
        self._begin(Past())

    def _begin(self, past):
        self.history, self.notices = History(past), NoticeBoard()
        self._forecaster = Forecaster(self.history, ForecastSettings())
        self._announcer = Announcer(self.notices, LevelThresholds())
        self._monitor = SimpleNamespace(history=self.history, latest=None)
        store = SimpleNamespace(listing=lambda: self.incidents)
        self.status = Status(self._monitor, self.notices, store, None)

    def restart(self):
        """The exporter's. Only its history is left."""
        self._assembler = Assembler(self._cap, ["token_overflow"])
        self._begin(self.history.past())
        return self

    def actor(self, pid, actor_class="Env", size=10 * MIB, name="", rank=""):
        key = self.start(pid, self.raylets[0].ray_pid, size, details=Details("", rank=rank)).key
        ids = actor_class, actor_id(pid), "01000000"
        self.workers[key] = Worker(f"w{pid}", "actor", pid, self.raylets[0].key, *ids)
        self.names[actor_id(pid)] = name
        return pid

    def watch(self, seconds=0, every=5, events=(), **readings):
        for _ in range(max(1, seconds // every)):
            self._sweep(every, events, readings)
            self.seconds += every
            events = ()
        return self

    def _sweep(self, after, events, more):
        def now(functions):
            return {
                pid: int(f(self.seconds)) for pid, f in functions.items() if pid in self.processes
            }

        for pid, size in now(self.memory).items():
            self.change(pid, anonymous=size)
        used = GIB + sum(each.anonymous for each in self.processes.values())
        self.scopes[0] = replace(self.scopes[0], used=used, peak=used)
        spilled, on_gpu, logged = now(self.spilled), now(self.gpu), now(self.overflows)
        self.raylets[0] = replace(
            self.raylets[0],
            store_used=GIB // 2,
            store_capacity=GIB,
            spill_bytes={"sda": sum(spilled.values())},
            owned_objects={f"w{pid}": {"spilled": size} for pid, size in spilled.items()},
            actor_names=self.names,
        )
        events = list(events)
        for pid, total in logged.items():
            if new := total - self._logged.get(pid, 0):
                worker = self.workers[self.processes[pid].key]
                events.append(EventReading("token_overflow", new, "host", "s", worker, node_id="n"))
        self._logged = logged
        gpu = GpuReading("0", "GPU-0", "H100", "570", sum(on_gpu.values()), 80 * GIB, on_gpu)
        growth = self.moment.outlook.growth if self.moment else ()
        growing = {who.key for _, who in growth if isinstance(who, Identity)}
        snapshot = self.snapshot(after, growing, events=events, gpus=[gpu] * bool(on_gpu), **more)
        self.history.record(snapshot.time, current := levels(snapshot), snapshot.new_events)
        self._monitor.latest = Moment(snapshot, self._forecaster.update(snapshot.time, current))
        self._announcer.observe(*self.moment)

    @property
    def moment(self):
        return self._monitor.latest

    def report(self, detail="whole", brief=False):
        """As a client receives it."""
        made = self.status.report(self.moment, "brief" if brief else detail)
        return json.loads(json.dumps(made, allow_nan=False))

    def found(self, find="", sort="growth", rows=100, ascending=None):
        """Takes the parameters of /processes.json."""
        return self.status.found(self.moment, find, sort, ascending is not None, int(rows))


def crowded_node(workers=300):
    """Of more workers than have a series, the smallest four stand out: pid 7 has logged 500
    overflows and stopped, 8 logs 30 a minute, 5 owns 9 GiB of spill, and 6 owns less but grows."""
    node = WatchedNode()
    for pid in range(1000, 1000 + workers):
        node.actor(pid, "RolloutWorker")
    for pid in (5, 6, 7, 8):
        node.actor(pid, "RolloutWorker", MIB)
    node.overflows = {7: lambda s: 500 * (s >= 20), 8: lambda s: s / 2}
    node.spilled = {5: lambda s: 9 * GIB, 6: lambda s: GIB + s * 30 * MIB / 60}
    for rank in range(5):  # The smallest holder of the GPU is the one that grows.
        node.gpu[node.actor(20 + rank, "Trainer", GIB, rank=str(rank))] = lambda s: 15 * GIB
    node.gpu[24] = lambda s: GIB + s * MIB
    return node.watch(180)
