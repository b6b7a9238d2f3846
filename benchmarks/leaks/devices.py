"""Scenarios of one GPU and of one spill disk. Sizes are shares of the device until `finish`.

A GPU fails when it is full, and a disk at 95%. A first ramp that no one could tell from a leak is
in `Truth.ambiguous`.
"""

from dataclasses import replace

import numpy as np

from benchmarks.leaks.field import HORIZON, Box
from benchmarks.leaks.node import DAY, GRACE, HOUR, KILL, MINUTE, STEP, Process, Scenario, Truth

SEGMENT = 0.0003  # PyTorch's allocator takes GPU memory in segments, so sizes move in steps.


def _hold(b: Box, cls: str, size: np.ndarray) -> Process:
    b.procs.append(Process(1000 + len(b.procs), cls, 0, size))
    return b.procs[-1]


def _engine(b: Box, share: float) -> np.ndarray:
    """Loads its weights, profiles, and then reserves the rest of its share at once."""
    load, weights = b.log(30, 5 * MINUTE), share * b.u(0.15, 0.7)
    return np.where(b.t < load + b.u(15, 90), weights * np.minimum(1, b.t / load), share)


def _trainer(b: Box, size: float) -> np.ndarray:
    """Its cache grows whenever a batch is longer than any before."""
    longest = np.maximum.accumulate(np.minimum(b.rng.lognormal(0, 0.3, len(b.t)), 2.5)) / 2.5
    return size * np.minimum(1, b.t / b.log(30, 3 * MINUTE)) * (0.7 + 0.3 * longest)


def _colocated(b: Box, awake: float, training: float) -> tuple[Process, Process]:
    """An engine that sleeps while the trainer steps, as in verl."""
    edges = b.times(b.log(2 * MINUTE, 30 * MINUTE), 0.15, start=8 * MINUTE)
    asleep = np.interp(b.t, edges, np.arange(len(edges))) % 1 > b.u(0.4, 0.8)
    engine = _hold(b, "vLLMServer", np.where(asleep, 0.02, _engine(b, awake)))
    return engine, _hold(b, "WorkerDict", np.where(asleep, _trainer(b, training), 0.04))


def _spills(b: Box, size: float) -> np.ndarray:
    """Shuffles of uneven size spill for some minutes, hold, and are deleted."""
    spilled, usual = np.zeros_like(b.t), b.log(5 * MINUTE, 40 * MINUTE)
    starts = b.times(usual * b.u(2.5, 6), 0.2, start=b.u(0, HOUR))
    for number, start in enumerate(starts[starts < HORIZON]):
        share = b.u(0.6, 1)
        corners = start + np.cumsum([0, usual * share, usual * b.u(0, 0.5), b.u(30, 300)])
        spilled += np.interp(b.t, corners, [0, size * share, size * share, 0])
        if number == 0:
            b.unsure.append((start, corners[2] + GRACE))
    return spilled


def _disk(b: Box, level: float) -> None:
    b.other = level + 0.001 * b.wobble(len(b.t), HOUR) + b.log(0.0005, 0.01) * b.t / DAY


def _fill(b: Box, culprit: Process | None, shape: np.ndarray, onset: float, length: float):
    line, live = 1.0 if culprit else KILL, (shape > 0) & (b.t <= onset + length)
    grown = shape * np.min((line + 2 * SEGMENT - b.used()[live]) / shape[live])
    if culprit:
        culprit.bytes = culprit.bytes + grown // SEGMENT * SEGMENT
    else:
        b.other = b.other + grown
    kill = int(b.t[b.used() >= line][0])
    blamed = (culprit.cls, frozenset([culprit.pid])) if culprit else ("", frozenset())
    return b.finish(kill + STEP, Truth(int(onset), kill, *blamed, tuple(b.unsure)))


def _leak(b: Box, culprit: Process | None, shortest: float, longest: float) -> Scenario:
    onset = b.u(0.2, 3) * HOUR
    return _fill(b, culprit, b.work(onset), onset, b.log(shortest, longest))


def _survive(b: Box) -> Scenario:
    return b.finish(DAY, Truth(ambiguous=tuple(b.unsure)))


