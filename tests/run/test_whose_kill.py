"""Which kills `run` takes for its job's, from readings through to the messages."""

from dataclasses import replace

import pytest

from harness.clock import FakeClock
from harness.made_up_node import GIB, RAYLET, Node
from ray_memory_exporter.deaths.recorder import Recorder
from ray_memory_exporter.history.levels import levels
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.readings import EventReading, JobReading, KilledWorker, ScopeReading
from ray_memory_exporter.notices.deaths import DeathWatch
from ray_memory_exporter.notices.levels import largest_holders
from tests.deaths.scenes import finish

DRIVER, ENV, STRANGER = 20, 21, 30
KERNEL_KILL = EventReading("kernel_oom_kill", 1, "host")


def rays_kill(pid, size):
    killed = (KilledWorker(pid, "", size),)
    return EventReading("ray_oom_kill", 1, "host", "s", node_id="n", pids=(pid,), killed=killed)


class Run:
    def __init__(self, limit=None, has_joined=False):
        self.node, self.said, self.more_scopes = Node(), [], []
        self._limit, self._outside = limit, {STRANGER, RAYLET} if has_joined else {STRANGER}
        self.node.worker(DRIVER, GIB, role="driver", parent=1)
        self.node.worker(ENV, GIB // 4)
        self.node.start(STRANGER, 1, GIB, "other.py")
        self._history, self._clock, deaths = History(), FakeClock(), DeathWatch(10)
        self._clock.now = lambda: self.node.now + 1e9
        self.recorder = Recorder(self._history.past, lambda name, _: name, True, self._clock)
        self.recorder.subscribe(lambda each: self.said.extend(n.text for n in deaths.hear(each)))
        self._used = []

    def sweep(self, *events, seconds=1):
        node = self.node
        self._used.append(sum(each.anonymous for each in node.processes.values()))
        host = ScopeReading("host", self._used[-1], max(self._used[-30:]), 100 * GIB)
        node.scopes = [host, *self.more_scopes]
        own = {each.key for each in node.processes.values() if each.pid not in self._outside}
        drivers = [each for each in node.workers.values() if each.role == "driver"]
        job = JobReading("train.py", self._limit, own, drivers, {"s"})
        self._clock.advance(seconds)
        snapshot = node.snapshot(seconds, job=job, events=events)
        self._history.record(snapshot.time, levels(snapshot), snapshot.new_events)
        self.recorder.observe(snapshot)
        self.snapshot = snapshot

    def leak(self, pid, seconds=1):
        for gibibytes in range(30, 93):
            self.node.change(pid, anonymous=gibibytes * GIB)
            self.sweep(seconds=seconds)
        return self

    def verdict(self):
        return finish(self.recorder, -9, DRIVER, b"").verdict


@pytest.mark.parametrize("seconds", [1, 6])
@pytest.mark.parametrize("sweeps_to_free", [0, 2, 9])
@pytest.mark.parametrize("counter_is_early", [False, True])
def test_the_kernels_kill_of_a_driver_that_is_slow_to_go(seconds, sweeps_to_free, counter_is_early):
    run = Run().leak(DRIVER, seconds)
    if counter_is_early:
        run.sweep(KERNEL_KILL, seconds=seconds)
    run.node.change(DRIVER, anonymous=0)
    run.sweep(*[KERNEL_KILL] * (not counter_is_early), seconds=seconds)
    for _ in range(sweeps_to_free):
        run.sweep()
    run.node.end(DRIVER)
    run.sweep()
    assert (run.verdict().death.cause, run.verdict().death.culprit.pid) == ("host_memory", DRIVER)


def test_the_kernel_finishes_what_ray_began():
    run = Run().leak(DRIVER)
    run.node.end(ENV)
    run.sweep(rays_kill(ENV, GIB // 4))
    for _ in range(20):
        run.sweep()
    run.node.end(DRIVER)
    run.sweep(KERNEL_KILL)
    assert f"the kernel then killed python (pid {DRIVER}" in run.verdict().line
    assert run.said[1:] == [f"Update: {run.verdict().line}"]


def test_rays_kill_counts_although_its_raylet_has_stopped_before_the_log_is_read():
    run = Run().leak(ENV)
    for pid in (ENV, DRIVER, RAYLET):
        run.node.end(pid)
    run.node.raylets = []
    run.sweep(rays_kill(ENV, 92 * GIB))
    assert f"Ray killed Env (pid {ENV}" in finish(run.recorder, 1, DRIVER, b"").verdict.line


def test_a_raylet_that_is_lost_after_a_kill_is_told():
    run = Run().leak(ENV)
    run.node.end(ENV)
    run.sweep(rays_kill(ENV, 92 * GIB))
    run.node.raylets = [replace(run.node.raylets[0], up=False)]
    run.sweep(seconds=20)
    assert ["raylet was lost" in text for text in run.said] == [False, True]


@pytest.mark.parametrize(("scope", "ended"), [("host", ENV), ("pod:other", DRIVER)])
def test_a_neighbours_kill_is_not_the_jobs(scope, ended):
    run = Run()
    run.more_scopes = [ScopeReading("pod:other", GIB, GIB, GIB, "/kubepods/other")]
    run.sweep()
    run.node.end(ended)
    run.sweep(replace(KERNEL_KILL, scope=scope))
    assert not run.said


@pytest.mark.parametrize("limit", [None, 64 * GIB, 117 * GIB, 500 * GIB])
@pytest.mark.parametrize("leaker", [STRANGER, DRIVER, ENV])
def test_the_memory_limit_does_not_change_who_is_blamed(limit, leaker):
    run = Run(limit).leak(leaker)
    run.node.end(ENV)
    run.sweep(rays_kill(ENV, GIB // 4))
    verdict = finish(run.recorder, 1, DRIVER, b"").verdict
    assert verdict.death.culprit.pid == leaker
    assert " in job" not in verdict.headline and "of 100 GiB (9" in verdict.headline
    assert f"(pid {leaker}, 92.0 GiB)" in dict(verdict.facts)["Largest"]
    assert [(each.pid, each.name) for each in verdict.death.victims] == [(ENV, "Env")]


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_task_that_no_sweep_saw_is_the_jobs_unless_the_cluster_is_shared(is_shared):
    run = Run(has_joined=True)
    if is_shared:
        run.node.end(STRANGER)
        theirs = run.node.worker(STRANGER, GIB)
        run.node.workers[run.node.processes[STRANGER].key] = theirs._replace(job="02000000")
    run.sweep()
    run.sweep(rays_kill(77, 90 * GIB))
    assert bool(run.said) != is_shared


def test_the_nodes_largest_process_can_be_inside_the_job():
    snapshot = Run(limit=117 * GIB).leak(ENV).snapshot
    assert next(largest_holders(levels(snapshot)[0], snapshot)).name.startswith(f"Env (pid {ENV}")


def test_a_kill_in_a_half_empty_container_on_a_full_node_is_the_nodes():
    run = Run()
    run.more_scopes = [ScopeReading("pod:a", 2 * GIB, 2 * GIB, 50 * GIB, "/kubepods/a")]
    run.node.raylets = [replace(run.node.raylets[0], scope="pod:a")]
    run.leak(STRANGER).node.end(ENV)
    run.sweep(replace(KERNEL_KILL, scope="pod:a"))
    assert f"other.py (pid {STRANGER}, 92.0 GiB) had been growing" in run.said[0]
    assert f"Env (pid {ENV}, 256 MiB) vanished" in run.said[0]


def test_the_kernels_kill_at_a_limit_that_only_the_user_knows_is_in_the_job():
    run = Run(limit=40 * GIB)
    for gibibytes in range(1, 39):
        run.node.change(DRIVER, anonymous=gibibytes * GIB)
        run.sweep()
    run.node.end(DRIVER)
    run.sweep(KERNEL_KILL)
    assert " in the job on " in run.verdict().headline


def test_a_kill_before_the_first_sweep_is_the_jobs_if_nothing_of_it_is_left():
    run = Run()
    run.node.processes.clear()
    run.node.workers.clear()
    run.sweep(KERNEL_KILL)
    assert "kernel" in run.verdict().line
