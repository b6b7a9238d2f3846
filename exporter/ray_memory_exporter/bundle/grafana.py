"""Grafana's provisioning files, which load the dashboards and a data source at its start."""

import json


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
# Not needed where Grafana already has this Prometheus: the dashboards let you choose one.
apiVersion: 1
datasources:
  - name: Prometheus (Ray memory)
    uid: raymem-prometheus
    type: prometheus
    access: proxy
    url: {_quoted(prometheus_url)}
""",
    }
