"""Rules as data, and the YAML that they become."""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from ray_memory_exporter.errors import UserError
from ray_memory_exporter.rules.promql import duration

# The variables of each dashboard that an alert's labels can fill in.
_VARIABLES = {
    "fleet": ("job", "instance"),
    "node": ("job", "instance", "scope"),
    "actor": ("job", "instance", "scope", "group", "pid"),
}


@dataclass(frozen=True)
class Record:
    name: str
    expr: str
    comment: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Alert:
    name: str
    severity: Literal["critical", "warning", "info"]
    expr: str
    summary: str
    description: Sequence[str]  # lines of a template, joined by spaces
    comment: str = ""
    dashboard: Literal["fleet", "node", "actor"] = "node"
    wait: float = 0
    keep: float = 0


@dataclass(frozen=True)
class Group:
    """Rules that are evaluated in order. No rule reads what another group records."""

    name: str
    rules: Sequence[Record | Alert]


@dataclass(frozen=True)
class Links:
    grafana_url: str
    runbook_url: str | None

    def __post_init__(self) -> None:
        _check_url("Grafana", self.grafana_url)
        if self.runbook_url is not None:
            _check_url("runbook", self.runbook_url)

    def runbook(self, alert: Alert) -> str:
        base = self.runbook_url or "http://{{ $labels.instance }}/runbooks"
        return f"{base.rstrip('/')}/{alert.name}.md"

    def dashboard(self, alert: Alert) -> str:
        variables = "".join(
            f"{{{{ with $labels.{name} }}}}&var-{name}={{{{ urlquery . }}}}{{{{ end }}}}"
            for name in _VARIABLES[alert.dashboard]
            if name != "instance"
        )
        return (
            f"{self.grafana_url.rstrip('/')}/d/raymem-{alert.dashboard}"
            f"?var-instance={{{{ urlquery $labels.instance }}}}{variables}"
        )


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


def to_yaml(header: str, groups: Sequence[Group], links: Links) -> str:
    """Written by hand because YAML libraries drop comments, and people read this file."""
    out = [*_comment(header), "groups:"]
    for group in groups:
        out += [f"  - name: {group.name}", "    rules:"]
        for rule in group.rules:
            body = _record(rule) if isinstance(rule, Record) else _alert(rule, links)
            out += [f"      {line}" for line in (*_comment(rule.comment), *body)]
            out.append("")
    return "\n".join(out)


def _comment(text: str) -> Iterator[str]:
    return (f"# {line}" for line in textwrap.wrap(text, 92))


def _block(key: str, style: str, lines: Sequence[str], indent: int) -> Iterator[str]:
    yield f"{' ' * indent}{key}: {style}"
    yield from (f"{' ' * indent}  {line}" for line in lines)


def _record(rule: Record) -> Iterator[str]:
    yield f"- record: {rule.name}"
    if rule.labels:
        yield f"  labels: {json.dumps(dict(rule.labels))}"
    yield from _block("expr", "|-", rule.expr.splitlines(), 2)


def _alert(rule: Alert, links: Links) -> Iterator[str]:
    yield f"- alert: {rule.name}"
    yield from _block("expr", "|-", rule.expr.splitlines(), 2)
    if rule.wait:
        yield f"  for: {duration(rule.wait)}"
    if rule.keep:
        yield f"  keep_firing_for: {duration(rule.keep)}"
    yield f"  labels: {{severity: {rule.severity}, component: ray-memory}}"
    yield "  annotations:"
    yield f"    summary: {json.dumps(rule.summary)}"
    yield from _block("description", ">-", rule.description, 4)
    yield f"    runbook_url: {json.dumps(links.runbook(rule), ensure_ascii=False)}"
    yield f"    dashboard_url: {json.dumps(links.dashboard(rule), ensure_ascii=False)}"
