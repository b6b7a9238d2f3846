"""On the driver's node: gathers all nodes' reports into an outbox, and tells them of the job's end.

The outbox has a file for each node, and an index. For a submitted job it lies in Ray's log folder,
which the dashboard serves, since a submitter may be able to reach nothing else.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import signal
import sys
import time
import zlib
from pathlib import Path
from typing import Any

from ray_memory_exporter.agent.plan import (
    NAMESPACE,
    OWN_LINE,
    RPC_SECONDS,
    Plan,
    ThisNode,
    outbox_name,
    receipt_uri,
)
from ray_memory_exporter.run.cluster import missed

INDEX, END = "index.json", "end.json"  # `run` writes the second, for a driver that joined.
OUTPUT_BYTES = 64 << 10
LOST_SECONDS = 40.0  # Ray's own client ends a process that has had no answer for 60.
STOPPED = -signal.SIGTERM  # the status of a job that `ray job stop` ended
# Until then, a silent courier whose node lives may only be short of memory.
STALLED_SECONDS = 300
LAST_REPORTS_SECONDS = 20.0
_TICK_SECONDS, _ENDING_TICK_SECONDS = 0.5, 0.1
_NODES_SECONDS = 2.0
_RECEIPT_SECONDS, _OTHER_READERS_SECONDS = 20.0, 5.0
# For an outbox that nobody has fetched, and for the parcel: an application of Ray Serve outlives
# its job, and starts replicas with that job's environment.
_KEPT_SECONDS = 7 * 86400
# Of Ray's NodeDeathInfo. Any other reason is a node that was stopped or scaled down.
_DEATHS = {0: "it died", 2: "it died", 4: "it was preempted"}
_AT_WORK = "starting", "watched"


def ray_nodes(gcs: Any) -> dict[str, Any]:
    """Returns Ray's `GcsNodeInfo` by node id."""
    return {key.hex(): node for key, node in gcs.get_all_node_info(timeout=RPC_SECONDS).items()}


def postpone_the_alarm() -> None:
    """Has the kernel end this courier, and so its watcher, unless it calls this again in time."""
    signal.alarm(STALLED_SECONDS)


def write_whole(path: Path, content: bytes) -> None:
    part = path.with_suffix(".part")
    part.write_bytes(content)
    part.replace(path)


