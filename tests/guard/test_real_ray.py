"""The guard on real Ray, with Ray's own killer armed against a stand-in for a container's files."""

import re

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
def test_a_sawtooth_restarts_nothing():
    outcome = trial("--guard.restart=*", shape="sawtooth", rooms=2)
    assert (outcome.status, restarted(outcome)) == (0, []), outcome.output


@slow
def test_memory_that_an_outsider_took_restarts_nothing():
    outcome = trial("--guard.restart=*", shape="outsider", rooms=2)
    assert not restarted(outcome), outcome.output
    assert "no actor that it may restart" in outcome.said("guard_refusal")[0]["text"]


@slow
@pytest.mark.parametrize(
    ("shape", "advice"),
    [("large_argument", "ray.put(data)"), ("shared_object", "Return the values")],
)
def test_an_actor_whose_restart_would_fail_the_job_is_left_past_its_cap(shape, advice):
    outcome = trial("--guard.cap=Env=200MiB", shape=shape, rooms=0.6)
    assert (outcome.status, restarted(outcome)) == (0, []), outcome.output
    (refusal,) = outcome.said("guard_refusal")
    assert advice in refusal["text"]


@slow
def test_a_model_that_loads_to_93_percent_in_one_call_is_left_alone():
    outcome = trial("--guard.restart=*", shape="load", room=1336 * MIB, rate=60 * MIB)
    assert (outcome.status, outcome.ray_kills) == (0, 0), outcome.output
    assert float(re.search(r"loaded to (.+)%", outcome.output)[1]) == pytest.approx(93, abs=1)
    assert not [each for each in outcome.notices if "guard" in each["kind"].lower()]


@slow
def test_it_gives_up_loudly_on_a_cap_below_the_load():
    outcome = trial("--guard.cap=Env=250MiB", shape="load", load=260 * MIB, rate=12 * MIB)
    assert (outcome.status, restarted(outcome)) == (0, []), outcome.output
    (alert,) = outcome.said("RayMemoryGuardGaveUp")
    assert "Raise the cap" in alert["text"]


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
