"""Works out which filesystem a job's writes went to, and groups them into bursts.

Linux counts what a process writes, but not where to, and a checkpoint's file is often closed
before anyone can look. So a write is placed by a file that is still open, or else on the filesystem
whose usage rose by about as much. Filesystems are known by their device numbers.
"""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ray_memory_exporter.model.readings import Burst, ProcessKey

LEAST_BURST = 4 << 20
LEAST_WRITE = 1 << 20  # Less than this from one look to the next is a pause.
MAX_DISKS = 8
# The shares of a write that its filesystem must show: in open files, as a rise, or as the small
# rise that a rotation or a pipe to a child leaves.
_IN_FILES, _ALIKE, _FAINT = 1 / 4, 1 / 2, 1 / 8
_SLACK = 1.1  # for the small writes that go with a large one
# Old files may be deleted after a burst. They are given a share of the pause before it, which for
# the first is a guess, or a multiple of the time that they last took. Each has its longest.
_PAUSE_SHARE, _FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 50.0, 600.0
_LONGER, _LONGEST_WAIT = 1.5, 400.0
_LOGGED_SECONDS = 30.0  # A failed write is in a log by then.
_FORGET_SECONDS = 24 * 3600.0
_MOST_WRITERS = 256  # that are remembered: workers in one burst, and classes


class Space(NamedTuple):
    used: int
    available: int
    is_local: bool = True
    is_full: bool = False  # also for the job's user, who may be root


class Writes(NamedTuple):
    """What the processes of one class wrote since the look before."""

    by_writer: Mapping[ProcessKey, int]
    into_open_files: Mapping[int, int] = {}  # by filesystem

    @property
    def total(self) -> int:
        return sum(self.by_writer.values())


@dataclass
class _Tally:
    """One burst so far."""

    began: float
    before: Space
    written: int = 0
    by_writer: Counter[ProcessKey] = field(default_factory=Counter)  # of those that wrote most
    into_open_files: int = 0
    highest: int = 0
    paused_at: float | None = None

    def add(self, writes: Writes, in_files: int) -> None:
        self.written += writes.total
        self.into_open_files += in_files
        self.by_writer.update(writes.by_writer)
        self.by_writer = Counter(dict(self.by_writer.most_common(_MOST_WRITERS)))


class WrittenDisk:
    """A filesystem that the job writes to."""

    def __init__(self) -> None:
        self.size = 0  # the most that a burst was seen to take
        self.writer: ProcessKey | None = None
        self.written_at = 0.0
        self.tally: _Tally | None = None
        self._ended: list[Burst] = []
        self._running: Burst | None = None
        self._pause, self._wait = _FIRST_PAUSE, 0.0
        self._undeleted: tuple[float, int] | None = None  # a burst's end, and the usage to fall to

    @property
    def is_being_written(self) -> bool:
        return self.tally is not None and self.tally.paused_at is None

    def take_bursts(self) -> tuple[Burst, ...]:
        ended, self._ended = self._ended, []
        return (*ended, self._running) if self._running else tuple(ended)

    def update(
        self, then: float, now: float, before: Space, space: Space, written: Writes, in_files: int
    ) -> None:
        """Takes one look. `before` is the filesystem's space at the last look, made at `then`."""
        if self._undeleted and space.used <= self._undeleted[1]:
            self._wait, self._undeleted = min(now - self._undeleted[0], _LONGEST_WAIT), None
        if written.total:
            if not self.is_being_written:
                self._end(before)
                if self.writer:
                    self._pause = min(now - self.written_at, _LONGEST_PAUSE)
                self.tally, self._undeleted = _Tally(then, before), None
            assert self.tally
            self.tally.add(written, in_files)
            self.writer, self.written_at = self.tally.by_writer.most_common(1)[0][0], now
        if (tally := self.tally) is None:
            return
        if tally.paused_at is None:
            tally.highest = max(tally.highest, space.used)
            if not (written.total and (in_files or abs(space.used - before.used) >= LEAST_WRITE)):
                tally.paused_at = now
                middle = (tally.before.used + tally.highest) // 2
                self._undeleted = (now, middle) if space.used > middle + LEAST_WRITE else None
        self._running = self._burst(tally, space)
        linger = max(_PAUSE_SHARE * self._pause, _LONGER * self._wait) if self._undeleted else 0.0
        if tally.paused_at and now - tally.paused_at >= linger:
            self._end(space)

    def _end(self, space: Space) -> None:
        if tally := self.tally:
            self._ended.append(self._burst(tally, space)._replace(ended=tally.paused_at))
        self.tally = self._running = None

    def _burst(self, tally: _Tally, space: Space) -> Burst:
        before, written = tally.before, tally.written
        seen = max(tally.highest - before.used, tally.into_open_files)
        # On a shared filesystem, what other nodes write at the same time is the same checkpoint.
        seen = min(seen, written) if before.is_local else seen
        self.size = max(self.size, seen)
        # In a rotation the peak falls between two looks. If it could not have fitted, the old
        # files went first, and it needed no room.
        likely = min(written, self.size)
        rise = max(seen, likely if likely <= _SLACK * before.available else 0)
        ((writer, _),) = tally.by_writer.most_common(1)
        return Burst(writer, tally.began, None, before.used, rise, space.used - before.used)


