"""Whether a kill was a peak, a load or a leak, and in which call."""

import json
import lzma
import re
from collections import Counter
from pathlib import Path

import pytest

from ray_memory_exporter.deaths.incident_file import MAX_BYTES
from ray_memory_exporter.model.snapshot import Call, Change
from tests.deaths.scenes import GIB, START, Scene, event, process, told

BYSTANDER = 99


class Job:
    """Ranks of `Worker` have the pids from 10 on. Sizes are GiB, and it is read each second."""

    def __init__(self, ranks=2, size=4, has_agent=True):
        self.scene, self._has_agent = Scene(), has_agent
        self.sizes = {10 + rank: size for rank in range(ranks)} | {BYSTANDER: 0.1}
        self._called, self._running, self._ended = set(), [], []

    def _process(self, pid, size=0):
        if pid >= 50:
            return process(pid, "Reward" if pid == BYSTANDER else "Env", size * GIB)
        return process(pid, "Worker", size * GIB, rank=str(pid - 10))

    def _call(self, pid, method, began, level, rise, kept, joint, ended=None):
        is_first = method == "__init__" or (self._has_agent and (pid, method) not in self._called)
        change = Change(*(int(each * GIB) for each in (level, rise, kept, joint)))
        beside = tuple({m for p, m, *_ in self._running if p == pid} - {method})
        who = self._process(pid).identity
        return Call(who, method, began, ended, change, is_first=is_first, overlaps=beside)

    def _step(self, *events, dead=()):
        held = Counter()
        for pid, _, _, _, _, kept, _ in self._running:
            held[pid] = max(held[pid], kept)
        alive = [self._process(p, s + held[p]) for p, s in self.sizes.items() if p not in dead]
        calls, self._ended = [*self._ended, *(self._call(*c) for c in self._running)], []
        self.scene.step(alive, *events, calls=calls)

    def wait(self, seconds):
        for _ in range(seconds):
            self._step()

    def begin(self, method, rises, seconds=3, beside=()):
        """`rises` is by pid. Each is reached evenly, and `beside` began a second before."""
        began, joint = self.scene.now, sum(rises.values())
        for second in range(1, seconds + 1):
            part = second / seconds
            self._running = [
                (
                    pid,
                    name,
                    began - (name != method),
                    self.sizes[pid],
                    *[rise * part] * 2,
                    joint * part,
                )
                for pid, rise in rises.items()
                for name in (method, *beside)
            ]
            self._step()

    def call(self, method, rises, kept=0, seconds=3, then=1):
        self.begin(method, rises, seconds)
        self.end(kept)
        self.wait(then)

    def end(self, kept):
        running, self._running = self._running, []
        for pid, method, began, level, rise, _, joint in running:
            stays = min(kept, rise)
            self._ended.append(
                self._call(pid, method, began, level, rise, stays, joint, self.scene.now)
            )
            self.sizes[pid] += stays
            self._called.add((pid, method))

    def train(self, steps):
        for _ in range(steps):
            self.call("update", {pid: 1 for pid in self.sizes if pid < 50})

    def kill(self, victim=BYSTANDER):
        self._step(event("ray_oom_kill", victim), dead=[victim])
        return told(self.scene.only)


def answer(verdict):
    death = verdict.death
    return death.memory.shape, death.method, death.culprit and death.culprit.pid


@pytest.mark.parametrize(("victim", "has_agent"), [(10, True), (11, False), (BYSTANDER, True)])
@pytest.mark.parametrize("seconds", [2, 40])
@pytest.mark.parametrize("earlier", [0, 1, 8])
def test_a_kill_in_a_save_is_a_peak_of_the_rank_that_saves(earlier, seconds, victim, has_agent):
    job = Job(has_agent=has_agent)
    job.sizes[11] = 8  # the largest process
    job.train(3)
    for number in range(earlier):
        job.call("save_checkpoint", {10: 2 + 0.2 * number, 11: 0}, seconds=seconds)
        job.train(3)
    job.begin("save_checkpoint", {10: 2.3 + 0.2 * earlier, 11: 0}, seconds)
    verdict = job.kill(victim)
    assert answer(verdict) == ("peak", "save_checkpoint", 10)
    assert "It was a peak: Worker.save_checkpoint (rank 0, pid 10) had added" in verdict.line
    assert ("Its rise had grown from 2.00 GiB" in verdict.line) == bool(earlier)
    assert ("a bystander" in verdict.line) == (victim != 10)
    assert verdict.advice[0].startswith("Saving a checkpoint is a peak")
    assert not any(word in verdict.text() for word in ("leak", "growing", "keeps"))


