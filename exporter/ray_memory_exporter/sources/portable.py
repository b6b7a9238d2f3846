"""Systems without `/proc`, through psutil: macOS as it is, and Windows with `windows.py`."""

import contextlib
import ipaddress
import os
import time
from collections.abc import Iterator, Mapping

import psutil

from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.readings import HOST, Process, Segments, User
from ray_memory_exporter.sources.pagemap import Region, Spots
from ray_memory_exporter.sources.sockets import reachable
from ray_memory_exporter.sources.system import Listener, Mount, Usage

# Never `memory_full_info` or `memory_maps`, which walk page tables.
_FIELDS = ["ppid", "name", "create_time", "memory_info", "uids", "gids"]


@contextlib.contextmanager
def opened(pid: int) -> Iterator[psutil.Process]:
    """Turns psutil's errors into the ones that `/proc` would give."""
    try:
        yield psutil.Process(pid)
    except (psutil.NoSuchProcess, ProcessLookupError):
        raise ProcessLookupError(f"process {pid} has ended") from None
    except (psutil.Error, OSError):  # Protected processes fail in many ways.
        raise PermissionError(f"access to process {pid} was denied") from None


class Portable:
    def __init__(self) -> None:
        self._boot_time = psutil.boot_time()
        self._uptime_offset = float("-inf")

    def uptime(self) -> float:
        # Start times go by the wall clock, and the monotonic one stops while a laptop sleeps.
        steady = time.monotonic()
        self._uptime_offset = max(self._uptime_offset, time.time() - self._boot_time - steady)
        return steady + self._uptime_offset

    def boot_time(self) -> float:
        return self._boot_time

    def _since_boot(self, timestamp: float) -> float:
        return round(max(0.0, timestamp - self._boot_time), 2)

    def processes(self) -> Mapping[int, Process]:
        processes = {}
        for each in psutil.process_iter(_FIELDS):
            found, memory = each.info, each.info["memory_info"]
            # macOS shows only root the memory of other users' processes.
            if None in found.values() or not memory.rss:
                continue
            processes[each.pid] = Process(
                key=(each.pid, self._since_boot(found["create_time"])),
                parent=found["ppid"],
                name=found["name"],
                anonymous=memory.rss - getattr(memory, "shared", 0),
                ray_pid=each.pid,
                user=User(found["uids"].real, found["gids"].real),
            )
        return processes

    def memory(self) -> Mapping[str, Usage]:
        physical = psutil.virtual_memory()
        used = physical.total - physical.available
        return {HOST: Usage(used, physical.total, used)}

    def kernel_kills(self) -> int | None:
        return None

    def sees_host_pids(self) -> bool:
        return True

    def why_no_raylet(self) -> Blind:
        return Blind("no_raylet")

    def command(self, pid: int) -> list[str]:
        with opened(pid) as process:
            return process.cmdline()

    def environment(self, pid: int, prefixes: tuple[str, ...]) -> dict[str, str]:
        with opened(pid) as process:
            entries = process.environ().items()
        return {name: value for name, value in entries if f"{name}=".startswith(prefixes)}

    def segments(self, pid: int) -> Segments:
        return {}

    def private_regions(self, pid: int) -> list[Region]:
        return []

    def check_pages(self, pid: int, within: list[Region], spacing: int) -> Spots:
        return Spots(set(), set(), 0)

    def open_files(self, pid: int) -> dict[int, str]:
        with opened(pid) as process:
            return {file.fd: file.path for file in process.open_files()}

    def root(self, pid: int) -> str:
        return os.sep

    def mounts(self, pid: int | None) -> list[Mount]:
        return [Mount(p.mountpoint, p.device, p.fstype) for p in psutil.disk_partitions(all=True)]

    def store_resident(self, pid: int) -> int | None:
        return None

    def listener(self, port: int, owners: list[int], address: str) -> Listener | None:
        for pid in owners:
            with contextlib.suppress(OSError), opened(pid) as process:
                for socket in process.net_connections("tcp"):
                    bound = socket.laddr
                    if socket.status == psutil.CONN_LISTEN and bound and bound.port == port:
                        host = ipaddress.ip_address(bound.ip)
                        host = getattr(host, "ipv4_mapped", None) or host
                        return Listener(reachable(host), self._uid(process), nearby=True)
        return None

    def _uid(self, process: psutil.Process) -> int:
        return process.uids().real