class Bursts:
    """Places writes on filesystems, given their free space and the job's writes at each look."""

    def __init__(self) -> None:
        self.targets: dict[int, WrittenDisk] = {}
        self._spaces: Mapping[int, Space] = {}
        self._looked_at = 0.0
        self._last_target: dict[str, int] = {}  # by class
        self._unplaced: tuple[float, Writes] | None = None

    def has_moved(self, spaces: Mapping[int, Space]) -> bool:
        """Whether a burst could have begun on any of them since the last look."""
        return any(abs(rise) >= LEAST_BURST for rise in self._rises(spaces).values())

    def update(
        self,
        now: float,
        spaces: Mapping[int, Space],
        writes: Mapping[str, Writes],
        ended: Container[ProcessKey] = (),
    ) -> list[ProcessKey]:
        """Returns the writers that have filled a filesystem. `ended` took their counts with them.

        `writes` are by class, so that ranks count together, and unrelated writers apart.
        """
        rises, placed = self._rises(spaces), dict[int, list[Writes]]()
        for name, each in writes.items():
            if (device := self._place(name, each, rises)) is not None:
                placed.setdefault(device, []).append(each)
                self._last_target[name] = device
                self.targets.setdefault(device, WrittenDisk())
            elif each.total >= LEAST_BURST:
                self._unplaced = now, each
        failed = []
        for device in self.targets.keys() & rises:
            target, before, space = self.targets[device], self._spaces[device], spaces[device]
            own = placed.get(device, ())
            written = Writes({key: size for each in own for key, size in each.by_writer.items()})
            in_files = sum(each.into_open_files.get(device, 0) for each in own)
            target.update(self._looked_at, now, before, space, written, in_files)
            is_its_work = bool(own) or target.writer in ended
            if target.writer and is_its_work and space.is_full and not before.is_full:
                failed.append(target.writer)
        self._spaces, self._looked_at = spaces, now
        self._forget(now)
        return failed

    def find_full(self, now: float) -> int | None:
        """Returns the filesystem on which a write has just failed, if one has too little room.

        The job may have deleted what it had written, so that the filesystem is full no longer.
        If it has also ended, the one with the least room is the best lead, and is watched from now.
        """
        lost = 0
        if self._unplaced and now - self._unplaced[0] < _LOGGED_SECONDS:
            lost = self._unplaced[1].total
        rooms = sorted((space.available, device) for device, space in self._spaces.items())
        found = [
            *(d for room, d in rooms if d in self.targets and room < _SLACK * self.targets[d].size),
            *(d for room, d in rooms if _ALIKE * lost <= room < _SLACK * lost),
            *(d for room, d in rooms if room < LEAST_WRITE),
        ]
        for device in (found or [device for _, device in rooms])[:1]:
            self.targets.setdefault(device, WrittenDisk()).written_at = now
        return next(iter(found), None)

    def _rises(self, spaces: Mapping[int, Space]) -> dict[int, int]:
        return {d: spaces[d].used - self._spaces[d].used for d in spaces if d in self._spaces}

    def _place(self, name: str, writes: Writes, rises: Mapping[int, int]) -> int | None:
        total, last = writes.total, self._last_target.get(name)
        target = self.targets.get(last) if last is not None and last in rises else None
        goes_on = target is not None and target.is_being_written
        if total < (LEAST_WRITE if goes_on else LEAST_BURST):
            return None
        in_files = {device: writes.into_open_files.get(device, 0) for device in rises}
        if in_files and max(in_files.values()) >= _IN_FILES * total:
            return max(in_files, key=in_files.__getitem__)
        likeness = {device: min(rise, total) / max(rise, total) for device, rise in rises.items()}
        best = max(likeness, key=lambda device: (likeness[device], device == last), default=None)
        if best is None or likeness[best] >= _ALIKE:
            return best
        if target and (goes_on or total >= _ALIKE * target.size):
            return last
        return best if max(LEAST_BURST, _FAINT * total) <= rises[best] < total else None

    def _forget(self, now: float) -> None:
        recent = sorted(self.targets.items(), key=lambda each: -each[1].written_at)[:MAX_DISKS]
        self.targets = {d: each for d, each in recent if now - each.written_at < _FORGET_SECONDS}
        newest = list(self._last_target.items())[-_MOST_WRITERS:]
        self._last_target = {name: d for name, d in newest if d in self.targets}
