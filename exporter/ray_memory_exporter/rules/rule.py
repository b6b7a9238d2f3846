"""Rules as data, and the YAML that they become."""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from ray_memory_exporter.errors import UserError
from ray_memory_exporter.notices.kinds import ALERTS
from ray_memory_exporter.rules.messages import template
from ray_memory_exporter.rules.promql import CONTESTED, duration

# The variables of each dashboard, besides `instance`, that an alert's labels can fill in.
_VARIABLES = {"node": ("job", "scope"), "actor": ("job", "scope", "group", "pid")}


@dataclass(frozen=True)
class Alert:
    name: str  # Its severity and summary are in notices/kinds.py.
    labels: Sequence[str]  # those of the exporter's that it carries
    when: str  # for the rule's comment and the manual
    expr: str
    description: Sequence[str]  # lines of a template, joined by spaces
    comment: str = ""
    dashboard: Literal["node", "actor"] = "node"
    wait: float = 0
    keep: float = 0
    # Matchers for another exporter to serve the runbook, where the alert's own cannot.
    runbook_from: str = ""


@dataclass(frozen=True)
class Links:
    grafana_url: str
    runbook_url: str | None

    def __post_init__(self) -> None:
        _check_url("Grafana", self.grafana_url)
        if self.runbook_url is not None:
            _check_url("runbook", self.runbook_url)

    def runbook(self, alert: Alert) -> str:
        if self.runbook_url:
            return f"{self.runbook_url.rstrip('/')}/{alert.name}.md"
        path = f"/runbooks/{alert.name}.md"
        if not alert.runbook_from:
            return f"http://{{{{ $labels.instance }}}}{path}"
        others = f"raymem_build_info{{job=%q,instance!=%q,{alert.runbook_from}}}"
        return (
            f"{{{{ with printf `topk(1, {others})` $labels.job $labels.instance | query }}}}"
            f'http://{{{{ . | first | label "instance" }}}}{path}{{{{ end }}}}'
        )

    def dashboard(self, alert: Alert) -> str:
        variables = "".join(
            f"{{{{ with {_label(name)} }}}}&var-{name}={{{{ urlquery . }}}}{{{{ end }}}}"
            for name in _VARIABLES[alert.dashboard]
        )
        return (
            f"{self.grafana_url.rstrip('/')}/d/raymem-{alert.dashboard}"
            f"?var-instance={{{{ urlquery $labels.instance }}}}{variables}"
        )


def _label(name: str) -> str:
    return f"or $labels.exported_{name} $labels.{name}" if name in CONTESTED else f"$labels.{name}"


def _check_url(what: str, url: str) -> None:
    """The URL becomes part of a template and of a Slack link, and a path is added to its end."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname)
    except ValueError:
        usable = False
    if not usable:
        raise UserError(f"the {what} URL must start with http://HOST or https://HOST, not {url!r}")
    for char in url:
        if char in ' "<>\\`{|}?#' or not char.isprintable():
            raise UserError(f"the {what} URL must be a base URL without {char!r}, not {url!r}")


def to_yaml(header: str, groups: Mapping[str, Sequence[Alert]], links: Links) -> str:
    """Written by hand because YAML libraries drop comments, and people read this file."""
    out = [*_comment(header), "groups:"]
    for name, alerts in groups.items():
        out += [f"  - name: {name}", "    rules:"]
        for alert in alerts:
            out += [*(f"      {line}" for line in _alert(alert, links)), ""]
    return "\n".join(out)


def _comment(text: str) -> Iterator[str]:
    return (f"# {line}" for line in textwrap.wrap(text, 92))


def _block(key: str, style: str, lines: Sequence[str], indent: int) -> Iterator[str]:
    yield f"{' ' * indent}{key}: {style}"
    yield from (f"{' ' * indent}  {line}" for line in lines)


def _alert(rule: Alert, links: Links) -> Iterator[str]:
    kind = ALERTS[rule.name]
    yield from _comment(f"{rule.when}. {rule.comment}")
    yield f"- alert: {rule.name}"
    yield from _block("expr", "|-", rule.expr.splitlines(), 2)
    if rule.wait:
        yield f"  for: {duration(rule.wait)}"
    if rule.keep:
        yield f"  keep_firing_for: {duration(rule.keep)}"
    yield f"  labels: {{severity: {kind.severity}, component: ray-memory}}"
    yield "  annotations:"
    yield f"    summary: {json.dumps(kind.summary)}"
    yield from _block("description", ">-", template(rule.description, rule.labels), 4)
    yield f"    runbook_url: {json.dumps(links.runbook(rule), ensure_ascii=False)}"
    yield f"    dashboard_url: {json.dumps(links.dashboard(rule), ensure_ascii=False)}"
