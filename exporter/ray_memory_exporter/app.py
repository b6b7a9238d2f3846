"""Builds the exporter's parts, starts them and stops them. Nothing else owns the process."""

import logging
import os
import signal
import socket
import threading
from functools import partial
from typing import TYPE_CHECKING, NoReturn, Protocol

from ray_memory_exporter import __version__
from ray_memory_exporter.deaths.recorder import Recorder
from ray_memory_exporter.deaths.store import Store
from ray_memory_exporter.monitor import Moment, Monitor
from ray_memory_exporter.notices.announcer import Announcer
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.notice import stored_notices
from ray_memory_exporter.settings import Settings
from ray_memory_exporter.sources.system import host_name
from ray_memory_exporter.support.clock import SYSTEM_CLOCK, Clock
from ray_memory_exporter.views import guard_metrics
from ray_memory_exporter.views.metrics import render_thresholds
from ray_memory_exporter.views.status import Status
from ray_memory_exporter.views.web.port import Port

if TYPE_CHECKING:
    from ray_memory_exporter.history.store import HistoryStore
    from ray_memory_exporter.views.slack import Webhook

log = logging.getLogger(__name__)

STOP_SECONDS = 5.0  # Docker waits ten before it kills.


class Part(Protocol):
    """Something with a thread of its own."""

    def start(self) -> None: ...

    def stop(self) -> None:
        """Finishes what must not be lost. It may block: the app does not wait for ever."""


def _history_store(settings: Settings, clock: Clock) -> "HistoryStore | None":
    if not settings.history_directory:
        return None
    try:
        from ray_memory_exporter.history.store import HistoryStore
    except ImportError as error:  # Python can be built without SQLite.
        log.warning("The history is kept in memory only: %s", error)
        return None
    return HistoryStore(settings.history_directory, host_name(), settings.listen_address, clock)


def _note(store: "HistoryStore", moment: Moment) -> None:
    store.note(moment.snapshot, [each._asdict() for each in moment.outlook.warnings])


class App:
    """The whole exporter. Building it raises `UserError` for bad settings, and starts nothing."""

    def __init__(
        self,
        settings: Settings,
        clock: Clock = SYSTEM_CLOCK,
        port: Port | None = None,
        webhook: "Webhook | None" = None,
        serves: bool = True,
    ) -> None:
        """`port` and `webhook` are those of the settings, if the caller has opened them already.

        Unless it `serves`, there is no `web`, and no port is opened.
        """
        self._clock, self._serves = clock, serves
        store = _history_store(settings, clock)
        self.monitor = Monitor(settings, store, clock=clock)
        self.notices = NoticeBoard(stored_notices(store.earlier_notices) if store else ())

        self.incidents = Store(settings.incidents_directory, settings.job is not None)
        has_kernel_counter = self.monitor.system.kernel_kills() is not None
        self.recorder = Recorder(
            self.monitor.history.past, self.incidents.save, has_kernel_counter, clock
        )
        self.monitor.subscribe(lambda moment: self.recorder.observe(moment.snapshot))
        self.monitor.show_blind_spots(self.incidents.blind_spots)

        program = settings.job.program if settings.job else None
        self.status = Status(self.monitor, self.notices, self.incidents, program)

        self._parts: list[Part] = [self.incidents]
        if serves:
            from ray_memory_exporter.views.web.server import WebServer

            self.web = WebServer(
                self.monitor,
                self.status,
                port or Port(settings.listen_address, settings.web_config_file),
                lambda: render_thresholds(settings.file) + self._guard_metrics(),
            )
            self._parts.append(self.web)

        self.announcer = Announcer(self.notices, settings.file.alerts)
        self.monitor.subscribe(lambda moment: self.announcer.observe(*moment))
        self.recorder.subscribe(self.announcer.hear)
        self.slack = None
        if settings.slack_webhook_file is not None:
            from ray_memory_exporter.views.slack import SlackSender, Webhook

            self.slack = SlackSender(webhook or Webhook(settings.slack_webhook_file))
            if not settings.job:  # `run` speaks for all of a job's nodes at once.
                self.notices.subscribe(self.slack.send)
            self.monitor.show_blind_spots(self.slack.blind_spots)
            self._parts.append(self.slack)
        captures = None
        if settings.captures:
            from ray_memory_exporter.why.automatic import AutomaticCaptures

            latest, attach = (lambda: self.monitor.latest), self.recorder.attach_capture
            captures = AutomaticCaptures(latest, self.notices, attach, settings.procfs)
            self._parts.append(captures)
        self.guard = None
        if settings.guard:
            from ray_memory_exporter.guard.runner import GuardRunner

            self.guard = GuardRunner(
                settings, self.monitor, self.recorder, self.notices, clock, captures
            )
            self._parts.append(self.guard)
        if store:
            said = self.notices.recent
            store.follow(self.monitor.history.past, lambda: [each.to_json() for each in said()])
            self.notices.subscribe(lambda _: store.save_soon())
            self.monitor.subscribe(partial(_note, store))
            self.monitor.show_blind_spots(store.blind_spots)
            self._parts.append(store)

    def _guard_metrics(self) -> str:
        return guard_metrics.render(self.guard.counts) if self.guard else ""

    def start(self) -> None:
        for part in self._parts:
            part.start()
        self.monitor.start()
        if self._serves:
            log.info("ray-memory-exporter %s is listening on %s", __version__, self.web.address)

    def stop(self, seconds: float = STOP_SECONDS) -> None:
        """Returns within `seconds`. Parts stop side by side, so a hung one holds up no other."""
        deadline = self._clock.monotonic() + seconds
        self.monitor.stop(seconds / 5)
        self.recorder.flush()
        threads = [threading.Thread(target=part.stop, daemon=True) for part in self._parts]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - self._clock.monotonic()))

    def serve_until_signalled(self) -> NoReturn:
        """Runs until SIGTERM or Ctrl-C, and then ends the process."""
        # A signal may land on any thread. Each writes to this socket, which wakes the main one.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        self.start()
        reader.recv(1)
        self.stop()
        os._exit(0)  # An ordinary exit could wait for ever for a thread stuck in a driver.
