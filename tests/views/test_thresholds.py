"""The config file's `alerts` section reaches every view that the exporter has."""

import json

from harness.exporter import COMMAND, Exporter
from harness.status_reports import NOW, ReportedNode, steady
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.views.top.summary import summarize


def kinds(node):
    return [notice.kind for notice in node.notices.recent()]


def test_notices_the_report_and_top_obey_a_lower_and_a_higher_threshold():
    thresholds = LevelThresholds(memory_critical_ratio=0.5, gpu_high_ratio=0.99)
    node = ReportedNode([("Env", steady(60))], 600, thresholds=thresholds, gpu=steady(98))
    report = node.report()
    assert kinds(node) == ["RayMemoryCritical"]
    assert (report["scopes"][0]["severity"], report["gpus"][0]["severity"]) == ("critical", None)
    assert summarize(report).state == "critical"


def test_a_kill_is_recent_for_event_seconds():
    kill = {"time": NOW - 1200, "event": "ray_oom_kill", "verdict": "Env leaked.", "file": ""}
    for seconds, state in ((900, "ok"), (1800, "critical")):
        node = ReportedNode(
            [("Env", steady(9))], 30, thresholds=LevelThresholds(event_seconds=seconds)
        )
        assert summarize(node.report([kill])).state == state


def test_overflows_are_counted_and_wait_as_the_rule_does():
    def after_a_burst(seconds):
        burst = {"overflows": lambda ago: 90 * (ago <= seconds)}
        return ReportedNode([("Env", steady(9))], 600, **burst)

    assert kinds(after_a_burst(240)) == []
    node = after_a_burst(300)
    (notice,) = node.notices.recent()
    assert "logged 90 token overflows in 15 min" in notice.text
    assert notice.details[0] == "The last was 5 min ago."
    assert node.report()["groups"][0]["token_overflows_per_second"] == 0


def test_the_server_and_a_single_reading_take_them_from_the_config_file(sandbox):
    config = sandbox.dir / "exporter.yml"
    config.write_text("alerts: {memory_critical_ratio: 0.002, memory_high_margin_ratio: 0.001}")
    exporter = Exporter(sandbox, f"--config.file={config}")
    assert exporter.scrape().one("thresholds_info").labels == {
        "alerts": "memory_critical_ratio=0.002 memory_high_margin_ratio=0.001",
        "forecast": "",
    }
    once = json.loads(sandbox.run(*COMMAND, "status", "--json", f"--config.file={config}"))
    for report in (exporter.report(), once):
        assert report["scopes"][0]["severity"] == "critical"
