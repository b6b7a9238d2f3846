"""Tensors that grow into PyTorch's cache are a leak, and a cache that grows is none."""

from dataclasses import replace

import pytest

from harness.gpu_recordings import snapshots
from harness.phased_job import GIB, GpuJob, Watcher


@pytest.mark.parametrize("name", ["piling_up", "piling_up_in_a_child"])
def test_tensors_beneath_a_full_cache_are_a_leak_with_a_third_of_their_two_minutes_left(name):
    watcher, recorded = Watcher(), list(snapshots(name))
    for snapshot in recorded:
        watcher.observe(snapshot)
    death = min(event.time for snapshot in recorded for event in snapshot.new_events)
    told = next(notice for notice in watcher.said if notice.kind == "RayGpuMemoryLeak")
    assert death - told.time > 40


@pytest.mark.parametrize(
    ("name", "kinds"), [("creeping_cache", []), ("piling_up", ["RayGpuMemoryRunningOut"])]
)
def test_with_no_agent_nothing_is_a_leak_but_a_card_that_fills_is_told(name, kinds):
    watcher = Watcher()
    for snapshot in snapshots(name, has_agent=False):
        watcher.observe(snapshot)
    assert [notice.kind for notice in watcher.said] == kinds


def test_caches_that_fill_a_card_with_no_agent_share_one_warning_until_they_are_emptied():
    class Job(GpuJob):
        def _snapshot(self):
            return replace(super()._snapshot(), allocators={})

    job = Job(spacing=10)
    slow, fast, began = job.start("Slow", 10), job.start("Fast", 10), job.now
    for _ in range(148):
        job.caches[slow] += 0.2
        job.caches[fast] += 0.3
        job.wait(10)
    (warning,) = job.outlook.warnings
    assert warning.growth.bytes_per_second == pytest.approx(74 * GIB / (job.now - began), rel=0.1)
    job.caches[slow] = job.caches[fast] = 0
    job.wait(600)
    assert [(notice.kind, notice.state) for notice in job.said] == [
        ("RayGpuMemoryRunningOut", "firing"),
        ("RayGpuMemoryRunningOut", "resolved"),
    ]
    assert job.said[0].text.endswith("Fast (pid 101) grew most.")
    assert "may be only a cache" in job.said[0].details[0]


def test_a_card_that_many_classes_fill_with_tensors_is_warned_of_early_and_blames_nobody():
    job = GpuJob(spacing=60)
    job.start("Engine", 50)
    stages = [job.start(f"Stage{n}", 2) for n in range(4)]
    job.wait(1800)
    for _ in range(100):  # of the 240 steps that fill the card
        for stage in stages:
            job.sizes[stage] += 37 / 4 / 240
        job.wait(1)
    (told,) = job.said
    assert (told.kind, told.group, told.details) == ("RayGpuMemoryRunningOut", None, ())
