"""Runs a node's watcher, and puts what it writes into Ray's key-value store.

The store is the head's, so a node's last figures outlive the node.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path
from typing import Any

from ray_memory_exporter.agent.plan import (
    LIBRARY,
    NAMESPACE,
    RPC_SECONDS,
    Plan,
    ThisNode,
    node_state,
    place,
)
from ray_memory_exporter.run.cluster.detached import stop_being_a_worker
from ray_memory_exporter.run.cluster.lead import (
    LOST_SECONDS,
    STALLED_SECONDS,
    Lead,
    postpone_the_alarm,
    ray_nodes,
)

_TICK_SECONDS = 1.0
_LAST_REPORT_SECONDS = 20.0


def main(encoded_plan: str, encoded_node: str) -> None:
    plan, here = Plan.decode(encoded_plan), ThisNode(*json.loads(encoded_node))
    stop_being_a_worker("courier", here.raylet)
    postpone_the_alarm()  # An import, a disk or a call of Ray's can hang.
    with contextlib.ExitStack() as cleanup:
        watcher = cleanup.enter_context(_Watcher(plan, here)) if here.watches else None
        import ray  # slow, so the watcher starts meanwhile

        gcs = ray._raylet.GcsClient(address=here.gcs)
        if here.outbox:
            lead = threading.Thread(target=Lead(gcs, plan, here).run)
            lead.start()
        if watcher:
            _Courier(gcs, plan, here, watcher).run()


class _Watcher:
    """The node's watcher, as a child that sees no library but those of the parcel."""

    def __init__(self, plan: Plan, here: ThisNode) -> None:
        self._folder = Path(plan.folder(here.session))
        self._log = self._folder / "watcher.log"
        self.latest = 0, b""  # its newest report, and how many it has written
        self.has_finished = False
        self.woken = threading.Event()
        self._start = {"plan": plan.encode(), "here": here}

    def __enter__(self) -> _Watcher:
        python = os.path.realpath(sys.executable)  # `uv run` removes its link with the worker.
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [python, "-S", "-m", "ray_memory_exporter.run.cluster.node_watcher"],
                env={**os.environ, "PYTHONPATH": LIBRARY},
                cwd=LIBRARY,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=-1,
            )
        self.tell(self._start)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            # On the driver's node it has yet to write the end of the job's log.
            self._process.wait(_LAST_REPORT_SECONDS + 10 if self.has_finished else 0)
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def tell(self, message: dict[str, Any]) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def _read(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            if line == b"\n":  # It follows the last report.
                self.has_finished = True
            elif line.endswith(b"\n"):
                self.latest = self.latest[0] + 1, line
            self.woken.set()

    def failure(self) -> str:
        """Returns why it has ended too early, or "" if it has not."""
        if self._reader.is_alive() or self.has_finished:
            return ""
        if (status := self._process.wait()) < 0:
            return f"its watcher was killed by signal {-status}"
        said = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"its watcher failed: {said[:300]}"


class _Courier:
    def __init__(self, gcs: Any, plan: Plan, here: ThisNode, watcher: _Watcher) -> None:
        self._gcs, self._plan, self._here, self._watcher = gcs, plan, here, watcher
        self._keys = plan.key("state", place()), plan.key("report", place())
        self._sent = self._beats = self._nodes = 0
        self._lead: dict[str, Any] = {}
        self._lead_moved_at = self._ray_answered_at = time.monotonic()
        self._ending_until = math.inf

    def run(self) -> None:
        while time.monotonic() < min(self._ending_until, self._ray_answered_at + LOST_SECONDS):
            postpone_the_alarm()
            self._watcher.woken.clear()
            with contextlib.suppress(Exception):  # Ray has no one class for a call that failed.
                if self._step():
                    return
                self._ray_answered_at = time.monotonic()
            self._watcher.woken.wait(_TICK_SECONDS)

    def _step(self) -> bool:
        """Returns whether all is done."""
        lead, end = self._get("lead"), None
        if lead is None:
            end = self._get("end")
        if not end and (lead is None or self._has_lost(json.loads(lead))):
            # Nobody is left to read any node's keys, and a dead node cannot remove its own.
            self._gcs.internal_kv_del(self._plan.key(""), True, NAMESPACE, RPC_SECONDS)
            return True
        if end and self._ending_until == math.inf:
            self._ending_until = time.monotonic() + _LAST_REPORT_SECONDS
            self._watcher.tell({"end": json.loads(end)})
        elif self._nodes != (nodes := self._lead.get("nodes", 0)):
            self._nodes = nodes
            self._watcher.tell({"nodes": nodes})
        return self._publish() and bool(end)

    def _get(self, name: str) -> bytes | None:
        found: bytes | None = self._gcs.internal_kv_get(
            self._plan.key(name), NAMESPACE, RPC_SECONDS
        )
        return found

    def _has_lost(self, lead: dict[str, Any]) -> bool:
        now = time.monotonic()
        if lead != self._lead:
            self._lead, self._lead_moved_at = lead, now
        if (silence := now - self._lead_moved_at) < LOST_SECONDS / 2:
            return False
        node = ray_nodes(self._gcs).get(lead.get("node_id", ""))
        return silence > STALLED_SECONDS or bool(node and node.state == node.DEAD)

    def _publish(self) -> bool:
        """Returns whether the watcher has nothing more to say."""
        watcher, here = self._watcher, self._here
        has_finished, why, (number, report) = (
            watcher.has_finished,
            watcher.failure(),
            watcher.latest,
        )
        if number != self._sent:
            content = zlib.compress(report, 1)
            self._gcs.internal_kv_put(self._keys[1], content, True, NAMESPACE, RPC_SECONDS)
            self._sent = number
        self._beats += 1
        state = "unwatched" if why else "finished" if has_finished else "watched"
        value = node_state(here.node_id, here.hostname, state, why, report=number, beat=self._beats)
        self._gcs.internal_kv_put(self._keys[0], value, True, NAMESPACE, RPC_SECONDS)
        return state != "watched"
