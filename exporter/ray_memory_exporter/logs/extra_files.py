"""Follows the log files that the config names."""

import glob
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence

from ray_memory_exporter.logs.events import fold
from ray_memory_exporter.logs.scanner import Job, Scanner, lag_of
from ray_memory_exporter.logs.tailer import Tail
from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.collect_settings import LogFile
from ray_memory_exporter.model.readings import EventReading
from ray_memory_exporter.sources.files import Folder

MAX_FILES = 1000
_ROTATED_SUFFIX = re.compile(r"[.-][\d_-]+(\.(gz|xz|bz2|zst))?$|\.(gz|xz|bz2|zst|old)$")
# Followed in any case, so naming them too must not count them twice.
_RAYS_OWN = re.compile(r"session_[^/]*/logs/(worker-[0-9a-f]+-.*|job-driver-.*\.log|raylet\..*)$")


class ExtraFiles:
    def __init__(
        self,
        wanted: Sequence[LogFile],
        scanner: Scanner,
        events: deque[EventReading],
        starts: Mapping[str, int] | None = None,
    ) -> None:
        """A file is read from its offset in `starts`, or else from its end at the first poll."""
        self._starts = dict(starts or {})
        self._wanted, self._scanner, self._events = wanted, scanner, events
        self._tails: dict[str, tuple[Tail, str]] = {}  # by path, with the group
        self._renamed: set[str] = set()
        self._history: dict[str, int] | None = None  # sizes at the start, until each is opened
        self.lag = 0

    def poll(self) -> list[Blind]:
        problems: list[Blind] = []
        matched = self._match(problems)
        if self._history is None:
            self._history = {path: _size(path) for path in matched} | self._starts
        self._renamed = {path for path in self._renamed if not _is_gone(path)}
        for path, group in matched.items():
            if path not in self._tails and path not in self._renamed:
                try:
                    self._admit(path, group, self._history)
                except OSError as error:
                    problems.append(Blind.reading(path, error))

        folders: dict[str, Folder] = {}
        jobs = {}
        # Those least behind go first, so that a flooded file cannot starve the rest.
        for path, (tail, _) in sorted(self._tails.items(), key=lambda item: item[1][0].lag):
            directory = os.path.dirname(path)
            try:
                if directory not in folders:
                    folders[directory] = Folder.open(directory)
                if tail.follows_rotated or not tail.unchanged(folders[directory]):
                    jobs[path] = Job(folders[directory], tail, "worker")
            except OSError as error:
                if not _is_gone(path):
                    problems.append(Blind.reading(path, error))
            # A passing error must not end a tail, or its file would be counted over again.
            if path not in jobs and path not in matched and _is_gone(path):
                del self._tails[path]
        for path, found in self._scanner.read(jobs):
            if isinstance(found, OSError):
                problems.append(Blind.reading(path, found))
            else:
                origin = EventReading("", 0, file_group=self._tails[path][1])
                self._events.extend(fold(found, origin))
        self.lag = lag_of(jobs)
        return problems

    def _match(self, problems: list[Blind]) -> dict[str, str]:
        matched: dict[str, str] = {}
        for wanted in self._wanted:
            paths = [wanted.path] if os.path.lexists(wanted.path) else glob.glob(wanted.path)
            if not paths:
                problems.append(Blind("log_file_missing", wanted.path))
            for path in map(os.path.realpath, paths):
                if not _RAYS_OWN.search(path):
                    matched.setdefault(path, wanted.group)
        return {
            path: group
            for path, group in matched.items()
            if (base := _ROTATED_SUFFIX.sub("", path)) == path
            or (base not in matched and base not in self._tails)
        }

    def _admit(self, path: str, group: str, history: dict[str, int]) -> None:
        if len(self._tails) >= MAX_FILES:
            raise OSError(0, f"log_files matches more than {MAX_FILES} files")
        folder, name = Folder.open(os.path.dirname(path)), os.path.basename(path)
        with folder.file(name) as file:
            if any(tail.follows(file) for tail, _ in self._tails.values()):
                self._renamed.add(path)
            else:
                self._tails[path] = Tail(name, history.pop(path, 0)), group


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def _is_gone(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
