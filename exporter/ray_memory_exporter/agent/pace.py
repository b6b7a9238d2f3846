"""How much of the job's time a look may take.

The job loses time in two ways: while the agent keeps the GIL, and while it runs Python under
`tracemalloc`, which can be ten times slower. Both add to a debt, which time pays off at the rate
of the look's share.
"""

from __future__ import annotations

import resource
import time
from collections.abc import Callable
from typing import Any, TypeVar

from . import gil, unpatched

T = TypeVar("T")

_ASKED_SLICE, _UNASKED_SLICE = 0.005, 0.002  # seconds for which the GIL is kept at a time
_ASKED_SHARE = 0.8
# With the debt that tracing may run up, the job loses about a quarter of any second at most.
_UNASKED_SHARE, UNASKED_MOST_DEBT = 0.16, 0.06
# A slice that no thread of the job waited for costs only CPU time, so it counts for less.
_IDLE_AFTER, _IDLE_WEIGHT = 0.008, 1 / 3
_SHORTEST_REST, _SHORTEST_NAP, _LONGEST_NAP = 0.0002, 0.002, 0.01


class OutOfTime(Exception):
    """The request's time is up."""


class LostTheGil(Exception):
    """Something on the agent's thread released it, such as the job's audit hook."""


class Pace:
    """All its methods are called with the GIL kept."""

    def __init__(self, is_asked: bool, after_waiting: Callable[[], None]) -> None:
        self._share = _ASKED_SHARE if is_asked else _UNASKED_SHARE
        self._slice = _ASKED_SLICE if is_asked else _UNASKED_SLICE
        self._after_waiting = after_waiting
        self.deadline = float("inf")
        self.is_tracing = False
        self.debt = 0.0
        self._debt_of_slices = 0.0
        self._settled_at, self._kept, self._losses = time.monotonic(), gil.seconds_kept, gil.losses
        self._was_busy = True

    def is_due(self, allowance: float = 0) -> bool:
        return time.monotonic() - gil.taken_at > self._slice + allowance

    def breathe(self) -> None:
        """Lets the job run, if the slice is over. The caller holds none of the job's objects."""
        if self.is_due():
            self.rest()

    def rest(self) -> None:
        self.wait(unpatched.sleep, _SHORTEST_REST, is_probe=False)
        while self._debt_of_slices > 0 and time.monotonic() < self.deadline:
            owed = max(self._debt_of_slices / self._share, _SHORTEST_NAP)
            self.wait(unpatched.sleep, min(owed, _LONGEST_NAP))
        if gil.losses != self._losses:
            raise LostTheGil
        if time.monotonic() >= self.deadline:
            raise OutOfTime

    def wait(self, function: Callable[[Any], T], argument: object, is_probe: bool = True) -> T:
        """Calls a function that sleeps once. A second sleep was for the GIL: the job is busy."""
        before = _sleeps()
        result = gil.released(function, argument)
        if is_probe:
            self._was_busy = _sleeps() - before != 1
        self._settle()
        self._after_waiting()
        return result

    def charge(self, seconds: float) -> None:
        """Counts time in which the job was held up by something other than the GIL."""
        self._kept -= seconds

    def _settle(self) -> None:
        now = time.monotonic()
        passed, kept = now - self._settled_at, gil.seconds_kept - self._kept
        self._settled_at, self._kept = now, gil.seconds_kept
        if now - gil.job_ran_at > _IDLE_AFTER + kept:
            kept *= _IDLE_WEIGHT
        lost = passed if self.is_tracing and self._was_busy else kept
        self.debt = max(0, self.debt + lost - self._share * passed)
        self._debt_of_slices = max(-self._slice, self._debt_of_slices + kept - self._share * passed)


def _sleeps() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
