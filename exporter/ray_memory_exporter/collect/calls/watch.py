"""Measures calls from outside, on a thread of its own.

Reading every worker many times a second would cost too much, so `movers` chooses whom to sample.
This module keeps the schedule, and makes the reads that can hang. On a node where nothing happens,
it rests.
"""

import contextlib
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from ray_memory_exporter.collect.calls.call_log import Name, Span
from ray_memory_exporter.collect.calls.followed_worker import FollowedWorker
from ray_memory_exporter.collect.calls.movers import UNEXPLAINED, Movers, new_budget
from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.collect_settings import CollectSettings
from ray_memory_exporter.model.readings import CallReading, Process, ProcessKey, Segments, Worker
from ray_memory_exporter.sources import worker_memory
from ray_memory_exporter.sources.system import System
from ray_memory_exporter.sources.worker_memory import KeptOpen
from ray_memory_exporter.support.clock import Clock

log = logging.getLogger(__name__)

_STEADY_SECONDS = 0.17  # A spike of 200 ms cannot fall between two samples.
_FAST_SECONDS, _FAST_FOR_SECONDS = 0.025, 0.1  # while a call's memory climbs
_STUCK_SECONDS = 2.0
_PEAK_SECONDS = 30.0  # An older call is not expected to give its memory back at any moment.
# Sampling rests when no worker has moved for so long, until the machine allocates so much at once.
_AWAKE_SECONDS, _WAKING_BYTES = 600.0, 32 << 20

T = TypeVar("T")


class _Replaced(Exception):
    """A read hung, and another thread has taken over."""


