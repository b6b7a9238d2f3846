"""Spot checks of which pages a process has to itself, from `/proc/PID/pagemap`.

`smaps` would tell exactly, but it walks all the page tables, and the process cannot map memory
meanwhile. One entry of `pagemap` holds it up for about a microsecond, whatever its size.
"""

import mmap
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

_WRITABLE_PRIVATE = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) rw.p \S+ \S+ (\d+)", re.MULTILINE)
# A library's variables are in a private mapping of its file. A larger one holds weights or data.
_LARGEST_FILE = 64 << 20
# Bits of an entry's top byte.
_PRESENT, _FILE_OR_SHARED_MEMORY, _EXCLUSIVE = 0x80, 0x20, 0x01
_ENTRY_BYTES = 8

Region = tuple[int, int]
"""Where a mapping starts, and where it ends."""


class Spots(NamedTuple):
    """The addresses, of those checked, at which a process has an anonymous page."""

    own: set[int]
    shared: set[int]
    anonymous: int  # bytes of all its anonymous pages at that moment


def regions(maps: bytes) -> list[Region]:
    """The mappings in which a write can copy a page."""
    found = (
        (int(a, 16), int(b, 16), int(inode)) for a, b, inode in _WRITABLE_PRIVATE.findall(maps)
    )
    return [(start, end) for start, end, inode in found if not inode or end - start < _LARGEST_FILE]


def check(folder: str, within: Iterable[Region], spacing: int) -> Spots:
    """Checks one page in every `spacing` bytes: the same one each time and in every process."""
    own: set[int] = set()
    shared: set[int] = set()
    with open(f"{folder}/pagemap", "rb", buffering=0) as pagemap:
        fd = pagemap.fileno()
        for start, end in within:
            for base in range(start - start % spacing, end, spacing):
                # Scattered, so that the spots cannot fall in step with an allocator's layout.
                address = base + ((base // spacing * 0x9E3779B1 & 0xFFFFFFFF) * spacing >> 32)
                if not start <= address < end:
                    continue
                entry = os.pread(fd, _ENTRY_BYTES, address // mmap.PAGESIZE * _ENTRY_BYTES)
                if not entry:
                    raise ProcessLookupError
                if entry[-1] & (_PRESENT | _FILE_OR_SHARED_MEMORY) == _PRESENT:
                    (own if entry[-1] & _EXCLUSIVE else shared).add(address)
    with open(f"{folder}/statm", "rb") as statm:
        _, resident, not_anonymous = map(int, statm.read().split()[:3])
    return Spots(own, shared, (resident - not_anonymous) * mmap.PAGESIZE)
