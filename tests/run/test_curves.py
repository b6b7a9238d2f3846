"""Memory over time, as a run's report keeps it."""

import json
from dataclasses import asdict, replace

import pytest

from harness import gpu_recordings
from harness.made_up_node import GIB, Node
from ray_memory_exporter.model.readings import JobReading, ScopeReading
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run.curves import CACHE, Curves, outline, shifted

TRAINER, LOADER, STRANGER = 20, 21, 30
DAY = 86400


class Job:
    """A trainer of 10 GiB and a loader of 5, beside someone else's 20, on a host of 100."""

    def __init__(self):
        self.node, self.curves = Node(), Curves()
        self.node.worker(TRAINER, 10 * GIB, "Trainer")
        self.node.worker(LOADER, 5 * GIB, "Loader")
        self.node.start(STRANGER, 1, 20 * GIB, "someone_else")

    def sweep(self, seconds=1, highest=0, **reading):
        """`highest` is the host's highest sample since the sweep before."""
        processes = self.node.processes.values()
        used = sum(each.anonymous for each in processes)
        self.node.scopes[0] = replace(self.node.scopes[0], used=used)
        own = {each.key for each in processes if each.pid != STRANGER}
        snapshot = self.node.snapshot(seconds, job=JobReading("train.py", None, own, **reading))
        scope = replace(snapshot.scopes[0], extremes=(used, max(used, highest)))
        self.curves.add(replace(snapshot, scopes=[scope, *snapshot.scopes[1:]]))

    @property
    def curve(self):
        return self.curves.result()[0]


def at_the_peak(curve):
    index = curve.used_bytes.index(max(curve.used_bytes))
    sizes = {each.group or each.role: each.bytes[index] / GIB for each in curve.layers}
    return {name: size for name, size in sizes.items() if size}


def test_a_week_keeps_a_save_of_two_seconds_a_class_that_ended_and_its_last_readings():
    job = Job()
    for step in range(7 * DAY // 300):
        if step == 100:
            job.node.end(LOADER)
        if step == 500:
            job.node.change(TRAINER, anonymous=60 * GIB)
            job.sweep(2)
            job.node.change(TRAINER, anonymous=10 * GIB)
        job.sweep(300)
    for _ in range(60):
        job.sweep(1)
    curve = job.curve
    assert (max(curve.used_bytes), curve.limit_bytes) == (80 * GIB, 95 * GIB)
    assert at_the_peak(curve) == {"Trainer": 60, "unattributed": 20}
    assert next(each.bytes[0] for each in curve.layers if each.group == "Loader") == 5 * GIB
    assert curve.times[-1] - curve.times[0] == pytest.approx(7 * DAY, rel=0.01)
    assert curve.times[-1] - curve.times[-60] == pytest.approx(59)
    assert len(json.dumps(asdict(curve))) < 30_000
    (small,) = outline([curve])
    assert len(small.times) <= 42 and max(small.used_bytes) == 80 * GIB


def test_a_peak_between_two_sweeps_goes_to_the_process_that_had_it():
    job = Job()
    job.sweep()
    job.sweep(highest=65 * GIB, spikes={job.node.processes[TRAINER].key: 30 * GIB})
    assert at_the_peak(job.curve) == {"Trainer": 40, "Loader": 5, "unattributed": 20}


def test_memory_that_passes_from_one_class_to_another_is_not_counted_twice():
    job = Job()
    job.sweep()
    job.node.change(TRAINER, anonymous=5 * GIB)
    job.node.change(LOADER, anonymous=10 * GIB)
    job.sweep(spikes={job.node.processes[TRAINER].key: 5 * GIB})
    assert job.curve.used_bytes == [35 * GIB] * 2
    assert sum(each.bytes[-1] for each in job.curve.layers) == 35 * GIB


def test_many_classes_still_add_up():
    job = Job()
    for pid in range(100, 140):
        job.node.worker(pid, GIB, f"Class{pid}")
    job.sweep()
    assert len(job.curve.layers) == 10 and sum(at_the_peak(job.curve).values()) == 75


def test_kills_restarts_and_warnings_are_marked_once_and_follow_a_shifted_clock():
    job = Job()
    job.sweep()
    for time, kind, state in [
        (1, "RayProcessMemoryLeak", "firing"),
        (2, "capture", "event"),
        (3, "guard_restart", "event"),
        (4, "RayProcessMemoryLeak", "resolved"),
        (5, "ray_oom_kill", "event"),
        (5, "ray_oom_kill", "event"),
    ]:
        job.curves.hear(Notice(time, kind, "", state=state))
    (curve,) = shifted(job.curves.result(), 10)
    marks = [(each.time, each.kind) for each in curve.marks]
    assert marks == [(11, "RayProcessMemoryLeak"), (13, "guard_restart"), (15, "ray_oom_kill")]
    assert curve.times == [job.curve.times[0] + 10]


@pytest.mark.parametrize(
    ("name", "largest"),
    [("engine_stays_awake", "Engine"), ("many_holes", CACHE), ("piling_up", "Trainer")],
)
def test_the_gpu_that_ran_out_shows_who_held_it(name, largest):
    curves = Curves()
    for snapshot in gpu_recordings.snapshots_of_a_run(name):
        curves.add(snapshot)
    host, gpu = curves.result()
    assert (host.gpu, gpu.gpu, gpu.limit_bytes) == (None, "2", 80 * GIB)
    sizes = at_the_peak(gpu)
    assert max(sizes, key=sizes.get) == largest
    assert sum(sizes.values()) == pytest.approx(max(gpu.used_bytes) / GIB, rel=0.02)


def test_a_script_is_one_class_and_the_host_is_left_out_once_its_container_is_found():
    job = Job()
    job.node.start(5, 1, GIB, "train.py", cgroup="/pod")
    job.sweep()
    job.node.worker(5, GIB, role="driver", parent=1, program="train.py", cgroup="/pod")
    job.node.raylets = [replace(job.node.raylets[0], scope="container")]
    job.node.scopes.append(ScopeReading("container", 16 * GIB, 16 * GIB, 20 * GIB, "/pod"))
    job.sweep()
    job.node.raylets, job.node.scopes = [], job.node.scopes[:1]
    job.sweep()
    assert (job.curve.used_bytes, job.curve.limit_bytes) == ([16 * GIB] * 2, 19 * GIB)
    assert [each.bytes for each in job.curve.layers if each.group == "train.py"] == [[GIB] * 2]


def test_the_pages_of_a_process_that_is_ending_are_not_put_down_to_a_stranger():
    job = Job()
    job.sweep()
    job.node.end(TRAINER)
    job.node.change(STRANGER, anonymous=30 * GIB)  # as the kernel counts, for one more moment
    job.sweep()
    last = {each.group or each.role: each.bytes[-1] / GIB for each in job.curve.layers}
    assert (last["Trainer"], last["unattributed"]) == (10, 20)
