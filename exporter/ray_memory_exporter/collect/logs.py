"""The log folders of all raylets, and the config's own files."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ray_memory_exporter.collect.raylet import RayletWatch
from ray_memory_exporter.logs.extra_files import ExtraFiles
from ray_memory_exporter.logs.scanner import Scanner
from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.collect_settings import AbsolutePath, CollectSettings, LogFile
from ray_memory_exporter.model.readings import JOB_OUTPUT, EventReading, ProcessKey, Worker
from ray_memory_exporter.ray.log_folder import FolderReading, LogFolder
from ray_memory_exporter.ray.worker_index import LoggingRaylet, SweptProcesses
from ray_memory_exporter.sources.probe import Probe
from ray_memory_exporter.support.clock import Clock

_DEADLINE = 10.0  # The first look at a folder of a hundred thousand files takes seconds.


class _Watched:
    def __init__(self, folder: LogFolder, clock: Clock) -> None:
        self.folder = folder
        self.probe: Probe[FolderReading] = Probe(folder.folder.path, clock, _DEADLINE)
        self.writers: list[LoggingRaylet] = []
        self.swept: SweptProcesses | None = None
        self.last = FolderReading()
        self.knows_every_process = False

    def poll(self, swept: SweptProcesses | None) -> FolderReading:
        self.last = self.folder.poll(self.writers, swept)
        if swept and swept is self.swept:
            self.knows_every_process = True
        return self.last


class Logs:
    def __init__(
        self, settings: CollectSettings, started: float, events: deque[EventReading], clock: Clock
    ) -> None:
        self._started, self._events, self._clock = started, events, clock
        self._scanner = (
            Scanner(settings.file.patterns, clock) if "logs" in settings.collectors else None
        )
        self._folders: dict[tuple[int, int], _Watched] = {}
        self._extra_probe: Probe[list[Blind]] = Probe("the config's log_files", clock, _DEADLINE)
        self._extra: ExtraFiles | None = None
        outputs = settings.job.output_files if settings.job else {}
        files = [*settings.file.log_files, *(LogFile(AbsolutePath(p), JOB_OUTPUT) for p in outputs)]
        if self._scanner and files:
            self._extra = ExtraFiles(files, self._scanner, events, outputs)

    def start_between_sweeps(self) -> None:
        for watched in self._folders.values():
            if watched.probe.value and not watched.probe.busy and watched.folder.has_news:
                watched.probe.start(partial(watched.poll, None))
        if self._extra:
            self._extra_probe.start(self._extra.poll, 0 if self._extra.lag else 1.5)

    @property
    def probes(self) -> list[Probe[Any]]:
        return [self._extra_probe, *(watched.probe for watched in self._folders.values())]

    def start(self, raylets: Sequence[RayletWatch], swept: SweptProcesses) -> None:
        writers: dict[tuple[int, int], list[LoggingRaylet]] = {}
        for watch in raylets:
            if watch.notes is None or watch.placement is None:
                continue
            folder, flags = watch.notes.folder, watch.flags
            is_old = watch.process.started < self._started
            writer = LoggingRaylet(
                watch.process,
                watch.node_id,
                watch.scope,
                watch.notes.out_name,
                is_old,
                watch.silent_logs,
            )
            writers.setdefault(folder.identity, []).append(writer)
            if folder.identity not in self._folders:
                logs = LogFolder(
                    folder, flags.ray_session, self._scanner, self._events, self._clock
                )
                self._folders[folder.identity] = _Watched(logs, self._clock)
        self._folders = {identity: self._folders[identity] for identity in writers}
        for identity, watched in self._folders.items():
            watched.writers, watched.swept = writers[identity], swept
            watched.knows_every_process = False
            watched.probe.start(partial(watched.poll, swept))
        if self._extra:
            self._extra_probe.start(self._extra.poll)

    def workers(self) -> dict[ProcessKey, Worker]:
        """Returns the workers that the logs last named, even while a folder hangs."""
        workers: dict[ProcessKey, Worker] = {}
        for watched in self._folders.values():
            workers.update(watched.last.workers)
        return workers

    def has_read(self, watch: RayletWatch) -> bool:
        """Whether its folder was searched for this sweep's processes."""
        watched = self._folders.get(watch.notes.folder.identity) if watch.notes else None
        return watched is not None and watched.knows_every_process

    @property
    def lag(self) -> int:
        lag = sum(watched.last.lag for watched in self._folders.values())
        return lag + (self._extra.lag if self._extra else 0)

    @property
    def bytes_read(self) -> int:
        return self._scanner.bytes_read if self._scanner else 0

    def problems(self) -> Iterator[Blind | None]:
        yield from (probe.problem for probe in self.probes)
        yield from self._extra_probe.value or ()
        yield from self._scanner.problems if self._scanner else ()
        for watched in self._folders.values():
            yield from watched.last.problems
