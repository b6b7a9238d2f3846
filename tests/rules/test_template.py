import re
import subprocess
from functools import partial

import pytest
import yaml

from harness.tools import program
from ray_memory_exporter.bundle.rules import render
from ray_memory_exporter.bundle.thresholds import DEFAULTS
from ray_memory_exporter.notices.kinds import ALERTS
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.views.metrics import ALL_FAMILIES

load = partial(yaml.load, Loader=yaml.CSafeLoader)
NAMES = list(DEFAULTS.by_name())
SHORTEST = DEFAULTS.replaced(
    **{name: 1 for name in NAMES if name.endswith("_seconds")}
    | {"leak_horizon_seconds": 2, "event_seconds": 2}
)
LONGEST = DEFAULTS.replaced(
    **{name: 30 * 86400 for name in NAMES if name.endswith("_seconds")}
    | {"leak_normal_climb_seconds": 86400, "shutdown_seconds": 86400, "leak_least_rise_ratio": 1}
)


@pytest.fixture(scope="module")
def groups():
    return load(render())["groups"]


@pytest.mark.parametrize("thresholds", [DEFAULTS, SHORTEST, LONGEST], ids=["default", "1s", "30d"])
def test_promtool_accepts_it(thresholds, tmp_path):
    path = tmp_path / "rules.yml"
    path.write_text(render(thresholds, "https://g.example/grafana/", "https://wiki.example/ü's"))
    command = [program("promtool"), "check", "rules", "--lint-fatal", path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_there_is_one_plain_rule_for_each_alert(groups):
    rules = [rule for group in groups for rule in group["rules"]]
    # A second rule has the GPU errors that the job caught.
    assert sorted(rule["alert"] for rule in rules) == sorted([*ALERTS, "RayGpuOutOfMemory"])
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
        # An alert that can be about a phase has a message for that, and one for the rest.
        for message in rule["annotations"]["description"].split("{{- else -}}"):
            assert message.count("query") <= 5 + message.count("raymem_disk_info")
        assert not re.search(r"ALERTS|deriv|predict_linear|delta", str(rule))


def test_every_metric_that_a_rule_reads_is_published():
    published = {family.name for family in ALL_FAMILIES}
    assert set(re.findall(r"raymem_\w+", render(LONGEST))) <= published


def test_no_rule_lists_the_labels_to_keep(groups):
    for rule in (rule for group in groups for rule in group["rules"]):
        assert not re.search(r"\b(by|on) \(", rule["expr"]), "target labels would be lost"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("factor", [0.5, 1.01])
def test_a_forecast_threshold_changes_no_rule_and_any_other_does(groups, name, factor):
    def firing_rules(groups):
        rules = (rule for group in groups for rule in group["rules"])
        return [r | {"annotations": {}} for r in rules if r["alert"] != "RayMemoryThresholdsDiffer"]

    changed = DEFAULTS.replaced(**{name: factor * DEFAULTS.by_name()[name]})
    is_same = firing_rules(load(render(changed))["groups"]) == firing_rules(groups)
    assert is_same == ("forecast" in changed.for_exporter())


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
