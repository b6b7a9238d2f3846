"""A numpy model of the shipped leak and running-out rules, record by record.

It reads the generator's own constants. `python -m benchmarks.leaks replay` checks it against the
rule file on real Prometheus. Arrays here hold one value for each rule evaluation.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from benchmarks.leaks.alerts import GROUP_LEAK, PROCESS_LEAK, RUNNING_OUT, Alerts, Identity, Verdict
from benchmarks.leaks.node import KILL, Process, Scenario
from benchmarks.leaks.series import EVAL, STEP, Mask, Series, highest, lowest, offset
from ray_memory_exporter.rules import thresholds as shape
from ray_memory_exporter.rules.thresholds import Thresholds, Window, climbs

T = Thresholds()
EVERY = EVAL // STEP
RECENT, GRAIN, GAP = climbs(T, shape.RECENT), climbs(T, shape.GRAIN), round(T.scrape_gap_seconds)


def ticks(x: Series) -> Series:
    return x[::EVERY]


def ago(x: Series, seconds: int) -> Series:
    return offset(x, seconds, EVAL)


def slope(x: Series, seconds: int) -> Series:
    return (x - ago(x, seconds)) / seconds


def present(x: Series) -> Mask:
    return ~np.isnan(x)


@dataclass
class Trend:
    """A holder's growth in bytes a second, by window, where the window's test holds."""

    growth: dict[int, Series] = field(default_factory=dict)
    runaway: dict[int, Series] = field(default_factory=dict)


@dataclass
class Model:
    s: Scenario

    def __post_init__(self) -> None:
        self.threshold = KILL * self.s.limit
        self.age = ticks(self.s.job_age)
        self.room = np.maximum(self.threshold - ticks(highest(self.s.used, RECENT)), 0)
        self.room_now = np.maximum(self.threshold - ticks(self.s.used), 0)
        self.forget = (self.age < climbs(T, shape.JOB_START)) | (
            ticks(highest(self.s.used, GAP)) >= self.threshold
        )
        self.loaded = self.age > climbs(T, shape.JOB_LOADING)
        self.least = T.leak_least_rise_ratio * self.s.limit
        self.floors: dict[tuple[str, int], Series] = {}

    def fastest(self, rates: dict[int, Series]) -> Series:
        return np.fmax.reduce([np.full_like(self.age, np.nan), *rates.values()])

    def mark(self, x: Series) -> Series:
        """The earlier peak: the highest value since it was last forgotten, within its memory."""
        mark = ticks(highest(x, GRAIN)).copy()
        longest = ticks(highest(x, climbs(T, shape.PEAK_MEMORY)))
        kept = np.flatnonzero(np.diff(~self.forget, prepend=False, append=False))
        for first, end in zip(kept[::2], kept[1::2], strict=True):
            span = slice(max(first - 1, 0), end)
            mark[span] = np.fmax.accumulate(mark[span])
        return np.fmin(mark, longest)

    def steady(
        self, level: Series, peak: Series, mark: Series, window: Window, room: Series
    ) -> Series:
        """The level's growth, where it rose in each of three windows. Callers add their gates."""
        w = window.seconds(T)
        past = [ago(level, k * w) for k in range(4)]
        mean = (past[0] - past[3]) / 3
        ahead = min(window.reach * w, T.leak_horizon_seconds)
        bar = shape.WOBBLE * level + np.maximum(room * w / ahead, window.least * self.least)
        rises = [past[k] - past[k + 1] for k in range(3)] + [peak - ago(peak, w)]
        ok = np.minimum.reduce(rises) > np.maximum(window.even * mean, bar)
        if window.new_high:
            ok &= peak - ago(mark, 3 * w) > shape.NEW_HIGH_RISES * mean
        return np.where(ok, mean / w, np.nan)

    def group_trends(self) -> dict[str, Trend]:
        trends = {cls: Trend() for cls in self.s.groups}
        for cls, x in self.s.groups.items():
            mark = None
            for window in (*shape.LEAK_WINDOWS, *shape.RUNAWAY_WINDOWS):
                w, runaway = window.seconds(T), window in shape.RUNAWAY_WINDOWS
                floor = self.floor(cls, w)
                if not (floor - ago(floor, 3 * w) > 3 * window.least * self.least).any():
                    continue  # only saves time
                mark = self.mark(x) if mark is None else mark
                room = self.room_now if runaway else self.room
                rate = self.steady(floor, ticks(highest(x, w)), mark, window, room)
                if not present(rate).any():
                    continue
                if runaway:
                    ok = rate > shape.RUNAWAY_SHARE * slope(ticks(lowest(self.s.used, w)), 3 * w)
                    ok &= self.age > climbs(T, shape.JOB_START) + 4 * w
                else:
                    rivals = [slope(self.floor(other, w), 3 * w) for other in self.s.groups]
                    ok = rate > shape.RIVAL_SHARE * np.fmax.reduce(rivals)
                    ok &= (ago(floor, 3 * w) > 0) & present(ago(floor, window.history(T)))
                if ok.any():
                    rates = trends[cls].runaway if runaway else trends[cls].growth
                    rates[w] = np.where(ok, rate, np.nan)
        return {cls: trend for cls, trend in trends.items() if trend.growth or trend.runaway}

    def floor(self, cls: str, w: int) -> Series:
        if (cls, w) not in self.floors:
            self.floors[cls, w] = ticks(lowest(self.s.groups[cls], w))
        return self.floors[cls, w]

    def blame(
        self, cls: str, of: dict[int, Series], floors: list[Callable[[int], Series]]
    ) -> list[dict[int, Series]]:
        """For each process, its growth by window, where that is a large part of the group's."""
        blamed: list[dict[int, Series]] = [{} for _ in floors]
        for w, growth in of.items() if floors else ():
            rates = [slope(floor(w), 2 * w) for floor in floors]
            bar = np.maximum(
                shape.CULPRIT_SHARE * slope(self.floor(cls, w), 2 * w),
                shape.RIVAL_SHARE * np.fmax.reduce(rates),
            )
            for rate, own in zip(rates, blamed, strict=True):
                if (ok := (rate > bar) & present(growth)).any():
                    own[w] = np.where(ok, rate, np.nan)
        return blamed

    def large(self, x: Series, climb: dict[int, Series]) -> Series:
        floor, shortest = ticks(lowest(x, GRAIN)), shape.LEAK_WINDOWS[0].seconds(T)
        ok = present(ago(ticks(lowest(x, GAP)), shortest))
        ok |= present(highest(self.fastest(climb), shortest, EVAL))
        return np.where(ok & (floor > self.least) & present(ticks(x)), floor, np.nan)

    def culprits(self, cls: str, group: Trend) -> Iterator[tuple[Process, Series, Trend]]:
        """Each process that is ever to blame, its recorded floor, and its trend."""
        members = [p for p in self.s.processes if p.cls == cls and (p.bytes > self.least).any()]
        samples = [np.full_like(self.s.used, np.nan) for _ in members]
        for p, x in zip(members, samples, strict=True):
            x[p.span] = p.bytes
        raw = [lambda w, x=x: ticks(lowest(x, w)) for x in samples]
        climb = self.blame(cls, group.runaway, raw)
        large = [self.large(x, own) for x, own in zip(samples, climb, strict=True)]
        recorded = [lambda w, x=x: lowest(x, w - GRAIN, EVAL) for x in large]
        growth = self.blame(cls, group.growth, recorded)
        for p, size, trend in zip(members, large, map(Trend, growth, climb), strict=True):
            if trend.growth or trend.runaway:
                yield p, size, trend

    def scope_trend(self, lone: Series) -> Trend:
        used, trend = self.s.used, Trend()
        mark = self.mark(used)
        for window in shape.PEAK_WINDOWS:
            w = window.seconds(T)
            peak = ticks(highest(used, w))
            rate = self.steady(peak, peak, mark, window, self.room)
            trend.growth[w] = np.where(present(ago(peak, window.history(T))), rate, np.nan)

        step, length = climbs(T, shape.SURGE_STEP_LENGTH), climbs(T, shape.SURGE_LENGTH)
        now, before, first = (ticks(offset(used, k * step)) for k in range(3))
        ok = np.minimum(now - before, before - first) > shape.SURGE_STEP * self.room_now
        ok &= (
            2 * now - ticks(lowest(used, length)) - first
            > shape.SURGE_SIZE * self.threshold + shape.SURGE_ROOM * self.room_now
        )
        ok &= now - ago(mark, length) > shape.SURGE_NEW_HIGH * self.threshold
        ok &= self.age > climbs(T, shape.SURGE_JOB_AGE)
        trend.runaway = {step: np.where(ok, (now - first) / (2 * step), np.nan), 0: lone}
        return trend

    def latch(self, size: Series, seen: Series, trend: Trend, start: Mask) -> Series:
        """The rate that the alert reports, while it fires. `seen` is `size` at every sample."""
        growth, climb = self.fastest(trend.growth), self.fastest(trend.runaway)
        rate, firing = np.fmax(growth, climb), np.zeros(len(size), bool)
        starts = np.flatnonzero(start & present(size))
        if not len(starts):
            return np.full_like(size, np.nan)
        step, every = (STEP, EVERY) if len(seen) > len(size) else (EVAL, 1)
        recent, held = highest(seen, RECENT, step)[::every], lowest(seen, GAP, step)[::every]
        goes_on = (highest(seen, round(T.resolve_seconds), step)[::every] > 0) & (
            present(highest(growth, round(T.leak_hold_seconds), EVAL))
            | present(highest(climb, RECENT, EVAL))
        )
        while len(starts):
            first = starts[0]
            ends = ~(goes_on & (recent >= shape.FREED * held[first]))[first + 1 :]
            end = first + 1 + (int(ends.argmax()) if ends.any() else len(ends))
            firing[first:end], starts = True, starts[starts >= end]
        last = np.maximum.accumulate(np.where(present(rate), np.arange(len(rate)), 0))
        return np.where(firing, rate[last], np.nan)

    def starts(self, trend: Trend) -> Mask:
        climbing = present(self.fastest(trend.runaway)) & self.loaded
        return present(self.fastest(trend.growth)) | climbing

    def rates(self) -> dict[Identity, Series]:
        found: dict[Identity, Series] = {}
        lone, nothing = self.fastest({}), np.zeros(len(self.age), bool)
        for cls, group in self.group_trends().items():
            x, named = self.s.groups[cls], nothing
            for p, large, trend in self.culprits(cls, group):
                rate = found[Identity(PROCESS_LEAK, cls, p.pid)] = self.latch(
                    large, large, trend, self.starts(trend)
                )
                named = named | present(rate)
                for w, climb in trend.runaway.items():
                    ok = (climb > shape.LONE_SHARE * group.runaway[w]) & ~self.loaded
                    ok &= climb > self.room_now / climbs(T, shape.LONE_AHEAD)
                    lone = np.fmax(lone, np.where(ok, climb, np.nan))
            seen = highest(self.fastest(group.growth | group.runaway), GAP, EVAL)
            start = self.starts(group) & present(ago(seen, GRAIN)) & ~named
            found[Identity(GROUP_LEAK, cls)] = self.latch(ticks(x), x, group, start)
        leaking = np.any([nothing, *map(present, found.values())], axis=0)
        scope = self.scope_trend(lone)
        start = present(np.fmax(self.fastest(scope.growth), self.fastest(scope.runaway))) & ~leaking
        found[Identity(RUNNING_OUT)] = self.latch(ticks(self.s.used), self.s.used, scope, start)
        return {who: rate for who, rate in found.items() if present(rate).any()}


def as_alerts(
    firing: dict[Identity, Mask],
    samples: int,
    seconds_left: Callable[[Identity, int], float | None],
) -> Alerts:
    """From one value an evaluation to what the scorer reads."""
    each = {who: np.repeat(mask, EVERY)[:samples] for who, mask in firing.items()}
    leaks = {who: mask for who, mask in each.items() if who.name != RUNNING_OUT}

    def explain(i: int) -> Verdict:
        now = [who for who, mask in leaks.items() if mask[i]]
        # Alerts on two classes at once cannot both be right.
        cls = now[0].cls if len({who.cls for who in now}) == 1 else ""
        pids = frozenset(who.pid for who in now if who.pid)
        return Verdict(cls, pids, seconds_left(now[0], i // EVERY))

    return Alerts(np.any([np.zeros(samples, bool), *leaks.values()], axis=0), explain, each)


def shipped_rules(s: Scenario) -> Alerts:
    model = Model(s)
    rates = model.rates()

    def seconds_left(who: Identity, tick: int) -> float:
        together = [rate[tick] for other, rate in rates.items() if other.name == who.name]
        return float(model.room[tick] / np.nansum(together))

    return as_alerts({who: present(rate) for who, rate in rates.items()}, len(s.used), seconds_left)
