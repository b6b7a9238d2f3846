"""Where notices are published, and where every view finds them."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence

from ray_memory_exporter.notices.levels import JudgedLevels
from ray_memory_exporter.notices.notice import Notice

log = logging.getLogger(__name__)

MAX_RECENT = 100


class NoticeBoard:
    """Any thread may call any method. `earlier` were published before a restart."""

    def __init__(self, earlier: Sequence[Notice] = ()) -> None:
        self._lock = threading.RLock()  # Every subscriber gets the notices in the same order.
        self._subscribers: list[Callable[[Notice], None]] = []
        self._recent: deque[Notice] = deque(earlier, MAX_RECENT)
        self._standing: Sequence[Notice] = ()
        self.levels = JudgedLevels()

    def subscribe(self, subscriber: Callable[[Notice], None]) -> None:
        """It is called on the publisher's thread, so it must not wait for anything."""
        with self._lock:
            self._subscribers.append(subscriber)

    def publish(self, notice: Notice) -> None:
        with self._lock:
            self._recent.append(notice)
            for subscriber in self._subscribers:
                try:
                    subscriber(notice)
                except Exception:
                    log.exception("A notice could not be passed on")

    def set_standing(self, notices: Sequence[Notice]) -> None:
        self._standing = notices

    def standing(self) -> Sequence[Notice]:
        """The alerts that hold now, in today's figures, the most severe first."""
        return self._standing

    def recent(self) -> Sequence[Notice]:
        """What was published, oldest first."""
        return list(self._recent.copy())
