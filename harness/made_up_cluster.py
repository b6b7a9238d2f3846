"""A job on made-up nodes. From their readings on, all is real, and updates travel as text."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from harness.clock import FakeClock
from harness.made_up_node import GIB, RAYLET, Node
from ray_memory_exporter.deaths import incident_file
from ray_memory_exporter.deaths.recorder import Recorder
from ray_memory_exporter.explain.from_log import read_output
from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.history.levels import levels
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.readings import (
    Details,
    EventReading,
    JobReading,
    KilledWorker,
    ScopeReading,
)
from ray_memory_exporter.monitor import Moment
from ray_memory_exporter.notices.announcer import Announcer
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.run.node_update import Journal, decode, encode
from ray_memory_exporter.run.report import VERSION, Report
from ray_memory_exporter.run.whole_job import WholeJob

STEP_SECONDS = 5


class WatchedNode:
    """A node with its watcher. Its clock is `ahead` of the submitter's."""

    def __init__(self, name, now, limit=100 * GIB, ahead=0.0):
        self.name, self.limit, self.readings = name, limit, Node()
        self.readings.now = now + ahead - 1e9
        self.readings.raylets = [replace(self.readings.raylets[0], node_id=f"{name}-id")]
        self.readings.details[self.readings.raylets[0].key] = Details("raylet", "raylet", "s")
        self.readings.change(RAYLET, anonymous=GIB // 10)
        self.growth, self._events, self._used = {}, [], []  # bytes a second, by pid
        self._clock, self._history = FakeClock(), History()
        self._clock.now = lambda: self.readings.now + 1e9
        self._forecaster = Forecaster(self._history, ForecastSettings(), (), ())
        self.notices = NoticeBoard()
        announcer = Announcer(self.notices, LevelThresholds())
        self.recorder = Recorder(self._history.past, lambda n, _: f"/far/{n}", True, self._clock)
        self.recorder.subscribe(announcer.hear)
        self._listeners = [lambda m: self.recorder.observe(m[0]), lambda m: announcer.observe(*m)]
        self.monitor = SimpleNamespace(subscribe=self._listeners.append, history=self._history)
        self.journal = Journal(self, Report(VERSION, []), clock=self._clock)

    def actor(self, pid, size, name="Worker", rank=None, growth=0, role="actor"):
        details = Details("python", rank="" if rank is None else str(rank))
        self.readings.worker(pid, int(size), name, role, details=details)
        self.growth[pid] = growth

    def lose(self, pid, event="worker_crash"):
        """Its process ends, and the next sweep has that event."""
        size = self.readings.processes[pid].anonymous
        killed = (KilledWorker(pid, "", size),) if event == "ray_oom_kill" else ()
        origin = {"node_id": f"{self.name}-id", "pids": (pid,), "killed": killed}
        self._events.append(EventReading(event, 1, "host", "s", **origin))
        self.readings.end(pid)
        del self.growth[pid]

    def log(self, event, pid):
        """The next sweep finds that error in the log of this worker or driver."""
        worker = self.readings.workers[self.readings.processes[pid].key]
        self._events.append(EventReading(event, 1, "host", "s", worker, "", f"{self.name}-id"))

    def sweep(self, seconds):
        node = self.readings
        for pid, rate in self.growth.items():
            node.change(pid, anonymous=int(node.processes[pid].anonymous + rate * seconds))
        self._used.append(sum(each.anonymous for each in node.processes.values()))
        peak = max(self._used[-30 // seconds :])
        node.scopes = [ScopeReading("host", self._used[-1], peak, self.limit)]
        own = {each.key for each in node.processes.values() if each.pid != RAYLET}
        job, events, self._events = JobReading("train.py", None, own, [], {"s"}), self._events, []
        self._clock.advance(seconds)
        snapshot = node.snapshot(seconds, job=job, events=events, hostname=self.name)
        self._history.record(snapshot.time, now := levels(snapshot), snapshot.new_events)
        moment = Moment(snapshot, self._forecaster.update(snapshot.time, now))
        for listener in self._listeners:
            listener(moment)


class Cluster:
    """`said` has what the submitter says, and `files` the incidents that it keeps."""

    def __init__(self):
        self.now, self.nodes, self.said, self.files = 1.9e9, {}, [], {}
        self._started = self.now
        self.job = WholeJob(Report(VERSION, [], "train.py"), self._keep)
        self.job.notices.subscribe(self.said.append)

    def _keep(self, name, facts):
        self.files[f"/here/{name}"] = incident_file.encode(facts)
        return f"/here/{name}"

    def add(self, name, **options):
        self.nodes[name] = WatchedNode(name, self.now, **options)
        return self.nodes[name]

    def run(self, seconds):
        for _ in range(seconds // STEP_SECONDS):
            self.now += STEP_SECONDS
            for node in self.nodes.values():
                node.sweep(STEP_SECONDS)
                self._send(node)
            self.job.tick(self.now)

    def _send(self, node, death=None):
        self.job.update(node.name, decode(encode(node.journal.update(death))), self.now + 0.3)

    def vanish(self, name, reason, noticed_after=20):
        del self.nodes[name]
        self.run(noticed_after)
        self.job.node_died(f"{name}-id", name, reason, self.now)

    def fail(self, output=""):
        """Ends the job with status 1, and returns its first death."""
        read = partial(read_output, output.encode())
        for node in self.nodes.values():
            self._send(node, node.recorder.finish(1, 0, read))
        return self.job.first_death(1, read, self.now)

    def report(self, exit_status=0):
        return self.job.report(self._started, self.now, exit_status)
