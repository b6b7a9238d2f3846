"""One voice, one verdict and one report for a job on several made-up nodes."""

import json
from dataclasses import replace

import pytest
from rich.console import Console

from harness.exporter import MIB
from harness.made_up_cluster import Cluster
from harness.made_up_node import GIB
from harness.watched_node import WatchedNode
from ray_memory_exporter import cli
from ray_memory_exporter.commands import why
from ray_memory_exporter.deaths.incident_file import parse
from ray_memory_exporter.deaths.incident_verdict import verdict_on
from ray_memory_exporter.model.readings import EventReading
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run import report_files
from ray_memory_exporter.run.live_nodes import cluster_status
from ray_memory_exporter.run.node_update import decode, encode
from ray_memory_exporter.run.report_text import closing_lines
from ray_memory_exporter.run.whole_job import HERE
from ray_memory_exporter.views.status_table import node_view
from ray_memory_exporter.views.terminal import text_lines
from ray_memory_exporter.views.top.summary import summarize

SILENT = "Unexpected termination: health check failed due to missing too many heartbeats"
ACTOR_DIED = (
    "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.\n"
    "The actor is dead because its worker process has died. Worker exit type: SYSTEM_ERROR\n"
)
TIMED_OUT = (
    "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)"
    f" ran for 600004 milliseconds before timing out.\n{ACTOR_DIED}"
)
NODE_DIED = (
    "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.\n"
    f"The actor died because its node has died. Node Id: ab\n\tThe actor's node: {SILENT}\n"
)


def ranks(*sizes, growth=(), ahead=(), ranked=True):
    """A node for each rank, named a, b, c and so on. Its pid is 20 plus its rank."""
    cluster = Cluster()
    for rank, size in enumerate(sizes):
        node = cluster.add("abcdefgh"[rank] + "-node", ahead=dict(enumerate(ahead)).get(rank, 0))
        rate = dict(enumerate(growth)).get(rank, 0)
        node.actor(20 + rank, size * GIB, rank=rank if ranked else None, growth=rate)
    return cluster


def text(report):
    return "\n".join(closing_lines(report))


@pytest.mark.extended
def test_a_leak_on_every_node_is_one_message_and_ends_once():
    cluster = ranks(65, 65, 65, growth=[40 * MIB] * 3)
    cluster.run(400)
    (warning,) = cluster.said
    assert warning.state == "firing" and "a-node" in warning.text
    assert cluster.report().notices[0].also_on == ["b-node", "c-node"]
    for name, pid in ("a-node", 20), ("b-node", 21), ("c-node", 22):
        assert len(cluster.said) == 1
        cluster.nodes[name].growth[pid] = 0
        cluster.run(100)
    cluster.run(300)
    assert [each.state for each in cluster.said] == ["firing", "resolved"]
    assert cluster.said[1].text.endswith("It is over on all 3 nodes.")


@pytest.mark.extended
def test_a_problem_ends_when_the_last_node_that_has_it_dies():
    cluster = ranks(65, 65, growth=[40 * MIB] * 2)
    cluster.run(400)
    cluster.nodes["a-node"].growth[20] = 0
    cluster.run(200)
    assert cluster.nodes["a-node"].notices.recent()[-1].state == "resolved"
    cluster.vanish("b-node", SILENT)
    assert [each.state for each in cluster.said] == ["firing", "event", "resolved"]


def test_another_class_another_line_and_a_much_nearer_end_are_each_said():
    cluster = ranks(1, 1, 1)

    def say(node, kind, words, group="Env", **more):
        state = "event" if kind == "capture" else "firing"
        notice = Notice(cluster.now, kind, words, state=state, group=group, **more)
        cluster.nodes[f"{node}-node"].notices.publish(notice)
        cluster.run(5)

    say("a", "RayProcessMemoryLeak", "slow", seconds_left=9000)
    say("b", "RayGroupMemoryLeak", "alike", seconds_left=7000)
    say("b", "RayProcessMemoryLeak", "other", group="Engine")
    say("c", "RayProcessMemoryLeak", "fast", seconds_left=200)
    say("a", "capture", "not found")
    say("b", "capture", "/b/env.py:7")
    say("c", "capture", "/c/env.py:7")
    said = ["a-node: slow", "b-node: other", "c-node: fast", "a-node: not found"]
    assert [each.text for each in cluster.said] == [
        f"On {s}" for s in (*said, "b-node: /b/env.py:7")
    ]


