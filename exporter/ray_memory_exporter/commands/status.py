"""`status`: one reading, as a table or as JSON."""

import argparse
import json
import logging
import sys

from ray_memory_exporter.commands.flags import add_reading_flags, read_settings
from ray_memory_exporter.incidents.store import Store
from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.views.status_json import report
from ray_memory_exporter.views.status_table import render

_DISK_PATIENCE = 3.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_reading_flags(parser)


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.ERROR)  # The table has the blind spots.
    settings = read_settings(args)
    monitor = Monitor(settings)
    snapshot, outlook = monitor.read_once()
    incidents = Store(settings.incidents_directory).read_once(_DISK_PATIENCE)
    reading = report(snapshot, monitor.history.past(), outlook, NoticeBoard(), incidents)
    sys.stdout.write(json.dumps(reading, indent=2) + "\n" if args.json else render(reading))
    return 0
