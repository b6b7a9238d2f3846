"""More scenarios modelled on real jobs, for judging leak alerts on shapes they were not tuned on.

Sizes are shares of the node. A fatal scenario ends at the first sample at or above 95%; a healthy
one never passes 88%. Stretches in which an expert could not yet tell are in `Truth.ambiguous`.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from benchmarks.leaks.field import HORIZON, Box
from benchmarks.leaks.node import DAY, GRACE, HOUR, KILL, MINUTE, STEP, Scenario, Series, Truth


def _ramp(b: Box, start: float, length: float) -> Series:
    return np.clip((b.t - start) / length, 0, 1)


def _hump(b: Box, start: float, rise: float, hold: float, fall: float) -> Series:
    return np.interp(b.t, start + np.cumsum([0, rise, hold, fall]), [0, 1, 1, 0])


def fragmenting_heap(b: Box) -> Scenario:
    """Every trainer's heap fragments, ever more slowly, for 8-36 h; trims give a little back."""
    _, trainers, _ = b.job(b.u(0.35, 0.6))
    onset, length = b.u(5, 15) * MINUTE, b.log(8 * HOUR, 36 * HOUR)
    grown = b.work(onset) ** b.u(0.6, 0.85)
    trims = b.times(b.log(20 * MINUTE, 2 * HOUR), 0.5)
    since = grown - np.interp(trims, b.t, grown)[np.searchsorted(trims, b.t, "right") - 1]
    return b.die(trainers, grown + b.u(0.3, 1.5) * since, onset, length, len(trainers) > 1)


def logged_samples(b: Box) -> Scenario:
    """The driver keeps each step's samples for 5-30 h, and pauses while validation borrows RAM."""
    driver, _, envs = b.job(b.u(0.25, 0.5))
    training, took, extra = np.ones_like(b.t), b.u(4, 15) * MINUTE, b.u(0.03, 0.1)
    for at in b.times(b.log(45 * MINUTE, 3 * HOUR), 0.05)[1:]:
        busy = _hump(b, at, took / 3, 2 * took / 3, 30) * b.u(0.8, 1.1)
        training[busy > 0] = 0
        for p in envs:
            p.bytes += extra / len(envs) * busy
    onset = b.u(5, 12) * MINUTE
    shape = np.cumsum(training * b.busy * (b.t >= onset))
    return b.die([driver], shape, onset, b.log(5 * HOUR, 30 * HOUR))


def leak_per_request(b: Box) -> Scenario:
    """Replicas keep a little of each request for 20-46 h: fast by day and barely at night."""
    b.spawn("ServeController", 0.01)
    load, swell = b.traffic(), b.u(0.05, 0.2)
    replicas = b.pool("ServeReplica", b.pick(2, 4, 8), b.u(0.3, 0.5), load=120)
    for p in replicas:
        p.bytes *= 1 + swell * load
    shape = np.cumsum((load + 0.05) * (b.t >= 3 * MINUTE))
    return b.die(replicas, shape, 3 * MINUTE, b.u(20, 46) * HOUR, True)


def stalled_consumer(b: Box) -> Scenario:
    """A queue rides out short stalls; then its reader hangs and it fills the node in 0.5-4 h."""
    b.job(b.u(0.3, 0.55))
    queue = b.spawn("RolloutQueue", b.u(0.01, 0.03))
    onset, length = b.log(3 * HOUR, 24 * HOUR), b.log(30 * MINUTE, 4 * HOUR)
    rate = (KILL - b.used().max()) / length
    for at in b.times(b.log(30 * MINUTE, 2 * HOUR), 0.5)[1:]:
        stall = b.u(1, 4) * MINUTE
        if at + 3 * stall < onset:
            queue.bytes += rate * stall * _hump(b, at, stall, STEP, stall * b.u(0.5, 1.5))
    return b.die([queue], b.work(onset), onset, length)


def growing_table(b: Box) -> Scenario:
    """An index gains entries for 4-24 h; its array is regrown by half or double, with a copy."""
    b.job(b.u(0.25, 0.5))
    onset, length = b.u(5, 30) * MINUTE, b.log(4 * HOUR, DAY)
    entries, factor, first = b.work(onset), b.pick(1.5, 2.0), b.u(2, 8) * MINUTE
    capacity = first * factor ** np.ceil(np.log(np.maximum(entries / first, 1)) / np.log(factor))
    copying = capacity > np.interp(b.t - b.u(30, 90), b.t, capacity) * (1 + 1e-9)
    array = capacity * (1 + copying / factor) * (entries > 0)
    index = b.spawn("DedupIndex", 0.01)
    return b.die([index], entries + b.u(0.2, 0.7) * array, onset, length)


