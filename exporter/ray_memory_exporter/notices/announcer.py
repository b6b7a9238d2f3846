"""Puts on the board what each sweep and each incident gives to say."""

from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.history.levels import levels
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.notices.tracker import NoticeTracker
from ray_memory_exporter.snapshot import Snapshot


class Announcer:
    def __init__(self, board: NoticeBoard) -> None:
        self._board = board
        self._tracker = NoticeTracker(LevelThresholds())

    def observe(self, snapshot: Snapshot, outlook: Outlook) -> None:
        notices = self._tracker.update(snapshot, levels(snapshot), outlook)
        self._board.set_standing(self._tracker.standing)
        for notice in notices:
            self._board.publish(notice)
