"""The real exporter and the real pynvml, on the stand-in library."""

import signal

import pytest

from harness import nvml
from harness.clock import FakeClock
from harness.exporter import COMMAND, Exporter
from harness.fixture_tree import TOTAL, FixtureTree, write
from harness.nvml import GIB, Device, NvmlStandIn
from harness.sandbox import wait_for
from harness.synthetic import SyntheticRaylet
from ray_memory_exporter.sources.nvml import Nvml


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    stand_in = NvmlStandIn(tmp_path)
    for name, value in stand_in.env.items():
        monkeypatch.setenv(name, value)
    return stand_in


def read(sees_host_pids=False):
    found = Nvml(sees_host_pids).read()
    by_gpu = {device.gpu: (device.used, device.by_pid) for device in found.devices}
    return by_gpu, [problem.reason for problem in found.problems]


@pytest.mark.parametrize(
    ("driver", "reported", "sees_host_pids", "by_pid"),
    [
        ("525.147.05", 5, False, {}),  # a host pid, which may equal an unrelated local one
        ("550.90.07", 0, False, {}),
        ("565.57.01", 5, False, {7: 5}),
        ("525.147.05", 5, True, {7: 5}),
        ("535.183.01", 5, True, {7: 5}),
    ],
)
def test_each_generation_of_driver_gives_right_bytes_or_none(
    gpus, driver, reported, sees_host_pids, by_pid
):
    gpus.set(Device("a", 9, {7: reported}), driver=driver)
    assert read(sees_host_pids) == ({"0": (9, by_pid)}, [] if by_pid else ["old_driver"])


def test_mps_and_graphics_processes_are_merged_by_pid(gpus):
    gpus.set(Device("a", 99, compute={7: 5}, graphics={7: 5, 8: 6}, mps={9: 4}))
    assert read() == ({"0": (99, {7: 5, 8: 6, 9: 4})}, [])


def test_a_missing_figure_is_never_a_0(gpus):
    gpus.set(Device("a", 9, {7: nvml.NOT_AVAILABLE, 8: 2}))
    assert read() == ({"0": (9, {8: 2})}, ["gpu_processes_hidden"])


def test_each_mig_instance_is_a_device(gpus):
    instances = (Device(f"MIG-{n}", n, {n: 1}, mig_parent=0) for n in (3, 4))
    gpus.set(Device("card", 0), *instances, Device("whole", 8))
    assert read() == ({"0:0": (3, {3: 1}), "0:1": (4, {4: 1}), "1": (8, {})}, [])


@pytest.mark.parametrize(
    ("error", "reason"), [(nvml.GPU_IS_LOST, "gpu_lost"), (nvml.NOT_SUPPORTED, "gpu_unsupported")]
)
def test_one_bad_gpu_costs_only_itself(gpus, error, reason):
    gpus.set(Device("a", 1, error=error), Device("b", 2))
    assert read() == ({"1": (2, {})}, [reason])


@pytest.mark.parametrize("call", ["handle", "memory"])
def test_a_gpu_that_is_someone_elses_is_no_failure_unless_it_was_ours(gpus, call):
    theirs, source = Device("a", 1, errors={call: nvml.NO_PERMISSION}), Nvml(False)

    def spots(device):
        gpus.set(device, Device("b", 2))
        found = source.read()
        assert found.devices[-1].used == 2
        return [(each.reason, each.spot("gpu").failure) for each in found.problems]

    assert spots(theirs) == [("gpu_no_access", False)]
    assert spots(Device("a", 1)) == []
    assert spots(theirs) == [("nvml_failed", True)]


def test_a_mig_instance_that_refuses_costs_only_itself(gpus):
    refusing = Device("MIG-a", 1, mig_parent=0, errors={"memory": nvml.NO_PERMISSION})
    gpus.set(Device("card", 0), refusing, Device("MIG-b", 2, mig_parent=0))
    assert read() == ({"0:1": (2, {})}, ["gpu_no_access"])


@pytest.mark.parametrize(
    ("quirk", "capacity", "host_memory"),
    [
        ({"errors": {"memory": nvml.NOT_SUPPORTED}}, TOTAL, 31 * GIB),  # GB10
        ({"numa_node": 1}, 80 * GIB, 31 * GIB),  # GH200
        ({"numa_node": 0}, 80 * GIB, GIB),
        ({"numa_node": 2}, 80 * GIB, GIB),  # GH200 whose driver keeps the memory to itself
    ],
)
def test_gpu_memory_that_is_the_hosts_is_blamed_there_too(
    gpus, tmp_path, quirk, capacity, host_memory
):
    tree = FixtureTree(tmp_path / "tree")
    for node, (cpus, size) in enumerate((("0-71", 480), ("", 96), ("", 0))):
        write(tree.sys / f"devices/system/node/node{node}/cpulist", f"{cpus}\n")
        write(tree.sys / f"devices/system/node/node{node}/meminfo", f"Node MemTotal:  {size} kB\n")
    tree.process(200, "python", "python", "train.py", size=GIB)
    gpus.set(Device("a", 30 * GIB, {200: 30 * GIB}, **quirk))
    scrape = tree.scrape(gpu=True)
    assert scrape.value("process_gpu_memory_bytes", pid=200) == 30 * GIB
    in_use = scrape.value("memory_used_bytes") if capacity == TOTAL else 30 * GIB
    assert scrape.value("gpu_memory_used_bytes") == in_use
    assert scrape.value("gpu_memory_capacity_bytes") == capacity
    assert scrape.value("process_memory_bytes", pid=200) == host_memory
    assert scrape.sum("group_memory_bytes") == scrape.value("memory_used_bytes")


