"""Facts that a raylet writes down: its kill threshold, its store's usage, and how it ended."""

import contextlib
import re
import time
from typing import NamedTuple

from ray_memory_exporter.logs.catalogue import Source
from ray_memory_exporter.logs.tailer import backups
from ray_memory_exporter.sources.files import Folder

EVENTS_FOLDER, EVENTS_LOG = "events", "event_RAYLET.log"
_WINDOW = 256 << 10
_THRESHOLD = re.compile(
    rb"MemoryMonitor initialized with usage threshold at (\d{1,18}) bytes"
    rb"(?:[^\n]{0,80}?total system memory bytes: (\d{1,18}))?"
)
_NODE_ID = re.compile(rb"Raylet of id, ([0-9a-f]{8,64}) started")
_STORE_DUMP = re.compile(rb"Current usage: ([\d.]{1,20}(?:e-\d\d)?) / \S+ GB\n((?:.*\n){0,20})")
_DUMP_BYTES = re.compile(rb"- bytes (evictable|restored|received): (\d{1,18})\n")
_STATE_BYTES = re.compile(rb"- (?:pinned objects size|num bytes pending spill): (\d{1,18})\n")
_CLUSTER_NODE = re.compile(rb"node id: (-?\d{1,20})")
_CLEAN_STOP = re.compile(
    rb"received SIGTERM|graceful shutdown triggered[^\n]{0,40}(?<!UN)EXPECTED_TERMINATION"
    rb"|graceful shutdown triggered[^\n]{0,40}AUTOSCALER_DRAIN|Raylet is (?:being )?drained"
)
# The driver logs this once the raylet has answered it, and a failure if the raylet is dead.
_DRIVER_LEFT = b"Disconnected from the local raylet"
# A raylet writes debug_state.txt every 10 s and a dump of its store every 60 s.
_STATE_LASTS, _DUMP_LASTS = 35.0, 150.0


class Startup(NamedTuple):
    node_id: str = ""
    threshold: int | None = None
    total: int | None = None  # the size of the pool that Ray watches
    monitor_disabled: bool = False


class _Dump(NamedTuple):
    used: int
    copies: int  # what is not pinned here: other nodes' objects, restored ones, evictable ones


def log_names(out_name: str) -> dict[Source, str]:
    err_name = f"{out_name.removesuffix('.out')}.err"
    return {"raylet.out": out_name, "raylet.err": err_name, "raylet.events": EVENTS_LOG}


class RayletLog:
    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self.name = folder, name
        self.startup = Startup()
        self._startup_read = False
        self._dump: _Dump | None = None
        self._dump_version: tuple[int, float] = (0, 0.0)
        self._pinned, self._pinned_at = 0, float("-inf")
        self._state_written = 0.0
        self.cluster_nodes = 0  # as of `store_used`; Ray lists no more than 20

    def missing(self) -> tuple[Source, ...]:
        missing = []
        for source, name in log_names(self.name).items():
            try:
                is_events = source == "raylet.events"
                (self._folder.child(EVENTS_FOLDER) if is_events else self._folder).stat(name)
            except FileNotFoundError:
                if is_events or not any(backups(self._folder, name)):  # Else it is being rotated.
                    missing.append(source)
            except OSError:
                continue  # The tailer reports a log that cannot be read.
        return tuple(missing)

    def read_startup(self) -> None:
        if self._startup_read:
            return
        head = self._folder.read(self.name, _WINDOW)
        if not _NODE_ID.search(head):
            for _, backup in backups(self._folder, self.name):  # The last is the oldest.
                head = backup.read(0, _WINDOW)
        node, threshold = _NODE_ID.search(head), _THRESHOLD.search(head)
        self.startup = Startup(
            node_id=node[1].decode() if node else "",
            threshold=int(threshold[1]) if threshold else None,
            total=int(threshold[2]) if threshold and threshold[2] else None,
            monitor_disabled=b"MemoryMonitor disabled" in head,
        )
        self._startup_read = bool(node and threshold) or len(head) == _WINDOW

    def store_used(self, node_id: str) -> int | None:
        """Objects pinned now plus the copies of the last dump; else that dump's own figure."""
        with contextlib.suppress(OSError):
            self._read_state(node_id)
        self._read_dump()
        dump = self._dump if time.time() - self._dump_version[1] < _DUMP_LASTS else None
        if time.time() - self._pinned_at < _STATE_LASTS:
            return self._pinned + (dump.copies if dump else 0)
        return dump.used if dump else None

    def _read_state(self, node_id: str) -> None:
        written = self._folder.stat("debug_state.txt").st_mtime
        if written == self._state_written:
            return
        state = self._folder.read("debug_state.txt", 1 << 20).replace(b"\r\n", b"\n")
        sizes = _STATE_BYTES.findall(state)
        # It is rewritten in place, and by every raylet that shares the folder.
        if len(sizes) == 2 and f"Node ID: {node_id}\n".encode() in state:
            self._pinned, self._pinned_at = sum(map(int, sizes)), written
            self._state_written = written
            self.cluster_nodes = len(set(_CLUSTER_NODE.findall(state)))

    def _read_dump(self) -> None:
        status = self._folder.stat(self.name)
        if self._dump_version == (status.st_size, status.st_mtime):
            return
        self._dump_version = status.st_size, status.st_mtime
        # RAY_BACKEND_LOG_JSON puts a dump on one line.
        end = self._end(self.name).replace(b"\\n", b"\n")
        if dump := _STORE_DUMP.match(end, max(0, end.rfind(b"Current usage: "))):
            size = {name: int(number) for name, number in _DUMP_BYTES.findall(dump[2])}.get
            copies = max(size(b"evictable", 0), size(b"restored", 0) + size(b"received", 0))
            with contextlib.suppress(ValueError):
                self._dump = _Dump(round(float(dump[1]) * 1e9), copies)

    def _end(self, name: str) -> bytes:
        with self._folder.file(name) as file:
            return file.read(max(0, file.status.st_size - _WINDOW), _WINDOW)

    def stopped_cleanly(self, parent_pid: int) -> bool:
        """Whether the raylet was told to stop.

        `ray.shutdown()` gives the raylet that `ray.init()` started one second, and then kills it.
        On a busy machine its last lines are lost, and only its parent's log tells.
        """
        if _CLEAN_STOP.search(self._end(self.name)):
            return True
        parents_log = re.compile(rf"python-core-driver-\w+_{parent_pid}\.log")
        names = [each.name for each in self._folder.entries() if parents_log.fullmatch(each.name)]
        return any(_DRIVER_LEFT in self._end(name) for name in names)