def test_a_warning_that_lost_its_culprit_before_its_end_still_ends_once():
    cluster = ranks(1, 1, 1)
    named = Notice(cluster.now, "RayProcessMemoryLeak", "grows", state="firing", group="Env")
    for notice in named, Notice(cluster.now, "RayMemoryRunningOut", "over", state="resolved"):
        for node in cluster.nodes.values():
            node.notices.publish(notice)
        cluster.run(5)
    assert [each.state for each in cluster.said] == ["firing", "resolved"]


def test_one_machine_says_all_that_its_exporter_says_in_the_same_words():
    cluster = Cluster()
    node = cluster.add("laptop")
    node.actor(20, 60 * GIB, growth=100 * MIB)
    node.journal.subscribe(lambda: cluster.job.update(HERE, node.journal.news(), 0))
    for second in range(0, 1200, 5):
        if second == 360:
            node.lose(20, "ray_oom_kill")
        node.sweep(5)
    assert {each.state for each in cluster.said} == {"firing", "event", "resolved"}
    assert cluster.said == node.notices.recent()
    cluster.job.update(HERE, node.journal.update(), 0)
    report, own = cluster.report(), node.journal.tally.report()
    assert (report.groups, report.peak_bytes) == (own.groups, own.peak_bytes)
    assert [(n.node_id, n.hostname, n.peak_bytes) for n in report.nodes] == [
        ("laptop-id", "laptop", own.peak_bytes)
    ]


@pytest.mark.parametrize(
    ("sizes", "ranked", "odd"),
    [
        ((10, 10, 21, 10), True, "2"),
        ((8, 20), True, "1"),
        ((10, 10, 21), False, ""),
        ((10, 10.4, 9.7, 10), True, None),
        ((13, 10, 10, 10), True, None),  # rank 0 with a little more
        ((0.3, 0.15, 0.15), True, None),
        ((20, 20, 5, 5), True, None),  # two kinds of work
        ((8, 20), False, None),
    ],
)
def test_a_rank_that_differs_from_its_peers_is_pointed_out_once(sizes, ranked, odd):
    cluster = ranks(*sizes, ranked=ranked)
    cluster.run(200)
    report = cluster.report()
    assert [each.rank for each in report.outliers] == [odd] * (odd is not None)
    assert [each.kind for each in cluster.said] == ["outlier"] * (odd is not None)
    assert ("stands out" in text(report)) == (odd is not None)


def test_a_rank_that_loads_first_or_saves_for_a_while_is_no_outlier():
    cluster = ranks(10, 1, 1)
    cluster.run(40)
    for pid, node in enumerate(cluster.nodes.values(), 20):
        node.readings.change(pid, anonymous=10 * GIB)
    for size in (10, 10, 10, 30) * 5:
        cluster.nodes["a-node"].readings.change(20, anonymous=size * GIB)
        cluster.run(20)
    assert (cluster.said, cluster.report().outliers) == ([], [])


def test_sizes_add_up_and_a_growth_is_the_fastest_nodes():
    cluster = ranks(10, 10, 10, growth=[MIB, 4 * MIB, MIB])
    cluster.run(150)
    report = cluster.report()
    (workers,) = report.groups
    assert (workers.processes, workers.nodes, workers.fastest_node) == (3, 3, "b-node")
    assert workers.peak_bytes == report.peak_bytes == sum(n.peak_bytes for n in report.nodes)
    assert report.judge(5 * MIB).outcome == "passed"
    report.gate = report.judge(2 * MIB)
    assert "--max-growth failed: Worker on b-node grew 240 MiB a minute" in text(report)
    assert text(report).startswith("train.py finished in 2 min on 3 nodes.")


