"""Writes reports and reads them back. The user's folder keeps the latest hundred."""

import contextlib
import errno
import json
import os
import re
import shutil
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from ray_memory_exporter.run.report import VERSION, Report
from ray_memory_exporter.settings import default_directory
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import decode, size

MOST_KEPT = 100
_LARGEST_FILE = 16 << 20
_LATEST_TIME = 1e10
_NAMES = "run-*.json"
_INCIDENT = re.compile(r'"format"\s*:\s*"ray-memory-exporter\\?/incident"')
# A file may be writable where its folder is not, or be mounted into a container by itself.
_NOT_REPLACEABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY, errno.ENAMETOOLONG)


def folder() -> Path:
    return Path(default_directory()).with_name("reports")


def to_json(report: Report) -> str:
    return json.dumps(asdict(report), indent=1) + "\n"


def write_whole(name: str | Path, content: bytes) -> None:
    """Replaces a file's content. If the writer is killed, the file has the old or the new."""
    path = Path(os.path.realpath(name))
    part = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with part.open("wb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, part)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            part.unlink()
        if error.errno not in _NOT_REPLACEABLE:
            raise
        path.write_bytes(content)


def chosen_path(name: str) -> str:
    """Returns the absolute path of --report."""
    path = os.path.abspath(os.path.expanduser(name))
    if name.endswith(os.sep) or os.path.isdir(path):
        raise UserError(f"cannot write --report {name}: it must name a file, not a folder")
    return path


def is_stream(path: str) -> bool:
    """Whether it is a pipe, a device or a descriptor, which can take one report only."""
    is_descriptor = path.startswith(("/dev/fd/", "/dev/std", "/proc/"))
    return is_descriptor or (os.path.exists(path) and not os.path.isfile(path))


class ClaimedFile:
    """Puts an empty report into the file of --report before the job starts.

    Otherwise a run that is killed early would leave the report of an earlier run there.
    """

    def __init__(self, name: str | None, program: str) -> None:
        path = None if name is None else chosen_path(name)
        self._path = None if path is None or is_stream(path) else Path(path)
        self._previous: tuple[bytes, os.stat_result] | None = None
        if self._path:
            empty = Report(VERSION, [], program, started=time.time(), ended=time.time())
            try:
                with contextlib.suppress(FileNotFoundError), self._path.open("r+b") as file:
                    self._previous = file.read(), os.fstat(file.fileno())
                write_whole(self._path, to_json(empty).encode())
            except OSError as error:
                raise UserError(f"cannot write --report {name}: {error.strerror}") from None

    def give_back(self) -> None:
        """Leaves the file as it was found, for a run that was refused."""
        with contextlib.suppress(OSError):
            if self._path and self._previous:
                content, status = self._previous
                write_whole(self._path, content)
                os.utime(self._path, ns=(status.st_atime_ns, status.st_mtime_ns))
            elif self._path:
                self._path.resolve().unlink()

    def finish(self, exit_status: int | None, caveat: str) -> None:
        """Adds the job's end to the last report, if the watcher did not."""
        with contextlib.suppress(OSError, UserError):
            if self._path and (report := read(str(self._path))).exit_status is None:
                report.exit_status, report.ended = exit_status, time.time()
                report.caveats.insert(0, caveat)
                write_whole(self._path, to_json(report).encode())


def rescue(content: bytes, suffix: str) -> str:
    """Writes a file that has no other place into the temporary folder, and returns its path."""
    descriptor, path = tempfile.mkstemp(suffix, "ray-memory-report-")
    with open(descriptor, "wb") as file:
        file.write(content)
    return path


def keep(report: Report) -> str:
    """Writes it into the user's folder, over this run's earlier one, and returns the path."""
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(report.started))
    path = folder() / f"run-{stamp}-{os.getpid()}.json"
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    write_whole(path, to_json(report).encode())
    for old in kept()[MOST_KEPT:]:
        old.with_suffix(".html").unlink(missing_ok=True)
        old.unlink(missing_ok=True)
    return str(path)


def kept() -> list[Path]:
    """Returns the reports in the user's folder, the last written first."""
    found = []
    for path in folder().glob(_NAMES):
        with contextlib.suppress(OSError):
            found.append((path.stat().st_mtime_ns, path))
    return [path for _, path in sorted(found, reverse=True)]


def read(path: str) -> Report:
    return parse(read_text(path), path)


def read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _LARGEST_FILE:
        raise UserError(f"{path} is no report of `run`: it is larger than {size(_LARGEST_FILE)}")
    return decode(content)


def is_an_incident(text: str) -> bool:
    return bool(_INCIDENT.search(text))


def parse(text: str, path: str) -> Report:
    import cattrs

    if is_an_incident(text):
        raise UserError(f"{path} is an incident: `explain` judges it, and `report --html` draws it")
    try:
        content = json.loads(text, parse_constant=int)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is no report of `run`: it is not JSON ({error})") from None
    if not isinstance(content, dict) or not {"version", "groups"} <= content.keys():
        raise UserError(f"{path} is no report of `run`: it lacks `version` or `groups`")
    if content["version"] != VERSION:
        version = repr(content["version"])[:20]
        raise UserError(f"{path} has version {version}; this release reads version {VERSION}")
    try:
        report = cattrs.structure(content, Report)
    except cattrs.BaseValidationError as error:
        raise UserError(f"{path} is damaged: {cattrs.transform_error(error)[0]}") from None
    if not 0 <= report.started < _LATEST_TIME:
        raise UserError(f"{path} is damaged: `started` is no time")
    return report
