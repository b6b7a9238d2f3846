"""Steps that the job must not come between.

Python switches threads only while it runs bytecode. So a chain of iterators and functions that are
all written in C, drained by one call, runs as one step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import repeat, starmap
from operator import getitem, methodcaller
from typing import Any

_call = methodcaller("__call__")


def uninterrupted(*steps: Callable[[], Any]) -> list[Any]:
    """The results of functions written in C, called one after another."""
    return list(map(_call, steps))


def lazily(function: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    """Calls `function` anew for each item, for use within such a chain."""
    return starmap(function, repeat(arguments))


def either(
    condition: Iterator[bool], then: Iterator[Any], otherwise: Iterator[Any]
) -> Iterator[Any]:
    """The `if` of such a chain: for each item it advances only one of the two branches."""
    return map(next, map(getitem, repeat((otherwise, then)), condition))
