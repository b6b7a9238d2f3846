"""Who is sampled and when, on a made-up `/proc` whose files are rewritten in place."""

import shutil
import threading
from types import SimpleNamespace

import pytest

from harness.clock import FakeClock
from harness.exporter import MIB
from ray_memory_exporter.attribution.calls import Calls
from ray_memory_exporter.collect.calls.followed_worker import ChildSize, FollowedWorker
from ray_memory_exporter.collect.calls.watch import CallWatch
from ray_memory_exporter.model.readings import CallReading, Process, Worker
from ray_memory_exporter.model.snapshot import Event, Identity, ProcessLabels
from ray_memory_exporter.sources.process_table import FORKED_WITHOUT_EXEC

RAYLET = 10


class Node:
    others = 0  # MiB that no worker holds

    def __init__(self, folder, workers):
        self.folder, self.clock, self.sizes, self.extremes = folder, FakeClock(), {}, []
        settings = SimpleNamespace(procfs=str(folder), collectors=["processes"], job=None)
        note_extreme = lambda: self.extremes.append(sum(self.sizes.values()))  # noqa: E731
        system = SimpleNamespace(segments=dict, uptime=self.clock.monotonic)
        self.watch = CallWatch(settings, system, self.clock, note_extreme)
        self.watch._run = lambda: None  # The test takes the steps.
        self.watch.start()
        for pid in range(100, 100 + workers):
            (folder / f"{pid}/task/{pid}").mkdir(parents=True)
            self.set(pid, 100)
        self.sweep()

    def set(self, pid, mebibytes, method=""):
        self.sizes[pid], title = mebibytes, f"ray::Env.{method}".rstrip(".")
        (self.folder / f"{pid}/statm").write_text(f"999999 {mebibytes * 256} 0 0 0 0 0\n")
        (self.folder / f"{pid}/cmdline").write_text(title)
        (self.folder / f"{pid}/task/{pid}/comm").write_text(title[:15] + "\n")
        held = (self.others + sum(self.sizes.values())) << 10
        (self.folder / "meminfo").write_text(f"AnonPages: {held} kB\nShmem: 0 kB\n")

    def kill(self, pid):
        for name in "statm", "cmdline":
            (self.folder / f"{pid}/{name}").write_text("")
        shutil.rmtree(self.folder / str(pid))
        del self.sizes[pid]

    def wait(self, seconds):
        until, steps = self.clock.monotonic() + seconds, 0
        while self.clock.monotonic() < until:
            self.clock.advance(self.watch.step())
            steps += 1
        return steps

    def sweep(self):
        processes = {
            pid: Process((pid, 1.0), RAYLET, "ray::Env", size * MIB, pid)
            for pid, size in self.sizes.items()
        }
        workers = {(pid, 1.0): Worker("", "actor", pid, (RAYLET, 0.0)) for pid in processes}
        calls = self.watch.read(processes, workers, [RAYLET], {}, {})
        assert self.watch.problem is None
        return calls


def test_a_quiet_node_reads_no_worker_and_still_sees_the_first_brief_spike(tmp_path, monkeypatch):
    node, sampled = Node(tmp_path, 50), []
    sample = FollowedWorker.sample
    for _ in range(7):  # Each worker is searched once for an agent.
        node.sweep()
    monkeypatch.setattr(FollowedWorker, "sample", lambda *a: sampled.append(a) or sample(*a))
    assert node.wait(600) < 6 * 600
    assert (node.sweep(), sampled) == ([], [])
    node.set(137, 180, "save")
    node.wait(0.2)
    node.set(137, 100)
    node.wait(1)
    assert [(c.process[0], c.method, c.rise, c.kept) for c in node.sweep()] == [
        (137, "save", 80 * MIB, 0)
    ]
    assert 50 * 100 + 80 in node.extremes


def test_a_spike_is_seen_after_other_programs_have_used_up_the_search(tmp_path):
    node = Node(tmp_path, 4)
    node.watch._movers._searching.spend(1)
    node.others = 500
    node.set(100, 100)
    node.wait(5)
    node.set(102, 170, "save")
    node.wait(0.3)
    assert [(call.method, call.rise) for call in node.sweep()] == [("save", 70 * MIB)]


