"""Numpy models of the rules that the shipped ones are compared with."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.leaks.alerts import Alerts, Detector, Verdict
from benchmarks.leaks.node import KILL, Process, Scenario
from benchmarks.leaks.series import (
    EVAL,
    HOUR,
    MINUTE,
    STEP,
    Mask,
    Series,
    held,
    highest,
    lowest,
    offset,
    regress,
)


def alive(s: Scenario, i: int) -> list[Process]:
    return [p for p in s.processes if p.start <= i * STEP < p.end]


def _node_alert(s: Scenario, firing: Mask, left: Series | None = None) -> Alerts:
    """Node rules name no one; credit them with the largest process, as Ray's message does."""

    def explain(i: int) -> Verdict:
        top = max(alive(s, i), key=lambda p: p.bytes[i - p.span.start])
        return Verdict(top.cls, frozenset([top.pid]), None if left is None else float(left[i]))

    return Alerts(firing, explain)


def static(wait: int) -> Detector:
    return lambda s: _node_alert(s, held(s.used > 0.9 * s.limit, wait))


def predict_linear(window: int, ahead: int, wait: int, above: float = 0) -> Detector:
    def detect(s: Scenario) -> Alerts:
        slope, now = regress(s.used, window)
        firing = held((now + slope * ahead > s.limit) & (s.used > above * s.limit), wait)
        return _node_alert(s, firing, (KILL * s.limit - now) / np.maximum(slope, 1e-9))

    return detect


def process_deriv(per_hour: Callable[[Scenario], float], wait: int = 15 * MINUTE) -> Detector:
    """deriv(rss[30m]) > X, generously ignoring actors that have exited."""

    def detect(s: Scenario) -> Alerts:
        best, who = np.zeros_like(s.used), np.zeros(len(s.used), int)
        for k, p in enumerate(s.processes):
            if p.end - p.start > wait:
                slope = regress(p.bytes, 30 * MINUTE)[0]
                wins = held(slope * HOUR > per_hour(s), wait) & (slope > best[p.span])
                best[p.span][wins], who[p.span][wins] = slope[wins], k

        def explain(i: int) -> Verdict:
            p = s.processes[who[i]]
            return Verdict(p.cls, frozenset([p.pid]), (KILL * s.limit - s.used[i]) / best[i])

        return Alerts(best > 0, explain)

    return detect


def mann_kendall(s: Scenario) -> Alerts:
    """Node usage, 6 h of 5-minute samples: a trend at p < 0.01, and Sen's slope within 48 h."""
    gap, left = 5 * MINUTE // STEP, np.full_like(s.used, np.inf)
    for i in range(12 * gap, len(s.used), gap):
        x = s.used[max(0, i - 72 * gap) : i + 1 : gap]
        n, (a, b) = len(x), np.triu_indices(len(x), 1)
        rise = x[b] - x[a]
        if (np.sign(rise).sum() - 1) / np.sqrt(n * (n - 1) * (2 * n + 5) / 18) > 2.326:
            sen = np.median(rise / (b - a)) / (gap * STEP)
            left[i : i + gap] = (KILL * s.limit - x[-1]) / max(sen, 1e-9)
    return _node_alert(s, left < 48 * HOUR, left)


@dataclass(frozen=True)
class RisingFloor:
    """The simpler design behind the shipped rules: a class's floor rose evenly three times."""

    windows: tuple[int, ...] = tuple(m * MINUTE for m in (1, 3, 10, 20, 40, 90, 180))
    reach: float = 24  # a window may look this many of its own lengths ahead ...
    horizon: int = 48 * HOUR  # ... and never further than this
    blocks: int = 3
    even: float = 0.65  # every rise is at least this share of the mean rise
    least: float = 0.01  # the mean rise is at least this share of the node
    ceiling: bool = True  # the window's peak must have risen too
    longest_step: int = 40 * MINUTE  # shorter windows must also clear the earlier peak ...
    clear: float = 1.5  # ... by this many rises
    memory: int = 2 * HOUR  # how far back that peak is sought
    settle: int = 20 * MINUTE  # no window may reach back into the job's first minutes
    share: float = 0.3  # an actor is named when it holds this share of the class's growth

    def ahead(self, w: int) -> float:
        return min(self.reach * w, self.horizon)

    def seconds_left(self, s: Scenario) -> Iterator[tuple[str, int, Series]]:
        """Per class and window: the time to the kill line, inf unless leaking."""
        series, age = s.groups, s.job_age
        for w in self.windows:
            span = self.blocks * w
            room = np.maximum(KILL * s.limit - highest(s.used, span), 0)
            for cls, x in series.items():
                floor, peak = lowest(x, w), highest(x, w)
                floors = np.array([offset(floor, k * w) for k in range(self.blocks + 1)])
                rises = floors[:-1] - floors[1:]
                mean = rises.mean(0)
                ok = (age > self.settle + span + w) & (mean > self.least * s.limit)
                ok &= rises.min(0) > self.even * mean
                if self.ceiling:
                    ok &= peak - offset(peak, w) > self.even * mean
                if w < self.longest_step:
                    ok &= floor - offset(highest(x, self.memory), span) > self.clear * mean
                left = room * w / np.where(ok, mean, np.nan)
                yield cls, w, np.where(left < self.ahead(w), left, np.inf)

    def blame(self, s: Scenario, cls: str, w: int, i: int) -> frozenset[int]:
        def growth(x: Series, end: int) -> float:
            recent, whole = (x[max(end - k * w // STEP, 0) : end + 1] for k in (1, self.blocks + 1))
            return float(np.nanmin(recent) - np.nanmin(whole))

        total = growth(s.groups[cls], i)
        return frozenset(
            p.pid
            for p in alive(s, i)
            if p.cls == cls and growth(p.bytes, i - p.span.start) > self.share * total
        )

    def __call__(self, s: Scenario) -> Alerts:
        found = [row for row in self.seconds_left(s) if np.isfinite(row[2]).any()]
        any_row = np.zeros(len(s.used), bool)
        for row in found:
            any_row |= np.isfinite(row[2])

        def explain(i: int) -> Verdict:
            i -= i % (EVAL // STEP)
            cls, w, left = min(found, key=lambda row: row[2][i])
            return Verdict(cls, self.blame(s, cls, w, i), float(left[i]))

        return Alerts(held(any_row, 0), explain)


BASELINES: dict[str, Detector] = {
    "static 90%": static(0),
    "static 90% for 15m": static(15 * MINUTE),
    "predict_linear 1h/4h": predict_linear(HOUR, 4 * HOUR, 15 * MINUTE),
    "mixin-style 6h/24h": predict_linear(6 * HOUR, 24 * HOUR, HOUR, above=0.6),
    "deriv > 1 GiB/h": process_deriv(lambda s: 2**30),
    "deriv > 2% node/h": process_deriv(lambda s: 0.02 * s.limit),
    "Mann-Kendall + Sen": mann_kendall,
    "plain rising floor": RisingFloor(),
}
