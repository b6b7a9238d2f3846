"""Runs series through a rule file with `promtool test rules`, and reads back what fired.

promtool reports only failed expectations, so every question is asked as "expect nothing".
"""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from benchmarks.leaks.exposition import Samples
from benchmarks.leaks.series import EVAL, STEP

RULES = Path(__file__).resolve().parents[2] / "alerts" / "ray-memory.rules.yml"

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_LABELS = rf"\{{(?:\w+={_QUOTED}(?:, )?)*\}}"
# Collecting garbage less often saves much of promtool's time.
_GO = {"GOGC": "400", "GOMAXPROCS": "1"}
_FIRING = 'ALERTS{alertstate="firing"}'


@dataclass(frozen=True)
class Report:
    firing: dict[int, list[dict[str, str]]]  # the alerts' labels, by time
    annotations: dict[tuple[str, int], list[dict[str, str]]]  # by alert name and time


def _values(series: Samples) -> str:
    """promtool's notation. Prometheus marks a series stale at the first scrape that lacks it."""
    out = [f"_x{series.first}"] if series.first else []
    for value, run in groupby(np.append(series.values, np.nan).tolist(), key=repr):
        count, number = len(list(run)), value.removesuffix(".0")
        if value == "nan":
            out.append("stale" if count == 1 else f"stale _x{count - 1}")
        else:
            out.append(number if count == 1 else f"{number}+0x{count - 1}")
    return " ".join(out)


def _labels(text: str) -> dict[str, str]:
    return {key: json.loads(value) for key, value in re.findall(rf"(\w+)=({_QUOTED})", text)}


def seconds(text: str) -> int:
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)([dhms])", text))


def run(
    promtool: str,
    series: Iterable[Samples],
    end: int,
    read: Sequence[tuple[str, int]] = (),
    rules: Path = RULES,
    step: int = STEP,
    every: int = EVAL,
) -> Report:
    """Evaluates from 0 to `end` seconds, and gets annotations for each (alert, time) in `read`."""
    times = range(0, end + 1, every)
    test = {
        "interval": f"{step}s",
        "input_series": [{"series": s.selector, "values": _values(s)} for s in series],
        "promql_expr_test": [{"expr": _FIRING, "eval_time": f"{t}s"} for t in times],
        "alert_rule_test": [{"alertname": name, "eval_time": f"{t}s"} for name, t in read],
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "test.yml")
        whole = {"rule_files": [str(rules)], "evaluation_interval": f"{every}s", "tests": [test]}
        path.write_text(json.dumps(whole, indent=1))
        done = subprocess.run(
            [promtool, "test", "rules", path],
            capture_output=True,
            text=True,
            check=False,
            env=os.environ | _GO,
        )
    return _parse(done.stdout + done.stderr, done.returncode)


def _parse(output: str, status: int) -> Report:
    report = Report({}, {})
    for time, got in re.findall(
        r"^ +expr: .*, time: (\w+),\n +exp: nil\n +got: (.*)$", output, re.M
    ):
        report.firing[seconds(time)] = [_labels(one) for one in re.findall(_LABELS, got)]
    for part in re.split(r"^ +alertname: ", output, flags=re.M)[1:]:
        name, time = re.findall(r"^(\w+), time: (\w+),", part)[0]
        found = re.findall(rf"^ +Annotations:({_LABELS})", part, re.M)
        report.annotations[name, seconds(time)] = [_labels(one) for one in found]
    # A rule that fails to evaluate must not pass for silence.
    if re.search(r"^ +(rule|expr): .*, err: ", output, re.M) or (status and not report.firing):
        raise RuntimeError(f"promtool failed: {output[:2000]}")
    return report