class Lead:
    def __init__(self, gcs: Any, plan: Plan, here: ThisNode) -> None:
        self._gcs, self._plan, self._here, self._outbox = gcs, plan, here, Path(here.outbox)
        self._states: dict[str, dict[str, Any]] = {}  # by machine, as its courier last put it
        self._heard_at: dict[str, float] = {}
        self._reported_at: dict[str, float] = {}
        self._gone: dict[str, Any] = {}  # Ray's word on nodes that have ended, by their id
        self._noticed_at: dict[str, float] = {}  # likewise
        self._end: dict[str, Any] | None = None
        self._ended_at, self._asked_at = math.inf, -math.inf
        self._beats, self._supervisor_seen_at = 0, time.monotonic()

    def run(self) -> None:
        answered_at = time.monotonic()
        with contextlib.suppress(Exception):  # Ray has no one class for a call that failed.
            self._gcs.pin_runtime_env_uri(self._plan.parcel, _KEPT_SECONDS, RPC_SECONDS)
        self._remove_old_outboxes()
        while time.monotonic() - answered_at < LOST_SECONDS and not self._is_done():
            postpone_the_alarm()
            with contextlib.suppress(Exception):
                self._step()
                answered_at = time.monotonic()
            time.sleep(_ENDING_TICK_SECONDS if self._end else _TICK_SECONDS)
        with contextlib.suppress(OSError):
            self._write_index(is_last=True)
        with contextlib.suppress(Exception):
            self._gcs.internal_kv_del(self._plan.key(""), True, NAMESPACE, RPC_SECONDS)
            if self._plan.submission:
                self._wait_for_receipt()
        if not self._plan.submission and not _is_running(self._plan.watcher):
            shutil.rmtree(self._outbox, ignore_errors=True)

    def _remove_old_outboxes(self) -> None:
        for outbox in Path(self._here.session, "logs").glob(outbox_name("*")):
            with contextlib.suppress(OSError):
                if time.time() - (outbox / INDEX).stat().st_mtime > _KEPT_SECONDS:
                    shutil.rmtree(outbox)

    def _step(self) -> None:
        gcs, key = self._gcs, self._plan.key
        if self._end is None and (end := self._look_for_the_end()):
            gcs.internal_kv_put(key("end"), json.dumps(end).encode(), True, NAMESPACE, RPC_SECONDS)
            gcs.internal_kv_del(key("lead"), False, NAMESPACE, RPC_SECONDS)
            self._end, self._ended_at, self._asked_at = end, time.time(), -math.inf
            self._gather()
            missed.note(gcs, self._plan, self._here, ray_nodes(gcs), self._states.values())
        elif self._end is None:
            self._beats += 1
            beat = {"beat": self._beats, "node_id": self._here.node_id, "nodes": len(self._states)}
            gcs.internal_kv_put(
                key("lead"), json.dumps(beat).encode(), True, NAMESPACE, RPC_SECONDS
            )
        if time.monotonic() - self._asked_at >= _NODES_SECONDS:
            self._asked_at = time.monotonic()
            self._gone = {id_: n for id_, n in ray_nodes(gcs).items() if n.state == n.DEAD}
            self._noticed_at = {id_: self._noticed_at.get(id_, time.time()) for id_ in self._gone}
        with contextlib.suppress(OSError):  # A disk that is full may have room again later.
            if self._plan.submission:
                self._outbox.mkdir(0o700, exist_ok=True)
            self._gather()
            self._write_index(is_last=False)

    def _look_for_the_end(self) -> dict[str, Any] | None:
        """Returns the job's `status`, whether it `was_asked` to end, and its last `output`."""
        end: dict[str, Any] = {"status": None, "was_asked": False, "output": ""}
        if not self._plan.submission:
            is_run_alive = _is_running(self._plan.watcher)
            with contextlib.suppress(FileNotFoundError):
                return end | dict(json.loads((self._outbox / END).read_bytes()))
            return None if is_run_alive else end
        key = f"_ray_internal_job_info_{self._plan.submission}".encode()
        if (found := self._gcs.internal_kv_get(key, b"job", RPC_SECONDS)) is None:
            return end  # It has ended and been deleted.
        job = json.loads(found)
        if _is_running(self._here.job_supervisor):
            self._supervisor_seen_at = time.monotonic()
        # The record says RUNNING for ever if the part of Ray that would change it has died too.
        is_lost = time.monotonic() - self._supervisor_seen_at > LOST_SECONDS
        if job["status"] in ("PENDING", "RUNNING") and not is_lost:
            return None
        with contextlib.suppress(OSError), open(self._here.job_log, "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - OUTPUT_BYTES))
            lines = log.read().decode(errors="replace").splitlines(keepends=True)
            end["output"] = "".join(line for line in lines if OWN_LINE not in line)
        if job["status"] == "STOPPED":
            return end | {"status": int(STOPPED), "was_asked": True, "output": ""}
        if job.get("driver_exit_code") is None:  # Ray's actor that ran the command has died.
            end["output"] += f"\n{job.get('message')}\n"
        return end | {"status": job.get("driver_exit_code") or int(job["status"] != "SUCCEEDED")}

    def _gather(self) -> None:
        gcs, key = self._gcs, self._plan.key
        keys = gcs.internal_kv_keys(key("state", ""), NAMESPACE, RPC_SECONDS)
        for name, value in gcs.internal_kv_multi_get(keys, NAMESPACE, RPC_SECONDS).items():
            machine, state = name.decode().rpartition("/")[2], json.loads(value)
            if state == (before := self._states.get(machine, {})):
                continue
            if state.get("report", 0) > before.get("report", 0):
                report = gcs.internal_kv_get(key("report", machine), NAMESPACE, RPC_SECONDS)
                write_whole(self._outbox / f"{machine}.json", zlib.decompress(report))
                self._reported_at[machine] = time.time()
            self._states[machine], self._heard_at[machine] = state, time.time()

    def _is_awaited(self, machine: str) -> bool:
        state = self._states[machine]
        # A courier outlives its raylet, and may have seen why that ended.
        patience = 3 if state["node_id"] in self._gone else STALLED_SECONDS
        is_silent = time.time() - self._heard_at[machine] > patience
        return state["state"] in _AT_WORK and not is_silent

    def _is_done(self) -> bool:
        if self._end is None:
            return False
        is_late = time.time() - self._ended_at > LAST_REPORTS_SECONDS
        return is_late or not any(map(self._is_awaited, self._states))

    def _entry(self, machine: str, is_last: bool) -> dict[str, Any]:
        """Returns its entry in the index, as `watched`, `dead` or `unwatched`."""
        own, heard_at = self._states[machine], self._heard_at[machine]
        state, why = "unwatched" if own["why"] else "watched", own["why"]
        if node := self._gone.get(own["node_id"]):
            if death := _DEATHS.get(node.death_info.reason):
                state, why = "dead", node.death_info.reason_message or death
        elif own["state"] in _AT_WORK:
            silence = time.time() - heard_at
            is_missing = silence > LAST_REPORTS_SECONDS / 2 or not own.get("report")
            if (is_last and self._end and is_missing) or silence > STALLED_SECONDS:
                state = "unwatched"
                why = "its watcher stopped answering" if "beat" in own else "no watcher started"
        times = {
            "reported": self._reported_at.get(machine),
            "noticed": self._noticed_at.get(own["node_id"]),
        }
        return {"report": 0} | own | times | {"state": state, "why": why}

    def _write_index(self, is_last: bool) -> None:
        if is_last and self._end:
            end = self._end | {"time": self._ended_at}
            write_whole(self._outbox / END, json.dumps(end).encode())
        nodes = {machine: self._entry(machine, is_last) for machine in self._states}
        index = {"time": time.time(), "is_last": is_last, "nodes": nodes}
        write_whole(self._outbox / INDEX, json.dumps(index).encode())

    def _wait_for_receipt(self) -> None:
        """Removes the outbox once `run` has read it. Otherwise says in the log how to fetch it."""
        key, deadline = receipt_uri(self._plan.id).encode(), time.monotonic() + _RECEIPT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
            if self._gcs.internal_kv_del(key, False, None, RPC_SECONDS):
                # The node's own watcher reads the outbox too, and so may a second `run`.
                time.sleep(_OTHER_READERS_SECONDS)
                shutil.rmtree(self._outbox, ignore_errors=True)
                return
        with open(self._here.job_log, "a") as log:
            command = (
                f"ray-memory-exporter run -- ray job logs --address ... {self._plan.submission}"
            )
            log.write(f"{OWN_LINE}Nobody has fetched this job's report. To do so: {command}\n")


def _is_running(pid: int) -> bool:
    """Whether it exists and is no zombie, which some containers would never reap."""
    try:
        if sys.platform != "linux":  # A job can be submitted to a head on macOS.
            os.kill(pid, 0)
            return True
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False
