"""Runs a call that can hang, so that it costs its own readings and no others."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from ray_memory_exporter.blind_spots import Blind

T = TypeVar("T")
log = logging.getLogger(__name__)

_MAX_REST_SECONDS = 60.0
_WAITED_SECONDS = 0.8


class _Outcome(NamedTuple):
    value: object = None
    problem: Blind | None = None
    duration: float = 0.0
    finished: float = float("-inf")


class Probe(Generic[T]):
    """At most one call in flight, on a thread of its own.

    The last answer stands while the next call is within its deadline, and is dropped after that.
    One older than `max_age` is dropped sooner: once a scrape has waited for the next in vain.
    `rest` is how many times its own duration a call that worked waits before it runs again.
    """

    def __init__(
        self, what: str, deadline: float = 3.0, rest: float = 0.0, max_age: float = math.inf
    ) -> None:
        self._what, self._deadline, self._rest, self._max_age = what, deadline, rest, max_age
        self._outcome = _Outcome()
        self._started = float("-inf")
        self._idle = threading.Event()
        self._idle.set()

    def start(self, call: Callable[[], T], unless_newer_than: float = 0.0) -> None:
        now, last = time.monotonic(), self._outcome
        rest = 0.0 if last.problem else min(self._rest * last.duration, _MAX_REST_SECONDS)
        pause = max(unless_newer_than, rest)
        if not self._idle.is_set() or now - last.finished < pause:
            return
        self._started = now
        self._idle.clear()
        try:
            threading.Thread(target=self._run, args=(call,), daemon=True).start()
        except RuntimeError as error:  # the node is out of threads or memory
            self._finish(None, Blind.reading(self._what, error))

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._finish(call(), None)
        except Blind as problem:
            self._finish(None, problem.with_traceback(None))
        except Exception as error:
            if not isinstance(error, OSError) and self._outcome.problem is None:
                log.exception("Reading %s failed", self._what)
            self._finish(None, Blind.reading(self._what, error))

    def _finish(self, value: T | None, problem: Blind | None) -> None:
        now = time.monotonic()
        self._outcome = _Outcome(value, problem, now - self._started, now)
        self._idle.set()

    def wait(self, until: float, patience: float) -> None:
        """Patience runs from the call's start, so a hung call delays one sweep, not each."""
        self._idle.wait(max(0.0, min(until, self._started + patience) - time.monotonic()))

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    @property
    def is_overdue(self) -> bool:
        now, last = time.monotonic(), self._outcome
        is_stale = last.value is not None and now - last.finished > self._max_age
        return self.busy and now - self._started > (_WAITED_SECONDS if is_stale else self._deadline)

    @property
    def value(self) -> T | None:
        return None if self.is_overdue else self._outcome.value  # type: ignore[return-value]

    @property
    def problem(self) -> Blind | None:
        return Blind("timeout", self._what) if self.is_overdue else self._outcome.problem

    @property
    def duration(self) -> float:
        return time.monotonic() - self._started if self.is_overdue else self._outcome.duration
