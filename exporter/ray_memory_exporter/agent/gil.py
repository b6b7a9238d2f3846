"""Keeps the GIL on the agent's thread, from `take` until `give`, with the collector off.

A job must never run while the agent holds one of its objects: a resize would be refused, and an
object would outlive its last reference. But Python takes the GIL from a thread as soon as another
has waited a switch interval for it, with no switch in that time.

So `take` makes the interval long. That leaves the threads that already wait with the short one,
and for them it adds one to the count of switches, as a real switch does: they wait again, now for
the long interval. This holds even if the kernel deschedules the agent. `give` puts the interval
back and wakes them. No thread of the job runs in between, so none sees any of this.

The agent's allocations are also taken off the collector's count, so they bring no collection on.

Nothing between the two may release the GIL. Such a call goes through `released`.
"""

from __future__ import annotations

import ctypes
import gc
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from itertools import repeat
from operator import add, getitem, gt, not_, setitem
from typing import Any, TypeVar

from . import internals, unpatched
from .atomic import either, lazily

T = TypeVar("T")

_LONG_INTERVAL = 3_000_000  # microseconds
_QUICKEST_WAKE = 20e-6  # seconds. However short the interval is, no wait ends sooner.
# The first fields of CPython's `_gil_runtime_state`, by their position in words.
_INTERVAL, _SWITCHES, _CONDITION = 0, 3, 4
_SEARCHED_NUMBERS = 4096  # at the start of the interpreter's state, which is far longer
_RTLD_DL_SYMENT, _SYMBOL_SIZE = 1, 16  # for glibc's dladdr1, and the offset in its answer

_c = ctypes.PyDLL(None)  # Calls through this keep the GIL.


def is_main_interpreter() -> bool:
    return _pointer_from("PyInterpreterState_Get") == _pointer_from("PyInterpreterState_Main")


def _pointer_from(name: str) -> int:
    function = _c[name]
    function.restype = ctypes.c_size_t
    return int(function())


def _find_state() -> int:
    """The address of the GIL, or 0. It is known by its interval, its holder and being locked."""
    if not internals.ARE_KNOWN or not hasattr(_c, "dladdr1"):
        return 0
    runtime, symbol = ctypes.c_char.in_dll(_c, "_PyRuntime"), ctypes.c_size_t()
    unused = (ctypes.c_void_p * 4)()
    _c.dladdr1(ctypes.byref(runtime), unused, ctypes.byref(symbol), _RTLD_DL_SYMENT)
    if not symbol.value:
        return 0
    start, size = ctypes.addressof(runtime), internals.word_at(symbol.value + _SYMBOL_SIZE)
    interval, thread = round(sys.getswitchinterval() * 1e6), _pointer_from("PyThreadState_Get")
    offset = ctypes.string_at(start, size).find(struct.pack("LNi", interval, thread, 1))
    return start + offset if offset >= 0 else 0


def _find_allocation_count() -> Any:
    """The collector's count of new objects, which follows its threshold. Keep the GIL for it."""
    start = _pointer_from("PyInterpreterState_Get")
    numbers = (ctypes.c_int * _SEARCHED_NUMBERS).from_address(start)
    threshold = gc.get_threshold()[0]
    for position in range(1, _SEARCHED_NUMBERS):
        if numbers[position - 1] == threshold:
            before, probes = numbers[position], [set() for _ in range(9)]  # type: ignore[var-annotated]
            if 0 <= numbers[position] - before - len(probes) < 9:
                return (ctypes.c_int * 1).from_address(start + 4 * position)
    return [0]


_address = _find_state()
CAN_BE_KEPT = bool(_address)
_Fields = ctypes.c_ulong * _CONDITION
_state = _Fields.from_address(_address) if _address else _Fields()
_saved: dict[str, Any] = {"interval": 0, "collects": False, "patience": 0.0, "deadline": 0.0}


def _write(target: Any, key: Any, values: Iterator[Any]) -> Iterator[None]:
    return map(setitem, repeat(target), repeat(key), values)


def _read(source: Any, key: Any) -> Iterator[Any]:
    return lazily(getitem, source, key)


# Each `next` on one of these chains is a single step: see atomic.py.
_count_a_switch = _write(_state, _SWITCHES, map(add, _read(_state, _SWITCHES), repeat(1)))
_announce = zip(
    _write(_saved, "deadline", map(add, lazily(time.monotonic), _read(_saved, "patience"))),
    _count_a_switch,
)
_open = zip(
    _write(_state, _INTERVAL, _read(_saved, "interval")),
    lazily(_c.pthread_cond_broadcast, ctypes.c_void_p(_address + 8 * _CONDITION)),
    either(_read(_saved, "collects"), lazily(gc.enable), repeat(None)),
)
_shut = zip(
    _write(_saved, "collects", lazily(gc.isenabled)),
    lazily(gc.disable),
    _write(_saved, "interval", _read(_state, _INTERVAL)),
    _write(_state, _INTERVAL, repeat(_LONG_INTERVAL)),
    _count_a_switch,
    # If a whole interval has passed since the announcement, a thread may have asked already.
    either(
        map(gt, lazily(time.monotonic), _read(_saved, "deadline")), map(not_, _open), repeat(True)
    ),
)

taken_at = 0.0
seconds_kept = 0.0  # in all
job_ran_at = 0.0  # when another thread was last found to have had the GIL
losses = 0  # the times that another thread ran all the same
_switches = _allocations = 0
_allocation_count: Any = [0]
# Should the job's own code release the GIL on our thread after all, a second conversation must not
# save our settings as the job's.
_keeper = unpatched.allocate_lock()


def take() -> None:
    global taken_at, job_ran_at, _switches, _allocations
    _keeper.acquire()
    least, expected = _QUICKEST_WAKE, _switches + 2
    while CAN_BE_KEPT:
        _saved["patience"] = max(least, sys.getswitchinterval())
        next(_announce)
        _answer_earlier_requests()
        if next(_shut)[-1]:
            break
        least = min(2 * least, 0.005)
    taken_at, _switches, _allocations = time.monotonic(), _state[_SWITCHES], _allocation_count[0]
    if _switches != expected:
        job_ran_at = taken_at


def _answer_earlier_requests() -> None:
    """Lets a thread that has asked for the GIL have it, as entering any function does."""


def give() -> None:
    global seconds_kept, losses
    seconds_kept += time.monotonic() - taken_at
    if CAN_BE_KEPT:
        losses += _state[_SWITCHES] != _switches
        _allocation_count[0] = _allocations
        next(_open)
    _keeper.release()


def _forget_keeper() -> None:
    """The thread that held the lock does not exist in a fork."""
    global _keeper
    _keeper = unpatched.allocate_lock()


def is_collector_on() -> bool:
    """Whether the job has the collector on. While we keep the GIL it is always off."""
    return bool(_saved["collects"]) if CAN_BE_KEPT else gc.isenabled()


def released(function: Callable[..., T], *arguments: object) -> T:
    """Calls a function that waits, or may release the GIL. The caller holds none of the job's."""
    give()
    try:
        return function(*arguments)
    finally:
        take()


os.register_at_fork(after_in_child=_forget_keeper)
if CAN_BE_KEPT:
    take()
    try:
        _allocation_count = _find_allocation_count()
        _allocations = _allocation_count[0]
    finally:
        give()
