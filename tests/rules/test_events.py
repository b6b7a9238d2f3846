import numpy as np
import pytest

from tests.rules.nodes import RAYLET, SESSION, TARGET, Node, play

MINUTES = 45
T = Node("", MINUTES).t
RUNNER = {**SESSION, "role": "actor", "group": "TaskRunner"}


def event(name, kind, minute=10, before=np.nan):
    at = np.where(minute <= T, 60 * minute, before)
    metric = "raymem_last_event_timestamp_seconds"
    return Node(name, MINUTES).add(metric, at, scope="host", event=kind)


def raylet(name, values):
    return Node(name, MINUTES).add("raymem_raylet_up", values, **RAYLET)


def overflows(name, count):
    return Node(name, MINUTES).add("raymem_group_token_overflows_total", count // 1, **RUNNER)


def clipped(name, ratio):
    metric = "raymem_group_token_clip_ratio"
    return Node(name, MINUTES).add(metric, ratio, sequence="response", **RUNNER)


@pytest.fixture(scope="module")
def result():
    until, since = lambda m: np.where(m >= T, 1, np.nan), lambda m: np.where(m <= T, 1, np.nan)
    nodes = [
        event("ray-kill", "ray_oom_kill")
        .process("Env", 5, 60 * until(9.9))
        .process("JustGone", 6, 70 * until(9.3))
        .process("Successor", 7, 80 * since(12))
        .job()
        .info("gpu-7"),
        event("kernel-kill", "kernel_oom_kill", before=0)
        .process("Env", 5, 60 * until(9))
        .job()
        .away(9.1, 9.9)
        .away(13, 15),
        event("never", "ray_oom_kill", minute=99, before=0),
        event("crash", "worker_crash").process("Trainer", 1, 9).job(),
        event("task-crash", "worker_crash").process("task", 1, 9, role="task").job(),
        event("terminated", "worker_terminated").process("Trainer", 1, 9).job(),
        event("job-end", "worker_crash")
        .process("Trainer", 1, until(11))
        .process("task", 2, 1, role="task")
        .job(),
        event("next-job", "worker_crash")
        .process("Trainer", 1, until(10))
        .process("Trainer", 2, since(10.25))
        .job(),
        event("last-task", "worker_crash").process("task", 1, until(10), role="task").job(),
        event("crash-in-scale-down", "worker_crash").process("Trainer", 1, 9).job().away(11),
        raylet("raylet-died", 1 * (T < 10)).away(20, 21),
        raylet("raylet-stopped", until(10)),
        raylet("raylet-scaled-down", 1 * (T < 10)).away(11.5),
        overflows("overflowing", 4 * T),
        overflows("one-overflow", 1 * (T > 10)),
        overflows("rare-overflows", T / 5),
        overflows("exporter-restart", np.where(T < 10, 5000, 0)),
        overflows("overflows-at-job-end", 50 * (T > 10)).process("TaskRunner", 1, until(11)).job(),
        clipped("clipping", 0.35),
        clipped("little-clipping", 0.05),
        clipped("one-bad-step", np.where((T > 10) & (T < 18), 0.9, 0.05)),
        clipped("clipped-at-job-end", 0.9 * (T > 10)).process("TaskRunner", 1, until(11)).job(),
    ]
    read = [("RayOomKill", 24), ("RayTokenOverflowRateHigh", 20), ("RayTokenClipRatioHigh", 20)]
    read += [("RayletGone", 15), ("RayWorkerCrash", 15), ("RayKernelOomKill", 14)]
    return play("events", nodes, read)


def test_what_fires_and_nothing_else(result):
    assert sorted((e.labels["instance"], e.alert) for e in result.episodes) == [
        ("clipping", "RayTokenClipRatioHigh"),
        ("crash", "RayWorkerCrash"),
        ("kernel-kill", "RayKernelOomKill"),
        ("overflowing", "RayTokenOverflowRateHigh"),
        ("ray-kill", "RayOomKill"),
        ("raylet-died", "RayletGone"),
        ("task-crash", "RayWorkerCrash"),
    ]


def test_a_kill_fires_at_once_and_resolves(result):
    for name, alert in (("ray-kill", "RayOomKill"), ("kernel-kill", "RayKernelOomKill")):
        episode = result.only(name, alert)
        assert (episode.first, episode.last) == (10, 24.5)
        assert episode.labels == {**TARGET, "instance": name, "scope": "host"}


def test_a_kill_names_who_held_the_memory_before_it(result):
    assert result.says("ray-kill", "RayOomKill", 24) == (
        "Ray killed a worker on gpu-7 because memory ran out. The victim is often a bystander. "
        "Before the kill, the largest process was Env (pid 5, actor 3f2a0000) with 60GiB."
    )
    assert "was Env (pid 5" in result.says("kernel-kill", "RayKernelOomKill", 14)


def test_a_kills_link_shows_the_hours_before_it(result):
    link = result.says("ray-kill", "RayOomKill", 24, "dashboard_url")
    assert link.endswith(f"&from={(600 - 3 * 3600) * 1000}&to={660 * 1000}")


def gpu_errors(name, **minutes):
    """The minutes of the last errors, by their label `caught`. One is unknown for a minute."""
    node, last = Node(name, MINUTES), np.full_like(T, np.nan, float)
    for caught, minute in minutes.items():
        at, labels = np.where(minute <= T, 60 * minute, np.nan), {"scope": "host", "caught": caught}
        words = {"gpu": "2", "caller": f"Trainer.{caught} (pid 7)", "hint": "It is too large."}
        last = np.fmax(last, at)
        at = np.where((caught == "unknown") & (minute + 1 <= T), np.nan, at)
        node.add("raymem_last_gpu_error_timestamp_seconds", at, **labels)
        node.add("raymem_last_gpu_error_request_bytes", 0 * at + 2**31, **labels, **words)
    return node.add("raymem_last_event_timestamp_seconds", last, scope="host", event="gpu_oom")


def test_a_gpu_error_is_critical_unless_the_job_caught_every_recent_one():
    nodes = [
        gpu_errors("caught", true=10),
        gpu_errors("then-fatal", true=10, false=12),
        gpu_errors("then-caught", false=10, true=12),
        gpu_errors("at-once", false=10, true=10),
        gpu_errors("ended", false=10).away(11),
        event("older-exporter", "gpu_oom"),
        gpu_errors("by-caller", unknown=10, true=11),
        gpu_errors("pod-died", unknown=10).away(10.5),
        gpu_errors("search-then-pod-died", true=10, unknown=12).away(12.5),
    ]
    result = play("events", nodes, [("RayGpuOutOfMemory", 20)])
    assert sorted((e.labels["instance"], e.first, e.last, e.severity) for e in result.episodes) == [
        ("at-once", 10, 24.5, "critical"),
        ("by-caller", 11, 25.5, "info"),
        ("caught", 10, 24.5, "info"),
        ("ended", 10, 24.5, "critical"),
        ("older-exporter", 10, 24.5, "critical"),
        ("pod-died", 10.5, 24.5, "critical"),
        ("search-then-pod-died", 10, 11.5, "info"),
        ("search-then-pod-died", 12.5, 26.5, "critical"),
        ("then-caught", 10, 24.5, "critical"),
        ("then-caught", 25, 26.5, "info"),
        ("then-fatal", 10, 11.5, "info"),
        ("then-fatal", 12, 26.5, "critical"),
    ]
    request = "(pid 7) asked GPU 2 for 2GiB. It is too large."
    for name, rest in {
        "caught": f", and the job caught the error. Trainer.true {request}",
        "then-caught": f". Trainer.false {request}",
        "ended": f". Trainer.false {request}",
        "pod-died": f". Trainer.unknown {request}",
        "older-exporter": ". `ray-memory-exporter status` on that node says more.",
    }.items():
        said = result.says(name, "RayGpuOutOfMemory", 20)
        assert said == f"An allocation failed on a GPU of {name}{rest}"


@pytest.mark.parametrize(
    ("name", "alert", "minute", "start"),
    [
        ("kernel-kill", "RayKernelOomKill", 14, "The kernel killed a process on kernel-kill "),
        ("crash", "RayWorkerCrash", 15, "A Ray worker on crash died unexpectedly"),
        ("raylet-died", "RayletGone", 15, "The raylet of node 01234567... on raylet-died "),
        ("overflowing", "RayTokenOverflowRateHigh", 20, "TaskRunner on overflowing logs 4.0 token"),
        ("clipping", "RayTokenClipRatioHigh", 20, "TaskRunner on clipping cuts at least 35% of"),
    ],
)
def test_messages(result, name, alert, minute, start):
    assert result.says(name, alert, minute).startswith(start)
