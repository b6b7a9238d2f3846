"""Signals a process through a pidfd, so that no other can be hit in its place.

A process's open folder in procfs is a pidfd. The kernel refuses it for a process outside the
sender's pid namespace, and it never comes to mean a later process with the same pid.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ray_memory_exporter.errors import UserError
from ray_memory_exporter.readings import ProcessKey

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


def send(procfs: str, key: ProcessKey, number: int) -> None:
    """Raises ProcessLookupError if that process has ended, and OSError if it is out of reach."""
    try:
        with _folder(f"{procfs}/{key[0]}") as pidfd:
            with open("stat", "rb", opener=partial(os.open, dir_fd=pidfd)) as file:
                ticks = int(file.read().rpartition(b") ")[2].split()[19])
            if ticks / os.sysconf("SC_CLK_TCK") != key[1]:
                raise ProcessLookupError
            _send(pidfd, number)
    except FileNotFoundError:
        raise ProcessLookupError from None


@contextmanager
def _folder(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _send(pidfd: int, number: int) -> None:
    arguments = map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
