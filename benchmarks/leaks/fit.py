"""Fits the forecast's rule, and fits it again without each family in turn.

1. Each scenario is played once, and every climb that the rule would be asked about is recorded.
2. A warning needs only one climb to pass. So a stretch of time is judged by its highest score,
   which should be below 0 while the node is healthy, and above 0 by each deadline of a leak.
3. With that rule, the leaks are played again to see how far off the time left is.
"""

import json
import math
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.leaks import calls, detectors, sets
from benchmarks.leaks.node import HOUR, MINUTE, STEP, Truth
from benchmarks.leaks.promises import promises
from ray_memory_exporter.forecast import fitted
from ray_memory_exporter.forecast.blame import Blame, blame_for
from ray_memory_exporter.forecast.replay import Replay
from ray_memory_exporter.forecast.risk import ClimbSearch, weigh
from ray_memory_exporter.forecast.rule import Rule, Signs
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.settings import ForecastSettings

LEFT_OUT = Path(__file__).with_name("left_out.json")
# A phase that will not fit is warned of from its headroom, which has no fitted numbers.
FAMILIES = [family for family in sets.SET_OF if family not in calls.PEAKS]

# What each mistake costs. A leak has deadlines, by the share of its time that is then left.
DEADLINES = {0.02: 3.0, 0.2: 0.5, 0.35: 0.5, 0.5: 0.5, 0.62: 0.5}
FALSE, EXCUSED = 5.0, 3.0
PROMISED = 16.0
SOFTNESS = 0.2  # A score this close to 0 could have gone either way.
PROMISED_SOFTNESS = 0.07  # A promise must be kept, but a wide margin earns it nothing.
WEIGHT_COST, REACH_COST = 0.03, 3.5  # Where the scenarios say little, stay small.
# Climbs that even this rule would pass over are left out.
WIDEST = fitted.RULE._replace(short_reach=2.2, long_reach=6.0, call_reach=3.0)
PLAIN = 3.5  # A leak is played until the shipped rule would warn with this many times the room.
SEEDS = 6  # from 0 on, for each family. Score the rule on others.
HEALTHY_SEEDS = 12  # False alerts are rare, so it takes more to see them.
CHEAP_SEEDS = 24  # for the sets whose scenarios are short
STARTS = 20
RANGE_SEEDS = 2  # Each gives 40 estimates, so few are needed.


class Stretch(NamedTuple):
    family: str
    climbs: np.ndarray  # rows of: time, log(gain / room), lasting, by calls, and the signs
    should_warn: bool
    cost: float
    softness: float = SOFTNESS


def record(
    readings: Iterable[tuple], kind: str, culprit: str | None = None, onset: float | None = None
) -> np.ndarray:
    """Returns the climbs in some readings. With a culprit, only those that would name it.

    With the onset of a leak, it stops once that leak is plain.
    """
    settings = ForecastSettings()
    replay, search, rows = Replay(kind), ClimbSearch(settings), []
    for reading in readings:
        scene = Scene(replay.history, replay.record(*reading), reading[0])
        for holder, climb in search.climbs(scene):
            risk = weigh(scene, holder, climb, settings, WIDEST)
            if risk and (not culprit or _names(blame_for(scene, holder, climb), culprit)):
                gain, room, lasting, by_calls, signs = risk
                rows.append((scene.now, math.log(gain / room), lasting, by_calls, *signs))
                is_plain = gain * fitted.RULE.reach(lasting, by_calls, signs) > PLAIN * room
                if is_plain and onset is not None and scene.now > onset:
                    return np.array(rows)
    return np.array(rows).reshape(-1, 4 + len(Signs._fields))


def _names(blamed: Blame, culprit: str) -> bool:
    return [each.group for each in blamed.groups] == [culprit]


def recorded(family: str, seed: int, cache: Path) -> tuple[Truth, np.ndarray]:
    path = cache / f"{family}-{seed}.pickle"
    if not path.exists():
        s = sets.scenario(family, seed)
        climbs = record(detectors.readings(s), s.kind, onset=s.truth.onset)
        path.write_bytes(pickle.dumps((s.truth, climbs)))
    return pickle.loads(path.read_bytes())


