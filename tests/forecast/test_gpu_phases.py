"""Headroom and warnings on a GPU. Sizes are GiB, on a card of 95."""

from dataclasses import replace

import pytest

from harness.exporter import Scrape
from harness.gpu_recordings import snapshots
from harness.phased_job import GIB, GpuJob, Watcher
from ray_memory_exporter.model.readings import Collector
from ray_memory_exporter.views.metrics import render

UPDATE = "update_actor"


def trainer(size=20, **options):
    job = GpuJob(**options)
    worker = job.start("WorkerDict", size, rank=3)
    job.wait(20)
    return job, worker


def test_its_own_cache_is_room_and_a_neighbours_is_not():
    job, worker = trainer()
    engine = job.start("Engine", 10)
    job.call(worker, UPDATE, 50)
    job.caches[worker] = 50
    job.wait(60)
    assert job.headroom == 15 and job.said == []
    job.caches[worker], job.caches[engine] = 0, 20
    job.wait(60)
    assert job.headroom == -5
    assert [(notice.kind, notice.text) for notice in job.said] == [
        (
            "RayGpuMemoryRunningOut",
            "GPU 0 on gpu-7 is short of room. WorkerDict.update_actor (rank 3) adds 50.0 GiB."
            " The next call will not fit: it is 5.00 GiB short.",
        )
    ]
    snapshot = replace(job.snapshot, collectors=[Collector("gpu", True, 0, None)])
    scrape = Scrape(render(snapshot, job.outlook))
    assert scrape.value("gpu_memory_headroom_bytes", gpu=0, uuid="GPU-0") == -5 * GIB
    assert scrape.value("gpu_memory_cache_bytes", gpu=0) == 20 * GIB
    assert scrape.value("warning_phase_rise_bytes", alertname="RayGpuMemoryRunningOut") == 50 * GIB


def test_a_step_that_grows_is_warned_of_by_name():
    job, worker = trainer()
    for n in range(10):
        job.call(worker, UPDATE, 50 + 2 * n, then=10)
    assert job.changes == [UPDATE] and job.warned.calls_left == 3


def test_retries_are_a_warning_only_where_little_is_to_spare():
    for rise, changes in ((60, []), (73, [UPDATE, None])):
        job, worker = trainer()
        for step in range(30):
            job.retries[worker] += step == 4
            job.call(worker, UPDATE, rise, then=20)
            assert step > 3 or job.changes == []
        assert job.changes == changes
    assert job.said[0].details[0].endswith("Near misses in its allocator so far: 1.")


def test_an_engine_that_stays_awake_longer_than_before_raises_nothing():
    job, worker = trainer(15)
    engine = job.start("Engine", 2)
    job.wait(20)
    for awake in (60, 150, 40, 300):
        job.sizes[engine] = 65
        job.wait(awake)
        job.sizes[engine] = 2
        job.wait(4)
        job.call(worker, UPDATE, 60, seconds=60, then=4)
    assert job.said == []


@pytest.mark.parametrize("spacing", [2, 15, 40])
def test_an_engine_that_sleeps_only_while_the_trainer_runs_raises_nothing(spacing):
    job, worker = trainer(15, spacing=spacing)
    engine = job.start("Engine", 65)
    for _ in range(12):
        job.sizes[engine] = 65
        job.wait(100)
        job.begin(worker, UPDATE, 60, seconds=20)
        job.sizes[engine] = 2 if spacing < 20 else 65  # At 40 s, no reading sees it asleep.
        job.wait(16 if spacing < 20 else 1)
        job.now += 5
    assert job.said == []


def test_a_cache_that_creeps_is_no_leak_and_tensors_beneath_one_are():
    job, worker = trainer(spacing=10)
    for _ in range(149):
        job.caches[worker] += 0.5
        job.wait(10)
    job.wait(600)
    assert job.said == []
    while not job.said:
        job.caches[worker] -= 0.5
        job.sizes[worker] += 0.5
        job.wait(10)
    assert job.said[0].kind == "RayGpuMemoryLeak" and job.caches[worker] > 75 / 3


@pytest.mark.parametrize("has_agent", [True, False])
def test_a_growth_that_only_the_driver_measured_is_not_called_a_leak(has_agent):
    class Job(GpuJob):
        def _snapshot(self):
            whole = super()._snapshot()
            return whole if has_agent else replace(whole, allocators={})

    job = Job(spacing=10)
    worker = job.start("WorkerDict", 20)
    while not job.said:
        job.sizes[worker] += 0.5
        job.wait(10)
    metrics = render(job.snapshot, job.outlook)
    for text in (" ".join(job.said[0].details), str(metrics)):
        assert ("may be only a cache" in text) != has_agent
    alert = "RayGpuMemoryLeak" if has_agent else "RayGpuMemoryRunningOut"
    assert [each.kind for each in job.said] == [alert]
    assert Scrape(metrics).one("warning_timestamp_seconds").labels["alertname"] == alert


def test_a_card_that_is_full_by_design_is_not_called_full_for_ever():
    job, _ = trainer(94, spacing=30)
    job.wait(6 * 3600)
    assert [(notice.kind, notice.state) for notice in job.said] == [
        ("RayGpuMemoryHigh", "firing"),
        ("RayGpuMemoryHigh", "resolved"),
    ]
    assert job.said[-1].text == "GPU 0 on gpu-7 has room again, or is full by design."


def watch(recording):
    watcher, recorded = Watcher(), snapshots(recording)
    for snapshot in recorded:
        watcher.observe(snapshot)
    return watcher.said, recorded


@pytest.mark.parametrize("recording", ["creeping_cache", "engine_at_95", "taking_turns"])
def test_healthy_jobs_on_the_real_allocator_raise_nothing(recording):
    assert watch(recording)[0] == []


def test_tensors_that_pile_up_on_the_real_allocator_are_warned_of_with_a_third_of_the_time_left():
    said, recorded = watch("piling_up")
    (death,) = [e.time for snapshot in recorded for e in snapshot.new_events if e.count]
    assert said[0].group == "Trainer" and death - said[0].time > 40
    assert "RayGpuMemoryLeak" in [notice.kind for notice in said]
