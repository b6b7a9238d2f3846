"""A leak warning starts one capture of a real process. The node around it is made up."""

import logging
from dataclasses import replace

import pytest

from harness.agent_jobs import job, prompt
from harness.guarded_node import identity
from harness.made_up_node import GIB, Node
from harness.sandbox import wait_for
from ray_memory_exporter.forecast.outlook import EarlyWarning, Exhaustion, Growth, Outlook
from ray_memory_exporter.history.levels import Resource, Subject, memory_of
from ray_memory_exporter.monitor import Moment
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.condition import notice_of
from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.why.agent_client import AgentClient
from ray_memory_exporter.why.automatic import AutomaticCaptures, _process_named, is_near_a_kill

LEAK = """
import gc, sys, threading, time
kept = []
def leak():
    while True:
        kept.append(b'x' * (200_000 + len(kept)))
        time.sleep(0.02)
threading.Thread(target=leak, daemon=True).start()
gc.disable()
print(gc.get_stats()[2]['collections'])
while True:
    print(eval(input()))
"""


def moment_of(key, room=10 * GIB, seconds_left=600):
    node = Node()
    node.worker(key[0], GIB)
    snapshot = node.snapshot()
    (env,) = (each for each in snapshot.memory_by_process if each.labels.group == "Env")
    env, scope, end = env._replace(key=key), snapshot.scopes[0], snapshot.time + seconds_left
    scopes = [replace(scope, used=scope.kill_threshold - room)]
    outlook = Outlook(snapshot.time, exhaustion={memory_of("host"): Exhaustion(end, end, end, 1)})
    return env, Moment(replace(snapshot, scopes=scopes, memory_by_process={env: GIB}), outlook)


class Watched:
    def __init__(self, process, seconds):
        self.process, self.board, self.attached = process, NoticeBoard(), []
        self.env, self.moment = moment_of(Procfs().processes()[process.pid].key)
        self.captures = AutomaticCaptures(
            lambda: self.moment,
            self.board,
            lambda *pair: self.attached.append(pair),
            "/proc",
            seconds,
        )
        self.captures.start()

    def warn(self, kind="RayProcessMemoryLeak", about=None):
        self.board.publish(notice_of(self.moment.snapshot, kind, "", about=about or self.env))


@pytest.fixture
def watched(tmp_path, request, caplog):
    caplog.set_level(logging.INFO)
    with job(tmp_path, LEAK) as process:
        watched = Watched(process, getattr(request, "param", 3))
        yield watched
        watched.captures.stop()


def test_a_groups_warning_gets_one_follow_up_and_no_collection(watched):
    watched.warn("RayMemoryHigh")
    watched.warn("RayGroupMemoryLeak", watched.env.group)
    wait_for(lambda: len(watched.board.recent()) == 3, "the follow-up")
    notice, pid = watched.board.recent()[-1], watched.process.pid
    assert (notice.kind, notice.group, notice.pid) == ("capture", "Env", pid)
    assert notice.text.startswith(f"Env (pid {pid}) grew ")
    assert notice.details[1].startswith("Held by   __main__.kept (list, ")
    assert notice.details[2] == "Made at   job.py:6 in leak"
    ((process, capture),) = watched.attached
    assert (process, capture["kind"], capture["sites"][0]["line"]) == (watched.env, "retained", 6)
    full_collections = prompt(watched.process, "gc.get_stats()[2]['collections']")
    assert full_collections == watched.process.first_line


@pytest.mark.parametrize("watched", [600], indirect=True)
@pytest.mark.extended
def test_it_gives_way_to_a_person_and_ends_near_the_kill_threshold(watched, caplog):
    has_begun = "sys.modules['_ray_memory_agent.conversation']._turn.look is not None"
    watched.warn()
    wait_for(lambda: prompt(watched.process, has_begun) == "True", "the capture to begin")
    with AgentClient(watched.process.pid, 60) as agent:
        wait_for(lambda: not agent.ask("begin")["is_busy"], "the capture to give way")
        watched.moment = moment_of(watched.env.key, room=1 << 20)[1]
        wait_for(lambda: "too near the kill threshold" in caplog.text, "it to give up")
    assert not watched.attached


@pytest.mark.parametrize(
    ("room", "seconds_left", "is_near"), [(10, 600, False), (1, 600, True), (10, 10, True)]
)
def test_near_a_kill_means_little_room_or_little_time(room, seconds_left, is_near):
    assert is_near_a_kill(*moment_of((1000, 1.0), room * GIB, seconds_left)) == is_near


@pytest.mark.parametrize(
    ("alert", "scope", "resources"),
    [
        ("RayMemoryRunningOut", "pod-b", [memory_of("pod-a"), memory_of("pod-b")]),
        ("RayGpuMemoryRunningOut", "", [Resource("gpu", (gpu, gpu)) for gpu in "01"]),
    ],
)
def test_a_second_warning_that_blames_nobody_has_its_own_suspect_captured(alert, scope, resources):
    suspects, (snapshot, _) = [identity(1, "Env"), identity(2, "Learner")], moment_of((9, 1.0))[1]
    warnings = [
        EarlyWarning(alert, Subject(resource), began, Growth(1, 0, 1), 0, suspect)
        for began, (resource, suspect) in enumerate(zip(resources, suspects, strict=True))
    ]
    moment = Moment(snapshot, Outlook(0, warnings=warnings))
    assert _process_named(notice_of(snapshot, alert, "", scope=scope), moment) == suspects[1]
