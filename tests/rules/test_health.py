from urllib.parse import urlsplit

import numpy as np
import pytest

from tests.rules.nodes import RAYLET, TARGET, Node, play

DOWN, BLIND = "RayMemoryExporterDown", "RayMemoryExporterBlind"
OUTDATED = "RayMemoryExporterOutdated"
MINUTES = 120
T = Node("", MINUTES).t


def exporter(name, up, raylet_until=np.inf):
    node, answered = Node(name, MINUTES), np.where(up, 1, np.nan)
    node.add("up", 1 * up).add("raymem_build_info", answered, version="1")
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
        version("upgraded", "0.1.0", until=30).add(
            "raymem_build_info", np.where(T > 30, 1, np.nan), version="0.2.0"
        ),
        version("old", "0.1.1").away(5, 7),
        *(version(number, number) for number in ("0.2.0", "0.10.0", "1.0.0", "10.1.0")),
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


def test_an_exporter_without_a_forecast_is_outdated_until_it_is_upgraded(result):
    assert result.fired(OUTDATED) == {"old", "upgraded"}
    assert result.only("old", OUTDATED).last == MINUTES
    assert result.only("upgraded", OUTDATED).last == 30
    assert "on old is version 0.1.1, so no leak" in result.says("old", OUTDATED, 20)


@pytest.mark.parametrize(("name", "alert", "minute"), [("down", DOWN, 40), ("old", OUTDATED, 20)])
def test_the_runbook_comes_from_an_exporter_that_can_serve_it(result, name, alert, minute):
    url = urlsplit(result.says(name, alert, minute, "runbook_url"))
    assert url.path == f"/runbooks/{alert}.md"
    assert url.netloc not in (name, "", "scale-down", "ends-with-its-job")
