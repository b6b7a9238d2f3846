"""Notices when a job's work happens where this run cannot see it, and says so in its report."""

import contextlib
import itertools
import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from ray_memory_exporter.model.snapshot import Snapshot
from ray_memory_exporter.run.cluster.carrier import Carrier
from ray_memory_exporter.run.cluster.flags import runs_ray_job
from ray_memory_exporter.run.report import Report
from ray_memory_exporter.why.agent_client import BOOT_FOLDER

# These hand their command to a daemon, so the work is no descendant of theirs.
_LAUNCHERS = ("srun", "sbatch", "ssh", "docker", "kubectl")
_PATIENCE_SECONDS = 60.0  # A script can import Ray long before it starts or joins a cluster.
_LOOK_SECONDS = 600.0
_MOST_PROCESSES = 8

_NO_PATH = "a script replaces PYTHONPATH for a Python in which this package is not installed"
OTHER_NODES = (
    "This Ray cluster has other nodes, and workers there are not watched or counted. They are"
    " if the job joins a cluster that is running already, unless --no-agent is given or"
    f" {_NO_PATH}."
)
NO_NODE = (
    "The job has loaded Ray, but has no Ray node on this machine. If it works through Ray Client,"
    f" or {_NO_PATH}, its workers are not watched or counted."
)
BARE_SUBMISSION = (
    "A submitted job is not watched: `ray job submit` did not load the code that `run` adds."
    " Leave out --no-agent. If a script replaces PYTHONPATH, install this package beside Ray, or"
    " add to the variable, as in PYTHONPATH=mine:$PYTHONPATH."
)


class Elsewhere:
    def __init__(self, program: str, carrier: Carrier) -> None:
        self._program, self._carrier = program, carrier
        self._has_node = self._has_other_nodes = self._has_loaded_ray = False
        self._submitters: dict[int, float] = {}  # those without our PYTHONPATH, and since when

    def look(self, snapshot: Snapshot, seconds: float) -> None:
        """`seconds` is the job's age. It reads /proc, which can block."""
        if job := snapshot.job:
            self._has_node |= bool(snapshot.raylets)
            self._has_other_nodes |= job.has_other_nodes
            if self._has_node or sys.platform != "linux":
                return
            for pid, _ in sorted(job.processes, key=lambda key: -key[1])[:_MOST_PROCESSES]:
                if _submits_without_our_path(pid):
                    self._submitters.setdefault(pid, seconds)
            if not self._has_loaded_ray and seconds < _LOOK_SECONDS:
                self._has_loaded_ray = _has_loaded_ray(pid for pid, _ in job.processes)

    def caveat(self, seconds: float = math.inf) -> str | None:
        """Returns what is to be said of a job of that age."""
        if self._program in _LAUNCHERS:
            return (
                f"What {self._program} starts runs elsewhere, and is not watched or counted. Put"
                " `ray-memory-exporter run --` right before the command that does the work."
            )
        silent = (at for pid, at in self._submitters.items() if pid not in self._carrier.askers)
        if not self._has_node and any(seconds - at >= _PATIENCE_SECONDS for at in silent):
            return BARE_SUBMISSION
        if self._carrier.is_in_use:
            return None
        if self._has_other_nodes:
            return OTHER_NODES
        if self._has_loaded_ray and not self._has_node and seconds >= _PATIENCE_SECONDS:
            return NO_NODE
        return None

    def amend(self, report: Report) -> None:
        """Adds what was not seen, and takes back the size if that was too much of the job."""
        caveat, unseen = self.caveat(), self._carrier.unseen()
        report.caveats[:0] = filter(None, (caveat, *unseen))
        # `run -- ray start` is meant to watch one node alone.
        report.workers_unseen |= caveat == OTHER_NODES and report.program != "ray"
        if unseen or caveat == BARE_SUBMISSION or (caveat and not report.has_workers):
            report.workers_unseen, report.request, report.requests = True, None, []


def _submits_without_our_path(pid: int) -> bool:
    with contextlib.suppress(OSError):
        words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
        if "python" in os.path.basename(words[0]) and runs_ray_job(words[:6], "submit"):
            variables = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
            paths = (each for each in variables if each.startswith("PYTHONPATH="))
            return any(variables) and not any(BOOT_FOLDER in each for each in paths)
    return False


def _has_loaded_ray(pids: Iterable[int]) -> bool:
    for pid in itertools.islice(pids, _MOST_PROCESSES):
        with contextlib.suppress(OSError):
            if b"/ray/_raylet.so" in Path(f"/proc/{pid}/maps").read_bytes():
                return True
    return False