def test_a_sweep_in_the_middle_of_a_climb_does_not_hide_it(tmp_path):
    node = Node(tmp_path, 2)
    node.wait(1)
    node.set(100, 300, "save")
    node.sweep()
    node.wait(0.2)
    assert [(call.ended, call.rise) for call in node.sweep()] == [(None, 200 * MIB)]


@pytest.mark.parametrize(("together", "joint"), [(True, 150), (False, None)])
def test_ranks_count_together_only_if_they_rise_together(tmp_path, together, joint):
    node = Node(tmp_path, 2)
    node.set(100, 200, "sync")
    node.wait(0.5)
    if not together:
        node.set(100, 100)
        node.wait(0.5)
    node.set(101, 150, "sync")
    node.wait(0.5)
    assert [c.joint_rise / MIB for c in node.sweep()] == ([joint] * 2 if joint else [100, 50])


def test_a_call_that_a_death_cuts_short_comes_once_more(tmp_path):
    node = Node(tmp_path, 2)
    node.set(100, 400, "save")
    node.wait(0.5)
    (running,) = node.sweep()
    node.kill(100)
    node.wait(0.5)
    assert node.sweep() == [running]
    assert node.sweep() == []


def test_a_title_that_hangs_blinds_no_other_worker(tmp_path, monkeypatch):
    node, has_hung, release = Node(tmp_path, 2), threading.Event(), threading.Event()
    read = FollowedWorker.read_title

    def read_or_hang(worker, now):
        if worker.key[0] == 100:
            has_hung.set()
            release.wait()
        return read(worker, now)

    monkeypatch.setattr(FollowedWorker, "read_title", read_or_hang)
    node.set(100, 200, "save")
    stuck = threading.Thread(target=node.watch.step)
    stuck.start()
    has_hung.wait()
    node.clock.advance(3)
    node.sweep()
    node.wait(0.2)
    node.set(101, 150, "step")
    node.wait(0.5)
    assert [(call.method, call.rise) for call in node.sweep()] == [("step", 50 * MIB)]
    release.set()
    stuck.join()


ACTOR = Identity((100, 1.0), ProcessLabels("host", "session", "actor", "Env", "node", "100", "id"))


def reading(method, mebibytes, ended=1.0):
    return CallReading(ACTOR.key, method, 0.0, ended, 0, mebibytes * MIB, 0, 0)


def test_a_call_cut_short_is_there_when_its_death_is_reported():
    calls = Calls()
    calls.label([], [ACTOR], [], 0)
    (cut_short,) = calls.label([reading("save", 1, None)], [], [], 1)
    assert calls.label([], [], [], 2) == []
    assert calls.label([], [], [Event(3, "host", "ray_oom_kill", 1, pids=(7,))], 3) == []
    assert calls.label([], [], [Event(4, "host", "ray_oom_kill", 1, pids=(100,))], 4) == [cut_short]


@pytest.mark.parametrize(("seconds", "is_its_death"), [(2, True), (40, False)])
def test_a_call_cut_short_is_not_brought_back_by_a_later_kernel_kill(seconds, is_its_death):
    calls = Calls()
    calls.label([], [ACTOR], [], 0)
    calls.label([reading("save", 1, None)], [], [], 1)
    kill = Event(seconds, "host", "kernel_oom_kill", 1)
    assert bool(calls.label([], [], [kill], seconds)) == is_its_death


def test_a_methods_rise_is_the_largest_among_its_recent_calls():
    calls, shown = Calls(), []
    for now, sizes in (0, [300]), (60, [100]), (9000, []), (9001, [50]):
        calls.label([reading("save", size) for size in sizes], [ACTOR], [], now)
        (usage,) = calls.methods([ACTOR.group])
        shown.append((usage.calls, usage.rise / MIB))
    assert shown == [(1, 300), (2, 300), (2, 300), (3, 50)]
    assert calls.methods([]) == []


def test_among_endless_names_the_largest_keep_their_series():
    calls = Calls()
    for now in range(20):
        calls.label([reading(f"task{now}-{n}", now % 7 + n) for n in range(100)], [ACTOR], [], now)
        usages = calls.methods([ACTOR.group])
    assert len(usages) == 32
    assert usages[0].rise == 105 * MIB