@pytest.mark.parametrize(("growth", "outcome"), [(0, "too_short"), (4 * MIB, "growing")])
def test_an_unwatched_node_is_named_and_there_is_no_pass(growth, outcome):
    cluster = ranks(10, growth=[growth])
    for name in "old", "older":
        cluster.job.unwatched(f"{name}-id", name, "its Python is 3.9", cluster.now)
    cluster.run(150)
    report = cluster.report()
    report.gate = report.judge(MIB)
    assert report.gate.outcome == outcome
    assert [each.kind for each in cluster.said] == ["node_unwatched"]
    assert "old and older were not watched: its Python is 3.9." in text(report)
    assert [each.peak_bytes for each in report.unwatched] == [None, None]


def test_a_node_that_joined_late_and_is_loading_fails_no_gate():
    cluster = ranks(10)
    cluster.run(150)
    cluster.add("late").actor(30, GIB, growth=50 * MIB)
    cluster.run(60)
    assert cluster.report().judge(MIB).outcome != "growing"


def test_each_kind_of_node_gets_the_size_of_its_neediest_with_rays_share():
    cluster = ranks(10, 20)
    cluster.add("small", limit=16 * GIB).actor(30, 2 * GIB, "Env")
    cluster.run(120)
    report = cluster.report()
    sizes = [(each.kind, each.nodes, each.memory_bytes / GIB) for each in report.requests]
    assert sizes == [("worker node (now 100 GiB)", 2, 25), ("worker node (now 16.0 GiB)", 1, 2.75)]
    assert "102 MiB for Ray and its object store" in report.request.reasons[0]


@pytest.mark.parametrize("ahead", [(0, 0), (3600, 0), (0, -3600), (-40, 25)])
@pytest.mark.parametrize(("wait", "output"), [(0, ACTOR_DIED), (20, ""), (600, TIMED_OUT)])
def test_the_verdict_is_the_kill_and_not_the_crash_that_followed(wait, output, ahead):
    cluster = ranks(60, 10, growth=[200 * MIB], ahead=ahead)
    cluster.run(180)
    cluster.nodes["a-node"].lose(20, "ray_oom_kill")
    cluster.run(wait)
    cluster.nodes["b-node"].lose(21)
    cluster.run(5)
    death = cluster.fail(output)
    assert death.line.startswith("Host memory ran out on a-node")
    assert list(cluster.files) == [death.path]
    (said,) = (each for each in cluster.said if each.state == "event")
    assert said.details[-1] == f"Incident: {death.path}"
    assert abs(said.time - (cluster.now - wait)) < 6
    assert cluster.report(1).nodes[0].hostname == "a-node"


@pytest.mark.parametrize("ahead", [(0, 0), (500, 0), (0, -500)])
def test_of_two_crashes_the_first_is_the_verdict(ahead):
    cluster = ranks(10, 10, ahead=ahead)
    cluster.run(60)
    for name, pid in ("a-node", 20), ("b-node", 21):
        cluster.nodes[name].lose(pid)
        cluster.run(5)
    assert cluster.fail(ACTOR_DIED).line.startswith("A worker died on a-node")


def test_a_kill_that_the_job_survived_is_not_the_verdict():
    cluster = ranks(10, 10)
    cluster.nodes["a-node"].actor(30, 84 * GIB, "", role="task")
    cluster.run(60)
    cluster.nodes["a-node"].lose(30, "ray_oom_kill")
    cluster.run(100)
    cluster.nodes["b-node"].lose(21)
    cluster.run(5)
    assert cluster.fail(ACTOR_DIED).line.startswith("A worker died on b-node")


