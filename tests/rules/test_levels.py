import numpy as np
import pytest

from tests.rules.nodes import HOSTILE, TARGET, Node, play

CRITICAL, HIGH = "RayMemoryCritical", "RayMemoryHigh"


def node(name, **options):
    return Node(name, 40, **options)


@pytest.fixture(scope="module", params=[15, 60], ids=lambda s: f"evaluated every {s} s")
def result(request):
    t = node("").t
    blip = np.where(t == 10.25, 95, 50)
    swapping = node("swapping").process("A", 1, 48 + t // 3 % 2).process("B", 2, 48.5).job()
    nodes = [
        node("one-scrape").memory(blip),
        node("between-scrapes").memory(50, peak=blip),
        node("ray-at-99").memory(blip, threshold=0.99),
        node("ray-at-70").memory(np.where(t > 10, 70, 66), threshold=0.7),
        node("last-scrape").memory(blip).away(10.5),
        node("bare", target={}).memory(blip),
        node("large")
        .process(HOSTILE, 70473, 536.45)
        .process(HOSTILE, 70474, 533.25)
        .job(besides=336.66, limit=1480)
        .info("gpu-7"),
        node("pod").memory(96).info("pod ml/worker-x"),
        node("at-80").memory(0.8 * 1480, limit=1480),
        node("at-89.9").memory(89.9),
        node("at-90").memory(90),
        node("at-94.9").memory(94.9, threshold=0.99),
        node("sawtooth").memory(np.where(t % 12 < 1, 92, 60)).away(14, 16),
        node("no-limit").memory(5, limit=0),
        swapping,
        node("survivor").memory(80, peak=96).info("gpu-7"),
        node("hog-ended")
        .process("Hog", 1, np.where(t < 11.3, 90, np.nan))
        .process("Trainer", 2, 6)
        .job(),
    ]
    (survivor,) = (each for each in nodes if each.name == "survivor")
    survivor.largest("process", {"driver": 3})
    survivor.largest("group", {"Env": 60})
    return play("levels", nodes, [(CRITICAL, 12), (HIGH, 12)], every=request.param)


@pytest.mark.parametrize(
    "name", ["one-scrape", "between-scrapes", "ray-at-99", "ray-at-70", "last-scrape", "bare"]
)
def test_touching_the_line_once_is_critical_within_two_minutes(result, name):
    assert 10.25 <= result.only(name, CRITICAL).first <= 12.25


def test_levels_below_the_lines_are_silent(result):
    assert not result.of("at-80") + result.of("at-89.9") + result.of("no-limit")
    assert [e.alert for e in result.of("at-90") + result.of("at-94.9")] == [HIGH, HIGH]


def test_high_follows_rays_own_threshold(result):
    assert result.only("ray-at-70", HIGH).first == 0


def test_a_blip_resolves(result):
    assert result.only("one-scrape", CRITICAL).last < 32


def test_teeth_missed_scrapes_and_a_new_largest_holder_do_not_notify_again(result):
    assert result.only("sawtooth", HIGH).last == 40
    assert result.only("swapping", CRITICAL).labels == {
        **TARGET,
        "instance": "swapping",
        "scope": "host",
    }


def test_the_message_names_the_place_and_the_largest_holder(result):
    assert result.says("large", CRITICAL, 12) == (
        "Memory on gpu-7 reached 95.02% of its limit. It is now at 1.373TiB. "
        "Killing starts at 1.373TiB. "
        f"The largest process is {HOSTILE} (pid 70473, actor 3f2a0000) with 536.5GiB. "
        f"The largest group is {HOSTILE} with 1.045TiB."
    )
    assert result.says("pod", CRITICAL, 12).startswith("Memory on pod ml/worker-x reached 96%")
    assert result.says("bare", HIGH, 12) == (
        "Memory on bare reached 95% of its limit. It is now at 50GiB. Killing starts at 95GiB."
    )


def test_a_process_that_has_ended_is_not_named(result):
    assert result.says("hog-ended", CRITICAL, 12) == (
        "Memory on hog-ended reached 96% of its limit. It is now at 6GiB. Killing starts at "
        "95GiB. The largest process is Trainer (pid 2, actor 3f2a0000) with 6GiB."
    )


def test_a_holder_that_is_smaller_than_the_fall_since_the_peak_is_not_named(result):
    said = result.says("survivor", CRITICAL, 12)
    assert said.endswith("Killing starts at 95GiB. The largest group is Env with 60GiB.")


def test_links(result):
    assert result.says("pod", CRITICAL, 12, "dashboard_url") == (
        "http://localhost:3000/d/raymem-node?var-instance=pod&var-job=ray&var-scope=host"
    )
    assert result.says("pod", CRITICAL, 12, "runbook_url") == (
        "http://pod/runbooks/RayMemoryCritical.md"
    )
