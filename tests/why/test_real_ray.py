"""`why` and automatic captures on real Ray."""

import importlib.util
import json
import re
import sys
from pathlib import Path

import pytest

from harness import workload
from harness.cluster import MINIMAL, ray_python
from harness.exporter import COMMAND
from harness.run import Run
from harness.sandbox import wait_for
from harness.slack import Slack

pytestmark = pytest.mark.ray

SAVE = "save_checkpoint"
JOB = Path(__file__).with_name("ray_job.py")


def line_of(name):
    lines = JOB.read_text().splitlines()
    return next(n for n, line in enumerate(lines, 1) if line.endswith(f"# {name} leaks"))


def pids_of(process):
    found = wait_for(lambda: re.search(r"pids (.*)\n", process.output), "the actors", 180)
    return [int(pid) for pid in found[1].split()]


def ask(sandbox, *targets):
    """All at once."""
    askers = [sandbox.start(*COMMAND, "why", *each, "--seconds=6", "--json") for each in targets]
    for asker in askers:
        assert asker.wait(180) == 0, asker.output
    return [json.loads(asker.output) for asker in askers]


def summary(found):
    return found["kind"], found["holders"][0]["path"], found["sites"][0]["line"]


def test_under_run_it_names_the_line_and_the_holder(sandbox):
    run = Run(sandbox, [sys.executable, JOB, "one", sandbox.dir / "ray"])
    (found,) = ask(sandbox, pids_of(run.process))
    assert (found["group"], *summary(found)) == ("Env", "retained", "self.history", line_of("Env"))


@pytest.mark.extended
def test_under_run_it_picks_the_fastest_grower_or_a_typical_member(sandbox):
    run = Run(sandbox, [sys.executable, JOB, "actors", sandbox.dir / "ray"])
    healthy, _, middling, fastest = pids_of(run.process)
    alone, of_group, by_pid = ask(sandbox, [], ["env"], [healthy])
    assert [each["pid"] for each in (alone, of_group, by_pid)] == [fastest, middling, healthy]
    assert summary(alone) == summary(of_group) == ("retained", "self.history", line_of("Env"))
    assert (by_pid["group"], by_pid["kind"]) == ("Env", "none")


@pytest.mark.slow
def test_one_line_of_runtime_env_loads_the_agent_where_nothing_is_installed(sandbox):
    source = Path(importlib.util.find_spec("ray_memory_exporter").origin).parents[1]
    python = Path(ray_python("2.47.1-default"))
    code = (
        f"import runpy, sys; sys.path.append('{source}'); runpy.run_path('{JOB}', None, '__main__')"
    )
    driver = sandbox.start(python, "-c", code, "hook", sandbox.dir / "ray")
    (found,) = ask(sandbox, pids_of(driver))
    assert summary(found) == ("retained", "self.history", line_of("Env"))


@pytest.mark.slow
def test_without_the_agent_it_names_the_method(sandbox):
    run = Run(sandbox, [ray_python(MINIMAL), JOB, "actors", sandbox.dir / "ray"], "--no-agent")
    (found,) = ask(sandbox, pids_of(run.process)[-1:])
    assert (found["kind"], found["has_agent"], found["method"]) == ("unknown", False, "Env.step")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not workload.PYTHON.exists(), reason=workload.NOT_INSTALLED)
def test_the_line_that_leaks_in_an_rllib_environment_reaches_slack_and_the_report(sandbox):
    with Slack(sandbox) as slack:
        (hook := sandbox.dir / "hook").write_text(slack.url)
        command = workload.PYTHON, JOB, "rllib", sandbox.dir / "ray"
        flags = "--memory-limit=3GiB", f"--slack.webhook-file={hook}"
        run = Run(sandbox, command, *flags, env={"OMP_NUM_THREADS": "1"})
        follow_up = slack.wait_for("Held by", timeout=600)
        print(*(message.text for message in slack.messages), sep="\n\n")
        assert f"ray_job.py:{line_of('Recording')} in step" in follow_up.text
        assert ".frames (list" in follow_up.text
        assert slack.messages[0].text.startswith("[WARNING] SingleAgentEnvRunner (pid ")
        run.process.kill(15)
        run.wait()
    assert [each["kind"] for each in run.report["notices"]].count("capture") == 1


@pytest.mark.slow
def test_growing_saves_are_a_peak_to_why_the_hook_the_report_and_the_gate(sandbox):
    (hook := sandbox.dir / "hook").write_text(f"#!/bin/sh\ncat > {sandbox.dir}/told\n")
    hook.chmod(0o755)
    flags = "--memory-limit=1100MiB", "--max-growth=30MiB/min", f"--guard.hook={hook}"
    run = Run(sandbox, [sys.executable, JOB, "saves", sandbox.dir / "ray"], *flags)
    (pid,) = pids_of(run.process)
    (watched,) = ask(sandbox, [pid])
    assert (watched["kind"] in ("none", "peak"), watched["phase"]["method"]) == (True, SAVE)
    run.wait_for("more each time. The next call")
    found = json.loads(sandbox.run(*COMMAND, "why", "--json"))
    assert (found["pid"], found["kind"], found["seconds"]) == (pid, "peak", 0)
    print(sandbox.run(*COMMAND, "why"), sandbox.run(*COMMAND, "status"))
    assert run.process.wait(180) == 3, run.process.output
    print(run.process.output)
    assert json.loads((sandbox.dir / "told").read_text())["method"] == SAVE
    save = run.report["methods"][0]
    assert (save["group"], save["method"], save["calls"]) == ("Trainer", SAVE, 48)
    assert save["rise_bytes"] == pytest.approx(670 << 20, rel=0.15)
    assert save["next_peak_bytes"] == pytest.approx(run.report["peak_bytes"], rel=0.1)
