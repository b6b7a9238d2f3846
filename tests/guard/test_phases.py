"""The guard leaves room for a known phase, and takes no phase for a leak."""

import pytest

from harness.guarded_node import MIB, GuardedNode
from tests.guard.test_steps import BASE, LIMIT, REST, SEEDS, leak, ramp, restarted

EXTENDED = pytest.mark.extended


def node_of(seed=0, leaks=2 * MIB, **settings):
    """It has 1160 MiB of room."""
    node = GuardedNode(LIMIT, REST, seed, restart=("*",), **settings)
    node.start("Trainer", lambda _: BASE)
    node.start("Env", leak(leaks))
    return node.run(10)


def save(node, mebibytes, period, seconds=1, group="Trainer"):
    for rise in mebibytes:
        node.call(group, "save", rise * MIB, seconds).run(period)
    return node


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("group", [pytest.param("Trainer", marks=EXTENDED), "Env"])
@pytest.mark.parametrize(
    ("period", "seconds"),
    [(400, 15), *(pytest.param(40, seconds, marks=EXTENDED) for seconds in (0.1, 15))],
)
def test_a_leaker_is_restarted_before_a_save_that_would_not_fit(period, seconds, group, seed):
    node = save(node_of(seed), [600] * (800 // period), period, seconds, group)
    assert (node.is_dead, restarted(node)) == (False, {"Env"})
    assert len(node.restarts) in (2, 3)


@pytest.mark.parametrize("seed", SEEDS)
def test_room_is_left_for_a_save_that_grows(seed):
    node = save(node_of(seed), range(300, 900, 40), 40)
    assert (node.is_dead, restarted(node)) == (False, {"Env"})


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("leaks", [0, MIB / 2])
@pytest.mark.parametrize("rises", [(400, 700, 1000, 1300), (500, 500, 500, 1300)])
def test_a_save_that_cannot_fit_runs_the_hook_and_restarts_nobody(rises, leaks, seed):
    node = save(node_of(seed, leaks, hook="save"), rises, 40, seconds=20)
    assert (node.is_dead, node.restarts, "hook" in node.acts) == (True, [], True)


def test_a_save_that_is_retried_after_a_kill_is_called_neither_a_leak_nor_someone_else():
    node = save(node_of(leaks=0), (400, 600, 800), 18, seconds=15)
    node.call("Trainer", "save", 1250 * MIB, 15).run(15)
    node.restart(next(iter(node.lives)), "Ray killed it")
    node.is_dead, node.restarts = False, []
    node.run(2).start("worker", ramp(20 * MIB, 15), role="idle")
    node.call("Trainer", "save", 1250 * MIB, 15).run(15)
    assert (node.is_dead, node.restarts, node.notices) == (True, [], [])
    assert [each.phase.method for each in node.outlook.warnings] == ["save"]


def test_a_save_that_only_just_fits_is_left_alone():
    node = save(node_of(leaks=0), (500, 500, 1155, 500), 40, seconds=20)
    assert (node.is_dead, node.restarts) == (False, [])


def test_a_first_call_that_loads_is_not_restarted_to_make_room_for_a_save():
    node = save(node_of(leaks=0), (600, 600), 30)
    node.start("Model", ramp(900 * MIB, 60), load=(60, False))
    assert (node.run(80).is_dead, node.restarts) == (False, [])


@pytest.mark.parametrize(("method", "calls"), [("preprocess", 1), ("save", 3)])
def test_no_room_is_left_for_a_call_that_is_not_expected_again(method, calls):
    node = node_of()
    for _ in range(calls):
        node.call("Trainer", method, 600 * MIB, 0.8).run(10)
    node.run(600)
    assert [held - BASE > 1100 * MIB for _, held in node.restarts] == [True]


def test_a_leak_in_a_long_call_is_not_excused_by_that_method_s_small_phase():
    node = save(node_of(leaks=0), (30, 30), 10, group="Env")
    node.call("Env", "save", 2000 * MIB, 80).run(80)
    assert (node.is_dead, restarted(node)) == (False, {"Env"})
