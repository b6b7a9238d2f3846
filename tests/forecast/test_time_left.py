"""The time left after memory is freed: peaks that will not come again take no room."""

import pytest

from tests.forecast.made_up_job import GIB, MEMORY, MIB, Job, ramp

RATE = 2 * MIB


def seconds_left(job):
    return job.outlook.exhaustion[MEMORY].at - job.now


def room(job):
    return 0.95 * job.limit - job.used


def run_until(job, room_left):
    job.run(10**4, lambda _: room(job) < room_left)
    assert job.outlook.warnings


def test_each_restart_of_a_leaker_gives_its_room_back():
    job = Job(4 * GIB, 2, rest=GIB)
    job.start("Scorer", ramp(RATE / 2))
    leaker = job.start("Env", ramp(RATE / 2))
    for _ in range(3):
        run_until(job, 30 * MIB)
        job.end(leaker)
        leaker = job.start("Env", ramp(RATE / 2))
        rate = job.run(5).exhaustion[MEMORY].bytes_per_second
        assert seconds_left(job) == pytest.approx(room(job) / rate, rel=0.2)


@pytest.mark.parametrize(("ends", "comes_late"), [(False, False), (True, False), (True, True)])
def test_so_does_a_neighbour_that_frees_its_memory_or_ends(ends, comes_late):
    job = Job(8 * GIB, 5, rest=GIB)
    job.start("Env", ramp(RATE))
    if comes_late:
        run_until(job, GIB + 200 * MIB)
    neighbour = job.start("Cache", lambda _: GIB)
    run_until(job, 50 * MIB)
    job.sizes[neighbour] = lambda _: 50 * MIB
    if ends:
        job.end(neighbour)
    job.run(10)
    assert seconds_left(job) == pytest.approx(room(job) / RATE, rel=0.2)


@pytest.mark.parametrize("role", [None, "task", "actor"])
def test_peaks_that_come_and_go_still_take_their_room(role):
    """With a role, each peak is a process of its own."""
    job = Job(8 * GIB, 5, rest=GIB)
    job.start("Env", ramp(RATE))
    saver = job.start("Saver", lambda _: 0)
    job.read()
    while room(job) > 2 * GIB:
        job.run(200)
        if role:
            saver = job.start("Saver", None, role)
        job.sizes[saver] = lambda _: GIB
        job.run(20)
        job.sizes[saver] = lambda _: 0
        if role:
            job.end(saver)
        job.run(60)
    assert seconds_left(job) == pytest.approx((room(job) - GIB) / RATE, rel=0.25)
