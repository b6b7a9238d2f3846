"""`top`: a live view of one node or many, worst first."""

import argparse
import signal
import sys
import time
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live

from ray_memory_exporter.run.registry import DEFAULT_HELP, find_exporter
from ray_memory_exporter.support.http import TIMEOUT_SECONDS
from ray_memory_exporter.views.terminal import make_console, text_lines
from ray_memory_exporter.views.top.keyboard import keyboard
from ray_memory_exporter.views.top.poller import NodePoller
from ray_memory_exporter.views.top.screen import Screen, node_table, tally, worst_first

_LOOK_SECONDS = 0.25
_FIRST_DRAW_SECONDS = 0.3  # Most nodes answer by then, and need not be marked as down first.
_STRAGGLER_SECONDS = 1.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "addresses",
        nargs="*",
        metavar="URL",
        help=f"running exporters, as hosts or URLs (default: {DEFAULT_HELP})",
    )


def run(args: argparse.Namespace) -> int:
    addresses = [find_exporter(text) for text in args.addresses or [None]]
    nodes = [NodePoller(address) for address in dict.fromkeys(addresses)]
    console = make_console()
    if console.is_terminal and not console.is_dumb_terminal:
        return _show_live(nodes, console)
    return _print_once(nodes, console)


def _wait(nodes: Sequence[NodePoller], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for node in nodes:
        node.has_tried.wait(max(0.0, deadline - time.monotonic()))


def _print_once(nodes: Sequence[NodePoller], console: Console) -> int:
    """Waits for as long as answers keep coming. Fails if none came."""
    for node in nodes:
        node.start(repeat=False)
    answered, deadline = 0, time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline and not all(node.has_tried.is_set() for node in nodes):
        _wait(nodes, 0.05)
        if (now_answered := sum(bool(node.hostname) for node in nodes)) > answered:
            answered, deadline = now_answered, time.monotonic() + _STRAGGLER_SECONDS
    rows = worst_first(nodes)
    print(*text_lines(console, [tally(rows), node_table(rows, nodes, console)]), sep="\n")
    return 0 if any(node.hostname for node in nodes) else 1


def _show_live(nodes: Sequence[NodePoller], console: Console) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to tidy the terminal
    screen = Screen(nodes, console)
    for node in nodes:
        node.start(repeat=True)
    _wait(nodes, _FIRST_DRAW_SECONDS)
    with keyboard() as read_keys, Live(console=console, screen=True, auto_refresh=False) as live:
        keys: list[str] = []
        drawn: object = None
        while "quit" not in keys:
            for key in keys:
                screen.press(key)
            # Drawing costs far more than looking, and a node's summary is new with each answer.
            current = console.size, [(node.summary, node.details is None) for node in nodes]
            if keys or current != drawn:
                live.update(screen.draw(), refresh=True)
            drawn, keys = current, read_keys(_LOOK_SECONDS)
    return 0
