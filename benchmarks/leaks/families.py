"""Seeded whole-node memory scenarios for judging leak alerts.

`scenario(family, seed)` is deterministic. Samples are 15 s apart; times are seconds from the
start of the job. A leaking scenario ends at the first sample at or above 95% (Ray's kill line).
Every scenario sits on a random ordinary job (model load, noise, and often a mild sawtooth,
checkpoints and actor churn), so leaks are never drawn on a clean background.

LEAKING and HEALTHY are the main benchmark. HARD_FATAL and HARD_HEALTHY lie outside its ranges and
are scored apart. A family's name is part of its random seed: renaming one changes its scenarios.

What cannot be told from a leak while it lasts (in the main benchmark)
  * A buffer or cache that is still filling: the bytes are those of a leak, only the future differs.
  * The first tooth of a ramp-shaped sawtooth: no earlier fall exists to compare it with.
    Both are listed in `Truth.ambiguous`; alerts that start there are counted apart, not as false.
  * Model load, a level shift and a first checkpoint also look like the start of a runaway. They
    ARE scored, because they are bounded (20 min for load, 2 min for the others) and every runaway
    here starts later and lasts longer: a detector can wait them out, and pays in warning time.
  * A random walk can climb for hours by chance. It is scored; zero is not a fair demand there.
  * "Tiny growth" is a leak in the strict sense; it is healthy here because it needs 2 to 12 months.
"""

import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from benchmarks.leaks.node import DAY, HOUR, KILL, MINUTE, NODE_GB, STEP, Node, Scenario, total_used


def _one_actor(n: Node, onset: float, length: float) -> None:
    n.job(onset + length)
    n.leak([n.host()], onset)


def slow(n: Node) -> None:
    _one_actor(n, n.rng.uniform(0, HOUR), n.draw(DAY, 4 * DAY))


def medium(n: Node) -> None:
    _one_actor(n, n.rng.uniform(0, HOUR), n.draw(2 * HOUR, 12 * HOUR))


def late(n: Node) -> None:
    _one_actor(n, n.draw(DAY, 3 * DAY), n.draw(2 * HOUR, DAY))


def under_sawtooth(n: Node) -> None:
    onset = n.rng.uniform(0, HOUR)
    n.job(onset + n.draw(6 * HOUR, 2 * DAY), level=n.rng.uniform(0.15, 0.35), extras=False)
    n.sawtooth(n.rng.uniform(0.15, 0.4))
    n.leak(n.workers[-1:], onset)


