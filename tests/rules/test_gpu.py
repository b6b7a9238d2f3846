import numpy as np
import pytest

from tests.rules.nodes import GIB, TARGET, Node, play, process_name

HIGH = "RayGpuMemoryHigh"
GPU = {"gpu": "3", "uuid": "GPU-abc"}
MINUTES = 40
T = Node("", MINUTES).t


def gpu(name, *holders, hidden=0):
    node = Node(name, MINUTES).add("raymem_gpu_memory_capacity_bytes", 80 * GIB, **GPU)
    named = {process_name("W", pid): gib for pid, gib in enumerate(holders, 1)}
    most = node.largest("process", named, resource="gpu", gpu="3")
    node.largest("group", {"unattributed": hidden}, 1.2 * most, resource="gpu", gpu="3")
    return node.add(
        "raymem_gpu_memory_used_bytes",
        (np.nansum([h + 0 * T for h in holders], 0) + hidden) * GIB,
        **GPU,
    )


@pytest.fixture(scope="module")
def result():
    awake = T % 7.7 < 5
    nodes = [
        gpu("reserved", 73.6 * T.clip(max=3) / 3),
        gpu("sleep-and-wake", np.where(awake, 73, 8), np.where(awake, 4, 70)),
        gpu("brief-peaks", np.where(T % 8 < 1, 79.5, 40)),
        gpu("full", 39 + T // 10 % 2, 39.5).info("gpu-7").away(20, 22),
        gpu("hog-ended", np.where(T < 8, 70, np.nan), 9),
        gpu("other-tenant", 9, hidden=70),
    ]
    return play("levels", nodes, [(HIGH, 9)], every=60)


def test_a_device_that_stays_nearly_full_names_its_largest_holder(result):
    assert result.fired(HIGH) == {"full", "other-tenant", "hog-ended"}
    assert result.only("full", HIGH).labels == {**TARGET, "instance": "full", **GPU}
    assert result.says("full", HIGH, 9) == (
        "GPU 3 on gpu-7 has been 98.12% full for 5m. It is now at 78.5GiB. "
        "The largest process is W (pid 2, actor 3f2a0000) with 39.5GiB."
    )
    assert result.says("other-tenant", HIGH, 9).endswith(
        "The largest group is unattributed with 70GiB."
    )


def test_the_alert_outlasts_its_cause_but_names_only_the_living(result):
    assert 21 <= result.only("hog-ended", HIGH).last <= 23
    assert result.says("hog-ended", HIGH, 9).endswith(
        "It is now at 9GiB. The largest process is W (pid 2, actor 3f2a0000) with 9GiB."
    )


def test_a_card_that_is_full_of_cache_is_silent_and_one_full_by_design_falls_silent():
    def card(name, used, cache=0):
        node = Node(name, 150, step=60).add("raymem_gpu_memory_capacity_bytes", 80 * GIB, **GPU)
        node.add("raymem_gpu_memory_cache_bytes", cache * GIB, **GPU)
        return node.add("raymem_gpu_memory_used_bytes", used(node.t) * GIB, **GPU)

    nodes = [
        card("cache", lambda t: 79, cache=30),
        card("engine", lambda t: 79),
        card("turns", lambda t: np.where(t % 15 < 10, 79, 30)),
        card("late", lambda t: np.where(t < 120, 60, 79)),
    ]
    result = play("levels", nodes, every=60)
    spans = {e.labels["instance"]: (e.first, e.last) for e in result.episodes}
    assert len(result.episodes) == 3
    assert spans == {"engine": (5, 59), "turns": (5, 59), "late": pytest.approx((125, 150), abs=1)}


def test_a_card_that_fills_by_the_drivers_figure_gives_its_rate_and_its_hint():
    alert, node = "RayGpuMemoryRunningOut", Node("filling", MINUTES, step=60).forecast()
    node.info("gpu-7").warning(alert, GPU, 1, ends=249)
    node.add("raymem_warning_hint_info", 1, alertname=alert, hint="W grew most.", **GPU)
    assert play(None, [node], [(alert, 9)], every=60).says("filling", alert, 9) == (
        "GPU 3 on gpu-7 fills by 12GiB an hour. It will be full in about 4h 0m. W grew most."
    )
