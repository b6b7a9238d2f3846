"""Leaks that kill a job within minutes of its start, while they could still be taken for a load."""

import numpy as np

from benchmarks.leaks.field import Box
from benchmarks.leaks.node import HOUR, MINUTE, STEP, Scenario


def from_the_start(b: Box) -> Scenario:
    """One actor leaks from its first second, and kills in 4-25 min."""
    b.job(b.u(0.1, 0.5))
    return b.die([b.spawn("Leaker", 0.01, load=STEP)], b.work(0), 0, b.log(4 * MINUTE, 25 * MINUTE))


def beside_a_buffer(b: Box) -> Scenario:
    """One actor or a pool kills in 10-30 min, while a buffer fills at up to 40% of that pace."""
    b.spawn("driver", 0.03, load=STEP)
    length, share, count = b.log(10 * MINUTE, 30 * MINUTE), b.u(0, 0.4), b.pick(1, 1, 8)
    buffer = b.spawn("ReplayBuffer", 0.005, load=STEP)
    buffer.bytes += 0.85 * share / (1 + share) * np.minimum(1, b.t / length)
    leakers = b.pool("EnvRunner", count, 0.02, load=STEP)
    return b.die(leakers, b.work(0), 0, length, count > 1)


def pool_after_its_load(b: Box) -> Scenario:
    """A pool loads within a minute, and then all of it leaks and kills in 3-20 min."""
    b.spawn("driver", b.u(0.05, 0.2), load=30)
    pool = b.pool("EnvRunner", b.pick(2, 4, 8), b.u(0.15, 0.4), load=b.u(15, 60), swing=0.03)
    return b.die(pool, b.work(0), 0, b.log(3 * MINUTE, 20 * MINUTE), True)


def one_large_model(b: Box) -> Scenario:
    """One actor loads a model of up to two thirds of the node, in 20 s to 10 min."""
    b.spawn("driver", 0.03, load=STEP)
    b.spawn("Model", b.u(0.15, 0.65), b.u(0, 2 * MINUTE), load=b.log(20, 10 * MINUTE), swing=0.03)
    return b.live(6 * HOUR)


def large_pools(b: Box) -> Scenario:
    """One or two pools load, to as much as 88% of the node, in 20 s to 15 min."""
    b.spawn("driver", 0.03, load=STEP)
    size, load, share = b.u(0.3, 0.8), b.log(20, 15 * MINUTE), b.pick(1, b.u(0.6, 0.9))
    b.pool("Worker", b.pick(2, 4, 8), size * share, load=load, swing=0.03)
    if share < 1:
        b.pool("Engine", b.pick(1, 2), size * (1 - share), load=load * b.u(0.5, 1))
    return b.live(6 * HOUR)


FATAL = {f.__name__: f for f in (from_the_start, beside_a_buffer, pool_after_its_load)}
HEALTHY = {f.__name__: f for f in (one_large_model, large_pools)}


def scenario(family: str, seed: int) -> Scenario:
    return (FATAL | HEALTHY)[family](Box(family, seed))
