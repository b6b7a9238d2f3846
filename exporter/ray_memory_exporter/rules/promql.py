"""Small pieces of PromQL.

Matching and aggregation name the exporter's labels to leave out (`ignoring`, `without`), never the
ones to keep, so that target labels survive, whatever they are.
"""

import textwrap

# The labels that a group adds to its scope, that a process adds to its group, and both.
GROUP = "ray_session, role, group"
PROCESS = "node_id, pid, actor_id"
GROUP_AND_PROCESS = f"{GROUP}, {PROCESS}"

# Keeps "exactly 95%" on the firing side of rounding, in whole bytes or in floating point.
ROUNDING = 0.999999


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
    return f"{function}_over_time({earlier(f'{series}[{duration(seconds)}]', ago)})"


def earlier(series: str, ago: float) -> str:
    return f"{series} offset {duration(ago)}" if ago else series


def throughout(function: str, series: str, seconds: float, gap: float) -> str:
    """The `min` or `max` of a series that has existed for that long, and still does.

    Unlike `for`, it does not start again after a missed scrape.
    """
    return block(
        over(function, series, seconds),
        f"and {series}",
        f"and {over('last', series, gap, seconds)}",
    )


def lines(*parts: str) -> str:
    return "\n".join(parts)


def block(*parts: str) -> str:
    """The parts in brackets, one a line."""
    return f"(\n{textwrap.indent(lines(*parts), '  ')}\n)"
