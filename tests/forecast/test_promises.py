"""What the docs promise of the rule, and that it has no cliffs."""

import random

import pytest

from benchmarks.leaks.promises import BASE, GIB, HOUR, MINUTE, promises, ramp, readings
from ray_memory_exporter.forecast.replay import Replay

PROMISES = promises()


def changes(made, kind="memory"):
    replay = Replay(kind)
    return [(reading[0], change) for reading in made for change in replay.feed(*reading)]


def share_left(made, culprit):
    """Of the whole time, when the first alert names the culprit."""
    (time, first), *_ = changes(made)
    assert first.group == culprit
    return 1 - time / made[-1][0]


@pytest.mark.parametrize("case", [p for p in PROMISES if p.culprit is None], ids=lambda p: p.name)
def test_a_healthy_job_gets_no_alert(case):
    assert not changes(case.readings, case.kind)


@pytest.mark.parametrize("case", [p for p in PROMISES if p.culprit], ids=lambda p: p.name)
def test_a_leak_is_named_in_time_and_its_alert_stays_on(case):
    end = case.readings[-3][0]  # A recording's last readings come as its job ends.
    [(time, fired)] = [each for each in changes(case.readings) if case.onset <= each[0] < end]
    assert fired.is_firing and fired.group == case.culprit
    assert time <= case.deadline


def test_many_classes_that_leak_together_are_first_warned_of_as_a_whole():
    [case] = [each for each in PROMISES if each.culprit == ""]
    (time, first), *later = changes(case.readings)
    assert first.alert == "RayMemoryRunningOut" and time <= case.deadline
    assert all(change.is_firing for _, change in later)


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("spacing", [2, 15])
@pytest.mark.parametrize("share", [0, 0.02, 0.04, 0.14, 0.3, 0.4])
def test_a_leak_of_15_minutes_gets_minutes_of_warning_beside_a_slower_class(share, spacing, count):
    gain = 57 * GIB / (1 + share)
    sizes = [("Env", ramp(gain / count, 15 * MINUTE))] * count
    sizes.append(("Buffer", ramp(share * gain, 15 * MINUTE)))
    assert share_left(readings(64 * GIB, sizes, spacing, HOUR, 4 * GIB), "Env") > 0.15


def random_leak(seed, spacing=1.0, scale=1, bystander=0.0):
    """One actor or a pool kills in 5 minutes to 6 hours, beside a trainer that cycles."""
    draw = random.Random(seed)
    seconds, count = 5 * MINUTE * 72 ** draw.random(), draw.choice([1, 1, 4])
    onset, period = draw.choice([0, seconds / 3]), draw.uniform(20, 200)
    held, swing = draw.uniform(5, 30) * GIB, draw.uniform(0, 3) * GIB
    gain = 61 * GIB - held
    sizes = [
        ("Trainer", lambda t: held * min(1, (t + 1) / 30) + swing * (t / period % 1 > 0.5)),
        *[("Env", ramp(gain / count, seconds, onset))] * count,
        *[("Logger", ramp(bystander * gain, seconds + onset, 0, BASE))] * bool(bystander),
    ]
    scaled = [(name, lambda t, size=size: scale * size(t)) for name, size in sizes]
    return readings(64 * GIB * scale, scaled, spacing * max(5, seconds / 200), 2 * seconds)


@pytest.mark.parametrize("seed", range(20))
def test_a_small_change_moves_the_warning_little(seed):
    usual = share_left(random_leak(seed), "Env")
    assert share_left(random_leak(seed, scale=2), "Env") == pytest.approx(usual, abs=0.01)
    assert share_left(random_leak(seed, spacing=0.5), "Env") == pytest.approx(usual, abs=0.1)
    assert share_left(random_leak(seed, bystander=0.03), "Env") == pytest.approx(usual, abs=0.1)
