"""The process's memory as its allocators see it, and the two ways of giving some back."""

from __future__ import annotations

import _tracemalloc
import ctypes
import gc
import sys
import time
from itertools import repeat
from operator import itemgetter
from typing import Any

from . import buffers, statm
from .atomic import either, lazily, uninterrupted

_MALLOC_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _MALLOC_FIELDS.split()]


def _from_libc(name: str, returns: Any, *, keep_gil: bool = False) -> Any:
    """A function of glibc's, or None where the C library lacks it."""
    function = getattr((ctypes.PyDLL if keep_gil else ctypes.CDLL)(None), name, None)
    if function is not None:
        function.restype = returns
    return function


_malloc_info = _from_libc("mallinfo2", _MallocInfo)
_malloc_info_with_gil = _from_libc("mallinfo2", _MallocInfo, keep_gil=True)
_malloc_trim = _from_libc("malloc_trim", ctypes.c_int)
_LONGEST_READING = 0.02
_SMALL_OBJECT_BYTES = 96  # Python counts its small blocks, and does not add up their sizes.


class MallocMeter:
    """What `malloc` has handed out, and what it keeps although it was freed."""

    def __init__(self) -> None:
        self._is_affordable = _malloc_info is not None

    def read(self) -> dict[str, int]:
        if not self._is_affordable:
            return {}
        began = time.thread_time()
        info = _malloc_info()
        # It visits each free chunk, and the job's calls to `malloc` wait meanwhile.
        self._is_affordable = time.thread_time() - began < _LONGEST_READING
        return {"malloc_in_use": info.uordblks + info.hblkhd, "malloc_free": info.fordblks}


def relieve() -> dict[str, int]:
    """Collect cycles, then trim. `collected` is what died, the others what the kernel got back."""
    before = statm.private_bytes()
    collected = _collect()
    between = statm.private_bytes()
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))
    after = statm.private_bytes()
    return {
        "collected": collected or 0,
        "has_collected": collected is not None,
        "trimmed": max(0, between - after),
        "returned": max(0, before - after),
    }


def _uses_a_gpu() -> bool:
    with open("/proc/self/maps", "rb") as file:
        maps = file.read()
    return buffers.started_cuda() is not None or b" /dev/nvidia" in maps or b" /dev/kfd" in maps


def _collect() -> int | None:
    """The bytes freed, or None where the job has good reason to have switched the collector off.

    Freeing a CUDA graph or a kernel spoils a graph that is being captured, so libraries switch it
    off meanwhile. No other thread can tell that from a job that has it off for good.
    """
    is_on = map(all, zip(lazily(gc.isenabled), map(itemgetter(0), lazily(gc.get_threshold))))
    collect = either(is_on if _uses_a_gpu() else repeat(True), lazily(gc.collect), repeat(None))
    meters = (
        _malloc_info_with_gil or _MallocInfo,
        sys.getallocatedblocks,
        _tracemalloc.get_traced_memory,
        _tracemalloc.get_tracemalloc_memory,
    )
    readings = uninterrupted(*meters, collect.__next__, *meters)
    if readings[len(meters)] is None:
        return None

    def held(info: Any, blocks: int, traced: tuple[int, int], tracer: int) -> tuple[int, int]:
        malloced = info.uordblks + info.hblkhd - tracer
        return malloced + blocks * _SMALL_OBJECT_BYTES, traced[0]

    return max(0, *(old - new for old, new in zip(held(*readings[:4]), held(*readings[5:]))))
