"""`slack`: send a test message."""

import argparse
import socket
import time

from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.views.slack import NotDelivered, Webhook


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--slack.webhook-file", metavar="FILE", required=True, help="holds the webhook's URL"
    )


def run(args: argparse.Namespace) -> int:
    webhook = Webhook(getattr(args, "slack.webhook_file"))
    text = f"This is a test. ray-memory-exporter on {socket.gethostname()} can post here."
    try:
        webhook.post([Notice(time.time(), "test", text)])
    except NotDelivered as failure:
        raise UserError(f"Slack did not take the test message: {failure}") from None
    print("Slack took the test message.")
    return 0
