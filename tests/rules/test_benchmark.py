"""The benchmark's figures come from a numpy model. These tests tie it to the shipped rule file."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.leaks import promtool
from benchmarks.leaks.alerts import GROUP_LEAK, PROCESS_LEAK, RUNNING_OUT, Identity
from benchmarks.leaks.families import FAMILIES, HARD_FATAL, LEAKING, scenario
from benchmarks.leaks.model import as_alerts, shipped_rules
from benchmarks.leaks.node import Scenario, Truth
from benchmarks.leaks.replay import compare, replay
from benchmarks.leaks.score import judge
from harness.tools import program

SHORT = {"medium": 15, "unreleased": 9, "early_runaway": 3, "instant_runaway": 4}


def first_two_hours(s, samples=490):
    processes = [
        replace(p, bytes=p.bytes[: samples - p.span.start])
        for p in s.processes
        if p.span.start < samples
    ]
    return replace(s, processes=processes, other=s.other[:samples])


def test_the_model_and_the_rule_file_fire_at_the_same_evaluations():
    scenarios = [first_two_hours(scenario(family, seed)) for family, seed in SHORT.items()]
    names = set()
    for s, alerts in zip(scenarios, replay(program("promtool"), scenarios), strict=True):
        agreement = compare(shipped_rules(s), alerts)
        assert agreement.both > 0, s.family
        assert agreement.only_model == agreement.only_prometheus == 0, s.family
        names |= {who.name for who in alerts.each}
    assert names == {PROCESS_LEAK, GROUP_LEAK, RUNNING_OUT}


def test_a_rule_that_fails_is_not_taken_for_silence(tmp_path):
    twice = (
        'label_replace(vector(1), "a", "1", "", "") or label_replace(vector(1), "a", "2", "", "")'
    )
    path = tmp_path / "rules.yml"
    path.write_text(
        f"groups: [{{name: g, rules: [{{record: r, expr: 'vector(1) + on () ({twice})'}}]}}]"
    )
    with pytest.raises(RuntimeError, match="duplicate series"):
        promtool.run(program("promtool"), [], 30, rules=path)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rules_get_one_tuning_seed_of_each_family_right(family):
    s = scenario(family, 1)
    outcome = judge(s, shipped_rules(s))
    assert outcome.false == 0
    assert (outcome.warning > 0) == (family in LEAKING | HARD_FATAL)
    assert outcome.culprit is not False and not outcome.innocent


def test_the_scorer():
    def outcome(family, firing):
        """Ten hours: an excused first hour, the onset after five, the kill after ten."""
        truth = Truth(18000, 36000, "Env", frozenset([2]), ((0, 3600),))
        s = Scenario(family, 0, 1, [], np.zeros(2401), truth)
        hour = np.arange(1201) / 120
        masks = {who: (first <= hour) & (hour < last) for who, (first, last) in firing.items()}
        return judge(s, as_alerts(masks, 2401, lambda *_: None))

    guilty, bystander = Identity(PROCESS_LEAK, "Env", 2), Identity(PROCESS_LEAK, "Env", 1)
    running_out = Identity(RUNNING_OUT)

    right = outcome("medium", {guilty: (6, 11), bystander: (0.5, 1), running_out: (3, 4)})
    assert (right.warning, right.culprit, right.innocent) == (0.8, True, False)
    assert (right.false, right.excused, right.notifications) == (1, 1, 1)
    wrong_later = outcome("medium", {guilty: (6, 11), bystander: (9, 11)})
    assert (wrong_later.culprit, wrong_later.innocent, wrong_later.notifications) == (True, True, 2)
    assert outcome("medium", {Identity(GROUP_LEAK, "Env"): (6, 11)}).culprit is False
    assert outcome("medium", {running_out: (6, 11)}).warning == 0
    assert outcome("bursty", {running_out: (6, 11)}).warning == 0.8
