"""Finds the workers whose memory moves, and keeps those sampled.

What all processes hold is one cheap figure. When it moves, the workers that moved lately are read
first, and the others are searched only if those do not explain it.
"""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from itertools import islice

from ray_memory_exporter.collect.calls.call_log import MOVE, Span
from ray_memory_exporter.collect.calls.followed_worker import ChildSize, FollowedWorker, own_shared
from ray_memory_exporter.model.collect_settings import CollectSettings
from ray_memory_exporter.model.families import by_parent, with_descendants
from ray_memory_exporter.model.readings import Process, ProcessKey, Segments, Worker
from ray_memory_exporter.sources import worker_memory
from ray_memory_exporter.sources.system import System
from ray_memory_exporter.sources.worker_memory import anonymous_of
from ray_memory_exporter.support.budget import Budget
from ray_memory_exporter.support.clock import Clock

# Of a core, each for sampling fast, for searching in vain, and for reading mappings.
_CPU_SHARE, _JOB_CPU_SHARE = 0.0003, 0.005
_FIRST_CPU_SECONDS, _MOST_CPU_SECONDS = 0.01, 0.05
UNEXPLAINED = 8 << 20  # A move of this much that no sampled worker explains starts a search.
# Other programs move memory too. So each search in vain doubles that amount, up to this factor and
# for this long.
_MOST_NOISE, _NOISE_SECONDS = 4, 10.0
_ALWAYS_SAMPLED, _MOST_SAMPLED, _IDLE_SECONDS = 16, 128, 30.0
_ALWAYS_SEARCHED = 8  # the largest actors; the rest within the budget
_MOST_OPEN_BULLETINS = 128
_VAIN_SEARCHES = 8  # for agents, in one sweep
_STARTING_SECONDS = 10.0  # A younger worker's agent may not have started yet.


def new_budget(settings: CollectSettings, clock: Clock) -> Budget:
    share = _JOB_CPU_SHARE if settings.job else _CPU_SHARE
    return Budget(clock, share, _MOST_CPU_SECONDS, _FIRST_CPU_SECONDS)


