"""The bundle's configuration on a real Alertmanager, with a stand-in for Slack."""

import dataclasses
import html
import itertools
import re
import subprocess
from datetime import datetime, timedelta, timezone

import pytest
import yaml

from harness.prometheus import Alertmanager
from harness.sandbox import ROOT, Sandbox, wait_for
from harness.slack import Slack
from harness.tools import program
from ray_memory_exporter import bundle
from ray_memory_exporter.bundle import alertmanager, rules, slack

QUICK = alertmanager.Timings("200ms", "200ms", "1h", "200ms", "200ms", "1h")
DASHBOARD = "http://grafana:3000/d/raymem-actor?var-instance=gpu-7%3A20265&var-pid=70473"
RUNBOOK = "http://gpu-7:20265/runbooks/RayProcessMemoryLeak.md"
LEAK = "RayProcessMemoryLeak"
ALERTS = [
    rule["alert"]
    for group in yaml.safe_load(rules.render())["groups"]
    for rule in group["rules"]
    if "alert" in rule
]


class Delivery:
    """One Alertmanager serves all tests. Each test's alerts are a cluster of their own."""

    def __init__(self, server, slack, cluster):
        self.server, self.slack, self.cluster = server, slack, cluster

    def alert(self, name=LEAK, text="RemoteEnv grows.", annotations=None, **labels):
        usual = {"job": "ray", "instance": "gpu-7:20265", "scope": "host", "severity": "warning"}
        links = {"dashboard_url": DASHBOARD, "runbook_url": RUNBOOK}
        labels = usual | {"alertname": name, "ray_io_cluster": self.cluster} | labels
        return {
            "labels": {label: value for label, value in labels.items() if value},
            "annotations": links | {"description": text} | (annotations or {}),
        }

    @property
    def messages(self):
        return self.slack.containing(self.cluster)

    def send(self, alert):
        """Post an alert, and return the next message."""
        before = len(self.messages)
        self.server.post([alert])
        return wait_for(lambda: self.messages[before:], "a message", 20, 0.02)[0]

    def send_all(self, alerts):
        """Post alerts, and return the message that has them all."""
        self.server.post(alerts)
        return self.slack.wait_for(self.cluster, f"[FIRING:{len(alerts)}]", timeout=20)

    def settle(self):
        """Let several group intervals pass, by Alertmanager's own clock."""
        for _ in range(3):
            marker = f"marker-{next(numbers)}-"
            self.server.post([self.alert("Marker", ray_io_cluster=marker)])
            self.slack.wait_for(marker)

    def muted(self, *alerts):
        """Post alerts, and return the descriptions of those that are inhibited."""
        self.server.post(alerts)
        self.settle()
        return {
            found["annotations"]["description"]
            for found in self.server.alerts()
            if found["labels"]["ray_io_cluster"].startswith(self.cluster)
            and found["status"]["inhibitedBy"]
        }


numbers = itertools.count()


def ended(alert, delay=0):
    end = datetime.now(timezone.utc) + timedelta(seconds=delay)
    return alert | {"startsAt": (end - timedelta(hours=1)).isoformat(), "endsAt": end.isoformat()}


@pytest.fixture(scope="module")
def stack():
    with Sandbox() as box, Slack(box) as webhook:
        folder = box.dir / "my bundle: #1"
        bundle.write(folder, bundle.BundleSettings(timings=QUICK))
        (folder / bundle.WEBHOOK_FILE).write_text(webhook.url + "\n")
        yield Alertmanager(box, folder / bundle.ALERTMANAGER_FILE), webhook


@pytest.fixture
def delivery(stack):
    return Delivery(*stack, f"cluster-{next(numbers)}-")


def test_a_leak_is_one_message_then_one_resolved_notice(delivery):
    said = "RemoteEnv (pid 70473) on gpu-7 holds 212 GiB."
    message = delivery.send(delivery.alert(text=said))
    assert message.title == f"[FIRING] {LEAK} in {delivery.cluster}"
    assert message.text == (f"• {said} <{html.escape(DASHBOARD)}|Dashboard> <{RUNBOOK}|Runbook>")
    assert message.attachment["title_link"] == DASHBOARD
    assert message.attachment["fallback"] == said
    assert message.attachment["color"] == "warning"

    later = delivery.alert(text=said.replace("212", "250"))
    delivery.server.post([later])
    delivery.settle()
    assert len(delivery.messages) == 1

    notice = delivery.send(ended(later))
    assert notice.title.startswith(f"[RESOLVED] {LEAK}")
    assert notice.text == "• Resolved. It last said: RemoteEnv (pid 70473) on gpu-7 holds 250 GiB."
    assert notice.attachment["fallback"].startswith("Resolved: ")
    assert notice.attachment["color"] == "good"


