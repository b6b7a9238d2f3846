"""The exporter on what real Ray's newest and oldest versions ran and logged."""

import pytest

from harness.exporter import MIB
from harness.fixture_tree import FixtureTree
from tests.real_ray import recorded


@pytest.fixture(scope="module", params=recorded.CASES)
def seen(request, tmp_path_factory):
    """The recording, and the scrape of each of its stages."""
    truth, scrapes = recorded.load(request.param), {}
    tree = FixtureTree(tmp_path_factory.mktemp("node"))
    for stage in "running", "crashed", "killed":
        recorded.play(tree, truth[stage])
        scrapes[stage] = tree.scrape()
    return truth, scrapes


def deaths(scrape):
    return [scrape.value("events_total", event=each) for each in ("worker_crash", "ray_oom_kill")]


def test_each_process_is_named_for_what_it_is(seen):
    truth, scrape = seen[0], seen[1]["running"]
    for group, actor in truth["actors"].items():
        labels = {"group": group, "role": "actor", "ray_session": truth["session"], **actor}
        assert (scrape.value("process_memory_bytes", **labels) > 100 * MIB) == (group == "Leaker")
    assert scrape.one("process_info", role="driver").labels["pid"] == str(truth["driver"])
    system = {each.labels["group"] for each in scrape.all("group_memory_bytes", role="system")}
    assert {"raylet", "gcs_server", "log_monitor"} <= system
    assert scrape.value("memory_kill_threshold_bytes") == truth["threshold"]
    assert not scrape.all("blind_spot_info", collector="logs")


def test_a_sigkill_is_one_crash_and_ray_kill_is_none(seen):
    assert [deaths(seen[1][stage]) for stage in ("running", "crashed")] == [[0, 0], [1, 0]]


def test_each_overflow_counts_once_for_its_actor(seen):
    truth, scrapes = seen
    leaker = truth["actors"]["Leaker"]
    assert scrapes["crashed"].value("process_token_overflows_total", **leaker) == 3
    assert scrapes["killed"].value("events_total", event="token_overflow") == 3


def test_each_victim_of_a_memory_kill_counts_once_and_is_no_crash(seen):
    truth, scrapes = seen
    victims = truth["crashed"]["processes"].keys() - truth["killed"]["processes"].keys()
    assert str(truth["actors"]["Leaker"]["pid"]) in victims
    assert deaths(scrapes["killed"]) == [1, len(victims)]
