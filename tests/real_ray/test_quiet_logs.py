import pytest

from harness.cluster import MINIMAL, Cluster
from harness.exporter import Exporter

pytestmark = pytest.mark.ray


def test_ray_at_a_quiet_log_level_still_gives_classes_and_no_false_crash(sandbox):
    exporter = Exporter(sandbox)
    env = {"RAY_BACKEND_LOG_LEVEL": "warning", "RAY_memory_usage_threshold": "0.9"}
    cluster = Cluster(sandbox, MINIMAL, env=env)
    pid = cluster.actor("a", "Env")["pid"]
    scrape = exporter.until(lambda s: s.all("process_info", pid=pid, group="Env"), "the actor")
    limit = scrape.value("memory_limit_bytes")
    assert scrape.value("memory_kill_threshold_bytes") == pytest.approx(0.9 * limit)
    cluster.run("ray.shutdown()")
    exporter.until(lambda s: not s.all("raylet_up"), "a clean stop")
