import json
import logging
from dataclasses import replace

import pytest

from ray_memory_exporter.deaths.episode import MAX_VICTIMS
from ray_memory_exporter.deaths.incident_file import MAX_BYTES
from ray_memory_exporter.model.readings import Collector, Disk
from ray_memory_exporter.model.snapshot import Gpu, GpuLabels, Raylet, Scope
from tests.deaths.scenes import GIB, MIB, NODE, SESSION, Scene, event, process, told

SERVER = process(9, "Server", 0.7 * GIB)
DISK = Disk("/dev/md0", 74 * GIB, 4921 * GIB, 0.95, (("/var/tmp/ray", "spill"),))


def trainers(step=0):
    """Their memory is a sawtooth, with a period of eight steps."""
    return [process(20 + n, "Trainer", (60 + 1.5 * (step % 8)) * GIB) for n in range(8)]


def leak(scene, hours, gib_an_hour):
    for minute in range(60 * hours):
        leaker = process(7, "RemoteEnv", GIB + gib_an_hour * GIB * minute / 60, name="env-3")
        scene.step([leaker, SERVER, *trainers(minute)], seconds=60)
    return [leaker, *trainers(minute)]


def test_a_bystanders_death_names_the_leaker_its_rate_and_the_victim(caplog):
    scene = Scene()
    scene.step(leak(scene, 10, 41), event("ray_oom_kill", 9))
    assert scene.only["verdict"].startswith("Host memory ran out on gpu-7, at 976 GiB of 1000 GiB")
    assert scene.only["verdict"].endswith(
        'RemoteEnv "env-3" (pid 7, 410 GiB) had been growing 41.0 GiB an hour for 9.1 h.'
        " Ray killed Server (pid 9, 717 MiB), a bystander."
    )
    assert caplog.records[0].levelno == logging.ERROR
    assert caplog.messages[0].startswith(f"Incident: {scene.only['verdict']}\n  Grew ")
    assert "\n  Try        Look at what pid 7 keeps." in caplog.messages[0]
    assert len(scene.only["scope"]["history"]) > 100
    assert told(scene.only).death.as_json() == {
        "cause": "host_memory",
        "culprit_pid": 7,
        "victim_pid": 9,
        "victims": [9],
        "also": [],
        "method": None,
        "gpu_reason": None,
    }


def test_the_leaker_need_not_be_among_the_largest():
    scene = Scene()
    steady = [process(100 + n, "Worker", 70 * GIB) for n in range(12)]
    for minute in range(60):
        scene.step([process(7, "Env", minute * GIB / 2), SERVER, *steady], seconds=60)
    scene.step(steady, event("ray_oom_kill", 9, 7))
    assert told(scene.only).death.as_json()["culprit_pid"] == 7
    assert scene.only["verdict"].endswith("1 of them a bystander.")


def test_the_upstroke_of_a_training_step_is_no_leak():
    scene = Scene()
    for step in range(80):
        scene.step([SERVER, *trainers(step)], seconds=30)
    scene.step(trainers(step), event("ray_oom_kill", 9))
    assert "growing" not in scene.only["verdict"]
    assert "does not fit" in told(scene.only).advice[0]


def test_a_runaway_after_calm_hours_gets_its_own_rate():
    scene = Scene()
    for _ in range(600):
        scene.step([process(7, "Reward", 2 * GIB), SERVER], seconds=20)
    for second in range(1, 13):
        scene.step([process(7, "Reward", (2 + 30 * second) * GIB), SERVER])
    scene.step([], event("ray_oom_kill", 7))
    assert "Reward (pid 7, 362 GiB) had been growing 30.0 GiB a second" in scene.only["verdict"]
    assert "bystander" not in scene.only["verdict"]


@pytest.mark.parametrize(
    ("each", "rest", "words"),
    [(1, 0, "Trainer (8 processes, "), (0, 8, "Memory outside every visible process (")],
)
def test_growth_that_is_no_single_processs(each, rest, words):
    scene = Scene()
    for minute in range(60):
        workers = [process(20 + n, "Trainer", (30 + each * minute) * GIB) for n in range(8)]
        scene.step(workers, seconds=60, unattributed=(1 + rest * minute) * GIB)
    scene.step(workers[1:], event("ray_oom_kill", 20), unattributed=(1 + rest * minute) * GIB)
    assert words in scene.only["verdict"]
    assert "had been growing 480 GiB an hour" in scene.only["verdict"]


