"""One Ray log folder: who its workers are, and what they and their raylets have written."""

import contextlib
import re
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ray_memory_exporter.logs.events import fold
from ray_memory_exporter.logs.offsets import Offsets
from ray_memory_exporter.logs.scanner import Job, Scanner, lag_of
from ray_memory_exporter.logs.tailer import Tail
from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.readings import EventReading, ProcessKey, Worker
from ray_memory_exporter.ray.raylet_log import EVENTS_FOLDER, EVENTS_LOG, log_names
from ray_memory_exporter.ray.worker_files import CORE_LOG, OUTPUT_LOG
from ray_memory_exporter.ray.worker_index import LoggingRaylet, SweptProcesses, WorkerIndex
from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.sources.inotify import FolderWatch
from ray_memory_exporter.support.clock import Clock

_JOB_LOG = re.compile(r"job-driver-.*\.log")
_MAX_JOB_LOGS = 1000
_MAX_PROBLEMS = 5
_RECENT_SECONDS = 60.0


@dataclass(frozen=True)
class FolderReading:
    workers: Mapping[ProcessKey, Worker] = field(default_factory=dict)
    lag: int = 0
    problems: Sequence[Blind] = ()


class LogFolder:
    """Polled by one thread at a time. Without a scanner it only identifies workers."""

    def __init__(
        self,
        folder: Folder,
        ray_session: str,
        scanner: Scanner | None,
        events: deque[EventReading],
        clock: Clock,
    ) -> None:
        self.folder, self._session = folder, ray_session
        self._scanner, self._events = scanner, events
        self._events_folder: Folder | None = None
        self._watch = FolderWatch()
        self._watch.add(folder)
        self._index = WorkerIndex(folder, clock)
        self._tails: dict[str, Tail] = {}
        self._job_logs: deque[str] = deque()
        self._resting = Offsets()
        self._jobs: dict[str, Job] = {}
        self._revisit: set[str] = set()
        self._unreadable: dict[str, Blind] = {}
        self._polled_at: float | None = None
        self._lost_track = False
        self._workers: Mapping[ProcessKey, Worker] = {}

    @property
    def has_news(self) -> bool:
        return bool(self._jobs) or self._watch.pending()

    def poll(self, writers: Sequence[LoggingRaylet], swept: SweptProcesses | None) -> FolderReading:
        """Reads what has changed. `swept` comes with each sweep, and must with the first poll."""
        polled_at, changed = time.time(), self._watch.changes()
        lost_track, self._lost_track = self._lost_track, True  # until this poll has ended well
        if self._polled_at is None:
            assert swept
            self._take_stock(writers, swept)
        elif changed is None or lost_track:
            self._look_at_everything()
        else:
            for name in changed:
                self._note(name)
        for name in self._revisit & self._tails.keys():
            self._queue(name)
        self._revisit.clear()
        if swept:
            self._update_workers(writers, swept)
        if self._scanner:
            self._read(self._scanner, writers, self._queue_raylet_logs(writers, changed))
        self._polled_at, self._lost_track = polled_at, False
        lag = lag_of(self._jobs)
        return FolderReading(self._workers, lag, list(self._unreadable.values())[:_MAX_PROBLEMS])

    def _take_stock(self, writers: Sequence[LoggingRaylet], swept: SweptProcesses) -> None:
        """Tell history from news among the files that are there at first sight."""
        live_pids = {process.ray_pid for process in swept.processes.values()}
        recent = time.time() - _RECENT_SECONDS
        for entry in self.folder.entries():
            name = entry.name
            with contextlib.suppress(FileNotFoundError):
                if core := CORE_LOG.fullmatch(name):
                    if int(core[3]) in live_pids or self.folder.stat(name).st_mtime > recent:
                        self._note(name)
                elif (output := OUTPUT_LOG.fullmatch(name)) or _JOB_LOG.fullmatch(name):
                    status = self.folder.stat(name)
                    if not _is_history(status.st_mtime, writers, swept.boot_time):
                        self._note(name)
                    elif output and int(output[3]) not in live_pids:
                        self._resting.put(name, status.st_size)
                    elif self._note(name):
                        self._tails[name].skip_history(self.folder)
                        self._jobs.pop(name, None)
        with contextlib.suppress(OSError):
            folder = self.folder.child(EVENTS_FOLDER)
            if _is_history(folder.stat(EVENTS_LOG).st_mtime, writers, swept.boot_time):
                self._tails[EVENTS_LOG] = Tail(EVENTS_LOG)
                self._tails[EVENTS_LOG].skip_history(folder)

    def _look_at_everything(self) -> None:
        since = min(self._polled_at or 0, time.time()) - 2  # The clock may have been set back.
        for entry in self.folder.entries():
            name = entry.name
            if tail := self._tails.get(name):
                if not tail.unchanged(self.folder):
                    self._note(name)
            elif CORE_LOG.fullmatch(name) or OUTPUT_LOG.fullmatch(name) or _JOB_LOG.fullmatch(name):
                with contextlib.suppress(FileNotFoundError):
                    if self.folder.stat(name).st_mtime >= since:
                        self._note(name)

    def _note(self, name: str) -> bool:
        """A file was made or written to. A rotated file stands for the log that it came from."""
        if core := CORE_LOG.fullmatch(name):
            if self._index.get(core[2]) or not self._index.is_full:
                self._index.note_core(name, core[1], core[2], int(core[3]))
            return False
        if output := OUTPUT_LOG.match(name):
            if self._index.is_full and not self._index.get(output[2]):
                return False
            self._index.note_output(output[1], output[2], int(output[3]))
        elif not (output := _JOB_LOG.match(name)):
            return False
        elif output[0] not in self._tails:
            self._job_logs.append(output[0])
            if len(self._job_logs) > _MAX_JOB_LOGS:
                self._retire(self._job_logs.popleft())
        if not self._scanner:
            return False
        if (name := output[0]) not in self._tails:
            self._tails[name] = Tail(name, self._resting.get(name))
        self._queue(name)
        return True

    def _queue(self, name: str, final: bool = False) -> None:
        if final or name not in self._jobs:
            self._jobs[name] = Job(self.folder, self._tails[name], "worker", final)

    def _update_workers(self, writers: Sequence[LoggingRaylet], swept: SweptProcesses) -> None:
        ended, forgotten = self._index.update(writers, swept)
        for files in ended:
            for name in _output_names(files.output_stem) & self._tails.keys():
                self._queue(name, final=True)
        for files in forgotten:
            for name in _output_names(files.output_stem):
                if name in self._jobs:
                    self._note(name)  # Still behind.
                else:
                    self._retire(name)
        self._workers = self._index.workers()

    def _retire(self, name: str) -> None:
        self._unreadable.pop(name, None)
        self._jobs.pop(name, None)
        if tail := self._tails.pop(name, None):
            self._resting.put(name, tail.offset)

    def _queue_raylet_logs(
        self, writers: Sequence[LoggingRaylet], changed: set[str] | None
    ) -> dict[str, LoggingRaylet]:
        """Returns who writes each."""
        if self._events_folder is None:
            with contextlib.suppress(OSError):
                self._events_folder, changed = self.folder.child(EVENTS_FOLDER), None
                self._watch.add(self._events_folder)
        owners: dict[str, LoggingRaylet] = {}
        # The event log stands in for those that are silent. All raylets of a folder share it.
        silent = tuple(
            s for s in writers[0].silent_logs if all(s in w.silent_logs for w in writers)
        )
        for writer in writers:
            for source, name in log_names(writer.out_name).items():
                folder = self._events_folder if source == "raylet.events" else self.folder
                if folder is None or name in owners or source in silent:
                    continue
                owners[name] = writer
                if (tail := self._tails.get(name)) is None:
                    tail = self._tails[name] = Tail(name)
                    if writer.older_than_exporter and source != "raylet.events":
                        tail.skip_history(folder)
                elif changed is not None and name not in changed and self._is_settled(name):
                    continue
                stands_in_for = silent if source == "raylet.events" else ()
                self._jobs[name] = Job(folder, tail, source, stands_in_for=stands_in_for)
        return owners

    def _is_settled(self, name: str) -> bool:
        """False for a log that needs another look even if nothing writes to it."""
        return name not in self._unreadable and not self._tails[name].follows_rotated

    def _read(
        self, scanner: Scanner, writers: Sequence[LoggingRaylet], owners: dict[str, LoggingRaylet]
    ) -> None:
        for name, found in scanner.read(self._jobs):
            if isinstance(found, OSError):
                self._unreadable[name] = Blind.reading(f"{self.folder.path}/{name}", found)
            elif self._unreadable:
                self._unreadable.pop(name, None)
            if name not in owners and not self._is_settled(name):
                self._revisit.add(name)
            if not isinstance(found, OSError) and found:
                origin = self._origin(name, writers, owners.get(name))
                self._events.extend(fold(found, origin) if origin else ())

    def _origin(
        self, name: str, writers: Sequence[LoggingRaylet], writer: LoggingRaylet | None
    ) -> EventReading | None:
        worker = None
        if writer is None:
            output = OUTPUT_LOG.match(name)
            files = self._index.get(output[2]) if output else self._index.driver_of_log.get(name)
            worker = self._index.identify(files) if files else Worker("", "driver", 0)
            node = files.logged_node if files else ""
            writer = next((w for w in writers if not node or w.node_id in (node, "")), None)
            if writer is None:
                return None  # Another node's worker, on a shared filesystem.
        return EventReading("", 0, writer.scope, self._session, worker, node_id=writer.node_id)


def _output_names(stem: str) -> set[str]:
    return {f"{stem}.out", f"{stem}.err"}


def _is_history(written: float, writers: Sequence[LoggingRaylet], boot_time: float) -> bool:
    first_start = boot_time + min(writer.process.started for writer in writers)
    return written < first_start or any(writer.older_than_exporter for writer in writers)
