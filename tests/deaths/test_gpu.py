"""Why an allocation on a GPU failed, from the agent's record and from PyTorch's message."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import gpu_recordings
from ray_memory_exporter.deaths.gpu import gpu_reason
from ray_memory_exporter.gpu_check.scenarios import SCENARIOS
from ray_memory_exporter.model.gpu_readings import Allocator
from ray_memory_exporter.model.snapshot import FailedAllocation, Gpu, GpuLabels, GpuShare, JobUsage
from ray_memory_exporter.notices.deaths import DeathWatch
from tests.deaths.scenes import GIB, Scene, event, finish, process, told
from tests.explain.explaining import explain

CARD = GpuLabels("0", "GPU-0")
DRIVER = process(3, "train.py", GIB, role="driver")
RAISED = (
    "ray.exceptions.RayTaskError(OutOfMemoryError): ray::Worker.update() (pid=7, ip=10.0.0.1)\n"
)


def trainer(held=0):
    return process(7, "Worker", GIB, gpus={CARD: int(held * GIB)} if held else {}, rank="3")


def failure(request, tensors, cache=0.0, outside=0.5, other=0.0, name="Tenant", asleep=0, **more):
    """On a card of 80 GiB."""
    held = tensors + cache + outside
    allocator = Allocator(int(tensors * GIB), int((tensors + cache) * GIB), asleep=asleep)
    own = GpuShare(7, trainer().identity, int(held * GIB), allocator, "3")
    others = (GpuShare(8, process(8, name, GIB).identity, int(other * GIB), None),) * bool(other)
    sizes = int(request * GIB), int((80 - held - other) * GIB), 80 * GIB
    return FailedAllocation(0, CARD, more.pop("method", "update"), *sizes, own, others, **more)


def message(failed, own="Including non-PyTorch memory, this process"):
    """As PyTorch 2.1 and later word it."""

    def size(count):
        return f"{count / GIB:.2f} GiB"

    allocator = failed.own.allocator
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {size(failed.request)}."
        f" GPU 0 has a total capacity of 80.00 GiB of which {size(failed.free)} is free. "
        + "".join(f"Process {o.pid} has {size(o.held)} memory in use. " for o in failed.others)
        + (f"{own} has {size(failed.own.held)} memory in use. " if own else "")
        + (f"{size(failed.limit)} allowed; " if failed.limit else "")
        + f"Of the allocated memory {size(allocator.allocated)} is allocated by PyTorch, and"
        f" {size(allocator.cache)} is reserved by PyTorch but unallocated. If reserved but"
        " unallocated memory is large try setting expandable_segments:True\n"
    )


def recorded(failed):
    scene = Scene()
    scene.step([DRIVER, trainer()])
    scene.step([DRIVER, trainer()], event("gpu_oom", 7, allocation=failed))
    return scene


REASONS = [
    ("request", failure(200, 1)),
    ("request", failure(79.8, 0)),
    ("request", failure(90, 10, other=60)),
    ("request", failure(70, 12)),
    ("request", failure(30, 1, limit=20 * GIB)),
    ("tensors", failure(4, 77)),
    ("tensors", failure(0.2, 79, cache=0.4)),
    ("tensors", failure(40, 45)),
    ("tensors", failure(8, 50, other=25)),
    ("tensors", failure(4, 18, other=45, limit=20 * GIB)),
    ("fragmentation", failure(4, 40, cache=39)),
    ("fragmentation", failure(25, 50, cache=20)),
    ("fragmentation", failure(4, 10, cache=20, other=48)),
    ("neighbour", failure(6.3, 31, cache=2, other=41)),
    ("neighbour", failure(30, 0, other=70)),
    ("neighbour", failure(8, 20, cache=5, other=50)),
    ("neighbour", failure(2, 4, cache=4.5, other=70)),
    ("tensors", failure(2, 27, outside=22, other=30)),
    ("outside_allocator", failure(10, 12, outside=60)),
    ("outside_allocator", failure(10, 5, outside=50, other=20)),
]


@pytest.mark.parametrize(("reason", "failed"), REASONS)
def test_the_record_and_the_log_give_the_same_reason(reason, failed):
    expected = {"cause": "gpu_memory", "victim_pid": 7, "method": "update", "gpu_reason": reason}
    expected["culprit_pid"] = 8 if reason == "neighbour" else None
    assert gpu_reason(failed) == reason
    verdict = told(recorded(failed).only)
    for answer, text in (
        (verdict.death.as_json(), verdict.text()),
        explain(RAISED + message(failed)),
    ):
        assert expected.items() <= answer.items()
        assert ("expandable" in text.partition("\nTry")[2]) == (reason == "fragmentation")


def test_the_whole_verdict():
    verdict = told(recorded(failure(6.3, 31, cache=2, other=41, name="RolloutServer")).only)
    assert verdict.line == (
        "GPU 0 ran out on gpu-7, in Worker.update (rank 3, pid 7), which asked for 6.30 GiB with"
        " 5.50 GiB of 80.0 GiB free. Another process left too little of the card. Its own tensors"
        " held 31.0 GiB. RolloutServer (pid 8) held 41.0 GiB."
    )
    assert verdict.advice[0].startswith("Put the engine to sleep")


@pytest.mark.parametrize(
    "more", [{"asleep": GIB}, {"other": 2, "name": "vLLMServer"}, {"has_expandable_segments": True}]
)
def test_expandable_segments_are_not_advised_where_they_cannot_help(more):
    verdict = told(recorded(failure(4, 38, cache=39, **more)).only)
    assert verdict.death.gpu_reason == "fragmentation"
    assert "expandable" not in verdict.text()


def test_a_small_process_is_not_blamed_for_one_that_is_out_of_sight():
    failed = failure(2, 12, other=0.4)._replace(free=GIB)
    verdict = told(recorded(failed).only)
    for answer, text in (verdict.death.as_json(), verdict.text()), explain(message(failed)):
        assert (answer["gpu_reason"], answer["culprit_pid"]) == ("neighbour", None)
        assert "pid 8" not in text


@pytest.mark.parametrize("name", ["ActorRolloutRefWorker", "LLMTrainer", "FSDPEngine"])
def test_a_trainer_that_holds_the_card_is_not_told_to_sleep(name):
    (advice,) = told(recorded(failure(6, 20, other=58, name=name)).only).advice
    assert advice.startswith("Have pid 8 offload")


def test_a_request_that_an_empty_card_could_serve_is_not_called_too_large_for_it():
    assert "is over half of the card" in explain(message(failure(45, 38)))[1]
    assert "is too large for the card" in explain(message(failure(79.8, 0)))[1]


def test_expandable_segments_are_not_advised_for_an_error_within_an_engine():
    frame = '  File "vllm/v1/worker/gpu_model_runner.py", line 9, in execute_model\n    run()\n'
    answer, text = explain(RAISED + frame + message(failure(4, 60, cache=18)))
    assert answer["gpu_reason"] == "fragmentation"
    assert "expandable" not in text.partition("\nTry")[2]


@pytest.mark.parametrize(("other", "reason"), [(0, "tensors"), (58, None)])
def test_a_sleeping_pool_in_a_container_is_not_counted_beside_its_own_entry(other, reason):
    log = message(failure(4, 78 - other, other=other), own="Process 5012")
    answer, text = explain(log.replace(f"memory {78 - other}.00", "memory 119.00"))
    assert answer["gpu_reason"] == reason
    assert ("Its own tensors" in text) != ("pid 5012 held" in text)


OLD = (
    "RuntimeError: CUDA out of memory. Tried to allocate {} GiB (GPU 0; 80.00 GiB total capacity;"
    " {} GiB already allocated; {} GiB free; {})"
)
ASYNC = (
    "torch.OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of memory)\n"
    "Currently allocated     : 21.50 GiB\nRequested               : 2.10 GiB\n"
    "Device limit            : 23.69 GiB\nFree (according to CUDA): 18.00 MiB\n"
)


@pytest.mark.parametrize(
    ("log", "reason", "culprit"),
    [
        (OLD.format(2, 77, 1, "78.00 GiB reserved in total by PyTorch"), "tensors", None),
        (OLD.format(2, 50, 1, "78.00 GiB reserved in total by PyTorch"), "fragmentation", None),
        (OLD.format(2, 50, 1, "28.00 GiB cached"), "fragmentation", None),
        (
            OLD.format(2, 7, 70, "8.00 GiB allowed; 7.10 GiB reserved in total by PyTorch"),
            "tensors",
            None,
        ),
        (ASYNC, "tensors", None),
        # In a container the process is listed as any other is.
        (message(failure(8, 20, other=55), own="Process 5012"), "neighbour", 8),
        (message(failure(8, 55, other=20), own="Process 5012"), "tensors", None),
        (message(failure(8, 12, outside=64), own="Process 5012"), "outside_allocator", None),
        # These do not say who holds the rest, or had room for the request.
        (OLD.format(2, 10, 1, "10.10 GiB reserved in total by PyTorch"), None, None),
        (message(failure(8, 12, outside=64), own=""), None, None),
        (message(failure(2, 30)), None, None),
        (
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU ",
            None,
            None,
        ),
    ],
)
def test_each_of_pytorchs_wordings(log, reason, culprit):
    answer = explain(log)[0]
    assert (answer["cause"], answer["gpu_reason"]) == ("gpu_memory", reason)
    assert answer["culprit_pid"] == culprit


def test_the_messages_that_pytorchs_allocator_wrote_on_the_stand_in():
    """In the second, it counts 108 GiB of tensors on a card of 80, since a pool is asleep."""
    lines = (Path(__file__).with_name("recordings") / "pytorch-2.14-errors.log").read_text()
    reasons = [explain(line)[0]["gpu_reason"] for line in lines.splitlines()]
    assert reasons == ["request", "tensors", "fragmentation", "neighbour", "outside_allocator"]


def test_an_error_that_the_job_catches_is_no_incident_and_explains_no_later_failure():
    failed = failure(4, 77, was_caught=True)
    scene = recorded(failed)
    assert scene.incidents == []
    output = message(failed) + "RuntimeError: the data set is empty\n"
    assert finish(scene.recorder, 1, 3, output.encode()) is None


def test_an_error_that_the_job_caught_only_to_print_it_and_exit_did_end_it():
    failed = failure(4, 77, was_caught=True, line="train.py:12")
    ended = finish(recorded(failed).recorder, 1, 3, message(failed).encode())
    assert ", in Worker.update (rank 3, pid 7)" in ended.verdict.line
    assert ("Line", "train.py:12") in ended.verdict.facts


@pytest.mark.parametrize("was_caught", [True, False])
def test_an_error_that_left_its_call_is_no_incident_until_it_is_known_to_be_uncaught(was_caught):
    scene = recorded(failure(4, 77, was_caught=None))
    assert scene.incidents == []
    settled = event("gpu_oom", 7, count=0, allocation=failure(4, 77, was_caught=was_caught))
    scene.step([DRIVER, trainer()], settled, seconds=10)
    scene.recorder.flush()
    assert [each["event_counts"] for each in scene.incidents] == [{"gpu_oom": 1}] * (not was_caught)
    output = message(failure(4, 77)) + "RuntimeError: the data set is empty\n"
    assert (finish(scene.recorder, 1, 3, output.encode()) is None) == was_caught


def test_an_exporter_that_is_stopped_tells_of_the_error_that_nobody_has_caught_yet():
    first = failure(4, 77, was_caught=None)
    scene, last = recorded(first), failure(3, 77, was_caught=None)._replace(time=1)
    scene.step([DRIVER, trainer()], event("gpu_oom", 7, allocation=last))
    caught = first._replace(was_caught=True)
    scene.step([DRIVER, trainer()], event("gpu_oom", 7, count=0, allocation=caught))
    scene.recorder.flush()
    assert "asked for 3.00 GiB" in told(scene.only).line


def test_an_error_that_a_caller_handled_does_not_explain_a_bug():
    assert finish(recorded(failure(4, 77)).recorder, 1, 3, b"KeyError: 'lr'\n") is None


def test_errors_that_differ_each_get_a_verdict_and_the_fatal_one_ends_the_job():
    scene, fatal = recorded(failure(200, 1, method="probe")), failure(4, 77)
    for _ in range(3):
        scene.step([DRIVER, trainer()], event("gpu_oom", 7, allocation=fatal))
    assert [told(each).death.gpu_reason for each in scene.incidents] == ["request", "tensors"]
    ended = finish(scene.recorder, 1, 3, (RAISED + message(fatal)).encode())
    assert (ended.verdict.death.method, ended.verdict.death.gpu_reason) == ("update", "tensors")


@pytest.mark.parametrize("was_counted", [True, False])
def test_without_the_agent_the_verdict_is_on_the_worker_and_not_the_driver_that_printed_it(
    was_counted,
):
    scene, alive = Scene(), [DRIVER, trainer(), process(8, "Engine", GIB)]
    scene.step(alive)
    scene.step(alive, *[event("gpu_oom", 3, group="train.py")] * was_counted)
    ended = finish(scene.recorder, 1, 3, (RAISED + message(failure(8, 20, other=55))).encode())
    for verdict in (ended.verdict, told(scene.only)):
        assert list(verdict.death.as_json().values()) == [
            "gpu_memory", 8, 7, [7], [], "update", "neighbour"
        ]  # fmt: skip
        assert "Worker.update (rank 3, pid 7)" in verdict.line
        assert "Engine (pid 8) held 55.0 GiB" in verdict.line
        assert "train.py" not in verdict.text()


@pytest.mark.parametrize(("is_under_run", "ends"), [(True, True), (True, False), (False, False)])
def test_an_error_in_a_log_is_one_message(is_under_run, ends):
    scene, watch, said = Scene(), DeathWatch(180), []
    scene.recorder.subscribe(lambda each: said.extend(watch.hear(each)))

    def sweep(seconds):
        job = JobUsage(0, 0, {}) if is_under_run else None
        said.extend(
            watch.observe(SimpleNamespace(time=scene.now + seconds, job=job, new_events=()))
        )

    scene.step([trainer()], event("gpu_oom", 7))
    sweep(0)
    assert len(said) == (not is_under_run)
    if ends:
        finish(scene.recorder, 1, 3, (RAISED + message(failure(4, 77))).encode())
    sweep(6)
    assert ["asked for 4.00 GiB" in each.text for each in said] == [ends]


def test_tensors_that_piled_up_are_told_from_a_large_step_by_the_history():
    scene = Scene()
    for held in range(20, 78):
        card = Gpu(CARD, "H100", "1", held * GIB, 80 * GIB)
        scene.step([trainer(held)], gpus=[card], seconds=10)
    scene.step([trainer(77)], event("gpu_oom", 7, allocation=failure(4, 77)), gpus=[card])
    verdict = told(scene.only)
    assert "had been growing 6.00 GiB a minute" in verdict.line
    assert "kept from step to step" in verdict.advice[0]
    history = scene.only["gpus"][0]["history"]
    assert (history[0][1] < 25 * GIB, history[-1][1]) == (True, 77 * GIB)


@pytest.mark.parametrize("path", sorted(gpu_recordings.FOLDER.glob("*.xz")), ids=lambda p: p.name)
def test_recordings_of_pytorchs_allocator_under_ray(path):
    name, scene = path.name.partition(".")[0], Scene()
    for snapshot in gpu_recordings.snapshots(name):
        scene.observe(snapshot)
    verdicts = [told(each) for each in scene.incidents if each["event"] == "gpu_oom"]
    _, reason, method, facts = SCENARIOS[name]
    expected = [(reason, method)] if reason and "caught" not in facts else []
    assert [(each.death.gpu_reason, each.death.method) for each in verdicts] == expected
    for verdict in verdicts:
        assert (verdict.death.culprit is not None) == (reason == "neighbour")
        has_grown = "tensors grow beneath the cache" in facts
        assert ("from step to step" in verdict.advice[0]) == has_grown
        if name == "piling_up":
            assert "Each call of compute_log_prob kept 136 MiB" in verdict.line


@pytest.mark.parametrize(
    ("own", "others", "reason", "culprit"),
    [
        (36, (24, 16), "tensors", None),  # a leaker beside two ranks
        (22, (18, 18, 18), "neighbour", None),
        (28, (32, 16), "neighbour", 8),
    ],
)
def test_a_neighbour_that_is_smaller_than_the_asker_is_not_blamed(own, others, reason, culprit):
    failed = failure(4, own, other=sum(others))
    (other,) = failed.others
    shares = [other._replace(pid=8 + at, held=size * GIB) for at, size in enumerate(others)]
    verdict = told(recorded(failed._replace(others=tuple(shares))).only)
    answer = verdict.death.as_json()
    assert (answer["gpu_reason"], answer["culprit_pid"]) == (reason, culprit)
    assert ("pid 8" in " ".join(verdict.advice)) <= bool(culprit)


def test_a_logged_error_is_of_the_gpu_that_its_process_used_and_not_pytorchs_first():
    scene, fifth = Scene(), GpuLabels("5", "GPU-5")
    for held in range(20, 78):
        worker = process(7, "Worker", GIB, gpus={fifth: held * GIB})
        cards = [Gpu(fifth, "H100", "1", held * GIB, 80 * GIB)]
        scene.step([DRIVER, worker], gpus=cards, seconds=10)
    scene.step([DRIVER, worker], event("gpu_oom", 7), gpus=cards)
    line = finish(scene.recorder, 1, 3, (RAISED + message(failure(4, 77))).encode()).verdict.line
    assert line.startswith("GPU 5 ran out on gpu-7") and "had been growing" in line


@pytest.mark.parametrize("has_driver", [True, False])
def test_a_node_without_the_driver_does_not_claim_that_a_tasks_error_was_fatal(has_driver):
    scene, task, failed = Scene(), process(7, "task", GIB, role="task"), failure(4, 77)
    alive = [task, *[DRIVER] * has_driver]
    scene.step(alive)
    failed = failed._replace(own=failed.own._replace(owner=task.identity))
    scene.step(alive, event("gpu_oom", 7, allocation=failed))
    assert ("the job may have gone on" in told(scene.only).text()) != has_driver


def test_an_error_just_after_a_kill_that_the_job_survived_is_an_incident_of_its_own():
    scene, failed = Scene(), failure(4, 77, line="train.py:12")
    scene.step([DRIVER, trainer(), process(9, "Env", GIB)])
    scene.step([DRIVER, trainer()], event("ray_oom_kill", 9))
    scene.step([DRIVER, trainer()], event("gpu_oom", 7, allocation=failed), seconds=20)
    assert [each["event"] for each in scene.incidents] == ["ray_oom_kill", "gpu_oom"]
    assert "train.py:12" in finish(scene.recorder, 1, 3, message(failed).encode()).verdict.text()
