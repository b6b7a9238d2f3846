"""Draws the list of nodes or one node's actors, and moves between them."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console, Group, RenderableType
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from ray_memory_exporter.views.status_client import DEFAULT_PORT
from ray_memory_exporter.views.status_table import node_view
from ray_memory_exporter.views.terminal import STYLES, fitted_table, line, sparkline
from ray_memory_exporter.views.top.poller import NodePoller
from ray_memory_exporter.views.top.summary import STATES, NodeSummary

Row = tuple[NodePoller, NodeSummary]

_FIGURES = ("MEM", "OF", "SPARE", "GPU", "DISK", "SPILL", "LEFT", "PER MIN", "GROWER", "PID")
_MARKS = {"critical": "CRIT", "warning": "WARN", "down": "DOWN", "ok": "ok"}
_NOTE_LINES = 3
_MOST_PROCESSES = 250


def worst_first(nodes: Sequence[NodePoller]) -> list[Row]:
    return sorted(((node, node.summary) for node in nodes), key=lambda row: row[1].rank)


def tally(rows: Sequence[Row]) -> Text:
    counts = Counter(summary.state for _, summary in rows)
    states = ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state])
    return line(f"{len(rows)} node{'s' * (len(rows) > 1)}: {states}", "bold")


def node_table(rows: Sequence[Row], nodes: Sequence[NodePoller], console: Console) -> Table:
    """A node goes by its host name, unless another of `nodes` has the same."""
    hostnames, cells = Counter(node.hostname for node in nodes), []
    for node, summary in rows:
        is_named = node.hostname and hostnames[node.hostname] == 1
        address = str(node.address).removesuffix(f":{DEFAULT_PORT}")
        words = {
            "STATE": _MARKS[summary.state],
            "NODE": summary.cells.get("NODE") or (node.hostname if is_named else address),
            "ADDRESS": address if is_named else "",
            **{head: summary.cells.get(head, "") for head in _FIGURES},
            "10 MIN": sparkline(summary.times, summary.peaks, console),
            "NOTE": summary.note,
        }
        style = "dim" if summary.state == "down" else STYLES.get(summary.state, "")
        cells.append({head: line(word, style) for head, word in words.items()})
    optional = "ADDRESS", "OF", "DISK", "PID", "PER MIN", "SPARE"
    left = "STATE", "ADDRESS", "10 MIN"
    return fitted_table(cells, console.width, ("NODE", "GROWER"), optional, left, rest="NOTE")


class Screen:
    def __init__(self, nodes: Sequence[NodePoller], console: Console) -> None:
        self._nodes, self._console = nodes, console
        self._chosen: NodePoller | None = None  # Until one is, the cursor stays on the worst.
        self._opened: NodePoller | None = None
        self._rows = worst_first(nodes)
        self._first_row = self._first_line = 0
        if len(nodes) == 1:
            self.press("open")

    def press(self, key: str) -> None:
        page = max(1, self._console.height - 8)
        step = {"up": -1, "down": 1, "page up": -page, "page down": page}.get(key, 0)
        if self._opened and key == "back" and len(self._nodes) > 1:
            self._opened.want_details(False)
            self._opened = None
        elif self._opened:
            self._first_line = max(0, self._first_line + step)
        elif step or key == "open":
            self._chosen = self._rows[min(max(0, self._cursor + step), len(self._rows) - 1)][0]
            if key == "open":
                self._opened, self._first_line = self._chosen, 0
                self._opened.want_details(True)

    @property
    def _cursor(self) -> int:
        return next((n for n, (node, _) in enumerate(self._rows) if node is self._chosen), 0)

    def draw(self) -> RenderableType:
        self._rows = worst_first(self._nodes)
        height = max(self._console.height - 1, _NOTE_LINES + 4)
        if self._opened:
            body = self._node(self._opened, height)
            keys = f"Up/Down scroll   {'Esc back   ' * (len(self._nodes) > 1)}q quit"
        else:
            body, keys = self._list(height), "Up/Down choose   Enter actors   q quit"
        lines = self._console.render_lines(body, pad=False)[:height]
        lines += [[]] * (height - len(lines))
        return Group(SegmentLines(lines, new_lines=True), line(keys, "dim"))

    def _list(self, height: int) -> RenderableType:
        room, cursor = height - _NOTE_LINES - 3, self._cursor
        lowest = max(0, cursor - room + 1)
        self._first_row = max(lowest, min(self._first_row, cursor, len(self._rows) - room))
        shown = self._rows[self._first_row : self._first_row + room]
        table = node_table(shown, self._nodes, self._console)
        table.rows[cursor - self._first_row].style = "reverse"
        heading = tally(self._rows)
        if len(shown) < len(self._rows):
            heading += line(f"   showing {self._first_row + 1} to {self._first_row + len(shown)}")
        return Group(heading, table, Text(), line(self._rows[cursor][1].note))

    def _node(self, node: NodePoller, height: int) -> RenderableType:
        summary, details, console = node.summary, node.details, self._console
        if summary.state == "down" or details is None:
            body = Group(Text(), line(summary.note if summary.state == "down" else "Asking..."))
        else:
            body = Group(*node_view(details, console, _MOST_PROCESSES))
        lines = console.render_lines(body, pad=False)
        self._first_line = max(0, min(self._first_line, len(lines) - height + 2))
        heading = node_table([(node, summary)], self._nodes, console)
        return Group(heading, SegmentLines(lines[self._first_line :], new_lines=True))
