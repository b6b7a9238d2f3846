"""Keeps the bulletin of each process that uses a GPU, until it has been read after its end."""

import contextlib
import os
from collections.abc import Iterable, Mapping

from ray_memory_exporter.agent.gpu_layout import BULLETIN
from ray_memory_exporter.model.gpu_readings import GpuProcess
from ray_memory_exporter.model.readings import GpuReading, Process, ProcessKey
from ray_memory_exporter.sources import bulletin
from ray_memory_exporter.sources.gpu_bulletins import GpuBulletin, Inbox
from ray_memory_exporter.support.clock import Clock

_MOST_PROCESSES = 256
_SETTLING_SECONDS = 8.0  # by when attribution has settled a failure that the agent left open
_LONGEST_PAUSE_SECONDS = 60.0


class AllocatorWatch:
    def __init__(self, procfs: str, clock: Clock) -> None:
        self._procfs, self._clock, self._started = procfs, clock, clock.now()
        self._inbox = None
        with contextlib.suppress(OSError):  # Then only those that the driver lists are found.
            self._inbox = Inbox()
        self._bulletins: dict[int, GpuBulletin] = {}
        self._keys: dict[int, ProcessKey] = {}
        self._searches: dict[ProcessKey, tuple[float, float]] = {}  # the first, and the next
        self._reserved: list[int] = []

    @property
    def is_eventful(self) -> bool:
        """Whether an allocation has failed and is not yet reported, or a process has come."""
        recent = self._clock.now() - _SETTLING_SECONDS
        for each in self._bulletins.values():
            each.refresh()
            if each.has_new_failure or any(time > recent for time in each.unsettled.values()):
                return True
        return bool(self._inbox and self._inbox.arrivals)

    def has_moved(self) -> bool:
        """Whether the driver's figures from before the last call no longer fit the allocators'."""
        for each in self._bulletins.values():
            each.refresh()
        before = self._reserved
        self._reserved = [
            a.reserved for b in self._bulletins.values() for a in b.allocators.values()
        ]
        return self._reserved != before or bool(self._inbox and self._inbox.arrivals)

    def read(
        self, processes: Mapping[int, Process], gpus: Iterable[GpuReading]
    ) -> list[GpuProcess]:
        while self._inbox and self._inbox.arrivals:
            self._add(*self._inbox.arrivals.popleft())
        self._search(processes[pid] for gpu in gpus for pid in gpu.by_pid if pid in processes)
        found = []
        for pid, each in list(self._bulletins.items()):
            if process := processes.get(pid):  # One that has exited is listed, with no memory.
                is_same = self._keys.setdefault(pid, process.key) == process.key
                is_alive = is_same and process.anonymous > 0
            else:  # It may have started during the sweep.
                is_alive = os.path.exists(f"{self._procfs}/{pid}")
            found.append(each.read(pid, is_alive))
            if not is_alive:
                del self._bulletins[pid]
                self._keys.pop(pid, None)
        return found

    def _add(self, pid: int, opened: bulletin.Bulletin) -> None:
        if pid not in self._bulletins and len(self._bulletins) < _MOST_PROCESSES:
            self._bulletins[pid] = GpuBulletin(opened, self._started)

    def _search(self, processes: Iterable[Process]) -> None:
        """Looks for the bulletins of processes that could not hand theirs to the inbox."""
        now, before = self._clock.monotonic(), self._searches
        self._searches = {}
        for process in (each for each in processes if each.pid not in self._bulletins):
            first, due = before.get(process.key, (now, now))
            if now >= due:
                due = now + min(now - first, _LONGEST_PAUSE_SECONDS)
                path = bulletin.find(self._procfs, process.pid, BULLETIN)
                if opened := path and bulletin.open_bulletin(path, BULLETIN):
                    self._add(process.pid, opened)
            self._searches[process.key] = first, due
