"""Reads a worker's node, actor id, class and job out of its log files."""

import contextlib
import math
import re
from collections.abc import Callable

from ray_memory_exporter.logs.tailer import backups
from ray_memory_exporter.model.readings import ProcessKey, Worker
from ray_memory_exporter.ray.programs import NO_JOB
from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.support.clock import Clock
from ray_memory_exporter.support.text import label

CORE_LOG = re.compile(r"[a-z]+-core-([a-z_]+)-([0-9a-f]+)_([0-9]{1,9})\.log")
OUTPUT_LOG = re.compile(r"(worker-([0-9a-f]+)-(?:[0-9a-f]+-)?([0-9]{1,9}))\.(?:out|err)")
# The last form of each is that of RAY_BACKEND_LOG_JSON=1.
_NODE_ID = re.compile(
    rb'Initializing worker at .{0,300}(?:node_id=|, raylet |"node_id":")([0-9a-f]{8,64})[\s"]'
)
_ACTOR_ID = re.compile(rb'(?::| actor_id=|",.{0,200}"actor_id":") ?([0-9a-f]{16,64})\b')
_BLOCK = 256 << 10
_BLOCKS_PER_LOOK = 64
_LINE = 4096
_TITLE_AFTER_SECONDS = 30.0


class WorkerFiles:
    """One worker's files, and how far they have been searched. A worker can run tasks for hours
    before it becomes an actor, so the lines that say so can be anywhere."""

    __slots__ = (
        "_actor_since", "_clock", "_core_at", "_output_at", "core_name", "logged_node",
        "output_stem", "process", "seen_at", "sweeps_unbound", "worker", "written",
    )  # fmt: skip

    def __init__(self, worker_id: str, ray_pid: int, clock: Clock) -> None:
        self._clock = clock
        self.worker = Worker(worker_id, "task", ray_pid)
        self.core_name = self.output_stem = self.logged_node = ""
        self.process: ProcessKey | None = None
        self.seen_at = self._clock.monotonic()
        self.written = 0.0
        self.sweeps_unbound = 0
        self._core_at = self._output_at = 0
        self._actor_since = math.inf

    def set_core(self, name: str, kind: str) -> None:
        self.core_name = name
        if kind == "driver":
            self.worker = self.worker._replace(role="driver", job=self.worker.worker_id[:8])
        elif kind != "worker":
            self.worker = self.worker._replace(role="system")

    def learn(self, folder: Folder, title_class: Callable[[ProcessKey], str]) -> bool:
        """Look for what is still unknown. False while it is worth looking again without a write."""
        if self.core_name and not self.logged_node:
            with contextlib.suppress(OSError):
                head = folder.read(self.core_name, 16384)
                node = _NODE_ID.search(head)
                self.logged_node = node[1].decode() if node else ""
        if self.worker.role not in ("task", "actor"):
            return True
        searched = bool(self.worker.actor_id) or self._find_actor_id(folder)
        actor_id = self.worker.actor_id
        # With RAY_BACKEND_LOG_LEVEL above info the core log is empty, and only the class is known.
        if self.worker.role == "task" and (actor_id or not self.logged_node):
            if name := self._class(folder, title_class):
                self.worker = self.worker._replace(role="actor", actor_class=name)
            elif actor_id:
                return False
        return searched

    def _find_actor_id(self, folder: Folder) -> bool:
        line, self._core_at, done = _find(folder, self.core_name, self._core_at, b"Creating actor")
        if actor := _ACTOR_ID.match(line or b""):
            actor_id = actor[1].decode()
            self.worker = self.worker._replace(
                actor_id=actor_id, job=actor_id[-8:].replace(NO_JOB, "")
            )
            self._actor_since = self._clock.monotonic()
        return bool(actor) or (done and line is None)

    def _class(self, folder: Folder, title_class: Callable[[ProcessKey], str]) -> str:
        """The first marker is the class; a second one is the actor's `__repr__`."""
        marker, rotated = b":actor_name:", False
        worker = self.worker
        for job in (worker.actor_id[-8:], NO_JOB) if not self.output_stem else ():
            stem = f"worker-{worker.worker_id}-{job}-{worker.ray_pid}"
            with contextlib.suppress(FileNotFoundError):
                folder.stat(f"{stem}.out")
                self.output_stem = stem
        if self.output_stem:
            name = f"{self.output_stem}.out"
            line, self._output_at, done = _find(folder, name, self._output_at, marker)
            if not line and not (done and worker.actor_id):
                return ""
            others = [f"{self.output_stem}.err"] if not line else []
            for log in (name, *others):
                # Rotation moves the marker into the oldest backup, and then out of the last.
                kept = [backup for backup, _ in backups(folder, log)]
                rotated = rotated or bool(kept)
                for older in [*reversed(kept), *([log] if log != name else [])]:
                    if found := _find(folder, older, 0, marker, blocks=4)[0]:
                        return label(found.rstrip(b"\r"))
            if line:
                return label(line.rstrip(b"\r"))
        waited = self._clock.monotonic() - self._actor_since > _TITLE_AFTER_SECONDS
        return title_class(self.process) if self.process and (rotated or waited) else ""


def _find(
    folder: Folder, name: str, offset: int, marker: bytes, blocks: int = _BLOCKS_PER_LOOK
) -> tuple[bytes | None, int, bool]:
    """The rest of the next whole line with `marker`, where to go on, and if all was searched."""
    with contextlib.suppress(OSError), folder.file(name) as file:
        offset = offset if offset <= file.status.st_size else 0
        for _ in range(blocks):
            block = file.read(offset, min(_BLOCK, file.status.st_size - offset))
            if (at := block.find(marker)) >= 0:
                line, newline, _ = file.read(offset + at, _LINE).partition(b"\n")
                if newline or len(line) == _LINE:
                    return line[len(marker) :], offset + at + len(line), True
                return None, offset + at, True
            offset += max(0, len(block) - len(marker))
            if len(block) < _BLOCK:
                break
        else:
            return None, offset, False
    return None, offset, True
