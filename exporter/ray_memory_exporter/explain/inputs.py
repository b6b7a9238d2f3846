"""Recognises what the user named, and turns it into logs that are streams of UTF-8."""

import codecs
import gzip
import io
import json
import os
import re
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import printable

_CHUNK = 1 << 16
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\xfd7zXZ\x00": "compressed with xz; pipe it in with `xzcat`",
    b"BZh91AY": "compressed with bzip2; pipe it in with `bzcat`",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it in with `zstdcat`",
    b"\x89PNG": "a picture; `explain` needs the log as text",
    b"\xff\xd8\xff": "a picture; `explain` needs the log as text",
    b"%PDF-": "a PDF; `explain` needs the log as text",
    b"\x7fELF": "a program or a core dump, not a text log",
}
_LEADING_NULS = re.compile(rb"\A\x00{4,}")
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
# The logs of a Ray session that can show a cause, the most telling first. The others repeat them.
_SESSION_LOGS = (
    r"raylet(\.\d+)?\.out",
    r"job-driver-.*\.log",
    r"raylet(\.\d+)?\.err",
    r"event_(RAYLET|GCS)\.log",
    r"worker-.*\.err",
    r"worker-.*\.out",
)
_WORKER_PID = re.compile(r"worker-[0-9a-f]+-(?:[0-9a-f]+-)?(\d{1,7})\.(?:err|out)")


@dataclass(frozen=True)
class Log:
    name: str  # within a folder; empty for a single input
    chunks: Iterator[bytes]
    pid: int | None = None  # of the worker that wrote it


class Input:
    """A file, a folder or standard input. `warn` hears of whatever part could not be read."""

    def __init__(self, argument: str, warn: Callable[[str], None]) -> None:
        self.name = "standard input" if argument == "-" else printable(argument)
        self.bytes_read = 0
        self.size = 0  # as stored; 0 if unknown
        self._argument, self._warn = argument, warn

    def logs(self) -> Iterator[Log]:
        """Yields the one log of a file or of standard input, or each log of a session."""
        try:
            if self._argument == "-":
                yield from self._single(sys.stdin.buffer)
            elif os.path.isdir(self._argument):
                yield from self._session(Path(self._argument))
            else:
                with open(self._argument, "rb") as file:
                    yield from self._single(file)
        except OSError as error:
            raise UserError(f"cannot read {self.name}: {error.strerror}") from None

    def _single(self, file: BinaryIO) -> Iterator[Log]:
        status = os.fstat(file.fileno())
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        yield Log("", self._text(file, self.name))

    def _session(self, folder: Path) -> Iterator[Log]:
        places = (folder / "session_latest" / "logs", folder / "logs", folder)
        root, paths = next(((p, found) for p in places if (found := _ray_logs(p))), (folder, []))
        if not paths:
            raise UserError(
                f"{self.name} holds no Ray logs; name one log file, a session folder such as"
                " /tmp/ray/session_latest, or a folder of incidents"
            )
        self.size = sum(path.stat().st_size for path in paths)
        for path in paths:
            name = printable(str(path.relative_to(root)))
            worker = _WORKER_PID.match(path.name)
            yield Log(name, self._session_file(path, name), int(worker[1]) if worker else None)
        if not self.bytes_read:
            raise UserError(f"the Ray logs in {self.name} are empty or could not be read")

    def _session_file(self, path: Path, name: str) -> Iterator[bytes]:
        try:
            with path.open("rb") as file:
                if file.peek(1):
                    yield from self._text(file, name)
        except OSError as error:
            self._warn(f"skipped {name}: {error.strerror}")
        except UserError as error:
            self._warn(f"skipped: {error}")

    def _text(self, file: BinaryIO, name: str) -> Iterator[bytes]:
        stored = io.BufferedReader(_Counted(file, self), _CHUNK)
        chunks = self._chunks(stored, name)
        # A crash or a rotation by truncation leaves runs of NUL in a good log.
        head = next(filter(None, (_LEADING_NULS.sub(b"", chunk) for chunk in chunks)), b"")
        for start, what in _NOT_TEXT.items():
            if head.startswith(start):
                raise UserError(f"{name} is {what}")
        encoding = json.detect_encoding(head)  # UTF-8, -16 or -32, whatever the text is
        decoder = codecs.getincrementaldecoder(encoding)("replace")
        checked = False
        while head:
            chunk = head if encoding == "utf-8" else decoder.decode(head).encode("utf-8", "replace")
            chunk = chunk.replace(b"\0", b"") if b"\0" in chunk else chunk
            if not checked and chunk.strip():
                if len(chunk) - len(chunk.translate(None, _CONTROL_BYTES)) > len(chunk) / 25:
                    raise UserError(f"{name} is binary, not a text log")
                checked = True
            yield chunk
            head = next(chunks, b"")
        if not checked:
            raise UserError(f"{name} is empty: it holds no text")

    def _chunks(self, stored: "io.BufferedReader[_Counted]", name: str) -> Iterator[bytes]:
        source = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == b"\x1f\x8b" else stored
        delivered = False
        try:
            # Not `read`, which drops what it has decompressed when it meets the damage.
            while chunk := source.read1(_CHUNK):
                delivered = True
                yield chunk
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            if not delivered:
                raise UserError(f"{name} is a damaged gzip file: {printable(str(error))}") from None
            self._warn(f"{name} is cut short or damaged; the verdict is for what could be read")
        except OSError as error:
            raise UserError(f"cannot read {name}: {error.strerror}") from None


class _Counted(io.RawIOBase):
    """Counts stored bytes for the progress line, and fills each read even from a pipe."""

    def __init__(self, file: BinaryIO, owner: Input) -> None:
        self._file, self._owner = file, owner

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._owner.bytes_read += len(data)
        return len(data)


def _ray_logs(folder: Path) -> list[Path]:
    paths = sorted([*folder.glob("*"), *folder.glob("events/*"), *folder.glob("old/*")])
    return [
        path
        for pattern in _SESSION_LOGS
        for path in paths
        if re.fullmatch(pattern + r"(\.\d+)?(\.gz)?", path.name) and path.is_file()
    ]
