import re
import subprocess
import sys
from dataclasses import fields, replace

import pytest
import yaml

from harness.sandbox import ROOT
from harness.tools import program
from ray_memory_exporter.errors import UserError
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.notices.kinds import ALERTS
from ray_memory_exporter.rules import render
from ray_memory_exporter.rules.thresholds import DEFAULTS, DEMO, Thresholds
from ray_memory_exporter.views.metrics import ALL_FAMILIES

RULES = ROOT / "alerts" / "ray-memory.rules.yml"
NAMES = [field.name for field in fields(Thresholds)]
SHORTEST = Thresholds(
    **{name: 1 for name in NAMES if name.endswith("_seconds")}
    | {"leak_horizon_seconds": 2, "event_seconds": 2}
)
LONGEST = Thresholds(
    **{name: 30 * 86400 for name in NAMES if name.endswith("_seconds")}
    | {"leak_normal_climb_seconds": 86400, "shutdown_seconds": 86400, "leak_least_rise_ratio": 1}
)


@pytest.fixture(scope="module")
def groups():
    return yaml.safe_load(render())["groups"]


def test_the_committed_file_is_current():
    command = [sys.executable, "-m", "ray_memory_exporter.rules"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == RULES.read_text(), f"run: python -m ray_memory_exporter.rules > {RULES}"


@pytest.mark.parametrize(
    "thresholds", [Thresholds(), DEMO, SHORTEST, LONGEST], ids=["default", "demo", "1s", "30d"]
)
def test_promtool_accepts_it(thresholds, tmp_path):
    path = tmp_path / "rules.yml"
    path.write_text(render(thresholds, "https://g.example/grafana/", "https://wiki.example/ü's"))
    command = [program("promtool"), "check", "rules", "--lint-fatal", path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_there_is_one_plain_rule_for_each_alert(groups):
    rules = [rule for group in groups for rule in group["rules"]]
    assert sorted(rule["alert"] for rule in rules) == sorted(ALERTS)
    assert len(rules) <= 35
    assert max(len(group["rules"]) for group in groups) <= 20  # Mimir's default limit
    for rule in rules:
        assert rule["labels"]["component"] == "ray-memory"
        assert list(rule["annotations"]) == [
            "summary",
            "description",
            "runbook_url",
            "dashboard_url",
        ]
        assert len(rule["expr"].splitlines()) <= 13
        assert not re.search(r"ALERTS|deriv|predict_linear|delta", str(rule))


def test_every_metric_that_a_rule_reads_is_published():
    published = {family.name for family in ALL_FAMILIES}
    assert set(re.findall(r"raymem_\w+", render(LONGEST))) <= published


def test_no_rule_lists_the_labels_to_keep(groups):
    for rule in (rule for group in groups for rule in group["rules"]):
        assert not re.search(r"\b(by|on) \(", rule["expr"]), "target labels would be lost"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("factor", [0.5, 1.01])
def test_every_threshold_acts_in_the_rules_or_else_in_the_exporter(name, factor):
    def without_comments(thresholds):
        return re.sub(r"(?m)^ *#.*\n", "", render(thresholds))

    value = factor * getattr(DEFAULTS, name)
    changed = replace(DEFAULTS, **{name: value})
    if changed.for_exporter():
        assert changed.forecast() == ForecastSettings(**{name: value})
    else:
        assert without_comments(changed) != without_comments(DEFAULTS)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("memory_critical_ratio", 95),
        ("memory_critical_ratio", 0),
        ("memory_critical_ratio", "0.9"),
        ("memory_critical_ratio", True),
        ("memory_high_margin_ratio", 0.96),
        ("leak_hold_seconds", -1),
        ("leak_hold_seconds", float("nan")),
        ("leak_horizon_seconds", 48),
        ("shutdown_seconds", 3600),
        ("spill_bytes_per_second", float("inf")),
        ("token_overflows_per_minute", None),
    ],
)
def test_a_senseless_threshold_is_refused_by_name(name, value):
    with pytest.raises(UserError, match=name):
        Thresholds(**{name: value})


@pytest.mark.parametrize(
    "url",
    [
        "",
        "grafana:3000",
        "ftp://g",
        "http://",
        "http://[",
        "http://g/{{ x }}",
        "http://g?a=1",
        "http://g/\n",
    ],
)
@pytest.mark.parametrize("which", ["grafana_url", "runbook_url"])
def test_an_unusable_url_is_refused(which, url):
    with pytest.raises(UserError, match="URL"):
        render(**{which: url})


def test_the_users_urls_replace_the_defaults():
    text = render(grafana_url="https://g.example/sub/", runbook_url="https://wiki.example/ray/")
    assert '"https://wiki.example/ray/RayletGone.md"' in text
    assert '"https://g.example/sub/d/raymem-actor?var-instance=' in text
    assert "localhost" not in text
