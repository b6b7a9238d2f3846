"""Single figures and charts, with the options that the SDK leaves unset."""

from dataclasses import dataclass, field
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models.dashboard import FieldColorModeId

from dashboards.generator.style import Style, properties

DATASOURCE = common.DataSourceRef(type_val="prometheus", uid="${datasource}")
NO_EXPORTER = "No exporter now in this source"


def query(ref_id: str, expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATASOURCE).ref_id(ref_id).expr(expression)


def figure(
    title: str,
    description: str,
    expression: str,
    style: Style,
    *,
    empty: str = NO_EXPORTER,
    name: str = "",
) -> stat.Panel:
    """One number as of the end of the time range, under a `name` made of its labels if given."""
    panel = (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .span(6)
        .height(4)
        .with_target(query("A", expression).instant().legend_format(name or title))
        .unit(style.unit)
        .mappings(style.mappings())
        .thresholds(style.thresholds())
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.THRESHOLDS))
        .no_value(empty)
        .reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"]).values(False))
        .graph_mode(common.BigValueGraphMode.NONE)
        .orientation(common.VizOrientation.AUTO)
        .wide_layout(False)
        .text_mode(
            common.BigValueTextMode.VALUE_AND_NAME if name else common.BigValueTextMode.VALUE
        )
    )
    return panel if style.decimals is None else panel.decimals(style.decimals)


@dataclass(frozen=True)
class Line:
    legend: str
    expression: str
    look: dict[str, object] = field(default_factory=dict)


def unstacked(color: str, *, width: int = 1, dashed: bool = False) -> dict[str, object]:
    """The look of a line that is drawn across a chart's other series."""
    return {
        "color": {"mode": "fixed", "fixedColor": color},
        "custom.stacking": {"mode": "none", "group": "A"},
        "custom.fillOpacity": 0,
        "custom.lineWidth": width,
        "custom.lineStyle": {"fill": "dash", "dash": [10, 10]} if dashed else {"fill": "solid"},
    }


LIMIT = unstacked("red", width=2, dashed=True)


def chart(
    title: str,
    description: str,
    unit: str,
    *lines: Line,
    width: int,
    height: int = 8,
    stacked: bool = False,
    legend_beside: bool = False,
    may_be_negative: bool = False,
    empty: str = NO_EXPORTER,
) -> timeseries.Panel:
    legend = options.VizLegendOptions().show_legend(True)
    if legend_beside:
        legend.display_mode(common.LegendDisplayMode.TABLE).placement(common.LegendPlacement.RIGHT)
        legend.calcs(["last", "max"]).sort_by("Max").sort_desc(True)
    else:
        legend.display_mode(common.LegendDisplayMode.LIST).placement(common.LegendPlacement.BOTTOM)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .span(width)
        .height(height)
        .max_data_points(400)
        .unit(unit)
        .no_value(empty)
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
        .show_points(common.VisibilityMode.NEVER)
        .fill_opacity(60 if stacked else 0)
        .legend(legend)
        .tooltip(
            options.VizTooltipOptions()
            .mode(common.TooltipDisplayMode.MULTI)
            .sort(common.SortOrder.DESCENDING)
        )
    )
    if may_be_negative:
        panel.axis_soft_min(0)
    else:
        panel.min(0)
    if stacked:
        panel.stacking(options.StackingConfig().mode(common.StackingMode.NORMAL).group("A"))
    for ref_id, line in zip(ascii_uppercase, lines, strict=False):
        panel.with_target(query(ref_id, line.expression).range().legend_format(line.legend))
        if line.look:
            panel.override_by_query(ref_id, properties(line.look))
    return panel