def leak_after_fill(b: Box) -> Scenario:
    """A replay buffer fills in 1-4 h and stops; a worker's slower leak goes on for 12-40 h."""
    _, _, envs = b.job(b.u(0.2, 0.35))
    full, onset = b.log(HOUR, 4 * HOUR), b.u(5, 20) * MINUTE
    buffer = b.spawn("ReplayBuffer", 0.005)
    buffer.bytes += b.u(0.15, 0.3) * np.minimum(1, b.work(2 * MINUTE) / full)
    return b.die(envs[:1], b.work(onset), onset, b.log(12 * HOUR, 40 * HOUR))


def spreading_leak(b: Box) -> Scenario:
    """Bad inputs leave runaway threads in one grader after another; death takes 2-12 h."""
    b.job(b.u(0.25, 0.5))
    graders = b.pool("Grader", b.pick(8, 12, 16), b.u(0.04, 0.1), swing=0.1)
    onset, length = b.log(HOUR, 12 * HOUR), b.log(2 * HOUR, 12 * HOUR)
    starts = onset + length * np.append(0, np.sort(b.u(0.1, 0.75, b.pick(1, 2, 4))))
    parts = [b.work(at) * b.u(0.6, 1.4) for at in starts]
    total = np.sum(parts, axis=0)
    live = (total > 0) & (b.t <= onset + length)
    scale = np.min((KILL + 1e-6 - b.used()[live]) / total[live])
    for p, part in zip(graders, parts, strict=False):
        p.bytes += scale * part
    kill = int(b.t[b.used() >= KILL][0])
    pids = frozenset(p.pid for p, at in zip(graders, starts, strict=False) if at < kill)
    return b.finish(kill + STEP, Truth(int(onset // STEP) * STEP, kill, "Grader", pids))


def neighbour_leaves(b: Box) -> Scenario:
    """A trainer leaks for 6-30 h; part way, another tenant exits and the node's total drops."""
    _, trainers, _ = b.job(b.u(0.2, 0.4))
    onset, length = b.u(0.2, 2) * HOUR, b.log(6 * HOUR, 30 * HOUR)
    b.pool("python", b.pick(1, 2), b.u(0.08, 0.18), end=onset + length * b.u(0.3, 0.55), load=180)
    return b.die(trainers[:1], b.work(onset), onset, length)


def high_water_mark(b: Box) -> Scenario:
    """Each trainer's pinned buffer grows to fit the longest batch so far, so rises get rarer."""
    _, trainers, _ = b.job(b.u(0.3, 0.55))
    steps, size = b.times(b.log(MINUTE, 8 * MINUTE), 0.1, 5 * MINUTE), b.u(0.05, 0.12)
    done, spread = np.searchsorted(steps, b.t, "right"), b.u(0.1, 0.25)
    for p in trainers:
        longest = np.maximum.accumulate(b.rng.lognormal(0, spread, len(steps)))
        p.bytes += size / len(trainers) * np.append(0, longest)[done]
    return b.live(30 * HOUR)


def lazy_collector(b: Box) -> Scenario:
    """Garbage piles up in the driver and is freed at uneven times; two rounds are excused."""
    driver, _, _ = b.job(b.u(0.3, 0.55))
    usual = b.log(10 * MINUTE, HOUR)
    sweeps, made = b.times(usual, 0.35), b.work(0)
    since = made - np.interp(sweeps, b.t, made)[np.searchsorted(sweeps, b.t, "right") - 1]
    driver.bytes += b.u(0.03, 0.1) * since / usual
    b.unsure.append((0, sweeps[2] + GRACE))
    return b.live(DAY)


def recycled_workers(b: Box) -> Scenario:
    """Workers leak and are replaced in turn every 1-4 h; the first generation is excused."""
    b.job(b.u(0.2, 0.35))
    slots, life, rise = b.pick(6, 8, 16), b.log(HOUR, 4 * HOUR), b.u(0.15, 0.35)
    for slot in range(slots):
        at, end = 0.0, life * (slot + 1) / slots
        while at < DAY:
            p = b.spawn("SimWorker", 0.06 / slots, at, end, 45)
            p.bytes += rise / slots * b.u(0.8, 1.2) * STEP * np.arange(len(p.bytes)) / life
            at = end + b.u(15, 45)
            end = at + life * b.u(0.9, 1.1)
    b.unsure.append((0, life + GRACE))
    return b.live(DAY)


def rolling_update(b: Box) -> Scenario:
    """Every few hours replicas are replaced one by one, each loading before the old one exits."""
    b.spawn("ServeController", 0.01)
    count, size, load = b.pick(3, 4, 8), b.u(0.35, 0.55), b.u(1, 5) * MINUTE
    releases = b.times(b.log(3 * HOUR, 9 * HOUR), 0.25)[1:]
    releases = releases[releases < 30 * HOUR]
    sizes, drain = size / count * b.u(0.9, 1.1, len(releases) + 1), b.u(30, 180)
    for slot in range(count):
        starts = np.append(0, releases + slot * (load + drain))
        ends = np.append(starts[1:] + load + drain, HORIZON)
        for each, start, end in zip(sizes, starts, ends, strict=False):
            b.spawn("ServeReplica", each, start, end, load, 0.03)
    return b.live(30 * HOUR)


def backpressure(b: Box) -> Scenario:
    """The object store fills and drains under a cap as stages change pace; the first fill is
    excused."""
    b.job(b.u(0.25, 0.42))
    b.pool("MapWorker", b.pick(4, 8), b.u(0.04, 0.1), swing=0.2)
    cap, fill = b.u(0.1, 0.25), b.log(5 * MINUTE, 30 * MINUTE)
    pace = 0.3 + b.wobble(len(b.t), b.log(20 * MINUTE, 90 * MINUTE))
    held, first = np.zeros_like(b.t), int(fill // STEP)
    for i in range(1, len(held)):
        held[i] = min(1, max(0.1, held[i - 1] + (1 if i <= first else pace[i]) * STEP / fill))
    b.other += cap * held * _ramp(b, 0, MINUTE)
    b.unsure.append((0, fill + GRACE))
    return b.live(DAY)


def length_curriculum(b: Box) -> Scenario:
    """The response limit is raised two or three times, hours apart; peaks step up and hold."""
    _, trainers, _ = b.job(b.u(0.25, 0.45))
    stages = b.times(b.u(4, 8) * HOUR, 0.15)[1 : b.pick(3, 4)]
    level = np.sum([b.u(0.03, 0.07) * _ramp(b, at, b.u(2, 8) * MINUTE) for at in stages], axis=0)
    floor = b.u(0.2, 0.6)
    for p in trainers:
        p.bytes += level / len(trainers) * (floor + (1 - floor) * b.busy)
    return b.live(36 * HOUR)


def shared_workstation(b: Box) -> Scenario:
    """Beside a steady job, someone loads data in a notebook, idles, and restarts the kernel."""
    b.job(b.u(0.3, 0.5))
    at = b.u(1, 3) * HOUR
    while at < 36 * HOUR:
        life, cells = b.log(40 * MINUTE, 5 * HOUR), b.pick(2, 3, 5)
        p = b.spawn("ipykernel", 0.003, at, at + life, 15)
        for size in b.rng.dirichlet(np.ones(cells)) * b.u(0.03, 0.14):
            run, took = at + life * b.u(0.02, 0.7), b.u(15, 120)
            scratch = b.u(0, 0.8) * _hump(b, run, took, b.u(15, 90), STEP)
            p.bytes += size * (_ramp(b, run, took) + scratch)[p.span]
        at += life + b.log(2 * MINUTE, 8 * HOUR)
    return b.live(36 * HOUR)


def short_of_the_line(b: Box) -> Scenario:
    """A roomy node creeps by 0.3-1.2 points a day under a slow swell: over a month from death."""
    driver, trainers, _ = b.job(b.u(0.15, 0.4))
    driver.bytes += b.u(0.003, 0.012) * b.work(0) / DAY
    for at in b.times(b.u(8, 14) * HOUR, 0.2, b.u(1, 4) * HOUR):
        swell = _hump(b, at, b.u(0.5, 3) * HOUR, b.u(1, 4) * HOUR, b.log(MINUTE, HOUR))
        swell *= b.u(0.005, 0.025) / len(trainers)
        for p in trainers:
            p.bytes += swell
    return b.live(2 * DAY)


FATAL: dict[str, Callable[[Box], Scenario]] = {
    f.__name__: f
    for f in (
        fragmenting_heap,
        logged_samples,
        leak_per_request,
        stalled_consumer,
        growing_table,
        leak_after_fill,
        spreading_leak,
        neighbour_leaves,
    )
}
HEALTHY: dict[str, Callable[[Box], Scenario]] = {
    f.__name__: f
    for f in (
        high_water_mark,
        lazy_collector,
        recycled_workers,
        rolling_update,
        backpressure,
        length_curriculum,
        shared_workstation,
        short_of_the_line,
    )
}


def scenario(family: str, seed: int) -> Scenario:
    return (FATAL | HEALTHY)[family](Box(family, seed))
