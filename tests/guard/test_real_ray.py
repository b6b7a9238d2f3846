"""The guard on real Ray, with Ray's own killer armed against a stand-in for a container's files."""

import pytest

from harness.guard_trial import MIB, trial

pytestmark = [pytest.mark.ray, pytest.mark.timeout(500)]
slow = pytest.mark.slow


def restarted(outcome):
    return [notice["group"] for notice in outcome.said("guard_restart")]


def assert_saved(outcome):
    """The job itself fails if its trainer has lost its state."""
    assert (outcome.status, outcome.ray_kills) == (0, 0), outcome.output
    assert {each["event"] for each in outcome.incidents} == {"guard_restart"}
    assert set(restarted(outcome)) == {"Env"}


@pytest.mark.parametrize("meter", ["container", pytest.param("job", marks=slow)])
def test_a_job_that_leaks_more_than_its_room_finishes(meter):
    outcome = trial("--guard.restart=*", meter=meter, hook=True, room=400 * MIB, rooms=1.5)
    assert_saved(outcome)
    assert outcome.lives[0] > outcome.room / 2
    assert outcome.hook_calls[-1]["group"] == "Env"
    assert [call["kind"] for call in outcome.hook_calls].count("guard_restart") == 1
    closing_lines = outcome.output.rpartition("finished in")[2]
    assert "The guard restarted Env" in closing_lines and "Env was still growing" in closing_lines


@slow
@pytest.mark.parametrize("flags", [(), ("--guard.restart=*", "--guard.dry-run")])
def test_without_the_guard_or_in_a_dry_run_ray_kills(flags):
    outcome = trial(*flags, hook=bool(flags))
    assert outcome.ray_kills and outcome.status == 1, outcome.output
    assert not restarted(outcome) + outcome.said("guard_relief") + outcome.hook_calls
    assert bool(outcome.said("guard_dry_run")) == bool(flags)


@slow
def test_a_leaking_class_of_eight_is_saved():
    outcome = trial("--guard.restart=Env", actors=8, room=800 * MIB)
    assert_saved(outcome)


@slow
def test_garbage_is_collected_and_nothing_is_restarted():
    outcome = trial("--guard.restart=*", shape="garbage")
    assert (outcome.status, restarted(outcome)) == (0, []), outcome.output
    assert outcome.said("guard_relief")


@slow
@pytest.mark.parametrize("shape", ["sawtooth", "outsider"])
def test_memory_that_is_no_leak_of_an_actors_restarts_nothing(shape):
    outcome = trial("--guard.restart=*", shape=shape, rooms=2)
    assert not restarted(outcome), outcome.output
    assert shape == "outsider" or outcome.status == 0


@slow
def test_an_actor_that_ray_would_not_restart_is_left_alone_although_named():
    outcome = trial("--guard.restart=Env", restartable=False)
    assert (outcome.status, restarted(outcome)) == (1, [])
    assert "Set max_restarts" in outcome.said("guard_refusal")[0]["text"]


@slow
def test_of_two_servers_that_were_vouched_to_one_acts():
    outcome = trial("--guard.restart=Env", "--guard.assume-restartable=Env", servers=2)
    assert (outcome.status, outcome.ray_kills) == (0, 0), outcome.output
    counts = sorted(s.sum("guard_actions_total", action="restart") for s in outcome.scrapes)
    assert counts == [0, len(outcome.lives) - 1]
