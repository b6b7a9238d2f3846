"""Filesystems, the spill files in them, and what a process has written."""

import contextlib
import os
import re
from typing import NamedTuple

from ray_memory_exporter.model.readings import is_under
from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.sources.system import Mount, mount_of
from ray_memory_exporter.support.text import label

_MAX_MOUNTS = 32
_MAX_DESCRIPTORS = 1024
# To look at an autofs would mount what it stands for.
_HOLD_NO_OUTPUT = ("autofs", "nsfs", "hugetlbfs", "rpc_pipefs", "fuse.lxcfs")
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/boot", "/run")
_WRITTEN = re.compile(rb"\n(?:wchar|write_bytes): (\d+)")
_DESCRIPTOR = re.compile(rb"pos:\s+(\d+)\nflags:\s+(\d+)\nmnt_id:\s+(\d+)")


class Filesystem(NamedTuple):
    number: int  # st_dev
    folder: tuple[int, int]  # Two paths can lead to one folder.
    name: str
    available: int
    capacity: int


def read_filesystem(folder: Folder, mounts: list[Mount]) -> Filesystem:
    identity = folder.identity
    number = identity[0]
    mount = mount_of(folder.path, mounts)
    if mount is None:
        name = f"device:{number}"
    elif mount.source.startswith("/") or ":" in mount.source:
        name = mount.source
    else:
        name = f"{mount.source}:{mount.point}"  # Many filesystems are called tmpfs or overlay.
    return Filesystem(number, identity, label(name), *folder.space())


def size_of_files(parent: Folder, name: str) -> int:
    total = 0
    with contextlib.suppress(FileNotFoundError):  # Ray makes the folder when it first spills.
        for entry in parent.child(name).entries():
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file(follow_symlinks=False):
                    total += entry.stat(follow_symlinks=False).st_size
    return total


def writable_mounts(mounts: list[Mount]) -> list[Mount]:
    """Returns those that a job could save to. If there are very many, those nearest the root."""
    visible = {mount.point: mount for mount in mounts}.values()
    found = [
        mount
        for mount in visible
        if mount.filesystem not in _HOLD_NO_OUTPUT and "ro" not in mount.options.split(",")
        if mount.filesystem != "overlay" or mount.point == "/"  # The rest are other containers'.
        if mount.point == "/dev/shm"
        or not any(is_under(mount.point, each) for each in _SYSTEM_FOLDERS)
    ]
    return sorted(found, key=lambda mount: mount.point.count("/"))[:_MAX_MOUNTS]


def is_local(mount: Mount) -> bool:
    """Whether it is known to be on this machine, so that a look at it cannot hang."""
    return mount.filesystem in ("tmpfs", "overlay", "ext4", "xfs", "btrfs", "zfs")


def bytes_written(procfs: str, pid: int) -> int:
    """Returns what a process, and the children that it has waited for, wrote to anything.

    `wchar` has pipes and some sockets too, and only `write_bytes` has mapped files.
    """
    with open(f"{procfs}/{pid}/io", "rb", buffering=0) as file:
        return max(map(int, _WRITTEN.findall(file.read(512))), default=0)


def write_positions(procfs: str, pid: int) -> dict[tuple[str, str], int]:
    """Returns how far each file that is open for writing has got, by descriptor and mount id.

    It touches none of the files, whose mount may hang.
    """
    folder, positions = f"{procfs}/{pid}/fdinfo", {}
    for fd in os.listdir(folder)[-_MAX_DESCRIPTORS:]:
        with contextlib.suppress(OSError), open(f"{folder}/{fd}", "rb", buffering=0) as file:
            found = _DESCRIPTOR.match(file.read(256))
            if found and int(found[1]) and int(found[2], 8) & (os.O_WRONLY | os.O_RDWR):
                positions[fd, found[3].decode()] = int(found[1])
    return positions