class CallWatch:
    """Samples workers between sweeps, and gives each sweep their calls.

    `on_extreme` is called when the machine holds more or less than at any time since `read`.
    """

    def __init__(
        self,
        settings: CollectSettings,
        system: System,
        clock: Clock,
        on_extreme: Callable[[], None],
    ) -> None:
        self._procfs, self._clock, self._on_extreme = settings.procfs, clock, on_extreme
        self._system, self._movers = system, Movers(settings, system, clock)
        self._is_enabled = sys.platform == "linux" and "processes" in settings.collectors
        self._fast = new_budget(settings, clock)
        self._lock = threading.Lock()  # It is never held across a read that can wait.
        self._is_awake = threading.Event()
        self._thread: threading.Thread | None = None
        self._waiting_for: tuple[FollowedWorker, float] | None = None
        self._meminfo: KeptOpen | None = None
        self._woken_at = math.inf if settings.job else -math.inf  # Under `run` it never rests.
        self._allocated: int | None = None  # by the machine since it booted; None unless resting
        self._lowest = self._highest = 0  # that the machine has held since the last sweep
        self._climbed_at = -math.inf  # when a running call last reached a new height
        self._asked_at = 0.0  # when titles and mappings were last considered
        self._has_running_calls = False
        self._peak_began = -math.inf  # of the newest running call that holds much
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
        if not self._movers.raylets:
            return
        self._allocated = None
        if now - max(self._woken_at, self._movers.moved_at) > _AWAKE_SECONDS:
            # This counter also shows a spike that has come and gone, so the next one is measured.
            allocated = worker_memory.ever_allocated(self._procfs)
            if allocated is None or allocated - (before or allocated) >= _WAKING_BYTES:
                self._woken_at = now
            else:
                self._allocated = allocated
        self._wake_or_rest()

    @property
    def is_resting(self) -> bool:
        return not self._movers.raylets or self._allocated is not None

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
        now, movers = self._clock.monotonic(), self._movers
        machine, shared = self._read_machine()
        if not self._lowest - UNEXPLAINED < machine + shared < self._highest + UNEXPLAINED:
            self._lowest = min(self._lowest, machine + shared)
            self._highest = max(self._highest, machine + shared)
            self._on_extreme()
        # One worker's rise can hide another's fall, and titles change with no move.
        is_due = movers.moved_at >= self._asked_at or (
            self._has_running_calls and now - self._asked_at >= 1
        )
        # When workers take turns, one can take just what another's call gives back.
        may_hand_over = now - self._peak_began < _PEAK_SECONDS
        if not (movers.has_moved(now, machine, shared) or is_due or may_hand_over):
            return self._pause(now)
        cpu, is_fast = self._clock.thread_cpu(), now - movers.sampled_at < _STEADY_SECONDS
        with self._lock:
            if now < movers.sampled_at:
                return 0.0  # A sweep has come between.
            movers.sample(now, machine, shared)
            remapped = [each for each in movers.sampled.values() if each.may_have_new_shared]
        if not (is_due or remapped or movers.moved_at == now):
            return self._pause(now)
        self._asked_at = now
        try:
            for worker in remapped:
                self._look_at_shared(worker, now)
            with self._lock:
                untitled = [each for each in movers.sampled.values() if each.wants_title(now)]
            titles = [self._wait_for(each, each.read_title, now) for each in untitled]
        except _Replaced:
            return 0.0
        with self._lock:
            for worker, title in zip(untitled, titles, strict=True):
                worker.see_title(now, title)
                if title.startswith(b"ray::"):
                    movers.find_agent(worker, now)
            self._join_rises()
        if is_fast:
            self._fast.spend(self._clock.thread_cpu() - cpu)
        return self._pause(now)

    def _wait_for(self, worker: FollowedWorker, read: Callable[[Any], T], argument: object) -> T:
        """Makes a read that can hang. Raises `_Replaced` if a new thread took over meanwhile."""
        waiting = self._waiting_for = worker, self._movers.sampled_at
        try:
            return read(argument)
        finally:
            worker.is_stuck = False
            if self._waiting_for is not waiting:
                raise _Replaced
            self._waiting_for = None

    def _look_at_shared(self, worker: FollowedWorker, now: float) -> None:
        """Reads a worker's own shared memory, unless the budget for that is used up."""
        if not self._movers.mapping.is_left:
            worker.shared_waits_since = min(worker.shared_waits_since, now)
            return
        cpu = self._clock.thread_cpu()
        size = self._wait_for(worker, worker.read_own_shared, self._system.segments)
        self._movers.mapping.spend(self._clock.thread_cpu() - cpu)
        with self._lock:
            worker.see_own_shared(now, size)
            self._movers.moved_at = max(self._movers.moved_at, worker.moved_at)

    def _pause(self, now: float) -> float:
        is_fast = now - self._climbed_at < _FAST_FOR_SECONDS and self._fast.is_left
        return _FAST_SECONDS if is_fast else _STEADY_SECONDS

    def _read_machine(self) -> tuple[int, int]:
        try:
            self._meminfo = self._meminfo or KeptOpen(f"{self._procfs}/meminfo")
        except OSError:  # The scopes report that.
            return 0, 0
        return worker_memory.machine_memory(self._meminfo.read(2048))

    def _join_rises(self) -> None:
        """Records, for each running call, the most that its method has added in all workers."""
        together: dict[tuple[int, Name], list[Span]] = {}
        for worker in self._movers.sampled.values():
            for name, span in worker.log.running.items():
                if span.above == span.rise:
                    self._climbed_at = max(self._climbed_at, worker.moved_at)
                together.setdefault((worker.raylet, name), []).append(span)
        self._has_running_calls = bool(together)
        holding = (s.began for spans in together.values() for s in spans if s.above >= UNEXPLAINED)
        self._peak_began = max(holding, default=-math.inf)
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
        overlaps: Mapping[ProcessKey, int],
    ) -> list[CallReading]:
        """Takes a sweep's findings, and returns the calls that run, ended or were cut short."""
        if self._thread is None:
            return []
        try:
            with self._lock:
                self._replace_stuck_thread()
                # What has just moved must be found while the sizes from before are still at hand.
                now, (machine, shared) = self._clock.monotonic(), self._read_machine()
                self._movers.sample(now, machine, shared)
                self._lowest = self._highest = machine + shared
                calls = self._movers.take_sweep(
                    now, processes, workers, set(raylets), segments, overlaps
                )
                self._wake_or_rest()
                # The offset wavers, and a running call must keep its time in each snapshot.
                if abs((offset := self._clock.now() - now) - self._clock_offset) > 0.5:
                    self._clock_offset = offset
                return [self._reading(worker, span) for worker, span in calls]
        except Exception as error:
            self._fail(error)
            return []

    def _replace_stuck_thread(self) -> None:
        """Starts a new thread if the old one has ended, or hangs on a wedged worker."""
        waiting = self._waiting_for
        if waiting and self._clock.monotonic() - waiting[1] > _STUCK_SECONDS:
            waiting[0].is_stuck, self._waiting_for = True, None
            self.start()
        elif self._thread and not self._thread.is_alive():
            self.start()

    def _reading(self, worker: FollowedWorker, span: Span) -> CallReading:
        key, offset = worker.key, self._clock_offset
        return CallReading(
            key, span.name[1], span.began + offset, span.ended and span.ended + offset, span.level,
            span.rise, span.kept, max(span.joint_rise, span.rise), span.calls, span.is_first,
            span.overlaps, worker.log.rank,
        )  # fmt: skip