@pytest.mark.parametrize(
    ("size", "growth", "reason", "cause", "words"),
    [
        (10, 0, SILENT, "node_died", "died, with no resource shown at fault"),
        (10, 50, SILENT, "node_died", "died, with no resource shown at fault"),
        (88, 0, SILENT, "node_died", "a small peak could have filled it"),
        (70, 200, SILENT, "host_memory", "Worker (rank 1, pid 21, 93.4 GiB) had been growing"),
        (70, 200, "Terminated due to preemption", "node_died", "was preempted"),
        (70, 200, "Expected termination: received SIGTERM", "node_died", "was shut down"),
    ],
)
def test_a_node_that_vanishes_is_judged_by_its_last_figures(size, growth, reason, cause, words):
    cluster = ranks(10, size, growth=[0, growth * MIB], ahead=[0, -300])
    cluster.run(120)
    cluster.vanish("b-node", reason)
    cluster.nodes["a-node"].lose(20)
    cluster.run(5)
    death = cluster.fail(NODE_DIED)
    assert (death.cause, death.line[:11]) == (cause, "Node b-node") and words in death.line
    assert verdict_on(parse(cluster.files[death.path], "it")).text() == death.text
    assert [each.text for each in cluster.said if each.severity == "critical"][-1] == death.line
    report = cluster.report(1)
    assert (report.nodes[0].state, report.nodes[0].note) == ("dead", reason)
    assert report.nodes[0].peak_bytes >= size * GIB
    assert (report.request.memory_bytes > 200 * GIB) == (cause == "host_memory")


def test_a_node_that_died_long_before_a_bug_is_not_the_verdict():
    cluster = ranks(10, 10)
    cluster.run(60)
    cluster.vanish("b-node", SILENT)
    cluster.run(300)
    assert cluster.fail("Traceback (most recent call last):\nKeyError: 'loss'\n") is None


def test_nodes_that_share_a_host_name_stay_apart():
    cluster = ranks(10, 10)
    cluster.nodes["b-node"].name = "a-node"
    cluster.nodes["b-node"].sweep(5)
    cluster.nodes["b-node"].name = "b-node"
    cluster.job.update("x", cluster.nodes.pop("b-node").journal.update(), cluster.now)
    cluster.run(5)
    report = cluster.report()
    assert (report.peak_bytes, report.groups[0].nodes) == (20 * GIB, 2)


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"time": 1, "report": {}}'])
def test_a_broken_update_is_refused(content):
    with pytest.raises(ValueError):
        decode(content)


@pytest.mark.extended
def test_an_update_stays_small_and_its_repeat_says_nothing():
    cluster = ranks(10)
    node = cluster.nodes["a-node"]
    for pid in range(100, 108):
        node.actor(pid, 2 * GIB, f"Class{pid}")
        cluster.run(150)
        node.lose(pid, "ray_oom_kill")
    said, update = len(cluster.said), encode(node.journal.update())
    cluster.job.update("a-node", decode(update), cluster.now)
    assert len(update) < 200_000 and len(cluster.said) == said


def test_report_shows_the_nodes_and_compares_their_kinds(tmp_path, capsys):
    cluster = ranks(10, 20)
    cluster.run(120)
    cluster.vanish("a-node", SILENT)
    report = cluster.report()
    (now := tmp_path / "now").write_text(report_files.to_json(report))
    smaller = [replace(each, peak_bytes=5 * GIB) for each in report.nodes]
    (was := tmp_path / "was").write_text(report_files.to_json(replace(report, nodes=smaller)))
    assert {"node_id", "hostname", "peak_bytes"} <= json.loads(now.read_text())["nodes"][0].keys()
    assert (
        cli.main(["report", str(now)]) == cli.main(["report", str(now), f"--baseline={was}"]) == 0
    )
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "a-node 10.0 GiB 10.1 GiB 100 GiB dead" in rows
    assert "the fullest worker node 20.0 GiB 5.00 GiB +15.0 GiB" in rows


