"""Memory cgroups, v1 and v2: which limit binds a process, and its usage by Ray's arithmetic."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ray_memory_exporter.model.readings import is_system_slice, is_under
from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.sources.system import Mount, Usage

_COUNTER = re.compile(rb"^(\w+) (\d{1,20})$", re.MULTILINE)
_OOM_KILL = re.compile(rb"^oom_kill (\d{1,20})", re.MULTILINE)
_LIMIT_FILES = {2: "memory.max", 1: "memory.limit_in_bytes"}
_USAGE_FILES = {2: "memory.current", 1: "memory.usage_in_bytes"}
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
    host_swap: int = 0  # all that the machine has, if Ray counts swap
    # Under Ray's resource isolation this cgroup is the user slice, and that is the one beside it.
    system_slice: Folder | None = None

    @property
    def identity(self) -> tuple[int, int]:
        return self.folder.identity

    def limit(self) -> int | None:
        name = "memory.high" if self.system_slice else _LIMIT_FILES[self.version]
        text = self.folder.read(name, _NUMBER_BYTES).strip()
        return int(text) if text.isdigit() and int(text) else None

    def usage(self, counts_active_cache: bool) -> Usage | None:
        """Returns its usage, or None without a limit. Old Ray counts active page cache as used."""
        if (limit := self.limit()) is None:
            return None
        stat = _stat(self.folder).get
        if self.system_slice:
            # The object store's pages are charged to whichever slice touched them first.
            shared = stat("shmem", 0) + _stat(self.system_slice).get("shmem", 0)
            used = held = stat("anon", 0) + shared
        else:
            prefix = "" if self.version == 2 else "total_"
            inactive, active = stat(f"{prefix}inactive_file", 0), stat(f"{prefix}active_file", 0)
            if self.version == 1 and counts_active_cache:
                charged = stat("total_rss", 0) + stat("total_cache", 0)
            else:
                charged = self._number(_USAGE_FILES[self.version])
            held = max(0, charged - inactive - active)
            used = max(0, charged - inactive) if counts_active_cache else held
        if self.host_swap:
            with contextlib.suppress(FileNotFoundError):  # The kernel may not account for swap.
                return Usage(used, limit, held, *self._swap(limit)).with_swap()
        return Usage(used, limit, held)

    def _swap(self, memory_limit: int) -> tuple[int, int]:
        """Returns its swap's usage and limit. Version 1 has only their sums with memory."""
        if self.version == 1:
            used = self._number("memory.memsw.usage_in_bytes") - self._number(_USAGE_FILES[1])
            limit = self._number("memory.memsw.limit_in_bytes") - memory_limit
            return max(0, used), min(limit, self.host_swap)
        text = self.folder.read("memory.swap.max", _NUMBER_BYTES).strip()
        limit = min(int(text), self.host_swap) if text.isdigit() else self.host_swap
        return self._number("memory.swap.current"), limit

    def _number(self, name: str) -> int:
        return int(self.folder.read(name, _NUMBER_BYTES))

    def kernel_kills(self) -> int:
        """Returns the kills so far: in its whole subtree on v2, and in itself alone on v1."""
        name = "memory.events" if self.version == 2 else "memory.oom_control"
        match = _OOM_KILL.search(self.folder.read(name, 1024))
        return int(match[1]) if match else 0


def _stat(folder: Folder) -> dict[str, int]:
    found = _COUNTER.findall(folder.read("memory.stat", 8192))
    return {name.decode(): int(number) for name, number in found}


def user_slice(chain: list[Cgroup]) -> Cgroup | None:
    """What Ray's killer watches under resource isolation, if this chain leads to such a raylet."""
    if len(chain) < 3 or not is_system_slice(chain[-1].path):
        return None
    node, system = chain[-3:-1]
    path = f"{node.path}/user"
    return Cgroup(node.folder.child("user"), 2, path, True, False, system_slice=system.folder)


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
