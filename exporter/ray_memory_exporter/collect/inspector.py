"""Reads the parts of a process that can wait on its memory lock, and only when they may have
changed: its command line, its environment and its shared mappings."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.readings import Details, Process, ProcessKey, Segments, Worker
from ray_memory_exporter.ray.flags import RayletFlags, raylet_flags
from ray_memory_exporter.ray.programs import ENVIRONMENT, describe
from ray_memory_exporter.sources.probe import Probe
from ray_memory_exporter.sources.system import System
from ray_memory_exporter.support.clock import Clock

RAYLET_NAMES = ("raylet", "raylet.exe")
MAX_STUCK = 16
_WHAT = "a process's command line or mappings"
_SETTLED_AFTER_SECONDS = 2.0
_SHARED_STEP = 4 << 20
_SEGMENTS_LAST_SECONDS = 60.0
_SEGMENTS_BUDGET_SECONDS = 0.02


@dataclass
class _Pass:
    """One run over the processes that may have changed."""

    uptime: float = 0.0
    first_raylet: float = math.inf  # its start
    to_describe: list[Process] = field(default_factory=list)
    to_map: list[tuple[int, Process]] = field(default_factory=list)  # with the size of its change
    reading: ProcessKey | None = None
    abandoned: bool = False


class Inspector:
    """Its tables are filled on a probe's thread: others may look things up, but not iterate."""

    def __init__(self, system: System, clock: Clock) -> None:
        self._clock = clock
        self._system = system
        self.details: dict[ProcessKey, Details] = {}
        self.segments: dict[ProcessKey, Segments] = {}
        self.raylet_flags: dict[ProcessKey, RayletFlags] = {}
        self._described_as: dict[ProcessKey, tuple[str, int] | None] = {}
        self._mapped_at: dict[ProcessKey, tuple[int, float]] = {}
        self._probe: Probe[None] = Probe(_WHAT, self._clock)
        self._pass = _Pass()
        self._stuck: dict[ProcessKey, Probe[None]] = {}

    @property
    def problem(self) -> Blind | None:
        stuck = (
            Blind("timeout", f"process {pid}'s command line or mappings") for pid, _ in self._stuck
        )
        return next(stuck, self._probe.problem)

    def start(
        self, processes: Mapping[int, Process], workers: Mapping[ProcessKey, Worker]
    ) -> Probe[None]:
        """Starts to read what may have changed. A wedged process is left behind with its thread."""
        self._stuck = {key: probe for key, probe in self._stuck.items() if probe.busy}
        key = self._pass.reading
        if key and self._probe.is_overdue and len(self._stuck) < MAX_STUCK:
            self._pass.abandoned = True
            self._stuck, self._probe = {**self._stuck, key: self._probe}, Probe(_WHAT, self._clock)
        if self._probe.busy:
            return self._probe
        if len(self._described_as) > len(processes):
            self._forget(set(self._described_as) - {p.key for p in processes.values()})
        work = self._find_work(processes, workers)
        if work.to_describe or work.to_map or self._probe.problem:
            self._pass = work
            self._probe.start(partial(self._inspect, work))
        return self._probe

    def _find_work(
        self, processes: Mapping[int, Process], workers: Mapping[ProcessKey, Worker]
    ) -> _Pass:
        work, stuck = _Pass(self._system.uptime()), self._stuck
        for process in processes.values():
            key = process.key
            if process.name in RAYLET_NAMES:
                work.first_raylet = min(work.first_raylet, process.started)
            if stuck and key in stuck:
                continue
            described = self._described_as.get(key)
            # Once its logs name an actor, its ever-changing title no longer matters.
            if described is None or (
                described != (process.name, process.image)
                and not (key in workers and workers[key].role == "actor")
            ):
                work.to_describe.append(process)
            if process.shared >= _SHARED_STEP:
                shared, read_at = self._mapped_at.get(key, (0, 0.0))
                change = abs(process.shared - shared)
                if change >= _SHARED_STEP or work.uptime - read_at > _SEGMENTS_LAST_SECONDS:
                    work.to_map.append((change, process))
        return work

    def _inspect(self, this: _Pass) -> None:
        for process in sorted(this.to_describe, key=lambda each: each.name not in RAYLET_NAMES):
            key = this.reading = process.key
            # Only what Ray may have started has its environment read.
            self._describe(process, with_environment=process.started >= this.first_raylet)
            settled = this.uptime - process.started > _SETTLED_AFTER_SECONDS
            self._described_as[key] = (process.name, process.image) if settled else None
            if this.abandoned:
                return
        self._map(this)

    def _describe(self, process: Process, with_environment: bool) -> None:
        command, environment = [], {}
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            command = self._system.command(process.pid)
            if with_environment:
                environment = self._system.environment(process.pid, ENVIRONMENT)
        if any(command) or process.key not in self.details:  # A dying process has none.
            self.details[process.key] = describe(process.name, command, environment)
        if process.name in RAYLET_NAMES and (flags := raylet_flags(command)):
            self.raylet_flags[process.key] = flags

    def _map(self, this: _Pass) -> None:
        """Reads shared mappings, the largest change first, until the sweep's budget is used up."""
        until = self._clock.thread_cpu() + _SEGMENTS_BUDGET_SECONDS
        for _, process in sorted(this.to_map, key=lambda item: item[0], reverse=True):
            this.reading = process.key
            self._mapped_at[process.key] = process.shared, this.uptime
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                self.segments[process.key] = self._system.segments(process.pid)
            if this.abandoned or self._clock.thread_cpu() > until:
                break

    def _forget(self, ended: set[ProcessKey]) -> None:
        for key in ended:
            del self._described_as[key]
            for table in (self.details, self.segments, self.raylet_flags, self._mapped_at):
                table.pop(key, None)
