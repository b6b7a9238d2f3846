"""Puts on the board what each sweep and each incident gives to say."""

import threading
from collections.abc import Iterable

from ray_memory_exporter.deaths.recorder import Recorded
from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.history.levels import levels
from ray_memory_exporter.model.snapshot import Snapshot
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.deaths import DeathWatch
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.notices.tracker import NoticeTracker


class Announcer:
    """Any thread may call it."""

    def __init__(self, board: NoticeBoard, thresholds: LevelThresholds) -> None:
        self._board, self._lock = board, threading.Lock()
        self._tracker, self._deaths = (
            NoticeTracker(thresholds),
            DeathWatch(thresholds.shutdown_seconds),
        )

    def observe(self, snapshot: Snapshot, outlook: Outlook) -> None:
        with self._lock:
            notices = self._tracker.update(snapshot, levels(snapshot), outlook)
            self._board.set_standing(self._tracker.standing)
            self._board.levels = self._tracker.levels
            self._publish(notices + self._deaths.observe(snapshot))

    def hear(self, recorded: Recorded, ended_the_job: bool = False) -> None:
        """A crash is announced at once only if it is known to have ended the job."""
        with self._lock:
            self._publish(self._deaths.hear(recorded, ended_the_job))

    def _publish(self, notices: Iterable[Notice]) -> None:
        for notice in notices:
            self._board.publish(notice)
