"""The descriptors that `run` inherits belong to the job."""

import contextlib
import os
import sys


def reserve_standard() -> None:
    """Fills descriptors 0 to 2 if closed, lest a pipe of ours become the job's input or output."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)


def release_inherited() -> None:
    """Lets go of all but standard error, so that a pipe's other end sees the job close it."""
    if sys.platform == "win32":
        return
    with open(os.devnull, "r+b") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if descriptor != 2 and os.get_inheritable(descriptor):
                    os.dup2(nothing.fileno(), descriptor)