@pytest.mark.parametrize(
    ("errors", "scopes"),
    [({}, {"container"}), ({"memory": nvml.NOT_SUPPORTED}, {"container", "host"})],
)
def test_a_sidecar_watches_the_host_if_a_gpu_can_fill_that_past_the_pods_limit(
    gpus, tmp_path, errors, scopes
):
    tree = FixtureTree(tmp_path / "tree")
    tree.cgroup(2, "/", 64 * GIB, GIB, mount=tree.raylet() / "sys/fs/cgroup")
    gpus.set(Device("a", 30 * GIB, errors=errors))
    thresholds = tree.scrape(gpu=True).all("memory_kill_threshold_bytes")
    assert {each.labels["scope"] for each in thresholds} == scopes


@pytest.mark.parametrize(
    ("error", "reason"),
    [(nvml.DRIVER_NOT_LOADED, "no_gpu"), (nvml.VERSION_MISMATCH, "nvml_failed")],
)
def test_a_driver_that_does_not_start(gpus, error, reason):
    gpus.set(init_error=error)
    assert read() == ({}, [reason])


BUSY, IDLE = Device("busy", 9, {7: 5}), Device("idle", 1)


@pytest.mark.parametrize(
    ("devices", "stays_open"),
    [
        ([IDLE, IDLE], False),
        ([BUSY, IDLE], False),
        ([BUSY, Device("lost", 1, error=nvml.GPU_IS_LOST)], False),
        ([BUSY, BUSY], True),
        ([BUSY, Device("theirs", 1, errors={"handle": nvml.NO_PERMISSION})], True),
    ],
)
def test_nvml_stays_open_only_while_jobs_hold_every_gpu(gpus, devices, stays_open):
    source = Nvml(False)
    gpus.set(*devices)
    source.read()
    assert gpus.is_open == stays_open
    gpus.set(IDLE)
    wait_for(lambda: len(source.read().devices) == 1 and not gpus.is_open, "NVML to be closed")


def test_where_opening_is_slow_it_is_rare_and_no_reading_waits_for_it(gpus):
    source = Nvml(False, clock=(clock := FakeClock()))
    gpus.set(IDLE, init_seconds=0.5)
    first = source.read()
    clock.advance(4)
    assert (source.read(), gpus.openings, gpus.is_open) == (first, 1, False)
    gpus.set(BUSY, hangs=True)
    clock.advance(60)
    assert source.read() == first
    clock.advance(31)
    assert [problem.reason for problem in source.read().problems] == ["timeout"]
    gpus.set(BUSY)
    wait_for(lambda: [each.by_pid for each in source.read().devices] == [{7: 5}], "the job")
    assert (gpus.openings, gpus.is_open) == (2, True)


def test_a_job_is_watched_closely_even_if_the_idle_gpus_beside_it_are_slow_to_wake(gpus):
    source = Nvml(False)
    gpus.set(BUSY, IDLE, init_seconds=2.1)
    source.read()
    gpus.set(Device("busy", 10, {7: 6}), IDLE)
    assert (source.read().devices[0].by_pid, gpus.openings) == ({7: 6}, 1)


def helpers(sandbox):
    commands = sandbox.path("/proc").glob("[0-9]*/cmdline")
    return [path for path in commands if b"\0nvml\0" in path.read_bytes()]


def test_a_node_without_gpus_is_ordinary(sandbox, gpus):
    gpus.set(init_error=nvml.DRIVER_NOT_LOADED)
    exporter = Exporter(sandbox, env=gpus.env)
    scrape = exporter.until(lambda s: "no_gpu" in s.blind_spots, "NVML's answer")
    assert scrape.value("collector_success", collector="gpu") == 1
    assert "WARNING" not in exporter.process.output and "ERROR" not in exporter.process.output
    assert not helpers(sandbox)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_hung_call_blinds_only_the_gpus_and_leaves_no_helper_behind(sandbox, gpus, stop):
    (worker,) = SyntheticRaylet(sandbox).add()
    device = Device("a", 2 * GIB, {worker.pid: GIB})
    gpus.set(device)
    exporter = Exporter(sandbox, env=gpus.env, command=COMMAND)
    for hangs in (False, True, False, True) if stop == signal.SIGTERM else (False, True):
        gpus.set(device, hangs=hangs)
        scrape = exporter.until(
            lambda s, hangs=hangs: bool(s.all("process_gpu_memory_bytes")) != hangs, "the change"
        )
        assert scrape.sum("collector_success") == 8 - hangs
        assert scrape.get("gpu_memory_used_bytes") == (None if hangs else 2 * GIB)
        assert scrape.all("process_memory_bytes", pid=worker.pid)
        assert len(helpers(sandbox)) == 1
    exporter.process.kill(stop)
    exporter.process.wait(10)
    wait_for(lambda: not helpers(sandbox), "the helper to exit", 10)
