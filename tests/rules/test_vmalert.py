"""The node with every trouble, on VictoriaMetrics and vmalert, and on to Slack's stand-in."""

import json
import re
import shutil
import time

import numpy as np
import pytest

from harness.prometheus import Alertmanager
from harness.sandbox import wait_for
from harness.slack import Slack
from ray_memory_exporter import bundle
from ray_memory_exporter.notices.kinds import ALERTS
from tests.bundle import quick
from tests.rules.nodes import play
from tests.rules.test_every_alert import READ_AT, TARGETS, troubled

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("vmalert"), reason="`make test-newest` fetches vmalert"),
]
STORE_PORT, VMALERT_PORT = 8428, 8880


def load(sandbox, nodes):
    """Gives VictoriaMetrics the nodes' series, so shifted that it is now minute READ_AT."""
    sandbox.start("victoria-metrics", f"-httpListenAddr=127.0.0.1:{STORE_PORT}")
    wait_for(lambda: sandbox.listening(STORE_PORT), "VictoriaMetrics")
    start, lines = int(time.time()) - 60 * READ_AT, []
    for node in nodes:
        for metric, labels, values in node.samples():
            scraped = ~np.isnan(values)
            series = {
                "metric": {"__name__": metric, **labels},
                "values": (values[scraped] + start * ("timestamp" in metric)).tolist(),
                "timestamps": [round(1000 * (start + 60 * t)) for t in node.t[scraped]],
            }
            lines.append(json.dumps(series))
    assert sandbox.http(STORE_PORT, "/api/v1/import", "POST", "\n".join(lines)).status == 204


def unshifted(text):
    """A link's time range becomes its length, since the two servers' clocks differ."""
    return re.sub(r"&from=(-?\d+)&to=(\d+)", lambda at: f" {int(at[2]) - int(at[1])} ms", text)


def test_each_alert_has_the_labels_and_words_that_prometheus_gives_it(sandbox):
    nodes = [node for name, target in TARGETS.items() for node in troubled(name, target)]
    expected = play(None, nodes, [(alert, READ_AT) for alert in ALERTS], every=60)
    load(sandbox, nodes)
    bundle.write(sandbox.dir, bundle.BundleSettings(timings=quick.TIMINGS))
    rules = sandbox.dir / bundle.RULES_FILE
    rules.write_text(re.sub(r"(?m)^ +for: .*\n", "", rules.read_text()))  # Those take minutes.

    def differences():
        found = json.loads(sandbox.http(VMALERT_PORT, "/api/v1/alerts").body)["data"]["alerts"]
        said = {(each["name"], each["labels"]["instance"]): each for each in found}
        for alert in ALERTS:
            for name in TARGETS:
                own = said.get((alert, name), {"labels": {}, "annotations": {}})
                added = ("alertname", "alertgroup", "severity", "component")
                labels = {key: value for key, value in own["labels"].items() if key not in added}
                if labels != expected.only(name, alert).labels:
                    yield alert, labels
                for field in ("description", "dashboard_url"):
                    text = unshifted(own["annotations"].get(field, ""))
                    if text != unshifted(expected.says(name, alert, READ_AT, field)):
                        yield alert, text, expected.says(name, alert, READ_AT, field)

    with Slack(sandbox) as slack:
        (sandbox.dir / bundle.WEBHOOK_FILE).write_text(slack.url)
        alertmanager = Alertmanager(sandbox, sandbox.dir / bundle.ALERTMANAGER_FILE)
        vmalert = sandbox.start(
            "vmalert",
            f"-httpListenAddr=127.0.0.1:{VMALERT_PORT}",
            f"-datasource.url=http://127.0.0.1:{STORE_PORT}",
            f"-notifier.url=http://{alertmanager.address}",
            f"-rule={rules}",
            "-evaluationInterval=2s",
        )
        wait_for(lambda: sandbox.listening(VMALERT_PORT) or vmalert.poll(), "vmalert")
        assert vmalert.poll() is None, vmalert.output
        try:
            wait_for(lambda: not any(differences()), "every alert", 25)
        finally:
            print(*differences(), vmalert.output[-2000:], sep="\n")
        assert "Env (pid 2, actor 3f2a0000)" in slack.wait_for("RayProcessMemoryLeak").text
