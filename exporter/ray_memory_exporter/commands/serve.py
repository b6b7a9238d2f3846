"""With no command: serve /metrics and the status page until told to stop."""

import argparse
import logging

from ray_memory_exporter.app import App
from ray_memory_exporter.commands.flags import log_level, read_settings


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(level=log_level(args), format="%(asctime)s %(levelname)s %(message)s")
    App(read_settings(args)).serve_until_signalled()
