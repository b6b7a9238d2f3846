"""Small pieces of PromQL.

Matching and aggregation name the exporter's labels to leave out (`ignoring`, `without`), never the
ones to keep, so that target labels survive, whatever they are.
"""

import textwrap
from collections.abc import Sequence

from ray_memory_exporter.snapshot import GpuLabels, GroupLabels, ProcessLabels

SCOPE, DEVICE = ("scope",), ("device",)
RAYLET = ("scope", "ray_session", "node_id")
GROUP, PROCESS, GPU = GroupLabels._fields, ProcessLabels._fields, GpuLabels._fields

# Targets often have a label of one of these names. Prometheus then keeps the target's, and renames
# the exporter's to `exported_role` or `exported_group`.
CONTESTED = ("role", "group")

# Keeps "exactly 95%" on the firing side of rounding, in whole bytes or in floating point.
ROUNDING = 0.999999


def arriving_as(labels: Sequence[str]) -> list[str]:
    """Every name under which the exporter's labels may reach Prometheus."""
    return [*labels, *(f"exported_{name}" for name in labels if name in CONTESTED)]


def beyond(labels: Sequence[str], shared: Sequence[str] = ()) -> str:
    """The bracket after `ignoring` or `without` that leaves only `shared` of those labels."""
    return f"({', '.join(arriving_as([name for name in labels if name not in shared]))})"


def of_role(metric: str, roles: str) -> tuple[str, str]:
    """Two selectors, of which the second is for targets with a `role` of their own."""
    return f'{metric}{{role=~"{roles}", exported_role=""}}', f'{metric}{{exported_role=~"{roles}"}}'


def duration(seconds: float) -> str:
    """A Prometheus duration, to the second: `90m`, `3h`, `45s`."""
    whole = max(round(seconds), 1)
    for unit, length in (("h", 3600), ("m", 60)):
        if whole % length == 0:
            return f"{whole // length}{unit}"
    return f"{whole}s"


def number(value: float) -> str:
    return f"{value:.10g}"


def over(function: str, series: str, seconds: float, ago: float = 0) -> str:
    """`over("min", "x", 600, 60)` is `min_over_time(x[10m] offset 1m)`."""
    offset = f" offset {duration(ago)}" if ago else ""
    return f"{function}_over_time({series}[{duration(seconds)}]{offset})"


def throughout(function: str, series: str, seconds: float, gap: float, test: str) -> str:
    """The `min` or `max` of a series passes the test, and the series is that old and still exists.

    Unlike `for`, it does not start again after a missed scrape.
    """
    return lines(
        over(function, series, seconds),
        f"  {test}",
        f"and {series}",
        f"and {over('last', series, gap, seconds)}",
    )


def held(expression: str, seconds: float) -> str:
    """Stays for that long after it was last true.

    `keep_firing_for` would do that too, but it freezes the message, and so would go on naming a
    process that has ended.
    """
    step = min(seconds / 15, 60)  # The alert comes up to one step late.
    return f"last_over_time({block(expression)}[{duration(seconds)}:{duration(step)}])"


def lines(*parts: str) -> str:
    return "\n".join(parts)


def block(*parts: str) -> str:
    """The parts in brackets, one a line."""
    return f"(\n{textwrap.indent(lines(*parts), '  ')}\n)"
