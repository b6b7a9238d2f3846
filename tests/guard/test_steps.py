"""The guard from forecast to act, on a quick twin of a node."""

import math
from itertools import pairwise

import pytest

from harness.guarded_node import MIB, RESTARTABLE, GuardedNode
from ray_memory_exporter.guard.policy import RestartPolicy
from ray_memory_exporter.settings import Cap
from ray_memory_exporter.views import guard_metrics

LIMIT, REST, BASE = 2000 * MIB, 600 * MIB, 70 * MIB
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.extended) for seed in (1, 2))]


def leak(rate=25 * MIB, every=0.1, base=BASE):
    return lambda age: base + rate * every * (age // every)


def ramp(height, seconds):
    return lambda age: BASE + height * min(1, age / seconds)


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


@pytest.mark.parametrize("seed", SEEDS)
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


@pytest.mark.parametrize("seed", SEEDS)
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


@pytest.mark.parametrize("mib_a_second", [pytest.param(3, marks=pytest.mark.extended), 12])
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


@pytest.mark.extended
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


@pytest.mark.parametrize("hogs", [1, 2])
@pytest.mark.parametrize("is_named", [True, False])
def test_an_actor_or_class_that_it_may_restart_is_never_called_someone_else(is_named, hogs):
    """A sudden rise is no climb, so whoever took it is to blame, but is no target yet."""
    node = leaking_node(leak(3 * MIB), restart=("Env", "Hog") if is_named else ("Env",))
    for _ in range(hogs):
        node.start("Hog", lambda age: (BASE if age < 60 else 700 * MIB) / hogs)
    node.run(65)
    blamed = [each.group for each in node.said("guard_refusal") if "no actor that" in each.text]
    assert blamed == ([] if is_named else ["Hog"])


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
        (RESTARTABLE._replace(owns_actors=True), "owns_actors", "would die with it"),
        (RESTARTABLE._replace(owns_objects=True), "owns_objects", "Return the values"),
        (RESTARTABLE._replace(arguments="lost"), "lost_arguments", "ray.put(data)"),
        (RESTARTABLE._replace(arguments="unknown"), "unknown_arguments", "assume-restartable"),
        (RESTARTABLE._replace(library="ray"), "rays_own", "keeps its own state"),
        (RestartPolicy(0, 0, 0, in_process_group=True), "in_process_group", "--guard.hook"),
        (RestartPolicy(0, 0, 0, "rllib"), "no_max_restarts", "restart_failed_env_runners=True"),
        (RestartPolicy(9, 9, 0, "rllib"), "no_restarts_left", "max_num_env_runner_restarts"),
        (RestartPolicy(0, 0, 0, "data"), "no_max_restarts", "map_batches"),
        (RestartPolicy(0, 0, 0, "train"), "restarts_the_run", "FailureConfig"),
        (None, "cannot_tell", "--guard.assume-restartable"),
    ],
)
def test_it_holds_back_early_if_the_actor_would_not_come_back(policy, reason, advice):
    node = leaking_node(policy=policy, restart=("Env",)).run(100)
    (refusal,) = node.said("guard_refusal")
    assert (node.restarts, reasons(node)) == ([], {reason})
    assert advice in refusal.text
    assert refusal.time < 15


@pytest.mark.parametrize(
    ("policy", "is_restarted"),
    [
        (None, True),
        (RestartPolicy(-1, 0, 0), True),
        (RESTARTABLE._replace(owns_objects=True, owns_actors=True, arguments="unknown"), True),
        (RestartPolicy(0, 0, 0, "train", in_process_group=True), True),
        (RestartPolicy(0, 0, 0), False),
        (RESTARTABLE._replace(arguments="lost"), False),
        (RESTARTABLE._replace(library="ray"), False),
    ],
)
def test_vouching_counts_unless_the_actor_is_known_to_stay_dead(policy, is_restarted):
    node = leaking_node(policy=policy, assume_restartable=("Env",)).run(60)
    assert bool(node.restarts) == is_restarted


@pytest.mark.parametrize(
    ("policy", "acts"),
    [
        (RestartPolicy(1000, 0, 0, "rllib", owns_objects=True), ["relieve", "restart"]),
        (RestartPolicy(0, 0, 0, "serve", "lost"), ["relieve", "drain", "restart"]),
    ],
)
def test_a_library_that_replaces_its_actors_needs_no_options(policy, acts):
    node = leaking_node(policy=policy).run(60)
    assert (node.is_dead, node.acts) == (False, acts)


def test_a_cap_waits_for_a_replicas_long_request():
    node = leaking_node(
        leak(5 * MIB), RestartPolicy(0, 0, 0, "serve"), caps=(Cap("Env", 200 * MIB),)
    )
    node.busy_until = 60
    (restart,) = node.run(90).said("guard_restart")
    assert 60 < restart.time < 85


def test_a_cap_is_not_enforced_on_an_old_answer():
    node = leaking_node(leak(5 * MIB), restart=(), caps=(Cap("Env", 200 * MIB),)).run(20)
    node.is_agent_silent = True
    assert not node.run(30).restarts
    node.is_agent_silent = False
    assert node.run(10).restarts


