"""What the actor of benchmarks/stall.py runs."""

import ctypes
import mmap
import os
import time

_SHARED_STEP, _MOST_SHARED_STEPS = 8 << 20, 16
_SLOW_SECONDS = 0.005

# PyDLL keeps the interpreter's lock, so no other thread's turn is timed.
_libc = ctypes.PyDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def small_pages(size, sharing=mmap.MAP_PRIVATE):
    """Huge pages would make the page tables 512 times smaller."""
    memory = mmap.mmap(-1, size, sharing)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    for offset in range(0, size, mmap.PAGESIZE):
        memory[offset] = 1
    return memory


def fork_a_writer(memory):
    """The fork writes to a tenth of the pages within ten seconds, and then sleeps."""
    if pid := os.fork():
        return pid
    offsets = range(0, len(memory), 10 * mmap.PAGESIZE)
    for part in range(100):
        for offset in offsets[part::100]:
            memory[offset] = 2
        time.sleep(0.05)
    time.sleep(3600)
    return os._exit(0)


def time_mappings(seconds):
    """Maps and unmaps a page. Meanwhile its shared memory changes, so that `maps` is read.

    Returns how many calls it made, how many were slow, and the slowest without and with the time
    spent waiting for a CPU, which on a busy machine would hide all else."""
    shared, stalls, worst_on_clock = [], [], 0.0
    end, next_change = time.monotonic() + seconds, 0.0
    with open("/proc/thread-self/schedstat") as schedstat:

        def waited_for_cpu():
            return int(os.pread(schedstat.fileno(), 128, 0).split()[1]) / 1e9

        while (now := time.monotonic()) < end:
            if now > next_change:
                shared = shared if len(shared) < _MOST_SHARED_STEPS else []
                shared.append(small_pages(_SHARED_STEP, mmap.MAP_SHARED))
                next_change = now + 0.25
            time.sleep(0.0002)
            waited, start = waited_for_cpu(), time.perf_counter()
            page = _libc.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
            _libc.munmap(page, 4096)
            took = time.perf_counter() - start
            stalls.append(took - (waited_for_cpu() - waited))
            worst_on_clock = max(worst_on_clock, took)
    return len(stalls), sum(each > _SLOW_SECONDS for each in stalls), max(stalls), worst_on_clock
