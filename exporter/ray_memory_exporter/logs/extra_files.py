"""Follows the log files that the config names."""

import glob
import os
import re
from collections import deque
from collections.abc import Sequence

from ray_memory_exporter.blind_spots import Blind
from ray_memory_exporter.config import LogFile
from ray_memory_exporter.logs.events import fold
from ray_memory_exporter.logs.scanner import Job, Scanner
from ray_memory_exporter.logs.tailer import Tail
from ray_memory_exporter.readings import EventReading
from ray_memory_exporter.sources.files import Folder

MAX_FILES = 1000
_ROTATED_SUFFIX = re.compile(r"[.-][\d_-]+(\.(gz|xz|bz2|zst))?$|\.(gz|xz|bz2|zst|old)$")
# Followed in any case, so naming them too must not count them twice.
_RAYS_OWN = re.compile(r"session_[^/]*/logs/(worker-[0-9a-f]+-.*|job-driver-.*\.log|raylet\..*)$")


class ExtraFiles:
    def __init__(
        self, wanted: Sequence[LogFile], scanner: Scanner, events: deque[EventReading]
    ) -> None:
        self._wanted, self._scanner, self._events = wanted, scanner, events
        self._tails: dict[str, tuple[Tail, str]] = {}  # by path, with the group
        self._renamed: set[str] = set()
        self._first_poll = True

    @property
    def lag(self) -> int:
        return sum(tail.lag for tail, _ in list(self._tails.values()))

    def poll(self) -> list[Blind]:
        problems: list[Blind] = []
        matched = self._match(problems)
        self._renamed &= matched.keys()
        for path, group in matched.items():
            if path not in self._tails and path not in self._renamed:
                self._admit(path, group, problems)
        self._first_poll = False

        folders: dict[str, Folder] = {}
        jobs = {}
        # Those least behind go first, so that a flooded file cannot starve the rest.
        for path, (tail, _) in sorted(self._tails.items(), key=lambda item: item[1][0].lag):
            directory = os.path.dirname(path)
            try:
                if directory not in folders:
                    folders[directory] = Folder.open(directory)
            except OSError:
                del self._tails[path]
                continue
            if tail.follows_rotated or not tail.unchanged(folders[directory]):
                jobs[path] = Job(folders[directory], tail, "worker")
            elif path not in matched:
                del self._tails[path]
        for path, found in self._scanner.read(jobs):
            if isinstance(found, OSError):
                problems.append(Blind.reading(path, found))
            else:
                origin = EventReading("", 0, file_group=self._tails[path][1])
                self._events.extend(fold(found, origin))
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

    def _admit(self, path: str, group: str, problems: list[Blind]) -> None:
        try:
            if len(self._tails) >= MAX_FILES:
                raise OSError(0, f"log_files matches more than {MAX_FILES} files")
            folder, name = Folder.open(os.path.dirname(path)), os.path.basename(path)
            with folder.file(name) as file:
                if any(tail.follows(file) for tail, _ in self._tails.values()):
                    self._renamed.add(path)
                    return
        except OSError as error:
            problems.append(Blind.reading(path, error))
            return
        tail = Tail(name)
        if self._first_poll:
            tail.skip_history(folder)
        self._tails[path] = tail, group
