"""Keeps the history across restarts. The disk is touched only on threads that nobody waits for."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray_memory_exporter.history.join import joined
from ray_memory_exporter.history.series import Past
from ray_memory_exporter.history.store_file import (
    VERSION,
    Damaged,
    NotOurs,
    Saved,
    StoreFile,
    version_of,
)
from ray_memory_exporter.history.timeline import MAX_EVENTS, SPAN_SECONDS
from ray_memory_exporter.model.blind_spots import Blind, BlindSpot
from ray_memory_exporter.model.events import DEATHS
from ray_memory_exporter.model.snapshot import Identity, Snapshot
from ray_memory_exporter.support.clock import SYSTEM_CLOCK, Clock

SAVE_SECONDS = 30.0
LOAD_SECONDS = 3.0  # The exporter starts without a history that takes longer than this.
MAX_ABANDONED_BYTES = 256 << 20
_HUNG_SECONDS = 20.0
_HURRIED_SECONDS = 2.0  # the least time between two saves
_DYING_SECONDS = 1.0  # for the lock of a predecessor that has just been killed
_MOST_OF_ONE_NAME = 16
_ABANDONED_SECONDS = 600.0
_DAMAGE_SHOWN_SECONDS = 3600.0
_SAME_BOOT_SECONDS = 30.0  # The time of boot is derived from the clock, and drifts with it.
_FILE_NAME = re.compile(r"history-.*-\d+\.sqlite")

Notices = Sequence[Mapping[str, Any]]


class HistoryStore:
    """Saves and loads one exporter's history. Its file is named by its host and its address."""

    def __init__(
        self, directory: str, host: str, address: str, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self._directory, self._clock = os.path.abspath(directory), clock
        self._of_this_host = f"history-{_plain(host)}_"
        self._name = self._of_this_host + _plain(address)
        self._file: StoreFile | None = None
        self._disk = threading.Lock()
        self._wake = threading.Event()
        self._past: Callable[[], Past] = Past
        self._notices: Callable[[], Notices] = tuple
        self._standing = Saved()
        # What the files held. A disk that was late with it must not lose it at the next save.
        self._found = Saved()
        self._problem: Blind | None = None
        self._damage: tuple[Blind, float] | None = None
        self._hung_at = float("inf")

    def load(self, boot_time: float) -> Saved:
        """What stood at the last save, or nothing if the disk does not give it soon."""
        self._standing = Saved(boot_time=boot_time)
        thread = threading.Thread(target=self._attempt, args=(self._read,), daemon=True)
        thread.start()
        thread.join(LOAD_SECONDS)
        if thread.is_alive():
            self._hung_at = self._clock.monotonic()
        return self._found

    @property
    def earlier_notices(self) -> Notices:
        """After `load`: what had been said by the last save."""
        return self._found.notices

    def follow(self, past: Callable[[], Past], notices: Callable[[], Notices] = tuple) -> None:
        """These give what is to be saved."""
        self._past, self._notices = past, notices

    def save_soon(self) -> None:
        self._wake.set()

    def note(self, snapshot: Snapshot, warnings: Sequence[Mapping[str, Any]]) -> None:
        """After each sweep. A death or a new warning is saved without waiting for its turn."""
        before = {(each["alert"], each["subject"]) for each in self._standing.warnings}
        self._standing = Saved(Past(), warnings, snapshot.boot_time)
        has_died = any(event.event in DEATHS for event in snapshot.new_events)
        if has_died or before != {(each["alert"], each["subject"]) for each in warnings}:
            self._wake.set()

    def blind_spots(self) -> list[BlindSpot]:
        now, problems = self._clock.monotonic(), [self._problem]
        if now >= self._hung_at:
            problems = [Blind("history_not_saved", self._directory, "it does not answer")]
        if self._damage and now - self._damage[1] < _DAMAGE_SHOWN_SECONDS:
            problems.append(self._damage[0])
        return [problem.spot("history") for problem in problems if problem]

    def start(self) -> None:
        threading.Thread(target=self._run, name="history", daemon=True).start()

    def stop(self) -> None:
        self.save()

    def save(self) -> None:
        """Blocks for as long as the disk does."""
        self._attempt(self._write)

    def _run(self) -> None:
        while True:
            self._wake.wait(SAVE_SECONDS - _HURRIED_SECONDS)
            self._wake.clear()
            self.save()
            self._clock.sleep(_HURRIED_SECONDS)

    def _attempt(self, action: Callable[[], None]) -> None:
        with self._disk:
            self._hung_at = self._clock.monotonic() + _HUNG_SECONDS
            try:
                action()
                self._problem = None
            except Exception as error:  # Whatever it is, it costs only persistence.
                reason = getattr(error, "strerror", None) or str(error) or repr(error)
                self._problem = Blind("history_not_saved", self._directory, reason)
                self._close()
            self._hung_at = float("inf")

    def _read(self) -> None:
        try:
            self._open()
        except OSError:
            self._read_others()  # A folder that is read-only or full can still be read.
            raise

    def _add_found(self, saved: Saved) -> None:
        if not saved.past.ends:
            return
        if abs(saved.boot_time - self._standing.boot_time) > _SAME_BOOT_SECONDS:
            # After a reboot, a new process can have the pid and the start time of an old one.
            kept = {
                s: v for s, v in saved.past.series.items() if not isinstance(s.holder, Identity)
            }
            past = replace(saved.past, series=kept, calls={})
            saved = Saved(past, (), self._standing.boot_time, saved.notices)
        older, newer = sorted((self._found, saved), key=lambda each: list(each.past.ends[-1:]))
        self._found = newer._replace(past=joined(older.past, newer.past))

    def _read_others(self) -> None:
        """Reads the free files of this exporter's name, which has several after one was locked.

        With no history there, it reads the host's newest: the exporter may have changed its port.
        """
        names = filter(_FILE_NAME.fullmatch, os.listdir(self._directory))
        paths = [Path(self._directory, n) for n in names if n.startswith(self._of_this_host)]
        own = {path for path in paths if path.name.rpartition("-")[0] == self._name}
        for path in sorted(paths, key=lambda path: (path in own, _modified(path)), reverse=True):
            if path not in own and self._found.past.ends:
                return
            if not self._file or str(path) != self._file.path:
                with (
                    contextlib.suppress(NotOurs, Damaged, OSError),
                    contextlib.closing(StoreFile(str(path), 0, to_write=False)) as file,
                ):
                    self._add_found(file.read())

    def _write(self) -> None:
        if self._file and self._file.was_touched:
            self._close()
        if not self._file:
            self._open()
        if self._file and (past := self._past()).ends:
            whole, said = joined(self._found.past, past), self._notices()
            notices = [*(each for each in self._found.notices if each not in said), *said]
            if whole is past:  # The history in memory has it all.
                self._found = Saved()
            self._file.write(self._standing._replace(past=whole, notices=notices[-MAX_EVENTS:]))

    def _close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _open(self) -> None:
        """Takes the first file of its name that is free."""
        os.makedirs(self._directory, exist_ok=True)
        for number in range(1, _MOST_OF_ONE_NAME + 1):
            path = os.path.join(self._directory, f"{self._name}-{number}.sqlite")
            with contextlib.suppress(NotOurs):
                self._add_found(self._open_file(path, _DYING_SECONDS if number == 1 else 0))
                self._read_others()
                self._prune(path)
                return
        raise OSError("no file there can be locked")

    def _open_file(self, path: str, patience: float) -> Saved:
        try:
            self._file = StoreFile(path, patience)
            return self._file.read()
        except Damaged as error:
            self._close()
            if version_of(path) > VERSION:
                raise NotOurs from None
            # SQLite reports a failed read as damage. Reading the file raises the real error.
            Path(path).read_bytes()
            self._damage = Blind("history_damaged", path, error), self._clock.monotonic()
            aside = os.path.join(self._directory, f"history-damaged-{os.path.basename(path)}")
            with contextlib.suppress(FileNotFoundError):
                os.replace(f"{path}-journal", f"{aside}-journal")
            os.replace(path, aside)
            os.utime(aside)  # It is then pruned like any file that has just been abandoned.
            self._file = StoreFile(path, 0)
            return Saved()

    def _prune(self, own: str) -> None:
        """Removes what exporters that have gone left behind, but nothing of a newer format."""
        os.utime(own)
        now, others = os.path.getmtime(own), []  # A file server has a clock of its own.
        for entry in os.scandir(self._directory):
            with contextlib.suppress(OSError):
                if _FILE_NAME.fullmatch(entry.name) and entry.is_file():
                    others.append((now - entry.stat().st_mtime, entry.stat().st_size, entry.path))
        total = 0
        for age, size, path in sorted(each for each in others if each[0] > _ABANDONED_SECONDS):
            total += size
            with contextlib.suppress(OSError):
                is_surplus = age > SPAN_SECONDS or total > MAX_ABANDONED_BYTES
                if is_surplus and version_of(path) <= VERSION:
                    _remove(path)


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9.]+", "-", text).strip("-")[:100]


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{path}-journal")
    os.unlink(path)
