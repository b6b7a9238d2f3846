"""Follows one log file through rotation, reading each line once and keeping no descriptor."""

import contextlib
import time
import zlib
from collections.abc import Callable, Iterator
from itertools import count

from ray_memory_exporter.logs.matcher import Hit
from ray_memory_exporter.sources.files import File, Folder, NotPlainFile

Scan = Callable[[bytes], list[Hit]]

BLOCK = 64 << 10
_OVERLAP = 2 << 10  # A longer line is read in pieces, and a message may straddle two.
_MARK_BYTES = 256
_FOLLOW_ROTATED_SECONDS = 300.0
_MAX_BACKUPS = 64
_NO_SUCH_LOG = (FileNotFoundError, PermissionError, NotPlainFile)  # Other errors may pass.
_CLOCK_SLACK = 0.02  # Files are stamped by a coarser clock than time.time's.


class _Cursor:
    """A place in one file, and enough of what lies before it to know that file again."""

    __slots__ = ("inode", "line_counted", "mark", "name", "offset", "read_at")

    def __init__(self, name: str, offset: int = 0, inode: int | None = None) -> None:
        self.name, self.offset, self.inode = name, offset, inode
        self.mark: int | None = None
        self.line_counted = False
        self.read_at = time.monotonic()

    def same_content(self, file: File) -> bool:
        if file.status.st_size < self.offset:
            return False
        return self.mark is None or self.mark == _mark(file, self.offset)

    def fits(self, file: File) -> bool:
        return self.inode in (None, file.status.st_ino) and self.same_content(file)


def _mark(file: File, offset: int) -> int:
    length = min(offset, _MARK_BYTES)
    return zlib.crc32(file.read(offset - length, length), zlib.crc32(file.read(0, length)))


class Tail:
    __slots__ = ("_current", "_looked_at", "_rotated", "lag")

    def __init__(self, name: str, offset: int = 0) -> None:
        self._current = _Cursor(name, offset)
        self._rotated: tuple[_Cursor, ...] = ()
        self._looked_at = time.time()
        self.lag = 0  # bytes known to be unread

    @property
    def offset(self) -> int:
        return self._current.offset

    @property
    def follows_rotated(self) -> bool:
        return bool(self._rotated)

    def follows(self, file: File) -> bool:
        """Whether this file is already being read, under whatever name."""
        return any(each.offset and each.fits(file) for each in (self._current, *self._rotated))

    def skip_history(self, folder: Folder) -> None:
        with contextlib.suppress(OSError), folder.file(self._current.name) as file:
            cursor = self._current
            cursor.inode, cursor.offset = file.status.st_ino, file.status.st_size
            cursor.mark = _mark(file, cursor.offset)

    def behind(self, folder: Folder) -> int:
        try:
            return max(self.lag, folder.stat(self._current.name).st_size - self._current.offset)
        except OSError:
            return self.lag

    def unchanged(self, folder: Folder) -> bool:
        """A cheap look, for where changes cannot be watched."""
        try:
            status = folder.stat(self._current.name)
        except FileNotFoundError:
            return self._current.inode is None
        same = (status.st_ino, status.st_size) == (self._current.inode, self._current.offset)
        return same and status.st_mtime < self._looked_at - 1

    def read(
        self, folder: Folder, scan: Scan, hits: list[Hit], limit: int, final: bool = False
    ) -> int:
        """Add the hits in about `limit` new bytes to `hits`, and say how many bytes were read.
        `final` says that the writer has ended, so a last line without a newline is whole."""
        reader = _Reader(scan, hits, limit, final)
        name, looked_at = self._current.name, time.time()
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(folder.file(name))
            except FileNotFoundError:
                file = None
            if self._has_moved(folder, file):
                self._rotate(folder)
            self._rotated = tuple(c for c in self._rotated if _drain(folder, name, c, reader))
            if file:
                reader.read(file, self._current)
        self._looked_at, self.lag = looked_at, reader.unread
        return limit - reader.allowance

    def _has_moved(self, folder: Folder, file: File | None) -> bool:
        cursor = self._current
        if not (cursor.fits(file) if file else cursor.inode is None):
            return True
        # With nothing read yet there is nothing to compare, but a backup gives a rotation away.
        return cursor.offset == 0 and any(backups(folder, cursor.name))

    def _rotate(self, folder: Folder) -> None:
        """Find where the file went, by rename or by copy, and any that came and went unseen."""
        old = self._current
        name = old.name
        unseen = []
        for backup, file in backups(folder, name):
            inode = file.status.st_ino
            if any(cursor.fits(file) for cursor in self._rotated):
                break
            is_new = file.status.st_mtime >= self._looked_at - _CLOCK_SLACK
            if (is_new and old.offset and old.same_content(file)) or (old.inode and old.fits(file)):
                old.inode = inode
                break
            if is_new:
                unseen.append(_Cursor(backup, 0, inode))
        self._current, old.read_at = _Cursor(name), time.monotonic()
        kept = [old] if old.inode is not None else []
        self._rotated = (*self._rotated, *kept, *reversed(unseen))[-_MAX_BACKUPS:]


