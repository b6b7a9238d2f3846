"""The schedule: sample each second; sweep when asked, when memory moves fast, and now and then."""

import contextlib
import ctypes
import logging
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ray_memory_exporter.attribution.assembler import Assembler
from ray_memory_exporter.collect.job import job_usage_now
from ray_memory_exporter.collect.node import (
    BACKGROUND,
    ONCE,
    QUIET,
    SCRAPE,
    WATCHFUL,
    Node,
    Pace,
    local_system,
)
from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.job import about_the_job
from ray_memory_exporter.forecast.outlook import Outlook, stored_warnings
from ray_memory_exporter.history.levels import levels, memory_of
from ray_memory_exporter.history.series import Past
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.blind_spots import Blind, BlindSpot
from ray_memory_exporter.model.readings import JOB, Collector
from ray_memory_exporter.model.snapshot import Identity, Snapshot
from ray_memory_exporter.notices.kinds import COUNTED_EVENTS
from ray_memory_exporter.settings import Settings
from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.support.clock import SYSTEM_CLOCK, Clock

if TYPE_CHECKING:
    from ray_memory_exporter.history.store import HistoryStore

log = logging.getLogger(__name__)

_M_ARENA_MAX = -8
_TICK_SECONDS = 1.0
_SHARE_SECONDS = 0.5  # Scrapes this close together get one snapshot.
# Unasked sweeps are spaced by what the last one cost, so a large node sweeps less often.
_WANTED_CPU_SHARE, _BUSY_CPU_SHARE, _IDLE_CPU_SHARE = 0.1, 0.02, 0.001
_IDLE_SECONDS = (5.0, 18.0)
# Under `run` nothing scrapes, and a job of two minutes must be judged.
_JOB_CPU_SHARE, _JOB_SECONDS = 0.015, (0.8, 5.0)
_JITTER = (1.0, 1.25)  # Sweeps in step with a job's cycle would always see the same phase of it.


class Moment(NamedTuple):
    """What one sweep saw, and what the forecast made of it."""

    snapshot: Snapshot
    outlook: Outlook


