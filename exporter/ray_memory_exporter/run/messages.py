"""What the supervisor and the watcher tell each other, and how both speak to the user."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ray_memory_exporter.support.text import OWN_LINE, printable

STILL_GROWING, NOT_JUDGED = 3, 4  # the exit statuses of --max-growth


class Ready(NamedTuple):
    """The watcher lets the job start. If the flags are bad, it sends a UserError instead."""

    environment: Mapping[str, str]  # to add to the job's
    url: str  # of the live page


class Started(NamedTuple):
    pid: int
    time: float


class Ended(NamedTuple):
    """The job has ended. The watcher then reports, and exits with the status of --max-growth."""

    status: int | None  # negative for a signal; None if the supervisor was killed before the job
    time: float
    largest_resident: int = 0  # the kernel's record for the largest process that was waited for
    was_asked: bool = False  # A signal had asked it to end, so its status tells of no failure.


class Carrying(NamedTuple):
    """The watcher follows a job on a cluster, so it will need longer for its report."""


class Staying(NamedTuple):
    """The watcher does not exit, since its job on a cluster goes on. `run` may end."""

    gate: int


def own_lines(lines: Iterable[str]) -> str:
    return "".join(f"{OWN_LINE}{printable(line)}\n" for line in lines)


def say(*lines: str) -> None:
    """Prints to standard error in one write, so that the job's output cannot come between."""
    with contextlib.suppress(OSError), open(os.dup(2), "w", errors="backslashreplace") as stream:
        stream.write(own_lines(lines))
