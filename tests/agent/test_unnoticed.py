"""Ordinary programs observe the same with and without `run`. `make test-pythons` varies Python."""

import json
import re
from pathlib import Path

import pytest

from harness.agent_jobs import PYTHON
from harness.exporter import COMMAND
from harness.sandbox import Sandbox

pytestmark = pytest.mark.ray

JOB = Path(__file__).with_name("observing_job.py")


def observed(*wrapper):
    with Sandbox() as sandbox:
        output = sandbox.run(*wrapper, PYTHON, JOB, sandbox.dir / "ray", timeout=240)
    output = re.sub(rf"{sandbox.dir}|pid=\d+", "", output)
    return json.loads(re.search(r"OBSERVED (.*)", output)[1])


def test_children_of_a_job_and_of_an_actor_cannot_tell_that_it_is_watched():
    plain, watched = observed(), observed(*COMMAND, "run", "--")
    # In the driver before and after it connects, and in the actor.
    assert (plain["agents"], watched["agents"]) == ([0, 0, 0], [0, 1, 1])
    for parent in "job", "actor":
        assert plain[parent]["under a limit on address space"][0] == 0
        # In MiB, and Python takes memory for small objects a MiB at a time.
        sizes = [int(each[parent].pop("address space")[1]) for each in (plain, watched)]
        assert sizes[1] <= sizes[0] + 1
        assert watched[parent] == plain[parent]
