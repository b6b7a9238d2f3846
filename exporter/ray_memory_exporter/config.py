"""The settings: the flags, and what the file of `--config.file` may hold.

The comment above a key is its entry in docs/configuration.md.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NewType

from ray_memory_exporter.forecast.buffers import Buffer
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.guard.settings import GuardSettings
from ray_memory_exporter.model.blind_spots import COLLECTORS
from ray_memory_exporter.notices.thresholds import LevelThresholds

# config_loader.py has a check for each of these.
AbsolutePath = NewType("AbsolutePath", str)
EventName = NewType("EventName", str)
Regex = NewType("Regex", str)

_TOKEN_OVERFLOW = EventName("token_overflow")


@dataclass(frozen=True)
class Pattern:
    # A Python regular expression, searched for in each line. Put it in single quotes.
    regex: Regex
    # What a matching line counts as.
    event: EventName = _TOKEN_OVERFLOW


@dataclass(frozen=True)
class LogFile:
    # An absolute path, which may be a glob.
    path: AbsolutePath
    # The group, with the role `other`, that its lines count for. By default, the file's name.
    group: str = ""


@dataclass(frozen=True)
class ConfigFile:
    # More lines to count in workers' logs and in `log_files`.
    patterns: tuple[Pattern, ...] = ()
    # More files to follow, such as a driver's output. An item may be just the path.
    log_files: tuple[LogFile, ...] = ()
    # Ray's spill folders, on worker nodes that cannot see the head's `_system_config`.
    spill_directories: tuple[AbsolutePath, ...] = ()
    # Ray's disk threshold, on such nodes. Ray's own warning replaces it once one is logged.
    disk_threshold: float | None = None
    forecast: ForecastSettings = field(default_factory=ForecastSettings)
    alerts: LevelThresholds = field(default_factory=LevelThresholds)
    # Classes that fill a bounded buffer, such as a replay buffer. Their growth is no leak.
    buffers: tuple[Buffer, ...] = ()
    # Switches the guard on. docs/guard.md describes it.
    guard: GuardSettings | None = None


@dataclass(frozen=True)
class WatchedJob:
    """What `run` started."""

    program: str
    supervisor: int  # Its descendants are the job,
    helpers: tuple[int, ...]  # except for these children and theirs.
    memory_limit: int | None = None
    output_files: Mapping[str, int] = field(default_factory=dict)  # their sizes before the job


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
    history_directory: str = ""  # Without one, the history stays in memory.
    listen_address: str = "127.0.0.1:0"
    web_config_file: str | None = None
    slack_webhook_file: str | None = None
    captures: bool = False
    guard: GuardSettings | None = None  # the flags and the file's section together
    job: WatchedJob | None = None
