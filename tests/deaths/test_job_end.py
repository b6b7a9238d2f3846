"""What `run` is told of a job that failed."""

import pytest

from tests.deaths.scenes import GIB, Scene, event, finish, process, told

SERVER = process(9, "Server", 0.7 * GIB)
GPU_ERROR = b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
ACTOR_DIED = b"ActorDiedError: The actor died unexpectedly before finishing this task.\n"
TOO_LONG = b"ValueError: maximum context length is 4096 tokens. However, you requested\n"
FAILED_CHECK = b"ValueError: the loss is nan\n"
STEPS, BUG = b"step 1 loss 0.3\nstep 2 loss 0.2\nstep 3 loss 0.1\n", b"KeyError: 'lr'\n"


@pytest.mark.parametrize(
    ("before", "ago", "status", "output", "expected"),
    [
        ("ray_oom_kill", 1, 0, b"", None),
        ("ray_oom_kill", 1, -2, b"", None),
        ("ray_oom_kill", 1, 1, b"", ("ray_oom_kill", "host_memory")),
        ("ray_oom_kill", 60, 1, ACTOR_DIED, ("ray_oom_kill", "host_memory")),
        ("worker_crash", 60, 1, b"KeyError: 'a'\n", None),
        ("worker_crash", 1, 1, BUG, None),
        ("worker_crash", 1, 1, b"RuntimeError: a trial failed\n", ("worker_crash", "worker_died")),
        ("token_overflow", 1, 1, GPU_ERROR + STEPS + BUG, None),
        ("token_overflow", 1, 1, TOO_LONG + BUG, None),
        ("token_overflow", 1, 1, TOO_LONG, ("job_failed", "token_overflow")),
        ("worker_crash", 1, 1, GPU_ERROR, ("job_failed", "gpu_memory")),
        ("gpu_oom", 1, -6, GPU_ERROR, ("gpu_oom", "gpu_memory")),
        ("ray_oom_kill", 1, -9, b"", ("job_failed", "worker_died")),
        ("kernel_oom_kill", 1, 137, b"", ("kernel_oom_kill", "host_memory")),
        ("token_overflow", 1, 1, ACTOR_DIED, ("job_failed", "worker_died")),
        ("token_overflow", 1, -11, b"", ("job_failed", "worker_died")),
    ],
)
def test_what_ended_a_job(before, ago, status, output, expected):
    scene, driver = Scene(), process(3, "train.py", GIB, role="driver")
    scene.step([driver, SERVER])
    scene.step([driver], event(before, 9))
    scene.step([], seconds=ago)
    recorded = finish(scene.recorder, status, 3, output)
    assert (recorded and (recorded.incident.event, recorded.verdict.death.cause)) == expected
    if recorded:
        assert told(scene.files[recorded.path]).death.cause == expected[1]
    if status == -11:
        assert recorded.verdict.headline.startswith("The job died of SIGSEGV on gpu-7: train.py")


@pytest.mark.parametrize(("seconds", "is_suspected"), [(3, True), (60, False)])
def test_a_failure_just_after_a_restart_points_at_the_guard(seconds, is_suspected):
    scene = Scene()
    scene.step([SERVER])
    scene.recorder.record_restart(SERVER.identity, "It leaked.")
    scene.step([], seconds=seconds)
    recorded = finish(scene.recorder, 1, 3, b"ActorUnavailableError: it is restarting")
    assert bool(recorded and "by the guard" in recorded.verdict.headline) == is_suspected


NO_SPACE = b"OSError: [Errno 28] No space left on device\n"


@pytest.mark.parametrize("minutes", [1, 50])
@pytest.mark.parametrize("is_printed", [False, True])
@pytest.mark.parametrize(("error", "words"), [("disk_full", NO_SPACE), ("gpu_oom", GPU_ERROR)])
def test_an_error_that_the_job_survived_does_not_explain_a_crash(error, words, is_printed, minutes):
    scene = Scene()
    scene.step([SERVER], event(error, 9))
    for _ in range(6 * minutes):
        scene.step([SERVER], event("disk_full_warning"), seconds=10)
    scene.step([], event("worker_crash", 9))
    recorded = finish(scene.recorder, 1, 3, words * is_printed + ACTOR_DIED)
    assert recorded.verdict.line.startswith("A worker died on gpu-7: Server (pid 9")