def gpu_kept_tensors(b: Box) -> Scenario:
    """A trainer keeps tensors with their graphs, for 15 minutes to 12 hours."""
    return _leak(b, _hold(b, "Trainer", _trainer(b, b.u(0.3, 0.7))), 15 * MINUTE, 12 * HOUR)


def gpu_beside_engine(b: Box) -> Scenario:
    """A small model leaks into what a reserving engine left."""
    _hold(b, "vLLMServer", _engine(b, b.u(0.7, 0.9)))
    return _leak(b, _hold(b, "RewardModel", _trainer(b, 0.02)), HOUR, 12 * HOUR)


def gpu_leak_through_sleep(b: Box) -> Scenario:
    """Of two that take turns on a GPU, one gives back less each time."""
    return _leak(b, b.pick(*_colocated(b, b.u(0.5, 0.8), b.u(0.4, 0.7))), 3 * HOUR, 20 * HOUR)


def gpu_reserving_engine(b: Box) -> Scenario:
    _hold(b, "vLLMServer", _engine(b, b.u(0.8, 0.95)))
    return _survive(b)


def gpu_sleep_and_wake(b: Box) -> Scenario:
    _colocated(b, b.u(0.5, 0.9), b.u(0.4, 0.9))
    return _survive(b)


def gpu_caching_allocator(b: Box) -> Scenario:
    _hold(b, "Trainer", _trainer(b, b.u(0.5, 0.95)))
    return _survive(b)


def disk_spill_kept(b: Box) -> Scenario:
    """References are never dropped, so the spill files stay, for 20 minutes to 20 hours."""
    _disk(b, b.u(0.1, 0.8))
    return _leak(b, None, 20 * MINUTE, 20 * HOUR)


def disk_under_spills(b: Box) -> Scenario:
    """Something fills the disk beneath spills that come and go."""
    _disk(b, b.u(0.1, 0.5))
    b.other = b.other + _spills(b, b.u(0.05, 0.25))
    return _leak(b, None, 8 * HOUR, 30 * HOUR)


def disk_checkpoints_kept(b: Box) -> Scenario:
    """No checkpoint is ever deleted, and about the 8th to 30th does not fit."""
    _disk(b, b.u(0.1, 0.6))
    saves = b.times(b.log(10 * MINUTE, 80 * MINUTE), 0.05)[1:]
    done = np.searchsorted(saves, b.t, "right").astype(float)
    return _fill(b, None, done, saves[0], saves[int(b.u(8, 30))] - saves[0])


def disk_spill_comes_and_goes(b: Box) -> Scenario:
    _disk(b, level := b.u(0.1, 0.6))
    b.other = b.other + _spills(b, b.u(0.2, 1) * (0.88 - level))
    return _survive(b)


def disk_checkpoints_rotated(b: Box) -> Scenario:
    """The last few checkpoints are kept. Until the first is deleted, that cannot be known."""
    _disk(b, level := b.u(0.1, 0.6))
    saves, keep = b.times(b.log(10 * MINUTE, 80 * MINUTE), 0.05)[1:], b.pick(2, 3, 5)
    done = np.searchsorted(saves, b.t, "right")
    held = np.minimum(done, keep) + ((done > keep) & (b.t - saves[done - 1] < 60))
    b.other = b.other + held * b.u(0.2, 1) * (0.88 - level) / (keep + 1)
    b.unsure.append((0, saves[keep] + GRACE))
    return _survive(b)


def disk_full_and_still(b: Box) -> Scenario:
    _disk(b, b.u(0.85, 0.92))
    return _survive(b)


FATAL = {f.__name__: f for f in (
    gpu_kept_tensors, gpu_beside_engine, gpu_leak_through_sleep,
    disk_spill_kept, disk_under_spills, disk_checkpoints_kept)}  # fmt: skip
HEALTHY = {f.__name__: f for f in (
    gpu_reserving_engine, gpu_sleep_and_wake, gpu_caching_allocator,
    disk_spill_comes_and_goes, disk_checkpoints_rotated, disk_full_and_still)}  # fmt: skip


def scenario(family: str, seed: int) -> Scenario:
    box, kind = Box(family, seed), family.split("_")[0]
    box.other = np.full_like(box.t, 0.006)  # the driver's reserve
    made = (FATAL | HEALTHY)[family](box)
    return replace(made, kind=kind, threshold=1.0 if kind == "gpu" else KILL)
