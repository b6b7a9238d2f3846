"""Notices when a job's work happens where this run cannot see it."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from ray_memory_exporter.model.snapshot import Snapshot
from ray_memory_exporter.run.cluster.flags import runs_ray_job
from ray_memory_exporter.why.agent_client import BOOT_FOLDER

# These hand their command to a daemon, so the work is no descendant of theirs.
_LAUNCHERS = ("srun", "sbatch", "ssh", "docker", "kubectl")
_PATIENCE_SECONDS = 60.0  # A script can import Ray long before it starts or joins a cluster.
_LOOK_SECONDS = 600.0
_MOST_PROCESSES = 8

OTHER_NODES = (
    "This Ray cluster has other nodes, and workers there are not watched or counted. They are"
    " if the job joins a cluster that is running already, without --no-agent, and no script"
    " replaces PYTHONPATH instead of adding to it."
)
NO_NODE = (
    "The job has loaded Ray, but has no Ray node on this machine. If it works through Ray Client,"
    " or submits from a script that replaces PYTHONPATH, its workers are not watched or counted."
)
BARE_SUBMISSION = (
    "The job that is being submitted is not watched: `ray job submit` lacks the PYTHONPATH that"
    " `run` sets. Add to it, as in PYTHONPATH=mine:$PYTHONPATH, and leave out --no-agent; or put"
    " `ray-memory-exporter run --` right before `ray job submit`."
)


class Elsewhere:
    def __init__(self, program: str) -> None:
        self._program = program
        self.is_carried = False  # The job has taken watchers to its cluster.
        self._has_node = self._has_other_nodes = self._has_loaded_ray = False
        self._has_bare_submission = False

    def look(self, snapshot: Snapshot, seconds: float) -> None:
        """`seconds` is the job's age. It reads /proc, which can block."""
        if job := snapshot.job:
            self._has_node |= bool(snapshot.raylets)
            self._has_other_nodes |= job.has_other_nodes
            if self._has_node or sys.platform != "linux":
                return
            newest = sorted(job.processes, key=lambda key: -key[1])[:_MOST_PROCESSES]
            self._has_bare_submission |= any(_is_bare_submission(pid) for pid, _ in newest)
            if not self._has_loaded_ray and seconds < _LOOK_SECONDS:
                self._has_loaded_ray = _has_loaded_ray(pid for pid, _ in job.processes)

    def caveat(self, seconds: float = _PATIENCE_SECONDS) -> str | None:
        if self._program in _LAUNCHERS:
            return (
                f"What {self._program} starts runs elsewhere, and is not watched or counted. Put"
                " `ray-memory-exporter run --` right before the command that does the work."
            )
        if self._has_bare_submission and not self._has_node:
            return BARE_SUBMISSION
        if self.is_carried:
            return None
        if self._has_other_nodes:
            return OTHER_NODES
        if self._has_loaded_ray and not self._has_node and seconds >= _PATIENCE_SECONDS:
            return NO_NODE
        return None


def _is_bare_submission(pid: int) -> bool:
    """Whether it is a `ray job submit` that cannot load what sends the watchers along."""
    with contextlib.suppress(OSError):
        words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
        if "python" in os.path.basename(words[0]) and runs_ray_job(words[:6], "submit"):
            environment = Path(f"/proc/{pid}/environ").read_bytes()
            return bool(environment) and os.fsencode(BOOT_FOLDER) not in environment
    return False


def _has_loaded_ray(pids: Iterable[int]) -> bool:
    for pid in itertools.islice(pids, _MOST_PROCESSES):
        with contextlib.suppress(OSError):
            if b"/ray/_raylet.so" in Path(f"/proc/{pid}/maps").read_bytes():
                return True
    return False
