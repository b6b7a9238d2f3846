"""Notices and log records on standard error, among the job's own output."""

import contextlib
import logging
import math
import queue
import threading
from collections import deque

from ray_memory_exporter.model.events import CAUSES
from ray_memory_exporter.notices.deaths import incident_line
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run.messages import say

_MOST_WAITING = 200


class Terminal(logging.Handler):
    """Prints on a thread of its own, since a paused terminal or a full pipe blocks the writer."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: queue.Queue[tuple[str, ...]] = queue.Queue(_MOST_WAITING)
        self._deaths: deque[Notice] = deque(maxlen=_MOST_WAITING)
        threading.Thread(target=self._run, name="terminal", daemon=True).start()

    def say(self, *lines: str) -> None:
        with contextlib.suppress(queue.Full):
            self._waiting.put_nowait(lines)

    def show(self, notice: Notice) -> None:
        """Prints a notice. A death is held back, since the verdict will say it if the job ends."""
        if notice.kind in (*CAUSES, "job_failed"):
            self._deaths.append(notice)
        else:
            self._say_notice(notice)

    def show_deaths(self, until: float = math.inf, but: str | None = None) -> None:
        """Prints the deaths that were held back, except that whose incident has the path `but`."""
        while self._deaths and self._deaths[0].time <= until:
            notice = self._deaths.popleft()
            if not (but and incident_line(but) in notice.details):
                self._say_notice(notice)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(*self.format(record).splitlines())

    def drain(self) -> None:
        self._waiting.join()

    def _say_notice(self, notice: Notice) -> None:
        self.say(notice.text, *(f"  {line}" for line in notice.details))

    def _run(self) -> None:
        while True:
            say(*self._waiting.get())
            self._waiting.task_done()
