"""Runs a call that can hang, so that it costs its own readings and no others."""

import contextlib
import logging
import math
import os
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.support.clock import Clock

T = TypeVar("T")
log = logging.getLogger(__name__)

_MAX_REST_SECONDS = 60.0
_WAITED_SECONDS = 0.8
_IDLE_THREAD_SECONDS = 120.0

# Starting a thread costs more than most calls do, so each stays on for the next. A
# ThreadPoolExecutor would not do: it keeps the program from ending while a call hangs.
_Inbox = queue.SimpleQueue[Callable[[], None]]
_idle_threads: list[_Inbox] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_threads.clear)


def _run_on_a_thread(call: Callable[[], None]) -> None:
    try:
        inbox = _idle_threads.pop()
    except IndexError:
        inbox = _Inbox()
        threading.Thread(target=_take_calls, args=(inbox,), name="probe", daemon=True).start()
    inbox.put(call)


def _take_calls(inbox: _Inbox) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_THREAD_SECONDS)()
            _idle_threads.append(inbox)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # It was picked just now, and a call is coming.
                _idle_threads.remove(inbox)
                return


class _Outcome(NamedTuple):
    value: object = None
    problem: Blind | None = None
    duration: float = 0.0
    finished: float = float("-inf")


class Probe(Generic[T]):
    """At most one call in flight, on another thread.

    The last answer stands while the next call is within its deadline, and is dropped after that.
    One older than `max_age` is dropped sooner: once a scrape has waited for the next in vain.
    `rest` is how many times its own duration a call that worked waits before it runs again.
    """

    def __init__(
        self,
        what: str,
        clock: Clock,
        deadline: float = 3.0,
        rest: float = 0.0,
        max_age: float = math.inf,
    ) -> None:
        self._what, self._deadline, self._rest, self._max_age = what, deadline, rest, max_age
        self._clock, self._outcome = clock, _Outcome()
        self._started = float("-inf")
        self._idle = threading.Event()
        self._idle.set()

    def start(self, call: Callable[[], T], unless_newer_than: float = 0.0) -> None:
        now, last = self._clock.monotonic(), self._outcome
        rest = 0.0 if last.problem else min(self._rest * last.duration, _MAX_REST_SECONDS)
        pause = max(unless_newer_than, rest)
        if not self._idle.is_set() or now - last.finished < pause:
            return
        self._started = now
        self._idle.clear()
        try:
            _run_on_a_thread(partial(self._run, call))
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
        now = self._clock.monotonic()
        self._outcome = _Outcome(value, problem, now - self._started, now)
        self._idle.set()

    def wait(self, until: float, patience: float) -> None:
        """Waits until `patience` after the call's start, so a hung call delays only one sweep."""
        self._idle.wait(max(0.0, min(until, self._started + patience) - self._clock.monotonic()))

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    @property
    def is_overdue(self) -> bool:
        now, last = self._clock.monotonic(), self._outcome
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
        return (
            self._clock.monotonic() - self._started if self.is_overdue else self._outcome.duration
        )
