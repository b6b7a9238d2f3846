"""Every view names who grows and who logs, whatever the cap on series, also after a restart."""

import pytest

from harness.exporter import Scrape
from harness.made_up_node import GIB
from harness.stand_in_nodes import StandInNodes
from harness.watched_node import MIB, WatchedNode, crowded_node
from ray_memory_exporter.cli import main
from ray_memory_exporter.model.readings import CallReading, EventReading, ScopeReading
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.views.metrics import render
from ray_memory_exporter.views.top.summary import summarize


@pytest.fixture(scope="module")
def crowded():
    return crowded_node()


def by_pid(report):
    return {row["pid"]: row for row in report["processes"]}


def test_the_report_has_every_process_and_prometheus_only_its_cap(crowded):
    report, leaders = crowded.report(), crowded.report("leaders")
    assert len(report["processes"]) == report["process_count"] == leaders["process_count"] == 310
    assert sum(row["has_series"] for row in report["processes"]) == 250
    assert len(Scrape(render(*crowded.moment)).all("process_memory_bytes")) == 250
    rows = by_pid(leaders)
    assert len(rows) < 260 and not any(rows[pid]["has_series"] for pid in (5, 7, 8))
    assert rows[7]["history_bytes"][-1] == rows[7]["peak_bytes"] == MIB


def test_an_overflow_rate_is_a_count_over_the_last_minute(crowded):
    report = crowded.report()
    stopped, steady = by_pid(report)[7], by_pid(report)[8]
    [group] = (each for each in report["groups"] if each["token_overflows"])
    assert (stopped["token_overflows"], stopped["token_overflows_per_second"]) == (500, 0)
    assert report["time"] - stopped["last_token_overflow_time"] == pytest.approx(155, abs=5)
    assert steady["token_overflows_per_second"] == group["token_overflows_per_second"] == 0.5
    assert [row["pid"] for row in crowded.found(sort="overflows", rows=2)["processes"]] == [8, 7]


def test_the_owner_that_grows_is_named_and_not_the_largest(crowded):
    report = crowded.report()
    rates = [by_pid(report)[pid]["owned_object_growth_bytes_per_second"] for pid in (5, 6)]
    assert rates == [0, pytest.approx(MIB / 2, rel=0.05)]
    assert report["raylets"][0]["object_store"]["grower"]["pid"] == 6
    growers = Scrape(render(*crowded.moment)).all("holder_growth_bytes_per_second")
    assert {each.labels["resource"]: each.labels["holder"].split(",")[0] for each in growers} == {
        "gpu": "Trainer (pid 24",
        "object_store": "RolloutWorker (pid 6",
    }


def test_an_owner_that_frees_its_objects_each_time_does_not_grow():
    node = WatchedNode()
    node.spilled[node.actor(5)] = lambda s: GIB * (s // 30 + 1) * (s % 30 < 15)
    assert by_pid(node.watch(280).report())[5]["owned_object_growth_bytes_per_second"] == 0


def test_status_and_top_name_them(crowded, capsys):
    with StandInNodes() as nodes:
        assert main(["status", nodes.add_reported(crowded).address]) == 0
    shown = capsys.readouterr().out
    for pid, name, words in (
        (24, "Trainer", "holds 1.17 GiB, and that grows 60.0 MiB a minute"),
        (6, "RolloutWorker", "owns 1.09 GiB, and that grows 30.0 MiB a minute"),
    ):
        assert (
            f"  {name} (pid {pid}, actor {by_pid(crowded.report())[pid]['actor_id'][:8]}) {words}"
            in shown
        )
    assert "  pid 8: 30 a minute, 87 in all\n  pid 7: 500 in all, the last 3 min ago" in shown
    cells = summarize(crowded.report(brief=True)).cells
    assert (cells["PID"], cells["PER MIN"]) == ("24", "GPU +60.0 MiB")


def test_notices_name_who_grows_and_who_logs_now():
    node = WatchedNode(max_processes=1)
    node.actor(1, "Large", 5 * GIB)
    node.spilled = {node.actor(5): lambda s: 900 * GIB, node.actor(6): lambda s: s * 30 * MIB}
    node.overflows = {5: lambda s: 500 * (s >= 20), 6: lambda s: s / 2}
    said = {each.kind: each.details[0] for each in node.watch(720, 10).notices.recent()}
    assert said["RayObjectStoreSpilling"].startswith("The objects of Env (pid 6,")
    assert said["RayTokenOverflowRateHigh"].startswith("Env (pid 6,")
    assert said["RayTokenOverflowRateHigh"].endswith("logs the most now, 30 a minute.")


def test_counts_and_methods_outlast_a_restart():
    node = WatchedNode()
    node.overflows = {node.actor(7): lambda s: 500 * (s >= 20), node.actor(8): lambda s: s / 2}
    began = node.watch(120).now + 1e9
    call = CallReading(node.processes[7].key, "save", began, began + 1, 0, GIB, 0, GIB)
    before = node.watch(calls=[call]).report()
    after = node.restart().watch().report()
    assert after["methods"] == before["methods"] != []
    later = by_pid(node.restart().watch(120).report())
    assert [later[pid]["token_overflows"] for pid in (7, 8)] == [500, (node.seconds - 5) // 2]
    assert [later[pid]["token_overflows_per_second"] for pid in (7, 8)] == [0, 0.5]


def test_the_killed_stay_in_the_chart_for_hours_after_a_restart():
    node = WatchedNode()
    node.memory[node.actor(9, "Leaker")] = lambda s: GIB + s * GIB / 10
    node.watch(105).end(9)
    node.watch(events=[EventReading("ray_oom_kill", 1, "host", "s", pids=(9,))])
    killed_at = node.moment.snapshot.time
    for seconds in (0, 3 * 3600):
        report = node.restart().watch(seconds, every=60).report()
        [leaker] = report["ended_groups"]
        assert (leaker["group"], max(filter(None, leaker["history_bytes"]))) == ("Leaker", 11 * GIB)
        assert [(m["kind"], m["time"]) for m in report["scopes"][0]["marks"]] == [
            ("kill", killed_at)
        ]


def test_a_class_that_returns_is_not_drawn_as_if_it_had_stayed():
    node = WatchedNode()
    node.actor(9, "Leaker", GIB)
    node.watch(60).end(9)
    node.restart().watch(3600, every=30).actor(19, "Leaker", 2 * GIB)
    [leaker] = (each for each in node.watch().report()["groups"] if each["group"] == "Leaker")
    assert leaker["history_bytes"][-10:] == [0] * 9 + [2 * GIB]


def test_a_restart_is_one_mark_and_takes_the_place_of_the_relief_before_it():
    node = WatchedNode()
    now, who = node.watch().moment.snapshot.time, {"scope": "host", "group": "Env", "pid": 9}
    node.notices.publish(Notice(now - 20, "guard_relief", "Freed only 368 KiB.", **who))
    assert [line["title"] for line in node.report()["banner"]] == ["The guard tried to free memory"]
    node.notices.publish(Notice(now - 10, "guard_restart", "Restarted.", **who))
    node.incidents = [{"time": now - 9.9, "event": "guard_restart", "verdict": "Why.", **who}]
    report = node.report()
    assert [line["title"] for line in report["banner"]] == ["Restarted by the guard"]
    assert [mark["kind"] for mark in report["scopes"][0]["marks"]] == ["restart"]


def test_the_jobs_scope_comes_first():
    node = WatchedNode()
    node.scopes.append(ScopeReading("job", GIB, GIB, 2 * GIB))
    assert [each["scope"] for each in node.watch().report()["scopes"]] == ["job", "host"]