class Movers:
    """The workers that are followed. No read here waits for one, so a caller may hold a lock."""

    def __init__(self, settings: CollectSettings, system: System, clock: Clock) -> None:
        self._procfs, self._system, self._clock = settings.procfs, system, clock
        self._started = clock.monotonic()
        self._searching = new_budget(settings, clock)
        self.mapping = new_budget(settings, clock)
        # As of the last sweep
        self._processes: Mapping[int, Process] = {}
        self._workers: Mapping[ProcessKey, Worker] = {}
        self.raylets: set[int] = set()
        self._segments: Mapping[ProcessKey, Segments] = {}
        self._families: dict[int, list[int]] | None = None  # each worker's pid first
        self._unsearched: list[ProcessKey] = []  # for an agent
        # Since then
        self._sizes: dict[int, tuple[int, float]] = {}  # by pid, with the time of the reading
        self._newcomers: set[int] = set()

        self._followed: dict[int, FollowedWorker] = {}  # those that moved or have an agent
        self.sampled: dict[int, FollowedWorker] = {}
        self._machine = self._unexplained = 0  # anonymous memory
        self._shared = self._shared_at_search = 0
        self.sampled_at = self.moved_at = self._swept_at = self._in_vain_at = -math.inf
        self._unsolved_at = -math.inf  # when a search last left a move unexplained
        self._noise, self._unexplained_at_search = 1, 0

    def has_moved(self, now: float, machine: int, shared: int) -> bool:
        """Whether the machine's memory has moved by more than noise since the last sample."""
        if now - self._in_vain_at > _NOISE_SECONDS:
            self._noise = 1
        return max(abs(machine - self._machine), abs(shared - self._shared)) >= self._noise * MOVE

    def sample(self, now: float, machine: int, shared: int) -> None:
        """Reads the sampled workers, and searches for the part of a move that they leave."""
        self._unexplained += machine - self._machine if self._machine else 0
        self._machine, self._shared, self.sampled_at = machine, shared, now
        moved = 0
        for worker in self.sampled.values():
            if gain := worker.sample(now):
                self._unexplained -= gain
                self.moved_at, moved = max(self.moved_at, worker.moved_at), moved + abs(gain)
        if self._noise > 1:  # Other programs are moving memory, and their fall can hide a rise.
            for family in islice(self._unsampled(), _ALWAYS_SEARCHED):
                self._start_if_moved(family, now)
            for pid in islice(self._find_families(), _ALWAYS_SEARCHED):
                self._meet_newcomers(worker_memory.children_of(self._procfs, pid), now)
        # A worker that is moving is not read at quite the same moment as the machine.
        if abs(self._unexplained) >= self._noise * UNEXPLAINED + moved // 2:
            self._search(now)
        if abs(self._shared - self._shared_at_search) >= self._noise * UNEXPLAINED:
            self._search_shared(now)

    def _search(self, now: float) -> None:
        """Looks for who moved, among the workers that are not sampled and among new processes."""
        is_thorough, sampled = self._searching.is_left, len(self.sampled)
        news = abs(self._unexplained - self._unexplained_at_search)
        if not is_thorough and news < self._noise * UNEXPLAINED:
            return
        cpu = self._clock.thread_cpu()
        for family in islice(self._unsampled(), None if is_thorough else _ALWAYS_SEARCHED):
            self._start_if_moved(family, now)
            if abs(self._unexplained) < UNEXPLAINED:
                break
        else:
            if is_thorough:
                names = os.listdir(self._procfs)
                self._meet_newcomers({int(name) for name in names if name.isdigit()}, now)
                self._unexplained = 0  # The rest is no worker's.
        self._unexplained_at_search = self._unexplained
        if abs(self._unexplained) >= UNEXPLAINED:
            self._unsolved_at = now
        if len(self.sampled) == sampled:
            self._noise, self._in_vain_at = min(2 * self._noise, _MOST_NOISE), now
            self._searching.spend(self._clock.thread_cpu() - cpu if is_thorough else 0)

    def _search_shared(self, now: float) -> None:
        """Starts to sample the workers whose shared memory has moved.

        Most shared memory is the object store's, so the machine's figure cannot end this search
        early.
        """
        cpu, is_thorough = self._clock.thread_cpu(), self.mapping.is_left
        self._shared_at_search = self._shared
        for pid, family in self._find_families().items() if is_thorough else ():
            shared = pid not in self.sampled and worker_memory.shared_of(self._procfs, pid)
            if shared and abs(shared - self._processes[pid].shared) >= UNEXPLAINED:
                self._start_if_moved(family, now, anyway=True)
        self.mapping.spend(self._clock.thread_cpu() - cpu)

    def _unsampled(self) -> Iterator[list[int]]:
        return (each for pid, each in self._find_families().items() if pid not in self.sampled)

    def _find_families(self) -> dict[int, list[int]]:
        """Returns each worker's pid with those of its descendants, large actors first.

        A worker whose logs cannot be read is known as its raylet's child.
        """
        if self._families is None:
            found, others = [], []
            for process in self._processes.values():
                worker = self._workers.get(process.key)
                if worker.role in ("actor", "task") if worker else process.parent in self.raylets:
                    found.append((bool(worker and worker.actor_id), process.anonymous, process))
                elif not worker:
                    others.append(process)
            children = by_parent(others)
            self._families = {
                first.pid: [each.pid for each in with_descendants(first, children)]
                for *_, first in sorted(found, reverse=True)
            }
        return self._families

    def _start_if_moved(self, family: list[int], now: float, anyway: bool = False) -> None:
        """Starts to sample a worker if its family's memory has moved since it was last read."""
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

    def _meet_newcomers(self, pids: set[int], now: float) -> None:
        """Starts to sample those workers and children that have started since the last sweep."""
        unmet = pids - self._newcomers - self.sampled.keys()
        for pid in sorted(pid for pid in unmet if pid not in self._processes):
            size = anonymous_of(self._procfs, pid) or 0
            found = worker_memory.newcomer(self._procfs, pid)
            if found and found.forked and size == anonymous_of(self._procfs, found.parent):
                continue  # It may be about to run a program, and then inherits nothing.
            self._newcomers.add(pid)
            if found and found.parent in self.raylets:
                self._start_sampling(self._follow(found.key, found.parent), size, {}, now)
            elif found and (worker := self._worker_above(found.parent, now)):
                parent = worker.children.get(found.parent)
                size = (parent.anonymous if parent else worker.size) if found.forked else 0
                worker.adopt(pid, ChildSize(size, size))
                self._unexplained -= worker.sample(now)
                self.moved_at = now

    def _worker_above(self, parent: int, now: float) -> FollowedWorker | None:
        """Returns the worker whose family has this pid, and starts to sample it."""
        for pid, family in self._find_families().items():
            if pid not in self.sampled and parent in family:
                self._start_if_moved(family, now, anyway=True)
        sampled = self.sampled.items()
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
        if len(self.sampled) >= _MOST_SAMPLED:
            return  # until a sweep lets idle ones go
        process, segments = self._processes.get(worker.key[0]), self._segments.get(worker.key, {})
        with contextlib.suppress(OSError):
            worker.start_sampling(
                size, own_shared(segments, process.shared if process else 0), children
            )
            if worker.key in self._workers:
                self.find_agent(worker, now)
            worker.sample(now)
            self.sampled[worker.key[0]] = worker
            self.moved_at = worker.moved_at = now

    def find_agent(self, worker: FollowedWorker, now: float) -> None:
        """Looks for a worker's agent. Most start early, so an older worker is searched less."""
        if not worker.published and now >= worker.next_search:
            age = max(0.0, self._system.uptime() - worker.key[1])
            worker.next_search = now + age / 2
            since = self._started if now - age < self._started else -math.inf
            agents = sum(1 for each in self._followed.values() if each.published)
            worker.find_agent(since, stays_open=agents < _MOST_OPEN_BULLETINS)

    def take_sweep(
        self,
        now: float,
        processes: Mapping[int, Process],
        workers: Mapping[ProcessKey, Worker],
        raylets: set[int],
        segments: Mapping[ProcessKey, Segments],
        overlaps: Mapping[ProcessKey, int],
    ) -> list[tuple[FollowedWorker, Span]]:
        """Takes a sweep's findings, and returns the calls that run, ended or were cut short."""
        if workers is not self._workers:
            # Workers can start faster than they are searched, so those that have ended must go.
            self._unsearched = [key for key in self._unsearched if key in workers]
            self._unsearched += workers.keys() - self._workers.keys()
        self._processes, self._workers, self.raylets = processes, workers, raylets
        self._segments, self._families, self._sizes, self._newcomers = segments, None, {}, set()
        self._swept_at = self.sampled_at
        self._find_idle_agents(now)
        self._update_sampled(now, overlaps)
        followed = list(self._followed.values())
        return [(worker, span) for worker in followed for span in self._take_calls(worker, now)]

    def _find_idle_agents(self, now: float) -> None:
        """Looks for agents in new workers that are not sampled, whose calls may use a GPU."""
        again, in_vain = [], 0
        while self._unsearched and in_vain < _VAIN_SEARCHES:
            key = self._unsearched.pop()
            known, process = self._workers.get(key), self._processes.get(key[0])
            if known and process and known.role in ("actor", "task"):
                self.find_agent(worker := self._follow(key, process.parent), now)
                in_vain += not worker.published
                if not worker.published and self._system.uptime() - key[1] < _STARTING_SECONDS:
                    again.append(key)
        self._unsearched[:0] = again

    def _update_sampled(self, now: float, overlaps: Mapping[ProcessKey, int]) -> None:
        """Stops sampling idle workers, and tells the others of new children and copied pages."""
        idlest_first = sorted(self.sampled.values(), key=lambda each: each.moved_at)
        for worker in idlest_first[:-_ALWAYS_SAMPLED]:
            if now - worker.moved_at > _IDLE_SECONDS:
                self.sampled.pop(worker.key[0]).stop_sampling(now)
        parents = {pid: w for w in self.sampled.values() for pid in (w.key[0], *w.children)}
        for pid, process in self._processes.items() if parents else ():
            if (
                process.parent in parents
                and pid not in parents
                and process.key not in self._workers
            ):
                parents[pid] = parents[process.parent]
                parents[pid].adopt(pid, self._child(pid, process.anonymous))
        for (pid, started), overlap in overlaps.items():
            if pid in parents:
                worker = parents[pid]
                worker.see_overlap(now, pid, now - (self._system.uptime() - started), overlap)
                self.moved_at = max(self.moved_at, worker.moved_at)

    def _take_calls(self, worker: FollowedWorker, now: float) -> list[Span]:
        """Returns a worker's calls, and forgets it if it has ended or has nothing more to tell."""
        pid, is_sampled = worker.key[0], worker.key[0] in self.sampled
        process = self._processes.get(pid)
        if not is_sampled:
            worker.sample(now)
        if not process or process.key != worker.key:
            worker.sweeps_missed += 1
            if is_sampled and worker.is_alive and worker.sweeps_missed == 1:
                return []  # It started during the sweep.
            self.sampled.pop(pid, None)
            del self._followed[pid]
        elif not (is_sampled or worker.published):
            del self._followed[pid]
        worker.known = self._workers.get(worker.key) or worker.known
        return worker.take_calls()
