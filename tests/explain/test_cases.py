"""Whole logs with known verdicts, as they are and as people paste them.

`cases/` is made up and model-labelled. `recordings/` is what real Ray wrote, trimmed, with paths
replaced. In each, an actor `Leaker` started before one or three of `Bystander`.
"""

import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.explain import pastes
from tests.explain.explaining import CASES, HERE, MESSAGES, explain, verdict_of

RECORDINGS = sorted((HERE / "recordings").iterdir())
LOGS = [*CASES, *(folder / "driver.log" for folder in RECORDINGS)]


def test_every_case_is_present():
    assert (len(CASES), len(RECORDINGS)) == (71, 12)


@pytest.mark.parametrize("log", CASES, ids=lambda log: log.stem)
def test_case(log):
    answer = json.loads(log.with_suffix(".json").read_text())
    victims = [] if answer["victim_pid"] is None else [answer["victim_pid"]]
    wanted, unwanted = answer.pop("text_has", []), answer.pop("text_lacks", [])
    verdict, text = explain(log)
    text = re.sub(r"(?m)^Shown by.*", "", text)
    assert verdict == {"victims": victims, "method": None, "gpu_reason": None} | answer
    assert [words for words in wanted + unwanted if words in text] == wanted


@pytest.mark.parametrize("group", MESSAGES, ids=lambda group: group["cause"])
def test_each_wording_alone(group):
    for line in group["lines"]:
        verdict, text = explain(line)
        assert group.get("says", "") in text, line
        assert (verdict["cause"], verdict["also"]) == (group["cause"], group.get("also", [])), line


@pytest.mark.parametrize("folder", RECORDINGS, ids=lambda folder: folder.name)
def test_real_ray(folder):
    driver = (folder / "driver.log").read_text()
    started = [int(pid) for pid in re.findall(r"^started (\d+)", driver, re.MULTILINE)]
    from_driver, from_session = verdict_of(driver), verdict_of(folder)
    if folder.name.endswith("full-disk"):
        assert (from_driver["cause"], from_driver["also"]) == ("disk", ["object_store"])
        assert from_session["cause"] == "disk"
    elif folder.name.endswith("sigkill"):
        for verdict in (from_driver, from_session):
            assert (verdict["cause"], verdict["victims"]) == ("worker_died", started[:1])
    else:
        leaker, *bystanders = started
        for verdict in (from_driver, from_session):
            assert (verdict["cause"], verdict["culprit_pid"]) == ("host_memory", leaker)
            assert verdict["victim_pid"] in bystanders
        assert from_session["victims"] == started[::-1]  # the newest first, the leaker last
        assert "bystander" in explain(driver)[1]


@pytest.mark.parametrize("log", LOGS, ids=lambda log: f"{log.parent.name}/{log.stem}")
def test_each_way_of_pasting_keeps_the_verdict(log):
    text = log.read_text()
    expected = verdict_of(text)
    for change in pastes.CHANGES:
        pasted = change(text, random.Random(log.stem))
        assert verdict_of(pasted) == expected, change.__name__
    for encode in pastes.ENCODINGS:
        assert verdict_of(encode(text)) == expected, encode.__name__


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(10))
def test_ways_of_pasting_combine(seed):
    rng = random.Random(seed)
    for log in LOGS:
        text, changes = log.read_text(), rng.sample(pastes.CHANGES, rng.randint(2, 3))
        pasted = rng.choice(pastes.ENCODINGS)(pastes.apply(text, changes, seed))
        assert verdict_of(pasted) == verdict_of(text), (log, changes)


@pytest.mark.extended
@settings(max_examples=500)
@given(log=st.sampled_from(LOGS), column=st.integers(20, 400), end=st.sampled_from(pastes.ENDS))
def test_hard_wraps_at_any_column(log, column, end):
    text = log.read_text()
    assert verdict_of(pastes.wrap_at(text, column, end)) == verdict_of(text)
