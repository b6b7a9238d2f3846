"""`make test-cuda`: the verdict under `run`, on real Ray and PyTorch's real allocator."""

import json
import re

import pytest

from harness import cuda
from harness.exporter import COMMAND
from harness.run import Run
from harness.sandbox import ROOT
from ray_memory_exporter.gpu_check.scenarios import SCENARIOS

pytestmark = pytest.mark.gpu


def run_scenario(sandbox, name, *flags):
    sandbox.env |= cuda.stand_in(sandbox.dir)
    job = cuda.PYTHON, ROOT / "harness/gpu_job.py", name, 5, sandbox.dir / "ray"
    return Run(sandbox, job, *flags)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mask_in_constructor", ()),
        ("beside_own_sleeping_pool", ()),
        ("many_holes", ()),
        ("engine_stays_awake", ()),
        ("engine_stays_awake", ("--no-agent",)),
        ("collective_buffers", ()),
    ],
)
def test_the_incident_and_the_log_give_the_reason_and_the_method(sandbox, name, flags):
    run = run_scenario(sandbox, name, *flags)
    assert run.wait() == 1
    (log := sandbox.dir / "job.log").write_text(
        re.sub(r"(?m)^ray-memory-exporter: .*", "", run.process.output)
    )
    _, reason, method, _ = SCENARIOS[name]
    worker = int(re.findall(r"ray::\S+ \(pid=(\d+)", log.read_text())[-1])
    for path in (run.report["incident"], log):
        answer = json.loads(sandbox.run(*COMMAND, "explain", "--json", path))
        assert (answer["gpu_reason"], answer["method"]) == (reason, method)
        assert answer["victim_pid"] == worker
        assert (answer["culprit_pid"] not in (None, worker)) == (reason == "neighbour")
    (headline,) = (line for line in run.said if line.startswith("GPU 0 ran out "))
    assert f".{method} (pid {worker})" in headline


def test_an_error_that_is_caught_is_only_counted(sandbox):
    run = run_scenario(sandbox, "caught")
    assert run.wait() == 0
    assert (run.report["events"], run.report["incident"]) == ({"gpu_oom": 1}, None)
    assert not [line for line in run.said if "ran out" in line]
