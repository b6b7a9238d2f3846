"""One sweep of the node: every source in turn, none waited for beyond its share of a scrape."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ray_memory_exporter.collect.allocators import AllocatorWatch
from ray_memory_exporter.collect.calls.watch import CallWatch
from ray_memory_exporter.collect.forks import Forks
from ray_memory_exporter.collect.inspector import Inspector
from ray_memory_exporter.collect.job import JobWatch
from ray_memory_exporter.collect.logs import Logs
from ray_memory_exporter.collect.outputs import Outputs
from ray_memory_exporter.collect.raylet import MAX_AGE_SECONDS, RayletWatch
from ray_memory_exporter.collect.raylets import Raylets
from ray_memory_exporter.collect.scopes import Scopes
from ray_memory_exporter.model.blind_spots import COLLECTORS, Blind
from ray_memory_exporter.model.collect_settings import CollectSettings
from ray_memory_exporter.model.events import FAILURES
from ray_memory_exporter.model.readings import (
    HOST,
    Collector,
    EventReading,
    Process,
    ProcessKey,
    Readings,
    Worker,
)
from ray_memory_exporter.ray.api import Question
from ray_memory_exporter.ray.worker_index import SweptProcesses
from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.sources.nvml import Gpus, Nvml
from ray_memory_exporter.sources.probe import Probe
from ray_memory_exporter.sources.system import System, host_name
from ray_memory_exporter.support.clock import SYSTEM_CLOCK, Clock


class Pace(NamedTuple):
    """How many seconds a sweep waits, and how old a reading it accepts in place of a new one."""

    patience: float  # with one call
    last_patience: float  # with the calls that nothing else depends on
    total: float  # with all of a sweep's calls
    reuse_local: float  # GPU and disk readings up to this old will do
    reuse_http: float  # likewise Ray's answers, which cost Ray's agent too
    reuse_raylet: float = 0.0  # likewise a raylet's limit, settings and store


SCRAPE = Pace(patience=0.5, last_patience=0.9, total=1.2, reuse_local=0.0, reuse_http=0.0)
BACKGROUND = Pace(patience=0.3, last_patience=0.3, total=0.5, reuse_local=10.0, reuse_http=60.0)
# For a node on which nothing has happened, between two scrapes at the usual 15 s.
QUIET = BACKGROUND._replace(reuse_local=14.0, reuse_raylet=14.0)
# Under `run`, whose report wants the peaks of the GPUs and of the object store too.
WATCHFUL = BACKGROUND._replace(reuse_local=2.0, reuse_http=15.0)
ONCE = Pace(patience=6.0, last_patience=6.0, total=12.0, reuse_local=0.0, reuse_http=0.0)

_MAX_PENDING_EVENTS = 1000


def local_system(settings: CollectSettings) -> System:
    if sys.platform == "linux":
        from ray_memory_exporter.sources.procfs import Procfs

        return Procfs(settings.procfs)
    if sys.platform == "win32":
        import ctypes

        from ray_memory_exporter.sources.windows import Windows

        return Windows(ctypes.windll)
    from ray_memory_exporter.sources.portable import Portable

    return Portable()


class Node:
    """Every source on the node. Only one thread may use it, except where a method says so."""

    def __init__(
        self, settings: CollectSettings, system: System, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self._settings, self._system, self._clock = settings, system, clock
        self._hostname = host_name()
        self._events: deque[EventReading] = deque()
        self._inspector = Inspector(system, clock)
        self._forks = Forks(system, clock)
        self._raylets = Raylets(system, settings, clock)
        self._outputs = Outputs(system, settings.procfs, self._events, clock)
        self._scopes = Scopes(
            system, self._events, settings.job.kernel_kills if settings.job else None
        )
        self._logs = Logs(settings, system.uptime(), self._events, clock)
        self._nvml = Nvml(system.sees_host_pids(), settings.sysfs, clock, self._host_memory)
        self._gpus: Probe[Gpus] = Probe("NVML", clock, max_age=MAX_AGE_SECONDS)
        has_agents = sys.platform == "linux" and "gpu" in settings.collectors
        self._allocators = AllocatorWatch(settings.procfs, clock) if has_agents else None
        self._no_raylet: Probe[Blind] = Probe("the list of sockets", clock)
        self._workers: Mapping[ProcessKey, Worker] = {}
        self._job = settings.job and JobWatch(settings.job, settings.procfs)
        self.calls = CallWatch(settings, system, clock, self._scopes.sample_extremes)
        self._has_seen_raylet = False
        self._last_success: dict[str, float] = {}
        self._scopes.sample()

    def tick(self) -> None:
        """Does each second's work: samples the scopes, and reads the logs that have changed."""
        self._scopes.sample()
        self.calls.tick()
        self._logs.start_between_sweeps()
        self._outputs.tick()
        # Where NVML is slower than a scrape can wait, a recent answer is kept ready.
        if self._gpus.value and self._gpus.value.devices and self._gpus.duration > SCRAPE.patience:
            self._gpus.start(self._nvml.read, self._gpus.duration)

    @property
    def is_eventful(self) -> bool:
        """Whether a sweep now would see something that the next scrape could miss."""
        events = self._events.copy()
        urgent = any(each.count and each.event in FAILURES for each in events)
        urgent = urgent or bool(self._allocators and self._allocators.is_eventful)
        return urgent or len(events) > _MAX_PENDING_EVENTS or self._scopes.left_its_range()

    def usage_now(self, scope: str) -> int | None:
        """Reads a scope's usage afresh. Any thread may call this and `log_folder`."""
        return self._scopes.usage_now(scope)

    def log_folder(self, ray_session: str) -> Folder | None:
        notes = (each.notes for each in self._raylets.all if each.flags.ray_session == ray_session)
        return next((each.folder for each in notes if each), None)

    def sweep(self, pace: Pace) -> Readings:
        started, enabled = self._clock.monotonic(), self._settings.collectors
        wait = partial(_wait, started + pace.total, pace.patience)
        slow: list[Probe[Any]] = []
        if "gpu" in enabled:
            is_moving = (self._allocators and self._allocators.has_moved()) or self._nvml.is_moving
            self._gpus.start(self._nvml.read, 0.0 if is_moving else pace.reuse_local)
            slow.append(self._gpus)

        table_problem = None
        try:
            processes = self._system.processes()
        except OSError as error:
            processes, table_problem = {}, Blind.reading("the process table", error)
        boot_time = self._system.boot_time()
        table_seconds = self._clock.monotonic() - started
        if not table_problem:
            wait([self._inspector.start(processes, self._workers)])
            self._raylets.discover(processes, self._inspector.raylet_flags)
            wait(self._start_locating(processes, pace.reuse_raylet))
            self._scopes.assign(*self._raylets.settle())
        sampled = self._clock.monotonic()
        self._scopes.sample()
        durations = {"processes": table_seconds, "memory": self._clock.monotonic() - sampled}

        if not table_problem:
            wait(self._logs.probes)  # a poll from between sweeps, which knows of no new process
            swept = SweptProcesses(self._system, processes, self._inspector.details, boot_time)
            self._logs.start(self._raylets.all, swept)
            if "disk" in enabled:
                for watch in self._raylets.live:
                    slow += watch.start_measuring_disks(pace.reuse_local)
            wait(self._logs.probes)
            self._workers = self._logs.workers()
            if "disk" in enabled:
                wait(self._outputs.probes)  # a look from between sweeps
                self._outputs.start(self._raylets.all, processes, self._workers, pace.reuse_local)
                slow += self._outputs.probes
            if "owned_objects" in enabled:
                for watch in self._raylets.live:
                    slow.append(
                        watch.start_asking(self._question(watch, processes), pace.reuse_http)
                    )
            self._forks.start(processes)
            slow.append(self._forks.probe)
            self._has_seen_raylet = self._has_seen_raylet or bool(self._raylets.all)
            if not self._has_seen_raylet:
                self._no_raylet.start(self._system.why_no_raylet, 10)
                slow.append(self._no_raylet)
        _wait(started + pace.total, pace.last_patience, slow)
        return self._readings(processes, boot_time, table_problem, durations)

    def _host_memory(self) -> tuple[int, int]:
        return self._scopes.usage_now(HOST) or 0, self._scopes.host_limit or 0

    def _of_cluster(
        self, processes: Iterable[Process], program: str, watch: RayletWatch
    ) -> list[Process]:
        details, raylet = self._inspector.details.get, watch.process
        return [
            process
            for process in processes
            if (found := details(process.key))
            and found.ray_program == program
            and found.ray_session == watch.flags.ray_session
            and process.user.uid == raylet.user.uid
            and process.pid_namespace == raylet.pid_namespace
        ]

    def _start_locating(self, processes: Mapping[int, Process], reuse: float) -> list[Probe[Any]]:
        servers = [each for each in processes.values() if each.name.startswith("gcs_server")]
        probes = []
        for watch in self._raylets.all:
            gcs = next(iter(self._of_cluster(servers, "gcs_server", watch)), None)
            probes += watch.start_locating(gcs, self._scopes.host_limit or sys.maxsize, reuse)
        return probes

    def _question(self, watch: RayletWatch, processes: Mapping[int, Process]) -> Question:
        raylet, workers = watch.process, self._workers
        mine = [worker for worker in workers.values() if worker.raylet == raylet.key]
        rest = [p for p in processes.values() if p.key not in workers]
        rest += [
            processes[key[0]]
            for key, worker in workers.items()
            if worker.role == "driver" and key[0] in processes
        ]
        agents = [p.pid for p in rest if p.parent == raylet.pid][:16]
        dashboards = [p.pid for p in self._of_cluster(rest, "dashboard", watch)][:16]
        root = (watch.placement and watch.placement.root) or "/"
        return Question(raylet, watch.node_id, root, agents, dashboards, mine)

    def _learn_from(self, events: Iterable[EventReading]) -> None:
        """Takes the peak from a kill message, and Ray's threshold from a disk warning."""
        for event in events:
            for watch in self._raylets.all if event.values and not event.worker else ():
                origin = watch.flags.ray_session, watch.node_id
                if watch.placement and origin == (event.ray_session, event.node_id):
                    if used := event.values.get("used_bytes"):
                        self._scopes.note_peak(watch.watched_scope(), int(used))
                    ratio = event.values.get("threshold_ratio", 0)
                    if event.event == "disk_full_warning" and 0 < ratio <= 1:
                        watch.logged_disk_threshold = round(ratio, 8)

    def _readings(
        self,
        processes: Mapping[int, Process],
        boot_time: float,
        table_problem: Blind | None,
        durations: dict[str, float],
    ) -> Readings:
        events = [self._events.popleft() for _ in range(len(self._events))]
        self._learn_from(events)
        living, segments = (w.process.pid for w in self._raylets.live), self._inspector.segments
        overlaps, calls = self._forks.overlaps, []
        if processes:
            calls = self.calls.read(processes, self._workers, living, segments, overlaps)
        gpus = self._gpus.value or Gpus([], [])
        if any(g.is_host_memory and g.capacity == self._scopes.host_limit for g in gpus.devices):
            self._scopes.has_gpu_without_memory = True
        scopes = self._scopes.read()
        limits = {scope.name: scope.limit for scope in scopes}
        disks, spilled = self._raylets.disks(self._outputs.disks())
        raylets = []
        for watch in self._raylets.to_publish:
            reading = watch.reading(limits, spilled.get(watch.process.key, {}))
            if reading.logs_readable and not self._logs.has_read(watch):
                reading = replace(reading, logs_readable=None)
            raylets.append(reading)
        found = (("processes", table_problem), *self._problems(limits, gpus))
        enabled, now = self._settings.collectors, self._clock.now()
        spots = list(dict.fromkeys(p.spot(name) for name, p in found if p and name in enabled))
        durations |= self._durations()
        collectors = []
        for name in (each for each in COLLECTORS if each in enabled):
            success = not any(spot.failure and spot.collector == name for spot in spots)
            if success:
                self._last_success[name] = now
            collectors.append(
                Collector(name, success, durations[name], self._last_success.get(name))
            )
        return Readings(
            time=now,
            uptime=self._system.uptime(),
            boot_time=boot_time,
            hostname=self._hostname,
            processes=processes,
            details=self._inspector.details,
            segments=segments,
            overlaps=overlaps,
            workers=self._workers,
            raylets=raylets,
            scopes=scopes,
            gpus=gpus.devices,
            gpu_processes=self._allocators.read(processes, gpus.devices)
            if self._allocators
            else (),
            disks=disks,
            events=events,
            log_file_groups=[each.group for each in self._settings.file.log_files],
            log_lag_bytes=self._logs.lag,
            log_read_bytes=self._logs.bytes_read,
            collectors=collectors,
            blind_spots=spots,
            calls=calls,
            job=self._job.read(processes, self._workers, self._inspector.details, raylets)
            if self._job
            else None,
        )

    def _problems(
        self, limits: Mapping[str, int], gpus: Gpus
    ) -> Iterator[tuple[str, Blind | None]]:
        yield from (("memory", problem) for problem in self._scopes.problems)
        yield "processes", self._inspector.problem
        yield "processes", self._forks.probe.problem
        yield "processes", self.calls.problem
        yield "processes", self._raylets.problem
        running = [watch for watch in self._raylets.all if watch.ended_at is None]
        if not running:
            yield (
                "processes",
                Blind("no_raylet") if self._has_seen_raylet else self._no_raylet.value,
            )
        yield from (("gpu", problem) for problem in (self._gpus.problem, *gpus.problems))
        yield from (("logs", problem) for problem in self._logs.problems())
        yield from (("disk", problem) for problem in self._outputs.problems())
        for watch in running:
            yield from watch.problems(limits)

    def _durations(self) -> dict[str, float]:
        live = self._raylets.live
        probes: dict[str, list[Probe[Any]]] = {
            "gpu": [self._gpus],
            "logs": self._logs.probes,
            "object_store": [watch.reading_log for watch in live],
            "owned_objects": [watch.asking for watch in live],
            "disk": [
                p for watch in live for each in watch.directories.values() for p in each.probes
            ],
        }
        return {name: sum(each.duration for each in own) for name, own in probes.items()}


def _wait(until: float, patience: float, probes: Iterable[Probe[Any]]) -> None:
    for probe in probes:
        probe.wait(until, patience)
