"""Each test is one promtool run over several nodes of 100 GiB, so that no worker repeats one."""

import numpy as np

from ray_memory_exporter.rules import render
from ray_memory_exporter.rules.thresholds import DEMO, Thresholds
from tests.rules.harness import GIB, HOSTILE, RAYLET, SESSION, TARGET, Node, play, process_labels

PROCESS, GROUP, RUNNING_OUT = "RayProcessMemoryLeak", "RayGroupMemoryLeak", "RayMemoryRunningOut"


def leaking(name, minutes, group="Env", role="actor", **options):
    """pid 2 leaks 12 GiB an hour from the start, beside a healthy peer and a trainer."""
    n = Node(name, minutes, **options)
    n.process("Trainer", 9, 25 * n.ramp(-0.1, 3), role=role).process(group, 1, 8, role=role)
    return n.process(group, 2, 3 + n.t / 5, role=role)


def test_a_leak_is_one_alert_that_names_its_process():
    named = leaking("named", 75, HOSTILE).job().info("gpu-7")
    named.add("raymem_process_info", 1, actor_name="<!channel>", **process_labels(HOSTILE, 2))
    named.add("raymem_process_children_memory_bytes", 9 * GIB, **process_labels(HOSTILE, 2))
    gaps = leaking("gaps", 75).job().away(20, 22).away(50, 62)
    gaps.absent[::7] = True
    killed = Node("killed", 75)
    killed.process("Env", 2, (3 + killed.t / 2) * killed.between(0, 50)).job(besides=20)
    nodes = [
        named,
        gaps,
        killed,
        leaking("bare", 75, target={}).job(),
        leaking("tasks", 75, "task", role="task").job(),
        leaking("scaled-down", 75).job().away(50),
        leaking("ends-before-it-shows", 75).job().away(30),
    ]
    result = play("leaks", nodes, [(PROCESS, 45), (PROCESS, 53)])

    for name in ("named", "gaps", "bare", "tasks", "killed", "scaled-down"):
        (episode,) = result.of(name)
        assert (episode.alert, episode.labels["pid"]) == (PROCESS, "2")
        assert episode.first <= 40
        assert episode.last == 75 or (name in ("killed", "scaled-down") and episode.last <= 66)
    assert not result.of("ends-before-it-shows")
    assert result.only("named", PROCESS).labels == {
        **TARGET,
        "instance": "named",
        **process_labels(HOSTILE, 2),
    }
    assert result.says("named", PROCESS, 45) == (
        f"{HOSTILE} (pid 2, actor 3f2a0000...) on gpu-7 holds 12 GiB and grows 12 GiB an hour. "
        "Ray will start killing in about 4 h. Its child processes hold 9.0 GiB of that. "
        "Its name is <!channel>."
    )
    assert result.says("named", PROCESS, 45, "dashboard_url").endswith(
        "&var-group=A%22b%5Cc%7Bd%7D%60e%60%25s&var-pid=2"
    )
    assert result.says("gaps", PROCESS, 53).startswith(
        "Env (pid 2, actor 3f2a0000...) on gaps holds 13 GiB and grows 12 GiB an hour."
    )


def test_growth_without_a_single_culprit_names_the_group():
    def growing(name, **labels):
        n = Node(name, 125)
        return n.add("raymem_group_memory_bytes", (2 + n.t / 5) * GIB, **labels).memory(
            30 + n.t / 5
        )

    def store(name, capacity):
        n = growing(name, **SESSION, role="object_store", group="object_store")
        return n.add("raymem_object_store_capacity_bytes", capacity * GIB, **RAYLET)

    def pod(name, limit):
        n = growing(name, scope="host", role="other", group="pod:1/ray")
        return n.memory(2 + n.t / 5, limit=limit, scope="pod:1/ray")

    spread, unreleased = Node("spread", 125), Node("unreleased", 125)
    for pid in range(4):
        spread.process("Worker", pid, 5 + spread.t / 20)
    for pid in range(25):
        unreleased.process("Sandbox", pid, 1.5 * unreleased.between(5 * pid))
    nodes = [
        spread.job(),
        unreleased.job(besides=20),
        growing("kernel", scope="host", role="unattributed", group="unattributed"),
        store("small-store", 30),
        store("oversized-store", 90),
        pod("limited-pod", 60),
        pod("overcommitted-pod", 99),
    ]
    result = play("leaks", nodes, [(GROUP, 125)], every=60)

    assert result.fired(GROUP) == {
        "spread",
        "unreleased",
        "kernel",
        "oversized-store",
        "overcommitted-pod",
    }
    assert not result.fired(PROCESS)
    (episode,) = result.of("spread")
    assert episode.labels == {
        **TARGET,
        "instance": "spread",
        **SESSION,
        "role": "actor",
        "group": "Worker",
    }
    assert result.says("spread", GROUP, 125) == (
        "Worker on spread holds 45 GiB and grows 12 GiB an hour. Ray will start killing in about "
        "4 h. No single one of its 4 processes stands out."
    )
    assert result.says("unreleased", GROUP, 125).endswith(
        "It has 12 more of them than 1 h ago: are they ever released?"
    )
    assert result.says("kernel", GROUP, 125).startswith("Something outside every visible process")


