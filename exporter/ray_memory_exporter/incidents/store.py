"""The folder of incident files. One thread touches it, so a hung disk holds up nothing else."""

import contextlib
import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from typing import Any

from ray_memory_exporter.incidents.schema import FORMAT, MAX_BYTES, is_number
from ray_memory_exporter.text import printable

Json = dict[str, Any]
log = logging.getLogger(__name__)

MAX_FILES = 50
MAX_LISTED = 20
_MAX_WAITING = 5
_WRITE_SECONDS = 1.0
_RETRY_SECONDS = 30.0  # A disk that spilling filled is free again once the job has died.
_ABANDONED_SECONDS = 3600.0
_NAME = re.compile(r"incident-\d{8}T\d{6}Z-[0-9a-f]{6}\.json")
_PARTIAL = re.compile(rf"\.{_NAME.pattern}\.part")


def default_directory() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        home = os.path.expanduser("~")
        state = os.path.join(home if os.path.isabs(home) else os.sep, ".local", "state")
    return os.path.join(state, "ray-memory-exporter", "incidents")


def encode(incident: Json) -> bytes:
    """One field a line, so that `head` shows the verdict."""
    fields = (
        f'"{name}": {json.dumps(value, ensure_ascii=False, separators=(",", ":"))}'
        for name, value in incident.items()
    )
    return ("{\n" + ",\n".join(fields) + "\n}\n").encode("utf-8", "replace")


class Store:
    def __init__(self, directory: str) -> None:
        self._directory = os.path.abspath(directory)
        self._lock = threading.Lock()
        self._wake, self._loaded = threading.Event(), threading.Event()
        self._waiting: dict[str, bytes] = {}
        self._listed: dict[str, Json] = {}
        self._hidden_until: dict[str, float] = {}
        self._failed: set[str] = set()

    def start(self) -> None:
        threading.Thread(target=self._run, name="incidents", daemon=True).start()

    def read_once(self, patience: float) -> list[Json]:
        """What the folder holds, for use instead of `start`."""
        threading.Thread(target=self._load, daemon=True).start()
        self._loaded.wait(patience)
        return self.listing()

    def listing(self) -> list[Json]:
        """Newest first, from memory. `file` is empty for an incident that is not on disk."""
        with self._lock:
            now = time.monotonic()
            ready = [e for n, e in self._listed.items() if now >= self._hidden_until.get(n, now)]
        return sorted(ready, key=lambda entry: -entry["time"])

    def save(self, name: str, incident: Json) -> None:
        """Never waits for the disk. A later version replaces one that is still waiting."""
        content = encode(incident)
        with self._lock:
            self._waiting[name] = content
            for dropped in list(self._waiting)[:-_MAX_WAITING]:
                del self._waiting[dropped]
            if name not in self._listed:  # It is listed with its file, unless that takes long.
                self._hidden_until[name] = time.monotonic() + _WRITE_SECONDS
            self._list(name, incident, self._listed.get(name, {}).get("file", ""))
        self._wake.set()

    def _list(self, name: str, incident: Json, path: str) -> None:
        words = {key: printable(incident[key][:2000]) for key in ("event", "verdict")}
        self._listed[name] = {"file": path, "time": incident["time"], **words}
        for oldest in sorted(self._listed)[:-MAX_LISTED]:
            del self._listed[oldest]
            self._hidden_until.pop(oldest, None)

    def _run(self) -> None:
        self._load()
        self._warn_if_unusable()
        while True:
            self._wake.wait(_RETRY_SECONDS if self._waiting else None)
            self._wake.clear()
            with self._lock:
                waiting = dict(self._waiting)
            self._failed &= waiting.keys()
            for name, content in waiting.items():
                self._try_to_write(name, content)

    def _names(self) -> list[str]:
        try:
            return sorted(os.listdir(self._directory))
        except OSError:
            return []

    def _load(self) -> None:
        for name in list(filter(_NAME.fullmatch, self._names()))[-MAX_LISTED:]:
            path = os.path.join(self._directory, name)
            if incident := _read_summary(path):
                with self._lock:
                    if name not in self._listed:
                        self._list(name, incident, printable(path))
        self._loaded.set()

    def _warn_if_unusable(self) -> None:
        """Now, while it can be mended, and not only after the first death."""
        nearest = self._directory
        while not os.path.exists(nearest) and os.path.dirname(nearest) != nearest:
            nearest = os.path.dirname(nearest)
        if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
            log.warning(
                "Incidents will only be logged: %s is not a writable folder. "
                "Name one with --incidents.directory.",
                printable(nearest),
            )

    def _try_to_write(self, name: str, content: bytes) -> None:
        path = os.path.join(self._directory, name)
        try:
            self._write(name, content)
        except OSError as error:
            if name not in self._failed:
                log.warning("Cannot write %s: %s", printable(path), error.strerror)
            self._failed.add(name)
            return
        self._prune(name)
        with self._lock:
            if self._waiting.get(name) is content:
                del self._waiting[name]
            self._hidden_until.pop(name, None)
            entry = self._listed.get(name)
            if entry:
                self._listed[name] = entry | {"file": printable(path)}
        if not entry or not entry["file"]:
            log.warning("For details, run: ray-memory-exporter explain %s", printable(path))

    def _write(self, name: str, content: bytes) -> None:
        os.makedirs(self._directory, exist_ok=True)
        partial = os.path.join(self._directory, f".{name}.part")
        try:
            with open(partial, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, os.path.join(self._directory, name))
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            raise

    def _prune(self, newest: str) -> None:
        """Only files that bear the recorder's own names."""
        names = self._names()
        others = [name for name in names if _NAME.fullmatch(name) and name != newest]
        for name in (*self._surplus(others), *filter(_PARTIAL.fullmatch, names)):
            path = os.path.join(self._directory, name)
            with contextlib.suppress(OSError):
                if name[0] != "." or time.time() - os.path.getmtime(path) > _ABANDONED_SECONDS:
                    os.unlink(path)

    def _surplus(self, names: list[str]) -> Iterator[str]:
        """The oldest of the commonest event, so that a crash loop cannot push out a memory kill."""
        by_event: dict[str, list[str]] = {}
        for name in names if len(names) >= MAX_FILES else ():
            summary = _read_summary(os.path.join(self._directory, name))
            by_event.setdefault(summary["event"] if summary else "", []).append(name)
        for _ in range(len(names) + 1 - MAX_FILES):
            yield max(by_event.values(), key=len).pop(0)


def _read_summary(path: str) -> Json | None:
    """Every format version has these fields."""
    try:
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            incident = json.loads(file.read(MAX_BYTES))
        texts = all(isinstance(incident[key], str) for key in ("event", "verdict"))
        if incident["format"] == FORMAT and texts and is_number(incident["time"]):
            return dict(incident)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        pass
    return None
