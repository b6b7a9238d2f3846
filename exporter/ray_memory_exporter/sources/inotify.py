"""Which files of a folder were written to, so that thousands of idle logs cost nothing."""

import ctypes
import os
import struct
import sys

from ray_memory_exporter.sources.files import Folder

_MODIFY, _MOVED_TO, _CREATE, _OVERFLOW = 0x2, 0x80, 0x100, 0x4000
_HEADER = struct.Struct("iIII")
_MAX_READS = 32


class Watch:
    """Where the system cannot watch, `changes` answers None, which means "look at everything"."""

    _fd = -1

    def __init__(self) -> None:
        if sys.platform == "linux":
            self._libc = ctypes.CDLL(None)
            self._fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def __del__(self) -> None:
        self._stop()

    def _stop(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    @property
    def works(self) -> bool:
        return self._fd >= 0

    def add(self, folder: Folder) -> None:
        path, mask = os.fsencode(folder.reopen_path), _MODIFY | _MOVED_TO | _CREATE
        if self.works and self._libc.inotify_add_watch(self._fd, path, mask) < 0:
            self._stop()

    def pending(self) -> bool:
        if not self.works:
            return False
        waiting = ctypes.c_int()
        self._libc.ioctl(self._fd, 0x541B, ctypes.byref(waiting))  # FIONREAD
        return waiting.value > 0

    def changes(self) -> set[str] | None:
        if not self.works:
            return None
        names: set[bytes] = set()
        overflowed = False
        for _ in range(_MAX_READS):
            try:
                events = os.read(self._fd, 65536)
            except BlockingIOError:
                break
            at = 0
            while at < len(events):
                _, mask, _, length = _HEADER.unpack_from(events, at)
                overflowed = overflowed or bool(mask & _OVERFLOW)
                at += _HEADER.size + length
                names.add(events[at - length : at])
        return None if overflowed else {os.fsdecode(name.rstrip(b"\0")) for name in names}
