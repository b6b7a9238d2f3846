"""Loads YAML into nested dataclasses, and words the first mistake in it."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from types import GenericAlias
from typing import Any, TypeVar, get_args, get_origin

import cattrs
from cattrs.gen import make_dict_structure_fn, override

from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.units import parse_threshold
from ray_memory_exporter.support.yaml_file import unknown_key

T = TypeVar("T")
Check = Callable[[Any], Any]
"""Returns the value to keep, or raises an error that continues a sentence about the value."""


def structure(
    content: Any, kind: type[T], checks: Mapping[Any, Check], misplaced: Callable[[object], str]
) -> T:
    """Returns `content` as a `kind`, or raises `UserError`.

    `checks` are by type. That of a dataclass gets the finished object. `misplaced` words an unknown
    key that belongs elsewhere. A dataclass with a `SHORTHAND` may be just that key's text.
    """
    converter = cattrs.Converter(forbid_extra_keys=True)
    converter.register_structure_hook_func(
        lambda each: each in checks, lambda value, each: checks[each](value)
    )
    converter.register_structure_hook(str, lambda value, _: checks[str](value))
    converter.register_structure_hook(bool, lambda value, _: _switch(value))
    converter.register_structure_hook_factory(is_dataclass, partial(_section, converter, checks))
    converter.register_structure_hook_func(_is_tuple, partial(_items, converter))
    try:
        return converter.structure(content, kind)
    except (cattrs.BaseValidationError, ValueError) as error:
        raise UserError(_describe(error, misplaced)) from None


def _describe(error: BaseException, misplaced: Callable[[object], str], where: str = "") -> str:
    """The first mistake, and its place: "regex in item 1 of patterns is missing"."""
    if isinstance(error, cattrs.IterableValidationError):
        first, item = error.group_exceptions()[0][0]
        return _describe(first, misplaced, f"item {int(item.index) + 1} of {where}")
    if isinstance(error, cattrs.ClassValidationError):
        of_keys, of_whole = error.group_exceptions()
        if of_whole:  # A misspelt key comes first, since it explains a missing one.
            return _describe(of_whole[0], misplaced, where)
        first, key = of_keys[0]
        return _describe(first, misplaced, f"{key.name} in {where}" if where else key.name)
    where = where or "the file"
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        known = [each.name for each in fields(error.cl)]
        extra = min(error.extra_fields, key=str)
        return misplaced(extra) or unknown_key(extra, where, known)
    if isinstance(error, UserError):
        return f"{where}: {error}"
    return f"{where} is missing" if isinstance(error, KeyError) else f"{where} {error}"


def _section(
    converter: cattrs.Converter, checks: Mapping[Any, Check], section: type
) -> Callable[[Any, Any], Any]:
    number_hooks: dict[str, Any] = {
        each.name: override(struct_hook=partial(_number, each.name))
        for each in fields(section)
        if each.type in (float, float | None)
    }
    known = [each.name for each in fields(section)]
    make: Callable[[Any, Any], Any] = make_dict_structure_fn(section, converter, **number_hooks)

    def hook(value: Any, _: Any) -> Any:
        if isinstance(value, str) and (key := getattr(section, "SHORTHAND", None)):
            value = {key: value}
        if not isinstance(value, dict):
            raise ValueError(f"must be a mapping of {', '.join(known)}, not {value!r:.60}")
        # A known key with nothing after it is unset.
        given = {key: each for key, each in value.items() if each is not None or key not in known}
        made = make(given, section)
        return checks[section](made) if section in checks else made

    return hook


def _is_tuple(kind: Any) -> bool:
    return get_origin(kind) is tuple


def _items(converter: cattrs.Converter, value: Any, kind: Any) -> tuple[Any, ...]:
    if not isinstance(value, list):
        raise ValueError(f"must be a list with a '- ' before each item, not {value!r:.60}")
    as_list: Any = GenericAlias(list, get_args(kind)[0])
    return tuple(converter.structure(value, as_list))


def _number(name: str, value: Any, _: Any) -> float:
    return parse_threshold(name, str(value))


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"must be true or false, not {value!r:.60}")
    return value
