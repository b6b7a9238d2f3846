"""Which exporter to ask. Each `run` lists itself here, so that its user's commands can find it."""

import contextlib
import json
import os
import shutil
import socket
import stat
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.http import Address
from ray_memory_exporter.views.status_client import (
    DEFAULT_PORT,
    URL_VARIABLE,
    parse_exporter_address,
)

DEFAULT_HELP = f"${URL_VARIABLE}, else this machine's exporter, else your newest `run`"
OWNERS_SOCKET = "web.sock"  # in a run's folder
_THIS_MACHINE = Address("127.0.0.1", DEFAULT_PORT)


class RunningJob(NamedTuple):
    url: str
    pid: int  # of its watcher
    started: float  # likewise, since pids are reused
    command: str
    socket: str = ""  # where its watcher listens for this user, if its port has TLS or a password
    pid_namespace: int = 0  # Containers that share /tmp and start together have equal pids.


def _pid_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:  # The system has none.
        return 0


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
def listed(url: str, command: str) -> Iterator[Path]:
    """Lists the calling process for as long as the block runs, and yields a folder for its files.

    It also removes what killed runs have left.
    """
    for path, job in _entries():
        if not psutil.pid_exists(job.pid):
            _remove(path)
    me, folder = psutil.Process(), Path(tempfile.mkdtemp(prefix="run-", dir=private_folder()))
    path, its_socket = folder.with_suffix(".json"), str(folder / OWNERS_SOCKET)
    try:
        job = RunningJob(url, me.pid, me.create_time(), command, its_socket, _pid_namespace())
        path.write_text(json.dumps(job._asdict()))
        yield folder
    finally:
        _remove(path)


def _remove(entry: Path) -> None:
    shutil.rmtree(entry.with_suffix(""), ignore_errors=True)
    with contextlib.suppress(OSError):
        entry.unlink()


def _entries() -> list[tuple[Path, RunningJob]]:
    """Returns the listed runs with their files, without those of other containers."""
    entries = []
    with contextlib.suppress(OSError):
        for path in private_folder(create=False).glob("run-*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                job = RunningJob(**json.loads(path.read_bytes()))
                if job.pid_namespace in (0, _pid_namespace()):
                    entries.append((path, job))
    return entries


def running() -> list[RunningJob]:
    """Returns this user's runs, newest first. One whose watcher was killed is passed over."""
    jobs = []
    for _, job in _entries():
        with contextlib.suppress(psutil.Error, ValueError, TypeError):
            if abs(psutil.Process(job.pid).create_time() - job.started) < 1:
                jobs.append(job)
    return sorted(jobs, key=lambda job: job.started, reverse=True)


def find_exporter(given: str | None = None, or_a_run: bool = True) -> Address:
    """Returns the address that the user gave, or else the one that `DEFAULT_HELP` describes."""
    if given is not None:
        return _with_socket(parse_exporter_address(given))
    if own := os.environ.get(URL_VARIABLE):
        try:
            return find_exporter(own)
        except UserError as error:
            raise UserError(f"{URL_VARIABLE}: {error}") from None
    if or_a_run and (jobs := running()):
        try:
            socket.create_connection((_THIS_MACHINE.host, _THIS_MACHINE.port), timeout=1).close()
        except OSError:
            return find_exporter(jobs[0].url)
    return _with_socket(_THIS_MACHINE)


def all_exporters() -> list[Address]:
    """Returns each exporter that may know a process here: any that `find_exporter` could give."""
    found = []
    for url in (None, str(_THIS_MACHINE), *(job.url for job in running())):
        with contextlib.suppress(UserError):
            found.append(find_exporter(url, or_a_run=False))
    return list(dict.fromkeys(found))


def _with_socket(address: Address) -> Address:
    """Returns the address by way of its socket, if it is that of one of this user's runs.

    The user then needs no authority, certificate or password: only they can open the folder.
    """
    for job in running():
        if os.path.exists(job.socket) and parse_exporter_address(job.url) == address:
            return replace(address, socket=job.socket)
    return address
