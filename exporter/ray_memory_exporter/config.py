"""The settings: flags, and the YAML file of `--config.file`."""

import difflib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from ray_memory_exporter.blind_spots import COLLECTORS
from ray_memory_exporter.errors import UserError
from ray_memory_exporter.logs.catalogue import user_signature
from ray_memory_exporter.text import label

_EVENT_NAME = re.compile(r"[a-z][a-z0-9_]{0,62}")


class Pattern(NamedTuple):
    event: str
    regex: str


class LogFile(NamedTuple):
    path: str  # may be a glob
    group: str


@dataclass(frozen=True)
class ConfigFile:
    patterns: tuple[Pattern, ...] = ()
    log_files: tuple[LogFile, ...] = ()
    spill_directories: tuple[str, ...] = ()
    disk_threshold: float | None = None


@dataclass(frozen=True)
class Settings:
    file: ConfigFile = field(default_factory=ConfigFile)
    collectors: frozenset[str] = frozenset(COLLECTORS)
    max_processes: int = 250
    procfs: str = "/proc"
    sysfs: str = "/sys"
    ray_address: str | None = None
    token_file: str | None = None
    incidents_directory: str = "incidents"
    listen_address: str = "127.0.0.1:0"
    web_config_file: str | None = None


class _StrictLoader(yaml.SafeLoader):
    """Refuses two things that YAML lets pass in silence: a repeated key, and a pasted space."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        if "\xa0" in (text := super().construct_scalar(node)):
            problem = "a no-break space, as web pages have; retype the spaces on this line"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return text


def read_yaml(path: str) -> Any:
    """A YAML file in UTF-8, or in UTF-16 as PowerShell saves it."""
    try:
        with open(path, "rb") as file:
            content = file.read()
        documents = [each for each in yaml.load_all(content, _StrictLoader) if each is not None]
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = error.problem or ""
        if "escape" in problem:
            problem += "; put text with backslashes in single quotes"
        elif "'\\t'" in problem:
            problem = "YAML does not allow a tab here; use spaces"
        raise UserError(f"{path}{line}: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{path}: not UTF-8 text at byte {error.position}; save it as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None
    if len(documents) > 1:
        raise UserError(f"{path}: holds {len(documents)} YAML documents; it must hold one")
    return documents[0] if documents else {}


def mapping(value: Any, where: str, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{where} must be a mapping of {', '.join(known)}, not {value!r:.60}")
    for key in value:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"known keys: {', '.join(known)}"
            raise UserError(f"unknown key {key!r} in {where}; {hint}")
    return value


def load_config(path: str) -> ConfigFile:
    content = read_yaml(path)
    try:
        known = ("patterns", "log_files", "spill_directories", "disk_threshold")
        top = mapping(content, "the file", known)
        return ConfigFile(
            patterns=tuple(_pattern(*item) for item in _items(top, "patterns")),
            log_files=tuple(_log_file(*item) for item in _items(top, "log_files")),
            spill_directories=tuple(_path(*item) for item in _items(top, "spill_directories")),
            disk_threshold=_ratio(top.get("disk_threshold"), "disk_threshold"),
        )
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _items(top: dict[str, Any], key: str) -> list[tuple[Any, str]]:
    values = [] if top.get(key) is None else top[key]
    if not isinstance(values, list):
        raise UserError(f"{key} must be a list with a '- ' before each item, not {values!r:.60}")
    return [(value, f"item {number} of {key}") for number, value in enumerate(values, 1)]


def _text(value: Any, what: str) -> str:
    if value is None:
        raise UserError(f"{what} is missing")
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UserError(f"{what} must be text, not {value!r:.60}; put it in single quotes")
    return value


def _path(value: Any, what: str) -> str:
    path = os.path.expanduser(_text(value, what))
    if not os.path.isabs(path):
        raise UserError(f"{what} must be an absolute path, not {path!r}")
    return path


def _ratio(value: Any, what: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise UserError(f"{what} must be a number up to 1, such as 0.95, not {value!r:.60}")
    return float(value)


def _pattern(value: Any, where: str) -> Pattern:
    fields = mapping(value, where, ("event", "regex"))
    event = _text(fields.get("event", "token_overflow"), f"event in {where}")
    if not _EVENT_NAME.fullmatch(event) or event == "clip_ratio":
        raise UserError(f"event in {where} must be a name like my_event, not {event!r:.60}")
    # YAML's block styles end a value with a newline, which no line contains.
    regex = _text(fields.get("regex"), f"regex in {where}").rstrip("\n")
    if "\b" in regex or "\n" in regex:  # what YAML makes of \b and \n in double quotes
        raise UserError(f"regex in {where} holds a backspace or newline; put it in single quotes")
    user_signature(event, regex)
    return Pattern(event, regex)


def _log_file(value: Any, where: str) -> LogFile:
    fields = {"path": value} if isinstance(value, str) else mapping(value, where, ("path", "group"))
    path = _path(fields.get("path"), f"path in {where}")
    return LogFile(
        path, label(_text(fields.get("group", os.path.basename(path)), f"group in {where}"))
    )
