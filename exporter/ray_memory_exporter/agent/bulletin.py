"""Memory that this process writes and the exporter reads, through /proc/PID/fd.

It is a file with no name, so it is on no disk and ends with its last reader. Writing is a copy to
memory: it cannot wait or fail, and what it wrote can be read while the GIL is held, and after the
process has died.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from binascii import crc32
from typing import Any

PREFIX = "ray-memory-"
FRAME = struct.Struct("<II")  # a post's length and checksum. A reader may catch one half written.

_SEALS = 1033, 0b111  # F_ADD_SEALS: it may not shrink, grow or be sealed further


class Bulletin:
    """`name` should end in the version of its layout. Raises OSError where there is no room."""

    def __init__(self, name: str, size: int) -> None:
        libc = ctypes.PyDLL(None)
        libc.mmap.restype = ctypes.c_ssize_t
        libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
        self.descriptor = libc.memfd_create(f"{PREFIX}{name}".encode(), 0b11)  # CLOEXEC, sealable
        try:
            # With its pages in place and its size fixed, no write can end in SIGBUS.
            os.posix_fallocate(self.descriptor, 0, size)
            libc.fcntl(self.descriptor, *_SEALS)
            self._identity = os.fstat(self.descriptor)
            # Python's own mmap would later close a descriptor that may by then be the job's.
            access = mmap.PROT_READ | mmap.PROT_WRITE
            address = libc.mmap(None, size, access, mmap.MAP_SHARED, self.descriptor, 0)
            if address == -1:
                raise OSError("no address space")
        except OSError:
            libc.close(self.descriptor)
            raise
        self._memory = memoryview((ctypes.c_char * size).from_address(address)).cast("B")
        # Each is written in one step, so it needs no frame.
        self.numbers: Any = self._memory[: size - size % 8].cast("d")
        os.register_at_fork(after_in_child=self._leave)

    def post(self, offset: int, content: bytes) -> None:
        """Takes `FRAME.size` bytes more than `content`."""
        if self._memory:
            framed = FRAME.pack(len(content), crc32(content)) + content
            self._memory[offset : offset + len(framed)] = framed

    def _leave(self) -> None:
        """A fork must not write in its parent's name."""
        self._memory, self.numbers = memoryview(b""), {}
        try:
            if os.path.samestat(os.fstat(self.descriptor), self._identity):
                os.close(self.descriptor)
        except OSError:  # The job has closed it.
            pass
