"""Judges recordings of each scenario on real Ray and the real allocator; see gpu_recordings.py."""

import functools

import pytest

from harness import gpu_recordings
from ray_memory_exporter.gpu_check import facts
from ray_memory_exporter.gpu_check.scenarios import SCENARIOS

CARD = 80 << 30
snapshots = functools.cache(gpu_recordings.snapshots)


def failure(name):
    (event,) = (e for s in snapshots(name) for e in s.new_events if e.allocation and e.count)
    return event.allocation


@pytest.mark.parametrize("name", SCENARIOS)
def test_each_scenario_is_measured_as_it_was_planted(name):
    scenario = SCENARIOS[name]
    assert facts.measured(snapshots(name)) == facts.expected(scenario)
    if scenario.reason:
        assert (failure(name).method, failure(name).gpu.gpu) == (scenario.method, "2")


def test_an_engines_child_counts_for_its_actor():
    (neighbour,) = failure("neighbours_child").others
    assert neighbour.owner.labels.group == "RolloutServer"
    assert neighbour.pid != int(neighbour.owner.labels.pid)
    assert neighbour.allocator.private_pools == pytest.approx(0.75 * CARD)
    assert failure("in_a_child").own.owner.labels.group == "RolloutServer"


def test_an_actor_that_dies_as_it_is_built_has_its_class():
    assert failure("mask_in_constructor").own.owner.labels[2:4] == ("actor", "Trainer")


def test_a_sleeping_pool_is_taken_off_the_tensors():
    own = failure("beside_own_sleeping_pool").own.allocator
    assert (own.allocated, own.asleep) == pytest.approx((0.75 * CARD, 0.6 * CARD), abs=0.01 * CARD)


def test_an_engine_that_takes_turns_holds_its_pool_only_while_it_is_awake():
    engines = [
        on.values()
        for each in snapshots("taking_turns")
        for process, on in each.allocators.items()
        if process.labels.group == "Engine"
    ]
    states = {(round(a.allocated / CARD, 2), round(a.asleep / CARD, 2)) for (a,) in engines}
    assert states == {(0.65, 0), (0, 0.65)}


def test_each_method_has_its_rise():
    rises = {m.method: m.gpu_rise for each in snapshots("taking_turns") for m in each.methods}
    assert rises["update_actor"] == pytest.approx(0.6 * CARD, rel=0.001)
    assert rises["offload"] == 0
