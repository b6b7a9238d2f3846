"""Shows the demo: redrawn in place on a terminal, and as plain lines now and then elsewhere."""

import contextlib
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Sequence

from rich.console import Console

from ray_memory_exporter.demo.slack import Message
from ray_memory_exporter.views.status_json import Json
from ray_memory_exporter.views.status_table import node_view
from ray_memory_exporter.views.terminal import text_lines

_PLAIN_SECONDS = 30.0
_WIDEST = 110


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def wrap(paragraphs: Sequence[str], indent: str = "") -> list[str]:
    width = min(shutil.get_terminal_size().columns - 1, _WIDEST) if is_terminal() else 1 << 20
    wrapper = textwrap.TextWrapper(
        max(width, 20), indent, indent, break_long_words=False, break_on_hyphens=False
    )
    return [line for text in paragraphs for line in wrapper.wrap(text) or [""]]


def message_lines(message: Message) -> list[str]:
    lines = [*message.lines, *filter(None, [message.delivery])]
    return [*wrap([f"Slack: {message.title}"]), *wrap(lines, "  | ")]


def table(report: Json, ray_session: str) -> list[str]:
    """The job's actors alone: on a busy node they are far from the largest."""
    actors = [
        p for p in report["processes"] if (p["ray_session"], p["role"]) == (ray_session, "actor")
    ]
    own = report | {
        "scopes": [s for s in report["scopes"] if any(p["scope"] == s["scope"] for p in actors)],
        "processes": [actor | {"role": "", "actor_id": ""} for actor in actors],  # for 80 columns
        "raylets": [each for each in report["raylets"] if each["ray_session"] == ray_session],
        **dict.fromkeys(("groups", "gpus", "disks", "incidents", "blind_spots", "notices"), ()),
    }
    console = Console(width=_WIDEST, color_system=None)
    return [line for line in text_lines(console, node_view(own, console)) if line]


class Screen:
    """A context manager, which leaves the terminal as it found it."""

    def __init__(self, introduction: Sequence[str], links: str) -> None:
        self._introduction, self._links = introduction, links
        self._drawn: list[str] = []
        self._size = shutil.get_terminal_size()
        self._printed_at, self._printed_messages = float("-inf"), 0
        self._is_live = is_terminal()

    def __enter__(self) -> "Screen":
        if self._is_live:
            print("\x1b[?1049h\x1b[2J", end="", flush=True)
        else:
            print(*self._introduction, self._links, sep="\n", flush=True)
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):  # The terminal may have hung up.
            print("\x1b[?1049l" if self._is_live else "", end="", flush=True)

    def show(self, rows: list[str], messages: Sequence[Message], progress: str) -> None:
        if self._is_live:
            self._draw(rows, messages, progress)
            return
        if time.monotonic() - self._printed_at >= _PLAIN_SECONDS:
            print("", progress, *rows, sep="\n", flush=True)
            self._printed_at = time.monotonic()
        for message in messages[self._printed_messages :]:
            print("", *message_lines(message), sep="\n", flush=True)
            self._printed_messages += 1

    def _draw(self, rows: list[str], messages: Sequence[Message], progress: str) -> None:
        size = shutil.get_terminal_size()
        rows = [line for row in rows for line in ([row] if row[0] == " " else wrap([row]))]
        slack = [line for each in reversed(messages) for line in ("", *message_lines(each))]
        lines = [*wrap([self._links]), "", *rows, *slack]
        # Once there are messages, a small terminal has no room for the introduction.
        introduction = wrap(self._introduction)
        if not messages or len(introduction) + len(lines) + 2 <= size.lines:
            lines = introduction + lines
        lines = [line[: size.columns - 1] for line in (*lines[: size.lines - 2], "", progress)]
        output = ""
        if size != self._size:
            output, self._size, self._drawn = "\x1b[2J", size, []
        # Only what changed, so that an address can be selected and copied.
        for row, line in enumerate(lines):
            if self._drawn[row : row + 1] != [line]:
                output += f"\x1b[{row + 1};1H{line}\x1b[K"
        end = f"\x1b[{len(lines)};{len(lines[-1]) + 1}H\x1b[J"
        print(output + end, end="", flush=True)
        self._drawn = lines