def test_a_victims_pages_are_not_blamed_on_something_outside_ray():
    scene = Scene()
    for minute in range(60):
        scene.step([process(7, "Env", (300 + minute) * GIB), *trainers()], seconds=60)
    scene.step(trainers(), event("ray_oom_kill", 7), unattributed=360 * GIB)
    assert "outside" not in scene.only["verdict"]
    assert told(scene.only).death.as_json()["culprit_pid"] == 7


def test_a_victim_named_later_is_matched_within_its_scope_and_session(caplog):
    scene = Scene()
    scene.more_scopes = [Scope("pod:x", "gpu-7", "", "", *[GIB] * 4, 0, 0)]
    twins = [process(9, "Twin", GIB, session="session_b"), process(9, "Twin", GIB, scope="pod:x")]
    scene.step([SERVER, *twins])
    scene.step(twins, event("ray_oom_kill", count=2))
    assert scene.only["verdict"].endswith("Ray killed 2 workers.")
    for _ in range(5):
        scene.step(twins, seconds=5)
    scene.step(twins, event("ray_oom_kill", 9, 555, count=0))
    assert "Ray killed Server (pid 9, 717 MiB) and a worker (pid 555)" in scene.only["verdict"]
    assert scene.only["victims"][1]["memory_bytes"] is None
    assert caplog.messages[-1].startswith(f"Incident, updated: {scene.only['verdict']}\n")


def test_a_storm_is_one_bounded_incident_and_a_later_kill_another(caplog):
    scene = Scene()
    name = "\U0001f600" * 120
    for second in range(200):
        crowd = [process(n, name[:-3] + str(n), (n + second) * GIB, name=name) for n in range(40)]
        scene.step(crowd, seconds=20)
    for second in range(600):
        scene.step([], event("ray_oom_kill", second), seconds=0.5)
    scene.step(seconds=200)
    assert scene.only["event_counts"] == {"ray_oom_kill": 600}
    assert len(scene.only["victims"]) == MAX_VICTIMS == 600 - scene.only["omitted_victims"]
    assert len(json.dumps(scene.only, ensure_ascii=False).encode()) < MAX_BYTES / 2
    assert scene.saves == len(caplog.messages) <= 16
    scene.step([], event("ray_oom_kill", 1))
    assert len(scene.incidents) == 2


def grown_actor(scene):
    for hour in range(49):
        scene.step([process(7, "Reward", (2 + 5 * hour) * GIB), SERVER], seconds=3600)


def test_a_silent_death_has_its_last_size_and_growth():
    scene = Scene()
    grown_actor(scene)
    scene.step([process(7, "Reward", 0), SERVER])  # as the kernel takes it apart
    scene.step([SERVER], event("worker_crash", 7))
    assert scene.only["verdict"].startswith(
        "A worker died on gpu-7: Reward (pid 7, 242 GiB). It had been growing 5.00 GiB an hour"
    )
    assert "The kernel's kill counter did not move." in scene.only["verdict"]
    assert told(scene.only).death.as_json()["cause"] == "worker_died"


def test_a_victims_last_reading_survives_a_quick_next_sweep():
    scene = Scene()
    for size in (1, 2, 3):
        scene.step([process(7, "Reward", size * GIB)], seconds=0.6)
    scene.step([], event("worker_crash", 7), seconds=0.1)
    assert scene.only["victims"][0]["memory_bytes"] == 3 * GIB


@pytest.mark.parametrize(
    ("has_counter", "collectors"),
    [
        (False, [Collector("memory", True, 0, 0)]),
        (True, []),
        (True, [Collector("memory", 0, 0, 0)]),
    ],
)
def test_a_counter_that_cannot_be_read_is_unknown(has_counter, collectors):
    scene = Scene(has_counter)
    scene.collectors = collectors
    scene.step([], event("worker_crash", 7))
    assert scene.only["kernel_kill_counter"] == "unknown"
    assert "did not move" not in scene.only["verdict"] + told(scene.only).text()


