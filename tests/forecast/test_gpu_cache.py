"""Tensors that grow into PyTorch's cache are no load, however new their process is."""

import pytest

from harness.gpu_recordings import snapshots
from harness.phased_job import Watcher


@pytest.mark.parametrize("name", ["piling_up", "piling_up_in_a_child"])
def test_tensors_beneath_a_full_cache_are_a_leak_with_a_third_of_their_two_minutes_left(name):
    watcher, recorded = Watcher(), list(snapshots(name))
    for snapshot in recorded:
        watcher.observe(snapshot)
    death = min(event.time for snapshot in recorded for event in snapshot.new_events)
    told = next(notice for notice in watcher.said if notice.kind == "RayGpuMemoryLeak")
    assert death - told.time > 40
