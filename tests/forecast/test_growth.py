import random

import pytest

from ray_memory_exporter.forecast.growth import growth_at, last_growth
from ray_memory_exporter.history.levels import Subject
from tests.forecast.made_up_job import GIB, HOUR, MEMORY, MIB, MINUTE, Job, ramp, sawtooth


def rates_since(job, holder, time):
    return [o.rate(Subject(MEMORY, holder)) for o in job.outlooks if o.time > time]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("spacing", [1, 5, 15])
def test_a_leak_reads_its_rate_beside_a_sawtooth_and_a_loaded_model(spacing, seed):
    job = Job(24 * GIB, spacing, seed, rest=GIB)
    leaker = job.start("Leaker", ramp(3 * MIB))
    saw = job.start("Trainer", sawtooth(300 * MIB, 10))
    model = job.start("Model", ramp(30 * MIB, stop=20))
    job.run(150)
    job.restart_exporter()
    job.run(150)
    for holder in (leaker, leaker.group):
        assert rates_since(job, holder, 120) == pytest.approx(
            [3 * MIB] * len(rates_since(job, holder, 120)), rel=0.1
        )
    assert set(rates_since(job, saw, 120) + rates_since(job, model, 120)) == {0}
    ends = [o.exhaustion[MEMORY].at for o in job.outlooks if o.time > 120]
    truth = (0.95 * 24 * GIB - GIB - 1110 * MIB) / (3 * MIB)
    assert 0.93 * truth < min(ends) and max(ends) < 1.07 * truth
    assert not job.told


@pytest.mark.parametrize("seed", range(5))
def test_a_leak_shows_under_its_own_process_s_sawtooth(seed):
    job = Job(24 * GIB, 2, seed)
    leaker = job.start("Leaker", lambda t: sawtooth(150 * MIB, 7)(t) + 3 * MIB * t)
    job.run(150)
    assert job.rate(leaker) == pytest.approx(3 * MIB, rel=0.2)


@pytest.mark.parametrize("period", [3, 10, 47, 300, 1800])
def test_a_cycle_is_no_growth_after_its_first_turn(period):
    job = Job(24 * GIB, max(2, period / 60))
    saw = job.start("Trainer", sawtooth(2 * GIB, period))
    job.run(max(6 * period, 600))
    assert set(rates_since(job, saw, 1.2 * period + 10)) == {0}
    assert not [o for o in job.outlooks if o.exhaustion and o.time > 1.2 * period + 10]


def test_noise_is_no_growth():
    job, noise = Job(64 * GIB, 5), random.Random(1)
    noisy = [job.start("Env", lambda t: noise.gauss(2 * GIB, 20 * MIB)) for _ in range(4)]
    job.run(HOUR)
    assert {rate for each in noisy for rate in rates_since(job, each, 0)} == {0}


@pytest.mark.parametrize("load", [60, 600])
def test_growth_is_zero_soon_after_a_load_has_finished(load):
    job = Job(64 * GIB, 5)
    model = job.start("Model", ramp(10 * GIB / load, stop=load))
    job.run(load - 10)
    assert job.rate(model) == pytest.approx(10 * GIB / load, rel=0.1)
    job.run(3 * load)
    assert set(rates_since(job, model, 1.15 * load + 30)) == {0}
    assert growth_at(job.history.past(), Subject(MEMORY, model)) is None


def test_a_slow_leak_in_steps_has_its_mean_rate():
    job = Job(512 * GIB, 30)
    leaker = job.start("Saver", lambda t: 10 * GIB + t // (20 * MINUTE) * GIB)
    job.run(5 * HOUR)
    rates = rates_since(job, leaker, 3 * HOUR)
    assert rates == pytest.approx([3 * GIB / HOUR] * len(rates), rel=0.3)


@pytest.mark.parametrize("stall", [0, 8, 40])
def test_a_leak_that_stalls_at_the_limit_is_still_what_led_to_the_death(stall):
    job = Job(4 * GIB, 1)
    model = job.start("Model", ramp(50 * MIB, stop=9))
    job.run(12)
    leaker = job.start("Leaker", ramp(50 * MIB, stop=20))
    job.run(20 + stall)
    past = job.history.past()
    assert last_growth(past, Subject(MEMORY, leaker))[0] == pytest.approx(50 * MIB, rel=0.25)
    assert last_growth(past, Subject(MEMORY, model)) is None