def test_a_caught_gpu_error_is_a_quiet_message_apart_from_one_that_was_not(delivery):
    caught = delivery.alert("RayGpuOutOfMemory", "caught", severity="info")
    assert delivery.send(caught).attachment["color"] == "#439fe0"
    fatal = delivery.send(delivery.alert("RayGpuOutOfMemory", "fatal", severity="critical"))
    assert (fatal.attachment["color"], fatal.text.count("•")) == ("danger", 1)
    delivery.server.post([ended(caught)])
    delivery.settle()
    assert len(delivery.messages) == 2


def test_a_kill_is_never_announced_as_resolved(delivery):
    kill = delivery.alert("RayOomKill", severity="critical")
    assert delivery.send(kill).attachment["color"] == "danger"
    delivery.server.post([ended(kill)])
    delivery.settle()
    assert len(delivery.messages) == 1
    assert delivery.send(kill).title.startswith("[FIRING]")


@pytest.mark.parametrize(
    ("count", "last_line"), [(5, None), (6, "and 1 more"), (60, "and 55 more")]
)
def test_a_long_list_is_cut(delivery, count, last_line):
    alerts = [delivery.alert(instance=f"gpu-{n}") for n in range(count)]
    message = delivery.send_all(alerts)
    assert message.text.splitlines()[5:] == ([last_line] if last_line else [])
    assert len(message.text) < 4000

    # One end, a little ahead, so that no message catches the batch half read.
    end = ended({}, delay=1)
    delivery.server.post([alert | end for alert in alerts])
    notice = delivery.slack.wait_for(delivery.cluster, "[RESOLVED]")
    assert notice.text.splitlines()[5:] == ([f"{last_line} resolved"] if last_line else [])


def test_one_node_recovers_while_another_leaks_on(delivery):
    one, other = (delivery.alert(text=f"On {node}.", instance=node) for node in ("a", "b"))
    delivery.send_all([one, other])
    message = delivery.send(ended(one))
    firing, resolved = message.text.splitlines()
    assert firing.startswith("• On b.")
    assert resolved == "• Resolved. It last said: On a."
    assert message.attachment["fallback"] == "On b."


@pytest.mark.parametrize(
    "name",
    [
        "<!channel>",
        "<@U012AB3CD> <!subteam^S1> @here @Everyone",
        "ray::<lambda> &lt; R&D",
        "<http://example.com|Dashboard>",
        """__main__ *a* `b` "c" 'd' {{ .Status }} $1 %s 環境""",
    ],
)
def test_users_text_stays_text_in_every_field(delivery, name):
    cluster = delivery.cluster + name
    alert = delivery.alert(name, f"{name} grows.", group=name, ray_io_cluster=cluster)
    for message in (delivery.send(alert), delivery.send(ended(alert))):
        assert message.pings == []
        assert all(link.startswith(("http://grafana:", "http://gpu-7:")) for link in message.markup)
        assert not {"text", "fallback"} & set(message.attachment["mrkdwn_in"])
        for field in ("title", "text", "fallback"):
            assert name in html.unescape(message.attachment[field]).replace("\u200b", "")


@pytest.mark.parametrize("url", ["!channel", "http://a/> <!channel", "http://a/|b", ""])
def test_a_link_that_is_no_plain_address_is_left_out(delivery, url):
    message = delivery.send(delivery.alert(annotations={"dashboard_url": url, "runbook_url": url}))
    assert message.text == "• RemoteEnv grows."
    assert not message.attachment.get("title_link")


def test_long_text_is_cut_between_characters_and_stays_on_its_line(delivery):
    message = delivery.send(delivery.alert(text="é\nand 9 more " + "<" * 5000))
    assert re.fullmatch(r"é and 9 more (&lt;){150,175}", message.attachment["fallback"])
    assert len(message.text.splitlines()) == 1


