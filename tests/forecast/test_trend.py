import random
from statistics import median

import pytest

from ray_memory_exporter.forecast.blame import blame
from ray_memory_exporter.forecast.trend import last_trend, trend_at
from ray_memory_exporter.history.levels import Subject
from tests.forecast.made_up_job import GIB, HOUR, MEMORY, MIB, MINUTE, Job, ramp, sawtooth


def culprits_of_a_death(job, *processes):
    past = job.history.past()
    growths = {who: last_trend(past, Subject(MEMORY, who), job.now).growth for who in processes}
    return blame({who: growth.gained for who, growth in growths.items() if growth}).culprits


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
    assert trend_at(job.history.past(), Subject(MEMORY, model)).state == "flat"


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
    trend = last_trend(past, Subject(MEMORY, leaker))
    assert trend.bytes_per_second == pytest.approx(50 * MIB, rel=0.25)
    assert last_trend(past, Subject(MEMORY, model)).state == "flat"
    assert list(culprits_of_a_death(job, model, leaker)) == [leaker]


@pytest.mark.parametrize("spacing", [1, 2, 5])
@pytest.mark.parametrize("step", [1, 3])
def test_a_model_that_has_loaded_is_not_blamed_for_the_steps_of_another(spacing, step):
    job = Job(4 * GIB, spacing)
    model = job.start("Model", ramp(150 * MIB, stop=7))
    job.run(29)
    leaker = job.start("Leaker", lambda t: 200 * MIB * min(3, 1 + t // step))
    job.run(3 * step)
    assert set(culprits_of_a_death(job, model, leaker)) <= {leaker}


@pytest.mark.parametrize("stall", [0, 8])
@pytest.mark.parametrize("count", [2, 5, 40])
def test_each_of_many_equal_leakers_led_to_the_death(count, stall):
    job = Job(64 * GIB, 1)
    pool = [job.start("Env", ramp(10 * MIB, stop=40)) for _ in range(count)]
    job.run(39 + stall)
    past = job.history.past()
    rates = [last_trend(past, Subject(MEMORY, each)).bytes_per_second for each in pool]
    assert rates == pytest.approx([10 * MIB] * count, rel=0.25)


@pytest.mark.parametrize("load", [1, 20, 110])
@pytest.mark.parametrize("peak", [GIB, 6 * GIB])
def test_a_leak_below_an_earlier_peak_is_growth(peak, load):
    job, rate = Job(64 * GIB, 2), 100 * MIB / MINUTE
    leaker = job.start(
        "Leaker", lambda t: 2 * GIB + (peak * min(1, t / load) if t < 120 else rate * (t - 120))
    )
    job.run(10 * MINUTE)
    for holder in (leaker, leaker.group, None):
        assert job.rate(holder) == pytest.approx(rate, rel=0.1)


def test_a_leaker_s_next_lives_are_growth_of_its_class_and_of_the_node():
    job = Job(4 * GIB, 2)
    job.start("Env", ramp(0))
    for _ in range(3):
        leaker = job.start("Env", ramp(10 * MIB))
        job.run(70)
        for holder in (leaker, leaker.group, None):
            assert job.rate(holder) == pytest.approx(10 * MIB, rel=0.15)
        job.run(100)
        job.end(leaker)
        job.run(3)


@pytest.mark.parametrize(("every", "seconds"), [(60, 20), (60, 150), (60, 200), (30, 100)])
def test_a_few_steps_are_too_short_to_tell(every, seconds):
    job = Job(64 * GIB, 1)
    leaker = job.start("Leaker", lambda t: GIB + t // every * 200 * MIB)
    job.run(seconds)
    trend = trend_at(job.history.past(), Subject(MEMORY, leaker))
    assert trend.state != "flat" and trend.high > 100 * MIB / every


def test_the_interval_usually_holds_the_true_rate():
    trends = []
    for seed in range(20):
        job, noise = Job(64 * GIB, 5, seed), random.Random(seed)
        leaker = job.start("Leaker", lambda t, noise=noise: noise.gauss(GIB + MIB * t, 10 * MIB))
        job.run(300)
        trends.append(trend_at(job.history.past(), Subject(MEMORY, leaker)))
    assert sum(each.low < MIB < each.high for each in trends) >= 16
    assert median(each.high - each.low for each in trends) < MIB / 2
