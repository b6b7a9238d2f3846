"""Everything that Prometheus, Alertmanager and Grafana need, written into one folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import yaml

from ray_memory_exporter.bundle import alertmanager, folder, grafana, rules, slack
from ray_memory_exporter.bundle.thresholds import DEFAULTS, Thresholds
from ray_memory_exporter.support import shipped
from ray_memory_exporter.support.errors import UserError

RULES_FILE = "ray-memory.rules.yml"
ALERTMANAGER_FILE = "alertmanager.yml"
WEBHOOK_FILE = "slack-webhook-url"
EXPORTER_FILE = "exporter.yml"


@dataclass(frozen=True)
class BundleSettings:
    thresholds: Thresholds = DEFAULTS
    timings: alertmanager.Timings = field(default_factory=alertmanager.Timings)
    configured: Thresholds = DEFAULTS  # what the exporters' own config file already says
    grafana_url: str = rules.GRAFANA_URL
    prometheus_url: str = grafana.PROMETHEUS_URL
    datasource: str = "default"  # on which the dashboards open
    runbook_url: str | None = None  # None: on the exporter that the alert is about
    webhook_file: Path | None = None  # None: WEBHOOK_FILE in the bundle's folder

    @property
    def needs_exporter_file(self) -> bool:
        """Whether some threshold is one that the exporters have yet to be given."""
        return self.thresholds.for_exporter() != self.configured.for_exporter()

    def webhook_path(self, directory: Path) -> Path:
        """Absolute, because Alertmanager would look for a relative one where it was started."""
        return (self.webhook_file or directory / WEBHOOK_FILE).absolute()


def alertmanager_files(webhook_file: str, timings: alertmanager.Timings) -> dict[str, str]:
    return {
        ALERTMANAGER_FILE: alertmanager.config(webhook_file, timings),
        alertmanager.TEMPLATE_FILE: slack.template_file(),
    }


def write(directory: Path, settings: BundleSettings) -> folder.Outcome:
    """Write the bundle. The webhook's file is the caller's to write, and is never touched."""
    directory = directory.absolute()
    files = {
        RULES_FILE: rules.render(settings.thresholds, settings.grafana_url, settings.runbook_url),
        **alertmanager_files(str(settings.webhook_path(directory)), settings.timings),
        **grafana.provisioning(str(directory / "dashboards"), settings.prometheus_url),
    }
    files |= _shipped("runbooks", "*.md")
    for name, text in _shipped("dashboards", "*.json").items():
        files[name] = grafana.opening_on(settings.datasource, text)
    # Once it exists it is kept current, so that no exporter goes on with a threshold that is gone.
    is_in_use = settings.configured == DEFAULTS and folder.wrote(directory, EXPORTER_FILE)
    if settings.needs_exporter_file or is_in_use:
        files[EXPORTER_FILE] = (
            "# The thresholds of these rules. Give this to each exporter, with --config.file.\n"
            + yaml.safe_dump(settings.thresholds.for_exporter())
        )
    return folder.update(directory, files)


def _shipped(name: Literal["runbooks", "dashboards"], pattern: str) -> dict[str, str]:
    paths = sorted(shipped.folder(name).glob(pattern))
    if not paths:
        raise UserError(f"this installation has no {name}; install ray-memory-exporter again")
    return {f"{name}/{path.name}": path.read_text(encoding="utf-8") for path in paths}
