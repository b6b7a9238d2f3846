"""The schedule: sample each second; sweep when asked, when memory moves fast, and now and then."""

import contextlib
import ctypes
import logging
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from ray_memory_exporter.attribution.assembler import Assembler
from ray_memory_exporter.blind_spots import BlindSpot
from ray_memory_exporter.collect.node import BACKGROUND, ONCE, SCRAPE, Node, Pace, local_system
from ray_memory_exporter.config import Settings
from ray_memory_exporter.notices.kinds import COUNTED_EVENTS
from ray_memory_exporter.recent import History
from ray_memory_exporter.snapshot import Snapshot

log = logging.getLogger(__name__)

_M_ARENA_MAX = -8
_TICK_SECONDS = 1.0
_SHARE_SECONDS = 0.5  # Scrapes this close together get one snapshot.
# Unasked sweeps are spaced by what the last one cost, so a large node sweeps less often.
_BUSY_CPU_SHARE, _IDLE_CPU_SHARE = 0.02, 0.0005
_IDLE_SECONDS = (5.0, 20.0)


class Monitor:
    """All reading happens on one thread, started by `start`."""

    def __init__(self, settings: Settings) -> None:
        self._node = Node(settings, local_system(settings))
        events = (*COUNTED_EVENTS, *(pattern.event for pattern in settings.file.patterns))
        self._assembler = Assembler(settings.max_processes, events)
        self.history = History()
        self._listeners: list[Callable[[Snapshot], None]] = [self.history.record]
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._wanted: Future[Snapshot] | None = None
        self._shared: tuple[Future[Snapshot], float] | None = None
        self._swept_at = self._ticked_at = time.monotonic()
        self._sweep_cost = 0.0
        self._reported: dict[tuple[str, str], BlindSpot] = {}

    def subscribe(self, listener: Callable[[Snapshot], None]) -> None:
        """`listener` gets every snapshot, on the monitor's thread, and must not block."""
        self._listeners.append(listener)

    def read_once(self) -> Snapshot:
        """One patient sweep, for use before `start` or instead of it."""
        return self._sweep(ONCE)

    def start(self) -> None:
        if sys.platform == "linux":
            # glibc would give each probe's thread a heap of its own, and keep them all.
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
        threading.Thread(target=self._run, name="monitor", daemon=True).start()

    @property
    def is_healthy(self) -> bool:
        return time.monotonic() - self._ticked_at < 60

    def request(self) -> Future[Snapshot]:
        """A fresh snapshot. Callers who ask together share one sweep."""
        with self._lock:
            if self._shared and time.monotonic() - self._shared[1] < _SHARE_SECONDS:
                return self._shared[0]
            if self._wanted is None:
                self._wanted = Future()
                self._wanted.set_running_or_notify_cancel()  # No one caller may cancel it.
                self._wake.set()
            return self._wanted

    def _run(self) -> None:
        self._step(first=True)
        while True:
            self._wake.wait(max(0.0, self._ticked_at + _TICK_SECONDS - time.monotonic()))
            self._step()

    def _step(self, first: bool = False) -> None:
        self._wake.clear()
        wanted, self._ticked_at = self._wanted, time.monotonic()
        try:
            if wanted:
                wanted.set_result(self._sweep(SCRAPE))
                return
            self._node.tick()
            if first or self._is_due():
                self._sweep(SCRAPE if first else BACKGROUND)
        except Exception as error:
            log.exception("A sweep failed")
            if wanted:
                wanted.set_exception(error)
        finally:
            if wanted:
                with self._lock:
                    self._shared, self._wanted = (wanted, time.monotonic()), None

    def _is_due(self) -> bool:
        since, (shortest, longest) = time.monotonic() - self._swept_at, _IDLE_SECONDS
        if since > min(max(self._sweep_cost / _IDLE_CPU_SHARE, shortest), longest):
            return True
        return since > self._sweep_cost / _BUSY_CPU_SHARE and self._node.is_eventful

    def _sweep(self, pace: Pace) -> Snapshot:
        cpu, self._swept_at = time.thread_time(), time.monotonic()
        snapshot = self._assembler.assemble(self._node.sweep(pace))
        self._sweep_cost = time.thread_time() - cpu
        self._report(snapshot)
        for listener in self._listeners:
            try:
                listener(snapshot)
            except Exception:
                log.exception("A snapshot could not be recorded")
        return snapshot

    def _report(self, snapshot: Snapshot) -> None:
        """Each blind spot is logged when it appears, and a failure when it ends."""
        spots = {(spot.collector, spot.reason): spot for spot in snapshot.blind_spots}
        for key, spot in spots.items():
            if key not in self._reported:
                level = logging.WARNING if spot.failure else logging.INFO
                log.log(level, "%s: %s %s", spot.collector, spot.cause, spot.mend)
        for key, spot in self._reported.items():
            if key not in spots and spot.failure:
                log.info("%s: recovered from %s", *key)
        self._reported = spots
