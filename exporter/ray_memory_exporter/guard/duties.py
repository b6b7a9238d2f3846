"""Keeps two guards on one node from doing the same duty.

The first to need a duty locks one byte of Ray's log folder, which every guard can open, whatever
its container or user. The kernel releases the lock when that guard ends.
"""

import contextlib
import fcntl
import os
import struct
import zlib
from collections.abc import Collection

_FLOCK = "hhqqi4x"  # struct flock: type, whence, start, length, pid
_OFD_GETLK, _OFD_SETLK = 36, 37  # Not every build of Python has their names.


class Duties:
    def __init__(self) -> None:
        self._folders: dict[str, int] = {}  # by Ray session
        self._held: set[tuple[str, str]] = set()

    def take(self, ray_session: str, folder_path: str, duty: str) -> bool:
        if (ray_session, duty) in self._held:
            return True
        # Where nothing can be locked, no other guard has a lock either.
        with contextlib.suppress(OSError):
            if ray_session not in self._folders:
                self._folders[ray_session] = os.open(folder_path, os.O_RDONLY | os.O_DIRECTORY)
            folder, byte = self._folders[ray_session], zlib.crc32(duty.encode())
            # A folder takes only shared locks. So take one, and then see if anyone else has.
            _lock(folder, _OFD_SETLK, fcntl.F_RDLCK, byte)
            if _lock(folder, _OFD_GETLK, fcntl.F_WRLCK, byte) != fcntl.F_UNLCK:
                _lock(folder, _OFD_SETLK, fcntl.F_UNLCK, byte)
                return False
            self._held.add((ray_session, duty))
        return True

    def keep_only(self, ray_sessions: Collection[str]) -> None:
        for ended in [each for each in self._folders if each not in ray_sessions]:
            os.close(self._folders.pop(ended))
            self._held = {each for each in self._held if each[0] != ended}


def _lock(folder: int, command: int, kind: int, byte: int) -> int:
    answer = fcntl.fcntl(folder, command, struct.pack(_FLOCK, kind, os.SEEK_SET, byte, 1, 0))
    return int(struct.unpack(_FLOCK, answer)[0])
