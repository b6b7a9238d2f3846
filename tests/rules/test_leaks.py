"""The rules that pass the exporter's warnings on. The forecast has tests of its own."""

from dataclasses import replace

import numpy as np
import pytest

from ray_memory_exporter.rules.thresholds import DEFAULTS
from tests.rules.nodes import GIB, HOSTILE, SESSION, Node, play, process_labels

PROCESS, GROUP, RUNNING_OUT = "RayProcessMemoryLeak", "RayGroupMemoryLeak", "RayMemoryRunningOut"
HOUR = 60  # minutes


def leaking(name, first=10, last=40, ends=260, minutes=60, step=15, group="Env", **figures):
    node = Node(name, minutes, step).forecast().memory(50)
    return node.warning(
        PROCESS, process_labels(group, 2), node.between(first, last), ends, **figures
    )


def spans(result, name):
    return [(episode.first, episode.last) for episode in result.of(name)]


@pytest.mark.parametrize("step", [15, 60])
def test_the_alert_follows_the_warning_and_nothing_else(step):
    flaky = leaking("flaky", step=step)
    flaky.absent[3::7] = True
    two = leaking("two", step=step)
    two.warning(PROCESS, process_labels("Env", 3), two.between(10, 20), 260)
    nodes = [
        leaking("steady", step=step),
        leaking("restarted", step=step).away(20, 23),
        leaking("missed-just-after-its-end", step=step).away(42, 44),
        leaking("overdue", step=step, ends=20),
        leaking("scaled-down", step=step).away(30),
        flaky,
        two,
    ]
    result = play("leaks", nodes, every=step)
    for name in ("steady", "restarted", "missed-just-after-its-end", "overdue"):
        assert spans(result, name) == [(10, 40)]
    assert spans(result, "flaky") == [pytest.approx((10, 40), abs=1)]
    assert spans(result, "scaled-down") == [pytest.approx((10, 34), abs=1)]
    assert spans(result, "two") == [(10, 40), (10, 20)]


def test_the_messages_give_the_exporters_figures():
    own = process_labels(HOSTILE, 2)
    named = leaking("named", group=HOSTILE).process(HOSTILE, 2, 12).info("gpu-7")
    named.add("raymem_process_info", 1, actor_name="<!channel>", **own)
    named.add("raymem_process_children_memory_bytes", 9 * GIB, **own)

    spread = Node("spread", 60).forecast()
    workers = {**SESSION, "role": "actor", "group": "Worker"}
    spread.warning(GROUP, workers, 1, ends=4 * 24 * HOUR, gib=45)
    spread.add("raymem_group_processes", 4 + spread.t // 5, **workers)
    kernel = Node("kernel", 60).forecast()
    kernel.warning(GROUP, {"scope": "host", "role": "unattributed", "group": "unattributed"}, 1, 0)

    surge = Node("surge", 60).forecast().process("Env", 2, 60).process("Trainer", 1, 25)
    surge.warning(RUNNING_OUT, {"scope": "host"}, 1, ends=22, per_hour=330)
    surge.add("raymem_warning_suspect_info", 1, alertname=RUNNING_OUT, **process_labels("Env", 2))

    nodes = [named, leaking("unscraped").away(19, 21), spread, kernel, surge]
    result = play("leaks", nodes, [(PROCESS, 20), (GROUP, 20), (GROUP, 60), (RUNNING_OUT, 20)])
    assert result.says("named", PROCESS, 20) == (
        f"{HOSTILE} (pid 2, actor 3f2a0000...) on gpu-7 holds 12 GiB and grows 12 GiB an hour. "
        "Ray will start killing in about 4.0 h. Its child processes hold 9.0 GiB of that. "
        "Its name is <!channel>."
    )
    assert result.says("named", PROCESS, 20, "dashboard_url").endswith(
        "&var-group=A%22b%5Cc%7Bd%7D%60e%60%25s&var-pid=2"
    )
    assert result.says("unscraped", PROCESS, 20) == (
        "Env (pid 2, actor 3f2a0000...) on unscraped holds 12 GiB and grows 12 GiB an hour. "
        "Ray will start killing in about 4.0 h."
    )
    assert result.says("spread", GROUP, 20) == (
        "Worker on spread holds 45 GiB and grows 12 GiB an hour. Ray will start killing in about "
        "4.0 days. No single one of its 8 processes stands out."
    )
    assert result.says("kernel", GROUP, 20) == (
        "Something outside every visible process (the kernel, tmpfs or another tenant) on kernel "
        "holds 12 GiB and grows 12 GiB an hour. Ray will start killing in under a minute."
    )
    assert result.says("surge", RUNNING_OUT, 20) == (
        "Memory on surge climbs 5.5 GiB a minute. Ray will start killing in about 2 min. "
        "Env (pid 2, actor 3f2a0000...) grew most. "
        "The largest process is Env (pid 2, actor 3f2a0000...) with 60 GiB."
    )


def with_thresholds(nodes, read=(), **thresholds):
    changed = replace(DEFAULTS, **thresholds)
    assert not changed.for_exporter()
    return play("leaks", nodes, read, every=nodes[0].step, thresholds=changed)


def test_a_nearer_horizon_holds_back_a_distant_death_without_flapping():
    t = Node("", 60, 60).t
    nodes = [
        leaking("distant", step=60, ends=5 * HOUR),
        leaking("approaching", step=60, ends=HOUR + 24.5),
        leaking("hovering", step=60, ends=t + np.where(t % 4 == 2, 59, 61)),
    ]
    result = with_thresholds(nodes, leak_horizon_seconds=3600)
    assert [spans(result, node.name) for node in nodes] == [[], [(25, 40)], [(10, 40)]]


def test_a_longer_normal_climb_spares_a_load_but_not_a_runaway():
    nodes = [
        leaking("load", step=60, last=25),
        leaking("leak", step=60),
        leaking("runaway", step=60, last=24, ends=25),
    ]
    result = with_thresholds(nodes, leak_normal_climb_seconds=1800)
    assert [spans(result, node.name) for node in nodes] == [[], [(31, 40)], [(17, 24)]]


def test_a_larger_least_rise_waits_for_three_such_rises():
    result = with_thresholds([leaking("leak", step=60)], leak_least_rise_ratio=0.0199)
    assert spans(result, "leak") == [(30, 40)]


def test_a_longer_hold_outlasts_a_pause_until_the_memory_is_freed():
    def paused(name, gib):
        node = leaking(name, minutes=8 * HOUR, step=120)
        return node.process("Env", 2, np.where(node.t < 51, 12, gib))

    nodes = [paused("paused", 12), paused("freed", 3), paused("ended", np.nan)]
    result = with_thresholds(nodes, [(PROCESS, 100)], leak_hold_seconds=7 * 3600)
    assert spans(result, "paused") == [pytest.approx((10, 40 + 7 * HOUR), abs=2)]
    assert spans(result, "freed") == [(10, 50)]
    assert spans(result, "ended") == [(10, 54)]
    assert result.says("paused", PROCESS, 100).endswith("12 GiB and has stopped growing for now.")


def test_a_longer_resolve_time_keeps_the_alert():
    result = with_thresholds([leaking("leak", step=60, last=20)], resolve_seconds=1800)
    assert spans(result, "leak") == [pytest.approx((10, 50), abs=1)]
