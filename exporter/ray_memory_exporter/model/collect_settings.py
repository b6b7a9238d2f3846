"""The settings that say what to collect. settings.py adds all the others, and loads them.

The comment above a key of the config file is its entry in docs/configuration.md.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NewType

from ray_memory_exporter.model.blind_spots import COLLECTORS

# settings.py has a check for each of these.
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
    SHORTHAND = "path"

    # An absolute path, which may be a glob.
    path: AbsolutePath
    # The group, with the role `other`, that its lines count for. By default, the file's name.
    group: str = ""


@dataclass(frozen=True)
class CollectKeys:
    # More lines to count in workers' logs and in `log_files`.
    patterns: tuple[Pattern, ...] = ()
    # More files to follow, such as a driver's output. An item may be just the path.
    log_files: tuple[LogFile, ...] = ()
    # Ray's spill folders, on worker nodes that cannot see the head's `_system_config`.
    spill_directories: tuple[AbsolutePath, ...] = ()
    # Ray's disk threshold, on such nodes. Ray's own warning replaces it once one is logged.
    disk_threshold: float | None = None


@dataclass(frozen=True)
class WatchedJob:
    """What `run` started."""

    program: str
    supervisor: int  # Its descendants are the job,
    helpers: tuple[int, ...]  # except for these children and theirs.
    memory_limit: int | None = None
    output_files: Mapping[str, int] = field(default_factory=dict)  # their sizes before the job
    kernel_kills: int | None = None  # the machine's count before the job
    # On a cluster's node: Ray's session and id of each job whose workers count. It grows.
    ray_jobs: Set[tuple[str, str]] = frozenset()


@dataclass(frozen=True)
class CollectSettings:
    file: CollectKeys = field(default_factory=CollectKeys)
    collectors: frozenset[str] = frozenset(COLLECTORS)
    procfs: str = "/proc"
    sysfs: str = "/sys"
    ray_address: str | None = None
    token_file: str | None = None
    job: WatchedJob | None = None
