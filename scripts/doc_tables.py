"""Rewrites the reference tables in docs/ from the code. `make generate` runs it.

A page marks a table's place with the lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import argparse
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from ray_memory_exporter import cli
from ray_memory_exporter.bundle.thresholds import DEFAULTS, Thresholds
from ray_memory_exporter.model.blind_spots import COLLECTORS
from ray_memory_exporter.model.snapshot import GroupLabels, ProcessLabels
from ray_memory_exporter.settings import ConfigFile
from ray_memory_exporter.support.text import duration
from ray_memory_exporter.views.forecast_metrics import WARNING_LABELS
from ray_memory_exporter.views.metrics import ALL_FAMILIES

DOCS = Path(__file__).resolve().parents[1] / "docs"
_PLACE = re.compile(r"^(<!-- table: (.+?) -->\n).*?^(<!-- end -->)", re.MULTILINE | re.DOTALL)

Rows = Iterator[Sequence[str]]
"""The heading comes first."""


def flags() -> Rows:
    """The server's flags. The guard's share one row, and so do the collectors."""
    yield "Flag", "Meaning"
    for action in cli.build_parser([])._actions:
        name = next(iter(action.option_strings), "")
        is_shared = name.startswith(("--guard.", "--collector."))
        if name and action.dest not in ("help", "version") and not is_shared:
            if isinstance(action, argparse.BooleanOptionalAction):
                name = name.replace("--", "--[no-]", 1)
            value = action.metavar or "|".join(action.choices or ())
            yield f"`{f'{name} {value}'.strip()}`", _capital((action.help or "") % vars(action))
    yield "`--guard.*`", "See [the guard](guard.md)"
    yield "`--no-collector.NAME`", f"Switch one off: {', '.join(f'`{c}`' for c in COLLECTORS)}"


def metrics() -> Rows:
    yield "Metric", "Labels", "Meaning"
    for each in ALL_FAMILIES:
        yield f"`{each.name}`", _labels(each.labels), each.help.removeprefix("Always 1. ")


def _labels(names: Sequence[str]) -> str:
    text = ", ".join(names)
    letters = {"W": WARNING_LABELS, "P": ProcessLabels._fields, "G": GroupLabels._fields}
    for letter, labels in letters.items():
        text = text.replace(", ".join(labels), letter)
    return text


def thresholds() -> Rows:
    """Each under its section of the config file. Those of the rules alone have none."""
    yield "Threshold", "Default", "Meaning"
    for key, *rest in keys_of(Thresholds):
        if key.strip("`").partition(".")[2] in DEFAULTS.by_name():
            yield key.replace("`rules.", "`"), *rest


def config_keys() -> Rows:
    """All but the thresholds, which have their own table, and the guard's, which repeat flags."""
    yield "Key", "Default", "Meaning"
    for key, *rest in keys_of(ConfigFile):
        if key.strip("`").partition(".")[2] not in DEFAULTS.by_name() and "`guard" not in key:
            yield key, *rest


def keys_of(section: Any, prefix: str = "") -> Rows:
    """Each field of a dataclass: its name, its default, and the comment above it."""
    source = "".join(map(inspect.getsource, section.__mro__[:-1]))
    about = ""
    for field in dataclasses.fields(section):
        name = prefix + field.name
        if dataclasses.is_dataclass(field.type):
            yield from keys_of(field.type, f"{name}.")
            continue
        # A field with no comment of its own shares that of the field before.
        if found := re.search(rf"((?:^    # .*\n)+)    {field.name}:", source, re.MULTILINE):
            about = " ".join(line[6:] for line in found[1].splitlines())
        yield f"`{name}`", _default(field), about
        for item in filter(dataclasses.is_dataclass, get_args(field.type)):
            yield from keys_of(item, f"{name}." if field.default is None else f"{name}[].")


def _default(field: dataclasses.Field[Any]) -> str:
    if isinstance(field.default, int | float) and field.name.endswith("_seconds"):
        return duration(field.default).replace(".0 ", " ")
    if field.default is dataclasses.MISSING:
        return "required"
    return f"`{field.default}`" if field.default else ""


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


TABLES: dict[str, Callable[[], Rows]] = {
    "flags": flags,
    "metrics": metrics,
    "thresholds": thresholds,
    "config_keys": config_keys,
}


def _markdown(rows: Iterable[Sequence[str]]) -> str:
    head, *body = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    lines = [f"| {' | '.join(row)} |\n" for row in (head, *body)]
    return "".join([lines[0], "|---" * len(head) + "|\n", *lines[1:]])


def fill(page: str) -> str:
    def table(place: re.Match[str]) -> str:
        return f"{place[1]}\n{_markdown(TABLES[place[2]]())}\n{place[3]}"

    return _PLACE.sub(table, page)


if __name__ == "__main__":
    for path in DOCS.rglob("*.md"):
        path.write_text(fill(path.read_text("utf-8")), "utf-8")
