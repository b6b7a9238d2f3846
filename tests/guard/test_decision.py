"""The decision on random nodes, and the two parts that act for real: the signal and the hook."""

import json
import random
import signal
import subprocess
import sys
from fnmatch import fnmatchcase

import psutil
import pytest

from harness.guarded_node import MIB, RESTARTABLE, identity, snapshot_of
from harness.sandbox import wait_for
from ray_memory_exporter.forecast.outlook import Growth, Rush
from ray_memory_exporter.guard import signals
from ray_memory_exporter.guard.decision import decide, leakers, may_restart, near_cap
from ray_memory_exporter.guard.hook import Hook
from ray_memory_exporter.guard.policy import ActorState, RestartPolicy
from ray_memory_exporter.guard.runner import Duties
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.settings import Cap, GuardSettings
from ray_memory_exporter.sources.procfs import Procfs

GROUPS = "Env", "EnvRunner", "Trainer", "JobSupervisor"
ROLES = "actor", "actor", "actor", "task", "driver", "system", "other"
POLICIES = [None, RESTARTABLE, RESTARTABLE]
POLICIES += [RestartPolicy(*each) for each in ((0, 0, -1), (2, 2, 1), (2, 1, 1), (-1, 0, 0))]


def random_decision(rng):
    def globs():
        return tuple(rng.sample(["*", "Env", "Env*", "Trainer"], rng.randint(0, 2)))

    def amount():
        return int(MIB * 10 ** rng.uniform(0, 4))

    processes = [
        identity(pid, rng.choice(GROUPS), rng.choice(ROLES)) for pid in range(rng.randint(1, 8))
    ]
    sizes = {each: amount() for each in processes}
    gains = {each: sizes[each] * rng.random() for each in processes if rng.random() < 0.5}
    growers = {who: Growth(gain / rng.uniform(5, 500), 0, gain) for who, gain in gains.items()}
    rush = Rush(sum(each.bytes_per_second for each in growers.values()), 0, 0, 0, growers, {})
    caps = tuple(Cap(glob, amount()) for glob in globs() if rng.random() < 0.3)
    settings = GuardSettings(restart=globs(), caps=caps, assume_restartable=globs())
    policies = {each: rng.choice(POLICIES) for each in processes}
    given_up = {each.group for each in processes if rng.random() < 0.1}
    snapshot, unexplained = snapshot_of(0, 1 << 40, 1 << 40, sizes), rng.choice([0, amount()])
    targets = leakers(
        snapshot,
        rush,
        unexplained,
        lambda who: may_restart(who, snapshot, settings.restart),
        lambda _: 0,
    )
    targets += [each for each in near_cap(snapshot, settings) if each.held > each.cap]
    states = {who: ActorState(policy) for who, policy in policies.items()}
    target = decide(targets, settings, states, given_up).target
    if not target:
        return False

    process, policy = target.process, policies[target.process]
    group = process.labels.group

    def matches(globs):
        return any(fnmatchcase(group, glob) for glob in globs)

    assert process.labels.role == "actor" and group != "JobSupervisor"
    assert process.group not in given_up
    if policy:
        assert policy.max_restarts != policy.restarts_used
        assert policy.max_task_retries or matches(settings.assume_restartable)
    else:
        assert matches(settings.assume_restartable)
    if not matches(cap.group for cap in caps if sizes[process] > cap.size):
        assert matches(settings.restart) and process in growers
        of_its_class = sum(gain for who, gain in gains.items() if who.group == process.group)
        assert of_its_class >= max(64 * MIB, unexplained)
        others = [
            growth
            for who, growth in growers.items()
            if not may_restart(who, snapshot, settings.restart)
        ]
        assert (
            sum(each.gained for each in others) <= sum(gains.values()) / 2
            or sum(each.bytes_per_second for each in others) <= rush.bytes_per_second / 2
        )
    return True


def test_it_never_picks_outside_the_rules():
    picked = [random_decision(random.Random(seed)) for seed in range(10_000)]
    assert 500 < sum(picked) < 9000


def test_a_pid_with_another_start_time_is_not_hit():
    with subprocess.Popen(["sleep", "60"]) as process:
        pid, started = Procfs().processes()[process.pid].key
        with pytest.raises(ProcessLookupError):
            signals.kill("/proc", (pid, started - 1))
        process.terminate()
    assert process.returncode == -signal.SIGTERM


FAMILY = """
import os, subprocess, threading
def start():
    engine = subprocess.Popen(["sh", "-c", "sleep 60 & echo $$ $!; wait"])
    engine.wait()
threading.Thread(target=start).start()
# In one write, so that the shell's line cannot land inside this one.
os.write(1, b"%d\\n" % subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
"""


def test_an_actors_descendants_end_with_it_unless_they_have_left_its_process_group():
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with subprocess.Popen([sys.executable, "-c", FAMILY], stdout=subprocess.PIPE) as actor:
        lines = sorted((actor.stdout.readline().split() for _ in range(2)), key=len)
        (daemon,), engines = ([psutil.Process(int(pid)) for pid in line] for line in lines)
        signals.kill("/proc", Procfs().processes()[actor.pid].key)
        wait_for(lambda: all(map(has_ended, engines)), "the engine and its child to end", 10)
        assert not has_ended(daemon)
        daemon.kill()
    assert actor.returncode == -signal.SIGKILL


def test_a_duty_is_one_guards_until_it_lets_go(tmp_path):
    first, second = Duties(), Duties()
    assert first.take("s", tmp_path, "restart Env")
    assert not second.take("s", tmp_path, "restart Env")
    assert second.take("s", tmp_path, "restart Trainer")
    first.keep_only([])
    assert second.take("s", tmp_path, "restart Env")


@pytest.mark.parametrize(
    ("ending", "seconds", "problem"),
    [
        ("", 60, None),
        ("exit 3", 60, "failed with status 3"),
        ("sleep 600", 2, "was killed after 2 s"),
    ],
)
def test_the_hook_gets_the_notice_as_text_under_a_deadline(tmp_path, ending, seconds, problem):
    (script := tmp_path / "hook").write_text(f'#!/bin/sh\ncat > "$0.json"\n{ending}\n')
    script.chmod(0o755)
    assert Hook(str(script), seconds).run(Notice(0, "guard_restart", "$(false)")) == problem
    assert json.loads((tmp_path / "hook.json").read_text())["text"] == "$(false)"
