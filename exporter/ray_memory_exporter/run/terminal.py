"""Notices and log records on standard error, among the job's own output."""

import contextlib
import logging
import queue
import threading

from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run.messages import say

_MOST_WAITING = 200


class Terminal(logging.Handler):
    """It has a thread of its own, since a paused terminal or a full pipe blocks whoever writes."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: queue.Queue[tuple[str, ...]] = queue.Queue(_MOST_WAITING)
        self.shows_notices = True
        threading.Thread(target=self._run, name="terminal", daemon=True).start()

    def say(self, *lines: str) -> None:
        with contextlib.suppress(queue.Full):
            self._waiting.put_nowait(lines)

    def show(self, notice: Notice) -> None:
        if self.shows_notices:
            self.say(notice.text, *(f"  {line}" for line in notice.details))

    def emit(self, record: logging.LogRecord) -> None:
        self.say(*self.format(record).splitlines())

    def drain(self) -> None:
        self._waiting.join()

    def _run(self) -> None:
        while True:
            say(*self._waiting.get())
            self._waiting.task_done()