@pytest.mark.parametrize(("kernel_at", "crash_at"), [(0, 0), (0, 45), (1, 0), (0, None)])
def test_the_kernels_kill_and_the_crash_are_one_incident_in_any_order(kernel_at, crash_at):
    scene = Scene()
    grown_actor(scene)
    for second in range(50):
        events = [event("kernel_oom_kill", session="")] * (second == kernel_at)
        scene.step([SERVER], *events, *[event("worker_crash", 7)] * (second == crash_at))
    assert (scene.only["event"], scene.only["kernel_kill_counter"]) == ("kernel_oom_kill", "moved")
    (victim,) = scene.only["victims"]
    assert (victim["pid"], victim["inferred"]) == (7, crash_at is None)
    assert victim["memory_bytes"] == 242 * GIB


def test_a_kernel_kill_elsewhere_on_the_host_claims_no_victim():
    scene = Scene()
    scene.step([SERVER, process(7, "EndedNormally", GIB)])
    scene.step([SERVER], seconds=20)
    scene.step([SERVER], event("kernel_oom_kill", session=""), seconds=20)
    assert scene.only["victims"] == []
    assert "may have been outside Ray" in scene.only["verdict"]


def test_a_disk_that_stays_full_is_one_quiet_incident_and_hides_no_death(caplog):
    scene = Scene()
    for tick in range(2 * 360):
        disk = Disk(DISK.device, DISK.available - tick * MIB, *list(vars(DISK).values())[2:])
        warning = [event("disk_full_warning")] * (tick % 100 < 50)  # It hovers.
        scene.step([SERVER], *warning, seconds=10, disks=[disk])
    assert "/dev/md0 (/var/tmp/ray) was 98.5% full, with 74.0 GiB free" in scene.only["verdict"]
    assert (len(caplog.messages), scene.saves <= 9) == (1, True)
    answer = told(scene.only).death.as_json()
    assert (answer["cause"], answer["also"]) == ("none", ["disk"])
    scene.step([], event("disk_full_warning"), event("worker_crash", 9), disks=[DISK])
    answer = told(scene.incidents[1]).death.as_json()
    assert (answer["cause"], answer["also"]) == ("worker_died", ["disk"])


def test_failed_writes_are_one_incident_with_the_warnings_around_them():
    scene = Scene()
    scene.step([], event("disk_full_warning"), disks=[DISK])
    for _ in range(100):
        scene.step([], event("disk_full_warning"), event("disk_full"), seconds=5, disks=[DISK])
    assert told(scene.only).death.as_json()["cause"] == "disk"
    assert scene.saves == 2


def test_a_failed_save_names_its_own_disk_though_rays_is_fuller():
    runs = Disk("nas:/runs", 30 * GIB, 100 * GIB, 1.0, (("/runs", "output"),), has_failed=True)
    scene = Scene()
    scene.step([SERVER], event("disk_full"), disks=[DISK, runs])
    verdict = told(scene.only).text()
    assert "nas:/runs (/runs) was 70.0% full" in verdict and "fewer checkpoints" in verdict
    assert "spill" not in verdict


def test_no_disk_is_blamed_for_a_failed_write_if_all_had_room():
    scene = Scene()
    scene.step([SERVER], event("disk_full"), disks=[replace(DISK, available=2000 * GIB)])
    assert "None in sight was still full" in scene.only["verdict"]


def test_a_gpu_failure_names_the_device_and_its_holder_as_they_were():
    scene, gpus = Scene(), [GpuLabels(str(n), f"GPU-{n}") for n in range(2)]

    def devices(*used):
        return [Gpu(g, "H100", "1", n * GIB, 80 * GIB) for g, n in zip(gpus, used, strict=True)]

    engine = process(8, "Engine", MIB, gpus={gpus[1]: 50 * GIB})
    trainer = process(7, "Trainer", GIB, gpus={gpus[1]: 27 * GIB})
    scene.step([trainer, engine, *trainers(), *(process(n, "Env", GIB * 2) for n in (1, 2, 3))])
    scene.step([trainer, engine], event("token_overflow", 7, group="Trainer"), gpus=devices(79, 77))
    scene.step([engine], event("gpu_oom", 7), gpus=devices(79, 50))
    scene.step([engine], event("worker_crash", 7))
    assert scene.only["verdict"] == (
        "GPU memory ran out on gpu-7, in Trainer (pid 7)."
        " GPU 1 had 77.0 GiB of 80.0 GiB in use; Engine (pid 8) held 50.0 GiB."
    )
    answer = told(scene.only).death.as_json()
    assert list(answer.values()) == ["gpu_memory", None, 7, [7], ["token_overflow"], None, None]


