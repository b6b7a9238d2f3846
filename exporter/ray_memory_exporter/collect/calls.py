"""Measures calls from outside, on a thread of its own.

Reading every worker many times a second would cost too much. So one figure is read that often,
what all processes hold, and workers only when it has moved: first those that moved lately, and the
others only if those do not explain it. On a node where nothing happens, even that rests.
"""

import contextlib
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar

from ray_memory_exporter.collect.call_log import MOVE, Name, Span
from ray_memory_exporter.collect.followed_worker import ChildSize, FollowedWorker, own_shared
from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.collect_settings import CollectSettings
from ray_memory_exporter.model.readings import CallReading, Process, ProcessKey, Segments, Worker
from ray_memory_exporter.sources import worker_memory
from ray_memory_exporter.sources.system import System
from ray_memory_exporter.sources.worker_memory import KeptOpen, anonymous_of
from ray_memory_exporter.support.clock import Clock

log = logging.getLogger(__name__)

_STEADY_SECONDS = 0.17  # A spike of 200 ms cannot fall between two samples.
_FAST_SECONDS, _FAST_FOR_SECONDS = 0.025, 0.1  # while a call's memory climbs
# Of a core, each for sampling fast, for searching in vain, and for reading mappings.
_CPU_SHARE, _JOB_CPU_SHARE = 0.0003, 0.005
_FIRST_CPU_SECONDS, _MOST_CPU_SECONDS = 0.01, 0.05
# Other programs move memory too. Each look in vain doubles the move that it takes, up to a limit.
_UNEXPLAINED, _MOST_NOISE, _NOISE_SECONDS = 8 << 20, 4, 10.0
_ALWAYS_SAMPLED, _MOST_SAMPLED, _IDLE_SECONDS = 16, 128, 30.0
_ALWAYS_SEARCHED = 8  # the largest actors; the rest within the budget
_MOST_OPEN_BULLETINS = 128
_VAIN_SEARCHES = 8  # for agents, in one sweep
_STUCK_SECONDS, _STARTING_SECONDS = 2.0, 10.0
# Sampling rests when no worker has moved for so long, until the machine allocates so much at once.
_AWAKE_SECONDS, _STIR = 600.0, 32 << 20


T = TypeVar("T")


class _Replaced(Exception):
    """A read hung, and another thread has taken over."""


class _Budget:
    """A share of one core, some of which can be saved up."""

    def __init__(self, share: float, now: float) -> None:
        self._share, self._left, self._at = share, _FIRST_CPU_SECONDS, now

    def allows(self, now: float) -> bool:
        self._left = min(_MOST_CPU_SECONDS, self._left + (now - self._at) * self._share)
        self._at = now
        return self._left > 0

    def spend(self, seconds: float) -> None:
        self._left -= seconds


