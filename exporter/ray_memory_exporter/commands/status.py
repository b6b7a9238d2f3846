"""`status`: what a running exporter knows, or else one reading of this machine."""

import argparse
import json
import logging
import sys

from ray_memory_exporter.commands.flags import add_reading_flags
from ray_memory_exporter.run.registry import DEFAULT_HELP, find_exporter
from ray_memory_exporter.settings import read_settings
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.http import Address
from ray_memory_exporter.support.text import printable
from ray_memory_exporter.views.status_client import (
    Json,
    NoReport,
    NotListening,
    fetch_report,
)
from ray_memory_exporter.views.status_table import node_view
from ray_memory_exporter.views.terminal import line, make_console, text_lines

_DISK_PATIENCE = 3.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "address",
        nargs="?",
        metavar="ADDRESS",
        help=f"a running exporter's host or URL (default: {DEFAULT_HELP}; "
        "with none running, or with a flag on what to read, this machine is read once)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_reading_flags(parser)


def run(args: argparse.Namespace) -> int:
    report, source = _report_and_source(args)
    if args.json:
        print(json.dumps(report, indent=2))
        return 0
    console = make_console()
    is_only_submitter = (report.get("cluster") or {}).get("is_only_submitter")
    what = "The job submitted from" if is_only_submitter else "Node"
    parts = line(f"{what} {report['hostname']}, {source}"), *node_view(report, console)
    print(*text_lines(console, parts), sep="\n")
    return 0


def _report_and_source(args: argparse.Namespace) -> tuple[Json, str]:
    # A running exporter reads as its own flags say, so it cannot answer for these.
    has_reading_flags = any(
        name not in ("command", "address", "json") and not name.startswith(("web.", "log."))
        for name in vars(args)
    )
    if args.address is not None:
        if has_reading_flags:
            raise UserError("flags on what to read cannot change the exporter at an ADDRESS")
        return _ask(find_exporter(args.address))
    if has_reading_flags:
        return _read_once(args), "read once as the flags say, so growth is not known"
    address = find_exporter()
    try:
        return fetch_report(address), f"from the exporter at {address}"
    except NotListening:
        pass
    except NoReport as problem:
        print(printable(f"Reading once instead of asking {address}: {problem}"), file=sys.stderr)
    return _read_once(args), "read once: growth and time left need a running exporter"


def _ask(address: Address) -> tuple[Json, str]:
    try:
        report = fetch_report(address)
    except NoReport as problem:
        raise UserError(f"no report from {address}: {problem}") from None
    return report, f"from the exporter at {address}"


def _read_once(args: argparse.Namespace) -> Json:
    from ray_memory_exporter.deaths.store import Store
    from ray_memory_exporter.monitor import Monitor
    from ray_memory_exporter.notices.announcer import Announcer
    from ray_memory_exporter.notices.board import NoticeBoard
    from ray_memory_exporter.views.status_json import report

    logging.basicConfig(level=logging.ERROR)  # The table has the blind spots.
    settings = read_settings(args)
    monitor = Monitor(settings)
    snapshot, outlook = monitor.read_once()
    incidents = Store(settings.incidents_directory).read_once(_DISK_PATIENCE)
    board = NoticeBoard()
    Announcer(board, settings.file.alerts).observe(snapshot, outlook)
    return report(snapshot, monitor.history.past(), outlook, board, incidents)
