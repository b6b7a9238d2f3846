"""Windows: psutil, plus the commit charge and a process table from one system call.

psutil would list every process again for each parent pid, and for each process that it may not
open. Nor does it give the private working set, which leaves out the object store's pages.
"""

import ctypes
import errno
from collections.abc import Iterator, Mapping
from ctypes import c_int32, c_int64, c_size_t, c_uint16, c_uint32, c_void_p
from typing import Any

import psutil

from ray_memory_exporter.model.readings import COMMIT, Process, User
from ray_memory_exporter.sources.portable import Portable, opened
from ray_memory_exporter.sources.system import Listener, Mount, Usage

_SYSTEM_PROCESS_INFORMATION = 5
_LENGTH_MISMATCH = 0xC0000004
_TICKS_PER_SECOND, _SECONDS_FROM_1601_TO_1970 = 10_000_000, 11_644_473_600
_ANOTHER_USER = -1  # Windows has no uids; the exporter's own user is 0.


class _Text(ctypes.Structure):
    _fields_ = (("length", c_uint16), ("capacity", c_uint16), ("address", c_void_p))


class _ProcessInformation(ctypes.Structure):
    _fields_ = (
        ("next_offset", c_uint32),
        ("threads", c_uint32),
        ("private_working_set", c_int64),
        ("faults_and_cycles", c_int64 * 2),
        ("created", c_int64),
        ("cpu_times", c_int64 * 2),
        ("name", _Text),
        ("priority", c_int32),
        ("pid", c_size_t),
        ("parent", c_size_t),
        ("handles_and_session", c_uint32 * 2),
        ("key_and_virtual_sizes", c_size_t * 3),
        ("page_faults", c_uint32),
        ("peak_working_set", c_size_t),
        ("working_set", c_size_t),
        ("pool_quotas", c_size_t * 4),
        ("commit", c_size_t),
    )


class _PerformanceInformation(ctypes.Structure):
    _fields_ = (
        ("length", c_uint32),
        ("commit_pages", c_size_t),
        ("commit_limit_pages", c_size_t),
        ("other_sizes", c_size_t * 7),
        ("page_size", c_size_t),
        ("handles_processes_threads", c_uint32 * 3),
    )


class Windows(Portable):
    def __init__(self, libraries: Any) -> None:
        """`libraries` is `ctypes.windll`."""
        super().__init__()
        self._libraries = libraries
        self._table = ctypes.create_string_buffer(1 << 18)
        self._children: Mapping[int, list[int]] = {}

    def _entries(self) -> Iterator[_ProcessInformation]:
        query, needed = self._libraries.ntdll.NtQuerySystemInformation, c_uint32()
        while status := query(
            _SYSTEM_PROCESS_INFORMATION, self._table, len(self._table), ctypes.pointer(needed)
        ):
            if (status := status & 0xFFFFFFFF) != _LENGTH_MISMATCH:
                raise OSError(errno.EIO, f"NtQuerySystemInformation gave {status:#x}")
            self._table = ctypes.create_string_buffer(max(needed.value, len(self._table)) * 3 // 2)
        offset = 0
        while True:
            yield (entry := _ProcessInformation.from_buffer(self._table, offset))
            if not entry.next_offset:
                return
            offset += entry.next_offset

    def processes(self) -> Mapping[int, Process]:
        processes, children = {}, dict[int, list[int]]()
        for entry in self._entries():
            # An ended process stays listed, without threads, while anyone has a handle to it.
            if not entry.pid or not entry.threads:
                continue
            name = ctypes.string_at(entry.name.address or 0, entry.name.length)
            created = entry.created / _TICKS_PER_SECOND - _SECONDS_FROM_1601_TO_1970
            processes[entry.pid] = Process(
                key=(entry.pid, self._since_boot(created)),
                parent=entry.parent,
                name=name.decode("utf-16-le", "replace"),
                anonymous=entry.private_working_set or min(entry.working_set, entry.commit),
                ray_pid=entry.pid,
                user=User(),
                commit=entry.commit,
            )
            children.setdefault(entry.parent, []).append(entry.pid)
        self._children = children
        return processes

    def memory(self) -> Mapping[str, Usage]:
        """Returns RAM and the commit charge, at whose limit allocations fail with RAM free."""
        figures = _PerformanceInformation()
        size = ctypes.sizeof(figures)
        if not self._libraries.psapi.GetPerformanceInfo(ctypes.pointer(figures), size):
            raise OSError(errno.EIO, "GetPerformanceInfo failed")
        charge = figures.commit_pages * figures.page_size
        limit = figures.commit_limit_pages * figures.page_size
        return {**super().memory(), COMMIT: Usage(charge, limit, charge)}

    def environment(self, pid: int, prefixes: tuple[str, ...]) -> dict[str, str]:
        """Names have no case here, and are given in the case that was asked for."""
        with opened(pid) as process:
            entries = process.environ().items()
        return {
            name.upper() if prefix.isupper() else prefix + name[len(prefix) :].lower(): value
            for name, value in entries
            for prefix in prefixes
            if f"{name}=".upper().startswith(prefix.upper())
        }

    def open_files(self, pid: int) -> dict[int, str]:
        # psutil would go through every handle on the machine, and some of those can hang it.
        return {}

    def mounts(self, pid: int | None) -> list[Mount]:
        # psutil would ask each drive for its filesystem, and a lost network drive hangs.
        drives = (f"{letter}:" for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ")
        return [Mount(point, drive) for drive in drives for point in (drive, drive.lower())]

    def listener(self, port: int, owners: list[int], address: str) -> Listener | None:
        # A virtual environment's python.exe is a launcher, with the real Python as its child.
        launched = [child for pid in owners for child in self._children.get(pid, ())]
        return super().listener(port, owners + launched, address)

    def _uid(self, process: psutil.Process) -> int:
        return 0 if process.username() == psutil.Process().username() else _ANOTHER_USER
