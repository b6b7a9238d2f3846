"""Parses the command line and runs one command. A command's code is imported only when named."""

import argparse
import importlib
import io
import itertools
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from ray_memory_exporter import __version__
from ray_memory_exporter.commands.flags import add_server_flags
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.process_title import NAME, set_title
from ray_memory_exporter.support.text import printable

PROGRAM = "ray-memory-exporter"
# Each is a module in commands/, with `add_arguments(parser)` and `run(args) -> int`.
COMMANDS = {
    "run": "run a job under a watcher of its own, and report on it",
    "report": "show what a run held, or compare two runs",
    "status": "show who holds what now, and what cannot be seen",
    "top": "watch one node or many, worst first",
    "why": "name the line that leaks in a process, and what holds the memory",
    "explain": "say why a job died, from its log or an incident file",
    "replay": "run the forecast over recorded readings",
    "slack": "send a test message to Slack",
    "demo": "watch a small real Ray job in which one actor leaks",
    "check-gpu": "fill an idle GPU in known ways, and check what is measured of each",
    "bundle": "write the alert rules, Alertmanager's config and the dashboards",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{PROGRAM}: {printable(message)} (see {self.prog} --help)\n")


def build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROGRAM,
        usage=f"{PROGRAM} [FLAGS] | COMMAND [FLAGS]",
        description="Names the Ray actor that is filling a node's memory, GPU or disk. "
        "With no command, serves /metrics, /-/healthy and a status page.",
        epilog=f"On Linux its processes are named {NAME}, so that a launch script's `pkill ray` "
        f"and `pkill python` spare them. `pgrep -a {NAME}` lists them.",
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    add_server_flags(parser)
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", prog=PROGRAM
    )
    ours = list(itertools.takewhile(lambda word: word != "--", arguments))
    for name, about in COMMANDS.items():
        command = commands.add_parser(name, help=about, description=about)
        if name in ours:
            command_module(name).add_arguments(command)
    return parser


def command_module(command: str) -> Any:
    return importlib.import_module(f"ray_memory_exporter.commands.{command.replace('-', '_')}")


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # This is the program, and no call from another.
        arguments = sys.argv[1:]
        set_title(next((word for word in arguments if word in COMMANDS), ""))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = build_parser(arguments).parse_args(arguments)
        status = int(command_module(args.command or "serve").run(args))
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