@pytest.mark.parametrize(("ranks", "words"), [(2, "ranks 0 and 1"), (4, "ranks 0, 1, 2 and 3")])
def test_ranks_that_save_together_count_together(ranks, words):
    job = Job(ranks, size=10)
    job.train(10)
    job.begin("save", dict.fromkeys(range(10, 10 + ranks), 0.8))
    verdict = job.kill()
    assert answer(verdict) == ("peak", "save", 10)
    assert f"Worker.save ({words} together) had added {0.8 * ranks:.2f} GiB" in verdict.line
    assert "take turns" in verdict.advice[1]


@pytest.mark.parametrize("seconds", [3, 90])
@pytest.mark.parametrize("method", ["__init__", "init_model"])
def test_a_kill_in_a_constructor_is_a_load(method, seconds):
    job = Job(1, size=0.1)
    job.begin(method, {10: 9}, seconds)
    verdict = job.kill(10)
    assert answer(verdict) == ("peak", method, 10)
    assert "It was still loading" in verdict.line
    assert verdict.advice[0].startswith("Load less")


def test_what_first_calls_loaded_is_no_leak_beside_a_peak():
    job = Job(size=0.1)
    job.call("init_model", {10: 8, 11: 8}, kept=8, seconds=20)
    job.call("update", {10: 3, 11: 3}, kept=2)
    job.begin("sync_weights", {11: 2})
    verdict = job.kill()
    assert answer(verdict) == ("peak", "sync_weights", 11)
    assert "growing" not in verdict.text()


@pytest.mark.parametrize("has_agent", [True, False])
@pytest.mark.parametrize(("calls", "rise"), [(3, 1), (60, 1), (60, 3)])
def test_a_leak_that_dies_inside_its_call_is_a_leak(calls, rise, has_agent):
    job = Job(1, has_agent=has_agent)
    job.wait(30)
    for _ in range(calls):
        job.call("step", {10: rise}, kept=1)
    job.begin("step", {10: rise})
    verdict = job.kill(10)
    assert answer(verdict) == ("grew", "step", 10)
    assert "That is a leak: each call of step kept 1.00 GiB" in verdict.line
    assert verdict.advice[0] == "Look at what pid 10 keeps in each call of step."


@pytest.mark.parametrize("leaker", [10, 50])
def test_a_leak_is_blamed_although_a_save_that_always_fitted_took_the_last_room(leaker):
    job = Job()
    job.sizes[50] = 1
    for _ in range(12):
        for _ in range(4):
            job.call("step", {leaker: 0.05}, kept=0.05)
        job.call("save", {10: 3})
    job.begin("save", {10: 3})
    verdict = job.kill()
    assert answer(verdict) == ("grew", "save", leaker)
    assert "each call of step kept 51.2 MiB" in verdict.line
    assert "Worker.save (rank 0, pid 10) then took the last 3.00 GiB" in verdict.line


@pytest.mark.parametrize("clear_updates", [0, 2])
def test_what_is_left_where_two_calls_meet_between_samples_names_no_method(clear_updates):
    job = Job(1, has_agent=False)
    job.wait(30)
    for _ in range(6):
        for _ in range(clear_updates):
            job.call("update", {10: 1.3}, kept=0.5)
        # The first sample after `save` already has all that the next `update` takes.
        job.call("save", {10: 3}, kept=1.3, then=0)
        job.call("update", {10: 0}, kept=-0.8)
    job.begin("update", {10: 1.3})
    verdict = job.kill(10)
    assert (verdict.death.memory.shape, verdict.death.culprit.pid) == ("grew", 10)
    named = re.findall(r"each call of (\w+) kept (\d+ MiB)", verdict.line)
    assert named == ([("update", "512 MiB")] if clear_updates else [])
    assert "within one call" not in verdict.line


def test_a_loop_that_leaks_within_one_long_call_is_no_peak():
    job = Job(1)
    job.begin("run", {10: 20}, seconds=300)
    verdict = job.kill()
    assert answer(verdict) == ("grew", "run", 10)
    assert "for 5 min. That was within one call of run" in verdict.line


@pytest.mark.parametrize("seconds", [40, 700])
@pytest.mark.parametrize("ends_of_the_kill", [False, True])
def test_what_a_long_call_took_at_its_start_is_not_blamed_for_anothers_leak(
    seconds, ends_of_the_kill
):
    job = Job(1, size=0.1)
    job.sizes[50] = 1
    job.begin("fit", {10: 8})
    job.wait(seconds)
    for _ in range(30):
        job.sizes[50] += 0.05
        job.wait(1)
    if ends_of_the_kill:
        job.end(kept=8)
    assert answer(job.kill()) == ("grew", None, 50)


