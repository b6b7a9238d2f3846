"""Reads the counters of PyTorch's allocator, and never waits for its lock.

PyTorch keeps the GIL while it waits for that lock. Another thread can hold the lock for seconds,
in the driver, or can itself need the GIL, as vLLM's pool does. So a plain reading could freeze the
job, or deadlock it.

The lock is recursive. A reading therefore first tries to take it, and is given up if that fails.
Taking it, reading and giving it back are one step (see atomic.py), so the job never sees it held.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import struct
import sys
from collections.abc import Callable, Iterator
from itertools import repeat
from operator import not_
from typing import Any, NamedTuple

from . import frames
from .atomic import either, lazily

_POINTERS = (  # to the allocator, by library and symbol
    ("libc10_cuda.so", "_ZN3c104cuda20CUDACachingAllocator9allocatorE"),
    ("libc10_hip.so", "_ZN3c104cuda20CUDACachingAllocator9allocatorE"),
    ("libc10_hip.so", "_ZN3c103hip19HIPCachingAllocator9allocatorE"),
)
_SEARCHED_BYTES, _LOCK_BYTES, _RAW_BYTES = 32 << 10, 40, 576
_FREE_RECURSIVE_LOCK = struct.pack("10i", 0, 0, 0, 0, 1, 0, 0, 0, 0, 0)  # in glibc, on 64 bits
_VISIBLE = "ASCEND_RT_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
_EMPTYING_PINNED = {"_host_emptyCache", "_accelerator_emptyHostCache"}

_c = ctypes.PyDLL(None)  # Calls through this keep the GIL.


class Counters(NamedTuple):
    """The first six are published."""

    allocated: int = 0
    reserved: int = 0
    fragments: int = 0
    private_pools: int = 0
    retries: int = 0
    errors: int = 0
    peak: int = 0  # of `allocated`. The job may reset it, and the next two.
    large_bytes: int = 0  # ever allocated in tensors of over 1 MiB,
    large_tensors: int = 0  # and the number of those


class Device:
    """One GPU of the process. `counters` are the last that could be read."""

    def __init__(self, module: Any, index: int, read: Callable[[int], Any], lock: int) -> None:
        self.index, self.counters = index, Counters()
        self.was_used = False  # It stays true when the job frees all and resets the counters.
        self.properties = module.get_device_properties(index)  # It starts nothing on the device.
        self.uuid = str(getattr(self.properties, "uuid", ""))
        self.name = _name_on_node(index)
        self._lock = ctypes.c_void_p(lock)
        self._readings = lazily(read, index)
        # The counters lie just behind the lock, where a glance tells whether they have changed.
        self._raw = (ctypes.c_char * _RAW_BYTES).from_address(lock + _LOCK_BYTES) if lock else None
        self._raw_as_read = b""
        self._attempts = _under_lock(self._lock, self._readings) if lock else None

    def may_have_changed(self) -> bool:
        """Compares the counters' bytes with those last read, which is far cheaper than `read`."""
        return self._raw is None or self._raw.raw != self._raw_as_read

    def read(self, has_just_failed: bool = False) -> bool:
        """Refreshes `counters`, unless that could keep another thread of the job waiting."""
        raw = self._raw.raw if self._raw else b""
        if self._attempts:
            collects = gc.isenabled()
            try:
                stats = next(self._attempts)[1][0]
            except Exception:  # The step was cut short. A lock that is not ours stays as it is.
                _c.pthread_mutex_unlock(self._lock)
                if collects:
                    gc.enable()
                raise
        else:  # With the lock out of sight, this must be the job's only thread, or its last holder.
            stats = next(self._readings) if has_just_failed or not frames.threads() else None
        if stats:
            self.counters = counters = _counters(stats)
            self.was_used |= any(counters)
            is_there = struct.pack("2q", counters.allocated, counters.peak) in raw
            self._raw_as_read = raw if is_there else b""
        return bool(stats)


