"""Following a job on a made-up cluster that misbehaves. test_cluster.py has a real one."""

import http.server
import json
import os
import signal
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest

from ray_memory_exporter.agent import carry
from ray_memory_exporter.agent.plan import Plan, ThisNode, node_state, outbox_name, place
from ray_memory_exporter.run.cluster.dashboard import Dashboard
from ray_memory_exporter.run.cluster.followers import SubmittedFollower
from ray_memory_exporter.run.cluster.lead import (
    INDEX,
    LOST_SECONDS,
    STALLED_SECONDS,
    Lead,
    _is_running,
)
from ray_memory_exporter.run.cluster.outbox import OutboxReader, read_from
from ray_memory_exporter.run.report import VERSION, Report
from ray_memory_exporter.run.whole_job import WholeJob

PLAN = Plan("id", "train.py", "gcs://_ray_pkg_1.zip", "", True, "", 0, 0)


@pytest.fixture
def job():
    return WholeJob(Report(VERSION, []), lambda name, _: name)


@pytest.fixture
def ray():
    """A dashboard that gives `answers`, a status and a body for each path."""
    answers = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers.get(self.path.partition("?")[0], (404, ""))
            self.send_response(status)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        way = {"url": f"http://127.0.0.1:{server.server_port}", "headers": {}, "proxies": {}}
        yield SimpleNamespace(answers=answers, dashboard=Dashboard(way, "mine", PLAN.id))
        server.shutdown()


def follow_to_the_end(ray, job, record, node_state="ALIVE", is_own=True):
    node = {"state": node_state, "node_name": "far"}
    ray.answers["/api/jobs/mine"] = 200, record | {"driver_node_id": "far-id"}
    ray.answers["/api/v0/nodes"] = 200, {"data": {"result": {"result": [node]}}}
    follower = SubmittedFollower(ray.dashboard, PLAN.id, job, is_own)
    assert follower._step()
    return follower


def states(job):
    return [(each.node.state, each.node.note) for each in job.nodes_now()]


@pytest.mark.parametrize("answer", [(401, ""), (302, ""), (500, ""), (200, "<p>Log in")])
def test_a_refusal_is_not_taken_for_the_jobs_end(ray, job, answer):
    follower = SubmittedFollower(ray.dashboard, PLAN.id, job, True)
    ray.answers["/api/jobs/mine"] = answer
    with pytest.raises(OSError):
        follower.has_ended()
    ray.answers["/api/jobs/mine"] = 200, {"status": "RUNNING"}
    assert not follower.has_ended()
    del ray.answers["/api/jobs/mine"]
    assert follower.has_ended()


def test_a_job_whose_figures_are_gone_is_known_at_once_and_keeps_its_times(ray, job):
    record = {"status": "STOPPED", "start_time": 5000, "end_time": 9000}
    follower = follow_to_the_end(ray, job, record, is_own=False)
    assert follower.end == (5, 9, -signal.SIGTERM, True, b"")
    assert "another `run` has fetched" in follower.unseen


def test_a_job_has_failed_once_its_drivers_node_is_dead(ray, job):
    assert follow_to_the_end(ray, job, {"status": "RUNNING"}, "DEAD").end.status == 1
    assert states(job) == [("dead", "it died")]


def test_a_node_that_left_after_the_jobs_end_is_not_its_cause(ray, job):
    follower = follow_to_the_end(ray, job, {"status": "FAILED", "driver_exit_code": 1}, "DEAD")
    assert not states(job) and "had left the cluster" in follower.unseen


@pytest.mark.parametrize(
    ("silent", "why"),
    [("node", "its watcher"), ("lead", "the courier on the driver's node")],
)
def test_a_lost_courier_is_said_while_the_job_runs(tmp_path, job, silent, why):
    keys = {PLAN.key("state", "far"): node_state("far-id", "far", "watched", beat=1)}
    gcs = SimpleNamespace(internal_kv_keys=lambda *_: keys, internal_kv_multi_get=lambda *_: keys)
    lead = Lead(gcs, PLAN, ThisNode("", "", "", "", 0, False, str(tmp_path)))
    reader = OutboxReader(read_from(tmp_path), PLAN.id, job)
    lead._gather()
    lead._write_index(is_last=False)
    reader.poll()
    assert not states(job)
    if silent == "node":
        lead._heard_at["far"] -= STALLED_SECONDS + 1
        lead._write_index(is_last=False)
    else:
        reader.moved_at -= STALLED_SECONDS + 1
    reader.poll()
    assert states(job) == [("unwatched", f"{why} stopped answering")]


def test_a_worker_leaves_no_folder_after_its_nodes_watcher_has_ended(tmp_path):
    gcs = SimpleNamespace(internal_kv_exists=lambda key, *_: key == PLAN.key("state", place()))
    assert not carry._claim_node(gcs, PLAN, ThisNode("", "", "", str(tmp_path), 0, False), "01")
    assert not list(tmp_path.iterdir())


def test_a_killed_run_that_nobody_reaps_counts_as_gone():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        assert _is_running(process.pid)
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert not _is_running(process.pid)


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_job_ends_with_its_supervisor_whatever_its_record_says(tmp_path, monkeypatch, platform):
    monkeypatch.setattr("sys.platform", platform)
    gcs = SimpleNamespace(internal_kv_get=lambda *_: json.dumps({"status": "RUNNING"}))
    here = ThisNode("", "", "", "", 0, False, str(tmp_path))
    lives, is_gone = (
        Lead(gcs, PLAN._replace(submission="mine"), here._replace(job_supervisor=pid))
        for pid in (os.getpid(), 2**22 + 1)
    )
    assert is_gone._look_for_the_end() is None  # Ray has time to say how it ended.
    for lead in lives, is_gone:
        lead._supervisor_seen_at -= LOST_SECONDS + 1
    assert (lives._look_for_the_end(), is_gone._look_for_the_end()["status"]) == (None, 1)


def test_figures_that_nobody_fetched_are_removed_after_a_week(tmp_path):
    for name, days in ("old", 8), ("new", 6):
        (outbox := tmp_path / "logs" / outbox_name(name)).mkdir(parents=True)
        (outbox / INDEX).touch()
        os.utime(outbox / INDEX, (0, time.time() - days * 86400))
    Lead(None, PLAN, ThisNode("", "", "", str(tmp_path), 0, False))._remove_old_outboxes()
    assert os.listdir(tmp_path / "logs") == [outbox_name("new")]
