"""`tracemalloc` for the length of one look, within a budget, and never against the job's own."""

from __future__ import annotations

import _tracemalloc
import contextlib
import ctypes
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

from . import unpatched
from .layouts import class_flags
from .pace import Pace
from .user_code import Line

_FRAMES = 100  # enough to get from deep in a library back to the user's line
_COUNTED_PER_TRACE, _SPENT_PER_TRACE = 44, 76  # bytes: as tracemalloc says, and with malloc's share
_MANY_TRACES = 60_000  # From here on, only half of the time is traced.
_MOST_TRACES = 200_000  # Forgetting them holds the GIL for about 30 ms.
_LONGEST_PAUSE = 0.03
_LONGEST_TRACING = 1800.0
_TRACES_READ = 3000
_SHORTEST_TRACING = 0.05  # for threads that wait in the raw allocator's hook: see _Hooks
_RAW_DOMAIN, _OBJECT_DOMAINS = 0, (1, 2)

_Allocator = ctypes.c_void_p * 5  # a context, then malloc, calloc, realloc and free
_python = ctypes.PyDLL(None)
_get_allocator, _set_allocator = _python.PyMem_GetAllocator, _python.PyMem_SetAllocator
_MANAGED_DICT, _ITS_HEADER = 1 << 4, 32  # a flag of types, and the bytes before their objects

if sys.version_info[:2] == (3, 11):
    _stack_at = _python._PyTraceMalloc_GetTraceback
    _stack_at.restype, _stack_at.argtypes = ctypes.py_object, (ctypes.c_uint, ctypes.c_size_t)


def stack_that_made(obj: object) -> Sequence[Line] | None:
    """Returns the stack at which an object was made, if that was traced.

    Python 3.11 itself looks in the wrong place for the instances of most classes.
    """
    if sys.version_info[:2] == (3, 11) and class_flags(type(obj)) & _MANAGED_DICT:
        stack: Sequence[Line] | None = _stack_at(0, id(obj) - _ITS_HEADER)
        return stack
    return _tracemalloc._get_object_traceback(obj)


class Tracer:
    """With `most_debt`, it traces only while the job's loss stays below that, in bursts if need be.

    Stopping forgets every trace, so `before_cut` is called first. Merely being on slows the job too
    much for a pause to do.
    """

    def __init__(self, pace: Pace, most_debt: float | None, before_cut: Callable[[], None]) -> None:
        self._pace, self._most_debt, self._before_cut = pace, most_debt, before_cut
        self._until = time.monotonic() + _LONGEST_TRACING
        self._seconds_per_trace = 1e-6
        self._hooks: _Hooks | None = None
        self._may_stop_at = 0.0
        self._is_held = self.was_cut = False
        self.is_ours = not _tracemalloc.is_tracing() and not _may_start_unseen()
        if self.is_ours:
            # The job must find tracing off, and must keep it if it turns it on.
            stand_ins = {
                "start": self._hand_over,
                "is_tracing": lambda: not self.is_ours and _tracemalloc.is_tracing(),
                "get_traced_memory": self._unless_ours(_tracemalloc.get_traced_memory, (0, 0)),
                "_get_object_traceback": self._unless_ours(
                    _tracemalloc._get_object_traceback, None
                ),
            }
            self._originals = {name: vars(tracemalloc)[name] for name in stand_ins}
            vars(tracemalloc).update(stand_ins)
            self.keep_limits()

    def _unless_ours(self, function: Callable[..., Any], when_off: object) -> Callable[..., Any]:
        return lambda *arguments: when_off if self.is_ours else function(*arguments)

    def _hand_over(self, *arguments: Any) -> None:
        """Runs on the job's thread."""
        self._is_held = True
        unpatched.sleep(self.seconds_until_stoppable)
        self.stop()
        _tracemalloc.start(*arguments)

    @property
    def seconds_until_stoppable(self) -> float:
        return max(0, self._may_stop_at - time.monotonic())

    def stop(self) -> None:
        if self.is_ours:
            self.is_ours = False
            self._switch_off()
            vars(tracemalloc).update(self._originals)
            self._originals.clear()  # or `start` would seem to be the job's, at the next look

    def _switch_off(self) -> None:
        hooks, self._hooks, self._pace.is_tracing = self._hooks, None, False
        if hooks:
            _tracemalloc.stop()

    def keep_limits(self) -> None:
        """Starts, pauses or stops tracing to keep within the budget. Call it very often."""
        if not self.is_ours:
            return
        count = _trace_count()
        if self._hooks is None:
            if not self._is_held and (self._most_debt is None or self._pace.debt == 0):
                self._switch_on()
        elif self.seconds_until_stoppable:
            self._hooks.record_new_objects(not self._is_held)
        elif time.monotonic() > self._until or count > 2 * _MOST_TRACES:
            self.stop()
        elif self._most_debt is not None and self._pace.debt > self._most_debt:
            self._hooks.record_new_objects(False)
            self.was_cut = True
            self._before_cut()
            self._switch_off()
        else:
            is_wanted = count < _MANY_TRACES or (
                count < _MOST_TRACES and not self._hooks.is_recording
            )
            self._hooks.record_new_objects(is_wanted and not self._is_held)

    def _switch_on(self) -> None:
        if _tracemalloc.is_tracing():  # The job has started it since.
            self.stop()
        else:
            self._hooks, self._pace.is_tracing = _Hooks(), True
            self._may_stop_at = time.monotonic() + _SHORTEST_TRACING

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Records nothing new meanwhile, so that the agent's own work stays fast."""
        self._is_held = True
        self.keep_limits()
        try:
            yield
        finally:
            self._is_held = False
            self.keep_limits()

    @property
    def overhead(self) -> int:
        return _trace_count() * _SPENT_PER_TRACE if self._hooks else 0

    def live_bytes(self) -> Iterator[tuple[Sequence[Line], float]] | None:
        """Stacks, and the bytes made there that still live. None if that would take a pause."""
        count = _trace_count()
        if self.was_cut or not _tracemalloc.is_tracing():
            return None
        if count * self._seconds_per_trace > _LONGEST_PAUSE:
            return None
        began, traces = time.thread_time(), _tracemalloc._get_traces()
        if count > 5000:
            self._seconds_per_trace = (time.thread_time() - began) / count
        return _sampled(traces)