def test_a_kill_that_the_job_survived_does_not_explain_a_crash():
    scene = Scene()
    scene.step([SERVER], event("ray_oom_kill", 8))
    scene.step([], event("worker_crash", 9), seconds=100)
    assert finish(scene.recorder, 1, 3, ACTOR_DIED).incident.event == "worker_crash"


def test_a_disk_that_fails_again_does_explain_the_crash_that_follows():
    scene = Scene()
    scene.step([SERVER], event("disk_full", 9))
    scene.step([SERVER], event("disk_full", 9), seconds=3000)
    scene.step([], event("worker_crash", 9))
    assert finish(scene.recorder, 1, 3, NO_SPACE + ACTOR_DIED).incident.event == "disk_full"


KILL_NOTICE = (
    b"(raylet) node_manager.cc:3069: 1 Workers (tasks / actors) killed due to memory pressure"
    b" (OOM), 0 Workers crashed due to other reasons at node (ID: ab, IP: 10.0.0.1)\n"
)


def died(pid):
    return ACTOR_DIED + b"\tclass_name: Server\n\tactor_id: 3f2a\n\tpid: %d\n" % pid


def after_a_kill(seconds):
    scene, driver = Scene(), process(3, "train.py", GIB, role="driver")
    scene.step([driver, SERVER])
    scene.step([driver], event("ray_oom_kill", 9))
    scene.step([driver], seconds=seconds)
    return scene


@pytest.mark.parametrize("seconds", [60, 3000])
@pytest.mark.parametrize(
    "error",
    [
        BUG,
        FAILED_CHECK,
        b"AssertionError: shapes differ\n",
        b"RuntimeError: the data set is empty\n",
        b"",
        b"The score is too low.\n",
        b"caught an OutOfMemoryError, and went on\n",
        died(9) + b"another game played\n" * 300,
    ],
    ids=lambda error: error[-30:].decode(),
)
def test_a_kill_that_the_job_survived_does_not_explain_its_own_end(seconds, error):
    assert finish(after_a_kill(seconds).recorder, 1, 3, KILL_NOTICE + error) is None


@pytest.mark.parametrize("output", [died(9), KILL_NOTICE + ACTOR_DIED, died(9) + FAILED_CHECK])
def test_a_kill_explains_the_end_however_late_the_driver_learns_of_it(output):
    scene = after_a_kill(3000)
    recorded = finish(scene.recorder, 1, 3, output)
    assert "Ray killed Server (pid 9" in recorded.verdict.line
    assert list(scene.files) == [recorded.path]


@pytest.mark.parametrize("output", [died(77), ACTOR_DIED])
def test_an_old_kill_does_not_explain_the_death_of_another_worker(output):
    recorded = finish(after_a_kill(3000).recorder, 1, 3, output)
    assert (recorded.incident.event, recorded.verdict.death.cause) == ("job_failed", "worker_died")


@pytest.mark.parametrize(("error", "words"), [("disk_full", NO_SPACE), ("gpu_oom", GPU_ERROR)])
def test_an_error_that_the_job_printed_and_survived_does_not_explain_a_silent_exit(error, words):
    scene = Scene()
    scene.step([SERVER], event(error, 9))
    scene.step([SERVER], seconds=600)
    assert finish(scene.recorder, 1, 3, words + b"another game played\n" * 300) is None


def test_the_workers_that_a_late_driver_takes_with_it_do_not_hide_the_kill():
    scene = after_a_kill(3000)
    scene.step([], event("worker_crash", 10))
    assert "Ray killed Server (pid 9" in finish(scene.recorder, 1, 3, died(9)).verdict.line


@pytest.mark.parametrize("cause", ["gpu_oom", "ray_oom_kill"])
def test_ranks_on_one_node_that_time_out_do_not_hide_what_they_waited_for(cause):
    scene, rank = Scene(), process(10, "Rank", GIB)
    scene.step([SERVER, rank])
    scene.step([rank], event(cause, 9))
    scene.step([], event("worker_crash", 10), seconds=600)
    timeout = b"[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)\n"
    assert finish(scene.recorder, 1, 3, timeout + died(10)).incident.event == cause
