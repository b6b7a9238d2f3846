"""What is concluded from made-up recordings."""

import pytest

from ray_memory_exporter.why import wording
from ray_memory_exporter.why.diagnosis import diagnose
from ray_memory_exporter.why.finding import ENDED, Finding
from ray_memory_exporter.why.recording import (
    InsideRecording,
    OutsideRecording,
    Recording,
)

MIB = 1 << 20
TIMES = [tenth / 10 for tenth in range(201)]


def native_growth(call, first_call, has_agent=True):
    """A process that gains 10 MiB a second in one call, none of it in Python's objects."""
    sizes = [(time, (100 + 10 * time) * MIB) for time in TIMES]
    outside = OutsideRecording(private=sizes, gains_by_call={call: 200 * MIB})
    measures = [
        (time, {"malloc_in_use": size, "malloc_free": 0, "first_call": first_call})
        for time, size in sizes
    ]
    inside = InsideRecording(measures, quiet_until=10) if has_agent else None
    return diagnose(Recording(20, outside, inside), 7, "Model")


@pytest.mark.parametrize("has_agent", [True, False])
def test_growth_in_a_constructor_is_a_load(has_agent):
    finding = native_growth("Model.__init__", "__init__", has_agent)
    assert finding.kind == "loading"
    assert finding.grew_bytes == pytest.approx(200 * MIB, rel=0.1)
    assert wording.remedy(finding).startswith("A load is no leak.")


def test_growth_in_a_first_call_may_be_a_load():
    finding = native_growth("Model.load", "load")
    assert finding.kind == "native"
    assert wording.remedy(finding).startswith("It is in its first call of load, and may still be")


def test_growth_over_repeated_calls_is_a_leak():
    finding = native_growth("Model.step", None)
    assert finding.kind == "native"
    assert "loading" not in wording.remedy(finding)


@pytest.mark.parametrize(
    ("nodes", "paths"), [([900, 80, 400, 70], ["self.total"]), ([900] * 4, [])]
)
def test_a_graph_that_moves_under_the_walks_is_named_for_a_gpus_growth(nodes, paths):
    measures = [(time, {"gpu_in_use": 10 * time * MIB}) for time in TIMES]
    tensor = {"path": "self.total", "parent": None, "type": "Tensor", "is_users": True, "sites": []}
    tensor |= dict.fromkeys(("host", "gpu", "store", "entries"), 0)
    walks = [(5 * number, [tensor | {"opaque": each}]) for number, each in enumerate(nodes)]
    inside = InsideRecording(measures, walks, quiet_until=10)
    finding = diagnose(Recording(20, OutsideRecording(), inside), 7, "Trainer")
    assert (finding.memory, [each.path for each in finding.holders]) == ("gpu", paths)


def test_a_look_that_the_process_cut_short_does_not_deny_its_growth():
    found = Finding(7, "Env", 2, 0, "none", notes=[ENDED])
    assert "cannot tell whether it grew" in wording.headline(found)
    assert "why 7" not in wording.remedy(found)
