"""Calls in the live forecast and in `replay`. The promises have loads and warm-ups."""

import pytest

from harness.phased_job import THRESHOLD, PhasedJob
from ray_memory_exporter.forecast.replay import Replay
from ray_memory_exporter.history.levels import levels
from ray_memory_exporter.model.readings import CallReading

BASE = 20  # GiB, as all sizes here


class Job(PhasedJob):
    """Also feeds each of its readings to `replay`."""

    def __init__(self):
        super().__init__()
        self.replay, self.replayed, self.told = Replay(), [], []
        self.start("Trainer", BASE - 1)
        self.actor = self.start("Env", 1)

    def observe(self, snapshot):
        super().observe(snapshot)
        [level], now = levels(snapshot), snapshot.time
        if not self.told:
            self.told += [(now, each.subject.holder) for each in self.outlook.warnings]
        rows = [(who.key[0], who.labels.group, size) for who, size in level.processes.items()]
        calls = [CallReading(each.process.key, *each[1:10]) for each in level.calls]
        changes = self.replay.feed(now, level.capacity, level.threshold, level.used, rows, calls)
        self.replayed += [(now, each.pid) for each in changes]

    def share_left(self):
        """Of the five minutes in which the actor fills the node."""
        [(began, named)] = self.told
        assert named == self.actor and self.replayed[0] == (began, self.actor.key[0])
        return (self.now - began) / (self.now - self.actor.key[1])


@pytest.mark.parametrize("count", [15, 30, 100])
def test_what_stays_after_each_call_is_named_with_half_of_its_time_left(count):
    job, each = Job(), (THRESHOLD - BASE) / count
    for _ in range(count):
        job.call(job.actor, "step", each, each, seconds=0.1, then=300 / count - 1)
    assert job.share_left() >= 0.5


def test_what_another_method_frees_has_not_stayed():
    job = Job()
    for _ in range(60):
        job.sizes[job.actor] += 0.55
        job.call(job.actor, "wake", 2, 2, seconds=1)
        job.call(job.actor, "sleep", 0, -2, seconds=1)
    assert job.sizes[job.actor] > 33 and not job.told


def test_a_restart_of_one_of_a_pools_leakers_puts_the_end_off():
    job = PhasedJob()
    job.start("Trainer", BASE)
    pool = [job.start("Env", 1) for _ in range(4)]
    job.wait(60)

    def leak(seconds):
        end = job.now + seconds
        while (then := job.now) < end:
            job.wait(1)
            for each in pool:
                job.sizes[each] += (job.now - then) / 16

    leak(278)  # to 1 GiB below the threshold
    del job.sizes[pool.pop()]
    pool.append(job.start("Env", 1))
    leak(6)
    left = job.outlook.exhaustion[job.resource].at - job.now
    assert left == pytest.approx(job.headroom / (4 / 16), rel=0.3)
