"""Linux: the machine and its processes, from `/proc`. Page tables are never walked."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Mapping

from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.readings import HOST, Process, Segments
from ray_memory_exporter.sources import pagemap, sockets
from ray_memory_exporter.sources.files import SELF
from ray_memory_exporter.sources.process_table import ProcessTable, read_small
from ray_memory_exporter.sources.system import Listener, Mount, Usage, mount_of

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel
_MEMINFO = re.compile(
    rb"^(MemTotal|MemAvailable|SwapTotal|SwapFree|AnonPages|Shmem): +(\d{1,16})", re.MULTILINE
)
_STORE_FILE = re.compile(r"/plasma\w{6}( \(deleted\))?$")
# Only a filesystem with no disk behind it has a device whose major number is 0.
_SHARED_MAPPING = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) ...s ([0-9a-f]+) (00:\S+) (\d+) +(\S.*)", re.MULTILINE
)
_NAMELESS_MEMORY = ("/dev/zero", "/memfd:", "/SYSV", "[anon_shmem:")
_OCTAL_ESCAPE = re.compile(r"\\([0-7]{3})")
_MAX_FILE = 8 << 20
_MAX_DESCRIPTORS = 4096
_MAX_CLOSED = 32  # Descriptors are given out lowest first, so this many gaps are the end.


class Procfs:
    def __init__(self, path: str = "/proc") -> None:
        self._path = path
        self._table = ProcessTable(path)
        self._boot_time = 0.0
        self._clock_offset = float("inf")

    def _read(self, name: str, limit: int = _MAX_FILE) -> bytes:
        with open(f"{self._path}/{name}", "rb") as file:
            return file.read(limit)

    def uptime(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    def boot_time(self) -> float:
        # /proc/stat is slow on large machines, and btime moves only when the clock is set.
        offset = time.time() - self.uptime()
        if abs(offset - self._clock_offset) > 2:
            try:
                self._boot_time = int(self._read("stat").split(b"\nbtime ")[1][:12].split()[0])
            except (OSError, IndexError, ValueError):
                self._boot_time = float(int(offset))
            self._clock_offset = offset
        return self._boot_time

    def processes(self) -> Mapping[int, Process]:
        return self._table.read()

    def memory(self) -> Mapping[str, Usage]:
        found = _MEMINFO.findall(read_small(f"{self._path}/meminfo"))
        sizes = {name: int(kibibytes) << 10 for name, kibibytes in found}
        total = sizes[b"MemTotal"]
        held = sizes.get(b"AnonPages", 0) + sizes.get(b"Shmem", 0)
        swap, free_swap = sizes.get(b"SwapTotal", 0), sizes.get(b"SwapFree", 0)
        return {HOST: Usage(total - sizes[b"MemAvailable"], total, held, swap - free_swap, swap)}

    def kernel_kills(self) -> int | None:
        try:
            counters = read_small(f"{self._path}/vmstat", size=16384)
            if b"\noom_kill " not in counters:  # The kernel gives one page of them at a time.
                counters = self._read("vmstat")
            return int(counters.partition(b"\noom_kill ")[2].partition(b"\n")[0])
        except (OSError, ValueError):
            return None

    def sees_host_pids(self) -> bool:
        try:
            return os.readlink(f"{self._path}/self/ns/pid") == _HOST_PID_NAMESPACE
        except FileNotFoundError:
            return True  # no namespaces, or a copy of /proc

    def why_no_raylet(self) -> Blind:
        try:
            mounts = [mount for mount in self.mounts(None) if mount.point == self._path]
            if SELF.uid and mounts and re.search("hidepid=(?!0|off)", mounts[-1].options):
                return Blind("hidepid")
            # The containers of a pod share their sockets even when they do not share their pids.
            if re.search(rb" 00010000 .*/sockets/raylet", self._read("net/unix")):
                return Blind("no_shared_pid_namespace")
        except OSError:
            pass
        return Blind("no_raylet")

    def command(self, pid: int) -> list[str]:
        return os.fsdecode(self._read(f"{pid}/cmdline", 1 << 18).rstrip(b"\0 ")).split("\0")

    def environment(self, pid: int, prefixes: tuple[str, ...]) -> dict[str, str]:
        entries = os.fsdecode(self._read(f"{pid}/environ", 1 << 20)).split("\0")
        return dict(entry.partition("=")[::2] for entry in entries if entry.startswith(prefixes))

    def segments(self, pid: int) -> Segments:
        sizes = {}
        mounts = functools.cache(lambda: self.mounts(pid))
        found = _SHARED_MAPPING.findall(self._read(f"{pid}/maps"))
        for start, end, offset, device, inode, raw_path in found:
            path, size = os.fsdecode(raw_path), int(end, 16) - int(start, 16)
            if _STORE_FILE.search(path):
                continue
            if not path.startswith(_NAMELESS_MEMORY):
                if _filesystem(path, mounts) != "tmpfs":
                    continue
                with contextlib.suppress(OSError):  # A file tells how much of it was ever touched.
                    status = os.lstat(f"{self._path}/{pid}/root{path}")
                    size = (
                        min(size, status.st_blocks * 512) if status.st_ino == int(inode) else size
                    )
            sizes[device.decode(), int(inode), int(offset, 16)] = size
        return sizes

    def private_regions(self, pid: int) -> list[pagemap.Region]:
        return pagemap.regions(self._read(f"{pid}/maps"))

    def check_pages(self, pid: int, within: list[pagemap.Region], spacing: int) -> pagemap.Spots:
        return pagemap.check(f"{self._path}/{pid}", within, spacing)

    def open_files(self, pid: int) -> dict[int, str]:
        folder, paths = f"{self._path}/{pid}/fd", {}
        # The files of interest are opened early; a raylet has thousands of sockets after them.
        for fd in sorted(map(int, os.listdir(folder)))[:_MAX_DESCRIPTORS]:
            try:
                paths[fd] = os.readlink(f"{folder}/{fd}")
            except FileNotFoundError:
                continue
        return paths

    def root(self, pid: int) -> str:
        path = f"{self._path}/{pid}/root"
        os.stat(path)
        return path

    def mounts(self, pid: int | None) -> list[Mount]:
        mounts = []
        for line in os.fsdecode(self._read(f"{pid or 'self'}/mountinfo")).split("\n"):
            before, _, after = line.partition(" - ")
            fields, about = before.split(" "), after.split(" ")
            if len(fields) >= 5 and len(about) >= 3:
                point, source, root = map(_unescape, (fields[4], about[1], fields[3]))
                mounts.append(Mount(point, source, about[0], root, about[2], fields[0]))
        return mounts

    def store_resident(self, pid: int) -> int | None:
        # The store is one deleted file, opened before any worker's socket. Later files of that
        # name are fallback allocations on disk.
        closed = 0
        for fd in range(256):
            link = f"{self._path}/{pid}/fd/{fd}"
            try:
                if _STORE_FILE.search(os.readlink(link)):
                    status = os.stat(link)
                    filesystem = _filesystem(os.readlink(link), lambda: self.mounts(pid))
                    return status.st_blocks * 512 if filesystem in ("tmpfs", "hugetlbfs") else 0
            except FileNotFoundError:
                if (closed := closed + 1) > _MAX_CLOSED:
                    break
        return None

    def listener(self, port: int, owners: list[int], address: str) -> Listener | None:
        return sockets.find_listener(self._path, port, owners, address, self.open_files)


def _filesystem(path: str, mounts: Callable[[], list[Mount]]) -> str:
    if path.startswith("/dev/shm/"):
        return "tmpfs"
    if path.startswith("/dev/"):
        return "devices"  # A container has them on a tmpfs, but their mappings are not its pages.
    mount = mount_of(path, mounts())
    return mount.filesystem if mount else ""


def _unescape(text: str) -> str:
    return _OCTAL_ESCAPE.sub(lambda match: chr(int(match[1], 8)), text) if "\\" in text else text
