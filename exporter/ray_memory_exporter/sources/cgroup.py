"""Memory cgroups, v1 and v2: which limit binds a process, and its usage by Ray's arithmetic."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ray_memory_exporter.readings import is_under
from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.sources.system import Mount, Usage

_COUNTER = re.compile(rb"^(\w+) (\d{1,20})$", re.MULTILINE)
_OOM_KILL = re.compile(rb"^oom_kill (\d{1,20})", re.MULTILINE)
_LIMIT_FILES = {2: "memory.max", 1: "memory.limit_in_bytes"}
# Any other error, such as a lack of descriptors, must not read as "no limit".
_NOT_THERE = (FileNotFoundError, NotADirectoryError, PermissionError)
_NUMBER_BYTES = 21
_MOUNT = "/sys/fs/cgroup"


@dataclass(frozen=True)
class Cgroup:
    folder: Folder
    version: int
    path: str  # as /proc/PID/cgroup shows it to the exporter
    seen_by_ray: bool  # Ray reads only the top of its own /sys/fs/cgroup
    is_top: bool  # of a container's view

    @property
    def identity(self) -> tuple[int, int]:
        return self.folder.identity

    def limit(self) -> int | None:
        text = self.folder.read(_LIMIT_FILES[self.version], _NUMBER_BYTES).strip()
        return int(text) if text.isdigit() and int(text) else None

    def usage(self, counts_active_cache: bool) -> Usage | None:
        """None without a limit. Old releases of Ray count the active page cache as used."""
        if (limit := self.limit()) is None:
            return None
        found = _COUNTER.findall(self.folder.read("memory.stat", 8192))
        stat = {name.decode(): int(number) for name, number in found}.get
        if self.version == 2:
            charged = int(self.folder.read("memory.current", _NUMBER_BYTES))
            inactive, active = stat("inactive_file", 0), stat("active_file", 0)
        else:
            inactive, active = stat("total_inactive_file", 0), stat("total_active_file", 0)
            if counts_active_cache:
                charged = stat("total_rss", 0) + stat("total_cache", 0)
            else:
                charged = int(self.folder.read("memory.usage_in_bytes", _NUMBER_BYTES))
        held = max(0, charged - inactive - active)
        return Usage(max(0, charged - inactive) if counts_active_cache else held, limit, held)

    def kernel_kills(self) -> int:
        """v2 counts kills in the whole subtree; v1 counts them only where the victim was."""
        name = "memory.events" if self.version == 2 else "memory.oom_control"
        match = _OOM_KILL.search(self.folder.read(name, 1024))
        return int(match[1]) if match else 0


def as_ray_sees_it(root: str, path: str, mounts: list[Mount]) -> Iterator[Cgroup]:
    """A process's cgroup and its ancestors through its own mounts, outermost first."""
    for version, point in ((2, _MOUNT), (1, f"{_MOUNT}/memory")):
        with contextlib.suppress(*_NOT_THERE):
            top = Folder.open(point, root)
            if _has_memory_controller(top, version):
                top_path = _top_path(point, path, mounts)
                yield Cgroup(top, version, top_path, seen_by_ray=True, is_top=True)
                yield from _descend(top, version, top_path, path)
                return


def as_exporter_sees_it(sysfs: str, path: str, mounts: list[Mount]) -> Iterator[Cgroup]:
    """The same through the exporter's mounts, which can reach further out than a container's."""
    for version, below in ((2, "fs/cgroup"), (1, "fs/cgroup/memory")):
        with contextlib.suppress(*_NOT_THERE):
            top = Folder.open(posixpath.join(sysfs, below))
            top_path = next((m.root for m in reversed(mounts) if m.point == top.path), "/")
            # A sidecar's own cgroup is not above Ray's, and must never stand in for it.
            if _has_memory_controller(top, version) and is_under(path, top_path):
                yield Cgroup(top, version, top_path, seen_by_ray=False, is_top=True)
                yield from _descend(top, version, top_path, path)
                return


def _has_memory_controller(folder: Folder, version: int) -> bool:
    # The root of a v2 hierarchy has no limit file.
    for name in (_LIMIT_FILES[version], "cgroup.controllers")[:version]:
        with contextlib.suppress(FileNotFoundError):
            folder.stat(name)
            return True
    return False


def _top_path(point: str, path: str, mounts: list[Mount]) -> str:
    for mount in reversed(mounts):
        if mount.point in (point, _MOUNT):
            if mount.filesystem.startswith("cgroup") and is_under(path, mount.root):
                return mount.root
            break
    return path


def _descend(top: Folder, version: int, top_path: str, path: str) -> Iterator[Cgroup]:
    folder, here = top, top_path
    for name in filter(None, path[len(top_path) :].split("/")):
        folder, here = folder.child(name), posixpath.join(here, name)
        yield Cgroup(folder, version, here, seen_by_ray=False, is_top=False)