def test_an_alert_without_annotations_shows_its_labels(delivery):
    message = delivery.send(delivery.alert(group="<!here>") | {"annotations": {}})
    assert "gpu-7:20265" in message.text
    assert message.pings == []


@pytest.mark.parametrize(
    ("source", "target", "resource"),
    [
        ("RayMemoryCritical", "RayMemoryHigh", "scope"),
        (LEAK, "RayMemoryRunningOut", "scope"),
        ("RayGroupMemoryLeak", "RayMemoryRunningOut", "scope"),
        (LEAK, "RayGroupMemoryLeak", "group"),
        (LEAK, "RayGroupMemoryLeak", "exported_group"),
        ("RayDiskCritical", "RayDiskRunningOut", "device"),
        ("RayKernelOomKill", "RayWorkerCrash", "scope"),
    ],
)
def test_inhibition_stays_on_one_resource_of_one_node(delivery, source, target, resource):
    def alert(name, text, **labels):
        return delivery.alert(name, text, **{"group": "gpu-nodes", resource: "this"} | labels)

    muted = delivery.muted(
        alert(source, "source"),
        alert(target, "same"),
        alert(target, "other node", instance="gpu-8:20265"),
        alert(target, "other resource", **{resource: "that"}),
        alert(target, "other cluster", ray_io_cluster=f"{delivery.cluster}b"),
        alert(target, "other namespace", namespace="b"),
        alert(source, "source without a node", instance=""),
        alert(target, "target without a node", instance=""),
    )
    assert muted == {"same"}


def test_nothing_mutes_the_alerts_that_name_the_culprit(delivery):
    shared = {"role": "actor", "device": "/dev/a", "gpu": "0", "group": "RemoteEnv"}
    muted = delivery.muted(
        *(delivery.alert(name, name, **shared) for name in ALERTS),
        delivery.alert("RayGroupMemoryLeak", "another group", **shared | {"group": "Trainer"}),
    )
    assert muted == {rule.target for rule in alertmanager.INHIBITIONS}
    assert not muted & {LEAK, "RayGpuMemoryLeak", "RayMemoryCritical", "RayOomKill"}


def test_the_inline_templates_give_the_same_message(delivery, sandbox):
    alerts = [delivery.alert(text="<!channel> grows.", instance=f"gpu-{n}") for n in range(7)]
    with Slack(sandbox) as webhook:
        receiver = slack.inline_fields() | {
            "api_url": webhook.url,
            "mrkdwn_in": list(slack.MARKDOWN_FIELDS),
        }
        route = {
            "receiver": "a",
            "group_by": list(alertmanager.GROUP_BY),
            "group_wait": "200ms",
            "group_interval": "200ms",
        }
        config = sandbox.dir / "inline.yml"
        config.write_text(
            yaml.safe_dump(
                {"route": route, "receivers": [{"name": "a", "slack_configs": [receiver]}]}
            )
        )
        Alertmanager(sandbox, config).post(alerts)
        assert webhook.wait_for("[FIRING:7]") == delivery.send_all(alerts)


def test_a_leak_that_slack_refuses_as_one_too_many_comes_at_the_urgent_interval(delivery, sandbox):
    folder, timings = sandbox.dir / "bundle", dataclasses.replace(QUICK, group_interval="1h")
    bundle.write(folder, bundle.BundleSettings(timings=timings))
    with Slack(sandbox, refusals=[(429, {"Retry-After": 1}, b"rate_limited")]) as webhook:
        (folder / bundle.WEBHOOK_FILE).write_text(webhook.url)
        Alertmanager(sandbox, folder / bundle.ALERTMANAGER_FILE).post([delivery.alert()])
        webhook.wait_for(LEAK, timeout=20)
    assert len(webhook.request_times) == 2


def test_the_configuration_names_only_alerts_that_exist():
    text = (ROOT / "alerts/alertmanager.yml").read_text()
    named = set(re.findall(r"Ray(?:let)?[A-Z]\w+", text))
    assert LEAK in named
    assert named <= set(ALERTS)


def test_amtool_accepts_the_committed_configuration():
    command = [program("amtool"), "check-config", ROOT / "alerts/alertmanager.yml"]
    assert (
        "1 templates" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    )
