"""A launch script's `pkill -9 ray` and the like find nothing of ours, and never come back to it."""

import signal
import sys

import pytest

from harness.clean_up import doomed, matching
from harness.exporter import COMMAND, Exporter
from harness.nvml import GIB, Device, NvmlStandIn
from harness.run import Run
from harness.sandbox import wait_for

SCRIPT = """
trap 'echo got TERM' TERM; trap 'exit 7' USR2
echo ready $$
while :; do sleep 0.05; done
"""


def test_of_a_run_only_the_job_matches_and_only_by_its_own_command(sandbox):
    (sandbox.dir / "ray_monitor.py").write_text("print('ready'); __import__('time').sleep(600)")
    run = Run(sandbox, (sys.executable, "ray_monitor.py"), "--ray.address=127.0.0.1:1")
    run.wait_for("ready")
    (job,) = matching(sandbox, "-f", "ray_monitor")
    threads = lambda: {int(t.name) for t in sandbox.path(f"/proc/{job}/task").iterdir()}  # noqa: E731
    wait_for(lambda: doomed(sandbox) == threads(), "the NVML helper to have started", 10)
    assert len(matching(sandbox, "-x", "memory-exporter")) >= 4
    environment = sandbox.path(f"/proc/{run.process.pid}/environ").read_text()
    assert environment.split("\0")[:-1] == [f"{k}={v}" for k, v in sandbox.env.items()]


def test_the_server_and_its_helpers_are_spared_also_when_started_again(sandbox):
    gpus = NvmlStandIn(sandbox.dir)
    gpus.set(Device("a", GIB))
    (sandbox.dir / "job.log").touch()
    (sandbox.dir / "ray.yml").write_text(
        "patterns: [{event: oops, regex: oops}]\n"
        f"log_files: [{{path: {sandbox.dir}/job.log, group: job}}]\n"
    )
    exporter = Exporter(sandbox, "--config.file=ray.yml", env=gpus.env, command=COMMAND)
    for count in (1, 2):
        with (sandbox.dir / "job.log").open("a") as log:
            log.write("oops\n")
        scrape = exporter.until(
            lambda s, n=count: s.sum("events_total", event="oops") == n and s.all("gpu_info"),
            "both helpers' answers",
        )
        assert not scrape.blind_spots & {"nvml_failed", "pattern_too_slow"}
        assert not doomed(sandbox)
        helpers = matching(sandbox, "-f", "^memory-exporter (nvml|patterns)")
        assert len(helpers) == 2
        for pid in helpers:
            sandbox.kill(pid)
    assert matching(sandbox, "-f", f"^memory-exporter :{exporter.port}") == {exporter.process.pid}


@pytest.mark.parametrize("wrapper", [(), ("setsid",)], ids=["in our group", "in its own"])
@pytest.mark.parametrize("pattern", [("exporter",), ("-f", "exporter run")], ids=" ".join)
def test_a_signal_that_finds_run_by_a_pattern_is_not_passed_on(sandbox, wrapper, pattern):
    run = Run(sandbox, (*wrapper, "sh", "-c", SCRIPT))
    run.wait_for("ready")
    found = matching(sandbox, *pattern)
    assert run.process.pid in found
    for pid in sorted(found, reverse=True):
        sandbox.kill(pid, signal.SIGTERM)
    run.process.kill(signal.SIGUSR2)
    assert run.wait() == 7
    assert "got TERM" not in run.process.output
    assert run.report["exit_status"] == 7


@pytest.mark.extended
@pytest.mark.parametrize(
    ("module", "is_the_jobs"), [("ray_memory_exporter.run.cluster.courier", False), ("mine", True)]
)
def test_a_courier_is_no_part_of_the_job_even_before_it_renames_itself(
    sandbox, module, is_the_jobs
):
    (sandbox.dir / "wait.py").write_text("import time; time.sleep(3)")
    script = '("$0" -c "import time; time.sleep(3)" "$1" &); exec "$0" wait.py'
    run = Run(sandbox, ("sh", "-c", script, sys.executable, module))
    assert run.wait() == 0
    groups = {each["group"] for each in run.report["groups"]}
    assert groups - {"sh"} == {"wait.py", *["python"] * is_the_jobs}
