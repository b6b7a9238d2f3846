"""Names who wrote each burst on a disk and in which call, and keeps those that will come again."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from ray_memory_exporter.model.readings import Burst, Disk
from ray_memory_exporter.model.snapshot import Call, GroupLabels, Identity, Write, Writer

# A look at a disk is too coarse to tell which of several calls wrote, so only such a name counts.
_SAVING = re.compile(r"(?i)save|saving|checkpoint|ckpt|snapshot")
_LOADING = re.compile(r"(?i)load|restore|resume|fetch")
_ALIKE = 2.0  # Two bursts within this factor of each other are a habit.
_MAX_CALLS, _MAX_SIZES = 256, 16


class Writers:
    """Names the writer of each burst. One counts if it recurs, or its call is named as a save."""

    def __init__(self) -> None:
        self._ended_saves: deque[Call] = deque(maxlen=_MAX_CALLS)
        self._sizes: dict[str, dict[tuple[GroupLabels, int], int]] = {}  # by group and magnitude
        self.largest: dict[str, Writer] = {}  # by device

    def update(
        self, disks: Sequence[Disk], processes: Iterable[Identity], calls: Iterable[Call]
    ) -> dict[str, list[Write]]:
        """Returns, by device, the bursts that are under way and those that will come again."""
        saves = [c for c in calls if _SAVING.search(c.method) and not _LOADING.search(c.method)]
        self._ended_saves += (call for call in saves if call.ended is not None)
        saves = [*self._ended_saves, *(call for call in saves if call.ended is None)]
        devices = [disk.device for disk in disks]
        self._sizes = {device: self._sizes.get(device, {}) for device in devices}
        self.largest = {device: each for device, each in self.largest.items() if device in devices}
        if not any(disk.bursts for disk in disks):
            return {}
        # One whose write failed may have ended since.
        known = {each.process.key: each.process for each in self.largest.values()}
        living = {process.key: process for process in processes}
        for disk in disks:
            last = self.largest.get(disk.device)
            if last and last.process.key not in living:  # It yields to whoever writes next.
                self.largest[disk.device] = last._replace(size=0)
        known |= living
        return {
            disk.device: [
                write
                for burst in disk.bursts
                if (process := known.get(burst.writer))
                for write in self._judge(disk, burst, process, saves)
            ]
            for disk in disks
        }

    def _judge(
        self, disk: Disk, burst: Burst, process: Identity, saves: Sequence[Call]
    ) -> Iterator[Write]:
        device, until = disk.device, burst.ended or float("inf")
        own = [
            call
            for call in saves
            if call.process == process
            and call.began < until
            and (call.ended or until) > burst.began
        ]
        method = own[-1].method if own else ""
        # Saves can come too fast to be told apart.
        count = max(1, sum(c.calls for c in own if c.method == method and c.began > burst.began))
        burst = burst._replace(rise=burst.rise // count)
        last = self.largest.get(device)
        if last is None or _ALIKE * burst.rise > last.size:
            method = method or (last.method if last and last.process == process else "")
            # One that is under way, or was cut short, is smaller than it wants to be.
            is_partial = burst.ended is None or disk.has_failed or disk.available < burst.rise / 100
            size = max(burst.rise, last.size if last and is_partial else 0)
            self.largest[device] = Writer(process, method, size)
        if burst.ended is None or self._recurs(device, process.group, burst.rise) or own:
            yield Write(process, method, *burst[1:], count)

    def _recurs(self, device: str, group: GroupLabels, size: int) -> bool:
        sizes = self._sizes[device]
        recurs = any(g == group and s / _ALIKE <= size <= s * _ALIKE for (g, _), s in sizes.items())
        sizes[group, size.bit_length()] = size
        if len(sizes) > _MAX_SIZES:
            del sizes[next(iter(sizes))]
        return recurs
