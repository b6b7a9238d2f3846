"""Made-up readings, for what the stand-in cannot play: containers, old drivers, stale figures."""

from dataclasses import replace

import pytest

from ray_memory_exporter.attribution.allocators import card_of
from ray_memory_exporter.attribution.assembler import Assembler
from ray_memory_exporter.deaths.gpu import gpu_reason
from ray_memory_exporter.model.gpu_readings import Allocator, Device, Failure, GpuCall, GpuProcess
from ray_memory_exporter.model.readings import (
    HOST,
    CallReading,
    EventReading,
    GpuReading,
    JobReading,
    Process,
    RayletReading,
    Readings,
    ScopeReading,
    Worker,
)

GIB = 1 << 30
DEVICE = Device("aaaa", "0")
FAILURE = Failure(
    1, 100.0, 10, (1,), "", "", "", "", False, DEVICE, Allocator(30 * GIB, 30 * GIB),
    6 * GIB, 5 * GIB, 80 * GIB, None, False, {10: 31 * GIB, 11: 44 * GIB}, False,
)  # fmt: skip


def card(by_pid, gpu="0", uuid="GPU-aaaa"):
    return GpuReading(gpu, uuid, "", "", sum(by_pid.values()), 80 * GIB, by_pid)


def process(pid, ray_pid=None, namespace=""):
    return Process((pid, 1.0), 1, f"p{pid}", GIB, ray_pid or pid, pid_namespace=namespace)


def readings(time, by_pid, published=None, failures=(), processes=None, **more):
    processes = processes or [process(10), process(11)]
    allocators = {DEVICE: published or FAILURE.allocator}
    return Readings(
        time, time, 0,
        processes={each.pid: each for each in processes},
        scopes=[ScopeReading(HOST, 4 * GIB, 4 * GIB, 64 * GIB)],
        gpus=[card(by_pid)],
        gpu_processes=[GpuProcess(processes[0].pid, True, allocators, failures=failures)],
        **more,
    )  # fmt: skip


@pytest.fixture
def assemble():
    return Assembler(0, ["gpu_oom"]).assemble


def only_allocator(snapshot):
    (found,) = (each for by_gpu in snapshot.allocators.values() for each in by_gpu.values())
    return found


@pytest.mark.parametrize(
    ("device", "pid", "gpu"),
    [
        (Device("bbbb", "0"), 7, "1"),  # CUDA counts in another order than NVML
        (Device("", "GPU-bb"), 7, "1"),
        (Device("", "0"), 8, "1"),  # The driver lists it on one card only.
        (Device("", "1"), 7, "1"),
        (Device("cccc", "5"), 9, "5"),
    ],
)
def test_a_device_is_found_among_the_cards(device, pid, gpu):
    cards = [card({7: 1}), card({7: 2, 8: 3}, "1", "GPU-bbbb")]
    assert card_of(device, pid, cards)[0].gpu == gpu


def test_a_driver_that_lags_is_not_taken_for_sleep_but_one_that_stays_lower_is(assemble):
    published = Allocator(50 * GIB, 60 * GIB)
    first, second = (
        only_allocator(assemble(readings(t, {10: 20 * GIB}, published))) for t in (1, 2)
    )
    assert first == published
    assert second == Allocator(10 * GIB, 20 * GIB, asleep=40 * GIB)


def test_retries_never_fall_when_the_job_resets_them(assemble):
    counts = [
        only_allocator(assemble(readings(time, {10: GIB}, Allocator(1, 1, retries=count)))).retries
        for time, count in enumerate((2, 5, 0, 1))
    ]
    assert counts == [2, 5, 5, 6]


def test_a_busy_methods_rises_count_once_even_if_their_ends_are_overwritten_unread(assemble):
    raylet = RayletReading((1, 0.0), 1, "", HOST, "session", "node")
    workers = {(10, 1.0): Worker("w", "actor", 10, raylet.key, "Engine")}
    running = CallReading((10, 1.0), "generate", 1, None, 0, 0, 0, 0)
    for now in range(2, 200):  # Each second one call keeps 1 byte. Only the first ones rise far.
        rise = 9 * GIB if now < 10 else GIB
        calls = [
            GpuCall("generate", DEVICE, now - 0.9, now - 0.5, 0, rise, now),
            GpuCall("generate", DEVICE, now - 0.1, None, 0, rise, now),
        ]
        swept = readings(now, {10: GIB}, raylets=[raylet], workers=workers, calls=[running])
        on_gpu = swept.gpu_processes[0]._replace(calls=calls)
        (call,) = assemble(replace(swept, gpu_processes=[on_gpu])).calls
    assert [(each.rise, each.kept) for each in call.gpus.values()] == [(GIB, 199)]


