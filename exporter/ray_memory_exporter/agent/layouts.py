"""How to size and open each type of object without running any of the job's code.

Nothing here uses `getattr`, `len`, `iter`, `isinstance`, `==` or `hash` on a job's object or
class, because a class can override them all. It calls the C implementation of a base type.
"""

from __future__ import annotations

import builtins
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

from .buffers import Buffer, buffer_reader

_of_type = type.__dict__
class_namespace: Callable[[type], Any] = _of_type["__dict__"].__get__
class_name: Callable[[type], str] = _of_type["__name__"].__get__
class_bases: Callable[[type], tuple[type, ...]] = _of_type["__mro__"].__get__
class_flags: Callable[[type], int] = _of_type["__flags__"].__get__
_HAS_GC = 1 << 14
_C_METHODS = frozenset(
    map(id, (types.MethodDescriptorType, types.WrapperDescriptorType, types.BuiltinFunctionType))
)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
# Whatever these lead to belongs to the whole program, and has a root of its own.
_DEAD_ENDS = (
    type,
    types.ModuleType,
    types.CodeType,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
_GENERATOR_FRAMES = {
    id(types.GeneratorType): "gi_frame",
    id(types.CoroutineType): "cr_frame",
    id(types.AsyncGeneratorType): "ag_frame",
}
_BUILT_IN = frozenset(map(id, (*vars(builtins).values(), *vars(types).values())))
# The C types of these packages own no memory beyond what `__sizeof__` and their references show.
_SELF_SIZING = frozenset({
    "_abc", "_asyncio", "_collections", "_contextvars", "_ctypes", "_io", "_queue", "_random",
    "_thread", "_weakref", "array", "collections", "datetime", "decimal", "functools", "itertools",
    "numpy", "operator", "pandas", "pyarrow", "re", "weakref",
})  # fmt: skip


def class_module(cls: type) -> str:
    try:
        module = _of_type["__module__"].__get__(cls)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


class Layout:
    """What is the same for all objects of one type."""

    def __init__(self, cls: type, is_users: bool) -> None:
        self.cls = cls  # Kept alive, so that its id stays its own.
        self.name, self.is_users = class_name(cls), is_users
        bases = class_bases(cls)
        ids = set(map(id, bases))
        namespaces = [class_namespace(base).copy() for base in bases]
        in_c = [
            base
            for base, namespace in zip(bases, namespaces)
            if base is not object
            and not _C_METHODS.isdisjoint(map(id, map(type, namespace.values())))
        ]
        self.size: Callable[[Any], int] = _inherited(
            namespaces, "__sizeof__", types.MethodDescriptorType
        )
        self.header = sys.getsizeof(()) - ().__sizeof__() if class_flags(cls) & _HAS_GC else 0
        self.is_dead_end = any(id(base) in ids for base in _DEAD_ENDS)
        self.container: Any = next((base for base in _CONTAINERS if id(base) in ids), None)
        self.frame_attribute = _GENERATOR_FRAMES.get(id(cls))
        self.buffer: Callable[[Any], Buffer] | None = buffer_reader(
            {f"{class_module(base)}.{class_name(base)}": base for base in bases}, namespaces
        )
        # An extension's object may own memory that it does not declare, as an image does.
        self.is_opaque = not self.buffer and any(map(_may_hide_memory, in_c))
        self.is_leaf = not (self.header or self.buffer or self.is_opaque)
        self.has_hidden_parts = bool(in_c) and not self.container
        self.is_cache = (class_module(cls), self.name) == ("functools", "_lru_cache_wrapper")
        # Nobody wants to hear of a DataFrame's block manager.
        self.is_sealed = class_module(cls).partition(".")[0] in ("pandas", "numpy", "pyarrow")
        # A proxy in C would pass the question for its `__dict__` on to the job's code.
        self.attributes = None
        if not self.is_opaque:
            kinds = types.GetSetDescriptorType, types.MemberDescriptorType
            self.attributes = _inherited(namespaces, "__dict__", *kinds)
        self.slots = [
            (name, member)
            for base, namespace in zip(bases, namespaces)
            for name, member in namespace.items()
            if type(member) is types.MemberDescriptorType
            and member.__objclass__ is base
            and "__slots__" in namespace
        ]


def _inherited(namespaces: list[dict[str, Any]], name: str, *kinds: type) -> Any:
    """The nearest definition of `name` that is of one of the given types."""
    found = (namespace.get(name) for namespace in namespaces)
    return next((each for each in found if any(type(each) is kind for kind in kinds)), None)


def _may_hide_memory(cls: type) -> bool:
    module = class_module(cls)
    if module == "builtins":  # as extensions' types are also called, unless they say otherwise
        return id(cls) not in _BUILT_IN and not class_flags(cls) & _HAS_GC
    # A class written in Python can borrow a C method, as enums do.
    written_in_python = any(
        type(v) is types.FunctionType for v in class_namespace(cls).copy().values()
    )
    return not written_in_python and module.partition(".")[0] not in _SELF_SIZING
