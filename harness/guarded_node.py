"""A quick twin of a guarded node: the real history, forecast and guard, on made-up processes.

Its clock is its own, so an hour takes moments. Its killer looks every 250 ms, as Ray's does.
"""

import errno
import itertools
import random
from concurrent.futures import Future
from dataclasses import dataclass, replace

from harness.clock import FakeClock
from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.guard.decision import is_worth_a_sweep
from ray_memory_exporter.guard.guard import Guard
from ray_memory_exporter.guard.policy import ActorState, Load, RestartPolicy
from ray_memory_exporter.guard.reporter import Reporter
from ray_memory_exporter.history.levels import levels
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.snapshot import (
    Call,
    Change,
    Group,
    GroupLabels,
    Identity,
    ProcessLabels,
    Scope,
    Snapshot,
)
from ray_memory_exporter.settings import GuardSettings

MIB = 1 << 20
RESTARTABLE = RestartPolicy(-1, 0, -1)
UNATTRIBUTED = GroupLabels("host", "", "unattributed", "unattributed")
_RESTART_SECONDS = 1.5


def identity(pid, group, role="actor", started=0.0, actor_id=None):
    actor_id = actor_id or (f"a{pid}" if role == "actor" else "")
    return Identity(
        (pid, started), ProcessLabels("host", "s", role, group, "n", str(pid), actor_id)
    )


def snapshot_of(time, limit, threshold, sizes, unattributed=0):
    sums = {UNATTRIBUTED: unattributed}
    for process, size in sizes.items():
        sums[process.group] = sums.get(process.group, 0) + size
    used = sum(sums.values())
    scope = Scope("host", "node", "", "", used, used, limit, threshold, 0, 0)
    groups = [Group(labels, size, 1, 0.0, {}, None, {}) for labels, size in sums.items()]
    nothing = (), (), (), (), (), (), 0, 0, (), ()
    return Snapshot(time, "node", [scope], (), groups, *nothing, memory_by_process=sizes)


def done(result):
    future = Future()
    future.set_result(result)
    return future


@dataclass
class Life:
    size: object  # a function of its age
    policy: RestartPolicy | None
    is_garbage: bool  # What it gained can be collected.
    born: float
    load: object  # the seconds that its first call takes, and whether that is its constructor
    collected: float = 0


@dataclass
class _Call:
    process: Identity
    life: Life
    method: str
    began: float
    seconds: float
    level: int
    rise: int
    is_first: bool

    def held(self, now):
        """It takes its rise evenly, and gives all of it back as it ends."""
        share = (now - self.began) / self.seconds
        return int(self.rise * share) if share < 1 else 0

    def reading(self, now):
        """What its process leaks meanwhile counts as the call's, as it does for the agent."""
        ended = self.began + self.seconds if now >= self.began + self.seconds else None
        leaked = int(self.life.size((ended or now) - self.life.born) - self.level)
        rise = leaked + (self.rise if ended else self.held(now))
        change = Change(self.level, rise, leaked + self.held(now), rise)
        return Call(self.process, self.method, self.began, ended, change, is_first=self.is_first)


