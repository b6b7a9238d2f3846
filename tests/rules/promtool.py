"""Runs series through a rule file with `promtool test rules`, and reads back what fired.

promtool reports only failed expectations, so every question is asked as "expect nothing".
"""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from harness.tools import program

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_LABELS = rf"\{{(?:\w+={_QUOTED}(?:, )?)*\}}"
_FIRING = 'ALERTS{alertstate="firing"}'


@dataclass(frozen=True)
class Report:
    firing: dict[int, list[dict[str, str]]]  # the alerts' labels, by time
    annotations: dict[tuple[str, int], list[dict[str, str]]]  # by alert name and time


def _values(values):
    """promtool's notation. NaN is a scrape that lacks the series, which makes it stale."""
    out = []
    for value, run in groupby([*values.tolist(), float("nan")], key=repr):
        count, number = len(list(run)), value.removesuffix(".0")
        if value == "nan":
            out.append("stale" if count == 1 else f"stale _x{count - 1}")
        else:
            out.append(number if count == 1 else f"{number}+0x{count - 1}")
    return " ".join(out)


def _selector(name, labels):
    return f"{name}{{{','.join(f'{key}={json.dumps(text)}' for key, text in labels.items())}}}"


def _labels(text):
    return {key: json.loads(value) for key, value in re.findall(rf"(\w+)=({_QUOTED})", text)}


def _seconds(text):
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)([dhms])", text))


def run(rules, series, end, read, step, every):
    """Evaluates from 0 to `end` seconds, and gets annotations for each (alert, time) in `read`.

    `rules` is a rule file's text, and each of `series` is (name, labels, values).
    """
    test = {
        "interval": f"{step}s",
        "input_series": [
            {"series": _selector(name, labels), "values": _values(values)}
            for name, labels, values in series
        ],
        "promql_expr_test": [
            {"expr": _FIRING, "eval_time": f"{t}s"} for t in range(0, end + 1, every)
        ],
        "alert_rule_test": [{"alertname": name, "eval_time": f"{t}s"} for name, t in read],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rules.yml").write_text(rules)
        path = Path(folder, "test.yml")
        whole = {"rule_files": ["rules.yml"], "evaluation_interval": f"{every}s", "tests": [test]}
        path.write_text(json.dumps(whole, indent=1))
        command = [program("promtool"), "test", "rules", path]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    return _parse(done.stdout + done.stderr, done.returncode)


def _parse(output, status):
    report = Report({}, {})
    for time, got in re.findall(
        r"^ +expr: .*, time: (\w+),\n +exp: nil\n +got: (.*)$", output, re.M
    ):
        report.firing[_seconds(time)] = [_labels(one) for one in re.findall(_LABELS, got)]
    for part in re.split(r"^ +alertname: ", output, flags=re.M)[1:]:
        name, time = re.findall(r"^(\w+), time: (\w+),", part)[0]
        found = re.findall(rf"^ +Annotations:({_LABELS})", part, re.M)
        report.annotations[name, _seconds(time)] = [_labels(one) for one in found]
    # A rule that fails to evaluate must not pass for silence.
    if re.search(r"^ +(rule|expr): .*, err: ", output, re.M) or (status and not report.firing):
        raise RuntimeError(f"promtool failed: {output[:2000]}")
    return report
