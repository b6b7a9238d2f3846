"""The filesystem behind one of Ray's directories, and the spill files in it."""

import contextlib
from typing import NamedTuple

from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.sources.system import Mount, mount_of
from ray_memory_exporter.support.text import label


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