class Monitor:
    """All reading happens on one thread, started by `start`. `store` outlasts a restart."""

    def __init__(
        self,
        settings: Settings,
        store: "HistoryStore | None" = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._clock, self._has_job = clock, settings.job is not None
        self.system = local_system(settings)
        self._node = Node(settings, self.system, clock)
        events = (*COUNTED_EVENTS, *(pattern.event for pattern in settings.file.patterns))
        self._assembler = Assembler(settings.max_processes, events)
        self._settings = settings
        self._spot_sources: list[Callable[[], Iterable[BlindSpot]]] = []
        self.deaths = self._assembler.deaths
        self._is_wanted: Callable[[], bool] = bool
        past, warnings = store.load(self.system.boot_time())[:2] if store else (Past(), ())
        self.history = History(past)
        self._forecaster = Forecaster(
            self.history, settings.file.forecast, stored_warnings(warnings), settings.file.buffers
        )
        self.latest: Moment | None = None
        self._listeners: list[Callable[[Moment], None]] = []
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)
        self._is_stopped = False
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._wanted: Future[Moment] | None = None
        self._shared: tuple[Future[Moment], float] | None = None
        self._swept_at = self._ticked_at = self._clock.monotonic()
        self._sweep_cost = self._quiet_sweep_at = 0.0
        self._reported: dict[tuple[str, str], BlindSpot] = {}

    def subscribe(self, listener: Callable[[Moment], None]) -> None:
        """`listener` gets every moment, on the monitor's thread, and must not block."""
        self._listeners.append(listener)

    def show_blind_spots(self, source: Callable[[], Iterable[BlindSpot]]) -> None:
        """Each snapshot will also have those that `source` returns. It must not block."""
        self._spot_sources.append(source)

    def sweep_also_when(self, is_wanted: Callable[[], bool]) -> None:
        """`is_wanted` is asked about once a second, on the monitor's thread."""
        self._is_wanted = is_wanted

    def usage_now(self, scope: str) -> int | None:
        """Reads a scope's usage without a sweep. Any thread may call this method and the next."""
        if scope == JOB and self.latest and (job := self.latest.snapshot.job):
            return job_usage_now(job, self._settings.procfs)
        return self._node.usage_now(scope)

    def log_folder(self, ray_session: str) -> Folder | None:
        return self._node.log_folder(ray_session)

    def read_once(self) -> Moment:
        """One patient sweep, for use before `start` or instead of it."""
        return self._sweep(ONCE)

    def start(self) -> None:
        if sys.platform == "linux":
            # glibc would give each probe's thread a heap of its own, and keep them all.
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
        self._node.calls.start()
        self._thread.start()

    def stop(self, seconds: float) -> None:
        """Waits at most `seconds` for a sweep that is under way."""
        self._is_stopped = True
        self._node.calls.stop()
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(seconds)

    def sweep_now(self, seconds: float) -> Moment | None:
        """A sweep that began after this call, or else the latest that `seconds` allow."""
        deadline = self._clock.monotonic() + seconds
        with contextlib.suppress(Exception):  # It was late, or its failure has been logged.
            if under_way := self._wanted:
                under_way.result(seconds)
            self.request(share_seconds=0).result(deadline - self._clock.monotonic())
        return self.latest

    @property
    def is_healthy(self) -> bool:
        return self._clock.monotonic() - self._ticked_at < 60

    def request(self, share_seconds: float = _SHARE_SECONDS) -> Future[Moment]:
        """A fresh snapshot. Callers who ask together share one sweep."""
        with self._lock:
            if self._shared and self._clock.monotonic() - self._shared[1] < share_seconds:
                return self._shared[0]
            if self._wanted is None:
                self._wanted = Future()
                self._wanted.set_running_or_notify_cancel()  # No one caller may cancel it.
                self._wake.set()
            return self._wanted

    def _run(self) -> None:
        self._tick(first=True)
        while not self._is_stopped:
            self._wake.wait(max(0.0, self._until_tick()))
            self._wake.clear()
            if (wanted := self._wanted) and not self._is_stopped:
                self._answer(wanted)
            # However often sweeps are asked for, each second's work must still be done.
            if self._until_tick() <= 0 and not self._is_stopped:
                self._tick()

    def _until_tick(self) -> float:
        due_at = self._ticked_at + _TICK_SECONDS
        if self._quiet_sweep_at > self._ticked_at:
            due_at = min(due_at, self._quiet_sweep_at)
        return due_at - self._clock.monotonic()

    def _tick(self, first: bool = False) -> None:
        self._ticked_at = self._clock.monotonic()
        try:
            self._node.tick()
            if pace := SCRAPE if first else self._due_pace():
                self._sweep(pace)
        except Exception:
            log.exception("A sweep failed")

    def _answer(self, wanted: Future[Moment]) -> None:
        try:
            moment = self._sweep(SCRAPE)
        except Exception as error:
            log.exception("A sweep failed")
            self._share(wanted).set_exception(error)
        else:
            self._share(wanted).set_result(moment)

    def _share(self, wanted: Future[Moment]) -> Future[Moment]:
        with self._lock:
            self._shared, self._wanted = (wanted, self._clock.monotonic()), None
        return wanted

    def _due_pace(self) -> Pace | None:
        now = self._clock.monotonic()
        is_overdue = now >= self._quiet_sweep_at
        if self._has_job and is_overdue:
            return WATCHFUL
        if now - self._swept_at > self._sweep_cost / _WANTED_CPU_SHARE and self._is_wanted():
            return BACKGROUND
        is_affordable = now - self._swept_at > self._sweep_cost / _BUSY_CPU_SHARE
        if (is_overdue or is_affordable) and self._node.is_eventful:
            return BACKGROUND
        return QUIET if is_overdue else None

    def _sweep(self, pace: Pace) -> Moment:
        cpu, self._swept_at = self._clock.thread_cpu(), self._clock.monotonic()
        holders = [subject.holder for subject in self.latest.outlook.growth] if self.latest else []
        growing = {holder.key for holder in holders if isinstance(holder, Identity)}
        snapshot = self._assembler.assemble(self._node.sweep(pace), growing)
        if spots := [spot for source in self._spot_sources for spot in source()]:
            snapshot = replace(snapshot, blind_spots=[*snapshot.blind_spots, *spots])
        moment = self.latest = self._with_forecast(snapshot)
        self._sweep_cost = self._clock.thread_cpu() - cpu
        share = _JOB_CPU_SHARE if self._has_job else _IDLE_CPU_SHARE
        shortest, longest = _JOB_SECONDS if self._has_job else _IDLE_SECONDS
        pause = min(max(self._sweep_cost / share, shortest), longest)
        if self._wanted and not self._has_job:
            pause = longest  # The next scrape will usually come first.
        self._quiet_sweep_at = self._swept_at + pause * self._clock.jitter(*_JITTER)
        self._report(moment.snapshot)
        for listener in self._listeners:
            try:
                listener(moment)
            except Exception:
                log.exception("A snapshot could not be recorded")
        return moment

    def _with_forecast(self, snapshot: Snapshot) -> Moment:
        """Adds the forecast. If it fails, its last warnings stand and a blind spot says so."""
        started, spots = self._clock.monotonic(), []
        try:
            outlook = self._forecast(snapshot)
        except Exception as error:
            last = self.latest.outlook if self.latest else Outlook(0.0)
            if not last.is_stale:
                log.exception("The forecast failed")
            outlook = replace(last, growth={}, rushes={}, is_stale=True)
            spots.append(Blind("forecast_failed", repr(error)).spot("forecast"))
        took = self._clock.monotonic() - started
        collectors = (
            *snapshot.collectors,
            Collector("forecast", not spots, took, outlook.time or None),
        )
        snapshot = replace(
            snapshot, collectors=collectors, blind_spots=[*snapshot.blind_spots, *spots]
        )
        return Moment(snapshot, outlook)

    def _forecast(self, snapshot: Snapshot) -> Outlook:
        current = levels(snapshot)
        self.history.record(snapshot.time, current, snapshot.new_events)
        # While a read fails, a missing scope may only be unread, and its warning stands.
        if all(
            each.success for each in snapshot.collectors if each.name in ("memory", "processes")
        ):
            self._forecaster.forget(memory_of(scope.name) for scope in snapshot.ended_scopes)
        has_guard = self._settings.guard is not None
        outlook = self._forecaster.update(snapshot.time, current, with_rushes=has_guard)
        return about_the_job(outlook, snapshot)

    def _report(self, snapshot: Snapshot) -> None:
        """Logs each blind spot when it appears, and a failure also when it ends."""
        spots = {(spot.collector, spot.reason): spot for spot in snapshot.blind_spots}
        for key, spot in spots.items():
            if key not in self._reported:
                level = logging.WARNING if spot.failure else logging.INFO
                log.log(level, "%s: %s %s", spot.collector, spot.cause, spot.mend)
        for key, spot in self._reported.items():
            if key not in spots and spot.failure:
                log.info("%s: recovered from %s", *key)
        self._reported = spots
