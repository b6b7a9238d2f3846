from urllib.parse import urlsplit

import numpy as np
import pytest

from harness.exporter import Scrape
from ray_memory_exporter.bundle.thresholds import DEFAULTS
from ray_memory_exporter.settings import ConfigFile
from ray_memory_exporter.views.metrics import render_thresholds
from tests.rules.nodes import RAYLET, TARGET, Node, play

DOWN, BLIND = "RayMemoryExporterDown", "RayMemoryExporterBlind"
OUTDATED = "RayMemoryExporterOutdated"
DIFFER = "RayMemoryThresholdsDiffer"
MINUTES = 120
T = Node("", MINUTES).t


def exporter(name, up, raylet_until=np.inf):
    node, answered = Node(name, MINUTES), np.where(up, 1, np.nan)
    node.add("up", 1 * up).add("raymem_build_info", answered, version="1")
    node.add("raymem_thresholds_info", answered)
    return node.add("raymem_raylet_up", answered * node.between(0, raylet_until), **RAYLET)


def version(name, number, until=np.inf):
    node = Node(name, MINUTES)
    return node.add("raymem_build_info", node.between(0, until), version=number)


def collector(name, success):
    return Node(name, MINUTES).add("raymem_collector_success", success, collector="gpu")


@pytest.fixture(scope="module")
def result():
    nodes = [
        exporter("down", T < 20),
        exporter("down-on-idle-node", T < 40, raylet_until=10),
        exporter("restart", (T < 20) | (T > 24)),
        exporter("scale-down", T < 20).away(23),
        exporter("ends-with-its-job", T < 20, raylet_until=18),
        Node("never-up", MINUTES, target={"job": "ml/ray-memory-exporter"}).add("up", 0),
        Node("another-exporter", MINUTES).add("up", 0),
        Node("empty-scrape", MINUTES).add("up", 1),
        collector("blind", 0)
        .add("raymem_blind_spot_info", 1, collector="gpu", reason="nvml_hung")
        .away(5, 6)
        .away(30, 32),
        collector("hiccup", 1 * (T % 20 > 3)),
        version("upgraded", "0.2.0", until=30).add(
            "raymem_build_info", np.where(T > 30, 1, np.nan), version="0.3.0"
        ),
        version("old", "0.1.1").away(5, 7),
        *(
            version(number, number)
            for number in ("0.2.1", "0.3.0", "0.10.0", "0.20.0", "1.0.0", "10.1.0")
        ),
    ]
    return play("exporter", nodes, [(BLIND, 20), (DOWN, 40), (OUTDATED, 20)], every=60)


def test_an_exporter_that_should_answer_is_down_until_it_does(result):
    assert result.fired(DOWN) == {"down", "down-on-idle-node", "never-up"}
    episode = result.only("down", DOWN)
    assert (episode.first, episode.last) == (30, MINUTES)
    assert episode.labels == {**TARGET, "instance": "down"}
    assert "cannot scrape the exporter at down," in result.says("down", DOWN, 40)


def test_a_collector_that_keeps_failing_is_blind(result):
    assert result.fired(BLIND) == {"blind"}
    assert result.only("blind", BLIND).first == 10
    assert result.says("blind", BLIND, 20).startswith(
        "The gpu collector on blind fails (nvml_hung), so"
    )


def test_an_exporter_before_0_3_is_outdated_until_it_is_upgraded(result):
    assert result.fired(OUTDATED) == {"old", "0.2.1", "upgraded"}
    assert result.only("old", OUTDATED).last == MINUTES
    assert result.only("upgraded", OUTDATED).last == 30
    assert "at old is version 0.1.1, so no leak" in result.says("old", OUTDATED, 20)
    assert "0.2.1, so its alerts name neither" in result.says("0.2.1", OUTDATED, 20)


@pytest.mark.parametrize(("name", "alert", "minute"), [("down", DOWN, 40), ("old", OUTDATED, 20)])
def test_the_runbook_comes_from_an_exporter_that_can_serve_it(result, name, alert, minute):
    url = urlsplit(result.says(name, alert, minute, "runbook_url"))
    assert url.path == f"/runbooks/{alert}.md"
    assert url.netloc not in (name, "", "scale-down", "ends-with-its-job")


CHANGES = {
    "defaults": {},
    "level": {"gpu_high_ratio": 0.99},
    "forecast": {"leak_horizon_seconds": 43200},
    "both": {"gpu_high_ratio": 0.99, "leak_horizon_seconds": 43200},
}


def configured(node, changes, values=1):
    """Adds what a real exporter publishes when its config file has those changes."""
    thresholds = DEFAULTS.replaced(**CHANGES[changes])
    text = render_thresholds(ConfigFile(alerts=thresholds.alerts, forecast=thresholds.forecast))
    labels = Scrape(text).one("thresholds_info").labels
    return node.add("raymem_thresholds_info", values, **{k: v for k, v in labels.items() if v})


@pytest.mark.parametrize(
    ("given", "differing", "message"),
    [
        ("defaults", {"level", "both"}, "with the default thresholds, but the exporter on level "
         "has others: gpu_high_ratio=0.99. Give"),
        ("both", {"defaults", "level", "forecast"}, "with gpu_high_ratio=0.99 "
         "leak_horizon_seconds=43200, but the exporter on level has others: gpu_high_ratio=0.99."),
    ],
)  # fmt: skip
def test_an_exporter_with_other_thresholds_is_reported_until_it_has_the_same(
    given, differing, message
):
    nodes = [configured(Node(name, 30, 60).away(5, 6), name) for name in CHANGES]
    mended = Node("mended", 30, 60)
    configured(configured(mended, "level", mended.between(0, 20)), given, mended.between(21))
    thresholds = DEFAULTS.replaced(**CHANGES[given])
    result = play("exporter", [*nodes, mended], [(DIFFER, 15)], 60, thresholds)
    assert result.fired(DIFFER) == differing | {"mended"}
    assert (result.only("mended", DIFFER).first, result.only("mended", DIFFER).last) == (10, 20)
    assert message in result.says("level", DIFFER, 15)
