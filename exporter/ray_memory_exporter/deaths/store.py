"""The folder of incident files. One thread touches it, so a hung disk holds up nothing else."""

import contextlib
import logging
import os
import re
import stat
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ray_memory_exporter.deaths.incident import Incident
from ray_memory_exporter.deaths.incident_file import (
    MAX_BYTES,
    Summary,
    encode,
    parse_summary,
    summary_of,
)
from ray_memory_exporter.model.blind_spots import Blind, BlindSpot
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import label, printable

Json = dict[str, Any]
log = logging.getLogger(__name__)

MAX_FILES = 50
MAX_LISTED = 20
_VICTIMS_LISTED = 20
_MAX_WAITING_BYTES = 32 << 20
_STOP_SECONDS = 4.0  # for the folder, of the five that the whole stop may take
_WRITE_SECONDS = 1.0
_RETRY_SECONDS = 30.0  # A disk that spilling filled is free again once the job has died.
_ABANDONED_SECONDS = 3600.0
_NAME = re.compile(r"incident-\d{8}T\d{6}Z-[0-9a-f]{6}\.json")
_PARTIAL = re.compile(rf"\.{_NAME.pattern}\.part")


class _Waiting(NamedTuple):
    event: str
    content: bytes


class Store:
    def __init__(self, directory: str, is_for_one_job: bool = False) -> None:
        """With `is_for_one_job`, older files are not listed and new ones are not logged."""
        self._directory, self._is_for_one_job = os.path.abspath(directory), is_for_one_job
        self._lock = threading.Lock()
        self._wake, self._loaded = threading.Event(), threading.Event()
        self._round_ended = threading.Condition(self._lock)
        self._rounds_begun = self._rounds_ended = 0  # A round tries each waiting file once.
        self._waiting: dict[str, _Waiting] = {}
        self._listed: dict[str, Summary] = {}
        self._on_disk: set[str] = set()  # of those listed
        self._hidden_until: dict[str, float] = {}
        self._failed: set[str] = set()
        self._problem: Blind | None = None
        self._rescued: dict[str, str] = {}  # by name, the path that it got instead

    def start(self) -> None:
        threading.Thread(target=self._run, name="incidents", daemon=True).start()

    def stop(self) -> None:
        """Writes what is waiting, to a temporary folder if the usual one still refuses it."""
        if self.flush(_STOP_SECONDS):
            return
        with contextlib.suppress(OSError):
            folder = tempfile.mkdtemp(prefix="ray-memory-incidents-")
            for name, waiting in self._waiting.copy().items():
                Path(folder, name).write_bytes(waiting.content)
                self._rescued[name] = os.path.join(folder, name)
            log.warning("The incidents that could not be written are in %s", printable(folder))

    def place_of(self, path: str) -> str:
        """Returns where the incident that `save` gave this path has ended up, after `stop`."""
        return self._rescued.get(os.path.basename(path), path)

    def blind_spots(self) -> list[BlindSpot]:
        return [self._problem.spot("incidents")] if self._problem and self._waiting else []

    def read_once(self, patience: float) -> list[Json]:
        """Returns the listing of what the folder holds, for use instead of `start`."""
        threading.Thread(target=self._load, daemon=True).start()
        self._loaded.wait(patience)
        return self.listing()

    def listing(self) -> list[Json]:
        """Returns the incidents, newest first. `file` is empty for one that is not on disk."""
        with self._lock:
            now = time.monotonic()
            ready = {n: s for n, s in self._listed.items() if now >= self._hidden_until.get(n, now)}
            paths = {name: os.path.join(self._directory, name) for name in self._on_disk}
        return [_entry(name, each, paths.get(name, "")) for name, each in each_once(ready).items()]

    def save(self, name: str, incident: Incident) -> str:
        """Queues the file and returns its path. A later version replaces one that still waits."""
        content = encode(incident)
        with self._lock:
            waiting = self._waiting
            waiting[name] = _Waiting(incident.event, content)
            for dropped in _most_expendable({n: each.event for n, each in waiting.items()}):
                size = sum(len(each.content) for each in waiting.values())
                if len(waiting) <= MAX_FILES and size <= _MAX_WAITING_BYTES:
                    break
                del waiting[dropped]
            if name not in self._listed:  # It is listed with its file, unless that takes long.
                self._hidden_until[name] = time.monotonic() + _WRITE_SECONDS
            self._list(name, summary_of(incident))
        self._wake.set()
        return os.path.join(self._directory, name)

    def flush(self, seconds: float | None = None) -> bool:
        """Waits until each file has been tried anew, and returns whether all are on disk."""
        with self._lock:
            # A round that is under way does not count: the disk may have recovered since it began.
            begun = self._rounds_begun
            self._wake.set()
            self._round_ended.wait_for(
                lambda: not self._waiting or self._rounds_ended > begun, seconds
            )
            return not self._waiting

    def _list(self, name: str, summary: Summary) -> None:
        self._listed[name] = summary
        for oldest in sorted(self._listed)[:-MAX_LISTED]:
            del self._listed[oldest]
            self._hidden_until.pop(oldest, None)
            self._on_disk.discard(oldest)

    def _run(self) -> None:
        is_loaded = self._is_for_one_job or self._load()
        self._warn_if_unusable()
        while True:
            self._wake.wait(_RETRY_SECONDS if self._waiting or not is_loaded else None)
            self._wake.clear()
            is_loaded = is_loaded or self._load()
            with self._lock:
                waiting = dict(self._waiting)
                self._rounds_begun += 1
            self._failed &= waiting.keys()
            for name, each in waiting.items():
                self._try_to_write(name, each)
            with self._lock:
                self._rounds_ended += 1
                self._round_ended.notify_all()

    def _load(self) -> bool:
        """Lists what the folder holds, and returns whether it has files and gave them all."""
        paths = incident_files(self._directory)[-MAX_LISTED:]
        unread = [path for path in paths if os.path.basename(path) not in self._listed]
        summaries = read_summaries(unread)
        for path, incident in summaries.items():
            with self._lock:
                if (name := os.path.basename(path)) not in self._listed:
                    self._on_disk.add(name)
                    self._list(name, incident)
        self._loaded.set()
        return bool(paths) and len(summaries) == len(unread)

    def _warn_if_unusable(self) -> None:
        """Logs at the start that the folder cannot be written, so that it is mended in time."""
        nearest = self._directory
        while not os.path.exists(nearest) and os.path.dirname(nearest) != nearest:
            nearest = os.path.dirname(nearest)
        if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
            log.warning(
                "Incidents will only be logged: %s is not a writable folder. "
                "Name one with --incidents.directory.",
                printable(nearest),
            )

    def _try_to_write(self, name: str, waiting: _Waiting) -> None:
        path = os.path.join(self._directory, name)
        try:
            self._write(name, waiting.content)
        except OSError as error:
            self._problem = Blind("incidents_not_saved", self._directory, error.strerror)
            if name not in self._failed:
                log.warning("Cannot write %s: %s", printable(path), error.strerror)
            self._failed.add(name)
            return
        self._failed.discard(name)
        if not self._failed:
            self._problem = None
        self._prune(name)
        with self._lock:
            if self._waiting.get(name) is waiting:
                del self._waiting[name]
            self._hidden_until.pop(name, None)
            is_new = name not in self._on_disk
            if name in self._listed:
                self._on_disk.add(name)
        if is_new and not self._is_for_one_job:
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
        """Deletes surplus incidents and abandoned partial files, and nothing of another name."""
        names = _names(self._directory)
        others = [name for name in names if _NAME.fullmatch(name) and name != newest]
        for name in (*self._surplus(others), *filter(_PARTIAL.fullmatch, names)):
            path = os.path.join(self._directory, name)
            with contextlib.suppress(OSError):
                if name[0] != "." or time.time() - os.path.getmtime(path) > _ABANDONED_SECONDS:
                    os.unlink(path)

    def _surplus(self, names: list[str]) -> list[str]:
        """Returns the files to delete. One that cannot be read just now is kept, to be safe."""
        events = {}
        for name in names if len(names) >= MAX_FILES else ():
            with contextlib.suppress(OSError):
                summary = _summary(os.path.join(self._directory, name))
                events[name] = summary.event if summary else ""
        return list(_most_expendable(events))[: max(0, len(events) + 1 - MAX_FILES)]


