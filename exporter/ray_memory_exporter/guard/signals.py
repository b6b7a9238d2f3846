"""Signals a process through a pidfd, so that no other can be hit in its place.

A process's open folder in procfs is a pidfd. The kernel refuses it for a process outside the
sender's pid namespace, and it never comes to mean a later process with the same pid.
"""

import ctypes
import errno
import glob
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ray_memory_exporter.model.readings import ProcessKey
from ray_memory_exporter.support.errors import UserError

# Called by number, because conda's builds of Python lack `signal.pidfd_send_signal`.
_PIDFD_SEND_SIGNAL = 424


def check_support(procfs: str) -> None:
    try:
        with _folder(f"{procfs}/self") as pidfd:
            _send(pidfd, 0)
    except OSError as error:
        raise UserError(
            f"the guard cannot restart actors without a pidfd ({error.strerror}): it needs"
            f" Linux 5.1, a seccomp profile that allows pidfd_send_signal, and itself in {procfs}"
        ) from None


def kill(procfs: str, key: ProcessKey) -> None:
    """Kills a worker, and its descendants in its process group, as Ray does since 2.57.

    On older Ray those would live on, and an engine among them would keep the GPU from the new
    actor. Raises ProcessLookupError if the worker has ended, and OSError if it is out of reach.
    """
    with _folder(f"{procfs}/{key[0]}") as worker:
        _, group, started = _status(worker)
        if started != key[1]:
            raise ProcessLookupError
        descendants = _descendants(procfs, key[0], group)
        # A process that is asked to end goes on allocating, and there is no time for that.
        _send(worker, signal.SIGKILL)
    for pid, started in descendants:
        with suppress(OSError), _folder(f"{procfs}/{pid}") as descendant:
            if _status(descendant)[2] == started:
                _send(descendant, signal.SIGKILL)


def _descendants(procfs: str, pid: int, group: int) -> list[ProcessKey]:
    found = []
    for path in glob.glob(f"{glob.escape(procfs)}/{pid}/task/*/children"):
        children: list[str] = []
        with suppress(OSError):
            children = Path(path).read_text().split()
        for child in map(int, children):
            with suppress(OSError), _folder(f"{procfs}/{child}") as folder:
                parent, its_group, started = _status(folder)
                if (parent, its_group) == (pid, group):
                    found += [(child, started), *_descendants(procfs, child, group)]
    return found


def _status(folder: int) -> tuple[int, int, float]:
    """A process's parent, process group and start time."""
    try:
        with open("stat", "rb", opener=partial(os.open, dir_fd=folder)) as file:
            fields = file.read().rpartition(b") ")[2].split()
    except FileNotFoundError:
        raise ProcessLookupError from None
    return int(fields[1]), int(fields[2]), int(fields[19]) / os.sysconf("SC_CLK_TCK")


@contextmanager
def _folder(path: str) -> Iterator[int]:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH)) from None
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _send(pidfd: int, number: int) -> None:
    arguments = map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
