"""Reads the parts of a process that can wait on its memory lock, and only when they may have
changed: its command line, its environment and its shared mappings."""

import contextlib
import time
from collections.abc import Container, Mapping

from ray_memory_exporter.ray.flags import RayletFlags, raylet_flags
from ray_memory_exporter.ray.programs import ENVIRONMENT, describe
from ray_memory_exporter.readings import Details, Process, ProcessKey, Segments
from ray_memory_exporter.sources.system import System

RAYLET_NAMES = ("raylet", "raylet.exe")
_SETTLED_AFTER_SECONDS = 2.0
_SHARED_STEP = 4 << 20
_SEGMENTS_LAST_SECONDS = 60.0
_SEGMENTS_BUDGET_SECONDS = 0.02


class Inspector:
    """`inspect` runs in a Probe. Others may look things up meanwhile, but not iterate."""

    def __init__(self, system: System) -> None:
        self._system = system
        self.details: dict[ProcessKey, Details] = {}
        self.segments: dict[ProcessKey, Segments] = {}
        self.raylet_flags: dict[ProcessKey, RayletFlags] = {}
        self._described_as: dict[ProcessKey, tuple[str, int] | None] = {}
        self._mapped_at: dict[ProcessKey, tuple[int, float]] = {}

    def inspect(self, processes: Mapping[int, Process], identified: Container[ProcessKey]) -> bool:
        """`identified` are the workers whose logs name them, so that their titles do not matter."""
        uptime = self._system.uptime()
        raylet_starts = [p.key[1] for p in processes.values() if p.name in RAYLET_NAMES]
        first_raylet = min(raylet_starts, default=float("inf"))
        to_map = []
        for process in processes.values():
            key = process.key
            described = self._described_as.get(key)
            if described is None or (
                described != (process.name, process.image) and key not in identified
            ):
                # Only what Ray may have started has its environment read.
                self._describe(process, with_environment=key[1] >= first_raylet)
                settled = uptime - key[1] > _SETTLED_AFTER_SECONDS
                self._described_as[key] = (process.name, process.image) if settled else None
            if process.shared >= _SHARED_STEP:
                shared, read_at = self._mapped_at.get(key, (0, 0.0))
                change = abs(process.shared - shared)
                if change >= _SHARED_STEP or uptime - read_at > _SEGMENTS_LAST_SECONDS:
                    to_map.append((change, process))
        self._map(to_map, uptime)
        if len(self._described_as) > len(processes):
            self._forget(self._described_as.keys() - {p.key for p in processes.values()})
        return True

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

    def _map(self, wanted: list[tuple[int, Process]], uptime: float) -> None:
        """Largest change first; what does not fit the budget waits for the next sweep."""
        until = time.thread_time() + _SEGMENTS_BUDGET_SECONDS
        for _, process in sorted(wanted, key=lambda item: item[0], reverse=True):
            self._mapped_at[process.key] = process.shared, uptime
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                self.segments[process.key] = self._system.segments(process.pid)
            if time.thread_time() > until:
                break

    def _forget(self, ended: set[ProcessKey]) -> None:
        for key in ended:
            del self._described_as[key]
            for table in (self.details, self.segments, self.raylet_flags, self._mapped_at):
                table.pop(key, None)
