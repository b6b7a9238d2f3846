import json

import pytest

from harness.status_reports import GIB, NOW, ReportedNode, climbing, steady
from ray_memory_exporter.history.levels import memory_of
from ray_memory_exporter.model.snapshot import Event


def near(gibibytes_an_hour):
    return pytest.approx(gibibytes_an_hour * GIB / 3600, rel=0.1)


@pytest.fixture(scope="module")
def leaking():
    sawtooth = lambda ago: 10 - ago % 150 / 30  # noqa: E731
    return ReportedNode([("Trainer", steady(40)), ("Env", climbing(20, 30)), ("Step", sawtooth)])


def test_growth_and_time_left_are_the_forecasts(leaking):
    report = leaking.report()
    growth = {each["group"]: each["growth_bytes_per_second"] for each in report["processes"]}
    assert growth == {"Trainer": 0, "Env": near(30), "Step": 0}
    [scope], [warning] = report["scopes"], report["warnings"]
    foreseen, shown = leaking.outlook.exhaustion[memory_of("host")], scope["exhaustion"]
    assert [shown[key] for key in ("time", "earliest", "latest")] == pytest.approx(
        foreseen[:3], abs=0.1
    )
    assert shown["seconds_left"] == pytest.approx(foreseen.at - NOW, abs=0.1)
    assert (warning["kind"], warning["pid"]) == ("RayProcessMemoryLeak", 101)
    assert warning["exhaustion"] == shown and shown["time_left"] in warning["text"]
    assert [each["text"] for each in report["notices"] + scope["alerts"]] == [warning["text"]] * 2
    assert scope["severity"] == "warning"
    assert (scope["grower"]["pid"], scope["largest"]["pid"]) == (101, 100)


def test_the_history_holds_peaks(leaking):
    report = leaking.report()
    step = next(each for each in report["processes"] if each["group"] == "Step")
    assert len(step["history_bytes"]) == len(report["history_times"]) < 1800 / 15
    assert max(step["history_bytes"][:3]) == 10 * GIB and min(step["history_bytes"][:3]) > 6 * GIB


def test_gpus_spill_disks_and_overflows_have_growth_and_history():
    sizes = {"gpu": climbing(60, 20), "spill": climbing(19, 10), "disk": climbing(70, 10)}
    overflows = lambda ago: 1200 - ago / 3  # noqa: E731
    report = ReportedNode([("Engine", steady(5))], 3600, overflows=overflows, **sizes).report()
    [gpu], [raylet], [disk], [group] = (report[k] for k in ("gpus", "raylets", "disks", "groups"))
    for row, rate, latest in (
        (gpu, 20, 60),
        (report["processes"][0]["gpu_memory"][0], 20, 60),
        (raylet["object_store"], 0, 1),
        (raylet["spill"]["x"], 10, 19),
        (disk, 10, 70),
    ):
        assert row["growth_bytes_per_second"] == near(rate)
        assert row["history_bytes"][-1] == latest * GIB
    assert gpu["exhaustion"]["seconds_left"] == pytest.approx(7200, rel=0.2)
    assert group["token_overflows_per_second"] == pytest.approx(1 / 3, rel=0.1)
    assert group["token_overflow_history"][-1] == 1200


@pytest.mark.parametrize(("used", "severity"), [(96, None), (97.5, "warning")])
def test_a_gpu_is_flagged_where_its_alert_fires(used, severity):
    report = ReportedNode([("Engine", steady(5))], seconds=30, gpu=steady(used)).report()
    assert report["gpus"][0]["severity"] == severity


def test_one_reading_says_nothing_of_growth():
    report = ReportedNode([("Env", steady(96))], seconds=0).report()
    assert report["processes"][0]["growth_bytes_per_second"] is None
    assert report["scopes"][0]["severity"] == "critical"


def test_events_carry_their_wording():
    logged = [Event(NOW, "host", "ray_oom_kill", 1, pids=(9,)), Event(NOW, "host", "mine", 1)]
    mine, kill = ReportedNode([], seconds=0, events={0: logged}).report()["events"]
    assert (kill["summary"], kill["runbook"]) == ("Killed by Ray for memory", "RayOomKill")
    assert (mine["summary"], mine["severity"], mine["runbook"]) == ("mine", "info", None)


def test_a_brief_report_is_small_whatever_the_processes(leaking):
    crowd = ReportedNode([("Env", steady(0.1))] * 250, seconds=300)
    assert len(json.dumps(crowd.report(brief=True))) < 5000
    brief, whole = leaking.report(brief=True), leaking.report()
    [grower] = [scope["grower"] for scope in brief["scopes"]]
    assert len(grower["history_bytes"]) == len(brief["history_times"])
    assert NOW - 600 <= brief["history_times"][0] < NOW - 500
    assert brief["warnings"] == whole["warnings"]
