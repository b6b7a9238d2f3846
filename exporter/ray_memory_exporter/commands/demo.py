"""`demo`: `run`, exactly as a user would call it, around a small Ray job that leaks."""

import argparse
import importlib.util
import sys

import psutil

from ray_memory_exporter.commands import run as run_command
from ray_memory_exporter.demo import job
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import size


def _seconds(text: str) -> int:
    if not text.isascii() or not text.isdigit() or not 1 <= int(text) <= 86400:
        raise argparse.ArgumentTypeError(f"must be whole seconds, from 1 to 86400, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--duration",
        type=_seconds,
        default=200,
        metavar="SECONDS",
        help="how long the job runs; the warning takes 90 s or so (default: %(default)s)",
    )
    parser.add_argument(
        "--slack.webhook-file",
        "--slack-webhook-file",
        metavar="FILE",
        help="also send the notices to the Slack incoming webhook whose URL is in this file",
    )


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("ray") is None:
        raise UserError(
            "the demo needs Ray, this package's extra `ray`: pip install 'ray[default]'"
        )
    memory = psutil.virtual_memory()
    # Ray kills at 95%, in the user's own clusters too.
    if (room := memory.available - 0.05 * memory.total) < job.LIMIT_MIB << 20:
        raise UserError(
            f"the demo needs {size(job.LIMIT_MIB << 20)} of memory below Ray's kill threshold, and"
            f" this machine has {size(max(0, room))}"
        )
    flags = [f"--memory-limit={job.LIMIT_MIB}MiB"]
    if (webhook_file := getattr(args, "slack.webhook_file", None)) is not None:
        flags.append(f"--slack.webhook-file={webhook_file}")
    parser = argparse.ArgumentParser()
    run_command.add_arguments(parser)
    words = [*flags, "--", sys.executable, job.__file__, str(args.duration)]
    return run_command.run(parser.parse_args(words, argparse.Namespace(command="run")))
