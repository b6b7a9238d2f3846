"""`tracemalloc` for the length of one look, within a budget, and never against the job's own."""

from __future__ import annotations

import _tracemalloc
import contextlib
import ctypes
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress, starmap
from operator import itemgetter
from typing import Any

from .atomic import lazily, without_collection
from .layouts import class_flags
from .user_code import Line

_FRAMES = 100  # enough to get from deep in a library back to the user's line
_COUNTED_PER_TRACE, _SPENT_PER_TRACE = 44, 76  # bytes: as tracemalloc says, and with malloc's share
_MANY_TRACES = 60_000  # From here on, only half of the time is traced.
_MOST_TRACES = 200_000  # Forgetting them holds the GIL for about 30 ms.
_LONGEST_PAUSE = 0.03
_LONGEST_TRACING = 1800.0
_TRACES_READ = 3000
_RAW_DOMAIN, _OBJECT_DOMAINS = 0, (1, 2)

_Allocator = ctypes.c_void_p * 5  # a context, then malloc, calloc, realloc and free
_python = ctypes.PyDLL(None)
_get_allocator, _set_allocator = _python.PyMem_GetAllocator, _python.PyMem_SetAllocator
_MANAGED_DICT, _ITS_HEADER = 1 << 4, 32  # a flag of types, and the bytes before their objects

if sys.version_info[:2] == (3, 11):
    _stack_at = _python._PyTraceMalloc_GetTraceback
    _stack_at.restype, _stack_at.argtypes = ctypes.py_object, (ctypes.c_uint, ctypes.c_size_t)


def stack_that_made(obj: object) -> Sequence[Line] | None:
    """Python 3.11 itself looks in the wrong place for the instances of most classes."""
    if sys.version_info[:2] == (3, 11) and class_flags(type(obj)) & _MANAGED_DICT:
        stack: Sequence[Line] | None = _stack_at(0, id(obj) - _ITS_HEADER)
        return stack
    return _tracemalloc._get_object_traceback(obj)


class Tracer:
    def __init__(self) -> None:
        self._until = time.monotonic() + _LONGEST_TRACING
        self._seconds_per_trace = 1e-6
        self._is_recording, self._is_held = True, False
        self.is_ours = not _tracemalloc.is_tracing()
        if self.is_ours:
            # The job must find tracing off, and must keep it if it turns it on.
            self._originals = {name: vars(tracemalloc)[name] for name in ("start", "is_tracing")}
            vars(tracemalloc).update(start=partial(self._hand_over, tracemalloc.start))
            vars(tracemalloc).update(is_tracing=self._is_tracing_for_the_job)
            self._hooks = _Hooks()

    def stop(self) -> None:
        if self.is_ours:
            self.is_ours = False
            vars(tracemalloc).update(self._originals)
            _tracemalloc.stop()

    def _hand_over(self, start: Callable[..., None], *arguments: Any) -> None:
        self.stop()
        start(*arguments)

    def _is_tracing_for_the_job(self) -> bool:
        return not self.is_ours and _tracemalloc.is_tracing()

    def keep_limits(self) -> None:
        """To be called many times a second."""
        if not self.is_ours:
            return
        count = _trace_count()
        if time.monotonic() > self._until or count > 2 * _MOST_TRACES:
            self.stop()
        elif self._is_held or count > _MOST_TRACES:
            self._record(False)
        else:
            self._record(count < _MANY_TRACES or not self._is_recording)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Records nothing new meanwhile, so that the agent's own work stays fast."""
        self._is_held = True
        self.keep_limits()
        try:
            yield
        finally:
            self._is_held = False

    def _record(self, is_wanted: bool) -> None:
        if is_wanted != self._is_recording:
            self._is_recording = is_wanted
            self._hooks.record_new_objects(is_wanted)

    @property
    def overhead(self) -> int:
        return _trace_count() * _SPENT_PER_TRACE if self.is_ours else 0

    def live_bytes(self) -> Iterator[tuple[Sequence[Line], float]] | None:
        """Stacks, and the bytes made there that still live. None if that would take a pause."""
        count = _trace_count()
        if count * self._seconds_per_trace > _LONGEST_PAUSE or not _tracemalloc.is_tracing():
            return None
        began, traces, ended = without_collection(
            time.thread_time, _tracemalloc._get_traces, time.thread_time
        )
        if count > 5000:
            self._seconds_per_trace = (ended - began) / count
        return _sampled(traces)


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
        time.sleep(0.05)  # for threads that already wait in the hook
        self._all = [(domain, _allocator(domain)) for domain in _OBJECT_DOMAINS]
        self._frees_only = [
            (domain, _Allocator(hooked[0], *plain[domain][1:3], *hooked[3:]))
            for domain, hooked in self._all
            if not plain[domain][0]  # A debugging allocator does need its own context.
        ]

    def record_new_objects(self, is_wanted: bool) -> None:
        hooks = self._all if is_wanted else self._frees_only
        # The job may stop the tracing at any time, and then no hook must be put back.
        list(starmap(_set_allocator, compress(hooks, lazily(_tracemalloc.is_tracing))))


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
