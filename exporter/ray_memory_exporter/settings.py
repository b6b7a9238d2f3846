"""The settings: what the flags and the file of `--config.file` may hold, and their loading.

The comment above a key is its entry in docs/configuration.md. commands/flags.py declares the flags.
Every command imports this module, so what is slow to import is imported where it is used.
"""

import argparse
import os
import re
import sys
from dataclasses import dataclass, field, replace
from typing import Any

from ray_memory_exporter.forecast.buffers import Buffer
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.model.blind_spots import COLLECTORS
from ray_memory_exporter.model.collect_settings import (
    AbsolutePath,
    CollectKeys,
    CollectSettings,
    EventName,
    LogFile,
    Pattern,
    Regex,
)
from ray_memory_exporter.notices.thresholds import (
    LevelThresholds,
    RuleThresholds,
    check_order,
    numbers,
)
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import label
from ray_memory_exporter.support.units import Glob, Size, parse_glob, parse_size

LISTEN_ADDRESS, ANY_LOCAL_PORT = ":20265", "127.0.0.1:0"  # the server's default, and `run`'s


@dataclass(frozen=True)
class Cap:
    # A glob of actor classes.
    group: Glob
    # An actor of such a class is restarted once it holds more than this, such as `8GiB`.
    size: Size


@dataclass(frozen=True)
class GuardSettings:
    # A program to run before a foreseen death and before each restart.
    hook: str = ""
    # How long before a foreseen death the hook runs.
    hook_lead_seconds: float = 300.0
    # The hook is killed after this long.
    hook_timeout_seconds: float = 120.0
    # Globs of the actor classes that may be restarted when they leak.
    restart: tuple[Glob, ...] = ()
    # Sizes past which actors are restarted, whether or not memory is short.
    caps: tuple[Cap, ...] = ()
    # Globs of the classes whose restart you know your job to survive.
    assume_restartable: tuple[Glob, ...] = ()
    # Say what would be done, and do nothing.
    dry_run: bool = False


@dataclass(frozen=True)
class ConfigFile(CollectKeys):
    forecast: ForecastSettings = field(default_factory=ForecastSettings)
    alerts: LevelThresholds = field(default_factory=LevelThresholds)
    # Classes that fill a bounded buffer, such as a replay buffer. Their growth is no leak.
    buffers: tuple[Buffer, ...] = ()
    # Switches the guard on. docs/guard.md describes it.
    guard: GuardSettings | None = None


@dataclass(frozen=True)
class Settings(CollectSettings):
    file: ConfigFile = field(default_factory=ConfigFile)
    max_processes: int = 250
    incidents_directory: str = "incidents"
    history_directory: str = ""  # Without one, the history stays in memory.
    listen_address: str = ANY_LOCAL_PORT
    web_config_file: str | None = None
    slack_webhook_file: str | None = None
    captures: bool = False
    guard: GuardSettings | None = None  # the flags and the file's section together


def parse_cap(text: str) -> Cap:
    glob, _, size = text.rpartition("=")
    if not glob:
        raise argparse.ArgumentTypeError(
            f"must be a class and a size, as in Env=8GiB, not {text!r}"
        )
    return Cap(parse_glob(glob), Size(parse_size(size)))


def parse_buffer(text: str) -> Buffer:
    return Buffer(**vars(parse_cap(text))) if "=" in text else Buffer(parse_glob(text))


def log_level(args: argparse.Namespace, default: str = "info") -> str:
    return str(getattr(args, "log.level", default)).upper()


def default_directory() -> str:
    """Returns where incidents are kept. Reports and the history lie beside it."""
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        home = os.path.expanduser("~")
        state = os.path.join(home if os.path.isabs(home) else os.sep, ".local", "state")
    return os.path.join(state, "ray-memory-exporter", "incidents")


def _history_directory(flags: dict[str, str], default_incidents: str) -> str:
    if "history.directory" in flags or flags.get("command") == "run":  # A job is never resumed.
        return flags.get("history.directory", "")
    if "incidents.directory" in flags:  # It may be the only place that can be written to.
        return os.path.join(flags["incidents.directory"], ".history")
    return os.path.join(os.path.dirname(default_incidents), "history")