def test_an_idle_first_call_does_not_make_a_leaker_a_load():
    node = GuardedNode(100 * LIMIT, REST, caps=(Cap("Env", 500 * MIB),))
    node.start("Env", leak(), load=(None, False))
    assert (len(node.run(100).restarts), node.counts.given_up) == (5, set())


def test_it_gives_up_on_a_cap_below_a_load_that_no_call_shows():
    node = GuardedNode(100 * LIMIT, REST, caps=(Cap("Model", 250 * MIB),))
    node.start("Model", ramp(260 * MIB, 45))
    (alert,) = node.run(600).said("RayMemoryGuardGaveUp")
    assert (len(node.restarts), "Raise its cap" in alert.text) == (6, True)


def test_a_signal_that_fails_is_sent_again():
    node = leaking_node()
    node.failing_signals = 1
    node.run(60)
    assert (node.is_dead, len(node.restarts), reasons(node)) == (False, 1, {"cannot_signal"})


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("seconds", [8, 60])
@pytest.mark.parametrize("in_constructor", [True, False])
def test_a_load_to_93_percent_is_left_alone(in_constructor, seconds, seed):
    node = GuardedNode(2048 * MIB, REST, seed, restart=("*",))
    weights = 0.93 * node.limit - REST - BASE
    node.start("Model", ramp(weights, seconds), load=(seconds, in_constructor))
    node.run(seconds + 120)
    assert (node.is_dead, node.acts, node.notices) == (False, [], [])


def test_a_leak_on_top_of_a_large_load_is_still_restarted():
    node, load = GuardedNode(LIMIT, REST, restart=("*",)), ramp(900 * MIB, 10)
    node.start("Env", lambda age: load(age) + 10 * MIB * max(0, age - 10), load=(10, True))
    assert (node.run(150).is_dead, len(node.restarts)) == (False, 3)


def test_one_call_that_fills_the_node_is_restarted_at_the_brink_but_not_for_ever():
    node = GuardedNode(LIMIT, REST, restart=("*",))
    node.start("Env", leak(), load=(math.inf, False))
    (alert,) = node.run(600).said("RayMemoryGuardGaveUp")
    assert [held + REST > 0.99 * node.threshold for _, held in node.restarts] == [True] * 3
    assert "split that call" in alert.text


@pytest.mark.parametrize("in_constructor", [True, False])
def test_it_gives_up_loudly_on_a_cap_below_the_load(in_constructor):
    node = GuardedNode(100 * LIMIT, REST, caps=(Cap("Model", 250 * MIB),))
    node.start("Model", ramp(260 * MIB, 45), load=(45, in_constructor))
    (alert,) = node.run(600).notices
    assert (alert.kind, alert.severity, alert.time < 45) == (
        "RayMemoryGuardGaveUp",
        "critical",
        True,
    )
    assert "Raise the cap" in alert.text
    assert (node.acts, len(node.counts.given_up)) == ([], 1)


def test_a_cap_holds_again_once_a_peak_in_the_load_is_over():
    node = GuardedNode(100 * LIMIT, REST, caps=(Cap("Env", 500 * MIB),))
    node.start(
        "Env", lambda age: 600 * MIB if 1 < age < 20 else BASE + 5 * MIB * age, load=(20, True)
    )
    states = [each.state for each in node.run(100).said("RayMemoryGuardGaveUp")]
    assert states[:2] == ["firing", "resolved"]
    assert [500 * MIB < held < 530 * MIB for _, held in node.restarts] == [True]


@pytest.mark.parametrize("settings", [{}, {"restart": (), "caps": (Cap("Env", 700 * MIB),)}])
def test_a_capture_starts_in_time_before_the_restart(settings):
    node = leaking_node(**settings).run(45)
    ((began, _), *_), (restart, *_) = node.captures, node.said("guard_restart")
    assert restart.time - began > 8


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
    [relief], restart = node.said("guard_relief"), node.said("guard_restart")[0]
    assert relief.text.endswith("freed nothing, so its memory is really in use.")
    assert restart.text.endswith("garbage had freed nothing. Its state is lost.")


@pytest.mark.extended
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
    node = leaking_node(lambda age: 600 * MIB if age else BASE, caps=(Cap("Env", 500 * MIB),))
    node.run(300)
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


def test_a_pool_that_may_not_be_restarted_is_named_as_a_warning_would_name_it():
    node = GuardedNode(LIMIT, REST, restart=("Trainer",))
    for _ in range(6):
        node.start("Env", leak(8 * MIB))
    (refusal,) = node.run(100).said("guard_refusal")
    assert (refusal.group, refusal.pid) == ("Env", None)


def test_a_class_that_is_being_restarted_is_never_said_to_be_someone_else():
    node = GuardedNode(3000 * MIB, REST, restart=("Env",))
    for _ in range(2):
        node.start("Env", lambda age: 500 * MIB * min(1, age / 8) + 10 * MIB * age, load=(8, True))
    node.run(170)
    assert (node.is_dead, restarted(node), reasons(node)) == (False, {"Env"}, set())
