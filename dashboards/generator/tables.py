"""Tables: one instant query for each column, merged into rows by their labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from grafana_foundation_sdk.builders import table as builder
from grafana_foundation_sdk.models.common import TableCellHeight
from grafana_foundation_sdk.models.dashboard import DataTransformerConfig
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from dashboards.generator.panels import DATASOURCE, NO_EXPORTER, query
from dashboards.generator.style import Style, properties


@dataclass(frozen=True)
class Label:
    """A column of label values. It is left out where no row has the label."""

    title: str
    name: str
    link: dict[str, str] | None = None
    width: int | None = None

    def look(self) -> dict[str, object]:
        # Without this unit, a pid could be shown, and passed to links, as a rounded number.
        look: dict[str, object] = {"unit": "string", "custom.filterable": True}
        if self.link:
            look["links"] = [self.link]
        if self.width:
            look["custom.width"] = self.width
        return look


@dataclass(frozen=True)
class Value:
    title: str
    expression: str
    style: Style

    def look(self) -> dict[str, object]:
        style = self.style
        look: dict[str, object] = {"unit": style.unit}
        if style.decimals is not None:
            look["decimals"] = style.decimals
        if mappings := style.mappings():
            look["mappings"] = mappings
        if style.colors_from:
            look["thresholds"] = style.thresholds().build()
            look["color"] = {"mode": "thresholds"}
            look["custom.cellOptions"] = {"type": "color-text"}
        return look


def table(
    title: str,
    description: str,
    *columns: Label | Value,
    sort: Sequence[str],
    width: int,
    height: int = 9,
    info: str = "",
    empty: str = NO_EXPORTER,
) -> builder.Panel:
    """`info` is a query that only adds labels. `sort` holds titles, with "-" for descending.

    Every row must have a value in the columns of `sort`: Grafana cannot order a missing one.
    """
    values = [column for column in columns if isinstance(column, Value)]
    ref_ids = dict(zip(values, ascii_uppercase, strict=False))
    panel = (
        builder.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .span(width)
        .height(height)
        .unit("none")
        .no_value(empty)
        .cell_height(TableCellHeight.SM)
        .min_width(80)
        # Otherwise each empty cell would repeat the text that is meant for an empty table.
        .override_by_regexp("/.*/", properties({"noValue": "-"}))
    )
    # `info` goes first, so that a value is merged into each of the rows that it makes.
    targets = {"Info": info} if info else {}
    targets |= {ref_id: value.expression for value, ref_id in ref_ids.items()}
    for ref_id, expression in targets.items():
        panel.with_target(query(ref_id, expression).instant().format(PromQueryFormat.TABLE))

    titles: dict[str, str] = {}
    for column in columns:
        if isinstance(column, Label):
            titles[column.name] = column.title
        else:
            if column is values[0]:  # Its field's name when no other query has answered.
                titles["Value"] = column.title
            titles[f"Value #{ref_ids[column]}"] = column.title
        panel.override_by_name(column.title, properties(column.look()))
    return panel.transformations(_transformations(titles, sort))


def _transformations(titles: dict[str, str], sort: Sequence[str]) -> list[DataTransformerConfig]:
    order = {name: index for index, name in enumerate(titles)}
    steps: list[tuple[str, object]] = [
        ("merge", {}),
        ("filterFieldsByName", {"include": {"names": list(titles)}}),
        ("organize", {"indexByName": order, "renameByName": titles}),
    ]
    # Each step sorts by one field and is stable, so the last step decides first.
    for key in reversed(sort):
        steps.append(("sortBy", {"sort": [{"field": key.lstrip("-"), "desc": key[0] == "-"}]}))
    return [DataTransformerConfig(id_val=name, options=options) for name, options in steps]
