import pytest

from tests.forecast.made_up_job import MEMORY, MIB, Job, ramp, sawtooth


def small_node():
    job = Job(2000 * MIB, 1, rest=500 * MIB)
    job.start("Trainer", sawtooth(200 * MIB, 6))
    job.run(30)
    return job


@pytest.mark.parametrize("rate", [25 * MIB, 150 * MIB])
def test_each_life_of_a_fast_leaker_is_seen_within_seconds(rate):
    job = small_node()
    for _ in range(3):
        leaker = job.start("Leaker", ramp(rate))
        rush = job.run(5.5).rushes[MEMORY]
        assert [process for process, _ in rush.growers] == [leaker]
        assert rush.bytes_per_second == pytest.approx(rate, rel=0.1)
        rush = job.run(60, until=lambda outlook: job.used > 1600 * MIB).rushes[MEMORY]
        highest = (500 + 270) * MIB + ramp(rate)(job.now - leaker.key[1])
        assert highest - 30 * MIB < rush.peak < highest + 130 * MIB
        job.end(leaker)
        job.run(2)


def test_a_class_stays_in_sight_when_one_of_it_is_restarted():
    job = small_node()
    pool = [job.start("Env", ramp(3 * MIB, base=20 * MIB)) for _ in range(8)]
    job.run(30)
    job.end(pool.pop())
    assert {process for process, _ in job.read().rushes[MEMORY].growers} == set(pool)


def test_a_sawtooth_near_the_threshold_is_no_rush():
    job = Job(2000 * MIB, 1, rest=1000 * MIB)
    job.start("Trainer", sawtooth(750 * MIB, 20))
    job.run(600)
    assert not [outlook for outlook in job.outlooks if outlook.rushes and outlook.time > 22]
