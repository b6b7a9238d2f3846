"""What the exporter's own forecast says of a scenario, and what two common rules say."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from benchmarks.leaks.node import HOUR, MINUTE, STEP, Scenario
from ray_memory_exporter.forecast.fitted import RULE
from ray_memory_exporter.forecast.outlook import Exhaustion
from ray_memory_exporter.forecast.replay import Replay
from ray_memory_exporter.forecast.rule import Rule
from ray_memory_exporter.model.readings import CallReading


@dataclass
class Alarm:
    """One alert, from when it fires until it resolves."""

    start: float
    end: float
    group: str | None = None
    pid: int | None = None


@dataclass
class Said:
    alarms: list[Alarm] = field(default_factory=list)
    estimates: dict[float, Exhaustion] = field(default_factory=dict)  # by time, while one fires


def readings(s: Scenario) -> Iterator[tuple]:
    """The arguments of `Replay.feed`, for each sample."""
    waiting, alive = sorted(s.processes, key=lambda p: -p.start), []
    for sample, (used, calls) in enumerate(zip(s.used.tolist(), _calls(s), strict=True)):
        time = sample * STEP
        while waiting and waiting[-1].start <= time:
            p = waiting.pop()
            alive.append((p.pid, p.cls, iter(p.bytes.tolist()), p.end))
        alive = [each for each in alive if each[3] > time]
        rows = [(pid, cls, next(sizes)) for pid, cls, sizes, _ in alive]
        yield time, s.limit, s.threshold * s.limit, used, rows, calls


def _calls(s: Scenario) -> list[list[CallReading]]:
    """For each sample, the calls that have just ended and those that run, with what they took."""
    found: list[list[CallReading]] = [[] for _ in s.used]
    sizes, seen = {p.pid: p.bytes for p in s.processes}, set()  # All start with the job.
    for pid, method, first, last, count in s.calls:
        is_first = (pid, method) not in seen
        seen.add((pid, method))
        level, rise = int(sizes[pid][min(first, len(found) - 1)]), 0
        for sample in range(first + 1, min(last + 1, len(found))):
            kept = int(sizes[pid][sample]) - level
            rise, when = max(rise, kept), (first * STEP, last * STEP if sample == last else None)
            call = CallReading((pid, 0), method, *when, level, rise, kept, rise, count, is_first)
            found[sample].append(call)
    for calls in found:
        for at, call in enumerate(calls):
            joint = sum(each.rise for each in calls if each[1:3] == call[1:3])
            calls[at] = call._replace(joint_rise=joint)
    return found


def forecast(s: Scenario, rule: Rule = RULE) -> Said:
    replay, said, firing = Replay(s.kind, rule=rule), Said(), {}
    for reading in readings(s):
        now = reading[0]
        for alert, is_firing, *named in replay.feed(*reading):
            if is_firing:
                said.alarms.append(Alarm(now, len(s.used) * STEP, *named[:2]))
                firing[(alert, *named)] = said.alarms[-1]
            else:
                firing.pop((alert, *named)).end = now
        if firing:
            said.estimates[now] = replay.exhaustion
    return said


def _rule(s: Scenario, condition: np.ndarray, wait: int) -> Said:
    """A rule on the node names no one, so it is credited with the largest process."""
    said, edges = Said(), np.flatnonzero(np.diff(condition, prepend=False, append=False)) * STEP
    for start, end in zip(edges[::2] + wait, edges[1::2], strict=True):
        if start < end:
            alive = [p for p in s.processes if p.start <= start < p.end]
            top = max(alive, key=lambda p: p.bytes[(start - p.start) // STEP], default=None)
            said.alarms.append(Alarm(start, end, *((top.cls, top.pid) if top else ())))
    return said


def static(s: Scenario) -> Said:
    return _rule(s, s.used > 0.9 * s.limit, 0)


def predict_linear(s: Scenario) -> Said:
    """predict_linear(used[1h], 4h) > limit, for 15 minutes."""
    i = np.arange(len(s.used))
    first = np.maximum(i - HOUR // STEP, 0)
    n, y, middle = i - first + 1.0, s.used - s.used.mean(), (i + first) / 2
    sy, siy = (np.append(0, np.cumsum(v)) for v in (y, i * y))
    sy, siy = sy[i + 1] - sy[first], siy[i + 1] - siy[first]
    slope = (siy - middle * sy) / np.where(n > 1, n * (n * n - 1) / 12, np.nan)
    ahead = s.used.mean() + sy / n + slope * (i - middle + 4 * HOUR / STEP)
    return _rule(s, ahead > s.limit, 15 * MINUTE)


COMMON_RULES: dict[str, Callable[[Scenario], Said]] = {
    "static 90%": static,
    "predict_linear 1h/4h": predict_linear,
}
