"""The flags that several commands share. settings.py reads them.

They have no defaults in the parser, so that they work on either side of a command's name.
"""

import argparse
from functools import partial

from ray_memory_exporter.model.blind_spots import COLLECTORS
from ray_memory_exporter.settings import (
    LISTEN_ADDRESS,
    GuardSettings,
    Settings,
    parse_buffer,
    parse_cap,
)
from ray_memory_exporter.support.units import parse_glob, parse_threshold

_LOG_LEVELS = ("debug", "info", "warn", "error")


def _count(text: str) -> int:
    if not text.isascii() or not text.isdigit():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


def _text(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def add_server_flags(parser: argparse.ArgumentParser, listen_address: str = LISTEN_ADDRESS) -> None:
    add = parser.add_argument_group("the server", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--web.listen-address",
        metavar="HOST:PORT",
        help=f"where to serve; port 0 takes a free one (default: {listen_address})",
    )
    add("--web.config.file", metavar="FILE", help="TLS and basic auth, in exporter-toolkit's YAML")
    add("--slack.webhook-file", metavar="FILE", help="post notices to the URL in this file")
    add(
        "--history.directory",
        metavar="DIR",
        help="where the history is kept across restarts; empty for nowhere (default: .history in "
        "--incidents.directory if given, else ~/.local/state/ray-memory-exporter/history; "
        "nowhere for run)",
    )
    add(
        "--capture",
        action=argparse.BooleanOptionalAction,
        help="after a leak warning, ask the agent in that process what leaks (default: off; on "
        "for run)",
    )
    add(
        "--buffer",
        action="append",
        type=parse_buffer,
        metavar="GLOB[=SIZE]",
        help="such a class fills a bounded buffer, so its growth up to SIZE is no leak; repeatable",
    )
    add(
        "--log.level",
        choices=_LOG_LEVELS,
        help="the least that is logged (default: info; warn for run)",
    )
    _add_guard_flags(parser)
    add_reading_flags(parser)


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to read", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--config.file",
        metavar="FILE",
        help="YAML with patterns, log files and thresholds",
    )
    add(
        "--ray.address",
        metavar="URL",
        help="Ray's dashboard, for actors' names on worker nodes and objects' owners on older Ray",
    )
    add("--ray.token-file", metavar="FILE", help="Ray's auth token (default: where Ray keeps it)")
    add(
        "--max-processes",
        type=_count,
        metavar="N",
        help="most processes with a series of their own; 0 for all "
        f"(default: {Settings.max_processes})",
    )
    add(
        "--incidents.directory",
        metavar="DIR",
        help="where incident files are kept "
        "(default: ~/.local/state/ray-memory-exporter/incidents)",
    )
    add(
        "--path.procfs", metavar="DIR", help=f"where procfs is mounted (default: {Settings.procfs})"
    )
    add("--path.sysfs", metavar="DIR", help=f"where sysfs is mounted (default: {Settings.sysfs})")
    group = parser.add_argument_group("collectors, all on by default")
    for name, about in COLLECTORS.items():
        group.add_argument(
            f"--collector.{name}",
            action=argparse.BooleanOptionalAction,
            default=argparse.SUPPRESS,
            help=about,
        )


def _add_guard_flags(parser: argparse.ArgumentParser) -> None:
    title = "the guard, which is off unless one of these is given"
    add = parser.add_argument_group(title, argument_default=argparse.SUPPRESS).add_argument
    seconds = partial(parse_threshold, "_seconds")
    add(
        "--guard.restart",
        action="append",
        type=parse_glob,
        metavar="GLOB",
        help="may restart a leaking actor whose class matches, which loses its state; repeatable",
    )
    add(
        "--guard.cap",
        dest="guard.caps",
        action="append",
        type=parse_cap,
        metavar="GLOB=SIZE",
        help="restart an actor of such a class once it holds more than SIZE; repeatable",
    )
    add(
        "--guard.assume-restartable",
        action="append",
        type=parse_glob,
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
        help="how long before a foreseen death the hook runs "
        f"(default: {GuardSettings.hook_lead_seconds / 60:g}m)",
    )
    add(
        "--guard.hook-timeout",
        dest="guard.hook_timeout_seconds",
        type=seconds,
        metavar="TIME",
        help="the hook is killed after this long "
        f"(default: {GuardSettings.hook_timeout_seconds / 60:g}m)",
    )
    add("--guard.dry-run", action="store_true", help="say what would be done, and do nothing")
