"""One exporter's history in one SQLite file, whose `user_version` is the format's.

Each save adds a row to the table `saves`, with only the intervals since the save before. Now and
then, one row with the whole thinned history replaces them all. A row has two zlib blobs:

about    JSON: the intervals' `starts` and `ends`; the `subjects` that are new, numbered on from the
         earlier rows; `series`, each as subject, first interval (-1 if it goes on) and count;
         `warnings`; `boot_time`; and `events` and `notices`, if they changed.
figures  For each series its floors, then its peaks, as 32-bit floats.

The table `calls` exists once a call has added 16 MiB. Its one row is zlib JSON: for each record
with such a call, the subject, the method, and entries with the fields of `MeasuredCall` from
`began` on. A file of a newer format is never changed or removed.
"""

import json
import os
import sqlite3
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ray_memory_exporter.history.calls import LARGE, MeasuredCall, Records
from ray_memory_exporter.history.levels import Resource, Subject, stored_subject
from ray_memory_exporter.history.series import Past, Series
from ray_memory_exporter.model.snapshot import Event, Identity

VERSION = 1
_MOST_ADDED = 300  # intervals or rows, which is about as much as the whole history has
_EVENT_FIELDS = ("time", "scope", "event", "count", "ray_session", "node_id", "group", "pids")


class Saved(NamedTuple):
    past: Past = Past()
    warnings: Sequence[Mapping[str, Any]] = ()  # The forecast knows their fields.
    boot_time: float = 0.0
    notices: Sequence[Mapping[str, Any]] = ()  # what was last said, oldest first


class NotOurs(Exception):
    """Another exporter has the file open, or a newer release wrote it."""


class Damaged(Exception):
    pass


class StoreFile:
    """It stays locked until it is closed or its process ends. A disk's faults raise `OSError`."""

    def __init__(self, path: str, patience: float, to_write: bool = True) -> None:
        self.path = path
        self._numbers: dict[Subject, int] = {}
        self._events: Sequence[Event] = ()
        self._notices: Sequence[Mapping[str, Any]] = ()
        self._calls: Mapping[Resource, Records] = {}
        self._saved_until, self._added = 0.0, _MOST_ADDED
        self._stamp: tuple[int, ...] = ()
        with _translated_errors():
            self._db = sqlite3.connect(
                path, patience, isolation_level=None, check_same_thread=False
            )
        try:
            with _translated_errors():
                self._lock_and_prepare(to_write)
        except Exception:
            self.close()
            raise

    def _lock_and_prepare(self, to_write: bool) -> None:
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("BEGIN EXCLUSIVE" if to_write else "BEGIN")
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise NotOurs
        if to_write and not version:
            db.execute("CREATE TABLE saves (id INTEGER PRIMARY KEY, about BLOB, figures BLOB)")
            db.execute(f"PRAGMA user_version = {VERSION}")
        db.execute("COMMIT")
        db.executescript("PRAGMA cache_size = -128; PRAGMA journal_size_limit = 65536")

    def close(self) -> None:
        self._db.close()

    @property
    def was_touched(self) -> bool:
        """Whether someone has removed or overwritten it, which SQLite would not notice."""
        return bool(self._stamp) and (not os.path.exists(self.path) or self._stamp != self._stat())

    def _stat(self) -> tuple[int, ...]:
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read(self) -> Saved:
        starts: list[float] = []
        ends: list[float] = []
        subjects: list[Subject] = []
        series: dict[Subject, Series] = {}
        about: dict[str, Any] = {"events": [], "warnings": [], "boot_time": 0.0}
        with _translated_errors():
            for row in self._db.execute("SELECT about, figures FROM saves ORDER BY id"):
                about |= json.loads(zlib.decompress(row[0]))
                subjects += map(stored_subject, about["subjects"])
                figures, at = array("f", zlib.decompress(row[1])), 0
                for number, first, count in about["series"]:
                    floors, peaks = figures[at : at + count], figures[at + count : at + 2 * count]
                    _extend(series, subjects[number], len(starts), Series(first, floors, peaks))
                    at += 2 * count
                starts += about["starts"]
                ends += about["ends"]
            events = [Event(*each[:7], pids=tuple(each[7])) for each in about["events"]]  # type: ignore[misc]
            past = Past(starts, ends, series, events, self._read_calls())
        return Saved(past, about["warnings"], about["boot_time"], about.get("notices", ()))

    def _read_calls(self) -> Mapping[Resource, Records]:
        found: dict[Resource, dict[tuple[Identity, str], tuple[MeasuredCall, ...]]] = {}
        if not self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'calls'").fetchone():
            return found
        for (records,) in self._db.execute("SELECT records FROM calls"):
            for subject, method, entries in json.loads(zlib.decompress(records)):
                resource, process = stored_subject(subject)
                if isinstance(process, Identity) and entries:
                    calls = tuple(MeasuredCall(process, method, *each) for each in entries)
                    found.setdefault(resource, {})[process, method] = calls
        self._calls = found
        return found

    def write(self, saved: Saved) -> None:
        """After a failure, open the file again."""
        past = saved.past
        is_whole = (
            self._added >= _MOST_ADDED
            or len(self._numbers) > 2 * len(past.series) + 100  # Most of them have ended.
            or past.ends[-1] < self._saved_until  # The clock was set back.
        )
        if is_whole:
            self._numbers, self._events, self._notices, self._saved_until = {}, (), (), 0.0
        cut = bisect_right(past.ends, self._saved_until)
        row, calls = self._row(saved, cut), _large_calls(past)
        records = _calls_row(calls) if calls != self._calls else None
        with _translated_errors():
            self._db.execute("BEGIN")
            if is_whole:
                self._db.execute("DELETE FROM saves")
            self._db.execute("INSERT INTO saves (about, figures) VALUES (?, ?)", row)
            if records:  # Release 0.2 knows no such table, and leaves it alone.
                self._db.execute("CREATE TABLE IF NOT EXISTS calls (id PRIMARY KEY, records BLOB)")
                self._db.execute("REPLACE INTO calls VALUES (1, ?)", (records,))
            self._db.execute("COMMIT")
        self._calls, self._notices = calls, saved.notices
        self._added = 0 if is_whole else self._added + max(1, len(past.ends) - cut)
        self._events, self._saved_until, self._stamp = past.events, past.ends[-1], self._stat()

    def _row(self, saved: Saved, cut: int) -> tuple[bytes, bytes]:
        """The intervals from `cut` on."""
        past, numbers = saved.past, self._numbers
        new, index, figures = [], [], array("f")
        for subject, series in past.series.items():
            skipped = max(0, cut - series.first)
            if (count := len(series.floors) - skipped) > 0:
                if (number := numbers.get(subject)) is None:
                    number = numbers[subject] = len(numbers)
                    new.append(subject)
                index.append((number, -1 if skipped else series.first - cut, count))
                figures += series.floors[skipped:]
                figures += series.peaks[skipped:]
        about: dict[str, object] = {
            "boot_time": saved.boot_time,
            # Thinning may have merged the first with some that are already saved.
            "starts": [max(start, self._saved_until + 1e-6) for start in past.starts[cut:]],
            "ends": past.ends[cut:],
            "subjects": new,
            "series": index,
            "warnings": saved.warnings,
        }
        if past.events != self._events:
            about["events"] = [[getattr(e, name) for name in _EVENT_FIELDS] for e in past.events]
        if saved.notices != self._notices:
            about["notices"] = saved.notices
        text = json.dumps(about, separators=(",", ":"))
        return zlib.compress(text.encode(), 1), zlib.compress(figures.tobytes(), 1)


