"""The job of tests/test_end_to_end.py, with its leak right after its peers' loads."""

import pytest

from benchmarks.leaks.promises import GIB, ramp, readings
from ray_memory_exporter.forecast.replay import Replay
from ray_memory_exporter.forecast.settings import ForecastSettings

MIB = 1 << 20


@pytest.mark.parametrize("pause", [0, 2, 5, 15])
def test_peers_that_have_just_loaded_do_not_share_the_leakers_name(pause):
    sizes = [("Env", ramp(1200 * MIB, 50, 7 + pause, 50 * MIB))]
    sizes += [("Env", ramp(60 * MIB, 0.1, 6, 50 * MIB))] * 2
    made = readings(4 * GIB, sizes, 1, 100, int(3.8 * GIB) - 1170 * MIB)
    replay = Replay(settings=ForecastSettings(leak_normal_climb_seconds=7.5))
    named = {each.pid for reading in made for each in replay.feed(*reading) if each.group}
    assert named == {100}