def _entry(name: str, incident: Summary, path: str) -> Json:
    culprit = incident.culprit
    return {
        "file": printable(path),
        "time": incident.time,
        "event": printable(incident.event[:2000]),
        "verdict": printable(incident.verdict[:2000]),
        "name": name,
        "scope": label(incident.scope.scope) if incident.scope else "",
        "last_time": incident.last_time or incident.time,
        "culprit": culprit and {"pid": culprit.pid, "group": label(culprit.group)},
        "victims": [
            {"pid": each.pid, "group": label(each.group), "event": label(each.event)}
            for each in incident.victims[:_VICTIMS_LISTED]
        ],
    }


def _most_expendable(events: Mapping[str, str]) -> Iterator[str]:
    """Yields the names in the order in which to drop them. `events` is by name, oldest first.

    Each is the oldest of the commonest event, so that a crash loop cannot push out a memory kill.
    """
    by_event: dict[str, list[str]] = {}
    for name, event in events.items():
        by_event.setdefault(event, []).append(name)
    for _ in events:
        yield max(by_event.values(), key=len).pop(0)


def _names(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def incident_files(directory: str) -> list[str]:
    """Returns the paths of the incident files in a folder, oldest first."""
    return [os.path.join(directory, name) for name in _names(directory) if _NAME.fullmatch(name)]


def read_summaries(paths: Iterable[str]) -> dict[str, Summary]:
    """Returns the summary of each file that can be read, by its path."""
    summaries = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if summary := _summary(path):
                summaries[path] = summary
    return summaries


def each_once(summaries: Mapping[str, Summary]) -> dict[str, Summary]:
    """Returns them newest first, keeping of one incident's records that with most victims."""
    kept: dict[str, Summary] = {}
    for path in sorted(summaries, key=lambda path: -len(summaries[path].victims)):
        if not any(map(summaries[path].is_same_as, kept.values())):
            kept[path] = summaries[path]
    return dict(sorted(kept.items(), key=lambda each: -each[1].time))


def _summary(path: str) -> Summary | None:
    """Returns a file's summary, or None if it is no incident. Raises OSError on a failed read."""
    if stat.S_ISREG(os.stat(path).st_mode):
        with contextlib.suppress(UserError), open(path, "rb") as file:
            return parse_summary(file.read(MAX_BYTES), path)
    return None
