"""This user's running `run`s on this machine, so that `why` and `status` can find them."""

import contextlib
import json
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from ray_memory_exporter.views.status_client import ExporterAddress, parse_exporter_address


class RunningJob(NamedTuple):
    url: str
    pid: int  # of its watcher
    started: float  # likewise, since pids are reused
    command: str
    socket: str = ""  # where its watcher listens for this user, if its port has TLS or a password


def private_folder(create: bool = True) -> Path:
    """Raises OSError unless it is this user's alone. It ignores TMPDIR, which shells differ on."""
    if sys.platform == "win32":  # Each user has a temporary folder of their own.
        folder = Path(tempfile.gettempdir(), "ray-memory-exporter")
        if create:
            folder.mkdir(exist_ok=True)
        return folder
    folder = Path(f"/tmp/ray-memory-exporter-{os.geteuid()}")
    if create:
        folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o77:
        raise PermissionError(0, "it is not this user's alone", str(folder))
    return folder


@contextlib.contextmanager
def listed(url: str, command: str) -> Iterator[str]:
    """Lists the calling process for as long as the block runs. Yields a path for its socket."""
    me = psutil.Process()
    descriptor, path = tempfile.mkstemp(".json", "run-", private_folder())
    socket = str(Path(path).with_suffix(".sock"))
    try:
        with open(descriptor, "w") as file:
            json.dump(RunningJob(url, me.pid, me.create_time(), command, socket)._asdict(), file)
        yield socket
    finally:
        for each in (path, socket):
            with contextlib.suppress(OSError):
                os.unlink(each)


def running() -> list[RunningJob]:
    """Newest first. A killed watcher, or one in another container, is passed over."""
    jobs = []
    with contextlib.suppress(OSError):
        for path in private_folder(create=False).glob("run-*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError, psutil.Error):
                job = RunningJob(**json.loads(path.read_bytes()))
                if abs(psutil.Process(job.pid).create_time() - job.started) < 1:
                    jobs.append(job)
    return sorted(jobs, key=lambda job: job.started, reverse=True)


def with_socket(address: ExporterAddress) -> ExporterAddress:
    """The address, by way of its socket if it is that of one of this user's runs.

    The user then needs no authority, certificate or password: only they can open the folder.
    """
    for job in running():
        if os.path.exists(job.socket) and parse_exporter_address(job.url) == address:
            return replace(address, socket=job.socket)
    return address
