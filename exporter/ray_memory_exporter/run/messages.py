"""What the supervisor and the watcher tell each other, and how both speak to the user."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ray_memory_exporter.support.text import OWN_LINE, printable

LISTEN_ADDRESS = "127.0.0.1:0"
STILL_GROWING, NOT_JUDGED = 3, 4  # the exit statuses of --max-growth


class Ready(NamedTuple):
    """From the watcher. It sends a UserError instead if the flags are bad."""

    environment: Mapping[str, str]  # to add to the job's
    url: str  # of the live page


class Started(NamedTuple):
    pid: int
    time: float


class Ended(NamedTuple):
    """The watcher then says its last words, and exits with the status of --max-growth."""

    status: int | None  # negative for a signal; None if the supervisor was killed before the job
    time: float
    largest_resident: int = 0  # the kernel's record for the largest process that was waited for
    was_asked: bool = False  # A signal had asked it to end, so its status tells of no failure.


class Carrying(NamedTuple):
    """From the watcher, whose last words will have to wait for other nodes."""


class Staying(NamedTuple):
    """From the watcher, in place of its exit: it goes on following a job on a cluster."""

    gate: int


def own_lines(lines: Iterable[str]) -> str:
    return "".join(f"{OWN_LINE}{printable(line)}\n" for line in lines)


def say(*lines: str) -> None:
    """In one write, so that the job's own output cannot come between the lines."""
    with contextlib.suppress(OSError), open(os.dup(2), "w", errors="backslashreplace") as stream:
        stream.write(own_lines(lines))
