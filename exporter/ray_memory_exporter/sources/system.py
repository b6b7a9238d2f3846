"""What the exporter needs from an operating system."""

import os
import socket
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.readings import Process, Segments, is_under
from ray_memory_exporter.sources.pagemap import Region, Spots
from ray_memory_exporter.support.text import label


class Usage(NamedTuple):
    used: int
    limit: int
    held: int  # what processes hold; it follows an allocation at once, where `used` can lag
    swap_used: int = 0
    swap_limit: int = 0

    def with_swap(self) -> "Usage":
        """As Ray counts under RAY_count_swap_in_memory_monitor."""
        swapped = self.swap_used
        return Usage(self.used + swapped, self.limit + self.swap_limit, self.held + swapped)


class Mount(NamedTuple):
    point: str
    source: str
    filesystem: str = ""
    root: str = "/"
    options: str = ""
    mount_id: str = ""  # tells apart two mount namespaces whose mounts look alike


class Listener(NamedTuple):
    host: str  # where the exporter can reach it
    uid: int
    nearby: bool  # in the exporter's own network namespace


class System(Protocol):
    """Methods that take a pid raise OSError when the process is gone or out of reach."""

    # These never wait for another process.
    def uptime(self) -> float: ...
    def boot_time(self) -> float: ...
    def processes(self) -> Mapping[int, Process]: ...
    def memory(self) -> Mapping[str, Usage]:
        """The machine-wide pools, by scope."""

    def kernel_kills(self) -> int | None: ...
    def sees_host_pids(self) -> bool: ...
    def why_no_raylet(self) -> Blind: ...

    # These can wait for the process's memory lock or for a filesystem, so they run in a Probe.
    def command(self, pid: int) -> list[str]: ...
    def environment(self, pid: int, prefixes: tuple[str, ...]) -> dict[str, str]: ...
    def segments(self, pid: int) -> Segments: ...
    def private_regions(self, pid: int) -> list[Region]: ...
    def check_pages(self, pid: int, within: list[Region], spacing: int) -> Spots: ...
    def open_files(self, pid: int) -> dict[int, str]:
        """Paths by descriptor."""

    def root(self, pid: int) -> str:
        """Where the process's own `/` is seen from here."""

    def mounts(self, pid: int | None) -> list[Mount]:
        """The process's mounts, or the exporter's."""

    def store_resident(self, pid: int) -> int | None:
        """Host memory behind a raylet's object store, where that can be known."""

    def listener(self, port: int, owners: list[int], address: str) -> Listener | None:
        """The socket on `port`, if one of `owners` listens there. `address` is their node's."""


def mount_of(path: str, mounts: list[Mount]) -> Mount | None:
    """The mount that holds a path. A later mount covers an earlier one."""
    inside = [each for each in mounts if is_under(path, each.point)]
    return max(reversed(inside), key=lambda each: len(each.point), default=None)


def host_name() -> str:
    return label(os.environ.get("NODE_NAME") or socket.gethostname())
