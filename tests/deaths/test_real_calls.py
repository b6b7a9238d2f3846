"""A peak and a leak under `run`, on real Ray in a stand-in container."""

import json
import sys
from pathlib import Path

import pytest

from harness.container import Container
from harness.exporter import COMMAND, MIB
from harness.run import Run
from harness.slack import Slack

JOB = Path(__file__).with_name("ranks_job.py")


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--no-agent",)])
@pytest.mark.parametrize("ending", ["peak", "together", "leak"])
def test_the_verdict_tells_a_peak_from_a_leak(sandbox, ending, flags):
    with Container(sandbox, 2100 * MIB, interval=0.1), Slack(sandbox) as slack:
        (webhook := sandbox.dir / "webhook").write_text(slack.url)
        command = sys.executable, JOB, sandbox.dir / "ray", ending
        run = Run(sandbox, command, f"--slack.webhook-file={webhook}", *flags)
        assert run.wait() == 1
        posted = slack.wait_for("Host memory ran out").text
    last_lines = "\n".join(run.said).rpartition("Host memory ran out")[2]
    incident = json.loads(Path(run.report["incident"]).read_text())
    ranks = {each["rank"]: each for each in incident["processes"] if each["rank"]}
    print(
        last_lines, incident["time"], *((p["history"][-3:], p["methods"]) for p in ranks.values())
    )
    words = {
        "peak": "It was a peak: Worker.save_checkpoint (rank 0, ",
        "together": "It was a peak: Worker.save_checkpoint (ranks 0 and 1 together)",
        "leak": "That is a leak: each call of update kept ",
    }
    for text in (last_lines, posted):
        assert [each for each in words if words[each] in text] == [ending]
    answer = json.loads(sandbox.run(*COMMAND, "explain", "--json", run.report["incident"]))
    assert answer["culprit_pid"] in [ranks[n]["pid"] for n in "01"[: 1 + (ending == "together")]]
    assert answer["method"] in ("save_checkpoint", "update")[: 1 + (ending == "leak")]
