"""`run`: a job with a watcher of its own."""

import argparse

from ray_memory_exporter.commands.flags import add_server_flags
from ray_memory_exporter.run.supervisor import supervise
from ray_memory_exporter.settings import ANY_LOCAL_PORT
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.units import parse_rate, parse_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FLAGS] -- COMMAND..."
    parser.add_argument("job", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument(
        "--memory-limit",
        type=parse_size,
        metavar="SIZE",
        help="forecast as if the job had only this much, such as 64GiB; nothing is enforced",
    )
    parser.add_argument("--report", metavar="FILE", help="also write the run's report here")
    parser.add_argument(
        "--max-growth",
        type=parse_rate,
        metavar="RATE",
        help="exit with 3 if the job succeeds but a group or its peaks grew faster than this, "
        "such as 30MiB/min; with 4 if the run was too short to judge",
    )
    parser.add_argument(
        "--agent",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="load the agent that `why` needs into the job's Python processes (default: on)",
    )
    add_server_flags(parser, ANY_LOCAL_PORT)


def run(args: argparse.Namespace) -> int:
    if args.job[:1] == ["--"]:
        del args.job[0]
    if not args.job:
        raise UserError("run needs a command, as in: ray-memory-exporter run -- python train.py")
    supervise(args)
