"""Deaths on real Ray. The kill of a bystander is in tests/test_end_to_end.py."""

import json
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.exporter import COMMAND, MIB, Exporter
from harness.sandbox import wait_for

SECRET = "hunter2-is-no-label"


@pytest.mark.ray
@pytest.mark.extended
def test_a_sigkill_is_recorded_and_a_normal_end_is_not(sandbox):
    folder = sandbox.dir / ".local/state/ray-memory-exporter/incidents"
    exporter = Exporter(sandbox)
    cluster = Cluster(sandbox, env={"API_KEY": SECRET}, namespace=SECRET)
    pid = cluster.actor("grown", "Evaluator")["pid"]
    cluster.actor("peer", "Peer")
    cluster.actor("released", "Peer")
    cluster.run("ray.kill(released)")
    exporter.until(lambda scrape: scrape.all("process_memory_bytes", pid=pid), "the actor")
    for _ in range(6):
        cluster.run("ray.get(grown.grow.remote(50))")
        last_size = exporter.scrape().value("process_memory_bytes", pid=pid)
    assert not folder.exists()

    sandbox.kill(pid)
    path = wait_for(lambda: next(folder.glob("incident*"), None), "an incident, with no scrape")
    incident = json.loads(path.read_text())
    (victim,) = incident["victims"]
    assert (victim["pid"], victim["group"]) == (pid, "Evaluator")
    assert victim["memory_bytes"] == pytest.approx(last_size, rel=0.02)
    assert 200 * MIB < victim["growth"]["bytes"] < last_size
    assert incident["kernel_kill_counter"] == "did_not_move"
    assert SECRET not in path.read_text()
    told = sandbox.run(*COMMAND, "explain", path)
    assert f"Evaluator (pid {pid}, " in told
    assert "The kernel's kill counter did not move." in told
    assert f"Incident: {incident['verdict']}\n" in exporter.process.output

    cluster.run("busy = peer.step.remote(600)\nray.shutdown()")
    exporter.until(lambda scrape: not scrape.all("raylet_up"), "a clean stop")
    (listed,) = exporter.report()["incidents"]
    assert (Path(listed["file"]), listed["verdict"]) == (path, incident["verdict"])
