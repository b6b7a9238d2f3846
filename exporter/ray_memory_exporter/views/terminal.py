"""What the terminal views share. Everything goes out as `Text`, so no name is read as markup."""

import sys
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ray_memory_exporter.support.text import printable

STYLES: Mapping[str | None, str] = {"critical": "bold red", "warning": "yellow"}
_UNLIMITED_WIDTH = 10_000
_GAP = 2
_NARROWEST_NAME, _WIDEST_NAME, _FIRST_NAME_EXTRA = 14, 36, 4
_SPARKLINE_SECONDS, _SPARKLINE_CELLS = 600.0, 8


def make_console() -> Console:
    """Nothing is wrapped, cut or coloured in a pipe."""
    if sys.stdout.isatty():
        console = Console()
        # Windows' old console would show the escape codes in `text_lines` as they are.
        return Console(color_system=None) if console.legacy_windows else console
    return Console(width=_UNLIMITED_WIDTH, force_terminal=False)


def text_lines(console: Console, parts: Iterable[RenderableType]) -> list[str]:
    """A command is left for the terminal to wrap, so that it can be copied in one piece."""
    with console.capture() as capture:
        for part in parts:
            console.print(part, soft_wrap=str(part).startswith("  ray-memory-exporter "))
    return [each.rstrip() for each in capture.get().splitlines()]


def line(words: object, style: str = "") -> Text:
    return Text(printable(str(words)), style)


def percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.0f}%" if whole else "?"


def sparkline(times: Sequence[float], peaks: Sequence[int | None], console: Console) -> str:
    """The last ten minutes. The scale is at least a tenth of the value, so noise looks flat."""
    points = [(time, peak) for time, peak in zip(times, peaks, strict=False) if peak is not None]
    points = [point for point in points if point[0] >= times[-1] - _SPARKLINE_SECONDS]
    if len(points) < 2:
        return ""
    ends, sizes = zip(*points, strict=True)
    step = (ends[-1] - ends[0]) / _SPARKLINE_CELLS
    edges = [bisect_left(ends, ends[0] + n * step) for n in range(_SPARKLINE_CELLS)]
    stops = [*edges[1:], len(ends)]
    cells = [max(sizes[a : max(a + 1, b)]) for a, b in zip(edges, stops, strict=True)]
    low, high = min(cells), max(cells)
    bars = "_.-=+*#" if console.options.ascii_only else "▁▂▃▄▅▆▇█"
    scale = (len(bars) - 1) / max(high - low, high / 10, 1 << 22)
    return "".join(bars[round((cell - low) * scale)] for cell in cells)


def fitted_table(
    rows: Sequence[Mapping[str, Text]],
    width: int,
    names: Sequence[str],
    optional: Sequence[str],
    left: Sequence[str] = (),
    rest: str = "",
) -> Table:
    """One line a row. Empty columns are left out, and so are `optional` ones, in that order,
    until the rest fits. The columns in `names` share the room, the first with a little more,
    and `rest` gets what is left."""
    widths = {
        head: max(len(head), *(row[head].cell_len for row in rows))
        for head in rows[0]
        if head != rest and any(row[head] for row in rows)
    }

    def capped(widest: int) -> dict[str, int]:
        most = dict.fromkeys(names, widest) | {names[0]: widest + _FIRST_NAME_EXTRA}
        return {head: min(w, max(most.get(head, w), len(head))) for head, w in widths.items()}

    def fits(widest: int) -> bool:
        return sum(capped(widest).values()) + _GAP * (len(widths) - 1) <= width

    for head in optional:
        if not fits(_NARROWEST_NAME):
            widths.pop(head, None)
    widths = capped(next(filter(fits, range(_WIDEST_NAME, 4, -1)), 4))
    table = Table(box=None, padding=(0, _GAP, 0, 0), pad_edge=False)
    for head, room in widths.items():
        is_left = head in names or head in left
        table.add_column(head, justify="left" if is_left else "right", width=room, no_wrap=True)
    spare = width - sum(widths.values()) - _GAP * len(widths)
    has_rest = rest and spare >= _NARROWEST_NAME and any(row[rest] for row in rows)
    if has_rest:
        table.add_column(rest, max_width=spare, no_wrap=True, overflow="crop")
    for row in rows:
        cells = [_shortened(row[head], room) for head, room in widths.items()]
        table.add_row(*cells, *([row[rest]] if has_rest else []))
    return table


def _shortened(name: Text, width: int) -> Text:
    """Cut in the middle, since long names tend to differ at their ends."""
    if name.cell_len <= width:
        return name
    end = set_cell_size(name.plain[::-1], (width - 1) // 2).rstrip()[::-1]
    return Text(f"{set_cell_size(name.plain, width - cell_len(end) - 2)}..{end}", name.style)
