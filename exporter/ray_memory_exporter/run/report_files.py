"""Writes reports and reads them back. The user's folder keeps the latest hundred."""

import contextlib
import json
import os
import time
from dataclasses import asdict
from pathlib import Path

from ray_memory_exporter.errors import UserError
from ray_memory_exporter.incidents.store import default_directory
from ray_memory_exporter.run.report import VERSION, Report

MOST_KEPT = 100
_LARGEST_FILE = 16 << 20
_LATEST_TIME = 1e10
_NAMES = "run-*.json"


def folder() -> Path:
    return Path(default_directory()).with_name("reports")


def to_json(report: Report) -> str:
    return json.dumps(asdict(report), indent=1) + "\n"


class ChosenFile:
    """The file of --report, tried before the job starts."""

    def __init__(self, name: str) -> None:
        self.path = os.path.abspath(os.path.expanduser(name))
        self._stream = None
        try:
            if name.endswith(os.sep) or os.path.isdir(self.path):
                raise IsADirectoryError(0, "it must name a file, not a folder")
            is_new = not os.path.lexists(self.path)
            stream = open(self.path, "a")  # noqa: SIM115
        except OSError as error:
            raise UserError(f"cannot write --report {name}: {error.strerror}") from None
        if os.path.isfile(self.path) and not self.path.startswith(("/dev/fd/", "/dev/std")):
            stream.close()
        else:
            self._stream = stream  # a pipe or a device, which may not open a second time
        if is_new:
            os.unlink(self.path)

    def write(self, report: Report) -> None:
        with self._stream or open(self.path, "w") as stream:
            stream.write(to_json(report))


def keep(report: Report) -> str:
    """Into the user's folder, over what the same run wrote before. Returns the path."""
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(report.started))
    path = folder() / f"run-{stamp}-{os.getpid()}.json"
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    part = path.with_suffix(".part")
    try:
        part.write_text(to_json(report))
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)
    for old in kept()[MOST_KEPT:]:
        old.unlink(missing_ok=True)
    return str(path)


def kept() -> list[Path]:
    """The last written first."""
    found = []
    for path in folder().glob(_NAMES):
        with contextlib.suppress(OSError):
            found.append((path.stat().st_mtime_ns, path))
    return [path for _, path in sorted(found, reverse=True)]


def read(path: str) -> Report:
    import cattrs

    try:
        with open(path, "rb") as file:
            content = json.loads(file.read(_LARGEST_FILE), parse_constant=int)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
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
