"""Reads what a process's agent publishes; see agent/bulletin.py. Its content is untrusted."""

import os
import stat
from binascii import crc32

from ray_memory_exporter.agent.bulletin import FRAME, PREFIX

_MOST_DESCRIPTORS = 512  # An agent starts early, and descriptors are given out lowest first.


class Bulletin:
    """An agent's file in memory. It stays readable after its process dies, and no read waits."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __del__(self) -> None:
        os.close(self._descriptor)

    def raw(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def read(self, offset: int, size: int) -> bytes | None:
        """Returns the post at `offset`, which has `size` bytes of room."""
        return unframe(self.raw(offset, size))


def unframe(raw: bytes) -> bytes | None:
    """Returns a post's content, or None if nothing has been posted or it is half written."""
    if len(raw) < FRAME.size:
        return None
    length, checksum = FRAME.unpack_from(raw)
    content = raw[FRAME.size : FRAME.size + length]
    return content if content and crc32(content) == checksum else None


def find(procfs: str, pid: int, name: str) -> str | None:
    """Returns the path of a process's bulletin, if it has that one and is within reach."""
    folder = f"{procfs}/{pid}/fd"
    try:
        numbers = sorted(map(int, os.listdir(folder)))[:_MOST_DESCRIPTORS]
    except OSError:
        return None
    return next((path for n in numbers if _is_bulletin(path := f"{folder}/{n}", name)), None)


def open_bulletin(path: str, name: str) -> Bulletin | None:
    """Opens a bulletin, or returns None if the descriptor has since become something else.

    It is checked first, since opening a pipe or a device would act on it.
    """
    try:
        handle = os.open(path, os.O_PATH)
    except OSError:
        return None
    try:
        own = f"/proc/self/fd/{handle}"
        if _is_bulletin(own, name) and stat.S_ISREG(os.fstat(handle).st_mode):
            return Bulletin(os.open(own, os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        pass
    finally:
        os.close(handle)
    return None


def _is_bulletin(path: str, name: str) -> bool:
    try:
        return os.readlink(path) == f"/memfd:{PREFIX}{name} (deleted)"
    except OSError:
        return False
