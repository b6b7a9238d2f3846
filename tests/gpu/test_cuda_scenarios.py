"""`make test-cuda`: each scenario under `run`, on real Ray and the real allocator."""

import json
import os
import subprocess
import sys

import pytest

from harness import cuda, gpu_recordings
from harness.exporter import COMMAND
from harness.run import Run
from harness.sandbox import ROOT
from ray_memory_exporter.gpu_check import facts
from ray_memory_exporter.gpu_check.scenarios import SCENARIOS

pytestmark = pytest.mark.gpu

SECONDS = 120
LEAKS = [name for name in SCENARIOS if name.startswith("piling_up")]
HEALTHY = [name for name, each in SCENARIOS.items() if not each.reason]
FAILURES = [name for name in SCENARIOS if name not in (*LEAKS, *HEALTHY, "caught")]


def play(sandbox, name, meanwhile=lambda run: None):
    sandbox.env |= cuda.stand_in(sandbox.dir, gpus=3) | {"CUDA_VISIBLE_DEVICES": "2"}
    folder = gpu_recordings.FOLDER if os.environ.get("RECORD_CUDA") else sandbox.dir
    with gpu_recordings.recording(sandbox, folder / f"{name}.jsonl.xz"):
        job = cuda.PYTHON, ROOT / "harness/gpu_job.py", name, SECONDS, sandbox.dir / "ray"
        run = Run(sandbox, job)
        meanwhile(run)
        run.wait(SECONDS + 120)
    print(*run.said, sep="\n")
    assert facts.measured(gpu_recordings.snapshots(name, folder)) == facts.expected(SCENARIOS[name])
    return run


def check_verdict(sandbox, run, name):
    assert run.report["exit_status"] == 1
    verdict = json.loads(sandbox.run(*COMMAND, "explain", "--json", run.report["incident"]))
    expected = "gpu_memory", SCENARIOS[name].reason, SCENARIOS[name].method
    assert (verdict["cause"], verdict["gpu_reason"], verdict["method"]) == expected
    assert run.report["events"]["gpu_oom"] == 1
    return verdict


@pytest.mark.parametrize("name", FAILURES)
def test_the_verdict_has_the_reason_and_the_method(sandbox, name):
    verdict = check_verdict(sandbox, play(sandbox, name), name)
    if verdict["gpu_reason"] == "neighbour":
        assert verdict["culprit_pid"] not in (None, verdict["victim_pid"])


def test_a_caught_error_is_counted_and_is_no_death(sandbox):
    report = play(sandbox, "caught").report
    assert (report["exit_status"], report["incident"], report["events"]["gpu_oom"]) == (0, None, 1)
    assert not list(sandbox.dir.rglob("incident-*.json"))


@pytest.mark.parametrize("name", LEAKS)
def test_tensors_beneath_a_full_cache_are_warned_of_with_their_line(sandbox, name):
    found = {}

    def ask_why(run):
        run.wait_for("ray-memory-exporter: .*GPU 2")
        group = "RolloutServer" if "child" in name else "Trainer"
        found.update(json.loads(sandbox.run(*COMMAND, "why", group, "--seconds=10", "--json")))

    run = play(sandbox, name, ask_why)
    check_verdict(sandbox, run, name)
    notices = run.report["notices"]
    warning = next(each for each in notices if each["state"] == "firing" and "Gpu" in each["kind"])
    print(f"Warned {run.report['ended'] - warning['time']:.0f} s before the end.")
    assert run.report["ended"] - warning["time"] >= SECONDS / 3
    assert found["holders"][0]["path"].endswith(".outputs")
    assert "Trainer.compute_log_prob" in found["sites"][0]["callers"]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_card_that_is_full_by_design_raises_nothing(sandbox, name):
    report = play(sandbox, name).report
    assert (report["exit_status"], report["notices"]) == (0, [])


def test_check_gpu_finds_the_stand_in_the_same_as_itself(sandbox):
    """PyTorch comes from the other environment, where nothing else of the same names is used."""
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    theirs = subprocess.check_output([cuda.PYTHON, "-c", code], text=True).strip()
    ours = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    env = cuda.stand_in(sandbox.dir, capacity_mib=24 << 10) | {"PYTHONPATH": f"{ours}:{theirs}"}
    output = sandbox.run(*COMMAND, "check-gpu", env=env, timeout=290)
    assert output.endswith(
        f"{len(SCENARIOS) + 1} of {len(SCENARIOS) + 1} are as on the stand-in.\n"
    )
