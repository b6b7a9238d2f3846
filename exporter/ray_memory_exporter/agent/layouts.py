"""How to size and open each type of object without running any of the job's code.

Nothing here uses `getattr`, `len`, `iter`, `isinstance`, `==` or `hash` on a job's object or
class, because a class can override them all. It calls the C implementation of a base type.
"""

from __future__ import annotations

import builtins
import contextlib
import gc
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from . import internals
from .buffers import Buffer, buffer_reader, is_made_on_demand

_of_type = type.__dict__
class_namespace: Callable[[type], Any] = _of_type["__dict__"].__get__
class_name: Callable[[type], str] = _of_type["__name__"].__get__
class_bases: Callable[[type], tuple[type, ...]] = _of_type["__mro__"].__get__
class_flags: Callable[[type], int] = _of_type["__flags__"].__get__
_dict_offset: Callable[[type], int] = _of_type["__dictoffset__"].__get__
_HAS_GC, _IS_HEAP_TYPE = 1 << 14, 1 << 9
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
    """What is the same for all objects of one type. It keeps no class of the job's alive."""

    def __init__(self, cls: type, is_users: bool) -> None:
        self.cls = weakref.ref(cls)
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
        measures = (namespace.get("__sizeof__") for namespace in namespaces)
        self.size: Callable[[Any], int] = next(filter(_is_safe_measure, measures))
        self.header = sys.getsizeof(()) - ().__sizeof__() if class_flags(cls) & _HAS_GC else 0
        self.is_dead_end = any(id(base) in ids for base in _DEAD_ENDS)
        self.container: Any = next((base for base in _CONTAINERS if id(base) in ids), None)
        self.is_function = cls is types.FunctionType
        self.frame_attribute = _GENERATOR_FRAMES.get(id(cls))
        self.buffer: Callable[[Any], Buffer] | None = buffer_reader(
            {f"{class_module(base)}.{class_name(base)}": base for base in bases}, namespaces
        )
        self.is_made_on_demand = is_made_on_demand(self.buffer)
        # An extension's object may own memory that it does not declare, as an image does.
        self.is_opaque = not self.buffer and any(map(_may_hide_memory, in_c))
        self.is_leaf = not (self.header or self.buffer or self.is_opaque)
        self.is_cache = (class_module(cls), self.name) == ("functools", "_lru_cache_wrapper")
        # Nobody wants to hear of a DataFrame's block manager.
        self.is_sealed = class_module(cls).partition(".")[0] in ("pandas", "numpy", "pyarrow")
        is_managed = bool(class_flags(cls) & internals.MANAGED_DICT)
        self.dict_offset = (
            internals.MANAGED_DICT_OFFSET if is_managed else max(0, _dict_offset(cls))
        )
        self._can_lack_dict = is_managed and class_flags(cls) & _IS_HEAP_TYPE and not self.container
        self._shared_count = 0
        self._plain_names: list[str] = []
        self._shadowed_names: list[str] = []
        # By the position of the base, since a slot's descriptor refers to its class.
        self._slots = [
            (position, name)
            for position, (base, namespace) in enumerate(zip(bases, namespaces))
            if "__slots__" in namespace
            for name, member in namespace.items()
            if type(member) is types.MemberDescriptorType and member.__objclass__ is base
        ]
        self.has_attributes = bool(self.dict_offset or self._slots)

    def attributes(self, obj: object) -> dict[str, Any]:
        """Its slots, and the attributes that it has outside a dict."""
        found, cls = {}, type(obj)
        for position, name in self._slots:
            member = class_namespace(class_bases(cls)[position]).get(name)
            if type(member) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(obj)
        if self._can_lack_dict and internals.existing_dict(obj, self.dict_offset) is None:
            self._add_inline_attributes(obj, found)
        return found

    def _add_inline_attributes(self, obj: object, found: dict[str, Any]) -> None:
        """The collector lists their values, and the class has the names that they may have."""
        cls = type(obj)
        if internals.count_shared_names(cls) != self._shared_count:
            names = internals.shared_names(cls)
            self._shared_count = len(names)
            self._shadowed_names = [name for name in names if _has_descriptor(cls, name)]
            self._plain_names = [name for name in names if name not in self._shadowed_names]
        if not self._shared_count:
            return
        values = {id(value): value for value in gc.get_referents(obj)}
        for name in self._plain_names:
            value = _plain_attribute(obj, name)
            if id(value) in values:  # and is not the class's default
                found[name] = value
        if self._shadowed_names:  # as by `cached_property`, which a lookup could run
            named = {id(cls), *map(id, found.values())}
            rest = [value for address, value in values.items() if address not in named]
            if len(rest) == len(self._shadowed_names):
                found.update(zip(self._shadowed_names, rest))


def _plain_attribute(obj: object, name: str) -> object:
    try:
        return object.__getattribute__(obj, name)
    except AttributeError:
        return None


def _has_descriptor(cls: type, name: str) -> bool:
    namespaces = map(class_namespace, class_bases(cls))
    kind = next((type(namespace[name]) for namespace in namespaces if name in namespace), object)
    return any("__get__" in class_namespace(base) for base in class_bases(kind))


def _is_safe_measure(method: object) -> bool:
    """Whether it is a `__sizeof__` in C that is known to keep the GIL."""
    if type(method) is not types.MethodDescriptorType:
        return False
    package = class_module(method.__objclass__).partition(".")[0]
    return id(method.__objclass__) in _BUILT_IN or package in _SELF_SIZING - {"pandas", "pyarrow"}


def _may_hide_memory(cls: type) -> bool:
    module = class_module(cls)
    if module == "builtins":  # as extensions' types are also called, unless they say otherwise
        return id(cls) not in _BUILT_IN and not class_flags(cls) & _HAS_GC
    # A class written in Python can borrow a C method, as enums do.
    written_in_python = any(
        type(v) is types.FunctionType for v in class_namespace(cls).copy().values()
    )
    return not written_in_python and module.partition(".")[0] not in _SELF_SIZING