def test_runaways_and_growing_peaks():
    def one(name, grow):
        n = Node(name, 80)
        return n.process("Trainer", 1, 25).process("Env", 2, np.minimum(5 + grow(n), 71)).job()

    two = Node("two", 80).process("Env", 1, 20)
    for pid in (2, 3):
        two.process("Env", pid, (0.2 + 38 * two.ramp(60, 72)) * two.between(59))
    nodes = [
        two.job(),
        one("runaway", lambda n: 66 * n.ramp(50, 70)),
        one("early", lambda n: 66 * n.ramp(8, 20)).away(20.25),
        one("surge", lambda n: 66 * n.ramp(70, 71.5)),
        one("peaks", lambda n: (n.t % 4 > 2) * 0.6 * n.t),
    ]
    result = play("leaks", nodes, [(RUNNING_OUT, 18), (RUNNING_OUT, 79), (PROCESS, 70)])

    assert [(e.alert, e.labels["pid"]) for e in result.of("two")] == [
        (PROCESS, "2"),
        (PROCESS, "3"),
    ]
    both = [
        a["description"] for a in result.annotations[PROCESS, 70 * 60] if "two" in a["runbook_url"]
    ]
    assert [text.endswith("killing in about 2 min.") for text in both] == [True, True]
    for name, alert, latest in (
        ("runaway", PROCESS, 65),
        ("early", RUNNING_OUT, 17),
        ("surge", RUNNING_OUT, 71),
        ("peaks", RUNNING_OUT, 75),
    ):
        (episode,) = result.of(name)
        assert episode.alert == alert and episode.first <= latest
    assert result.only("peaks", RUNNING_OUT).labels == {
        **TARGET,
        "instance": "peaks",
        "scope": "host",
    }
    assert result.says("early", RUNNING_OUT, 18).startswith(
        "Memory on early climbs 5.5 GiB a minute. Ray will start killing in about 2 min. "
        "Env (pid 2, actor 3f2a0000...) grew most, by 28 GiB in 5 min."
    )
    assert result.says("peaks", RUNNING_OUT, 79).startswith("Memory on peaks peaks 36 GiB higher")


def test_healthy_jobs_are_silent():
    def loading(n, start, gib, first_pid):
        for pid, (group, share) in enumerate(
            (("W", 0.375), ("W", 0.375), ("LLM", 0.25)), first_pid
        ):
            n.process(group, pid, share * gib * n.ramp(start - 0.1, start + 18) * n.between(start))
        return n

    def one(name, grow):
        n = Node(name, 90)
        return n.process("Trainer", 1, 40).process("Env", 2, 5 + grow(n)).job()

    churn = Node("churn", 90).process("Trainer", 1, 40)
    for pid in range(2, 42):
        start = pid // 4 * 9
        churn.process(
            "Env", pid, 8 * churn.ramp(start - 1, start + 8) * churn.between(start, start + 8)
        )
    nodes = [
        loading(Node("load", 90), 0, 85, 1).job(),
        loading(loading(Node("second-job", 90), 0, 30, 1), 50, 50, 11).job(),
        one("validation", lambda n: 20 * n.ramp(50, 65) * (n.t < 66)),
        one("step", lambda n: 20 * n.ramp(50, 50.5)),
        one("checkpoints", lambda n: 42 * (n.t % 20 > 18)),
        one("sawtooth", lambda n: 40 * (n.t % 5) / 5),
        one("tiny-growth", lambda n: n.t / 600),
        churn.job(),
    ]
    assert play("leaks", nodes).episodes == []


def test_what_the_rules_remember():
    """On windows a quarter as long, so that several cycles fit in a short run."""

    def teeth(name, height, pids):
        """Three ramps of 16 minutes, each in the process with that pid."""
        n = Node(name, 48, step=10)
        for pid in set(pids):
            alive = np.where(np.array(pids)[(n.t // 16).astype(int).clip(max=2)] == pid, 1, np.nan)
            n.process("Env", pid, (5 + height * (n.t % 16) / 16) * alive)
        return n

    paused = Node("paused", 48, step=10)
    paused.process("Env", 0, 5 + 20 * paused.ramp(0, 14) + 20 * paused.ramp(30, 48)).job(besides=25)
    freed = Node("freed", 48, step=10)
    freed.process("Env", 0, 5 + 20 * freed.ramp(0, 14) * (freed.t < 14)).job(besides=25)
    nodes = [
        teeth("long-steps", 30, [0, 0, 0]).job(besides=25),
        teeth("restarted-job", 30, [0, 1, 2]).job(besides=25),
        teeth("killed-and-restarted-actor", 66, [0, 1, 2]).process("Driver", 9, 1).job(besides=25),
        paused,
        freed,
    ]
    text = render(Thresholds(leak_normal_climb_seconds=300, scrape_gap_seconds=60))
    result = play("leaks", nodes, every=10, text=text)

    def named(name):
        return [e.labels["pid"] for e in result.of(name, PROCESS)]

    assert named("long-steps") == ["0"], "only the first tooth looks like a leak"
    assert named("restarted-job") == named("killed-and-restarted-actor") == ["0", "1", "2"]
    assert result.only("paused", PROCESS).last == 48
    assert result.only("freed", PROCESS).last < 23


def test_the_demo_names_its_leak_within_90_seconds():
    nodes = []
    for minutes in (4, 6):
        n = Node(f"killed-after-{minutes}", 2, step=1)
        stale = n.t * 60 // 2 / 30  # the exporter's figures can be two seconds old
        for pid in (1, 2):
            n.process("Env", pid, 0.02 + 0.2 * n.ramp(0, 0.1))
        n.process("Env", 3, 0.02 + 0.2 * n.ramp(0, 0.1) + 2 * stale / minutes)
        nodes.append(n.job(besides=3, limit=24, threshold=5.66 / 24))
    result = play("leaks", nodes, every=1, text=render(DEMO))
    for node in nodes:
        (episode,) = result.of(node.name)
        assert episode.labels["pid"] == "3" and episode.first <= 1.5 and episode.last == 2
