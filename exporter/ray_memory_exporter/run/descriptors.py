"""The descriptors that `run` inherits belong to the job."""

import contextlib
import os
import sys


def reserve_standard() -> None:
    """One that came closed stays closed for the job, and never becomes a pipe of ours."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)


def release_inherited() -> None:
    """All but standard error. Whoever is at the other end of a pipe must see the job close it."""
    if sys.platform == "win32":
        return
    with open(os.devnull, "r+b") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if descriptor != 2 and os.get_inheritable(descriptor):
                    os.dup2(nothing.fileno(), descriptor)