def test_sampling_rests_on_a_quiet_node_until_a_spike_has_come_and_gone(tmp_path):
    node = Node(tmp_path, 3)

    def tick(allocated, seconds=1):
        (tmp_path / "vmstat").write_text(f"a 1\npgalloc_dma 7\npgalloc_normal {allocated * 256}\n")
        node.clock.advance(seconds)
        node.watch.tick()
        return node.watch.is_resting

    assert [tick(allocated) for allocated in (1000, 1020, 1040, 1140)] == [True] * 3 + [False]
    assert not tick(1140, seconds=590)
    node.set(101, 180, "save")
    node.wait(1)
    assert not tick(1220, seconds=590)
    assert tick(9000, seconds=20)


def test_sampling_never_rests_where_the_kernel_does_not_count_allocations(tmp_path):
    node = Node(tmp_path, 3)
    node.watch.tick()
    assert not node.watch.is_resting


def test_workers_that_end_before_they_are_searched_for_an_agent_are_forgotten(tmp_path):
    node = Node(tmp_path, 0)
    for first in range(100, 700, 30):
        for pid in list(node.sizes):
            node.kill(pid)
        for pid in range(first, first + 30):
            (tmp_path / f"{pid}/task/{pid}").mkdir(parents=True)
            node.set(pid, 100)
        node.sweep()
    assert len(node.watch._movers._unsearched) <= 30


def test_a_spike_is_seen_while_other_programs_give_back_about_as_much(tmp_path):
    node = Node(tmp_path, 4)
    node.others = 500
    node.set(100, 100)
    node.wait(1)
    node.others -= 60
    node.set(102, 170, "save")
    node.wait(0.3)
    node.others += 60
    node.set(102, 100)
    node.wait(0.3)
    assert [(call.method, call.rise) for call in node.sweep()] == [("save", 70 * MIB)]


def test_a_spike_is_seen_that_takes_just_what_another_workers_gave_back(tmp_path):
    node = Node(tmp_path, 4)
    node.set(100, 170, "save")
    node.wait(0.6)
    node.set(100, 100)
    node.set(101, 170, "save")
    node.wait(0.3)
    node.set(101, 100)
    node.wait(0.3)
    assert sorted((call.process[0], call.rise) for call in node.sweep()) == [
        (100, 70 * MIB),
        (101, 70 * MIB),
    ]


def fork(node, parent, pid, mebibytes, has_run_a_program=False):
    """Makes or resizes a child that no sweep has seen."""
    (node.folder / str(pid)).mkdir(exist_ok=True)
    flags = 0 if has_run_a_program else FORKED_WITHOUT_EXEC
    stat = ["S", parent, 0, 0, 0, 0, flags, *[0] * 12, 100, 0]
    (node.folder / f"{pid}/stat").write_text(f"{pid} (child) {' '.join(map(str, stat))}\n")
    (node.folder / f"{pid}/statm").write_text(f"999999 {mebibytes * 256} 0 0 0 0 0\n")
    (node.folder / f"{parent}/task/{parent}/children").write_text(f"{pid} ")


@pytest.mark.parametrize(("runs_a_program", "size"), [(False, 180), (True, 80)])
def test_a_brief_child_is_seen_after_other_programs_have_used_up_the_search(
    tmp_path, runs_a_program, size
):
    node = Node(tmp_path, 4)
    node.watch._movers._searching.spend(1)
    for child, has_run_a_program in (100, False), (100, False), (size, runs_a_program):
        fork(node, 102, 900, child, has_run_a_program)
        node.others += 80
        node.set(102, 100, "save")
        node.wait(0.2)
    assert [(call.method, call.rise) for call in node.sweep()] == [("save", 80 * MIB)]


@pytest.mark.parametrize(("seconds_before", "rise"), [(0.17, 140), (1, 20)])
def test_a_fork_may_be_a_sample_older_than_the_title_of_its_call(tmp_path, seconds_before, rise):
    node = Node(tmp_path, 1)
    node.set(100, 120, "save")
    node.wait(0.2)
    worker, (call,) = node.watch._movers.sampled[100], node.sweep()
    fork(node, 100, 900, 120)
    worker.adopt(900, ChildSize(120 * MIB, 120 * MIB))
    (span,) = worker.log.running.values()
    worker.see_overlap(node.clock.monotonic(), 900, span.began - seconds_before, overlap=0)
    node.wait(1.2)
    assert (call.rise, node.sweep()[0].rise) == (20 * MIB, rise * MIB)