@pytest.mark.parametrize(
    ("holders", "own", "others"),
    [
        ({10: 31, 11: 40}, 31, [(11, "p911", 40), (5, "p800", 4)]),  # the pids of its container
        (
            {910: 31, 911: 40},
            31,
            [(11, "p911", 40)],
        ),  # an old driver's: the host's
    ],
)
def test_from_outside_a_container_each_holder_is_the_right_process(assemble, holders, own, others):
    everyone = [process(910, 10, "a"), process(911, 11, "a"), process(800, 5, "b"), process(11)]
    failure = FAILURE._replace(holders=holders)
    swept = readings(100, {910: 1, 911: 41, 800: 4}, failures=[failure], processes=everyone)
    (event,) = assemble(swept).new_events
    assert (event.group, event.allocation.own.held) == ("p910", own)
    assert [(s.pid, s.owner.labels.group, s.held) for s in event.allocation.others] == others


@pytest.mark.parametrize(
    ("holders", "reason"),
    [
        ({910: 11, 911: 64}, "neighbour"),
        ({910: 75}, "outside_allocator"),
        ({910: 20, 911: 55}, None),  # Either could be this process.
    ],
)
def test_inside_a_container_an_old_drivers_sizes_tell_who_asked(assemble, holders, reason):
    sizes = {pid: size * GIB for pid, size in holders.items()}
    failure = FAILURE._replace(holders=sizes, allocator=Allocator(10 * GIB, 10 * GIB))
    (event,) = assemble(readings(100, {}, failures=[failure])).new_events
    assert gpu_reason(event.allocation) == reason


def test_a_process_that_goes_on_has_caught_its_error_unless_that_comes_out_later(assemble):
    unsettled = [FAILURE._replace(was_caught=None)]
    assert not assemble(readings(101, {}, failures=unsettled)).new_events
    (event,) = assemble(readings(106, {})).new_events
    assert event.allocation.was_caught
    snapshot = assemble(readings(130, {}, failures=[FAILURE]))
    assert [(e.count, e.allocation.was_caught) for e in snapshot.new_events] == [(0, False)]
    assert [each.total for each in snapshot.event_counts] == [1]


@pytest.mark.parametrize(
    ("call", "driver_ends", "settled"),
    [
        (None, None, (131, False)),  # The other ranks hang, or the driver is on another node.
        (None, 102, (102, False)),
        (None, 100, (100, False)),
        ((10, "step", 101), 103, (103, False)),  # It was already queued.
        ((11, "step", 99), None, (131, False)),  # another rank's part of the same step
        ((11, "serve", 110), None, (131, False)),
        ((10, "step", 101), None, (131, True)),
        ((10, "train", 106), 107, (106, True)),
        ((11, "step", 120), None, (120, True)),  # Ray's retry, in a new worker
    ],
)
def test_an_error_that_left_its_call_was_caught_if_the_work_goes_on(
    assemble, call, driver_ends, settled
):
    pid, method, began = call or (0, "", 0)
    told = []
    for now in range(99, 140):
        calls = [GpuCall(method, DEVICE, began, None, 0, GIB, 0)] * (now == max(began, 100))
        failures = [FAILURE._replace(method="step")] * (now == 100)
        on_gpus = [
            GpuProcess(each, True, {}, None, calls * (each == pid), failures * (each == 10))
            for each in (10, 11)
        ]
        alive = [process(10), process(11), *[process(3)] * (now < (driver_ends or 999))]
        swept = readings(now, {}, processes=alive, workers={(3, 1.0): Worker("w", "driver", 3)})
        snapshot = assemble(replace(swept, gpu_processes=on_gpus))
        told += [(now, each.allocation.was_caught) for each in snapshot.new_events]
    assert told == [(100, None)] * (settled[0] > 100) + [settled]
    (count,) = snapshot.event_counts
    assert (count.total, list(count.gpu_errors)) == (1, [settled[1]])


@pytest.mark.parametrize(
    ("was_caught", "values", "total"),
    [
        (True, {"asked_bytes": 6.001 * GIB}, 1),
        (False, {}, 1),
        (True, {}, 2),  # cuBLAS or NCCL, which the agent does not see
        (False, {"asked_bytes": GIB}, 2),  # a process without the agent
    ],
)
def test_a_log_line_counts_unless_it_tells_of_the_same_error(assemble, was_caught, values, total):
    assemble(readings(100, {}, failures=[FAILURE._replace(was_caught=was_caught)]))
    snapshot = assemble(readings(103, {}, events=[EventReading("gpu_oom", 1, values=values)]))
    assert [each.total for each in snapshot.event_counts] == [total]


@pytest.mark.parametrize(("member", "count"), [(10, 1), (11, 0)])
def test_under_run_only_the_jobs_own_errors_count(assemble, member, count):
    job = JobReading("python", None, {(member, 1.0)})
    swept = replace(readings(100, {}, failures=[FAILURE]), job=job)
    assert len(assemble(swept).new_events) == count


def test_a_process_that_no_sweep_saw_is_the_jobs_if_its_ancestor_is(assemble):
    failure = FAILURE._replace(pid=13, ancestors=(12, 10, 1))
    swept = readings(100, {}, job=JobReading("python", None, {(10, 1.0)}))
    unseen = GpuProcess(13, False, {}, failures=[failure])
    (event,) = assemble(replace(swept, gpu_processes=[unseen])).new_events
    assert event.pids == (13,)
