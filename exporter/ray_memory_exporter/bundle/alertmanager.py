"""Alertmanager's configuration: what is grouped, what mutes what, and when Slack hears of it."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from ray_memory_exporter.bundle import slack

TEMPLATE_FILE = "slack.tmpl"

# A label that a set-up does not have is equal on all its alerts, and so does no harm.
CLUSTER_LABELS = ("job", "cluster", "namespace", "ray_io_cluster")
GROUP_BY = ("alertname", *CLUSTER_LABELS)

# These report a death. Their end says only that time has passed, so it is not announced.
EVENTS = ("RayOomKill", "RayKernelOomKill", "RayGpuOutOfMemory", "RayWorkerCrash", "RayletGone")
URGENT = (
    "RayMemoryCritical",
    "RayMemoryRunningOut",
    "RayGpuMemoryRunningOut",
    "RayMemoryGuardGaveUp",
)
LEAKS = ("RayProcessMemoryLeak", "RayGroupMemoryLeak", "RayGpuMemoryLeak")


@dataclass(frozen=True)
class Timings:
    group_wait: str = "30s"
    group_interval: str = "5m"
    repeat_interval: str = "24h"
    urgent_group_wait: str = "10s"
    urgent_group_interval: str = "1m"
    urgent_repeat_interval: str = "4h"


@dataclass(frozen=True)
class Inhibition:
    why: str
    sources: tuple[str, ...]
    target: str
    same: tuple[str, ...]

    @property
    def equal(self) -> tuple[str, ...]:
        # Where a target has a label of one of these names, Prometheus renames the exporter's.
        renamed = (f"exported_{name}" for name in self.same if name in ("role", "group"))
        return (*CLUSTER_LABELS, "instance", *self.same, *renamed)

    @property
    def required(self) -> tuple[str, ...]:
        """Labels that the source must have, since two missing labels count as equal."""
        return ("instance", *self.same[:1])


INHIBITIONS = (
    Inhibition(
        "The same memory, at a higher level.", ("RayMemoryCritical",), "RayMemoryHigh", ("scope",)
    ),
    Inhibition(
        "A leak alert gives the same forecast, and names who is growing.",
        ("RayProcessMemoryLeak", "RayGroupMemoryLeak"),
        "RayMemoryRunningOut",
        ("scope",),
    ),
    Inhibition(
        "The group's leak has been traced to one of its processes.",
        ("RayProcessMemoryLeak",),
        "RayGroupMemoryLeak",
        ("group", "scope", "ray_session", "role"),
    ),
    Inhibition(
        "The forecast has come true.", ("RayDiskCritical",), "RayDiskRunningOut", ("device",)
    ),
    Inhibition(
        "Ray sees the kernel's kill as a crash.",
        ("RayKernelOomKill",),
        "RayWorkerCrash",
        ("scope",),
    ),
)


def _list(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"


def _named(alerts: Sequence[str]) -> str:
    return f"""'alertname{"=~" if len(alerts) > 1 else "="}"{"|".join(alerts)}"'"""


def _inhibit_rule(rule: Inhibition) -> str:
    present = [f"""'{label}=~".+"'""" for label in rule.required]
    return (
        f"# {rule.why}\n"
        f"- source_matchers: {_list([_named(rule.sources), *present])}\n"
        f"  target_matchers: {_list([_named([rule.target])])}\n"
        f"  equal: {_list(rule.equal)}\n"
    )


def _receiver(name: str, webhook_file: str, *, send_resolved: bool) -> str:
    lines = [
        f"  - name: {name}",
        "    slack_configs:",
        f"      - api_url_file: {json.dumps(webhook_file, ensure_ascii=False)}",
        f"        send_resolved: {json.dumps(send_resolved)}",
        *(f"        {field}: '{template}'" for field, template in slack.fields().items()),
        f"        mrkdwn_in: {_list(slack.MARKDOWN_FIELDS)}",
    ]
    return "\n".join(lines)


def config(webhook_file: str, timings: Timings) -> str:
    """The text of alertmanager.yml. Written by hand because YAML libraries drop comments."""
    inhibit_rules = textwrap.indent("".join(map(_inhibit_rule, INHIBITIONS)), "  ")
    return f"""\
# Sends ray-memory-exporter's alerts to Slack. For Alertmanager 0.25 or newer.
# `ray-memory-exporter bundle` writes a copy with your own paths.

templates: [{TEMPLATE_FILE}]

route:
  receiver: ray-memory-slack
  # The same trouble on many nodes of one cluster is one message.
  group_by: {_list(GROUP_BY)}
  group_wait: {timings.group_wait}
  group_interval: {timings.group_interval}
  repeat_interval: {timings.repeat_interval}
  routes:
    # An error that the job caught is in no hurry, and shares no message with one that it did not.
    - matchers: [{_named(["RayGpuOutOfMemory"])}, 'severity!="critical"']
      receiver: ray-memory-slack-events
    # A death is not undone when its alert ends, so these get no "resolved" notice.
    - matchers: [{_named(EVENTS)}]
      receiver: ray-memory-slack-events
      group_wait: {timings.urgent_group_wait}
      group_interval: {timings.urgent_group_interval}
    # Only minutes may be left.
    - matchers: [{_named(URGENT)}]
      group_wait: {timings.urgent_group_wait}
      group_interval: {timings.urgent_group_interval}
      repeat_interval: {timings.urgent_repeat_interval}
    # A message that Slack refuses as one too many (429) is not retried before the next interval,
    # and a fast leak cannot wait long.
    - matchers: [{_named(LEAKS)}]
      group_interval: {timings.urgent_group_interval}

# An alert is muted only by one that says more about the same resource of the same node.
inhibit_rules:
{inhibit_rules}
# `api_url_file` holds the webhook's URL and nothing else. It is read at each send.
# `mrkdwn_in` leaves out the text, so that a name such as __main__ is shown as it is.
receivers:
{_receiver("ray-memory-slack", webhook_file, send_resolved=True)}
{_receiver("ray-memory-slack-events", webhook_file, send_resolved=False)}
"""
