import pytest

from tests.forecast.made_up_job import MEMORY, MIB, Job, ramp, sawtooth


def small_node():
    job = Job(2000 * MIB, 1, rest=500 * MIB)
    job.with_rushes = True
    job.start("Trainer", sawtooth(200 * MIB, 6))
    job.run(30)
    return job


@pytest.mark.parametrize("rate", [25 * MIB, 150 * MIB])
def test_each_life_of_a_fast_leaker_is_seen_within_seconds(rate):
    job = small_node()
    for _ in range(3):
        leaker = job.start("Leaker", ramp(rate))
        rush = job.run(5.5).rushes[MEMORY]
        assert list(rush.growers) == [leaker]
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
    assert set(job.read().rushes[MEMORY].growers) == set(pool)


def test_a_sawtooth_near_the_threshold_is_no_rush():
    job = Job(2000 * MIB, 1, rest=1000 * MIB)
    job.with_rushes = True
    job.start("Trainer", sawtooth(750 * MIB, 20))
    job.run(600)
    assert not [outlook for outlook in job.outlooks if outlook.rushes and outlook.time > 22]


def test_a_step_of_another_process_is_told_apart_from_the_climb():
    job = small_node()
    leaker = job.start("Leaker", ramp(5 * MIB))
    job.run(40)
    hog = job.start("hog", lambda _: 700 * MIB, role="other")
    rush = job.read().rushes[MEMORY]
    assert list(rush.growers) == [leaker]
    assert rush.risers[hog.group] == 700 * MIB


def test_one_spike_is_not_expected_to_come_again():
    job = Job(2000 * MIB, 1, rest=500 * MIB)
    job.with_rushes = True
    job.start("Loader", lambda age: (900 if 5 < age < 10 else 100) * MIB)
    job.run(20)
    job.start("Leaker", ramp(25 * MIB))
    assert job.run(20).rushes[MEMORY].peak == job.used
