"""Rewrites the repository's copies of what `bundle` writes. `make generate` runs it."""

from pathlib import Path

from ray_memory_exporter import bundle
from ray_memory_exporter.bundle import grafana, rules

ROOT = Path(__file__).resolve().parents[1]


def committed_files() -> dict[str, str]:
    """Each file's text, by its path in the repository."""
    settings = bundle.BundleSettings()
    alerts = bundle.alertmanager_files(f"/etc/alertmanager/{bundle.WEBHOOK_FILE}", settings.timings)
    provisioning = grafana.provisioning(
        "/var/lib/grafana/dashboards/ray-memory", settings.prometheus_url
    )
    return {
        f"alerts/{bundle.RULES_FILE}": rules.render(),
        **{f"alerts/{name}": text for name, text in alerts.items()},
        **{f"dashboards/{name}": text for name, text in provisioning.items()},
    }


if __name__ == "__main__":
    for name, text in committed_files().items():
        (ROOT / name).write_text(text, encoding="utf-8")
