import signal

import pytest

from harness.cluster import Cluster
from harness.exporter import Exporter
from harness.synthetic import OVERFLOW

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_two_raylets_of_one_cluster_count_nothing_twice_and_a_restart_ends_old_series(sandbox):
    exporter = Exporter(sandbox)
    cluster = Cluster(sandbox, resources={"first": 1})
    address = cluster.run("context['gcs_address']")
    sandbox.run(
        *("ray", "start", f"--address={address}", "--num-cpus=0", '--resources={"second": 1}'),
        f"--object-store-memory={80 << 20}",
        env={"RAY_AUTH_MODE": "token"},
    )
    actors = [cluster.actor(name, "Env", resources={name: 1}) for name in ("first", "second")]
    for name in ("first", "second"):
        cluster.in_actor(name, f"print({OVERFLOW.decode()!r}, flush=True)")
    scrape = exporter.until(lambda s: s.sum("process_token_overflows_total") == 2, "both lines")
    assert {s.labels["node_id"] for s in scrape.all("raylet_up")} == {a["node_id"] for a in actors}
    for actor in actors:
        assert scrape.value("process_token_overflows_total", **actor) == 1
    assert scrape.value("group_token_overflows_total", group="Env") == 2
    assert scrape.value("group_processes", group="Env") == 2
    assert scrape.one("process_memory_bytes", role="driver").labels["pid"] == str(
        cluster.driver.pid
    )
    assert len(scrape.all("disk_available_bytes")) == len(scrape.all("memory_used_bytes")) == 1

    sandbox.kill(actors[1]["pid"])
    exporter.until(lambda s: s.value("events_total", event="worker_crash"), "the crash")
    assert exporter.scrape().value("events_total", event="worker_crash") == 1

    (second_raylet,) = set(raylet_pids(sandbox)) - {cluster.raylet_pid}
    sandbox.kill(second_raylet, signal.SIGTERM)
    exporter.until(lambda s: len(s.all("raylet_up")) == 1, "the second raylet's clean stop")
    cluster.run("ray.shutdown()")
    restarted = Cluster(sandbox)
    actor = restarted.actor("again", "Env")
    scrape = exporter.until(
        lambda s: (
            {each.labels["ray_session"] for each in s.all("group_memory_bytes", role="actor")}
            == {restarted.session}
        ),
        "the old session's series to end",
    )
    assert scrape.value("process_token_overflows_total", **actor) == 0
    assert scrape.one("raylet_up").labels["ray_session"] == restarted.session
    assert (
        scrape.value("group_token_overflows_total", ray_session=cluster.session, group="Env") == 2
    )


def raylet_pids(sandbox):
    names = sandbox.path("/proc").glob("[0-9]*/comm")
    return [int(name.parent.name) for name in names if name.read_text() == "raylet\n"]
