import numpy as np
import pytest

from tests.rules.nodes import GIB, RAYLET, TARGET, Node, play, process_name

CRITICAL, RUNNING_OUT = "RayDiskCritical", "RayDiskRunningOut"
FULL, SPILLING = "RayObjectStoreFull", "RayObjectStoreSpilling"
DEVICE = {"device": "/dev/nvme0n1p1"}
MINUTES = 40
T = Node("", MINUTES).t


def disk(name, free, capacity=1000, threshold=0.95, per_hour=0):
    node = Node(name, MINUTES).add("raymem_disk_available_bytes", free * GIB, **DEVICE)
    node.add("raymem_disk_capacity_bytes", capacity * GIB, **DEVICE)
    node.add("raymem_disk_growth_bytes_per_second", per_hour * GIB / 3600, **DEVICE)
    return node.add("raymem_disk_threshold_ratio", threshold, **DEVICE)


def store(name, used):
    node = Node(name, MINUTES).add("raymem_object_store_used_bytes", used * GIB, **RAYLET)
    return node.add("raymem_object_store_capacity_bytes", 100 * GIB, **RAYLET)


def spill(name, mib_per_second):
    growth = mib_per_second * 2**20
    return Node(name, MINUTES).add(
        "raymem_spill_growth_bytes_per_second", growth, **RAYLET, **DEVICE
    )


@pytest.fixture(scope="module")
def result():
    still = disk("still", 73.87 - T * 0.36 / 1024, 4921.3).info("gpu-7")
    still.add("raymem_disk_info", 1, path="/var/tmp/ray", purpose="spill", **DEVICE)
    filling = disk("filling", 50 - T, per_hour=60).away(30, 32)
    filling.add("raymem_spill_bytes", 100 * GIB, **RAYLET, **DEVICE)
    full = store("full", 99).away(6, 7)
    full.largest("owner", {process_name("Buffer", 7): 90}, resource="object_store")
    labels = {"resource": "object_store", "scope": "host", "holder": "Env (pid 8)"}
    full.add("raymem_holder_growth_bytes_per_second", 2**20 + 0 * full.t, **labels)
    nodes = [
        still,
        filling,
        disk("at-80", 0.2 * 4921.3, 4921.3),
        disk("jumps-to-95", np.where(T < 10, 500, 50), threshold=0.99),
        disk("ray-at-85", 150, threshold=0.85),
        full,
        store("store-at-80", 80),
        store("store-briefly-full", np.where(T % 20 < 8, 100, 40)),
        store("store-full-at-job-end", np.where(T > 20, 100, 40)).away(27),
        spill("spilling", 85).away(6, 7),
        spill("spill-burst", np.where(T % 20 < 4, 500, 0)),
        spill("spill-trickle", 2),
    ]
    read = [(CRITICAL, 20), (FULL, 20), (SPILLING, 20)]
    return play("levels", nodes, read)


def test_a_full_disk_is_critical_within_five_minutes(result):
    assert result.fired(CRITICAL) == {"still", "filling", "jumps-to-95", "ray-at-85"}
    assert result.only("still", CRITICAL).first <= 5
    assert 10 <= result.only("jumps-to-95", CRITICAL).first <= 15
    assert result.only("still", CRITICAL).labels == {**TARGET, "instance": "still", **DEVICE}


def test_the_message_tells_a_still_disk_from_a_filling_one(result):
    assert result.says("still", CRITICAL, 20) == (
        "Disk /dev/nvme0n1p1 (/var/tmp/ray) on gpu-7 is 98.5% full with 73.86GiB free. "
        "It is not growing. Above Ray's threshold, tasks fail if it must spill."
    )
    assert result.says("filling", CRITICAL, 20).endswith(
        "It fills by 60GiB an hour. Above Ray's threshold, tasks fail if it must spill. "
        "Ray's spill files hold 100GiB."
    )


def test_a_disk_for_checkpoints_is_judged_by_its_room_and_not_by_rays_threshold():
    def shared(name):
        node = Node(name, MINUTES).forecast().info("gpu-7")
        node.add("raymem_disk_available_bytes", 40 * GIB, **DEVICE)
        node.add("raymem_disk_capacity_bytes", 10_000 * GIB, **DEVICE)
        node.add("raymem_disk_info", 1, path="/runs", purpose="output", **DEVICE)
        return node.add("raymem_disk_burst_bytes", 50 * GIB, writer="Net.save (pid 7)", **DEVICE)

    filling, tight = shared("filling"), shared("tight")
    for node in (filling, tight):
        node.warning(RUNNING_OUT, DEVICE, 1, ends=140)
    own = DEVICE | {"alertname": RUNNING_OUT, "phase": "Net.save (rank 0)"}
    tight.add("raymem_warning_phase_rise_bytes", 50 * GIB, **own)
    tight.add("raymem_warning_phase_spare_bytes", -10 * GIB, **own)
    assert not play("levels", [shared("still")], []).fired(CRITICAL)
    said = play("leaks", [filling, tight], [(RUNNING_OUT, 20)]).says
    assert said("filling", RUNNING_OUT, 20) == (
        "Disk /dev/nvme0n1p1 (/runs) on gpu-7 fills by 12GiB an hour. It will be full in about "
        "2h 0m. Net.save (pid 7) writes 50GiB to it at a time."
    )
    assert said("tight", RUNNING_OUT, 20) == (
        "Disk /dev/nvme0n1p1 (/runs) is short of room. Net.save (rank 0) on gpu-7 adds 50GiB. "
        "The next call will not fit: it is 10GiB short."
    )


def test_the_object_store_must_stay_full(result):
    assert result.fired(FULL) == {"full"}
    assert result.only("full", FULL).first == 10
    assert result.says("full", FULL, 20) == (
        "The object store on full has been 99% full for 10m. The objects of Env (pid 8) grow 1MiB "
        "a second. The largest owner on this node is Buffer (pid 7, actor 3f2a0000) with 90GiB."
    )


def test_spilling_must_be_hard_and_lasting(result):
    assert result.fired(SPILLING) == {"spilling"}
    assert result.only("spilling", SPILLING).first <= 11
    assert result.says("spilling", SPILLING, 20).startswith(
        "Ray on spilling spills 85MiB a second to /dev/nvme0n1p1."
    )