def staircase(n: Node) -> None:
    every, steps = n.draw(15 * MINUTE, 3 * HOUR), int(n.rng.integers(8, 31))
    n.job(every * (steps + 0.5))
    n.spikes(n.workers[:1], n.draw(0.02, 0.08), every, 2 * MINUTE)
    kept = np.cumsum(np.append(0, n.rng.uniform(0.7, 1.3, steps)))
    n.leak(n.workers[:1], every, kept[(n.t // every).astype(int)])


def runaway(n: Node) -> None:
    onset, length = n.draw(HOUR, 6 * HOUR), n.draw(5 * MINUTE, 40 * MINUTE)
    n.job(onset + length)
    n.churn("RemoteEnv", int(n.rng.integers(16, 65)), n.draw(0.03, 0.15))
    stuck = [
        n.spawn("RemoteEnv", np.full_like(n.t, 0.002), onset - MINUTE)
        for _ in range(n.rng.integers(1, 3))
    ]
    n.leak(stuck, onset, n.steady(onset) ** n.rng.uniform(1, 1.5))


def diffuse(n: Node) -> None:
    onset = n.rng.uniform(0, HOUR)
    n.job(onset + n.draw(4 * HOUR, 2 * DAY))
    pool = len(n.workers) < 8 and n.group("RolloutWorker", int(n.rng.integers(8, 49)), 0.08)
    n.leak(pool or n.workers, onset, whole_class=True)


def unreleased(n: Node) -> None:
    onset, count = n.rng.uniform(10 * MINUTE, HOUR), int(n.draw(20, 200))
    n.job(onset + n.draw(3 * HOUR, DAY))
    starts = np.linspace(onset, n.t[-1], count) // STEP * STEP
    sizes = n.rng.lognormal(0, 0.2, count)
    scale = n.scale_to_kill(np.append(0, np.cumsum(sizes))[np.searchsorted(starts, n.t, "right")])
    for at, size in zip(starts, sizes, strict=True):
        n.spawn("SandboxEnv", np.full_like(n.t, size * scale), at)
    n.blame(onset, "SandboxEnv", [])


def flat(n: Node) -> None:
    n.job(DAY, extras=False)


def warmup(n: Node) -> None:
    """A slow model load; later the job ends, the node idles, and another job loads."""
    n.job(DAY, n.rng.uniform(0.2, 0.75), n.draw(3 * MINUTE, 20 * MINUTE), extras=False)
    stop = n.rng.uniform(4 * HOUR, 12 * HOUR)
    for p in n.processes:
        p.bytes = p.bytes[: int(stop // STEP)]
    n.launch(n.rng.uniform(0.2, 0.75), stop + n.draw(2 * MINUTE, 4 * HOUR))


def sawtooth(n: Node) -> None:
    n.job(DAY, extras=False)
    n.sawtooth(n.rng.uniform(0.1, 0.4))


def spikes(n: Node) -> None:
    n.job(DAY)
    n.spikes(n.workers, n.draw(0.05, 0.25), n.draw(HOUR / 2, 4 * HOUR), n.draw(30, 5 * MINUTE))
    n.spikes([n.host()], n.draw(0.03, 0.15), n.draw(HOUR, 6 * HOUR), n.draw(120, 20 * MINUTE))


def cache_fill(n: Node) -> None:
    length = n.draw(20 * MINUTE, 30 * HOUR)
    n.job(length + DAY, level=n.rng.uniform(0.1, 0.3))
    shape = n.ramp(0, length) if n.rng.random() < 0.5 else 1 - np.exp(-3 * n.t / length)
    n.add(n.group("ReplayBuffer", 1, 0.005), n.draw(0.05, 0.35) * shape)
    n.excuse(0, length)


def level_shift(n: Node) -> None:
    n.job(DAY)
    n.add([n.host()], n.draw(0.05, 0.3) * n.ramp(n.draw(HOUR, 16 * HOUR), n.draw(STEP, 2 * MINUTE)))


def churn(n: Node) -> None:
    n.job(DAY)
    n.churn("RemoteEnv", int(n.rng.integers(16, 65)), n.draw(0.05, 0.3))


def high_stable(n: Node) -> None:
    n.job(DAY, level=0.8, extras=False)
    n.sawtooth(n.draw(0.002, 0.02))
    n.fit(n.rng.uniform(0.89, 0.93))


def random_walk(n: Node) -> None:
    n.job(2 * DAY)
    walk = np.cumsum(n.rng.normal(0, n.draw(0.001, 0.01) * np.sqrt(STEP / HOUR), len(n.t)))
    n.add([n.host()], np.abs(walk))


def tiny_growth(n: Node) -> None:
    n.job(3 * DAY)
    room = KILL - total_used(n.other, n.processes).max()
    n.add([n.host()], room * n.t / n.draw(60 * DAY, 365 * DAY))


def long_steps(n: Node) -> None:
    """Ramp sawtooth of 45 to 180 minutes; only the first tooth is excused."""
    n.job(DAY, extras=False)
    period = n.draw(45 * MINUTE, 3 * HOUR)
    n.add(n.workers, n.rng.uniform(0.1, 0.4) * (n.t / period % 1))
    n.excuse(0, period)


def slow_validation(n: Node) -> None:
    """Every 3 to 8 hours, memory climbs for 5 to 20 minutes and is freed."""
    n.job(DAY)
    every, rise = n.draw(3 * HOUR, 8 * HOUR), n.draw(5 * MINUTE, 20 * MINUTE)
    phase = n.t % every
    n.add(
        [n.host()], n.draw(0.05, 0.25) * np.where((n.t > every) & (phase < rise), phase / rise, 0)
    )


def second_job(n: Node) -> None:
    """Another job loads beside a running one."""
    n.job(DAY, level=0.25, load=n.draw(3 * MINUTE, 20 * MINUTE))
    n.launch(n.rng.uniform(0.2, 0.45), n.draw(2 * HOUR, 12 * HOUR))


def crowded_node(n: Node) -> None:
    """A leak on a node that already peaks at 85 to 90%."""
    n.job(2 * HOUR + n.draw(4 * HOUR, DAY))
    n.fit(n.rng.uniform(0.85, 0.9))
    shape, host = n.steady(2 * HOUR), n.host()
    room = KILL + 1e-4 - total_used(n.other, n.processes)
    n.add([host], shape * np.min(room[shape > 0] / shape[shape > 0]))
    n.blame(2 * HOUR, host.cls, [host])


def bursty(n: Node) -> None:
    """Growth in 10 to 60 irregular bursts."""
    n.job(HOUR + n.draw(6 * HOUR, 2 * DAY))
    shape, count = np.zeros_like(n.t), int(n.draw(10, 60))
    at = n.rng.integers(HOUR // STEP, len(n.t), count)
    np.add.at(shape, at, n.rng.exponential(1, count))
    n.leak([n.host()], at.min() * STEP, np.cumsum(shape))


def peaks_only(n: Node) -> None:
    """Each step's peak grows over a flat floor (longer responses): fatal, but not a leak."""
    n.job(n.draw(6 * HOUR, DAY), extras=False)
    n.leak(n.workers[-1:], HOUR, n.steady(HOUR) * (n.t / 463 % 1 > 0.5))


def early_runaway(n: Node) -> None:
    """A runaway that starts 5 to 20 minutes into the job."""
    _one_actor(n, n.draw(5 * MINUTE, 20 * MINUTE), n.draw(5 * MINUTE, 40 * MINUTE))


def instant_runaway(n: Node) -> None:
    """One to five minutes from onset to kill."""
    _one_actor(n, 2 * HOUR, n.draw(MINUTE, 5 * MINUTE))


Family = Callable[[Node], None]
LEAKING: dict[str, Family] = {
    f.__name__: f
    for f in (slow, medium, under_sawtooth, staircase, runaway, diffuse, unreleased, late)
}
HEALTHY: dict[str, Family] = {
    f.__name__: f
    for f in (
        flat,
        warmup,
        sawtooth,
        spikes,
        cache_fill,
        level_shift,
        churn,
        high_stable,
        random_walk,
        tiny_growth,
    )
}
HARD_FATAL: dict[str, Family] = {
    f.__name__: f for f in (crowded_node, bursty, peaks_only, early_runaway, instant_runaway)
}
HARD_HEALTHY: dict[str, Family] = {f.__name__: f for f in (long_steps, slow_validation, second_job)}
FAMILIES = LEAKING | HEALTHY | HARD_FATAL | HARD_HEALTHY


def scenario(family: str, seed: int) -> Scenario:
    n = Node(np.random.default_rng([zlib.crc32(family.encode()), seed]))
    limit = float(n.rng.choice(NODE_GB)) * 2**30
    FAMILIES[family](n)
    used, count, truth = total_used(n.other, n.processes), len(n.t), n.truth
    if truth.leaking:
        count = int(np.flatnonzero(used >= KILL)[0]) + 1
        truth = replace(truth, kill=(count - 1) * STEP)
    elif used.max() > 0.93:
        n.fit(0.93)
    processes = [
        replace(p, bytes=np.rint(limit * p.bytes[: count - p.start // STEP]))
        for p in n.processes
        if p.start < count * STEP
    ]
    return Scenario(family, seed, limit, processes, np.rint(limit * n.other[:count]), truth)
