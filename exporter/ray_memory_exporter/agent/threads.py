"""Starts the agent's threads so that the job notices as little as it can."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import resource
from collections.abc import Callable
from functools import partial

from . import statm, unpatched
from .atomic import uninterrupted

SMALL_STACK = 1 << 20
# Under an rlimit, what a thread and a capture take could fail the job's next allocation.
_LEAST_ROOM = 256 << 20


def has_room() -> bool:
    for kind, field in (resource.RLIMIT_AS, "address_space"), (resource.RLIMIT_DATA, "data"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            sizes = statm.read()
            if not sizes or limit - getattr(sizes, field) < _LEAST_ROOM:
                return False
    return True


def start(stack: int, work: Callable[..., None], *arguments: object) -> bool:
    """The stack's size is one setting for the whole process, so it is put back in the same step."""
    previous: list[int] = []
    change = map(previous.append, map(unpatched.stack_size, (stack,)))
    restore = map(unpatched.stack_size, previous)
    begin = partial(unpatched.start_new_thread, quietly, (work, *arguments))
    # The thread inherits the mask, so the job's signals never land on it.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        uninterrupted(change.__next__, begin, restore.__next__)
    except RuntimeError:  # The process may have no more threads, or is ending.
        list(restore)
        return False
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    return True


def quietly(work: Callable[..., object], *arguments: object) -> None:
    try:  # noqa: SIM105 (a context manager is an allocation, which can set off the collector)
        work(*arguments)
    except BaseException:
        pass
