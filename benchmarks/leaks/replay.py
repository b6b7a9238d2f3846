"""Replays scenarios through the shipped rule file, and compares that with the numpy model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.leaks import promtool
from benchmarks.leaks.alerts import GROUP_LEAK, PROCESS_LEAK, RUNNING_OUT, Alerts, Identity
from benchmarks.leaks.exposition import Samples, published
from benchmarks.leaks.model import as_alerts
from benchmarks.leaks.node import Scenario
from benchmarks.leaks.series import EVAL, STEP, Mask

Disturb = Callable[[Samples], Samples]


def missed_scrapes(samples: int, seed: int) -> Disturb:
    """One scrape in twenty fails, and the exporter is away for two minutes in every two hours."""
    rng = np.random.default_rng(seed)
    lost = (rng.random(samples) < 0.05) | ((np.arange(samples) + rng.integers(480)) % 480 < 8)

    def disturb(series: Samples) -> Samples:
        gone = lost[series.first : series.first + len(series.values)]
        return replace(series, values=np.where(gone, np.nan, series.values))

    return disturb


def replay(
    program: str, scenarios: Sequence[Scenario], role: str = "actor", gaps: bool = False
) -> list[Alerts]:
    """Each scenario is one target. Together they cost less than one by one."""
    series: list[Samples] = []
    for k, s in enumerate(scenarios):
        own = published(s, {"instance": str(k)}, role)
        series += map(missed_scrapes(len(s.used), s.seed), own) if gaps else own
    report = promtool.run(program, series, (max(len(s.used) for s in scenarios) - 1) * STEP)

    firing: list[dict[Identity, Mask]] = [{} for _ in scenarios]
    for time, alerts in report.firing.items():
        for labels in alerts:
            k, name = int(labels["instance"]), labels["alertname"]
            samples = len(scenarios[k].used)
            if name in (PROCESS_LEAK, GROUP_LEAK, RUNNING_OUT) and time < samples * STEP:
                who = Identity(name, labels.get("group", ""), int(labels.get("pid", 0)))
                empty = np.zeros(-(-samples * STEP // EVAL), bool)
                firing[k].setdefault(who, empty)[time // EVAL] = True
    return [
        as_alerts(found, len(s.used), lambda *_: None)
        for s, found in zip(scenarios, firing, strict=True)
    ]


@dataclass(frozen=True)
class Agreement:
    """Counts of (alert, evaluation) pairs."""

    both: int
    only_model: int
    only_prometheus: int


def compare(model: Alerts, prometheus: Alerts) -> Agreement:
    def points(alerts: Alerts) -> set[tuple[Identity, int]]:
        each = (alerts.each or {}).items()
        return {(who, int(i)) for who, mask in each for i in np.flatnonzero(mask[:: EVAL // STEP])}

    ours, theirs = points(model), points(prometheus)
    return Agreement(len(ours & theirs), len(ours - theirs), len(theirs - ours))
