import re

import pytest

from harness.cluster import MINIMAL, NEWEST, Cluster
from harness.exporter import Exporter
from harness.install import installed_from

pytestmark = [pytest.mark.ray, pytest.mark.slow]  # Ray judges the whole machine's memory.

LEAK_UNTIL_A_KILL = """
waiting = bystander.step.remote(600)
try:
    for _ in range(100):
        ray.get(leaker.grow.remote(60))
        if ray.wait([waiting], timeout=0.2)[0]:
            break
    ray.kill(leaker)
except ray.exceptions.RayError:
    pass
"""


@pytest.mark.parametrize("version", [NEWEST, MINIMAL])
def test_each_victim_of_a_real_memory_kill_counts_once(sandbox, version):
    exporter = Exporter(sandbox, command=[installed_from("wheel")])
    start = exporter.scrape()
    ratio = (start.value("memory_used_bytes") + 1.5e9) / start.value("memory_limit_bytes")
    cluster = Cluster(sandbox, version, env={"RAY_memory_usage_threshold": f"{ratio:.4f}"})
    pids = {cluster.actor(name, name.title())["pid"] for name in ("leaker", "bystander")}
    cluster.run(LEAK_UNTIL_A_KILL)
    cluster.run("ray.kill(leaker); ray.kill(bystander)")

    scrape = exporter.until(lambda s: not s.all("process_info", role="actor"), "the actors' end")
    log = (cluster.logs / "raylet.out").read_text()
    victims = log.count("Killing worker with task")
    victims += sum(map(int, re.findall(r"Killing (\d+) worker\(s\)", log)))
    events = [each for each in exporter.report()["events"] if each["event"] == "ray_oom_kill"]
    named = {pid for each in events for pid in each["pids"]}
    assert named & pids
    assert scrape.value("events_total", event="ray_oom_kill") == victims
    assert scrape.value("events_total", event="worker_crash") == 0
    assert scrape.value("events_total", event="kernel_oom_kill") == 0
    assert scrape.value("memory_peak_bytes") > scrape.value("memory_kill_threshold_bytes")
    assert scrape.value("memory_kill_threshold_bytes") == cluster.logged_threshold
    assert scrape.value("disk_threshold_ratio") == 0.95  # The kill message has a ratio too.
