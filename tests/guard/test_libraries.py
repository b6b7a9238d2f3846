"""The guard on Ray's libraries, each of which recovers in its own way. Ray's killer is armed."""

import pytest

from harness.container import Container
from harness.run import Run
from harness.sandbox import ROOT
from harness.workload import PYTHON

pytestmark = [pytest.mark.ray, pytest.mark.libraries, pytest.mark.timeout(600)]

MIB = 1 << 20
JOB = ROOT / "harness/leaking_libraries.py"


@pytest.mark.parametrize(
    ("library", "limit", "group", "holder", "function"),
    [
        ("rllib", 2600 * MIB, "SingleAgentEnvRunner", ".frames", "step"),
        ("serve", 1700 * MIB, "ServeReplica:shop:Model", ".seen", "__call__"),
        ("data", 1900 * MIB, "MapWorker(", ".seen", "__call__"),
    ],
)
def test_one_flag_saves_the_job_and_names_the_line(
    sandbox, library, limit, group, holder, function
):
    with Container(sandbox, limit, interval=0.02):
        command = PYTHON, JOB, library, sandbox.dir
        run = Run(sandbox, command, "--guard.restart=*", env={"OMP_NUM_THREADS": "1"})
        assert run.wait(500) == 0, run.process.output
    print(*run.said, sep="\n")
    notices = run.report["notices"]
    restarted = {each["group"] for each in notices if each["kind"] == "guard_restart"}
    assert [name.startswith(group) for name in restarted] == [True], run.process.output
    assert not {"ray_oom_kill", "worker_crash"} & {
        name for name, n in run.report["events"].items() if n
    }
    assert "guard_refusal" not in {each["kind"] for each in notices}
    found = "\n".join(
        line for each in notices if each["kind"] == "capture" for line in each["details"]
    )
    assert f"{holder} (list" in found and f"{JOB.name}:" in found and f" in {function}" in found
