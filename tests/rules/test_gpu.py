import numpy as np
import pytest

from tests.rules.harness import GIB, TARGET, Node, play, process_labels

LEAK, HIGH = "RayGpuMemoryLeak", "RayGpuMemoryHigh"
GPU = {"gpu": "3", "uuid": "GPU-abc"}
MINUTES = 200
T = Node("", MINUTES).t


def gpu(name, *holders, hidden=0):
    node = Node(name, MINUTES).add("raymem_gpu_memory_capacity_bytes", 80 * GIB, **GPU)
    for pid, gib in enumerate(holders, 1):
        node.add("raymem_process_gpu_memory_bytes", gib * GIB, **process_labels("W", pid), **GPU)
    return node.add("raymem_gpu_memory_used_bytes", (sum(holders) + hidden) * GIB, **GPU)


@pytest.fixture(scope="module")
def result():
    awake = T % 7.7 < 5
    nodes = [
        gpu("leak", 10, 20 + T / 5).away(70, 72),
        gpu("leak-under-sleep", np.where(awake, 55, 8) + T // 7.7 * 0.25),
        gpu("reserved", 73.6 * T.clip(max=3) / 3),
        gpu("sleep-and-wake", np.where(awake, 73, 8), np.where(awake, 4, 70)),
        gpu("allocator-cache", 70 - 20 * np.exp(-T / 15)),
        gpu("brief-peaks", np.where(T % 8 < 1, 79.5, 40)),
        gpu("full", 39 + T // 10 % 2, 39.5).info("gpu-7"),
        gpu("other-tenant", 9, hidden=70),
    ]
    return play("gpu", nodes, [(LEAK, 60), (HIGH, 9)], every=60)


def test_a_leak_names_its_process_once(result):
    assert result.fired(LEAK) == {"leak", "leak-under-sleep"}
    episode = result.only("leak", LEAK)
    assert episode.labels == {**TARGET, "instance": "leak", **process_labels("W", 2), **GPU}
    assert episode.first <= 50 and episode.last == MINUTES
    assert result.says("leak", LEAK, 60) == (
        "W (pid 2, actor 3f2a0000...) on leak holds 32 GiB of GPU 3 and grows 12 GiB an hour. "
        "The GPU will be full in about 3 h."
    )


def test_a_device_that_stays_nearly_full_names_its_largest_holder(result):
    assert result.fired(HIGH) == {"full", "other-tenant"}
    assert result.only("full", HIGH).labels == {**TARGET, "instance": "full", **GPU}
    assert result.says("full", HIGH, 9) == (
        "GPU 3 on gpu-7 has been 98.1% full for 5 min. "
        "The largest process is W (pid 2, actor 3f2a0000...) with 40 GiB."
    )
    assert result.says("other-tenant", HIGH, 9).endswith(
        "Processes out of the exporter's sight hold 70 GiB."
    )