def _large_calls(past: Past) -> dict[Resource, Records]:
    """Returns the records that can be a phase's. The rest change all the time, and say little."""
    return {
        resource: large
        for resource, records in past.calls.items()
        if (large := {k: v for k, v in records.items() if any(c.joint_rise >= LARGE for c in v)})
    }


def _calls_row(calls: Mapping[Resource, Records]) -> bytes:
    rows = [
        (Subject(resource, process), method, [call[2:] for call in entries])
        for resource, records in calls.items()
        for (process, method), entries in records.items()
    ]
    return zlib.compress(json.dumps(rows, separators=(",", ":")).encode(), 1)


def version_of(path: str) -> int:
    """From the header, so that no lock is needed. 0 if it is no SQLite file."""
    with open(path, "rb") as file:
        header = file.read(64)
    return int.from_bytes(header[60:], "big") if header.startswith(b"SQLite format 3") else 0


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        if "locked" in str(error):
            raise NotOurs from None
        is_damage = "table" in str(error) or "column" in str(error) or "format" in str(error)
        raise Damaged(error) if is_damage else OSError(str(error)) from None
    except (sqlite3.Error, zlib.error, ValueError, LookupError, TypeError) as error:
        raise Damaged(error) from None


def _extend(series: dict[Subject, Series], subject: Subject, offset: int, more: Series) -> None:
    """`more.first` counts from `offset`, and is -1 for a series that goes on."""
    known = series.get(subject)
    if known is None or more.first >= 0:
        series[subject] = Series(offset + max(0, more.first), more.floors, more.peaks)
        return
    missed = offset - known.stop
    known.floors += known.floors[-1:] * missed + more.floors
    known.peaks += known.peaks[-1:] * missed + more.peaks
