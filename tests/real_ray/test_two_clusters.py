"""All five signals on two real clusters that share a node."""

import json
import os
import subprocess
import time
from types import SimpleNamespace

import pytest

from harness.cluster import MINIMAL, NEWEST, Cluster
from harness.exporter import MIB, PATIENT_COMMAND, Exporter
from harness.install import installed_from
from harness.nvml import GIB, Device, NvmlStandIn
from harness.prometheus import Prometheus
from harness.sandbox import Sandbox, wait_for
from harness.synthetic import OVERFLOW
from harness.tools import program

pytestmark = pytest.mark.ray

BUSY = """
import threading
def keep_busy():
    while True:
        ray.get([each.step.remote(0.2) for each in (a0, a1, a2, a3)])
        ray.get([each.reset.remote(0.2) for each in (a0, a1, a2, a3)])
threading.Thread(target=keep_busy, daemon=True).start()
"""
WARN = f"sys.stderr.write({OVERFLOW.decode()!r}); sys.stderr.flush()"
# Ray reports its store and its objects every ten seconds otherwise.
OFTEN = {"RAY_metrics_report_interval_ms": 1000, "RAY_debug_dump_period_milliseconds": 1000}
# The first cluster's version, the second's, and what the exporter is installed from.
NODES = [
    (NEWEST, MINIMAL, "checkout"),
    pytest.param((NEWEST, NEWEST, "wheel"), marks=pytest.mark.slow),
    pytest.param((MINIMAL, MINIMAL, "git"), marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=NODES, ids="-".join)
def node(request):
    version, second_version, source = request.param
    with Sandbox() as sandbox:
        if source == "checkout":
            command = PATIENT_COMMAND
            sandbox.env |= OFTEN
        else:
            command = [installed_from(source)]
        first = Cluster(sandbox, version, env={"RAY_memory_usage_threshold": "0.97"})
        actors = {first: [first.actor(f"a{n}", "Env") for n in range(4)]}
        first.in_actor("a0", WARN)  # history
        gpus = NvmlStandIn(sandbox.dir)
        exporter = Exporter(sandbox, env=gpus.env, command=command)
        alone = exporter.until(lambda s: len(s.all("process_info", role="actor")) == 4, "actors")

        small_disk = sandbox.dir / "small-disk"
        small_disk.mkdir()
        sandbox.run("mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", small_disk)
        spilling = {"type": "filesystem", "params": {"directory_path": str(small_disk)}}
        second = Cluster(
            sandbox,
            second_version,
            env={"RAY_memory_usage_threshold": "0.99"},
            _system_config={
                "memory_usage_threshold": 0.93,
                "local_fs_capacity_threshold": 0.9,
                "object_spilling_config": json.dumps(spilling),
            },
        )
        actors[second] = [second.actor(f"a{n}", "Env") for n in range(4)]
        for cluster in actors:
            cluster.run(BUSY)
        exporter.until(lambda s: len(s.all("process_info", role="actor")) == 8, "eight actors")
        yield SimpleNamespace(**locals())


def test_each_actor_has_its_own_identity_and_only_the_leakers_grow(node):
    before = node.exporter.scrape()
    for cluster in node.actors:
        cluster.run("ray.get(a1.grow.remote(300))")
    scrapes = [node.exporter.scrape() for _ in range(5)]
    for cluster, actors in node.actors.items():
        for number, actor in enumerate(actors):
            start = before.one("process_memory_bytes", pid=actor["pid"])
            assert start.labels == {
                "scope": "host",
                "ray_session": cluster.session,
                "role": "actor",
                "group": "Env",
                "node_id": actor["node_id"],
                "pid": str(actor["pid"]),
                "actor_id": actor["actor_id"],
            }
            for scrape in scrapes:
                growth = scrape.value("process_memory_bytes", **start.labels) - start.value
                assert growth == pytest.approx(300 * MIB * (number == 1), abs=15 * MIB)


def test_a_driver_holds_only_its_own_memory_and_the_groups_add_up(node):
    scrape = node.exporter.scrape()
    for cluster in node.actors:
        status = node.sandbox.path(f"/proc/{cluster.driver.pid}/status").read_text()
        own = int(status.split("RssAnon:")[1].split()[0]) << 10
        labels = {"role": "driver", "group": "ray_driver.py", "pid": cluster.driver.pid}
        assert scrape.value("process_memory_bytes", **labels) == pytest.approx(own, rel=0.05)
        system = scrape.all("group_memory_bytes", role="system", ray_session=cluster.session)
        assert {"raylet", "gcs_server", "log_monitor"} <= {s.labels["group"] for s in system}
    assert scrape.sum("group_memory_bytes") == pytest.approx(
        scrape.value("memory_used_bytes"), 0.02
    )


def test_the_kill_threshold_is_the_lowest_that_a_raylet_logged(node):
    by_variable, by_config = node.first.logged_threshold, node.second.logged_threshold
    limit = node.alone.value("memory_limit_bytes")
    assert (by_variable / limit, by_config / limit) == pytest.approx((0.97, 0.93))
    assert node.alone.value("memory_kill_threshold_bytes") == by_variable
    assert node.exporter.scrape().value("memory_kill_threshold_bytes") == by_config


def test_overflows_count_once_each_and_history_does_not_count(node):
    assert node.exporter.scrape().value("events_total", event="token_overflow") == 0
    for name in ("a0", "a1", "a2"):
        node.first.in_actor(name, f"for _ in range(25): {WARN}")
    node.first.in_actor(
        "a3", "print('step:8 - response_length/clip_ratio:0.250 - prompt_length/clip_ratio:0.000')"
    )
    wait_for(lambda: "Token overflow" in node.first.driver.output, "Ray to copy them to the driver")
    scrape = node.exporter.until(lambda s: s.all("group_token_clip_ratio"), "the step line")
    counts = [
        scrape.value("process_token_overflows_total", pid=actor["pid"])
        for actor in node.actors[node.first]
    ]
    assert counts == [25, 25, 25, 0]
    group = {"group": "Env", "ray_session": node.first.session}
    assert scrape.value("group_token_overflows_total", **group) == 75
    assert scrape.sum("group_token_overflows_total") == 75
    assert scrape.value("events_total", event="token_overflow") == 75
    assert scrape.value("group_token_clip_ratio", **group, sequence="response") == 0.25
    assert scrape.value("group_token_clip_ratio", **group, sequence="prompt") == 0


def test_gpu_memory_is_exact_and_adds_up_to_each_device(node):
    one, two = (actors[2]["pid"] for actors in node.actors.values())
    node.gpus.set(
        Device("GPU-a", 41 * GIB, {one: 40 * GIB + 1}),
        Device("GPU-b", 9 * GIB, {two: 3 * GIB + 5, 4_000_000: 2 * GIB}),
    )
    scrape = node.exporter.until(lambda s: s.all("gpu_memory_used_bytes"), "the GPUs")
    by_process = {
        (int(s.labels["pid"]), s.labels["gpu"], s.labels["uuid"]): s.value
        for s in scrape.all("process_gpu_memory_bytes")
    }
    assert by_process == {(one, "0", "GPU-a"): 40 * GIB + 1, (two, "1", "GPU-b"): 3 * GIB + 5}
    for gpu, used in enumerate((41 * GIB, 9 * GIB)):
        assert scrape.value("gpu_memory_used_bytes", gpu=gpu) == used
        assert scrape.value("gpu_memory_capacity_bytes", gpu=gpu) == 80 * GIB
        assert scrape.sum("group_gpu_memory_bytes", gpu=gpu) == used


def test_spilled_objects_belong_to_their_owner_and_not_to_a_reader(node):
    cluster = node.first
    owner, reader = (actor["pid"] for actor in node.actors[cluster][2:])
    cluster.in_actor("a2", "held += [ray.put(b'x' * (40 * MIB)) for _ in range(6)]")
    cluster.run(
        "ray.get(a3.run.remote('[len(ray.get(r)) for r in refs]', refs=a2.run.remote('held')))"
    )

    def spill_is_settled(scrape):
        files = cluster.session_dir.glob("ray_spilled_objects*/*")
        on_disk = sum(file.stat().st_size for file in files)
        # The store has room for two of the six, which Ray may or may not spill as well.
        return scrape.value("spill_bytes", node_id=cluster.node_id) == on_disk >= 160 * MIB

    scrape = node.exporter.until(spill_is_settled, "the spill files' sizes")
    assert scrape.value("object_store_capacity_bytes", node_id=cluster.node_id) == 100 * MIB
    store = scrape.value("group_memory_bytes", role="object_store", ray_session=cluster.session)
    assert 80 * MIB <= store <= 101 * MIB
    if node.version == MINIMAL:
        assert not scrape.all("process_object_store_bytes")
        assert "ray[default]" in node.exporter.status()
        return

    def owned(scrape, pid, **location):
        return scrape.sum("process_object_store_bytes", pid=pid, **location) / MIB

    scrape = node.exporter.until(
        lambda s: owned(s, owner, location="spilled") > 159 and abs(owned(s, owner) - 240) < 0.1,
        "all six under their owner",
    )
    assert owned(scrape, reader) == 0
    token = (node.sandbox.dir / ".ray/auth_token").read_text().strip()
    assert token not in scrape.text + node.exporter.process.output + node.exporter.status()


def test_the_store_shows_what_is_put_into_it(node):
    node.second.in_actor("a2", "held.append(ray.put(b'x' * (30 * MIB)))")
    node.exporter.until(
        lambda s: (
            s.get("object_store_used_bytes", node_id=node.second.node_id)
            == pytest.approx(30 * MIB, rel=0.01)
        ),
        "30 MiB in the store",
    )


def test_a_disk_warning_counts_once_and_the_figures_are_those_of_statvfs(node):
    filler = node.sandbox.path(node.small_disk / "filler")
    filler.write_bytes(bytes(96 * MIB))
    try:
        scrape = node.exporter.until(
            lambda s: s.value("events_total", event="disk_full_warning"), "the warning"
        )
        truth = os.statvfs(filler)
    finally:
        filler.unlink()
    device = scrape.one("disk_info", path=node.small_disk, purpose="spill").labels["device"]
    assert scrape.value("disk_available_bytes", device=device) == truth.f_bavail * truth.f_frsize
    assert scrape.value("disk_capacity_bytes", device=device) == truth.f_blocks * truth.f_frsize
    assert scrape.value("disk_threshold_ratio", device=device) == 0.9
    logs = scrape.one("disk_info", path=node.first.logs).labels["device"]
    assert [s.value("disk_threshold_ratio", device=logs) for s in (node.alone, scrape)] == [
        0.95,
        0.9,
    ]

    def logged():
        return sum((c.logs / "raylet.err").read_text().count("% full") for c in node.actors)

    node.exporter.until(
        lambda s: s.value("events_total", event="disk_full_warning") == logged(), "each once"
    )


def test_a_sigkill_is_one_worker_crash_and_ray_kill_is_none(node):
    victim = node.first.actor("victim", "Victim")
    node.first.actor("dismissed", "Victim")
    node.first.run("ray.kill(dismissed)")
    node.sandbox.kill(victim["pid"])
    node.exporter.until(lambda s: s.value("events_total", event="worker_crash"), "the crash")
    scrape = node.exporter.until(lambda s: not s.all("process_info", group="Victim"), "their end")
    assert scrape.value("events_total", event="worker_crash") == 1
    assert scrape.value("events_total", event="ray_oom_kill") == 0
    when = scrape.value("last_event_timestamp_seconds", event="worker_crash")
    assert when == pytest.approx(time.time(), abs=60)


def test_promtool_finds_no_fault_in_the_scrape(node):
    text = node.exporter.scrape().text
    lint = subprocess.run(
        [program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert (lint.returncode, lint.stdout + lint.stderr) == (0, "")


@pytest.mark.slow
def test_prometheus_scrapes_it(node):
    prometheus = Prometheus(node.sandbox, [f"127.0.0.1:{node.exporter.port}"])
    query = 'count by (ray_session) (raymem_process_memory_bytes{group="Env"})'
    counts = wait_for(lambda: prometheus.query(query), "a scrape")
    prometheus.process.kill()
    assert [count for _, count in counts] == [4, 4]


def test_status_lists_the_largest_first(node):
    command = *node.command, "status"
    report = json.loads(node.sandbox.run(*command, "--json"))
    sizes = [process["memory_bytes"] for process in report["processes"]]
    assert sizes == sorted(sizes, reverse=True)
    actors = {actor["pid"] for actors in node.actors.values() for actor in actors}
    assert actors <= {process["pid"] for process in report["processes"]}
    rows = [row.split() for row in node.sandbox.run(*command).splitlines() if " actor " in row]
    largest = next(each for each in report["processes"] if each["role"] == "actor")
    assert {str(largest["pid"]), "Env", largest["actor_id"][:8]} <= {*rows[0], *rows[1]}


def test_a_clean_stop_leaves_no_series_and_a_vanished_raylet_reads_0(node):
    node.first.run("ray.shutdown()")
    node.sandbox.kill(node.second.raylet_pid)
    scrape = node.exporter.until(
        lambda s: [up.value for up in s.all("raylet_up")] == [0], "one raylet, down"
    )
    assert scrape.one("raylet_up").labels["node_id"] == node.second.node_id
    node.exporter.until(
        lambda s: not s.all("process_memory_bytes", ray_session=node.first.session),
        "its workers' end",
    )
    assert not scrape.all("object_store_used_bytes") + scrape.all("disk_available_bytes")
    assert scrape.value("memory_kill_threshold_bytes") == int(
        0.95 * scrape.value("memory_limit_bytes")
    )
    assert node.exporter.scrape().sum("collector_success") == 8
