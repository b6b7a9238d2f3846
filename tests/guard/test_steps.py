"""The guard from forecast to act, on a quick twin of a node."""

from itertools import pairwise

import pytest

from harness.guarded_node import MIB, RESTARTABLE, GuardedNode
from ray_memory_exporter.actions.guard.policy import RestartPolicy
from ray_memory_exporter.actions.guard.settings import Cap
from ray_memory_exporter.views import guard_metrics

LIMIT, REST, BASE = 2000 * MIB, 600 * MIB, 70 * MIB


def leak(rate=25 * MIB, every=0.1, base=BASE):
    return lambda age: base + rate * every * (age // every)


def square(height, period):
    return lambda age: BASE + height * (age / period % 1 > 0.6)


def leaking_node(size=None, policy=RESTARTABLE, **settings):
    node = GuardedNode(LIMIT, REST, **{"restart": ("*",)} | settings)
    node.start("Trainer", lambda _: 300 * MIB)
    node.start("Env", size or leak(), policy=policy)
    return node


def restarted(node):
    return {process.labels.group for process, _ in node.restarts}


def reasons(node):
    return {reason for _, _, reason in node.counts.refusals}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("mib_a_second", "every"), [(25, 0.1), (25, 1), (80, 0.1), (2, 5)])
def test_a_leaker_is_restarted_late_and_in_time(mib_a_second, every, seed):
    node = leaking_node(leak(mib_a_second * MIB, every), seed=seed)
    room = node.threshold - node.usage("host")
    node.run(3.6 * room / mib_a_second / MIB)
    assert not node.is_dead
    assert restarted(node) == {"Env"}
    assert [held - BASE > 0.9 * room for _, held in node.restarts] == [True] * 3


def test_without_leave_to_restart_the_job_dies():
    node = leaking_node(restart=()).run(120)
    assert node.is_dead
    assert not node.restarts


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("whose", ["Trainer", "Env"])
def test_room_is_left_for_the_jobs_own_peaks(whose, seed):
    cycle, slow = square(400 * MIB, 7), leak(4 * MIB)
    node = GuardedNode(LIMIT, REST, seed, restart=("*",))
    node.start("Trainer", cycle if whose == "Trainer" else lambda _: BASE)
    node.start("Env", slow if whose == "Trainer" else lambda age: slow(age) + cycle(age) - BASE)
    node.run(700)
    assert not node.is_dead
    assert restarted(node) == {"Env"}
    assert len(node.restarts) in (3, 4)


@pytest.mark.parametrize("mib_a_second", [3, 12])
def test_a_leaking_class_is_restarted_one_at_a_time(mib_a_second):
    node = GuardedNode(3000 * MIB, REST, restart=("Env",))
    for _ in range(8):
        node.start("Env", leak(mib_a_second * MIB))
    node.run(900 / mib_a_second)
    times = [notice.time for notice in node.said("guard_restart")]
    assert not node.is_dead
    assert len({process.labels.actor_id for process, _ in node.restarts}) == 8
    assert min(late - early for early, late in pairwise(times)) > 1


def test_a_leak_that_pauses_near_the_line_is_still_caught():
    steady = leak()
    node = leaking_node(lambda age: steady(age if age < 34 else max(34, age - 20))).run(70)
    assert (node.is_dead, len(node.restarts)) == (False, 1)


def test_a_new_life_that_is_loading_is_not_taken_for_the_leaker():
    node = GuardedNode(4000 * MIB, REST, restart=("Env",))
    for _ in range(4):
        node.start("Env", lambda age: 600 * MIB * min(1, age / 8) + 2 * MIB * age)
    node.run(600)
    assert not node.is_dead
    assert min(held for _, held in node.restarts) > 700 * MIB


@pytest.mark.parametrize("period", [3, 20, 200])
def test_a_sawtooth_at_nine_tenths_is_left_alone(period):
    height = 0.9 * LIMIT - REST - 300 * MIB - BASE
    node = leaking_node(lambda age: BASE + height * (age / period % 1)).run(5 * period + 30)
    assert (node.is_dead, node.restarts, reasons(node)) == (False, [], set())


@pytest.mark.parametrize("role", ["other", "driver", "task", "system"])
@pytest.mark.parametrize("hog", [leak(), lambda age: 0 if age < 60 else 700 * MIB])
def test_memory_that_someone_else_took_restarts_nothing(role, hog):
    node = leaking_node(leak(3 * MIB))
    node.start("hog", hog, role)
    node.run(100)
    assert (node.is_dead, node.restarts, reasons(node)) == (True, [], {"someone_else"})
    assert "hog" in node.said("guard_refusal")[0].text


