"""Reads the lead courier's outbox into a `WholeJob`."""

import contextlib
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ray_memory_exporter.run import node_update
from ray_memory_exporter.run.cluster.lead import INDEX, STALLED_SECONDS
from ray_memory_exporter.run.whole_job import WholeJob

_AT_ONCE = 8
_NO_LEAD = {"state": "unwatched", "why": "the courier on the driver's node stopped answering"}


def read_from(folder: str) -> Callable[[str], bytes | None]:
    def read(name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return Path(folder, name).read_bytes()
        return None

    return read


class OutboxReader:
    """Passes on what is new at each `poll`. `read` returns a file by its name, or None."""

    def __init__(self, read: Callable[[str], bytes | None], plan_id: str, job: WholeJob) -> None:
        self._read, self._plan_id, self._job = read, plan_id, job
        self._entries: dict[str, dict[str, Any]] = {}  # by machine, as far as they were taken in
        self._behind: float | None = None  # by how much the lead's clock is behind ours
        self.index: dict[str, Any] = {}
        self.moved_at = time.monotonic()
        self.is_complete = False
        self.unseen: set[str] = set()  # why some workers, on no known node, are not watched

    def poll(self) -> None:
        if not (content := self._read(INDEX)):
            return
        if (index := json.loads(content)) != self.index:
            self.index, self.moved_at = index, time.monotonic()
            if not index["is_last"]:  # The last one may have lain there for days.
                lag = time.time() - index["time"]
                self._behind = lag if self._behind is None else min(self._behind, lag)
        entries: dict[str, dict[str, Any]] = index["nodes"]
        if not index["is_last"] and time.monotonic() - self.moved_at > STALLED_SECONDS:
            # By now the nodes' own couriers have given it up, and ended their watchers.
            entries = {
                m: e | _NO_LEAD if e["state"] == "watched" else e for m, e in entries.items()
            }
        due = [m for m, entry in entries.items() if entry["report"] > self._taken(m, "report", 0)]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            files = pool.map(self._read, [f"{each}.json" for each in due])
            for machine, file in zip(due, files, strict=True):
                if file:
                    self._take(machine, entries[machine], file)
        for machine, entry in entries.items():
            if entry["state"] != self._taken(machine, "state", "watched"):
                self._entries.setdefault(machine, {})["state"] = entry["state"]
                self._note_state(entry)
        has_all = all(self._taken(each, "report", 0) == entries[each]["report"] for each in due)
        self.is_complete = index["is_last"] and has_all

    def local_time(self, leads_time: float) -> float:
        """Returns a time of the lead courier's by this machine's clock."""
        return leads_time + (self._behind or 0.0)

    def _taken(self, machine: str, name: str, default: Any) -> Any:
        return self._entries.get(machine, {}).get(name, default)

    def _take(self, machine: str, entry: dict[str, Any], file: bytes) -> None:
        self._entries.setdefault(machine, {})["report"] = entry["report"]
        try:
            update = node_update.decode(file)
        except ValueError as error:
            self._note_state(entry | {"state": "unwatched", "why": f"its report is bad: {error}"})
        else:
            key = f"{self._plan_id}/{machine}"
            self._job.update(key, update, self.local_time(entry["reported"]))

    def _note_state(self, entry: dict[str, Any]) -> None:
        node = entry["node_id"], entry["hostname"], entry["why"]
        if not entry["node_id"]:
            self.unseen.add(entry["why"])
        elif entry["state"] == "dead":
            self._job.node_died(*node, self.local_time(entry["noticed"]))
        elif entry["state"] == "unwatched":
            self._job.unwatched(*node, time.time())