def read_settings(args: argparse.Namespace, listen_address: str = LISTEN_ADDRESS) -> Settings:
    """Returns what the flags and their config file set, or raises `UserError`."""
    from ray_memory_exporter.ray.http import parse_address
    from ray_memory_exporter.ray.tokens import check_token_file

    flags, defaults = vars(args), Settings()
    file = load_config(flags["config.file"]) if "config.file" in flags else ConfigFile()
    settings = Settings(
        file=replace(file, buffers=(*flags.get("buffer", ()), *file.buffers)),
        collectors=frozenset(name for name in COLLECTORS if flags.get(f"collector.{name}", True)),
        max_processes=flags.get("max_processes", defaults.max_processes),
        procfs=os.path.normpath(flags.get("path.procfs", defaults.procfs)),
        sysfs=os.path.abspath(flags.get("path.sysfs", defaults.sysfs)),
        ray_address=flags.get("ray.address"),
        token_file=flags.get("ray.token_file"),
        incidents_directory=os.path.expanduser(
            flags.get("incidents.directory", default_directory())
        ),
        history_directory=os.path.expanduser(_history_directory(flags, default_directory())),
        listen_address=flags.get("web.listen_address", listen_address),
        web_config_file=flags.get("web.config.file"),
        slack_webhook_file=flags.get("slack.webhook_file"),
        captures=flags.get("capture", flags.get("agent", False) and sys.platform == "linux"),
        guard=_guard_settings(flags, file.guard),
    )
    if settings.captures and sys.platform != "linux":
        raise UserError("--capture works only on Linux")
    if not settings.incidents_directory:
        raise UserError("--incidents.directory must not be empty")
    if sys.platform == "linux" and not os.path.exists(os.path.join(settings.procfs, "meminfo")):
        raise UserError(f"--path.procfs {settings.procfs} is no procfs: it has no meminfo")
    if "path.sysfs" in flags and not os.path.isdir(settings.sysfs):
        raise UserError(f"--path.sysfs {settings.sysfs} is not a directory")
    if settings.ray_address is not None:
        parse_address(settings.ray_address)
    if settings.token_file is not None:
        check_token_file(settings.token_file)
    return settings


def _guard_settings(flags: dict[str, Any], from_file: GuardSettings | None) -> GuardSettings | None:
    """Returns the file's `guard` section, with each `--guard` flag in the place of its key."""
    given: dict[str, Any] = {
        name.removeprefix("guard."): tuple(value) if isinstance(value, list) else value
        for name, value in flags.items()
        if name.startswith("guard.")
    }
    if not given and from_file is None:
        return None
    if sys.platform != "linux":
        raise UserError("the guard works only on Linux")
    settings = replace(from_file or GuardSettings(), **given)
    if settings.assume_restartable and not (settings.restart or settings.caps):
        raise UserError("--guard.assume-restartable needs --guard.restart or --guard.cap as well")
    return settings


def load_config(path: str) -> ConfigFile:
    """Returns the file's settings, or raises a `UserError` that names its first mistake."""
    from ray_memory_exporter.support.yaml_file import read_yaml
    from ray_memory_exporter.support.yaml_sections import structure

    content = read_yaml(path)
    try:
        config = structure(content, ConfigFile, _CHECKS, _misplaced)
        check_order(numbers(config.forecast) | numbers(config.alerts))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return config


def _misplaced(key: object) -> str:
    """Returns a message on where a misplaced threshold belongs, or "" for any other key."""
    defaults = ConfigFile()
    for section in ("forecast", "alerts"):
        if key in numbers(getattr(defaults, section)):
            return f"{key} belongs in the section {section}"
    if key in numbers(RuleThresholds()):
        return f"{key} acts only in Prometheus; give it to bundle --threshold"
    return ""


def _size(value: Any) -> int:
    return parse_size(str(value))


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


def _pattern(pattern: Pattern) -> Pattern:
    from ray_memory_exporter.logs.catalogue import user_signature

    user_signature(pattern.event, pattern.regex)
    return pattern


def _log_file(file: LogFile) -> LogFile:
    return LogFile(file.path, label(file.group or os.path.basename(file.path)))


_CHECKS: dict[Any, Any] = {
    str: _text,
    AbsolutePath: _path,
    EventName: _event_name,
    Regex: _regex,
    Size: _size,
    Glob: lambda value: parse_glob(_text(value)),
    Buffer: lambda buffer: buffer if buffer.size else parse_buffer(buffer.group),
    Pattern: _pattern,
    LogFile: _log_file,
}
