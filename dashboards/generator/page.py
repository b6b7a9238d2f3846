"""What surrounds the panels on every dashboard: variables, annotations, and the JSON itself."""

import json
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

from dashboards.generator import queries as q
from dashboards.generator.panels import DATASOURCE, query


def variable(
    label: str, title: str, series: str, *, all_value: str | None = ".+"
) -> dashboard.QueryVariable:
    """A choice of any number of a label's values. With no `all_value`, there is no All."""
    text = f"label_values({series}, {label})"
    choice = (
        dashboard.QueryVariable(label)
        .label(title)
        .datasource(DATASOURCE)
        .query(text)
        .definition(text)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(
            model.VariableSort.NUMERICAL_ASC
            if label == "pid"
            else model.VariableSort.ALPHABETICAL_ASC
        )
        .multi(True)
    )
    if all_value:
        everything = model.VariableOption(selected=True, text=["All"], value=["$__all"])
        choice.include_all(True).all_value(all_value).current(everything)
    return choice


def scope_variable() -> dashboard.QueryVariable:
    return variable("scope", "Scope", q.metric("scope_info", q.TARGET)).description(
        "A pool of memory with one limit: the host, a container or a Slurm job."
    )


def page(name: str, description: str, time_range: str) -> dashboard.Dashboard:
    of_job = 'job=~"$job"'
    of_cluster = f'{of_job}, ray_io_cluster=~"$ray_io_cluster"'
    return (
        dashboard.Dashboard(f"Ray memory / {name.capitalize()}")
        .uid(f"raymem-{name}")
        .description(description)
        .tags(["ray", "ray-memory"])
        .readonly()
        .timezone("browser")
        .time(f"now-{time_range}", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource")
            .label("Data source")
            .type("prometheus")
            # With no choice made, Grafana would take the first by name.
            .current(model.VariableOption(text="default", value="default"))
        )
        .with_variable(variable("job", "Job", "raymem_build_info"))
        .with_variable(
            # `.*` also matches where the label does not exist.
            variable(
                "ray_io_cluster", "Ray cluster", q.metric("build_info", of_job), all_value=".*"
            ).description("KubeRay's target label. Without it, leave this at All.")
        )
        .with_variable(variable("instance", "Instance", q.metric("build_info", of_cluster)))
    )


def mark_events(board: dashboard.Dashboard, matchers: str) -> None:
    """Lines across the charts, at the events' own times and not those of the scrapes."""
    for name, events, color in (
        ("Kills", q.KILLS, "red"),
        ("Other failures", q.FAILURES, "orange"),
    ):
        expression = f"1000 * {q.last_event(matchers, events)} > 0"
        board.annotation(
            dashboard.AnnotationQuery()
            .name(name)
            .datasource(DATASOURCE)
            .enable(True)
            .icon_color(color)
            .expr(expression)  # Grafana reads this or `target`, depending on its version.
            .target(query("Anno", expression))
            .use_value_for_time(True)
            .title_format("{{event}}")
            .tag_keys("instance,scope")
        )


def to_json(board: dashboard.Dashboard) -> str:
    built = json.loads(JSONEncoder().encode(board.build()))
    for number, panel in enumerate(built["panels"], start=1):
        panel["id"] = number
    for control in (*built["links"], *built["annotations"]["list"]):
        del control["placement"]  # The SDK's default would tuck these away in a menu.
    return _layout(built, depth=3) + "\n"


def _layout(value: Any, depth: int, indent: str = "") -> str:
    """JSON with a line for each part of a panel, and no finer: people read the generator."""
    if not depth or not value or not isinstance(value, dict | list):
        return json.dumps(value, sort_keys=True)
    inner = indent + "  "
    if isinstance(value, dict):
        start, end = "{}"
        items = [f"{json.dumps(k)}: {_layout(value[k], depth - 1, inner)}" for k in sorted(value)]
    else:
        start, end = "[]"
        items = [_layout(item, depth - 1, inner) for item in value]
    return f"{start}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{end}"
