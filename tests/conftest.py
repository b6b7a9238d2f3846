import gc

import pytest
from hypothesis import HealthCheck, settings

from harness.exporter import PATIENT_COMMAND, Exporter
from harness.sandbox import Sandbox

# Seeded and untimed, so that a busy machine cannot fail a property test.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
Exporter.usual_command = PATIENT_COMMAND

_RAY_LANES = 2


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Groups the tests for parallel runs: each file is one group, so it starts its servers once.

    Tests on real Ray share two groups instead, which start first. So at most two of them run at a
    time, and none is left to run alone at the end.
    """
    is_left_out = {"slow", "gpu", "libraries"}.intersection
    lanes = {}
    for item in items:
        group, marks = item.nodeid.partition("::")[0], {each.name for each in item.iter_markers()}
        if "ray" in marks and not is_left_out(marks):
            key = group, "extended" in marks
            if key not in lanes:
                lanes[key] = sum(each[1] == key[1] for each in lanes) % _RAY_LANES
            group = f"ray-{lanes[key]}"
        item.add_marker(pytest.mark.xdist_group(group))
    yield
    items.sort(key=lambda item: not item.get_closest_marker("ray"))
    gc.freeze()  # Each full collection would go through thousands of tests and their modules.


@pytest.fixture
def sandbox():
    with Sandbox() as box:
        yield box
