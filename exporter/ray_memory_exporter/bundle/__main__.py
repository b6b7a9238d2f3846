"""`python -m ray_memory_exporter.bundle`, at the repository's root, renews the committed copies."""

from pathlib import Path

from ray_memory_exporter.bundle import WEBHOOK_FILE, BundleSettings, alertmanager_files, grafana


def committed_files() -> dict[str, str]:
    settings = BundleSettings()
    alerts = alertmanager_files(f"/etc/alertmanager/{WEBHOOK_FILE}", settings.timings)
    provisioning = grafana.provisioning(
        "/var/lib/grafana/dashboards/ray-memory", settings.prometheus_url
    )
    return {
        **{f"alerts/{name}": text for name, text in alerts.items()},
        **{f"dashboards/{name}": text for name, text in provisioning.items()},
    }


if __name__ == "__main__":
    for name, text in committed_files().items():
        Path(name).write_text(text, encoding="utf-8")