def test_status_and_top_of_the_submitter_show_the_nodes_and_not_the_laptop(monkeypatch, capsys):
    cluster = ranks(10, 65, 65, growth=[0, 40 * MIB, 45 * MIB])
    cluster.run(400)
    cluster.job.unwatched("old-id", "old", "its Python is 3.9", cluster.now)
    laptop = WatchedNode()
    laptop.actor(100, "Browser", GIB)
    laptop.watch().status.cluster = lambda _: cluster_status(cluster.job, cluster.now)
    status, console = laptop.report(), Console(width=140)
    shown = "\n".join(text_lines(console, node_view(status, console)))
    assert [each["name"] for each in status["cluster"]["nodes"]][::3] == ["c-node", "a-node"]
    assert (status["state"], shown.count("grows"), "Browser" in shown) == ("warning", 1, False)
    assert status["cluster"]["nodes"][-1]["used_bytes"] == pytest.approx(10.1 * GIB, rel=0.01)
    assert "The same on b-node." in shown and "unwatched: its Python is 3.9" in shown
    assert summarize(status).cells["NODE"] == "c-node (worst of 4)"
    monkeypatch.setattr(why, "_reports", lambda: [status])
    monkeypatch.setattr(why.target, "of_jobs", lambda _: [])  # Other tests may be running Ray.
    assert cli.main(["why"]) == 1 and "train.py runs on other machines" in capsys.readouterr().err


def test_before_any_node_has_reported_the_submitter_does_not_pass_for_the_job():
    cluster = ranks(1)
    (laptop := cluster.nodes["a-node"]).readings.raylets = []
    laptop.sweep(5)
    cluster.job.update(HERE, laptop.journal.update(), cluster.now)
    cluster.job.program = "submitted.py"
    report = cluster.report()
    assert (report.program, report.groups, report.request) == ("submitted.py", [], None)
    node = WatchedNode().watch()
    node.status.cluster = lambda _: cluster_status(cluster.job, cluster.now)
    assert summarize(node.report()).note == "No node has reported on submitted.py yet."


@pytest.mark.parametrize("error", ["KeyError: 'lr'\n", ""])
def test_a_kill_on_another_node_that_the_job_survived_does_not_explain_its_own_end(error):
    cluster = ranks(1, 1)
    cluster.run(20)
    cluster.nodes["b-node"].lose(21, "ray_oom_kill")
    cluster.run(60)
    notice = "(raylet) 1 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers"
    assert cluster.fail(f"{notice} crashed due to other reasons\n{error}") is None


def died(pid):
    return f"{ACTOR_DIED}\tclass_name: Worker\n\tactor_id: 3f2a\n\tpid: {pid}\n"


def with_driver():
    cluster = ranks(10, 10)
    cluster.nodes["a-node"].actor(30, GIB, "", role="driver")
    cluster.run(60)
    return cluster


NO_SPACE = "OSError: [Errno 28] No space left on device\n"
GPU_ERROR = (
    "ray.exceptions.RayTaskError(OutOfMemoryError): ray::Worker.step() (pid=21, ip=10.0.0.2)\n"
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
)
ERRORS = [("disk_full", NO_SPACE), ("gpu_oom", GPU_ERROR)]


@pytest.mark.parametrize("drivers_lag", [-5, 5, 100])
@pytest.mark.parametrize(("error", "output"), ERRORS, ids=["disk", "gpu"])
def test_an_error_is_of_the_node_that_had_it_and_not_of_the_driver_that_printed_it(
    error, output, drivers_lag
):
    cluster = with_driver()
    first, second = [("b-node", 21), ("a-node", 30)][:: 1 if drivers_lag > 0 else -1]
    for (name, pid), wait in (first, abs(drivers_lag)), (second, 5):
        cluster.nodes[name].log(error, pid)
        cluster.run(wait)
    assert " on b-node, in Worker" in cluster.fail(output).line
    assert cluster.report(1).nodes[0].hostname == "b-node"