def _under_lock(lock: ctypes.c_void_p, readings: Iterator[Any]) -> Iterator[Any]:
    """Yields a reading for each `next`, at `[1][0]`, or None there if the lock is taken.

    The collector is off meanwhile, since a finalizer would let other threads run.
    """
    is_taken = map(not_, lazily(_c.pthread_mutex_trylock, lock))
    attempt = either(is_taken, zip(readings, lazily(_c.pthread_mutex_unlock, lock)), repeat([None]))
    paused = zip(lazily(gc.disable), attempt, lazily(gc.enable))
    return either(lazily(gc.isenabled), paused, zip(repeat(None), attempt))


def _counters(stats: dict[str, Any]) -> Counters:
    allocated, pools = stats["allocated_bytes"], stats.get("reserved_bytes_by_private_pools")
    return Counters(
        allocated["all"]["current"],
        stats["reserved_bytes"]["all"]["current"],
        stats["inactive_split_bytes"]["all"]["current"],
        sum(pool["all"]["current"] for pool in pools.values()) if pools else 0,
        stats["num_alloc_retries"],
        stats["num_ooms"],
        allocated["all"]["peak"],
        allocated["large_pool"]["allocated"],
        stats["allocation"]["large_pool"]["allocated"],
    )


def find_devices(module: Any) -> list[Device]:
    """Returns the devices of `torch.cuda` or its like, which the job has started."""
    functions, count = sys.modules["torch._C"], module.device_count()
    if module.__name__ != "torch.cuda":
        neutral = getattr(functions, "_accelerator_getDeviceStats", None)
        read, locks = neutral or module.memory_stats_as_nested_dict, []
    elif functions._cuda_getAllocatorBackend() == "native":
        # ROCm has these names too. The neutral one leaves out private pools.
        read, locks = functions._cuda_memoryStats, _find_locks(count)
    else:  # Another backend keeps no counters, or asks the driver for them.
        return []
    return [Device(module, i, read, locks[i] if locks else 0) for i in range(count)]


def _find_locks(count: int) -> list[int]:
    """Returns the address of each device's lock, or none if they cannot be found.

    The allocator has a vector with an object for each device, which begins with its lock.
    """
    for library, symbol in _POINTERS:
        with contextlib.suppress(OSError, ValueError), open("/proc/self/mem", "rb", 0) as memory:
            start = ctypes.c_size_t.in_dll(ctypes.CDLL(library, os.RTLD_NOLOAD), symbol).value
            words = _words(memory.fileno(), start, _SEARCHED_BYTES // 8)
            for begin, end, capacity in zip(words, words[1:], words[2:]):
                if end - begin == 8 * count and end <= capacity:
                    found = _words(memory.fileno(), begin, count)
                    heads = {_peek(memory.fileno(), each, _LOCK_BYTES) for each in found}
                    if heads == {_FREE_RECURSIVE_LOCK}:
                        return found
    return []


def _peek(memory: int, address: int, size: int) -> bytes:
    """Reads through the kernel, where a wrong address is an error and not a crash."""
    try:
        return os.pread(memory, size, address)
    except (OSError, OverflowError):
        return b""


def _words(memory: int, address: int, count: int) -> list[int]:
    raw = _peek(memory, address, 8 * count)
    return list(struct.unpack_from(f"{len(raw) // 8}N", raw))


def _name_on_node(index: int) -> str:
    """Returns a device's number or UUID on the node, for a PyTorch that gives no UUID."""
    visible = next(filter(None, map(os.environ.get, _VISIBLE)), "").split(",")
    return visible[index].strip() if visible[0] and index < len(visible) else str(index)


def pinned_bytes() -> int | None:
    """Returns the bytes that PyTorch has pinned, or None if asking could wait on the driver."""
    read = getattr(sys.modules["torch._C"], "_cuda_hostMemoryStats", None)
    innermost = [frame.f_code for frame in frames.threads().values()]
    if not read or any(_EMPTYING_PINNED.intersection(code.co_names) for code in innermost):
        return None
    if "pinned_max_cached_size" in settings():  # Then any tensor's end can call the driver.
        return None
    stats = read()
    return int((stats.get("reserved_bytes") or stats["allocated_bytes"])["current"])  # old, new


def settings() -> str:
    """Returns the settings last given to the allocator, without spaces."""
    given = getattr(sys.modules["torch._C"], "_accelerator_getAllocatorSettings", str)()
    variables = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
    return str(given or next(filter(None, map(os.environ.get, variables)), "")).replace(" ", "")
