"""Jobs whose calls are seen: leaks call by call, loads, warm-ups, buffers, and peaks in one method.

A call is declared by its first and last sample. What it took is then read from the process's sizes.
"""

from dataclasses import replace

import numpy as np

from benchmarks.leaks.field import Box
from benchmarks.leaks.node import GRACE, HOUR, MINUTE, STEP, Call, Process, Scenario, Series, Truth

_LOOPING = 8 * HOUR  # No scenario here is longer.


class Job(Box):
    def __init__(self, family: str, seed: int) -> None:
        super().__init__(family, seed)
        self.calls: list[Call] = []
        self.spawn("driver", 0.03, load=STEP)

    def actors(self, cls: str, count: int, size: float, load: float, method: str = "__init__"):
        """Returns actors that load in one call, and the time at which they are ready."""
        pool, ready = self.pool(cls, count, size, load=load), int(load // STEP + 1) * STEP
        self.calls += [Call(p.pid, method, 0, ready // STEP) for p in pool]
        return pool, ready

    def loop(self, pool: list[Process], method: str, start: float, period: float) -> Series:
        """Calls a method again and again. Returns how many calls are done, at each sample."""
        samples, count = max(1, round(period / STEP)), max(1, round(STEP / period))
        edges = range(int(start // STEP), _LOOPING // STEP, samples)
        self.calls += [Call(p.pid, method, a, a + samples, count) for p in pool for a in edges]
        return count * np.maximum(0, (self.t - start) // (samples * STEP))

    def saves(self, rank: Process, start: float, period: float) -> tuple[Series, Series]:
        """Returns the number of the latest save at each sample, and whether it is running."""
        number, running = np.zeros((2, len(self.t)))
        edges = (self.times(period, 0.05, start)[1:] // STEP).astype(int)
        samples = self.pick(2, 3, 5)
        for a in edges[edges < _LOOPING // STEP].tolist():
            self.calls.append(Call(rank.pid, "save_checkpoint", a, a + samples))
            number[a + 1 :] += 1
            running[a + 1 : a + samples] = 1
        return number, running

    def trainers(self, size: float) -> tuple[list[Process], float]:
        return self.actors("Trainer", self.pick(1, 2, 4), size, self.log(15, 2 * MINUTE))

    def finish(self, end, truth) -> Scenario:
        return replace(super().finish(end, truth), calls=self.calls)


def kept_by_each_step(b: Job) -> Scenario:
    """One actor of a pool keeps a little of each call, and kills in 4-25 min."""
    b.trainers(b.u(0.05, 0.4))
    pool, ready = b.actors("Env", b.pick(1, 3), 0.05, STEP)
    b.loop(pool, "step", ready, b.log(0.1, STEP))
    return b.die(pool[:1], b.work(ready), ready, b.log(4 * MINUTE, 25 * MINUTE))


def pool_keeps_episodes(b: Job) -> Scenario:
    """A pool loads in its constructors, then keeps each call's result, and kills in 4-25 min."""
    pool, ready = b.actors("EnvRunner", b.pick(2, 4, 8), b.u(0.15, 0.4), b.log(15, 90))
    b.loop(pool, "sample", ready, b.log(1, STEP))
    return b.die(pool, b.work(ready), ready, b.log(4 * MINUTE, 25 * MINUTE), True)


def kept_by_each_update(b: Job) -> Scenario:
    """Each training step, of 30 s to 5 min, keeps as much. The 10th to 30th is fatal."""
    pool, ready = b.trainers(b.u(0.2, 0.5))
    period = STEP * round(b.log(2, 20))
    done = b.loop(pool, "update_actor", ready, period)
    return b.die(pool, done, ready, period * b.u(10, 30), len(pool) > 1)


def one_endless_call(b: Job) -> Scenario:
    """The whole job is one call, which leaks and kills in 5 min to 3 h."""
    b.trainers(b.u(0.1, 0.5))
    runner = b.spawn("TaskRunner", 0.01, load=STEP)
    b.calls.append(Call(runner.pid, "run", 0, len(b.t)))
    return b.die([runner], b.work(0), 0, b.log(5 * MINUTE, 3 * HOUR))


def growing_saves(b: Job) -> Scenario:
    """Each save, 3-15 min apart, peaks higher and keeps nothing. The 8th to 24th does not fit."""
    pool, ready = b.trainers(b.u(0.3, 0.55))
    period, count = b.log(3 * MINUTE, 15 * MINUTE), b.u(8, 24)
    number, running = b.saves(pool[0], ready, period)
    shape = running * (number + count * b.u(0.5, 3))
    return b.die(pool[:1], shape, ready + period, period * count)


def floor_steps_up(b: Job) -> Scenario:
    """Between two saves a second model loads, and the next save no longer fits."""
    pool, ready = b.trainers(b.u(0.3, 0.5))
    number, running = b.saves(pool[0], ready, period := b.log(10 * MINUTE, HOUR))
    pool[0].bytes += running * (b.u(0.8, 0.88) - b.used()[ready // STEP :].max())
    onset = b.t[number == b.pick(2, 3, 5)][0] + period * b.u(0.2, 0.5)
    b.spawn("RewardModel", b.u(0.16, 0.2), onset, load=30)
    kill = int(b.t[b.used() >= 0.95][0])
    return b.finish(kill + STEP, Truth(int(onset), kill))


def constructor_loads(b: Job) -> Scenario:
    """One actor or a pool loads up to 80% of the node in one call, of 20 s to 15 min."""
    size, load = b.u(0.3, 0.8), b.log(20, 15 * MINUTE)
    pool, ready = b.actors("Model", b.pick(1, 1, 4), size, load, b.pick("__init__", "init_model"))
    b.loop(pool, "generate", ready, b.log(1, MINUTE))
    return b.live(3 * HOUR)


def allocator_warms_up(b: Job) -> Scenario:
    """The first 3 to 30 calls keep ever less, and up to half of the node together."""
    pool, ready = b.trainers(b.u(0.1, 0.3))
    done = b.loop(pool, "update_actor", ready, b.log(5, 2 * MINUTE))
    warm = b.u(0.1, 0.5) * -np.expm1(-done / b.log(1, 10))
    for p in pool:
        p.bytes += warm / len(pool)
    return b.live(3 * HOUR)


def buffer_fills_by_calls(b: Job) -> Scenario:
    """A replay buffer takes 5-40% of the node in 2-60 min, call by call. That is excused."""
    b.trainers(b.u(0.1, 0.3))
    pool, ready = b.actors("ReplayBuffer", 1, 0.01, STEP)
    b.loop(pool, "add", ready, b.log(0.1, STEP))
    length = b.log(2 * MINUTE, HOUR)
    pool[0].bytes += b.log(0.05, 0.4) * np.minimum(1, b.work(ready) / length)
    b.unsure.append((0, ready + length + GRACE))
    return b.live(4 * HOUR)


def cache_levels_off(b: Job) -> Scenario:
    """A cache takes 10-45% of the node, ever more slowly, most of it within 3-30 min."""
    pool, ready = b.actors("Tokenizer", b.pick(1, 4), b.u(0.05, 0.3), b.log(15, 90))
    b.loop(pool, "encode", ready, b.log(0.1, 5))
    cached = b.u(0.1, 0.45) * -np.expm1(-b.work(ready) / b.log(MINUTE, 10 * MINUTE))
    for p in pool:
        p.bytes += cached / len(pool)
    return b.live(3 * HOUR)


def saves_that_fit(b: Job) -> Scenario:
    """Saves of uneven size peak at up to 88% of the node."""
    pool, ready = b.trainers(b.u(0.3, 0.55))
    number, running = b.saves(pool[0], ready, b.log(3 * MINUTE, 40 * MINUTE))
    sizes = b.u(b.u(0.8, 0.98), 1, int(number[-1]) + 1)
    pool[0].bytes += running * sizes[number.astype(int)] * (b.u(0.75, 0.88) - b.used().max())
    return b.live(6 * HOUR)


_LEAKS = kept_by_each_step, pool_keeps_episodes, kept_by_each_update, one_endless_call
PEAKS = {f.__name__: f for f in (growing_saves, floor_steps_up)}
FATAL = {f.__name__: f for f in _LEAKS} | PEAKS
HEALTHY = {f.__name__: f for f in (
    constructor_loads, allocator_warms_up, buffer_fills_by_calls, cache_levels_off,
    saves_that_fit)}  # fmt: skip


def scenario(family: str, seed: int) -> Scenario:
    return (FATAL | HEALTHY)[family](Job(family, seed))