def test_memory_of_no_visible_process_restarts_nothing():
    node = GuardedNode(LIMIT, lambda now: REST + 25 * MIB * now, restart=("*",))
    node.start("Env", leak(3 * MIB))
    assert (node.run(100).is_dead, node.restarts, reasons(node)) == (True, [], {"someone_else"})


@pytest.mark.parametrize(
    ("policy", "reason", "advice"),
    [
        (RestartPolicy(0, 0, -1), "no_max_restarts", "Set max_restarts"),
        (RestartPolicy(2, 2, -1), "no_restarts_left", "used up its max_restarts"),
        (RestartPolicy(-1, 0, 0), "no_max_task_retries", "Set max_task_retries"),
        (RestartPolicy(-1, 1, 1), "no_retries_left", "used up max_task_retries"),
        (RestartPolicy(-1, 0, -1, 1), "owns_actors", "would die with it"),
        (None, "cannot_tell", "--guard.assume-restartable"),
    ],
)
def test_it_holds_back_early_if_the_actor_would_not_come_back(policy, reason, advice):
    node = leaking_node(policy=policy, restart=("Env",)).run(100)
    (refusal,) = node.said("guard_refusal")
    assert (node.restarts, reasons(node)) == ([], {reason})
    assert advice in refusal.text
    assert refusal.time < 15


def test_vouching_counts_only_where_no_agent_knows_better():
    assert leaking_node(policy=None, assume_restartable=("Env",)).run(60).restarts
    known = leaking_node(policy=RestartPolicy(0, 0, 0), assume_restartable=("Env",))
    assert not known.run(60).restarts


def test_a_dry_run_says_each_step_and_takes_none():
    node = leaking_node(dry_run=True, hook="save").run(60)
    relief, hook, restart = (notice.text for notice in node.notices)
    assert (node.is_dead, node.acts) == (True, [])
    assert ("give memory back" in relief, "hook" in hook, "restart Env" in restart) == (True,) * 3


def test_garbage_is_collected_again_and_again_and_nothing_is_restarted():
    node = GuardedNode(LIMIT, REST, restart=("*",), hook="save")
    node.start("Env", leak(), is_garbage=True)
    node.run(300)
    assert not node.is_dead
    assert set(node.acts) == {"relieve"}


@pytest.mark.parametrize("hook_seconds", [0.1, 10_000])
def test_the_steps_come_in_order_and_a_hung_hook_stops_none(hook_seconds):
    node = leaking_node(hook="save")
    node.hook_seconds = hook_seconds
    assert not node.run(90).is_dead
    assert node.acts == ["relieve", "hook", "hook", "restart", "hook", "restart"]


def test_the_hook_comes_once_and_as_early_as_asked():
    node = leaking_node(leak(MIB / 4), restart=(), hook="save", hook_lead_seconds=600).run(5000)
    (call,) = node.said("guard_hook")
    assert node.is_dead
    assert node.clock.now() - call.time == pytest.approx(600, abs=60)


def test_a_cap_holds_however_much_room_there_is():
    node = GuardedNode(100 * LIMIT, REST, caps=(Cap("E*", 500 * MIB),))
    node.start("Trainer", lambda _: 900 * MIB)
    node.start("Env", leak())
    node.run(100)
    assert restarted(node) == {"Env"}
    assert all(500 * MIB < held < 560 * MIB for _, held in node.restarts)


def test_it_gives_up_on_a_restart_loop():
    node = leaking_node(lambda _: 600 * MIB, caps=(Cap("Env", 500 * MIB),)).run(300)
    (alert,) = node.said("RayMemoryGuardGaveUp")
    assert len(node.restarts) == 6
    assert (alert.severity, alert.group) == ("critical", "Env")
    assert 'raymem_guard_gave_up{scope="host",group="Env"} 1' in guard_metrics.render(node.counts)


def test_it_gives_up_when_restarts_give_nothing_back():
    node = GuardedNode(100 * LIMIT, REST, caps=(Cap("Env", 500 * MIB),))
    node.start("Env", leak())
    node.frees_memory = False
    (alert,) = node.run(200).said("RayMemoryGuardGaveUp")
    assert len(node.restarts) == 2
    assert "gave no memory back" in alert.text


def test_it_leaves_a_class_to_the_guard_that_has_it():
    node = leaking_node(hook="save")
    node.is_in_charge = False
    assert (node.run(60).acts, reasons(node)) == ([], {"other_guard"})


def test_far_from_the_line_it_takes_no_turn_of_its_own():
    node = leaking_node(lambda _: BASE).run(600)
    assert node.steps < 600 / 5
