"""A node's memory over time, and the parts that scenarios are built from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Series = NDArray[np.float64]

STEP, MINUTE, HOUR, DAY = 15, 60, 3600, 86400
KILL = 0.95
NODE_GB = (31, 64, 120, 251, 480, 1007, 1480)
GRACE = 15 * MINUTE  # an ambiguous ramp stays ambiguous this long after it stops


@dataclass
class Process:
    pid: int
    cls: str
    start: int
    bytes: Series

    @property
    def end(self) -> int:
        """The first sample time at which the process is gone."""
        return self.start + STEP * len(self.bytes)

    @property
    def span(self) -> slice:
        return slice(self.start // STEP, self.end // STEP)


class Call(NamedTuple):
    """One call or `count` brief ones, from one sample to another."""

    pid: int
    method: str
    first: int
    last: int
    count: int = 1


@dataclass(frozen=True)
class Truth:
    onset: int | None = None
    kill: int | None = None
    culprit_class: str | None = None
    culprit_pids: frozenset[int] = frozenset()  # empty when the class as a whole is at fault
    ambiguous: tuple[tuple[float, float], ...] = ()

    @property
    def leaking(self) -> bool:
        return self.onset is not None


@dataclass
class Scenario:
    family: str
    seed: int
    limit: float
    processes: list[Process]
    other: Series  # kernel, raylet, object store: used, but no actor's
    truth: Truth
    kind: str = "memory"  # or gpu, or disk
    threshold: float = KILL  # of the limit
    calls: Sequence[Call] = ()

    @cached_property
    def used(self) -> Series:
        return total_used(self.other, self.processes)


def total_used(other: Series, processes: list[Process]) -> Series:
    total = other.copy()
    for p in processes:
        total[p.span] += p.bytes
    return total


class Node:
    """A scenario under construction. Sizes are fractions of the node's limit."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.truth = rng, Truth()
        self.processes: list[Process] = []

    def draw(self, low: float, high: float) -> float:
        """Log-uniform, so that minutes are as likely as hours."""
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def noise(self, sd: float, memory: float) -> Series:
        """Stationary AR(1) noise with a correlation time of `memory` seconds."""
        n, a = len(self.t), np.exp(-STEP / memory)
        size = 1 << n.bit_length()
        gain = np.sqrt(1 - a * a) / (1 - a * np.exp(-2j * np.pi * np.fft.rfftfreq(size)))
        return sd * np.fft.irfft(np.fft.rfft(self.rng.normal(size=size)) * gain)[:n]

    def ramp(self, start: float, length: float) -> Series:
        return np.clip((self.t - start) / length, 0, 1)

    def spawn(self, cls: str, size: Series, start: float = 0) -> Process:
        first = min(int(start // STEP), len(self.t) - 1)
        p = Process(1000 + len(self.processes), cls, first * STEP, size[: len(self.t) - first])
        self.processes.append(p)
        return p

    def group(self, cls: str, count: int, total: float, start: float = 0) -> list[Process]:
        """Long-lived actors that load, then hold `total` between them."""
        x = np.maximum(self.t - start, 0) / self.load
        load = np.minimum(x, 1) if self.rng.random() < 0.5 else 1 - np.exp(-4 * x)
        wobble, memory = self.draw(0.001, 0.015), self.draw(MINUTE, HOUR)
        shared = 1 + self.noise(wobble, memory)
        sizes = (
            total
            / count
            * self.rng.uniform(0.95, 1.05)
            * (0.05 + 0.95 * load)
            * (shared + self.noise(wobble, memory))
            for _ in range(count)
        )
        return [self.spawn(cls, size[int(start // STEP) :], start) for size in sizes]

    def job(self, seconds: float, level: float = 0, load: float = 0, extras: bool = True) -> None:
        self.t = np.arange(0, seconds, STEP, dtype=float)
        self.other = self.draw(0.02, 0.08) * (1 + self.noise(0.02, 10 * MINUTE))
        self.load = load or self.draw(MINUTE, 10 * MINUTE)
        self.launch(level or self.rng.uniform(0.15, 0.5))
        if extras and self.rng.random() < 0.5:
            self.sawtooth(self.draw(0.02, 0.1))
        if extras and self.rng.random() < 0.4:
            self.spikes(self.workers[:1], self.draw(0.02, 0.08), self.draw(HOUR / 2, 4 * HOUR), 180)
        if extras and self.rng.random() < 0.3:
            self.churn("ToolEnv", int(self.rng.integers(4, 9)), self.draw(0.01, 0.05))

    def launch(self, level: float, start: float = 0) -> None:
        self.workers = self.group(
            "WorkerDict", int(self.rng.choice([2, 4, 8])), 0.75 * level, start
        )
        self.hosts = [
            self.workers[-1],
            self.group("AsyncvLLMServer", 2, 0.15 * level, start)[0],
            *self.group("TaskRunner", 1, 0.07 * level, start),
            *self.group("RewardActor", 1, 0.03 * level, start),
        ]

    def host(self) -> Process:
        return self.hosts[self.rng.integers(len(self.hosts))]

    def add(self, processes: list[Process], size: Series) -> None:
        for p in processes:
            p.bytes = p.bytes + size[p.span] / len(processes)

    def excuse(self, start: float, end: float) -> None:
        self.truth = replace(self.truth, ambiguous=(*self.truth.ambiguous, (start, end + GRACE)))

    def sawtooth(self, height: float) -> None:
        """Offload and reload once a training step; steps vary in length and height."""
        period = self.draw(MINUTE, 30 * MINUTE)
        count = int(self.t[-1] / period / 0.85) + 3
        edges = self.load + np.append(0, np.cumsum(period * self.rng.uniform(0.85, 1.15, count)))
        cycle, phase = np.divmod(np.interp(self.t, edges, np.arange(count + 1)), 1)
        duty = self.rng.uniform(0.3, 0.9)
        if self.rng.random() < 0.5:
            shape = np.where(phase < duty, phase / duty, 0)
            self.excuse(edges[0], edges[1])
        else:
            shape = (phase > 1 - duty).astype(float)
        self.add(
            self.workers, height * shape * self.rng.uniform(0.85, 1, count + 1)[cycle.astype(int)]
        )

    def spikes(self, processes: list[Process], height: float, every: float, hold: float) -> None:
        size, rise = np.zeros_like(self.t), self.draw(STEP, 2 * MINUTE)
        for at in np.arange(every, self.t[-1], every):
            tall = height * self.rng.uniform(0.8, 1)
            size += np.interp(self.t, at + np.cumsum([0, rise, hold, STEP]), [0, tall, tall, 0])
        self.add(processes, size)

    def churn(self, cls: str, slots: int, total: float) -> None:
        """Short-lived actors that each grow until they exit, in waves or independently."""
        period, waves = self.draw(3 * MINUTE, 15 * MINUTE), self.rng.random() < 0.5
        for _ in range(slots):
            at = self.load + (0 if waves else self.rng.uniform(0, period))
            while at < self.t[-1]:
                life = period * self.rng.uniform(0.3, 0.9)
                grow = 0.3 + 0.7 * np.arange(life // STEP) * STEP / life
                self.spawn(cls, total / slots * self.rng.lognormal(0, 0.4) * grow, at)
                at += period if waves else life + self.rng.uniform(STEP, MINUTE)

    def fit(self, peak: float) -> None:
        scale = peak / total_used(self.other, self.processes).max()
        self.other = self.other * scale
        for p in self.processes:
            p.bytes = p.bytes * scale

    def steady(self, onset: float) -> Series:
        """Linear growth from `onset` whose rate wanders by about a quarter."""
        memory = (self.t[-1] - onset) * self.draw(0.01, 0.2)
        return np.cumsum((self.t > onset) * np.exp(self.noise(0.25, memory)))

    def scale_to_kill(self, shape: Series) -> float:
        """The factor at which `shape` just carries the node over the kill line."""
        if total_used(self.other, self.processes).max() > 0.8:
            self.fit(0.8)
        room = KILL + 1e-4 - total_used(self.other, self.processes)
        return float(np.min(room[shape > 0] / shape[shape > 0]))

    def leak(
        self,
        culprits: list[Process],
        onset: float,
        shape: Series | None = None,
        whole_class: bool = False,
    ) -> None:
        shape = self.steady(onset) if shape is None else shape
        self.add(culprits, shape * self.scale_to_kill(shape))
        self.blame(onset, culprits[0].cls, [] if whole_class else culprits)

    def blame(self, onset: float, cls: str, culprits: list[Process]) -> None:
        pids = frozenset(p.pid for p in culprits)
        self.truth = replace(self.truth, onset=int(onset), culprit_class=cls, culprit_pids=pids)
