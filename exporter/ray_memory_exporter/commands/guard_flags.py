"""The `--guard` flags. Each takes the place of the same key in the config's `guard` section."""

import argparse
import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.units import parse_size, parse_threshold

if TYPE_CHECKING:
    from ray_memory_exporter.guard.settings import GuardSettings

_PREFIX = "guard."


def _text(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _glob(text: str) -> str:
    if "," in text:
        raise argparse.ArgumentTypeError("takes one class or glob; repeat the flag for more")
    return _text(text).strip()


def _cap(text: str) -> tuple[str, int]:
    glob, _, size = text.rpartition("=")
    if not glob:
        raise argparse.ArgumentTypeError(
            f"must be a class and a size, as in Env=8GiB, not {text!r}"
        )
    return _glob(glob), parse_size(size)


def add_guard_flags(parser: argparse.ArgumentParser) -> None:
    title = "the guard, which is off unless one of these is given"
    add = parser.add_argument_group(title, argument_default=argparse.SUPPRESS).add_argument
    seconds = partial(parse_threshold, "_seconds")
    add(
        "--guard.restart",
        action="append",
        type=_glob,
        metavar="GLOB",
        help="may restart a leaking actor whose class matches, which loses its state; repeatable",
    )
    add(
        "--guard.cap",
        dest="guard.caps",
        action="append",
        type=_cap,
        metavar="GLOB=SIZE",
        help="restart an actor of such a class once it holds more than SIZE; repeatable",
    )
    add(
        "--guard.assume-restartable",
        action="append",
        type=_glob,
        metavar="GLOB",
        help="trust that the job survives the restart of such a class; repeatable",
    )
    add(
        "--guard.hook",
        type=_text,
        metavar="PROGRAM",
        help="run it before a foreseen death and before each restart, with the notice as JSON on "
        "standard input",
    )
    add(
        "--guard.hook-lead",
        dest="guard.hook_lead_seconds",
        type=seconds,
        metavar="TIME",
        help="how long before a foreseen death the hook runs (default: 5m)",
    )
    add(
        "--guard.hook-timeout",
        dest="guard.hook_timeout_seconds",
        type=seconds,
        metavar="TIME",
        help="the hook is killed after this long (default: 2m)",
    )
    add("--guard.dry-run", action="store_true", help="say what would be done, and do nothing")


def read_guard_settings(
    flags: dict[str, Any], from_file: "GuardSettings | None"
) -> "GuardSettings | None":
    from ray_memory_exporter.guard.settings import Cap, GuardSettings

    given: dict[str, Any] = {
        name.removeprefix(_PREFIX): tuple(value) if isinstance(value, list) else value
        for name, value in flags.items()
        if name.startswith(_PREFIX)
    }
    if not given and from_file is None:
        return None
    if sys.platform != "linux":
        raise UserError("the guard works only on Linux")
    if "caps" in given:
        given["caps"] = tuple(Cap(*each) for each in given["caps"])
    settings = replace(from_file or GuardSettings(), **given)
    if settings.assume_restartable and not (settings.restart or settings.caps):
        raise UserError("--guard.assume-restartable needs --guard.restart or --guard.cap as well")
    return settings
