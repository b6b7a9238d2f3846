"""Loads `--config.file` into the dataclasses of config.py, and words what is wrong with it."""

import os
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from types import GenericAlias
from typing import Any, get_args, get_origin

import cattrs
from cattrs.gen import make_dict_structure_fn, override

from ray_memory_exporter.config import AbsolutePath, ConfigFile, EventName, LogFile, Pattern, Regex
from ray_memory_exporter.forecast.buffers import Buffer, BufferSize
from ray_memory_exporter.guard.settings import Size
from ray_memory_exporter.logs.catalogue import user_signature
from ray_memory_exporter.notices.thresholds import RuleThresholds, check_order, numbers
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import label
from ray_memory_exporter.support.units import parse_size, parse_threshold
from ray_memory_exporter.support.yaml_file import read_yaml, unknown_key

_Hook = Callable[[Any, Any], Any]


def load_config(path: str) -> ConfigFile:
    try:
        config = _converter().structure(read_yaml(path), ConfigFile)
    except (cattrs.BaseValidationError, ValueError) as error:
        raise UserError(f"{path}: {_describe(error)}") from None
    try:
        check_order(numbers(config.forecast) | numbers(config.alerts))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return config


def _describe(error: BaseException, where: str = "") -> str:
    """The first mistake, and its place: "regex in item 1 of patterns is missing"."""
    if isinstance(error, cattrs.IterableValidationError):
        first, item = error.group_exceptions()[0][0]
        return _describe(first, f"item {int(item.index) + 1} of {where}")
    if isinstance(error, cattrs.ClassValidationError):
        of_keys, of_whole = error.group_exceptions()
        if of_whole:  # A misspelt key comes first, since it explains a missing one.
            return _describe(of_whole[0], where)
        first, key = of_keys[0]
        return _describe(first, f"{key.name} in {where}" if where else key.name)
    where = where or "the file"
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        known = [each.name for each in fields(error.cl)]
        extra = min(error.extra_fields, key=str)
        return _misplaced(extra) or unknown_key(extra, where, known)
    if isinstance(error, UserError):
        return f"{where}: {error}"
    return f"{where} is missing" if isinstance(error, KeyError) else f"{where} {error}"


def _misplaced(key: object) -> str:
    """Where a threshold belongs, or "" for any other key."""
    defaults = ConfigFile()
    for section in ("forecast", "alerts"):
        if key in numbers(getattr(defaults, section)):
            return f"{key} belongs in the section {section}"
    if key in numbers(RuleThresholds()):
        return f"{key} acts only in Prometheus; give it to bundle --threshold"
    return ""


def _converter() -> cattrs.Converter:
    """Each hook raises an error that continues a sentence about its value."""
    converter = cattrs.Converter(forbid_extra_keys=True)
    converter.register_structure_hook_factory(is_dataclass, partial(_section, converter))
    converter.register_structure_hook_func(_is_tuple, partial(_items, converter))
    hooks = {
        AbsolutePath: _path,
        EventName: _event_name,
        Regex: _regex,
        Size: _size,
        BufferSize: _size,
    }
    converter.register_structure_hook_func(
        lambda kind: kind in hooks, lambda value, kind: hooks[kind](value)
    )
    converter.register_structure_hook(str, lambda value, _: _text(value))
    converter.register_structure_hook(bool, lambda value, _: _switch(value))
    return converter


def _section(converter: cattrs.Converter, section: type) -> _Hook:
    number_hooks: dict[str, Any] = {
        each.name: override(struct_hook=partial(_number, each.name))
        for each in fields(section)
        if each.type in (float, float | None)
    }
    known = [each.name for each in fields(section)]
    structure: _Hook = make_dict_structure_fn(section, converter, **number_hooks)

    def hook(value: Any, _: Any) -> Any:
        if section is LogFile and isinstance(value, str):
            value = {"path": value}
        if section is Buffer and isinstance(value, str):
            value = {"group": value}
        if not isinstance(value, dict):
            raise ValueError(f"must be a mapping of {', '.join(known)}, not {value!r:.60}")
        # A known key with nothing after it is unset.
        given = {key: each for key, each in value.items() if each is not None or key not in known}
        made: Any = structure(given, section)
        if isinstance(made, Pattern):
            user_signature(made.event, made.regex)
        if isinstance(made, LogFile):
            return LogFile(made.path, label(made.group or os.path.basename(made.path)))
        return made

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


def _size(value: Any) -> int:
    return parse_size(str(value))


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"must be true or false, not {value!r:.60}")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(f"must be text, not {value!r:.60}; put it in single quotes")
    return value


def _path(value: Any) -> str:
    path = os.path.expanduser(_text(value))
    if not os.path.isabs(path):
        raise ValueError(f"must be an absolute path, not {path!r}")
    return path


def _event_name(value: Any) -> str:
    event = _text(value)
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,62}", event) or event == "clip_ratio":
        raise ValueError(f"must be a name like my_event, not {event!r:.60}")
    return event


def _regex(value: Any) -> str:
    regex = _text(value).rstrip("\n")  # YAML's block styles end with a newline, which no line has.
    if "\b" in regex or "\n" in regex:  # what YAML makes of \b and \n in double quotes
        raise ValueError("holds a backspace or newline; put it in single quotes")
    return regex
