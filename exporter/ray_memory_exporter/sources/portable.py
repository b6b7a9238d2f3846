"""Systems without `/proc`, through psutil: Windows and macOS."""

import contextlib
import ctypes
import ipaddress
import os
import sys
import time
from collections.abc import Iterator, Mapping

import psutil

from ray_memory_exporter.blind_spots import Blind
from ray_memory_exporter.readings import COMMIT, HOST, Process, Segments, User
from ray_memory_exporter.sources.sockets import reachable
from ray_memory_exporter.sources.system import Listener, Mount, Usage


@contextlib.contextmanager
def _process(pid: int) -> Iterator[psutil.Process]:
    """Turns psutil's errors into the ones that `/proc` would give."""
    try:
        yield psutil.Process(pid)
    except psutil.AccessDenied:
        raise PermissionError(f"access to process {pid} was denied") from None
    except psutil.Error:
        raise ProcessLookupError(f"process {pid} has ended") from None


class _PerformanceInformation(ctypes.Structure):
    _sizes = (
        "commit_total commit_limit commit_peak physical_total physical_available system_cache "
        "kernel_total kernel_paged kernel_nonpaged page_size"
    )
    _fields_ = (
        ("length", ctypes.c_uint32),
        *((name, ctypes.c_size_t) for name in _sizes.split()),
        ("handles_processes_threads", ctypes.c_uint32 * 3),
    )


def _commit() -> Usage | None:
    """Windows refuses an allocation at its commit limit, however much memory is free."""
    if sys.platform == "win32":
        figures = _PerformanceInformation()
        if not ctypes.windll.psapi.GetPerformanceInfo(
            ctypes.byref(figures), ctypes.sizeof(figures)
        ):
            raise ctypes.WinError()
        charge = figures.commit_total * figures.page_size
        return Usage(charge, figures.commit_limit * figures.page_size, charge)
    return None


class Portable:
    def __init__(self) -> None:
        self._boot_time = psutil.boot_time()
        self._uptime_offset = time.time() - self._boot_time - time.monotonic()

    def uptime(self) -> float:
        return time.monotonic() + self._uptime_offset

    def boot_time(self) -> float:
        return self._boot_time

    def processes(self) -> Mapping[int, Process]:
        wanted = ["ppid", "name", "create_time", "memory_info"]
        wanted += ["uids", "gids"] if hasattr(psutil.Process, "uids") else []
        processes = {}
        for each in psutil.process_iter(wanted):
            found, memory = each.info, each.info["memory_info"]
            if not memory or not memory.rss or not each.pid:
                continue
            # A working set includes the object store's pages; private commit does not.
            commit = getattr(memory, "private", 0)
            own = min(memory.rss, commit) if commit else memory.rss - getattr(memory, "shared", 0)
            processes[each.pid] = Process(
                key=(each.pid, round(max(0, (found["create_time"] or 0) - self._boot_time), 2)),
                parent=found["ppid"] or 0,
                name=found["name"] or "",
                anonymous=own,
                ray_pid=each.pid,
                user=User(found["uids"].real, found["gids"].real) if found.get("uids") else User(),
                commit=commit,
            )
        return processes

    def memory(self) -> Mapping[str, Usage]:
        physical, commit = psutil.virtual_memory(), _commit()
        used = physical.total - physical.available
        return {HOST: Usage(used, physical.total, used)} | ({COMMIT: commit} if commit else {})

    def kernel_kills(self) -> int | None:
        return None

    def sees_host_pids(self) -> bool:
        return True

    def why_no_raylet(self) -> Blind:
        return Blind("no_raylet")

    def command(self, pid: int) -> list[str]:
        with _process(pid) as process:
            return process.cmdline()

    def environment(self, pid: int, prefixes: tuple[str, ...]) -> dict[str, str]:
        with _process(pid) as process:
            entries = process.environ().items()
        # Windows gives names in capitals, and Ray's settings are in small letters.
        found = {}
        for name, value in entries:
            for prefix in prefixes:
                if f"{name}=".upper().startswith(prefix.upper()):
                    found[name if prefix.isupper() else f"RAY_{name[4:].lower()}"] = value
        return found

    def segments(self, pid: int) -> Segments:
        return {}

    def open_files(self, pid: int) -> dict[int, str]:
        with _process(pid) as process:
            files = process.open_files()
        return {file.fd if file.fd >= 0 else -at: file.path for at, file in enumerate(files, 1)}

    def root(self, pid: int) -> str:
        return os.sep

    def mounts(self, pid: int | None) -> list[Mount]:
        return [Mount(p.mountpoint, p.device, p.fstype) for p in psutil.disk_partitions(all=True)]

    def store_resident(self, pid: int) -> int | None:
        return None

    def listener(self, port: int, owners: list[int], address: str) -> Listener | None:
        for pid in owners:
            with contextlib.suppress(OSError), _process(pid) as process:
                # A virtual environment's launcher on Windows runs the real Python as its child.
                for each in (process, *process.children()):
                    for socket in each.net_connections("tcp"):
                        if (
                            socket.status == psutil.CONN_LISTEN
                            and socket.laddr
                            and socket.laddr.port == port
                        ):
                            uid = each.uids().real if hasattr(each, "uids") else 0
                            return Listener(
                                reachable(ipaddress.ip_address(socket.laddr.ip)), uid, True
                            )
        return None
