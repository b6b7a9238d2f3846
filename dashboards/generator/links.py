"""Links between the dashboards. Each keeps the time range, the data source and the cluster."""

from grafana_foundation_sdk.builders.dashboard import DashboardLink
from grafana_foundation_sdk.models.dashboard import DashboardLinkType


def _url(dashboard: str, kept: tuple[str, ...]) -> str:
    names = ("datasource", "job", "ray_io_cluster", *kept)
    return f"/d/raymem-{dashboard}?" + "&".join(f"${{{name}:queryparam}}" for name in names)


def header(dashboard: str, *kept: str) -> DashboardLink:
    """A button above the panels, which passes on the values of the `kept` variables."""
    return (
        DashboardLink(dashboard.capitalize())
        .type(DashboardLinkType.LINK)
        .icon("dashboard")
        .url(_url(dashboard, kept))
        .keep_time(True)
    )


def from_row(dashboard: str, *labels: str) -> dict[str, str]:
    """A link in a table's cell, which sets variables to that row's `labels`."""
    values = "".join(f"&var-{name}=${{__data.fields.{name}:percentencode}}" for name in labels)
    return {
        "title": f"Open the {dashboard} dashboard",
        "url": f"{_url(dashboard, ())}{values}&${{__url_time_range}}",
    }


NODE = from_row("node", "instance")
SCOPE = from_row("node", "instance", "scope")
GROUP = from_row("actor", "instance", "scope", "group")
PROCESS = from_row("actor", "instance", "scope", "group", "pid")
