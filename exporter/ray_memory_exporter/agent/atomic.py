"""Steps that the job must not come between.

Python switches threads only while it runs bytecode. So a chain of iterators and functions that are
all written in C, drained by one call to `list`, runs as one step.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from itertools import compress, repeat, starmap
from operator import methodcaller
from typing import Any

_call = methodcaller("__call__")


def uninterrupted(*steps: Callable[[], Any]) -> list[Any]:
    """The results of functions written in C, called one after another."""
    return list(map(_call, steps))


def lazily(function: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    """Calls `function` anew for each item, for use as a condition within such a chain."""
    return starmap(function, repeat(arguments))


def without_collection(*steps: Callable[[], Any]) -> list[Any]:
    """As `uninterrupted`, for steps whose allocations must not set off the job's collector."""
    was_on: list[bool] = []
    note = map(was_on.append, lazily(gc.isenabled))
    restore = map(_call, compress([gc.enable], was_on))
    try:
        return uninterrupted(note.__next__, gc.disable, *steps, _drain(restore))[2:-1]
    finally:
        list(restore)  # if a step failed


def _drain(iterator: Iterator[Any]) -> Callable[[], Any]:
    return map(list, (iterator,)).__next__
