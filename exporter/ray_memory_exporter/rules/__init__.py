"""The generator of alerts/ray-memory.rules.yml. `python -m ray_memory_exporter.rules` prints it."""

from ray_memory_exporter.rules import events, gpu, health, leaks, levels, storage
from ray_memory_exporter.rules.rule import Alert, Links, to_yaml
from ray_memory_exporter.rules.thresholds import DEFAULTS, Thresholds

_HEADER = (
    "Alerts for ray-memory-exporter 0.2 or newer, on Prometheus 2.42 or newer. Generated: to "
    "change a threshold or a link, write your own copy with `ray-memory-exporter bundle`."
)


def groups(thresholds: Thresholds = DEFAULTS) -> dict[str, list[Alert]]:
    return {
        "ray-memory-leaks": leaks.alerts(thresholds),
        "ray-memory-levels": levels.alerts(thresholds),
        "ray-memory-gpu": gpu.alerts(thresholds),
        "ray-memory-storage": storage.alerts(thresholds),
        "ray-memory-events": events.alerts(thresholds),
        "ray-memory-exporter": health.alerts(thresholds),
    }


def render(
    thresholds: Thresholds = DEFAULTS,
    grafana_url: str = "http://localhost:3000",
    runbook_url: str | None = None,
) -> str:
    """The rule file's text. Without `runbook_url`, runbooks are linked on the alert's exporter.

    Raises UserError for a URL that cannot serve as the base of a link.
    """
    return to_yaml(_HEADER, groups(thresholds), Links(grafana_url, runbook_url))
