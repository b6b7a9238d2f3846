"""`status`, `top`, the trackers and the guard's hook tell the same story of a job's phases."""

import pytest

from harness.guarded_node import GuardedNode, done
from harness.reported_job import GIB, ReportedJob
from harness.stand_in_nodes import StandInNodes
from ray_memory_exporter.cli import main
from ray_memory_exporter.trackers import flatten

SAVE = "Trainer.save_checkpoint (rank 0) adds"


def shown(capsys, command, job):
    with StandInNodes() as nodes:
        assert main([command, nodes.add(job.report()).address]) == 0
    return capsys.readouterr().out


def test_with_no_warning_the_headline_is_the_headroom_at_the_worst_phase(capsys):
    job = ReportedJob().saving([30] * 4)
    report = job.report(brief=True)
    (scope,) = report["scopes"]
    assert (report["state"], scope["exhaustion"]) == ("ok", None)
    assert scope["headline"] == "25.0 GiB to spare in save_checkpoint"
    figures = flatten(report)
    assert figures["raymem/memory/host/headroom_bytes"] == 25 * GIB
    assert figures["raymem/method/Trainer/save_checkpoint/rise_bytes"] == 30 * GIB
    status = shown(capsys, "status", job)
    assert f"{SAVE} 30.0 GiB. The next call fits, with 25.0 GiB to spare." in status
    assert "30.0 GiB 4 save_checkpoint Trainer" in " ".join(status.split())
    row = shown(capsys, "top", job).splitlines()[-1]
    assert row.startswith("ok") and "25.0 GiB" in row and SAVE in row


def test_a_growing_phase_is_said_once_and_is_not_called_a_growth_of_the_floor(capsys):
    job = ReportedJob().saving(range(30, 50, 2))
    assert job.report()["scopes"][0]["headline"].endswith(" left")
    status = shown(capsys, "status", job)
    assert status.count(SAVE) == 1 and f"RayMemoryRunningOut: {SAVE}" in status
    assert "grows" not in status


def test_under_a_leaks_warning_status_does_not_say_that_the_next_call_fits(capsys):
    job = ReportedJob().saving([5] * 3)
    for _ in range(40):
        job.call(job.saver, "step", 2, kept=1, seconds=6, then=4)
    (scope,) = job.report()["scopes"]
    assert scope["phases"] and [each["kind"] for each in scope["alerts"]] == [
        "RayProcessMemoryLeak"
    ]
    assert "The next call fits" not in shown(capsys, "status", job)


def test_a_call_that_came_only_once_and_no_longer_fits_gets_no_countdown():
    job = ReportedJob().saving([40])
    job.sizes[job.saver] += 20
    job.wait(120)
    report = job.report()
    assert report["scopes"][0]["headline"] == "The next save_checkpoint will not fit"
    figures = flatten(report)
    assert figures["raymem/memory/host/headroom_bytes"] == -5 * GIB
    assert "raymem/memory/host/seconds_left" not in figures and report["state"] == "warning"


def test_a_gpu_shows_its_tensors_its_cache_and_its_retries(capsys):
    job = ReportedJob(on_gpu=True).saving([10] * 3)
    assert "40.0 GiB of tensors, 10.0 GiB of cache; retries: 2" in shown(capsys, "status", job)
    figures = flatten(report := job.report())
    assert figures["raymem/gpu/0/allocated_bytes"] == 40 * GIB
    assert figures["raymem/method/Trainer/save_checkpoint/gpu_rise_bytes"] == 10 * GIB
    assert [each["gpu_memory"][0]["allocation_retries"] for each in report["processes"]] == [1, 1]


@pytest.mark.parametrize(("rises", "calls"), [(range(30, 56, 2), 1), ([50] * 10, 0)])
def test_the_guards_hook_hears_once_of_a_phase_that_will_not_fit(rises, calls):
    job, node = ReportedJob(), GuardedNode(100 * GIB, hook="save", restart=("*",))
    told = []
    node.run_hook = lambda notice: told.append(notice.to_json()["method"]) or done(None)

    def observe(snapshot, outlook):
        node.clock.advance(snapshot.time - node.clock.now())
        node.guard.observe(snapshot, outlook)
        node.guard.step()

    job.listeners.append(observe)
    job.saving(rises)
    assert (told, node.acts) == (["save_checkpoint"] * calls, [])
