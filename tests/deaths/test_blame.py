"""Who is blamed for a kill when the largest process, or the victim, is the wrong answer."""

import pytest

from tests.deaths.scenes import GIB, MIB, Scene, event, finish, process, told
from tests.deaths.test_job_end import died


def load_then_leak(model_gib, step_mib, every, flat=22, models=1):
    """A model loads in 7 s and lies flat. A leaker then takes three steps, and is killed."""
    scene = Scene()

    def alive(loaded, steps):
        size = 60 * MIB + loaded * model_gib * GIB
        leaker = process(7, "Leaker", (60 + steps * step_mib) * MIB)
        return [*(process(20 + n, "Model", size) for n in range(models)), leaker]

    for second in range(7 + flat - 2 * every):
        scene.step(alive(min(1, second / 7), 0))
    for second in range(2 * every + 1):
        scene.step(alive(1, 1 + second // every))
    scene.step(alive(1, 0)[:-1], event("ray_oom_kill", 7))
    return told(scene.only)


@pytest.mark.parametrize("models", [1, 4])
@pytest.mark.parametrize(("every", "flat"), [(1, 22), (5, 22), (10, 45), (30, 300)])
@pytest.mark.parametrize(("model_gib", "step_mib"), [(1, 50), (2, 100), (4, 100), (2, 600)])
def test_a_load_that_has_ended_is_not_blamed_for_what_was_taken_after_it(
    model_gib, step_mib, every, flat, models
):
    verdict = load_then_leak(model_gib, step_mib, every, flat, models)
    assert verdict.death.as_json()["culprit_pid"] in (7, None)
    assert "Leaker (pid 7" in verdict.line.partition("Ray killed")[0]
    assert "bystander" not in verdict.text()
    assert not [line for line in verdict.gist if "Model" in line and "growing " in line]


def test_a_long_leak_is_still_blamed_when_another_takes_the_last_of_the_memory():
    scene = Scene()
    for minute in range(120):
        scene.step([process(7, "Leaker", (1 + minute) * GIB)], seconds=60)
    for second in range(20):
        scene.step([process(7, "Leaker", 120 * GIB), process(9, "Task", second * 200 * MIB)])
    scene.step([process(7, "Leaker", 120 * GIB)], event("ray_oom_kill", 9))
    assert told(scene.only).death.as_json()["culprit_pid"] == 7


def fill_the_store(is_owner_known, rests=0, private_mib=0):
    """Ray's figure for the producer includes the store's pages that it wrote."""
    scene, producer = Scene(), process(7, "Producer", 80 * MIB)
    others = [process(30 + n, "Env", 200 * MIB) for n in range(12)]
    for second in range(60 + rests):
        store = min(second, 60) * 50 * MIB
        driver = process(3, "train.py", 90 * MIB, role="driver")
        driver = driver._replace(owned_objects={"memory": store} if is_owner_known else {})
        scene.step([driver, producer, *others], store=store, seconds=1 if second < 60 else 60)
    size = 80 * MIB + store + private_mib * MIB
    kill = event("ray_oom_kill", 7, killed=[(7, "Producer.make", size)])
    scene.step([driver, *others], kill, store=store, unattributed=GIB + private_mib * MIB)
    return told(scene.only)


def test_the_holder_of_the_refs_is_named_though_it_is_small_and_has_no_series():
    scene, others = Scene(), [process(30 + n, "Env", 200 * MIB) for n in range(12)]
    scene.without_series = {5}
    for second in range(60):
        store = second * 50 * MIB
        owner = process(5, "Buffer", 70 * MIB)._replace(owned_objects={"memory": store})
        scene.step([owner, *others], store=store)
    scene.step([owner, *others[1:]], event("ray_oom_kill", 30), store=store)
    assert "Buffer (pid 5) held the refs to 2." in told(scene.only).line


@pytest.mark.parametrize("rests", [0, 40])
def test_the_object_store_is_blamed_and_the_holder_of_the_refs_named(rests):
    verdict = fill_the_store(is_owner_known=True, rests=rests)
    assert verdict.death.as_json()["culprit_pid"] is None
    assert verdict.gist[0].startswith("The object store (2.")
    assert "train.py (pid 3) held the refs to 2." in verdict.line
    assert verdict.line.endswith("Ray killed Producer (pid 7, 80.0 MiB), a bystander.")
    assert verdict.advice[0].startswith("Have pid 3 drop the refs")


def test_where_ray_names_no_owner_the_verdict_says_who_it_usually_is():
    verdict = fill_the_store(is_owner_known=False)
    assert verdict.death.as_json()["culprit_pid"] is None
    assert "Ray did not say who held the refs" in verdict.line
    assert "train.py (pid 3)" in verdict.line


def test_a_victims_own_spike_still_counts_beside_a_full_store():
    verdict = fill_the_store(is_owner_known=True, rests=40, private_mib=2000)
    assert verdict.death.as_json()["culprit_pid"] == 7
    assert "Producer.make (pid 7) had added 1.95 GiB" in verdict.line


def test_when_many_classes_grow_alike_none_is_the_culprit():
    scene = Scene()
    for minute in range(30):
        alive = [process(20 + n, f"Class{n}", (2 + minute) * GIB) for n in range(5)]
        scene.step(alive, seconds=60)
    scene.step(alive[1:], event("ray_oom_kill", 20))
    verdict = told(scene.only)
    assert verdict.death.culprit is None
    assert "Class1 (pid 21, 31.0 GiB) had been growing" in verdict.line
    assert verdict.advice[0] == "Look at what Class0 (pid 20) keeps."


def test_workers_that_only_started_do_not_take_the_blame_from_a_large_process():
    scene, hog = Scene(), process(5, "Hog", 4 * GIB)
    for second in range(120):
        new = [process(20 + n, "Env", 150 * MIB) for n in range(4) if second >= 60]
        scene.step([hog, *new])
    scene.step([hog], event("ray_oom_kill", 20))
    assert told(scene.only).death.culprit.pid == 5


def two_kills(second_class):
    """One actor fills the node and is killed. 50 s later another has, and a bystander is killed."""
    scene, small = Scene(), process(9, "Small", 100 * MIB)
    for second in range(60):
        scene.step([small, process(7, "Reward", second * GIB), process(8, second_class, GIB)])
    scene.step([small, process(8, second_class, GIB)], event("ray_oom_kill", 7))
    for second in range(50):
        scene.step([small, second_one := process(8, second_class, (1 + 1.2 * second) * GIB)])
    scene.step([second_one], event("ray_oom_kill", 9))
    return scene


def test_a_kill_soon_after_another_has_its_own_culprit():
    scene = two_kills("Trainer")
    assert [each["culprit"]["pid"] for each in scene.incidents] == [7, 8]
    for output in b"", died(9):
        assert finish(scene.recorder, 1, 3, output).verdict.death.culprit.pid == 8


def test_kills_for_the_same_class_are_one_incident():
    assert two_kills("Reward").only["event_counts"] == {"ray_oom_kill": 2}


@pytest.mark.parametrize("model_gib", [60, 300])
def test_a_restarted_victim_that_loads_again_does_not_take_the_blame_from_the_leaker(model_gib):
    scene, leaker = Scene(), process(7, "Env", 30 * GIB)
    for step in range(61):
        scene.step(
            [process(5, "Model", model_gib * GIB), process(7, "Env", step * GIB / 2)], seconds=20
        )
    scene.step([leaker], event("ray_oom_kill", 5))
    scene.step([leaker], seconds=25)
    for second in range(1, 15):
        scene.step([leaker, process(6, "Model", model_gib * GIB * second / 14)])
    scene.step([leaker], event("ray_oom_kill", 6))
    assert (scene.only["culprit"]["pid"], len(scene.only["victims"])) == (7, 2)


def test_the_files_that_ray_counts_in_a_victims_size_are_no_jump():
    scene = Scene()
    for second in range(120):
        scene.step([process(7, "Leaker", (350 + 2 * second) * MIB)])
    scene.step([], event("ray_oom_kill", 7, killed=[(7, "Leaker.step", 676 * MIB)]))
    assert "Leaker (pid 7, 588 MiB) had been growing" in scene.only["verdict"]


def killed_at_the_top_of_a_swing(victim_swing, neighbour_swing, rays_mib):
    """Returns the victim's MiB. The last sweep is at the bottom of the swing, in MiB too."""
    scene = Scene()
    for is_up in [1, 0] * 30:
        victim = process(7, "Server", (580 + is_up * victim_swing) * MIB)
        neighbour = process(8, "Trainer", (700 + is_up * neighbour_swing) * MIB)
        scene.step([victim, neighbour])
    kill = event("ray_oom_kill", 7, killed=[(7, "Server.step", rays_mib * MIB)])
    at_the_top = GIB + (580 + victim_swing + neighbour_swing) * MIB
    scene.step([neighbour], kill, unattributed=at_the_top)
    return scene.only["victims"][0]["memory_bytes"] / MIB


def test_a_neighbours_usual_swing_is_not_added_to_a_victims_size():
    assert killed_at_the_top_of_a_swing(0, 80, rays_mib=660) == 580


def test_a_victims_own_swing_is_added_to_its_size():
    assert killed_at_the_top_of_a_swing(100, 0, rays_mib=760) == 680


def test_a_victims_spike_is_believed_though_a_neighbour_had_one_just_before():
    scene, store = Scene(), 30 * GIB
    for spike in 0, 0, 5 * GIB, 0, 0, 0:
        scene.step([process(7, "Map", GIB), process(8, "Map", GIB + spike)], store=store)
    kill = event("ray_oom_kill", 7, killed=[(7, "Map.run", 6 * GIB)])
    scene.step([process(8, "Map", GIB)], kill, store=store, unattributed=7 * GIB)
    assert scene.only["victims"][0]["memory_bytes"] == pytest.approx(6 * GIB, rel=0.03)
