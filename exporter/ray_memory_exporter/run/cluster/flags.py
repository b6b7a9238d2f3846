"""Which of `run`'s flags go to the nodes, and which cannot."""

import argparse
import itertools
from collections.abc import Sequence

from ray_memory_exporter.settings import Settings
from ray_memory_exporter.support.errors import UserError

# Each names something on this machine that a node's watcher would need on its own.
_OF_THIS_MACHINE = ("guard.hook", "path.procfs", "path.sysfs", "history.directory")


def runs_ray_job(command: Sequence[str], verb: str) -> bool:
    """Whether the command is, or wraps, `ray job VERB`. A script may well do so unseen."""
    return ("job", verb) in itertools.pairwise(command)


def local_flags(args: argparse.Namespace, settings: Settings) -> list[str]:
    """Returns the flags that cannot hold on other nodes. With `ray job submit`, refuses them."""
    flags = [f"--{name}" for name in _OF_THIS_MACHINE if getattr(args, name, "")]
    if not flags and settings.guard and settings.guard.hook:
        flags = ["guard.hook in --config.file"]
    if flags and runs_ray_job(args.job, "submit"):
        raise UserError(
            f"{flags[0]} cannot hold on the nodes of a submitted job, since it names a path on"
            " this machine; leave it out, or give it to an exporter on each node"
        )
    return flags