@pytest.mark.parametrize(("error", "output"), ERRORS, ids=["disk", "gpu"])
def test_an_error_of_a_node_with_no_watcher_is_not_laid_on_the_drivers(error, output):
    cluster = with_driver()
    del cluster.nodes["b-node"]
    cluster.nodes["a-node"].log(error, 30)
    cluster.add("laptop").actor(40, GIB)
    cluster.run(5)
    cluster.nodes["laptop"]._events.append(EventReading(error, 1))  # It follows the job's log.
    cluster.run(5)
    death = cluster.fail(output)
    assert (death.event, death.parsed().hostname) == (error, "a-node")
    assert ("may have been on one of those" in death.line) == (error == "disk_full")
    assert "disk on a-node" not in death.text and "ran out on a-node" not in death.text


def test_an_error_that_another_node_survived_does_not_explain_a_crash():
    cluster = with_driver()
    cluster.nodes["b-node"].log("disk_full", 21)
    cluster.run(100)
    cluster.nodes["a-node"].lose(20)
    cluster.run(5)
    assert cluster.fail(NO_SPACE + died(20)).line.startswith("A worker died on a-node")


@pytest.mark.parametrize("is_the_node_lost", [False, True])
def test_a_task_killed_just_before_on_another_node_does_not_explain_a_death(is_the_node_lost):
    cluster = with_driver()
    cluster.nodes["a-node"].actor(31, 84 * GIB, "", role="task")
    cluster.run(10)
    cluster.nodes["a-node"].lose(31, "ray_oom_kill")
    if is_the_node_lost:
        cluster.vanish("b-node", "Terminated due to preemption")
    else:
        cluster.nodes["b-node"].lose(21)
    cluster.run(5)
    assert "b-node" in cluster.fail(NODE_DIED if is_the_node_lost else died(21)).line


def test_a_failure_just_after_a_restart_on_another_node_points_at_the_guard():
    cluster = with_driver()
    recorder = cluster.nodes["b-node"].recorder
    actor = next(p for p in recorder._recent[-1].memory_by_process if p.labels.role == "actor")
    recorder.record_restart(actor, "It leaked.")
    cluster.run(5)
    assert "a restart by the guard" in cluster.fail(died(21)).line


def test_the_node_with_the_leak_comes_before_a_fuller_one():
    cluster = ranks(70, 10, 40, growth=[0, 20 * MIB])
    cluster.run(200)
    assert [each.hostname for each in cluster.report().nodes] == ["b-node", "a-node", "c-node"]


@pytest.mark.parametrize(
    ("growth", "words", "is_announced"),
    [(0, "stopped answering, with no resource", False), (200, "most likely ran out", True)],
)
def test_a_silent_head_gets_a_verdict_that_is_not_certain(growth, words, is_announced):
    cluster = ranks(70, 10, growth=[growth * MIB, 0])
    cluster.run(120)
    assert cluster.job.silent_head(cluster.now) is None  # It ran none of the job.
    cluster.job._watchers["a-node"].node.is_head = True
    death = cluster.job.silent_head(cluster.now)
    assert death.line.startswith("Node a-node stopped answering") and words in death.line
    assert "only the connection" in verdict_on(parse(cluster.files[death.path], "it")).text()
    assert (death.line in [each.text for each in cluster.said]) == is_announced
    assert {each.state for each in cluster.report(None).nodes} == {"watched"}


def test_a_node_that_lost_its_watcher_gets_no_size():
    cluster = ranks(10)
    cluster.add("small", limit=16 * GIB).actor(30, 2 * GIB, "Env")
    cluster.run(120)
    assert len(cluster.report().requests) == 2
    cluster.job.unwatched("small-id", "small", "its watcher stopped answering", cluster.now)
    assert [each.memory_bytes > 10 * GIB for each in cluster.report().requests] == [True]