def backups(folder: Folder, name: str) -> Iterator[tuple[str, File]]:
    """`NAME.1`, `NAME.2` and so on, newest first. A rotation in progress leaves one gap."""
    missing = 0
    for number in count(1):
        if missing > 1 or number > _MAX_BACKUPS:
            return
        try:
            with folder.file(f"{name}.{number}") as file:
                yield f"{name}.{number}", file
        except _NO_SUCH_LOG:
            missing += 1


def _drain(folder: Folder, live_name: str, cursor: _Cursor, reader: "_Reader") -> bool:
    """Read on in a rotated file, wherever it has moved. False once it is gone or long silent."""
    for name in _places(folder, live_name, cursor):
        with contextlib.suppress(*_NO_SUCH_LOG), folder.file(name) as file:
            if name != live_name and cursor.fits(file):
                silent = time.monotonic() - cursor.read_at > _FOLLOW_ROTATED_SECONDS
                cursor.name = name
                reader.read(file, cursor, final=silent)
                return not silent or cursor.offset < file.status.st_size
    return False


def _places(folder: Folder, live_name: str, cursor: _Cursor) -> Iterator[str]:
    yield cursor.name
    yield from [name for name, _ in backups(folder, live_name)]
    yield from [entry.name for entry in folder.entries() if entry.inode() == cursor.inode]


class _Reader:
    def __init__(self, scan: Scan, hits: list[Hit], allowance: int, final: bool) -> None:
        self._scan, self._final = scan, final
        self.allowance = allowance
        self.hits = hits
        self.unread = 0

    def read(self, file: File, cursor: _Cursor, final: bool = False) -> None:
        start, size = cursor.offset, file.status.st_size
        cursor.inode = file.status.st_ino
        try:
            while cursor.offset < size:
                if self.allowance <= 0:
                    self.unread += size - cursor.offset
                    break
                block = file.read(cursor.offset, BLOCK)
                if not (taken := self._take(block, cursor, final or self._final)):
                    break
                cursor.offset += taken
                self.allowance -= taken
        finally:
            if cursor.offset != start or cursor.mark is None:
                cursor.mark, cursor.read_at = _mark(file, cursor.offset), time.monotonic()

    def _take(self, block: bytes, cursor: _Cursor, final: bool) -> int:
        """Scan the whole lines of a block, and say how many bytes are done with."""
        end = block.rfind(b"\n") + 1
        if not end and len(block) < BLOCK:
            if not final:
                return 0  # The rest of the line is yet to be written.
            end = len(block)
        if cursor.line_counted:
            rest = block.find(b"\n") + 1
            cursor.line_counted = not rest
            return rest or len(block)
        if end:
            self.hits += self._scan(block[:end])
            return end
        hits = self._scan(block)
        self.hits += hits
        cursor.line_counted = any(hit.count for hit in hits)
        return BLOCK - _OVERLAP