def test_a_save_that_fitted_before_is_the_peak_when_nothing_leaks():
    job = Job()
    for _ in range(5):
        job.train(5)
        job.call("save", {10: 3})
    job.begin("save", {10: 3})
    verdict = job.kill()
    assert answer(verdict) == ("peak", "save", 10)
    assert "has fitted before" in verdict.advice[1]


@pytest.mark.parametrize("pid", [10, 50])
def test_a_step_between_two_saves_is_named_beside_the_save_that_no_longer_fits(pid):
    job = Job()
    job.sizes[50] = 1
    for step in (0, 0, 0.9):
        job.call("save", {10: 3}, then=60)
        job.sizes[pid] += step
        job.wait(200)
    job.begin("save", {10: 3})
    verdict = job.kill()
    assert verdict.death.method == "save"
    assert re.search(rf"pid {pid}, [^)]*\) had taken 922 MiB", verdict.line)
    assert "growing" not in verdict.line


@pytest.mark.parametrize("method", ["generate_async", "load_batch"])
def test_a_step_gets_no_advice_on_weights_or_on_loading_a_model(method):
    job = Job()
    job.call(method, {10: 5})
    job.begin(method, {10: 12})
    assert job.kill().advice[0].startswith("Give that call less at a time")


def test_a_peak_that_ended_just_after_a_bystanders_kill_is_still_the_cause():
    job = Job()
    job.wait(40)
    job.call("validate", {11: 5}, then=0)
    assert answer(job.kill()) == ("peak", "validate", 11)


def test_of_calls_that_overlap_the_one_that_is_always_small_is_not_named():
    job = Job(1)
    for _ in range(5):
        job.call("health", {10: 0.001})
    job.begin("health", {10: 5}, beside=["generate"])
    verdict = job.kill(10)
    assert answer(verdict) == ("peak", "generate", 10)
    assert "It ran beside health" in verdict.line


def test_the_calls_of_a_large_job_fit_in_the_file():
    job = Job(40)
    for number in range(80):
        job.call(f"{number % 8}" + "\U0001f600" * 110, dict.fromkeys(range(10, 50), 1), seconds=1)
    job.scene.step([], event("ray_oom_kill", *range(10, 50)))
    assert len(job.scene.only["victims"][0]["methods"][0]["calls"]) == 8
    assert len(json.dumps(job.scene.only, ensure_ascii=False).encode()) < MAX_BYTES / 2


def test_a_real_rlhf_job_that_ray_killed_in_its_ninth_save():
    """Two ranks train distilgpt2 on Ray 2.61. Only pid 190 saves, and more each time."""
    path = Path(__file__).with_name("recordings") / "rlhf-growing-save.json.xz"
    recording, scene = json.loads(lzma.decompress(path.read_bytes())), Scene()
    scene.limits = recording["limits"]
    for sweep in recording["sweeps"]:
        alive = [process(p, g, size, role=r, rank=n) for p, g, r, size, n in sweep["processes"]]
        calls = [
            Call(process(pid, group, 0, role=role).identity, method, START + began,
                 ended and START + ended, Change(*sizes), {}, *rest)
            for (pid, group, role), method, began, ended, sizes, *rest in sweep["calls"]
        ]  # fmt: skip
        events = [event(e, *pids, count=n, killed=killed) for e, n, pids, killed in sweep["events"]]
        rest = max(0, sweep["used"] - sum(each.memory for each in alive))
        seconds = START + sweep["time"] - scene.now
        scene.step(alive, *events, seconds=seconds, unattributed=rest, calls=calls)
    verdict = told(scene.incidents[0])
    assert answer(verdict) == ("peak", "save_checkpoint", 190)
    assert "had added 2.23 GiB. Its rise had grown from 1.50 GiB" in verdict.line
    assert verdict.line.endswith("all bystanders.")
    assert "pid 266" not in verdict.line and "leak" not in verdict.text()


def test_a_real_rlhf_job_whose_rollout_server_leaked_from_the_end_of_its_load():
    """The kill's error had also ended the main loop, a call that loaded 200 MiB at its start."""
    path = Path(__file__).with_name("recordings") / "rlhf-leak-incident.json.xz"
    verdict = told(json.loads(lzma.decompress(path.read_bytes())))
    assert answer(verdict) == ("grew", "generate", 269)
    assert "AsyncRolloutServer (pid 269, 686 MiB) had been growing" in verdict.line
