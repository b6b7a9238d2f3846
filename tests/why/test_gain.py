"""What counts as growth in twenty seconds of readings."""

import pytest

from ray_memory_exporter.why.gain import gain_of


def series(shape):
    return [(n / 20, round(shape(n / 20), 6)) for n in range(401)]


def temporary(time):
    return 500 * (time % 0.7 < 0.5)


@pytest.mark.parametrize(
    ("shape", "amount"),
    [
        (lambda time: 10 * time, 200),
        (lambda time: 10 * time + temporary(time), 200),
        (lambda time: 50 * (time // 5), 200),
        (lambda time: 10 * time if time < 10 else 85 + 1.5 * time, 115),  # slowed by tracing
    ],
)
def test_a_rising_floor_is_steady(shape, amount):
    found = gain_of(series(shape))
    assert found.is_steady
    assert found.amount == pytest.approx(amount, rel=0.2)


@pytest.mark.parametrize(
    "shape",
    [temporary, lambda time: 300 * (time > 12), lambda time: min(time, 9), lambda time: -time],
)
def test_a_temporary_a_single_step_and_a_cache_that_has_filled_are_not(shape):
    assert not gain_of(series(shape)).is_steady


@pytest.mark.parametrize("period", [0.9, 1.3, 2.6, 4, 6, 9, 13, 16])
def test_no_phase_of_a_sawtooth_is(period):
    for phase in range(40):
        sawtooth = series(lambda time, at=phase: (time + period * at / 40) % period)
        assert not gain_of(sawtooth).is_steady, phase
