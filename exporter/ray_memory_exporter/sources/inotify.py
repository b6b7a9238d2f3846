"""Which files of a folder were written to, so that thousands of idle logs cost nothing."""

import contextlib
import select
import sys

from ray_memory_exporter.sources.files import Folder

if sys.platform == "linux":
    from inotify_simple import INotify, flags


class FolderWatch:
    """Where the system cannot watch, `changes` answers None, which means "look at everything"."""

    def __init__(self) -> None:
        self._inotify: INotify | None = None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # The user has no inotify instance left.
                self._inotify = INotify(nonblocking=True)

    def add(self, folder: Folder) -> None:
        if self._inotify:
            try:
                mask = flags.MODIFY | flags.MOVED_TO | flags.CREATE
                self._inotify.add_watch(folder.reopen_path, mask)
            except OSError:
                self._inotify = None

    def pending(self) -> bool:
        if not (inotify := self._inotify):
            return False
        poller = select.poll()
        poller.register(inotify, select.POLLIN)
        return bool(poller.poll(0))

    def changes(self) -> set[str] | None:
        if not self._inotify:
            return None
        events = self._inotify.read(timeout=0)
        if any(event.mask & flags.Q_OVERFLOW for event in events):
            return None
        return {event.name for event in events}
