"""The process's own sizes."""

from __future__ import annotations

import ctypes
import os
from typing import NamedTuple

_libc = ctypes.PyDLL(None)
_PAGE = os.sysconf("SC_PAGESIZE")
_Text = ctypes.c_char * 256
_LENGTH = ctypes.c_size_t(255)


class Sizes(NamedTuple):
    address_space: int
    private: int
    shared: int  # resident pages of files and of the object store
    data: int  # what RLIMIT_DATA limits


def read() -> Sizes | None:
    """None if the process has no descriptor to spare.

    It keeps the GIL, since getting that back from a busy thread would delay each call.
    """
    descriptor = _libc.open(b"/proc/self/statm", os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return None
    text = _Text()
    _libc.read(descriptor, text, _LENGTH)
    _libc.close(descriptor)
    space, resident, shared, _, _, data, _ = map(int, text.value.split())
    return Sizes(space * _PAGE, (resident - shared) * _PAGE, shared * _PAGE, data * _PAGE)


def private_bytes() -> int:
    sizes = read()
    return sizes.private if sizes else 0
