"""Fills in rules.template.yml, which says what its placeholders mean."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from ray_memory_exporter.bundle.thresholds import DEFAULTS, Thresholds
from ray_memory_exporter.notices.kinds import ALERTS
from ray_memory_exporter.notices.phases import ORDINALS
from ray_memory_exporter.notices.thresholds import as_text, changed
from ray_memory_exporter.support.errors import UserError

GRAFANA_URL = "http://localhost:3000"
_TEMPLATE = Path(__file__).with_name("rules.template.yml")
_PLACEHOLDER = re.compile(r"<<(\w+)>>")


def render(
    thresholds: Thresholds = DEFAULTS,
    grafana_url: str = GRAFANA_URL,
    runbook_url: str | None = None,
) -> str:
    """The rule file's text. Without `runbook_url`, runbooks are linked on the alert's exporter.

    Raises UserError for a URL that cannot serve as the base of a link.
    """
    snippets, _, rules = _TEMPLATE.read_text(encoding="utf-8").partition("\n---\n")
    values = yaml.safe_load(snippets) | _numbers(thresholds) | _changes(thresholds)
    values["ordinals"] = " ".join(map(json.dumps, ORDINALS))
    values["grafana_url"] = _base_url("Grafana", grafana_url)
    if runbook_url is not None:
        link = f"{_base_url('runbook', runbook_url)}/<<alert>>.md"
        values["runbook_url"] = values["others_runbook_url"] = link
    lines = []
    for line in rules.splitlines():
        if found := re.fullmatch(r" +- alert: (\w+)", line):
            kind = ALERTS[found[1]]
            values.update(alert=kind.name, severity=kind.severity, summary=json.dumps(kind.summary))
        indent = line.removesuffix(line.lstrip())
        lines.append(_fill(line, values).replace("\n", f"\n{indent}") + "\n")
    return "".join(lines)


def _fill(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: _fill(values[found[1]], values), text)


def _numbers(thresholds: Thresholds) -> dict[str, str]:
    """The thresholds that the rules have, and what follows from them."""
    alerts, rules = thresholds.alerts, thresholds.rules
    gap, down = rules.scrape_gap_seconds, rules.exporter_for_seconds
    window = alerts.token_window_seconds
    numbers = thresholds.by_name() | {
        "peak_seconds": alerts.resolve_seconds + gap,
        "crash_seconds": alerts.event_seconds + gap,
        # An alert can outlive its node by this long, and still says where it was.
        "place_seconds": max(alerts.resolve_seconds, alerts.event_seconds) + gap,
        # An alert that a subquery holds comes up to one step late.
        "resolve_step_seconds": min(alerts.resolve_seconds / 15, 60),
        "gpu_was_full_seconds": alerts.gpu_was_full_seconds,
        "token_wait_seconds": alerts.token_wait_seconds,
        "least_overflows_per_minute": 60 * alerts.token_overflow_count / window,
        # How long RayMemoryExporterDown remembers a target. It looks a little further back for
        # Ray's clean stop, so that a target is spared for all of that time.
        "down_memory_seconds": 36 * down,
        "down_history_seconds": 38 * down,
        "down_step_seconds": down / 10,
    }
    durations = {
        name.removesuffix("seconds") + "duration": _duration(value)
        for name, value in numbers.items()
        if name.endswith("_seconds")
    }
    return {name: f"{value:.10g}" for name, value in numbers.items()} | durations


def _changes(thresholds: Thresholds) -> dict[str, str]:
    """What RayMemoryThresholdsDiffer expects of an exporter."""
    alerts, forecast = changed(thresholds.alerts), changed(thresholds.forecast)
    return {
        "changed": as_text(alerts | forecast) or "the default thresholds",
        "changed_alerts": as_text(alerts),
        "changed_forecast_pattern": as_text(forecast) or ".*",
    }


def _duration(seconds: float) -> str:
    """A Prometheus duration, to the second: `90m`, `3h`, `45s`."""
    whole = max(round(seconds), 1)
    for unit, length in (("h", 3600), ("m", 60)):
        if whole % length == 0:
            return f"{whole // length}{unit}"
    return f"{whole}s"


def _base_url(what: str, url: str) -> str:
    """The URL with no final slash, if it can stand in YAML, in a template and in a Slack link."""
    check_url(what, url)
    for char in url:
        if char in ' "<>\\`{|}?#':
            raise UserError(f"the {what} URL must be a base URL without {char!r}, not {url!r}")
    return url.rstrip("/")


def check_url(what: str, url: str) -> None:
    """Raises UserError unless it is a web address."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and url.isprintable()
    except ValueError:
        usable = False
    if not usable:
        raise UserError(f"the {what} URL must start with http://HOST or https://HOST, not {url!r}")