def test_a_vanished_raylet_is_the_nodes_death():
    scene = Scene()
    scene.step([], event("raylet_gone"))
    assert scene.only["verdict"].startswith("The raylet of node ab12cd34 on gpu-7 vanished")
    assert told(scene.only).death.as_json()["cause"] == "node_died"


def test_an_ordinary_run_and_its_end_are_no_incident():
    scene = Scene()
    scene.step([SERVER], raylets=[Raylet("host", SESSION, NODE, True, None, None, {})])
    scene.step([SERVER], event("token_overflow", 9), event("ray_oom_kill", 3, count=0))
    scene.step([], event("worker_terminated", 9))
    assert scene.incidents == []


def test_error_1455_is_judged_by_commit_and_takes_the_deaths_after_it():
    scene = Scene(has_kernel_counter=False)
    scene.more_scopes = [Scope("commit", "gpu-7", "", "", *[64 * GIB] * 3, 60 * GIB, 0, 0)]
    processes = [SERVER, process(7, "Rollout", 50 * GIB, scope="commit")]
    scene.step(processes, event("commit_limit"))
    scene.step(processes, event("worker_crash", 7), seconds=5)
    text = told(scene.only).text()
    assert scene.only["verdict"].startswith("Windows reached its commit limit on gpu-7.")
    assert "The commit charge had peaked at 64.0 GiB of 64.0 GiB" in text
    assert "Rollout (pid 7, 50.0 GiB)" in text
    assert "paging file" in text
    assert "kernel" not in text


MODEL = process(5, "Model", 446 * MIB)


@pytest.mark.parametrize("stall", [0, 3, 12, 40])
@pytest.mark.parametrize(("step", "every"), [(20 * MIB, 0.4), (3 * MIB, 1), (50 * MIB, 5)])
def test_a_leak_that_stalls_at_the_limit_is_still_a_leak(step, every, stall):
    scene, model = Scene(), process(5, "Model", 3 * GIB)
    steps = int(max(30, 600 * MIB / step * every) / every)
    for second in range(int(steps * every) + stall):
        size = 60 * MIB + step * min(steps, int(second / every))
        scene.step([model, process(7, "Leaker", size)])
    scene.step([model], event("kernel_oom_kill", session=""), event("worker_crash", 7))
    assert told(scene.only).death.culprit.pid == 7
    assert "had been growing" in scene.only["verdict"]
    growth = scene.only["victims"][0]["growth"]
    assert growth["bytes_per_second"] == pytest.approx(step / every, rel=0.25)


@pytest.mark.parametrize(("gap", "incidents"), [(21, 2), (6, 1)])
def test_an_earlier_crash_does_not_freeze_the_figures_of_a_kill(gap, incidents):
    scene = Scene()
    scene.step([MODEL, SERVER])
    scene.step([MODEL], event("worker_crash", 9), seconds=60)
    for second in range(1, gap):
        scene.step([MODEL, process(7, "Leaker", 1.3 * GIB * second / gap)])
    scene.step([MODEL], event("ray_oom_kill", 7))
    verdict = told(scene.incidents[-1])
    assert (len(scene.incidents), verdict.death.culprit.pid) == (incidents, 7)
    assert verdict.death.victims[0].pid == 7


@pytest.mark.parametrize("was_seen", [True, False])
def test_a_task_that_no_sweep_saw_grow_is_blamed_by_rays_figures(was_seen):
    scene = Scene()
    for _ in range(10):
        scene.step([MODEL, *[process(7, "task", 40 * MIB, role="task")] * was_seen], seconds=5)
    kill = event("ray_oom_kill", 7, killed=[(7, "load_all", int(1.2 * GIB))])
    scene.step([MODEL], kill, unattributed=2.2 * GIB)  # Its pages are not yet free.
    verdict = told(scene.only)
    assert verdict.death.culprit.pid == scene.only["culprit"]["pid"] == 7
    assert "load_all (pid 7) had added 1." in verdict.line
    assert verdict.death.method == "load_all"
    assert "outside" not in verdict.text()
    assert "load_all (pid 7, 1.20 GiB)" in dict(verdict.facts)["Largest"]


