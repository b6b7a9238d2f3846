"""From a leak in a real Ray actor to Slack, and on to Ray's real kill and the incident file.

Slack is a stand-in, and so are the files of a container's cgroup. They follow the real memory of
the sandbox's processes, so Ray's monitor kills at the same point whatever else the machine runs.
"""

import json
import re

import pytest

from harness.cluster import Cluster
from harness.container import Container
from harness.exporter import COMMAND, MIB, Exporter
from harness.prometheus import Alertmanager, Prometheus
from harness.sandbox import wait_for
from harness.slack import Slack
from ray_memory_exporter import bundle
from tests.bundle import quick

ROOM, RATE = 900 * MIB, 24 * MIB
TARGET_LABELS = {"role": "head", "group": "gpu-nodes"}  # They displace the exporter's.
LEAK = f"""
import threading
def leak(began=time.monotonic()):
    while len(held) * MIB < {ROOM} + 300 * MIB:
        if len(held) * MIB < (time.monotonic() - began) * {RATE}:
            held.append(b"x" * MIB)
        else:
            time.sleep(0.05)
threading.Thread(target=leak, daemon=True).start()
"""


@pytest.mark.ray
def test_slack_names_the_leaker_before_ray_kills_a_bystander(sandbox):
    files, incidents = sandbox.dir / "bundle", sandbox.dir / "incidents"
    thresholds = quick.THRESHOLDS.replaced(leak_normal_climb_seconds=7.5)
    settings = bundle.BundleSettings(thresholds, quick.TIMINGS)
    with Container(sandbox) as container, Slack(sandbox) as slack:
        bundle.write(files, settings)
        settings.webhook_path(files).write_text(slack.url)
        config = f"--config.file={files / bundle.EXPORTER_FILE}"
        exporter = Exporter(sandbox, f"--incidents.directory={incidents}", config)
        target = {"targets": [f"127.0.0.1:{exporter.port}"], "labels": TARGET_LABELS}
        Prometheus(
            sandbox,
            scrape_configs=[{"job_name": "ray-memory", "static_configs": [target]}],
            rule_files=[files / bundle.RULES_FILE],
            alertmanager=Alertmanager(sandbox, files / bundle.ALERTMANAGER_FILE),
        )
        cluster = Cluster(sandbox)
        cluster.run("""
            leaker = actor("<!channel>", name="<!channel>")
            peers = [actor("<!channel>"), actor("<!channel>")]
            ray.get([peer.grow.remote(60) for peer in peers])
        """)
        leaker = cluster.run("ray.get(leaker.who.remote())")
        bystander = cluster.actor("server", "Server")
        cluster.run("busy = [each.step.remote(600) for each in (*peers, server)]")
        container.padding = cluster.logged_threshold - container.held() - ROOM
        cluster.in_actor("leaker", LEAK)

        def has_killed():
            return "Killing " in (cluster.logs / "raylet.out").read_text()

        wait_for(lambda: slack.containing("RayProcessMemoryLeak") or has_killed(), "the alert", 120)
        assert not has_killed(), [message.text for message in slack.messages]
        warning = slack.wait_for("RayProcessMemoryLeak")
        assert warning.text.startswith(
            f"• &lt;!channel&gt; (pid {leaker['pid']}, actor {leaker['actor_id'][:8]}"
        )

        def incident_of_the_bystander():
            for path in incidents.glob("incident*"):
                if bystander["pid"] in [v["pid"] for v in json.loads(path.read_text())["victims"]]:
                    return path
            return None

        path = wait_for(incident_of_the_bystander, "Ray's kill", 120)
        kill = slack.wait_for("RayOomKill").text
        assert f"the largest process was &lt;!channel&gt; (pid {leaker['pid']}, " in kill

    assert [message.pings for message in slack.messages if message.pings] == []
    named = {pid for m in slack.containing("Leak") for pid in re.findall(r"pid (\d+)", m.text)}
    assert named == {str(leaker["pid"])}

    incident = json.loads(path.read_text())
    assert list(incidents.glob("incident*")) == [path]
    grower = f"<!channel> (pid {leaker['pid']}, "
    assert re.search(rf"{re.escape(grower)}[^)]*\) had been growing", incident["verdict"])
    (growth,) = [p["growth"] for p in incident["processes"] if p["pid"] == leaker["pid"]]
    assert growth["bytes_per_second"] == pytest.approx(RATE, rel=0.15)
    assert "Incident: Host memory ran out" in exporter.process.output
    answer = json.loads(sandbox.run(*COMMAND, "explain", "--json", path))
    assert (answer["cause"], answer["culprit_pid"]) == ("host_memory", leaker["pid"])
    told = sandbox.run(*COMMAND, "explain", path)
    assert re.search(rf"Server \(pid {bystander['pid']}, [^)]*\): a bystander", told), told
