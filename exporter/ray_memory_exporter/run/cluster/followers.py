"""Follows one job on a cluster from the machine of `run`, in a thread of its own."""

import contextlib
import json
import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from ray_memory_exporter.run.cluster.dashboard import Dashboard
from ray_memory_exporter.run.cluster.lead import END, LAST_REPORTS_SECONDS, STOPPED, write_whole
from ray_memory_exporter.run.cluster.outbox import OutboxReader, read_from
from ray_memory_exporter.run.whole_job import WholeJob

log = logging.getLogger(__name__)

_POLL_SECONDS, _ENDING_POLL_SECONDS = 1.0, 0.2
_STALE_SECONDS = 3.0
_SILENT_SECONDS = 15.0  # After the job's end, a lead courier that is silent for this long is gone.
_UNREACHABLE_SECONDS = 3600.0
COLLECT_SECONDS = LAST_REPORTS_SECONDS + 10
_STATUSES = {"SUCCEEDED": 0, "FAILED": 1, "STOPPED": STOPPED}


class JobEnd(NamedTuple):
    """How a submitted job ended, as its cluster saw it."""

    started: float
    time: float
    status: int | None  # None if Ray has no record of it
    was_stopped: bool
    output: bytes


class Follower(ABC):
    """Reads one job's reports on a thread of its own, until the last has come."""

    def __init__(self, reader: OutboxReader) -> None:
        self.reader, self.done, self._woken = reader, threading.Event(), threading.Event()
        self.unseen = ""  # why none of its nodes is watched
        self._ended_at = math.inf

    def start(self) -> None:
        threading.Thread(target=self._run, name="follower", daemon=True).start()

    def _run(self) -> None:
        answered_at = time.monotonic()
        try:
            while time.monotonic() - answered_at < _UNREACHABLE_SECONDS:
                with contextlib.suppress(OSError, json.JSONDecodeError):  # A proxy may answer.
                    if self._step():
                        break
                    answered_at = time.monotonic()
                is_ending = self._ended_at < math.inf
                self._woken.wait(_ENDING_POLL_SECONDS if is_ending else _POLL_SECONDS)
                self._woken.clear()
            else:
                self.unseen = "Ray's dashboard stopped answering"
        except Exception as error:
            log.exception("Following the job's nodes failed")
            self.unseen = f"their reports could not be read ({type(error).__name__})"
        self.done.set()

    @abstractmethod
    def _step(self) -> bool:
        """Reads what is new, and returns whether all that will come has come."""

    def _note_the_end(self) -> None:
        self._ended_at = min(self._ended_at, time.monotonic())
        self._woken.set()

    def _has_fallen_silent(self) -> bool:
        return time.monotonic() - max(self._ended_at, self.reader.moved_at) > _SILENT_SECONDS


class JoinedFollower(Follower):
    """Follows drivers that `run` started. Their outbox is on this machine."""

    def __init__(self, outbox: str, plan_id: str, job: WholeJob) -> None:
        super().__init__(OutboxReader(read_from(outbox), plan_id, job))
        self._outbox = outbox

    def announce_the_end(self, end: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            write_whole(Path(self._outbox, END), json.dumps(end).encode())
        self._note_the_end()

    def _step(self) -> bool:
        self.reader.poll()
        if has_given_up := self._has_fallen_silent():
            self.unseen = "the courier on this machine did not finish"
        return self.reader.is_complete or has_given_up


class SubmittedFollower(Follower):
    """Follows a submitted job by its dashboard. `is_own` is False if another `run` sent it."""

    def __init__(self, dashboard: Dashboard, plan_id: str, job: WholeJob, is_own: bool) -> None:
        super().__init__(OutboxReader(dashboard.read, plan_id, job))
        self.dashboard, self._job, self._is_own = dashboard, job, is_own
        self._record: dict[str, Any] = {}
        self.end: JobEnd | None = None
        self.cut_off_at = math.inf  # since when the dashboard has not told of the job

    def has_ended(self) -> bool:
        """Asks Ray whether the job has ended. Raises OSError if it does not answer."""
        if not self.done.is_set() and self._ended_at == math.inf:
            asked_at = time.monotonic()
            try:
                record = self.dashboard.job()
            except OSError:
                self.cut_off_at = min(self.cut_off_at, asked_at)
                raise
            if record:  # A head that was started again answers, but has forgotten the job.
                self.cut_off_at = math.inf
            self._record = record or self._record
            if not record or record["status"] not in ("PENDING", "RUNNING"):
                self._note_the_end()
        return self.done.is_set() or self._ended_at < math.inf

    def wait_for_a_sign_of_life(self, deadline: float) -> None:
        """Waits until the driver's node writes again, or Ray has given it up.

        `ray job submit` returns as soon as that node dies, while the job still counts as running.
        """
        reader, since = self.reader, time.monotonic() + _POLL_SECONDS
        while reader.index and reader.moved_at < since and time.monotonic() < deadline:
            if self.done.wait(_ENDING_POLL_SECONDS):
                return

    def _step(self) -> bool:
        dashboard, reader = self.dashboard, self.reader
        is_stale = not reader.index or time.monotonic() - reader.moved_at > _STALE_SECONDS
        if is_stale or self.cut_off_at < math.inf:
            if self.has_ended() and not dashboard.node_id:
                return self._finish({})  # It ended before its command was started.
            if dashboard.node_id and (node := dashboard.node()) and node["state"] == "DEAD":
                return self._finish_on_a_dead_node(node)
        reader.poll()
        if reader.is_complete:
            end = json.loads(dashboard.read(END) or "{}")
            dashboard.send_receipt()
            return self._finish(end)
        if not reader.index and not self._is_own and self._ended_at < math.inf:
            self.unseen = "another `run` has fetched their figures, and has the job's report"
        elif self._has_fallen_silent():
            self.unseen = (
                "Ray's dashboard gave no last reports from the driver's node"
                if reader.index
                else "the driver's node started no watcher, or Ray's dashboard withholds its logs"
            )
        else:
            return False
        return self._finish({})

    def _finish_on_a_dead_node(self, node: dict[str, Any]) -> bool:
        node_id, watched = self.dashboard.node_id, self.reader.index.get("nodes", {}).values()
        if self._record.get("driver_exit_code") is not None or self._record["status"] == "STOPPED":
            self.unseen = "the driver's node had left the cluster before its figures were fetched"
            return self._finish({})
        names = (each["hostname"] for each in watched if each["node_id"] == node_id)
        why = node.get("state_message") or "it died"
        self._job.node_died(node_id, next(names, node["node_name"]), why, time.time())
        self._record = self._record | {"status": "FAILED"}  # Ray may not have seen that yet.
        return self._finish({})

    def _finish(self, end: dict[str, Any]) -> bool:
        record = self._record
        status = end.get("status", _STATUSES.get(record.get("status", "")))
        was_stopped = end.get("was_asked", status == STOPPED)
        ended = end.get("time") or (record.get("end_time") or 0) / 1000
        ended = self.reader.local_time(ended) if ended else time.time()
        started = self.reader.local_time((record.get("start_time") or 0) / 1000 or ended)
        output = end.get("output", record.get("message") or "")
        self.end = JobEnd(started, ended, status, was_stopped, output.encode(errors="replace"))
        return True
