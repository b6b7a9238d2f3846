"""The commands and their flags. Each command's code is imported only when it runs."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from ray_memory_exporter import __version__
from ray_memory_exporter.blind_spots import COLLECTORS
from ray_memory_exporter.errors import UserError
from ray_memory_exporter.text import printable

if TYPE_CHECKING:
    from ray_memory_exporter.config import Settings

PROGRAM = "ray-memory-exporter"
_LOG_LEVELS = ("debug", "info", "warn", "error")
_MODULE_COMMANDS = {
    "explain": "say why a job died, from its log or an incident file",
    "demo": "watch a small real Ray job in which one actor leaks",
    "bundle": "write the alert rules, Alertmanager's config and the dashboards",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{PROGRAM}: {printable(message)} (see {self.prog} --help)\n")


def _count(text: str) -> int:
    if not text.isascii() or not text.isdigit():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text!r}")
    return int(text)


def _add_reading_flags(parser: argparse.ArgumentParser) -> None:
    """For the server and `status`. They have no defaults here, so either side of `status` works."""
    add = parser.add_argument_group("what to read", argument_default=argparse.SUPPRESS).add_argument
    add("--config.file", metavar="FILE", help="YAML with your own patterns and log files")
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


def build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROGRAM,
        usage=f"{PROGRAM} [FLAGS] | COMMAND [FLAGS]",
        description="Names the Ray actor that is filling a node's memory, GPU or disk. "
        "With no command, serves /metrics, /-/healthy and a status page.",
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    parser.add_argument("--log.level", choices=_LOG_LEVELS, default="info", help="(default: info)")
    add = parser.add_argument_group("the server").add_argument
    add("--web.listen-address", default=":20265", metavar="HOST:PORT", help="(default: :20265)")
    add("--web.config.file", metavar="FILE", help="TLS and basic auth, in exporter-toolkit's YAML")
    _add_reading_flags(parser)

    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", prog=PROGRAM
    )
    about = "show who holds what now, and what cannot be seen"
    status = commands.add_parser("status", help=about, description=about)
    status.add_argument("--json", action="store_true", help="print one JSON object")
    _add_reading_flags(status)
    for name, about in _MODULE_COMMANDS.items():
        command = commands.add_parser(name, help=about, description=about)
        if name in arguments:
            _module(name).add_arguments(command)
    return parser


def _module(command: str) -> Any:
    return importlib.import_module(f"ray_memory_exporter.commands.{command}")


def _settings(flags: dict[str, Any]) -> "Settings":
    from ray_memory_exporter.config import ConfigFile, Settings, load_config
    from ray_memory_exporter.ray.http import parse_address
    from ray_memory_exporter.ray.tokens import check_token_file

    defaults = Settings()
    settings = Settings(
        file=load_config(flags["config.file"]) if "config.file" in flags else ConfigFile(),
        collectors=frozenset(name for name in COLLECTORS if flags.get(f"collector.{name}", True)),
        max_processes=flags.get("max_processes", defaults.max_processes),
        procfs=os.path.normpath(flags.get("path.procfs", defaults.procfs)),
        sysfs=os.path.abspath(flags.get("path.sysfs", defaults.sysfs)),
        ray_address=flags.get("ray.address"),
        token_file=flags.get("ray.token_file"),
    )
    if sys.platform == "linux" and not os.path.exists(os.path.join(settings.procfs, "meminfo")):
        raise UserError(f"--path.procfs {settings.procfs} is no procfs: it has no meminfo")
    if "path.sysfs" in flags and not os.path.isdir(settings.sysfs):
        raise UserError(f"--path.sysfs {settings.sysfs} is not a directory")
    if settings.ray_address is not None:
        parse_address(settings.ray_address)
    if settings.token_file is not None:
        check_token_file(settings.token_file)
    return settings


def _run(args: argparse.Namespace) -> int:
    flags = vars(args)
    if args.command in _MODULE_COMMANDS:
        return int(_module(args.command).run(args))
    from ray_memory_exporter.incidents.store import Store, default_directory

    settings = _settings(flags)
    if flags.get("incidents.directory") == "":
        raise UserError("--incidents.directory must not be empty")
    incidents = Store(os.path.expanduser(flags.get("incidents.directory") or default_directory()))
    if args.command == "status":
        from ray_memory_exporter.commands.status import show_status

        logging.basicConfig(level=logging.ERROR)  # The table has the blind spots.
        return show_status(settings, incidents, args.json)
    from ray_memory_exporter.collect.node import local_system
    from ray_memory_exporter.incidents.recorder import Recorder
    from ray_memory_exporter.monitor import Monitor
    from ray_memory_exporter.views.status_json import report
    from ray_memory_exporter.views.web.server import serve

    logging.basicConfig(
        level=flags["log.level"].upper(), format="%(asctime)s %(levelname)s %(message)s"
    )
    monitor = Monitor(settings)
    has_kernel_counter = local_system(settings).kernel_kills() is not None
    monitor.subscribe(Recorder(monitor.history.past, incidents.save, has_kernel_counter).observe)
    incidents.start()
    return serve(
        monitor,
        lambda snapshot: report(snapshot, monitor.history.past(), incidents.listing()),
        flags["web.listen_address"],
        flags["web.config.file"],
    )


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(build_parser(arguments).parse_args(arguments))
        sys.stdout.flush()
    except UserError as error:
        print(f"{PROGRAM}: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
