"""A sum and its only growing part agree."""

import random

import pytest

from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.history.levels import Level, Resource, Subject, objects_of
from ray_memory_exporter.history.timeline import History
from tests.forecast.made_up_job import GIB, MIB, Job, ramp


def test_a_group_and_the_total_grow_as_soon_as_their_process_is_warned_of():
    job = Job(2 * GIB, 1, rest=GIB)
    leaker = job.start("Env", ramp(25 * MIB, start=60))
    job.run(100, lambda outlook: outlook.warnings)
    assert job.now < 85  # before any trend
    assert job.rate(None) == job.rate(leaker.group) == job.rate(leaker) > 0


def test_a_group_grows_with_its_leaker_among_noisy_others():
    job, noise = Job(100 * GIB, 2), random.Random(0)
    job.start("Env", lambda _: GIB + noise.uniform(0, 400 * MIB))
    leaker = job.start("Env", ramp(16 * MIB))
    job.run(100, lambda _: job.rate(leaker))
    assert job.rate(leaker.group) == pytest.approx(16 * MIB, rel=0.3)


def test_memory_that_moves_within_a_group_is_no_growth_of_it():
    job = Job(100 * GIB, 2)
    job.start("Env", ramp(-10 * MIB, base=4 * GIB))
    taker = job.start("Env", ramp(10 * MIB))
    job.run(100)
    assert (job.rate(taker) > 0, job.rate(taker.group), job.rate(None)) == (True, 0, 0)


@pytest.mark.parametrize("store_mib", [1600, 5000])
def test_spill_files_grow_with_their_owner_once_the_store_is_full(store_mib):
    history, owner = History(), Job(GIB).start("Buffer", None)
    forecaster = Forecaster(history, ForecastSettings())
    spill = Resource("spill", ("host", "s", "n", "sda"))
    for now in range(1, 106):
        owned = 20 * MIB * now
        spilled = max(0, owned - store_mib * MIB) // (200 * MIB) * 200 * MIB
        levels = Level(spill, spilled), Level(objects_of("host"), owned, processes={owner: owned})
        history.record(now, levels)
        outlook = forecaster.update(now, levels)
    assert outlook.rate(Subject(spill)) == pytest.approx(20 * MIB * bool(spilled), rel=0.2)