class CallWatch:
    """`on_extreme` is called when the machine holds more or less than at any time since `read`."""

    def __init__(
        self,
        settings: CollectSettings,
        system: System,
        clock: Clock,
        on_extreme: Callable[[], None],
    ) -> None:
        self._procfs, self._clock, self._on_extreme = settings.procfs, clock, on_extreme
        self._system = system
        self._is_enabled = sys.platform == "linux" and "processes" in settings.collectors
        self._started = clock.monotonic()
        cpu_share = _JOB_CPU_SHARE if settings.job else _CPU_SHARE
        self._fast, self._searching, self._mapping = (
            _Budget(cpu_share, self._started) for _ in range(3)
        )
        self._lock = threading.Lock()  # It is never held across a read that can wait.
        self._is_awake = threading.Event()
        self._thread: threading.Thread | None = None
        self._waiting_for: tuple[FollowedWorker, float] | None = None
        self._meminfo: KeptOpen | None = None
        self._stirred_at = math.inf if settings.job else -math.inf  # Under `run` it never rests.
        self._allocated: int | None = None  # by the machine since it booted; None unless resting
        # As of the last sweep
        self._processes: Mapping[int, Process] = {}
        self._workers: Mapping[ProcessKey, Worker] = {}
        self._raylets: set[int] = set()
        self._segments: Mapping[ProcessKey, Segments] = {}
        self._families: dict[int, list[int]] | None = None  # each worker's pid first
        self._unsearched: list[ProcessKey] = []
        # Since then
        self._sizes: dict[int, tuple[int, float]] = {}  # by pid, with the time of the reading
        self._newcomers: set[int] = set()
        self._lowest = self._highest = 0

        self._followed: dict[int, FollowedWorker] = {}  # those that moved or have an agent
        self._sampled: dict[int, FollowedWorker] = {}
        self._machine = self._unexplained = 0  # anonymous memory
        self._shared = self._shared_at_search = 0
        self._sampled_at = self._moved_at = self._swept_at = -math.inf
        self._unsolved_at = -math.inf  # when a search last left a move unexplained
        self._climbed_at = self._in_vain_at = -math.inf
        self._asked_at = 0.0  # when titles and mappings were last considered
        self._noise, self._unexplained_at_search = 1, 0
        self._has_running_calls = False
        self._clock_offset = 0.0
        self._failure: tuple[Blind, float] | None = None

    def start(self) -> None:
        if not self._is_enabled:
            return
        with contextlib.suppress(RuntimeError):  # The node is out of threads; `read` tries again.
            self._thread = threading.Thread(target=self._run, name="calls", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._thread = None
        self._is_awake.set()

    def tick(self) -> None:
        """Lets sampling rest, or wakes it. Call it each second."""
        now, before = self._clock.monotonic(), self._allocated
        if not self._raylets:
            return
        self._allocated = None
        if now - max(self._stirred_at, self._moved_at) > _AWAKE_SECONDS:
            # This counter also shows a spike that has come and gone, so the next one is measured.
            allocated = worker_memory.ever_allocated(self._procfs)
            if allocated is None or allocated - (before or allocated) >= _STIR:
                self._stirred_at = now
            else:
                self._allocated = allocated
        self._wake_or_rest()

    @property
    def is_resting(self) -> bool:
        return not self._raylets or self._allocated is not None

    def _wake_or_rest(self) -> None:
        (self._is_awake.clear if self.is_resting else self._is_awake.set)()

    def _run(self) -> None:
        pause = 0.0
        while self._thread is threading.current_thread():
            time.sleep(pause)
            if not self._is_awake.is_set():
                self._is_awake.wait()
            try:
                pause = self.step()
            except Exception as error:
                self._fail(error)
                pause = 1.0

    def _fail(self, error: Exception) -> None:
        if not (self._failure or isinstance(error, OSError)):
            log.exception("Measuring calls failed")
        self._failure = Blind.reading("the workers' calls", error), self._clock.monotonic()

    @property
    def problem(self) -> Blind | None:
        is_recent = self._failure and self._clock.monotonic() - self._failure[1] < 2
        return self._failure[0] if self._failure and is_recent else None

    def step(self) -> float:
        """Samples what needs it, and returns how long to pause."""
        now = self._clock.monotonic()
        machine, shared = self._read_machine()
        if now - self._in_vain_at > _NOISE_SECONDS:
            self._noise = 1
        if not self._lowest - _UNEXPLAINED < machine + shared < self._highest + _UNEXPLAINED:
            self._lowest = min(self._lowest, machine + shared)
            self._highest = max(self._highest, machine + shared)
            self._on_extreme()
        change = max(abs(machine - self._machine), abs(shared - self._shared))
        # One worker's rise can hide another's fall, and titles change with no move.
        is_due = self._moved_at >= self._asked_at or (
            self._has_running_calls and now - self._asked_at >= 1
        )
        if change < self._noise * MOVE and not is_due:
            return self._pause(now)
        cpu, is_fast = self._clock.thread_cpu(), now - self._sampled_at < _STEADY_SECONDS
        with self._lock:
            if now < self._sampled_at:
                return 0.0  # A sweep has come between.
            self._sample(now, machine, shared)
            remapped = [each for each in self._sampled.values() if each.may_have_new_shared]
        if not (is_due or remapped or self._moved_at == now):
            return self._pause(now)
        self._asked_at = now
        try:
            for worker in remapped:
                self._look_at_shared(worker, now)
            with self._lock:
                untitled = [each for each in self._sampled.values() if each.wants_title(now)]
            titles = [self._wait_for(each, each.read_title, now) for each in untitled]
        except _Replaced:
            return 0.0
        with self._lock:
            for worker, title in zip(untitled, titles, strict=True):
                worker.see_title(now, title)
                if title.startswith(b"ray::"):
                    self._find_agent(worker, now)
            self._join_rises()
        if is_fast:
            self._fast.spend(self._clock.thread_cpu() - cpu)
        return self._pause(now)

    def _wait_for(self, worker: FollowedWorker, read: Callable[[Any], T], argument: object) -> T:
        waiting = self._waiting_for = worker, self._sampled_at
        try:
            return read(argument)
        finally:
            worker.is_stuck = False
            if self._waiting_for is not waiting:
                raise _Replaced
            self._waiting_for = None

    def _look_at_shared(self, worker: FollowedWorker, now: float) -> None:
        if not self._mapping.allows(now):
            worker.shared_waits_since = min(worker.shared_waits_since, now)
            return
        cpu = self._clock.thread_cpu()
        size = self._wait_for(worker, worker.read_own_shared, self._system.segments)
        self._mapping.spend(self._clock.thread_cpu() - cpu)
        with self._lock:
            worker.see_own_shared(now, size)
            self._moved_at = max(self._moved_at, worker.moved_at)

    def _pause(self, now: float) -> float:
        is_fast = now - self._climbed_at < _FAST_FOR_SECONDS and self._fast.allows(now)
        return _FAST_SECONDS if is_fast else _STEADY_SECONDS

    def _read_machine(self) -> tuple[int, int]:
        try:
            self._meminfo = self._meminfo or KeptOpen(f"{self._procfs}/meminfo")
        except OSError:  # The scopes report that.
            return 0, 0
        return worker_memory.machine_memory(self._meminfo.read(2048))

    def _sample(self, now: float, machine: int, shared: int) -> None:
        self._unexplained += machine - self._machine if self._machine else 0
        self._machine, self._shared, self._sampled_at = machine, shared, now
        moved = 0
        for worker in self._sampled.values():
            if gain := worker.sample(now):
                self._unexplained -= gain
                self._moved_at, moved = max(self._moved_at, worker.moved_at), moved + abs(gain)
        # A worker that is moving is not read at quite the same moment as the machine.
        if abs(self._unexplained) >= self._noise * _UNEXPLAINED + moved // 2:
            self._search(now)
        if abs(self._shared - self._shared_at_search) >= self._noise * _UNEXPLAINED:
            self._search_shared(now)

    def _search(self, now: float) -> None:
        """Looks for who moved, among the workers that are not sampled and among new processes."""
        is_thorough, sampled = self._searching.allows(now), len(self._sampled)
        news = abs(self._unexplained - self._unexplained_at_search)
        if not is_thorough and news < self._noise * _UNEXPLAINED:
            return
        cpu = self._clock.thread_cpu()
        others = (each for pid, each in self._find_families().items() if pid not in self._sampled)
        for family in islice(others, None if is_thorough else _ALWAYS_SEARCHED):
            self._start_if_moved(family, now)
            if abs(self._unexplained) < _UNEXPLAINED:
                break
        else:
            if is_thorough:
                self._meet_newcomers(now)
                self._unexplained = 0  # The rest is no worker's.
        self._unexplained_at_search = self._unexplained
        if abs(self._unexplained) >= _UNEXPLAINED:
            self._unsolved_at = now
        if len(self._sampled) == sampled:
            self._noise, self._in_vain_at = min(2 * self._noise, _MOST_NOISE), now
            self._searching.spend(self._clock.thread_cpu() - cpu if is_thorough else 0)

    def _search_shared(self, now: float) -> None:
        """Most shared memory is the object store's, which no worker explains."""
        cpu, is_thorough = self._clock.thread_cpu(), self._mapping.allows(now)
        self._shared_at_search = self._shared
        for pid, family in self._find_families().items() if is_thorough else ():
            shared = pid not in self._sampled and worker_memory.shared_of(self._procfs, pid)
            if shared and abs(shared - self._processes[pid].shared) >= _UNEXPLAINED:
                self._start_if_moved(family, now, anyway=True)
        self._mapping.spend(self._clock.thread_cpu() - cpu)

    def _find_families(self) -> dict[int, list[int]]:
        """Each worker with its descendants, large actors first. A worker whose logs cannot be
        read is known as its raylet's child."""
        if self._families is None:
            children: dict[int, list[int]] = {}
            found = []
            for pid, process in self._processes.items():
                worker = self._workers.get(process.key)
                if worker.role in ("actor", "task") if worker else process.parent in self._raylets:
                    found.append((bool(worker and worker.actor_id), process.anonymous, pid))
                elif not worker:
                    children.setdefault(process.parent, []).append(pid)
            self._families = {pid: [pid] for *_, pid in sorted(found, reverse=True)}
            for family in self._families.values():
                for pid in family:
                    family += children.pop(pid, ())
        return self._families

    def _start_if_moved(self, family: list[int], now: float, anyway: bool = False) -> None:
        before, moved = {}, 0
        for pid in family:
            if (size := anonymous_of(self._procfs, pid)) is not None:
                last, read_at = self._sizes.get(pid) or (
                    self._processes[pid].anonymous,
                    self._swept_at,
                )
                # A move that may be old is no part of the call that runs now.
                is_fresh = read_at >= self._unsolved_at
                before[pid], self._sizes[pid] = last if is_fresh else size, (size, now)
                moved += size - last
        if family[0] in before and (anyway or abs(moved) >= MOVE):
            process, size = self._processes[family[0]], before.pop(family[0])
            children = {pid: self._child(pid, each) for pid, each in before.items()}
            self._unexplained -= moved
            self._start_sampling(self._follow(process.key, process.parent), size, children, now)

    def _child(self, pid: int, size: int) -> ChildSize:
        process = self._processes[pid]
        parent = self._processes.get(process.parent)
        return ChildSize(size, min(size, parent.anonymous) if process.forked and parent else 0)

    def _meet_newcomers(self, now: float) -> None:
        """Workers and children that have started since the last sweep."""
        pids = {int(name) for name in os.listdir(self._procfs) if name.isdigit()}
        for pid in sorted(pids - self._processes.keys() - self._newcomers - self._sampled.keys()):
            self._newcomers.add(pid)
            found = worker_memory.newcomer(self._procfs, pid)
            if found and found.parent in self._raylets:
                size = anonymous_of(self._procfs, pid) or 0
                self._start_sampling(self._follow(found.key, found.parent), size, {}, now)
            elif found and (worker := self._worker_above(found.parent, now)):
                parent = worker.children.get(found.parent)
                size = (parent.anonymous if parent else worker.size) if found.forked else 0
                worker.adopt(pid, ChildSize(size, size))
                worker.sample(now)
                self._moved_at = now

    def _worker_above(self, parent: int, now: float) -> FollowedWorker | None:
        for pid, family in self._find_families().items():
            if pid not in self._sampled and parent in family:
                self._start_if_moved(family, now, anyway=True)
        sampled = self._sampled.items()
        return next(
            (each for pid, each in sampled if pid == parent or parent in each.children), None
        )

    def _follow(self, key: ProcessKey, parent: int) -> FollowedWorker:
        if key[0] not in self._followed:
            known = self._workers.get(key)
            raylet = known.raylet[0] if known and known.raylet else parent
            self._followed[key[0]] = FollowedWorker(self._procfs, key, raylet, known)
        return self._followed[key[0]]

    def _start_sampling(
        self, worker: FollowedWorker, size: int, children: dict[int, ChildSize], now: float
    ) -> None:
        if len(self._sampled) >= _MOST_SAMPLED:
            return  # until a sweep lets idle ones go
        process, segments = self._processes.get(worker.key[0]), self._segments.get(worker.key, {})
        with contextlib.suppress(OSError):
            worker.start_sampling(
                size, own_shared(segments, process.shared if process else 0), children
            )
            if worker.key in self._workers:
                self._find_agent(worker, now)
            worker.sample(now)
            self._sampled[worker.key[0]] = worker
            self._moved_at = worker.moved_at = now

    def _find_agent(self, worker: FollowedWorker, now: float) -> None:
        """An agent mostly starts with its worker, so the older that is, the rarer the search."""
        if not worker.published and now >= worker.next_search:
            age = max(0.0, self._system.uptime() - worker.key[1])
            worker.next_search = now + age / 2
            since = self._started if now - age < self._started else -math.inf
            agents = sum(1 for each in self._followed.values() if each.published)
            worker.find_agent(since, stays_open=agents < _MOST_OPEN_BULLETINS)

    def _join_rises(self) -> None:
        together: dict[tuple[int, Name], list[Span]] = {}
        for worker in self._sampled.values():
            for name, span in worker.log.running.items():
                if span.above == span.rise:
                    self._climbed_at = max(self._climbed_at, worker.moved_at)
                together.setdefault((worker.raylet, name), []).append(span)
        self._has_running_calls = bool(together)
        for spans in together.values():
            joint = sum(span.above for span in spans)
            for span in spans:
                span.joint_rise = max(span.joint_rise, joint)

    def read(
        self,
        processes: Mapping[int, Process],
        workers: Mapping[ProcessKey, Worker],
        raylets: Iterable[int],
        segments: Mapping[ProcessKey, Segments],
    ) -> list[CallReading]:
        """Takes a sweep's findings, and returns the calls that run, ended or were cut short."""
        if self._thread is None:
            return []
        try:
            with self._lock:
                self._replace_stuck_thread()
                # What has just moved must be found while the sizes from before are still at hand.
                self._sample(now := self._clock.monotonic(), *self._read_machine())
                self._take_sweep(processes, workers, set(raylets), segments)
                self._find_idle_agents(now)
                self._update_sampled(now)
                followed = list(self._followed.values())
                return [call for worker in followed for call in self._calls(worker, now)]
        except Exception as error:
            self._fail(error)
            return []

    def _take_sweep(
        self,
        processes: Mapping[int, Process],
        workers: Mapping[ProcessKey, Worker],
        raylets: set[int],
        segments: Mapping[ProcessKey, Segments],
    ) -> None:
        if workers is not self._workers:
            self._unsearched += workers.keys() - self._workers.keys()
        self._processes, self._workers, self._raylets = processes, workers, raylets
        self._segments, self._families, self._sizes, self._newcomers = segments, None, {}, set()
        self._lowest = self._highest = self._machine + self._shared
        self._swept_at = self._sampled_at
        self._wake_or_rest()

    def _replace_stuck_thread(self) -> None:
        """A process that is wedged, in a GPU driver say, is left behind with the thread."""
        waiting = self._waiting_for
        if waiting and self._clock.monotonic() - waiting[1] > _STUCK_SECONDS:
            waiting[0].is_stuck, self._waiting_for = True, None
            self.start()
        elif self._thread and not self._thread.is_alive():
            self.start()

    def _find_idle_agents(self, now: float) -> None:
        """A worker's calls count though its memory never moves, since its GPU's may."""
        again, in_vain = [], 0
        while self._unsearched and in_vain < _VAIN_SEARCHES:
            key = self._unsearched.pop()
            known, process = self._workers.get(key), self._processes.get(key[0])
            if known and process and known.role in ("actor", "task"):
                self._find_agent(worker := self._follow(key, process.parent), now)
                in_vain += not worker.published
                if not worker.published and self._system.uptime() - key[1] < _STARTING_SECONDS:
                    again.append(key)
        self._unsearched[:0] = again

    def _update_sampled(self, now: float) -> None:
        idlest_first = sorted(self._sampled.values(), key=lambda each: each.moved_at)
        for worker in idlest_first[:-_ALWAYS_SAMPLED]:
            if now - worker.moved_at > _IDLE_SECONDS:
                self._sampled.pop(worker.key[0]).stop_sampling(now)
        parents = {pid: w for w in self._sampled.values() for pid in (w.key[0], *w.children)}
        for pid, process in self._processes.items() if parents else ():
            if (
                process.parent in parents
                and pid not in parents
                and process.key not in self._workers
            ):
                parents[process.parent].adopt(pid, self._child(pid, process.anonymous))

    def _calls(self, worker: FollowedWorker, now: float) -> list[CallReading]:
        pid, is_sampled = worker.key[0], worker.key[0] in self._sampled
        process = self._processes.get(pid)
        if not is_sampled:
            worker.sample(now)
        if not process or process.key != worker.key:
            worker.sweeps_missed += 1
            if is_sampled and worker.is_alive and worker.sweeps_missed == 1:
                return []  # It started during the sweep.
            self._sampled.pop(pid, None)
            del self._followed[pid]
        elif not (is_sampled or worker.published):
            del self._followed[pid]
        worker.known = self._workers.get(worker.key) or worker.known
        spans = worker.take_calls()
        # The offset wavers, and a running call must keep its time from one snapshot to the next.
        if spans and abs((offset := self._clock.now() - now) - self._clock_offset) > 0.5:
            self._clock_offset = offset
        return [self._reading(worker, span) for span in spans]

    def _reading(self, worker: FollowedWorker, span: Span) -> CallReading:
        key, offset = worker.key, self._clock_offset
        return CallReading(
            key, span.name[1], span.began + offset, span.ended and span.ended + offset, span.level,
            span.rise, span.kept, max(span.joint_rise, span.rise), span.calls, span.is_first,
            span.overlaps, worker.log.rank,
        )  # fmt: skip
