"""Reads the variables of objects and frames from CPython's own structures.

Asking Python changes them: `__dict__` makes a dict that stays, and slows the object down, and
`f_locals` rewrites what the job got from `locals()`. The caller must be keeping the GIL.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
from types import CellType, FrameType
from typing import Any

_VERSION = sys.version_info[:2]
# Whether this Python is one whose structures are laid out as here and in gil.py.
ARE_KNOWN = (
    sys.implementation.name == "cpython"
    and _VERSION <= (3, 15)
    and sys.maxsize > 1 << 32
    and "t" not in sys.abiflags  # free-threaded
    and object.__basicsize__ == 16
)
MANAGED_DICT = 1 << 4 if _VERSION >= (3, 11) else 0  # a flag of types
MANAGED_DICT_OFFSET = -24
_KEYS_INDEX_BITS, _KEYS_COUNT, _KEYS_INDEXES, _KEYS_ENTRY = 9, 24, 32, 16  # in `_dictkeysobject`
_FRAME_DATA, _FRAME_LOCALS = 24, 72  # in 3.11 and 3.12
_OPTIMIZED = 0x1  # the flag of a function's code, as opposed to a module's or a class's

_words: Any = ctypes.cast(8, ctypes.POINTER(ctypes.c_size_t))
_objects: Any = ctypes.cast(8, ctypes.POINTER(ctypes.py_object))


def word_at(address: int) -> int:
    return _words[address // 8 - 1]  # type: ignore[no-any-return]


def _object_at(address: int) -> Any:
    return _objects[address // 8 - 1]


def existing_dict(obj: object, offset: int) -> Any:
    """The object's `__dict__`, or None if it has made none. `offset` is that of its class."""
    pointer = word_at(id(obj) + offset) if offset else 0
    return _object_at(id(obj) + offset) if pointer and not pointer & 1 else None


def _find_shared_keys() -> int:
    """The offset in a class of `ht_cached_keys`, which follows its qualified name."""
    probe = type("Probe", (), {"__qualname__": "a.Probe"})
    offsets = range(0, type.__basicsize__, 8)
    return 8 + next(at for at in offsets if word_at(id(probe) + at) == id(probe.__qualname__))


_SHARED_KEYS = _find_shared_keys() if ARE_KNOWN else 0


def count_shared_names(cls: type) -> int:
    keys = word_at(id(cls) + _SHARED_KEYS)
    return word_at(keys + _KEYS_COUNT) if keys else 0


def shared_names(cls: type) -> list[str]:
    """The attributes that instances can have with no dict. For a heap type with a managed dict."""
    keys = word_at(id(cls) + _SHARED_KEYS)
    entries = (
        keys + _KEYS_INDEXES + (1 << ctypes.c_uint8.from_address(keys + _KEYS_INDEX_BITS).value)
    )
    return [_object_at(entries + _KEYS_ENTRY * n) for n in range(count_shared_names(cls))]


def frame_variables(frame: Any) -> dict[str, Any]:
    """A function's local variables. Those of a module or a class are found by other ways."""
    if type(frame) is not FrameType or not frame.f_code.co_flags & _OPTIMIZED:
        return {}
    code, found = frame.f_code, {}
    cells = code.co_cellvars + code.co_freevars
    if _VERSION >= (3, 13):  # From here on, `f_locals` is only a view.
        view = frame.f_locals
        for name in code.co_varnames + cells:
            with contextlib.suppress(KeyError):
                found[name] = view[name]
        return found
    if _VERSION >= (3, 11):
        first = word_at(id(frame) + _FRAME_DATA) + _FRAME_LOCALS
        names = (*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars)
    else:
        first, names = id(frame) + FrameType.__basicsize__ - 8, code.co_varnames + cells
    for position, name in enumerate(names):
        if word_at(address := first + 8 * position):
            value = _object_at(address)
            for each in (
                gc.get_referents(value) if name in cells and type(value) is CellType else [value]
            ):
                found[name] = each
    return found
