"""Ties processes to the log files that they wrote.

Pids are reused and old files stay, and a shared folder also holds other nodes' files.
"""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ray_memory_exporter.logs.catalogue import Source
from ray_memory_exporter.model.readings import Details, Process, ProcessKey, Worker
from ray_memory_exporter.ray.worker_files import WorkerFiles
from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.sources.system import System
from ray_memory_exporter.support.clock import Clock

_MAX_DEPTH = 8  # A runtime environment can put launchers between a raylet and its worker.
_FORGET_AFTER_SECONDS = 30.0
_MAX_UNBOUND = 20_000


class LoggingRaylet(NamedTuple):
    """A raylet that writes to the folder."""

    process: Process
    node_id: str
    scope: str
    out_name: str
    older_than_exporter: bool
    silent_logs: tuple[Source, ...] = ()


class SweptProcesses(NamedTuple):
    """The processes of one sweep."""

    system: System
    processes: Mapping[int, Process]
    details: Mapping[ProcessKey, Details]
    boot_time: float


class WorkerIndex:
    def __init__(self, folder: Folder, clock: Clock) -> None:
        self._clock = clock
        self._folder = folder
        self._files: dict[str, WorkerFiles] = {}  # by worker id
        self._bound: dict[ProcessKey, WorkerFiles] = {}
        self._unbound: set[WorkerFiles] = set()
        self._to_learn: set[WorkerFiles] = set()
        self._details: Mapping[ProcessKey, Details] = {}
        self._nested: dict[tuple[str, int], Process] = {}
        self.driver_of_log: dict[str, WorkerFiles] = {}

    def get(self, worker_id: str) -> WorkerFiles | None:
        return self._files.get(worker_id)

    @property
    def is_full(self) -> bool:
        return len(self._unbound) >= _MAX_UNBOUND

    def note_core(self, name: str, kind: str, worker_id: str, ray_pid: int) -> None:
        files = self._adopt(worker_id, ray_pid)
        if not files.core_name:
            files.set_core(name, kind)
        self._to_learn.add(files)

    def note_output(self, stem: str, worker_id: str, ray_pid: int) -> None:
        files = self._adopt(worker_id, ray_pid)
        files.output_stem = stem
        if files.worker.role == "task" and not files.logged_node:
            self._to_learn.add(files)

    def _adopt(self, worker_id: str, ray_pid: int) -> WorkerFiles:
        if (files := self._files.get(worker_id)) is None:
            files = self._files[worker_id] = WorkerFiles(worker_id, ray_pid, self._clock)
            self._unbound.add(files)
        files.seen_at = self._clock.monotonic()
        return files

    def identify(self, files: WorkerFiles) -> Worker:
        """Who a worker is as of now, even if it ended before any sweep saw it."""
        if not files.core_name:
            worker = files.worker
            files.set_core(f"python-core-worker-{worker.worker_id}_{worker.ray_pid}.log", "worker")
        files.learn(self._folder, self._title_class)
        return files.worker

    def _title_class(self, key: ProcessKey) -> str:
        return self._details[key].title_class if key in self._details else ""

    def workers(self) -> dict[ProcessKey, Worker]:
        return {key: files.worker for key, files in self._bound.items()}

    def update(
        self, writers: Sequence[LoggingRaylet], swept: SweptProcesses
    ) -> tuple[list[WorkerFiles], list[WorkerFiles]]:
        """Returns the workers that have just ended, and those now forgotten."""
        self._details, self._nested, now = swept.details, {}, self._clock.monotonic()
        alive = swept.processes.get
        gone = [key for key in self._bound if (p := alive(key[0])) is None or p.key != key]
        ended = [self._bound.pop(key) for key in gone]
        for files in ended:
            files.seen_at = now
        self._unbound.update(ended)
        learning = self._to_learn.difference(ended)
        self._to_learn = {f for f in learning if not f.learn(self._folder, self._title_class)}
        for files in learning:
            # It was tied to a local process of the same pid before its log had named its node.
            if files.process and not any(_is_of_node(files, w) for w in writers):
                self._bound.pop(files.process, None)
                files.process = None
                self._unbound.add(files)
        forgotten = []
        for files in list(self._unbound):
            if files.process is None and self._bind(files, writers, swept):
                self._unbound.remove(files)
                continue
            files.sweeps_unbound += 1
            if files.process is None and files.sweeps_unbound == 2:
                ended.append(files)  # It came and went between two sweeps.
            elif now - files.seen_at > _FORGET_AFTER_SECONDS:
                forgotten.append(files)
                self._unbound.remove(files)
                self._to_learn.discard(files)
                del self._files[files.worker.worker_id]
        self.driver_of_log = {
            name: files
            for name, files in self.driver_of_log.items()
            if files.worker.worker_id in self._files
        }
        return ended, forgotten

    def _bind(
        self, files: WorkerFiles, writers: Sequence[LoggingRaylet], swept: SweptProcesses
    ) -> bool:
        if files.worker.role == "driver" and len(writers) > 1 and not files.logged_node:
            return False  # Its log has yet to say which of the raylets it joined.
        for writer in writers:
            if not _is_of_node(files, writer):
                continue
            process = self._by_ray_pid(swept, writer.process.pid_namespace, files.worker.ray_pid)
            if process is None or not self._wrote(process, files, writer, swept):
                continue
            if earlier := self._bound.get(process.key):  # A driver connected a second time.
                if earlier.written > files.written:
                    return False
                self._unbound.add(earlier)
            files.process, self._bound[process.key] = process.key, files
            files.worker = files.worker._replace(raylet=writer.process.key)
            return True
        return False

    def _by_ray_pid(self, swept: SweptProcesses, namespace: str, ray_pid: int) -> Process | None:
        if not namespace:
            process = swept.processes.get(ray_pid)
            return process if process and not process.pid_namespace else None
        if not self._nested:
            self._nested = {(p.pid_namespace, p.ray_pid): p for p in swept.processes.values()}
        return self._nested.get((namespace, ray_pid))

    def _wrote(
        self, process: Process, files: WorkerFiles, writer: LoggingRaylet, swept: SweptProcesses
    ) -> bool:
        is_driver = files.worker.role == "driver"
        if not is_driver and not _descends(process, writer.process, swept.processes):
            return False
        name = files.core_name or f"{files.output_stem}.out"
        try:
            files.written = self._folder.stat(name).st_mtime
        except OSError:
            return False
        is_recent = files.written >= swept.boot_time + process.started - 0.1
        if is_recent and not is_driver:
            return True
        # A clock that was set makes a live worker's file look old, and a driver in another
        # container has a pid that means someone else here. Open files settle both.
        try:
            paths = swept.system.open_files(process.pid)
        except OSError:
            return is_recent
        details = swept.details.get(process.key)
        is_python = "python" in process.name or bool(details and details.program.endswith(".py"))
        if not any(name in path for path in paths.values()) and not (is_recent and is_python):
            return False
        if (output := os.path.basename(paths.get(1, ""))).startswith("job-driver-"):
            self.driver_of_log[output] = files
        return True


def _is_of_node(files: WorkerFiles, writer: LoggingRaylet) -> bool:
    return not files.logged_node or writer.node_id in ("", files.logged_node)


def _descends(process: Process, raylet: Process, processes: Mapping[int, Process]) -> bool:
    for _ in range(_MAX_DEPTH):
        if process.parent == raylet.pid:
            return True
        if (parent := processes.get(process.parent)) is None:
            break
        process = parent
    return False
