"""The `--guard` flags, and the config file's `guard` section."""

from dataclasses import dataclass
from typing import NewType

Size = NewType("Size", int)


@dataclass(frozen=True)
class Cap:
    # A glob of actor classes.
    group: str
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
    restart: tuple[str, ...] = ()
    # Sizes past which actors are restarted, whether or not memory is short.
    caps: tuple[Cap, ...] = ()
    # Globs of the classes whose restart you know your job to survive.
    assume_restartable: tuple[str, ...] = ()
    # Say what would be done, and do nothing.
    dry_run: bool = False
