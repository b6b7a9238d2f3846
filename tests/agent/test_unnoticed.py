"""Ordinary programs observe the same with and without `run`. `make test-pythons` varies Python."""

import json
import re
from pathlib import Path

import pytest

from harness.agent_jobs import PYTHON
from harness.exporter import COMMAND
from harness.sandbox import Sandbox

JOB = Path(__file__).with_name("observing_job.py")


def observed(*wrapper, with_ray=False):
    with Sandbox() as sandbox:
        output = sandbox.run(*wrapper, PYTHON, JOB, *[sandbox.dir / "ray"] * with_ray, timeout=240)
    output = re.sub(rf"{sandbox.dir}|pid=\d+", "", output)
    return json.loads(re.search(r"OBSERVED (.*)", output)[1])


def assert_alike(plain, watched):
    assert plain["under a limit on address space"][0] == 0
    # In MiB, and Python takes memory for small objects a MiB at a time.
    sizes = [int(each.pop("address space")[1]) for each in (plain, watched)]
    assert sizes[1] <= sizes[0] + 1
    assert watched == plain


def test_children_of_a_job_cannot_tell_that_it_is_watched():
    assert_alike(observed()["job"], observed(*COMMAND, "run", "--")["job"])


@pytest.mark.ray
@pytest.mark.extended
def test_nor_can_those_of_an_actor():
    plain, watched = observed(with_ray=True), observed(*COMMAND, "run", "--", with_ray=True)
    # In the driver before and after it connects, and in the actor.
    assert (plain["agents"], watched["agents"]) == ([0, 0, 0], [0, 1, 1])
    assert_alike(plain["actor"], watched["actor"])
