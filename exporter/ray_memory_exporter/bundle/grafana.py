"""Grafana's provisioning files, and the data source on which the dashboards open."""

import json

PROMETHEUS_URL = "http://localhost:9090"
OWN_SOURCE = "Prometheus (Ray memory)"


def opening_on(source: str, dashboard: str) -> str:
    """Returns a dashboard's JSON with that data source chosen. Grafana takes a name or a uid."""
    before, after = (json.dumps({"text": name, "value": name}) for name in ("default", source))
    return dashboard.replace(f'"current": {before}', f'"current": {after}')


def _quoted(value: str) -> str:
    # Grafana expands $NAME in these files from its environment.
    return json.dumps(value.replace("$", "$$"), ensure_ascii=False)


def provisioning(dashboards_folder: str, prometheus_url: str) -> dict[str, str]:
    """File name -> text. Both arguments are as Grafana's server sees them."""
    return {
        "provisioning/dashboards/ray-memory.yml": f"""\
apiVersion: 1
providers:
  - name: ray-memory
    folder: Ray memory
    type: file
    options:
      path: {_quoted(dashboards_folder)}
""",
        "provisioning/datasources/ray-memory.yml": f"""\
# Not needed where Grafana already has this Prometheus: name it with `bundle --grafana-datasource`.
apiVersion: 1
datasources:
  - name: {OWN_SOURCE}
    uid: raymem-prometheus
    type: prometheus
    access: proxy
    url: {_quoted(prometheus_url)}
""",
    }
