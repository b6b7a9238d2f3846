"""Ray's settings move its logs, reshape them or silence them."""

import pytest

from harness.cluster import MINIMAL, NEWEST, Cluster
from harness.exporter import Exporter

pytestmark = pytest.mark.ray

KILL_AT_ONCE = {"RAY_memory_usage_threshold": "0.001"}
BE_KILLED = """
env = actor("Env")
try:
    ray.get(env.step.remote(100))
except ray.exceptions.RayError as error:
    cause = str(error)
cause
"""
# As on a machine so busy that the raylet gets no turn in the second that Ray gives it to stop.
SHUT_DOWN_A_STARVED_RAYLET = """
import signal
node = ray._private.worker._global_node
kill_all = node.kill_all_processes
def starve_and_kill(**options):
    os.kill(node.all_processes["raylet"][0].process.pid, signal.SIGSTOP)
    kill_all(**options)
node.kill_all_processes = starve_and_kill
ray.shutdown()
"""


@pytest.mark.extended
def test_ray_at_a_quiet_log_level_still_gives_classes_and_no_false_crash(sandbox):
    exporter = Exporter(sandbox)
    env = {"RAY_BACKEND_LOG_LEVEL": "warning", "RAY_memory_usage_threshold": "0.9"}
    cluster = Cluster(sandbox, MINIMAL, env=env)
    pid = cluster.actor("a", "Env")["pid"]
    scrape = exporter.until(lambda s: s.all("process_info", pid=pid, group="Env"), "the actor")
    limit = scrape.value("memory_limit_bytes")
    assert scrape.value("memory_kill_threshold_bytes") == pytest.approx(0.9 * limit)
    assert "quiet_logs" in scrape.blind_spots
    cluster.run("ray.shutdown()")
    exporter.until(lambda s: not s.all("raylet_up"), "a clean stop")


@pytest.mark.parametrize(
    ("version", "setting"),
    [
        pytest.param(NEWEST, "RAY_LOG_TO_STDERR=1", marks=pytest.mark.extended),
        pytest.param(MINIMAL, "RAY_LOG_TO_STDERR=1", marks=pytest.mark.slow),
        pytest.param(NEWEST, "RAY_BACKEND_LOG_JSON=1", marks=pytest.mark.slow),
        pytest.param(NEWEST, "RAY_BACKEND_LOG_LEVEL=warning", marks=pytest.mark.slow),
    ],
)
def test_a_kill_counts_once_wherever_ray_logs_it(sandbox, version, setting):
    exporter = Exporter(sandbox)
    cluster = Cluster(sandbox, version, env=KILL_AT_ONCE | dict([setting.split("=")]))
    exporter.until(lambda s: s.all("raylet_up"), "the raylet")
    assert "low on memory" in cluster.run(BE_KILLED)
    exporter.until(lambda s: s.value("events_total", event="ray_oom_kill"), "the kill")
    scrape = exporter.scrape()
    assert scrape.value("events_total", event="ray_oom_kill") == 1
    assert scrape.value("events_total", event="worker_crash") == 0
    has_no_logs = "STDERR" in setting
    assert (
        bool(scrape.all("blind_spot_info", collector="logs", reason="raylet_log_missing"))
        == has_no_logs
    )
    assert scrape.value("collector_success", collector="logs") == (not has_no_logs)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "as_json"), [(NEWEST, "1"), (MINIMAL, "0")])
def test_json_logs_give_ids_and_a_starved_raylets_shutdown_is_a_clean_stop(
    sandbox, version, as_json
):
    exporter = Exporter(sandbox)
    cluster = Cluster(sandbox, version, env={"RAY_BACKEND_LOG_JSON": as_json})
    actor = cluster.actor("a", "Env")
    scrape = exporter.until(lambda s: s.all("process_memory_bytes", group="Env", **actor), "its id")
    assert scrape.value("memory_kill_threshold_bytes") == cluster.logged_threshold
    assert not scrape.all("blind_spot_info", collector="logs")
    cluster.run(SHUT_DOWN_A_STARVED_RAYLET)
    assert "received SIGTERM" not in (cluster.logs / "raylet.out").read_text()
    assert not exporter.scrape().all("raylet_up", node_id=cluster.node_id)
    assert not exporter.scrape().all("raylet_up")
