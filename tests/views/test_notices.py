"""What is said of a made-up node, and how often."""

import pytest

from harness.status_reports import ReportedNode, climbing, steady
from ray_memory_exporter.history.levels import levels
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.notices.tracker import NoticeTracker

HOURS = 3600


def said(actors, seconds=2 * HOURS, **sizes):
    return ReportedNode(actors, seconds, **sizes).notices.recent()


def test_a_healthy_node_gets_nothing():
    assert not said([("Model", steady(40)), ("Env", lambda ago: 20 - ago % 300 / 30)])


def test_one_leak_is_one_message_that_names_it():
    (notice,) = said([("Model", steady(40)), ("Env", climbing(30, per_hour=12))])
    assert (notice.kind, notice.group, notice.pid) == ("RayProcessMemoryLeak", "Env", 101)
    assert notice.text.startswith("Env (pid 101")


def test_a_leak_that_is_freed_gets_one_recovery():
    leak = climbing(45, per_hour=12)
    notices = said([("Model", steady(40)), ("Env", lambda ago: leak(ago) if ago > 1800 else 2)])
    assert [(each.kind, each.state) for each in notices] == [
        ("RayProcessMemoryLeak", "firing"),
        ("RayProcessMemoryLeak", "resolved"),
    ]


@pytest.mark.parametrize(
    ("kind", "part", "level"),
    [
        ("RayMemoryCritical", "memory", 96),
        ("RayGpuMemoryHigh", "gpu", 98),
        ("RayDiskCritical", "disk", 96),
    ],
)
def test_a_level_is_said_once_however_it_flaps_and_so_is_its_recovery(kind, part, level):
    def flapping(ago):
        return level if ago > 1500 and ago % 600 > 60 else 50

    sizes = {"memory": steady(10)} | {part: flapping}
    notices = said([("Env", sizes.pop("memory"))], **sizes)
    assert [(each.kind, each.state) for each in notices] == [(kind, "firing"), (kind, "resolved")]


def test_a_warning_from_before_a_restart_is_said_again_since_it_may_never_have_been_heard():
    node = ReportedNode([("Model", steady(40)), ("Env", climbing(30, per_hour=12))], 2 * HOURS)
    restarted = NoticeTracker(LevelThresholds())
    (notice,) = restarted.update(node.snapshot, levels(node.snapshot), node.outlook)
    assert (notice.kind, notice.state) == ("RayProcessMemoryLeak", "firing")
