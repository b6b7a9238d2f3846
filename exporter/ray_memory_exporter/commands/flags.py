"""The flags that several commands share, and the settings that they make.

They have no defaults in the parser, so that they work on either side of a command's name.
"""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from ray_memory_exporter.commands.guard_flags import add_guard_flags, read_guard_settings
from ray_memory_exporter.model.blind_spots import COLLECTORS
from ray_memory_exporter.support.errors import UserError

if TYPE_CHECKING:
    from ray_memory_exporter.config import Settings

LISTEN_ADDRESS = ":20265"
_LOG_LEVELS = ("debug", "info", "warn", "error")


def _count(text: str) -> int:
    if not text.isascii() or not text.isdigit():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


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
        "--log.level",
        choices=_LOG_LEVELS,
        help="the least that is logged (default: info; warn for run)",
    )
    add_guard_flags(parser)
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
        help="most processes with a series of their own; 0 for all (default: 250)",
    )
    add(
        "--incidents.directory",
        metavar="DIR",
        help="where incident files are kept "
        "(default: ~/.local/state/ray-memory-exporter/incidents)",
    )
    add("--path.procfs", metavar="DIR", help="where procfs is mounted (default: /proc)")
    add("--path.sysfs", metavar="DIR", help="where sysfs is mounted (default: /sys)")
    group = parser.add_argument_group("collectors, all on by default")
    for name, about in COLLECTORS.items():
        group.add_argument(
            f"--collector.{name}",
            action=argparse.BooleanOptionalAction,
            default=argparse.SUPPRESS,
            help=about,
        )


def log_level(args: argparse.Namespace, default: str = "info") -> str:
    return str(getattr(args, "log.level", default)).upper()


def _history_directory(flags: dict[str, str], default_incidents: str) -> str:
    if "history.directory" in flags or flags.get("command") == "run":  # A job is never resumed.
        return flags.get("history.directory", "")
    if "incidents.directory" in flags:  # It may be the only place that can be written to.
        return os.path.join(flags["incidents.directory"], ".history")
    return os.path.join(os.path.dirname(default_incidents), "history")


def read_settings(args: argparse.Namespace, listen_address: str = LISTEN_ADDRESS) -> "Settings":
    from ray_memory_exporter.config import ConfigFile, Settings
    from ray_memory_exporter.deaths.store import default_directory
    from ray_memory_exporter.ray.http import parse_address
    from ray_memory_exporter.ray.tokens import check_token_file

    flags, defaults, file = vars(args), Settings(), ConfigFile()
    if "config.file" in flags:
        from ray_memory_exporter.config_loader import load_config

        file = load_config(flags["config.file"])
    settings = Settings(
        file=file,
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
        guard=read_guard_settings(flags, file.guard),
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
