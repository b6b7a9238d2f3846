"""`run` around real Ray. A stand-in for a container's cgroup gives Ray a limit to kill at."""

import re
import signal
import sys
from pathlib import Path

import pytest

from harness.container import LIMIT, Container
from harness.exporter import COMMAND, MIB
from harness.run import Run, ray_job
from harness.sandbox import wait_for
from harness.slack import Slack
from ray_memory_exporter.run.elsewhere import NO_NODE, OTHER_NODES

pytestmark = pytest.mark.ray

RUN = " ".join((*COMMAND, "run"))
RAY = Path(sys.executable).with_name("ray")


@pytest.fixture
def slack(sandbox):
    with Slack(sandbox) as slack:
        (sandbox.dir / "hook").write_text(slack.url)
        yield slack


@pytest.mark.parametrize(
    "flags", [(), pytest.param(("--memory-limit=8GiB",), marks=pytest.mark.slow)]
)
def test_a_job_that_ray_kills_ends_with_the_verdict_there_and_in_slack(sandbox, slack, flags):
    with Container(sandbox) as container:
        container.padding = LIMIT - 1500 * MIB
        job = ray_job(sandbox, "FastLeaker", seconds=120)
        run = Run(sandbox, job, "--slack.webhook-file=hook", "--max-growth=1MiB/min", *flags)
        assert run.wait() == 1
    print(run.process.output, *(message.text for message in slack.messages), sep="\n")
    leaker = f"FastLeaker (pid {run.wait_for(r'has pid (.+)')[1]}"
    report = run.report
    assert "Ray killed" in report["verdict"]
    before, _, last_words = run.process.output.partition("Report: ")
    assert leaker in last_words
    assert "memory ran out" in last_words
    assert "memory ran out" not in before
    assert run.process.output.endswith(f"Incident: {report['incident']}\n")
    assert Path(report["incident"]).exists()
    (message,) = slack.containing("Ray killed")
    assert leaker in message.text
    assert report["events"] == {"token_overflow": 1, "ray_oom_kill": 1}
    assert run.group("run_job.py")["token_overflows"] == 1
    assert run.group("FastLeaker")["peak_bytes"] > 500 * MIB
    assert report["request"]["memory_bytes"] > 2 * report["peak_bytes"]


@pytest.mark.extended
def test_a_blocking_node_and_the_drivers_that_join_it_each_have_their_own_run(sandbox, slack):
    flags = "--num-cpus=1", f"--object-store-memory={100 * MIB}", "--include-dashboard=false"
    start = RAY, "start", "--head", "--block", f"--temp-dir={sandbox.dir}/ray", *flags
    sandbox.env["RAY_AUTH_MODE"] = "disabled"
    node = Run(sandbox, start)
    address = "127.0.0.1:6379"
    node.wait_for("will now block")
    good = Run(sandbox, ray_job(sandbox, "Spiker", seconds=6, address=address), "--memory-limit=2G")
    job = ray_job(sandbox, "Crasher", seconds=120, address=address)
    crashing = Run(sandbox, job, "--slack.webhook-file=hook")
    assert (good.wait(), crashing.wait()) == (0, 1)
    node.process.kill(signal.SIGTERM)
    node.wait()
    print(*(run.process.output for run in (good, crashing, node)), sep="\n")

    def groups(run):
        return {each["group"] for each in run.report["groups"]}

    assert groups(node) >= {"Spiker", "Crasher", "raylet", "gcs_server"}
    assert groups(good) - {"worker"} == {"Spiker", "run_job.py"}
    kernels = int(good.wait_for(r"Spiker peaked at (\d+)")[1])
    assert good.group("Spiker")["peak_bytes"] == pytest.approx(kernels, rel=0.1)
    assert good.report["events"] == {"token_overflow": 1}
    assert (good.report["notices"], good.report["caveats"]) == ([], [])

    pid = crashing.wait_for(r"has pid (\d+)")[1]
    assert f"Crasher (pid {pid}" in crashing.report["verdict"]
    (message,) = slack.messages
    assert f"Crasher (pid {pid}" in message.text
    assert re.match("Incident: ", crashing.said[-1])
    assert node.report["verdict"] is None


@pytest.mark.slow
def test_it_says_so_when_the_cluster_has_other_nodes_or_none_here(sandbox):
    """Each node has a pid namespace of its own, so neither sees the other's processes."""
    sandbox.env["RAY_AUTH_MODE"] = "disabled"
    apart = "unshare", "--pid", "--fork", "--mount-proc"
    small = "--num-cpus=1", f"--object-store-memory={100 * MIB}"
    head = RAY, "start", "--head", "--block", "--include-dashboard=false", *small
    started = sandbox.start(*apart, *head, f"--temp-dir={sandbox.dir}/ray")
    wait_for(lambda: "will now block" in started.output, "the head", 180)
    # The second node logs to a folder of its own, as on another machine.
    job = " ".join(map(str, ray_job(sandbox, "Sender", seconds=15, address="127.0.0.1:6379")))
    client = "import ray, time; time.sleep(3)"
    node = sandbox.start(
        *apart,
        "sh",
        "-ec",
        f"mount -t tmpfs tmpfs {sandbox.dir}/ray; echo alone; {RUN} -- python -c '{client}';"
        f"echo joined; {RAY} start --address=127.0.0.1:6379 {' '.join(small)}; "
        f"{RUN} --no-agent -- {job}",
    )
    assert node.wait(180) == 0, node.output
    print(node.output)
    alone, _, joined = node.output.partition("joined\n")
    assert (NO_NODE in alone, OTHER_NODES in alone) == (True, False)
    assert (NO_NODE in joined, OTHER_NODES in joined) == (False, True)


@pytest.mark.slow
def test_a_job_survives_within_the_size_that_was_advised(sandbox):
    behaviours = "Loader", "Sawtooth", "Spiker", "Sender"
    first = Run(sandbox, ray_job(sandbox, *behaviours, seconds=28))
    assert first.wait() == 0
    advised = first.report["request"]["memory_bytes"]
    print(first.process.output)
    with Container(sandbox):
        sandbox.path("/sys/fs/cgroup/memory.max").write_text(f"{advised}\n")
        second = Run(sandbox, ray_job(sandbox, *behaviours, seconds=28))
        assert second.wait() == 0, second.process.output
    print(second.process.output)
    logs = "".join(log.read_text() for log in sandbox.dir.glob("ray*/session_2*/logs/raylet.out"))
    assert f"total system memory bytes: {advised}" in logs  # Ray really held it to that size.
    assert "ray_oom_kill" not in second.report["events"]
    assert advised < 1.6 * first.report["peak_bytes"]