@pytest.mark.parametrize("seconds", [1, 60])
def test_memory_outside_ray_leaves_no_culprit_in_it(seconds):
    scene, actors = Scene(), [process(5, "Actor", 200 * MIB), process(6, "Small", 150 * MIB)]
    scene.step(actors)
    scene.step(actors, seconds=30)
    for second in range(1, seconds + 1):
        scene.step(actors, unattributed=GIB + GIB * second / seconds)
    scene.step([], event("ray_oom_kill", 6, 5), unattributed=2 * GIB)
    verdict = told(scene.only)
    assert verdict.death.culprit is None
    assert verdict.line.endswith("all bystanders.")
    assert verdict.advice[0].startswith("Look outside the job")


def test_the_leakers_own_death_is_not_hidden_among_many():
    scene, small = Scene(), [process(10 + n, "Small", 40 * MIB) for n in range(8)]
    for second in range(60):
        scene.step([process(7, "Leaker", second * GIB), *small])
    scene.step([], event("ray_oom_kill", *range(10, 18), 7))
    assert "Ray killed Leaker (pid 7, 59.0 GiB), Small" in scene.only["verdict"]
    assert "Leaker (pid 7, 59.0 GiB), which had been filling" in told(scene.only).text()


CAPTURE = {
    "kind": "retained",
    "sites": [{"file": "env.py", "line": 12, "function": "step", "grew_bytes": GIB}],
    "holders": [{"path": "self.history", "type": "list", "grew_bytes": GIB}],
}


def test_listeners_hear_of_each_verdict_and_a_capture_names_the_line():
    scene, heard = Scene(), []
    scene.recorder.subscribe(heard.append)
    alive = leak(scene, 1, 400)
    scene.recorder.attach_capture(alive[0].identity, CAPTURE)
    scene.step(alive, event("ray_oom_kill", 9))
    scene.step(alive[1:], event("ray_oom_kill", 7))
    (path,) = scene.files
    assert [each.path for each in heard] == [path, path]
    assert "env.py:12, in step\nKept in    self.history, a list" in told(scene.only).text()
    assert told(scene.only).advice[0] == "Look at what is kept from env.py:12, in step."


def test_a_restart_by_the_guard_is_no_death_and_takes_none():
    scene = Scene()
    alive = leak(scene, 1, 400)
    recorded = scene.recorder.record_restart(alive[0].identity, "It had 3 s left.")
    scene.step(alive[1:], event("worker_crash", 9))
    restart, crash = map(told, scene.incidents)
    assert (restart.death.cause, restart.death.victims[0].pid, crash.death.cause) == (
        "none",
        7,
        "worker_died",
    )
    assert recorded.verdict.line.endswith(
        '"env-3" (pid 7, 394 GiB). It had 3 s left. Its state is lost.'
    )


def test_a_whole_container_that_the_kernel_kills_after_rays_kill_is_not_passed_over():
    """As in the lab: Ray killed two bystanders, and 13 s later the kernel killed the rest."""
    scene = Scene()
    grown_actor(scene)
    scene.step([SERVER], event("ray_oom_kill", 301, 267))
    scene.step([], event("kernel_oom_kill", count=15, session=""), seconds=13)
    assert "the kernel then killed 15 processes" in scene.only["verdict"]


def test_a_containers_id_is_as_short_as_docker_shows_it():
    scene, scope = Scene(), f"cgroup:/docker-{'94aa3c24' * 8}.scope"
    scene.step([], event("worker_crash", 9, scope=scope))
    assert " in cgroup:/docker-94aa3c2494aa.scope on gpu-7" in scene.only["verdict"]
    assert scene.only["scope"]["scope"] == scope


@pytest.mark.parametrize(("second", "incidents"), [("nas:/runs", 1), ("/dev/sdb", 2)])
def test_a_later_write_that_fails_on_another_disk_is_another_incident(second, incidents):
    scene = Scene()
    for device in "nas:/runs", second:
        disk = Disk(device, GIB, 100 * GIB, 1.0, (("/runs", "output"),), has_failed=True)
        scene.step([SERVER], seconds=2000)
        scene.step([SERVER], event("disk_full", 9), disks=[disk])
    assert len(scene.incidents) == incidents and second in scene.incidents[-1]["verdict"]