def _may_start_unseen() -> bool:
    """Whether the job has its own reference to `start`, as after `from tracemalloc import start`.

    That call would do nothing while we trace, and our stop would then end the job's tracing.
    """
    return sys.getrefcount(_tracemalloc.start) > sys.getrefcount(_tracemalloc._get_traces)


class _Hooks:
    """Starts `tracemalloc`, and then chooses which of its hooks are in place.

    Python's plain allocators ignore their context, so they can be mixed with hooks that need one.
    """

    def __init__(self) -> None:
        plain = {domain: _allocator(domain) for domain in (_RAW_DOMAIN, *_OBJECT_DOMAINS)}
        _tracemalloc.start(_FRAMES)
        # Ray's threads call PyMem_RawMalloc without the GIL. Its hook waits for the GIL, and
        # before Python 3.12.9 it crashes if tracing stops meanwhile.
        raw = plain[_RAW_DOMAIN]
        raw[0] = raw[0] or _allocator(_RAW_DOMAIN)[0]  # for a thread that has just read the hook
        _set_allocator(_RAW_DOMAIN, raw)
        self.is_recording = True
        self._all = [(domain, _allocator(domain)) for domain in _OBJECT_DOMAINS]
        self._frees_only = [
            (domain, _Allocator(hooked[0], *plain[domain][1:3], *hooked[3:]))
            for domain, hooked in self._all
            if not plain[domain][0]  # A debugging allocator does need its own context.
        ]

    def record_new_objects(self, is_wanted: bool) -> None:
        # The job may stop the tracing at any time, and then no hook must be put back.
        if is_wanted != self.is_recording and _tracemalloc.is_tracing():
            self.is_recording = is_wanted
            for domain, allocator in self._all if is_wanted else self._frees_only:
                _set_allocator(domain, allocator)


def _allocator(domain: int) -> Any:
    allocator = _Allocator()
    _get_allocator(domain, allocator)
    return allocator


def _trace_count() -> int:
    return _tracemalloc.get_tracemalloc_memory() // _COUNTED_PER_TRACE


def _sampled(traces: Sequence[Any]) -> Iterator[tuple[Sequence[Line], float]]:
    sizes = list(map(itemgetter(1), traces))
    stride = 1 + len(sizes) // _TRACES_READ
    large = sum(sizes) // _TRACES_READ
    for trace in compress(traces, map(large.__lt__, sizes)):
        yield trace[2], trace[1]
    for trace in traces[::stride]:
        if trace[1] <= large:
            yield trace[2], trace[1] * stride