class GuardedNode:
    def __init__(self, limit, rest=0, seed=0, **settings):
        self.limit, self.threshold = limit, int(0.95 * limit)
        self.rest = rest if callable(rest) else lambda _: rest
        self.clock, self.settings = FakeClock(0.0), GuardSettings(**settings)
        self.lives, self.notices, self.acts = {}, [], []
        self.restarts = []  # each the process, and what it held
        self.hook_seconds, self.is_in_charge, self.frees_memory = 0, True, True
        self.is_dead, self.steps, self.failing_signals = False, 0, 0
        self.busy_until = 0  # with a request, for a replica
        self.is_agent_silent = False
        self.captures = []  # when each began, and with how many seconds left
        reporter = Reporter(self.notices.append, self.clock)
        self.counts, self.guard = reporter.counts, Guard(self.settings, self, reporter, self.clock)
        self._history = History()
        self._forecaster = Forecaster(self._history, ForecastSettings())
        self._random, self._pids = random.Random(seed), itertools.count(100)
        self._due, self._stranded, self._latest = {}, 0, None
        self._calls, self._called = [], set()
        self._after(0, "tick", self._tick)
        self._after(self._random.uniform(0, 0.25), "killer", self._killer)

    def start(
        self,
        group,
        size,
        role="actor",
        policy=RESTARTABLE,
        is_garbage=False,
        actor_id=None,
        load=(0, True),
    ):
        now = self.clock.now()
        process = identity(next(self._pids), group, role, now, actor_id)
        self.lives[process] = Life(size, policy, is_garbage, now, load)
        return process

    def call(self, group, method, rise, seconds):
        """Begins a call in a living process of the group, if it has one."""
        if process := next((each for each in self.lives if each.labels.group == group), None):
            life, is_first = self.lives[process], (process, method) not in self._called
            self._called.add((process, method))
            when, sizes = (self.clock.now(), seconds), (self._size(life), int(rise))
            self._calls.append(_Call(process, life, method, *when, *sizes, is_first))
        return self

    def run(self, seconds):
        """Stops early if the killer strikes."""
        end = self.clock.now() + seconds
        while not self.is_dead and self.clock.now() < end:
            name = min(self._due, key=lambda name: self._due[name][0])
            time, work = self._due.pop(name)
            self.clock.advance(max(0, time - self.clock.now()))
            work()
        return self

    def play(self, time, sizes, used):
        """One recorded reading, in the place of `run`."""
        self.clock.advance(time - self.clock.now())
        self.lives = {
            who: Life(lambda _, size=size: size, RESTARTABLE, False, 0, None)
            for who, size in sizes.items()
        }
        self.rest = lambda _: used - sum(sizes.values())
        self._sweep()

    @property
    def outlook(self):
        return self._latest[1]

    def said(self, kind):
        return [notice for notice in self.notices if notice.kind == kind]

    def _after(self, seconds, name, work):
        self._due[name] = self.clock.now() + seconds, work

    def _size(self, life):
        now = self.clock.now()
        held = sum(call.held(now) for call in self._calls if call.life is life)
        return int(life.size(now - life.born) - life.collected) + held

    def _killer(self):
        self.is_dead = self.usage("host") > self.threshold
        self._after(0.25, "killer", self._killer)

    def _tick(self):
        now, latest = self.clock.now(), self._latest
        is_due = not latest or now - latest[0].time > self._random.uniform(5, 6.25)
        if is_due or is_worth_a_sweep(*latest, self.usage, self.settings.caps):
            self._sweep()
        self._after(self._random.uniform(1, 1.05), "tick", self._tick)

    def _sweep(self):
        now = self.clock.now()
        sizes = {process: self._size(life) for process, life in self.lives.items()}
        rest = int(self.rest(now)) + self._stranded
        snapshot = snapshot_of(now, self.limit, self.threshold, sizes, rest)
        snapshot = replace(snapshot, calls=[call.reading(now) for call in self._calls])
        self._calls = [call for call in self._calls if now < call.began + call.seconds]
        self._history.record(now, current := levels(snapshot))
        self._latest = snapshot, self._forecaster.update(now, current, with_rushes=True)
        self.guard.observe(*self._latest)
        self._step()

    def _step(self):
        self.steps += 1
        self._due.pop("step", None)
        if (wait := self.guard.step()) is not None:
            self._after(wait, "step", self._step)

    # The rest are the guard's effects.

    def usage(self, scope):
        rest = int(self.rest(self.clock.now())) + self._stranded
        return rest + sum(map(self._size, self.lives.values()))

    def ask_actor(self, process):
        life = self.lives.get(process)
        if not life or not life.policy or self.is_agent_silent:
            return done(ActorState())
        if life.load is None:
            return done(ActorState(life.policy))
        (seconds, in_constructor), age = life.load, self.clock.now() - life.born
        if seconds is None:  # An idle first call stays open beside the repeated ones.
            gained = self._size(life) - life.size(0)
            return done(ActorState(life.policy, Load(life.size(0), gained, age)))
        if age < seconds:
            return done(ActorState(life.policy, Load(life.size(0), 0, age, in_constructor)))
        loaded = life.size(seconds)
        return done(ActorState(life.policy, Load(loaded, self._size(life) - loaded)))

    def capture(self, process, seconds_left):
        self.captures.append((self.clock.now(), seconds_left))

    def drain(self, process):
        self.acts.append("drain")
        future = Future()
        self._after(0.2, future, lambda: future.set_result(self.clock.now() > self.busy_until))
        return future

    def relieve(self, process):
        self.acts.append("relieve")
        if not (life := self.lives.get(process)) or not life.policy:
            return done(None)
        garbage = self._size(life) - life.size(0) if life.is_garbage else 0
        life.collected += garbage
        return done(garbage)

    def run_hook(self, notice):
        self.acts.append("hook")
        future = Future()
        self._after(self.hook_seconds, future, lambda: future.set_result(None))
        return future

    def restart(self, process, reason):
        if self.failing_signals:
            self.failing_signals -= 1
            raise OSError(errno.EMFILE, "Too many open files")
        self.acts.append("restart")
        self.restarts.append((process, self._size(self.lives[process])))
        life = self.lives.pop(process)
        self._calls = [call for call in self._calls if call.process != process]
        self._stranded += 0 if self.frees_memory else self._size(life)
        labels = process.labels
        same = labels.group, life.size, labels.role, life.policy, life.is_garbage, labels.actor_id
        self._after(_RESTART_SECONDS, process, lambda: self.start(*same, life.load))

    def take_duty(self, duty, process=None):
        return self.is_in_charge
