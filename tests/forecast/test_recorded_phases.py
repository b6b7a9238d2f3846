"""GRPO on distilgpt2 with two ranks, recorded under `run` on real Ray. Rank 0 saves checkpoints."""

import json
import lzma
from pathlib import Path

from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.history.calls import MeasuredCall
from ray_memory_exporter.history.levels import Level, memory_of
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, ProcessLabels

SAVE, MEMORY, MIB = "save_checkpoint", memory_of("container"), 1 << 20


def identity(pid, role, group):
    return Identity((pid, 0), ProcessLabels("container", "", role, group, "", str(pid), ""))


def play(name):
    """Returns the level and the outlook at each reading before the kill, and each save's start."""
    history, moments, saves = History(), [], set()
    forecaster = Forecaster(history, ForecastSettings())
    with lzma.open(Path(__file__).with_name("recordings") / f"{name}.jsonl.xz") as lines:
        for row in map(json.loads, lines):
            if row["killed"]:
                break
            groups = {GroupLabels("container", "", *group): size for *group, size in row["groups"]}
            sizes = {identity(*who): size for who, size in row["processes"]}
            calls = [MeasuredCall(identity(*who), *rest) for who, *rest in row["calls"]]
            level = Level(
                MEMORY, *row["sizes"], groups, sizes, row["extremes"], calls=calls, living=sizes
            )
            history.record(row["time"], [level])
            moments.append((level, forecaster.update(row["time"], [level])))
            saves |= {call.began for call in calls if call.method == SAVE and call.rise > 500 * MIB}
    return moments, sorted(saves)


def the_warning(moments):
    """There is one, which names the save and stands from its beginning to the kill."""
    warnings = [warning for _, outlook in moments for warning in outlook.warnings]
    (began,) = {warning.began for warning in warnings}
    assert {warning.phase.method for warning in warnings} == {SAVE}
    assert moments[-1][1].warnings == warnings[-1:]
    return began, warnings


def test_growing_saves_are_warned_of_three_saves_before_the_one_that_is_killed():
    moments, saves = play("growing-saves")
    began, warnings = the_warning(moments)
    assert sum(start > began for start in saves[:-1]) >= 3
    assert all(70 * MIB < warning.phase.growth < 110 * MIB for warning in warnings)
    before_the_last = [o for _, o in moments if saves[-1] - 5 < o.time < saves[-1]]
    assert {outlook.warnings[0].phase.calls_left for outlook in before_the_last} == {0}


def test_saves_that_peak_at_85_percent_raise_nothing_and_have_a_steady_headroom():
    moments, saves = play("healthy-saves")
    peak, level = max(level.used for level, _ in moments), moments[-1][0]
    assert len(saves) == 12 and round(peak / level.capacity, 2) == 0.85
    assert not any(outlook.warnings for _, outlook in moments)
    for _, outlook in moments:
        if saves[1] < outlook.time < saves[-1]:
            assert abs(outlook.headroom[MEMORY] - (level.threshold - peak)) < 0.04 * level.capacity


def test_a_step_between_two_saves_is_warned_of_before_the_second():
    moments, saves = play("step-between-saves")
    assert saves[-2] < the_warning(moments)[0] < saves[-1]
