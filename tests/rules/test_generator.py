import re
import subprocess
import sys
from dataclasses import fields, replace

import pytest
import yaml

from benchmarks.leaks.promtool import RULES
from harness.tools import program
from ray_memory_exporter.errors import UserError
from ray_memory_exporter.rules import render
from ray_memory_exporter.rules.thresholds import DEMO, Thresholds

NAMES = [field.name for field in fields(Thresholds)]
SHORTEST = Thresholds(
    **{name: 1 for name in NAMES if name.endswith("_seconds")}
    | {"leak_horizon_seconds": 2, "event_seconds": 2}
)


@pytest.fixture(scope="module")
def groups():
    return yaml.safe_load(render())["groups"]


def test_the_committed_file_is_current():
    command = [sys.executable, "-m", "ray_memory_exporter.rules"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == RULES.read_text(), f"run: python -m ray_memory_exporter.rules > {RULES}"


@pytest.mark.parametrize(
    "thresholds", [Thresholds(), DEMO, SHORTEST], ids=["default", "demo", "1s"]
)
def test_promtool_accepts_it(thresholds, tmp_path):
    path = tmp_path / "rules.yml"
    path.write_text(render(thresholds, "https://g.example/grafana/", "https://wiki.example/ü's"))
    command = [program("promtool"), "check", "rules", "--lint-fatal", path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_is_documented_and_has_its_labels_and_annotations(groups):
    alerts = [rule for group in groups for rule in group["rules"] if "alert" in rule]
    documented = dict(re.findall(r"^ +(Ray\w+) +(critical|warning|info) ", render.__doc__, re.M))
    assert len(alerts) == 19
    assert {alert["alert"]: alert["labels"]["severity"] for alert in alerts} == documented
    manual = (RULES.parents[1] / "docs" / "alerts.md").read_text()
    for alert in alerts:
        assert alert["labels"]["component"] == "ray-memory"
        assert set(alert["annotations"]) == {
            "summary",
            "description",
            "runbook_url",
            "dashboard_url",
        }
        assert f"`{alert['alert']}`" in manual
    assert [name for name in NAMES if f"`{name}`" not in manual] == []


def test_a_rule_reads_only_what_its_own_group_recorded_before_it(groups):
    for group in groups:
        known = set()
        for rule in group["rules"]:
            known.add(rule.get("record"))
            assert set(re.findall(r"\w+:raymem_\w+:\w+", str(rule))) <= known


def test_no_rule_lists_the_labels_to_keep(groups):
    for rule in (rule for group in groups for rule in group["rules"]):
        assert not re.search(r"\b(by|on) \(", rule["expr"]), "target labels would be lost"


@pytest.mark.parametrize("name", NAMES)
def test_every_threshold_changes_the_rules(name):
    assert render(replace(Thresholds(), **{name: getattr(Thresholds(), name) / 2})) != render()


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