def seeds_of(family: str, cache: Path) -> range:
    if sets.SET_OF[family] in ("young", "calls"):
        return range(CHEAP_SEEDS)
    return range(SEEDS if recorded(family, 0, cache)[0].kill else HEALTHY_SEEDS)


def stretches(cache: Path) -> Iterator[Stretch]:
    for family in FAMILIES:
        seeds = seeds_of(family, cache)
        for seed in seeds:
            for rows, should_warn, cost in _judged(*recorded(family, seed, cache)):
                yield Stretch(family, rows, should_warn, cost / len(seeds))
    for promise in promises():
        rows = record(promise.readings, promise.kind, promise.culprit)
        in_time = (promise.onset <= rows[:, 0]) & (rows[:, 0] <= promise.deadline)
        yield Stretch(
            promise.name, rows[in_time], promise.culprit is not None, PROMISED, PROMISED_SOFTNESS
        )


def _judged(truth: Truth, rows: np.ndarray) -> Iterator[tuple[np.ndarray, bool, float]]:
    times = rows[:, 0]
    healthy = times < (math.inf if truth.onset is None else truth.onset)
    excused = np.zeros_like(healthy)
    for start, end in truth.ambiguous:
        excused |= (start <= times) & (times <= end)
    # Healthy time is cut where a new episode of alerts would begin, and every few hours.
    cuts = (np.diff(times) > 30 * MINUTE) | np.diff(excused)
    cuts |= (np.diff(times // (4 * HOUR)) > 0) & ~excused[1:]
    for part in np.split(np.flatnonzero(healthy), np.flatnonzero(cuts) + 1):
        if len(part):
            yield rows[part], False, EXCUSED if excused[part[0]] else FALSE
    for share, cost in DEADLINES.items() if truth.kill else ():
        yield rows[~healthy & (times < truth.kill - share * (truth.kill - truth.onset))], True, cost


class Problem:
    """The parameters are the logs of the three reaches, the trust, and the weights."""

    def __init__(self, parts: Iterable[Stretch]) -> None:
        self.parts = parts = [part for part in parts if len(part.climbs)]
        rows = np.concatenate([part.climbs for part in parts])
        self.ratios, (lasting, by_calls) = rows[:, 1], rows[:, 2:4].T
        # How much each reach counts, then -1 for the trust, and the signs.
        reaches = (1 - lasting) * (1 - by_calls), lasting, (1 - lasting) * by_calls
        self.rows = np.column_stack([*reaches, -np.ones(len(rows)), rows[:, 4:]])
        self.lengths = np.array([len(part.climbs) for part in parts])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.sides = np.array([(1 if p.should_warn else -1) / p.softness for p in parts])
        reach_costs = REACH_COST * np.array([2, 1, 1])
        self.prior = np.diag([*reach_costs, WEIGHT_COST / 4, *[WEIGHT_COST] * len(Signs._fields)])

    def highest(self, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each stretch's highest log(gain * reach / room), and the climb that has it."""
        rows = self.rows
        scores = self.ratios + rows[:, :3] @ p[:3] - np.logaddexp(0, rows[:, 3:] @ p[3:])
        top = np.maximum.reduceat(scores, self.starts)
        hits = np.flatnonzero(scores == np.repeat(top, self.lengths))
        return top, rows[hits[np.searchsorted(hits, self.starts)]]

    def losses(self, top: np.ndarray) -> np.ndarray:
        """They grow ever more slowly, since some cases cannot be got right."""
        return np.log1p(np.logaddexp(0, -self.sides * top))

    def best(self) -> np.ndarray:
        """The loss has several valleys, so the search starts from several places."""
        rng = np.random.default_rng(0)
        starts = (
            np.r_[0.3, 1.3, 0.5, rng.uniform(1, 8, len(self.prior) - 3)] for _ in range(STARTS)
        )
        return min(map(self.solve, starts), key=lambda solved: solved[0])[1]

    def solve(self, p: np.ndarray, without: str = "") -> tuple[float, np.ndarray]:
        """Returns the loss and the parameters. It is Newton's method, with halved steps."""
        costs = np.array([part.cost * (part.family != without) for part in self.parts])
        top, best = self.highest(p)
        for _ in range(100):
            loss = costs @ self.losses(top) + p @ self.prior @ p
            wrong = -self.sides * top
            chance, damped = _sigmoid(wrong), costs / (1 + np.logaddexp(0, wrong))
            doubt = _sigmoid(best[:, 3:] @ p[3:])[:, None]
            slopes = np.c_[best[:, :3], -doubt * best[:, 3:]] * self.sides[:, None]
            gradient = slopes.T @ (-damped * chance) + 2 * self.prior @ p
            curvature = (slopes.T * damped * chance * (1 - chance)) @ slopes + 2 * self.prior
            step = np.linalg.solve(curvature, gradient)
            for halvings in range(7):
                tried = p - step / 2**halvings
                top, best = self.highest(tried)
                if costs @ self.losses(top) + tried @ self.prior @ tried < loss - 1e-3:
                    break
            else:
                break
            p = tried
        return loss, p


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def as_rule(p: np.ndarray, earliest: float = 1.0, latest: float = 1.0) -> Rule:
    numbers = [round(float(each), 2) for each in (*np.exp(p[:3]), *p[3:], earliest, latest)]
    return Rule(*numbers[:4], Signs(*numbers[4:-2]), *numbers[-2:])


def errors(family: str, seed: int, rule: Rule) -> np.ndarray:
    """Returns how far a range would have to extend, at moments evenly spread over a warning.

    A death before the estimate is negative. `rule` must have 1 for both sides of the range.
    """
    s = sets.scenario(family, seed)
    kill, estimates = s.truth.kill, detectors.forecast(s, rule).estimates
    times = [now for now in estimates if s.truth.onset <= now < kill]
    found = []
    for now in (times[at] for at in np.linspace(0, len(times) - 1, 40 * bool(times), dtype=int)):
        end = estimates[now]
        if kill - STEP > end.at:
            found.append((kill - STEP - end.at) / (end.latest - end.at))
        elif kill < end.at:
            unit = math.log((end.at - now) / max(end.earliest - now, 1e-9))
            found.append(math.log((kill - now) / (end.at - now)) / unit)
        else:
            found.append(0.0)
    return np.array(found)


def main(cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    problem = Problem(stretches(cache))
    whole = problem.best()
    fatal = [family for family in FAMILIES if recorded(family, 0, cache)[0].kill]
    off = {
        family: np.concatenate(
            [errors(family, seed, as_rule(whole)) for seed in range(RANGE_SEEDS)]
        )
        for family in fatal
    }

    def rule_without(family: str) -> Rule:
        others = np.concatenate([each for name, each in off.items() if name != family])
        early, late = np.quantile(others, [0.1, 0.9])
        return as_rule(problem.solve(whole, family)[1], -early, late)

    _write(rule := rule_without(""))
    lines = (f"{json.dumps(name)}: {json.dumps(rule_without(name))}" for name in sets.SET_OF)
    LEFT_OUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(rule)


def left_out(family: str) -> Rule:
    """Returns the rule that was fitted without this family."""
    *reaches, weights, earliest, latest = json.loads(LEFT_OUT.read_text())[family]
    return Rule(*reaches, Signs(*weights), earliest, latest)


def _write(rule: Rule) -> None:
    lines = [
        '"""The rule\'s numbers. `python -m benchmarks.leaks fit` writes this file."""\n',
        "from ray_memory_exporter.forecast.rule import Rule, Signs\n",
        "RULE = Rule(",
    ]
    for name, value in rule._asdict().items():
        if isinstance(value, Signs):
            weights = (f"        {sign}={weight}," for sign, weight in value._asdict().items())
            lines += [f"    {name}=Signs(", *weights, "    ),"]
        else:
            lines.append(f"    {name}={value},")
    Path(fitted.__file__).write_text("\n".join([*lines, ")\n"]))
