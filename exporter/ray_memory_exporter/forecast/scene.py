"""One resource at one moment: its level, and the traces of whatever holds it."""

from functools import cached_property

from ray_memory_exporter.forecast.climb import Climb
from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.forecast.trend import steady_climb
from ray_memory_exporter.history.levels import Holder, Level
from ray_memory_exporter.history.series import Series
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.snapshot import GroupLabels, Identity

_AT_THRESHOLD = 0.015  # of the capacity: the last reading before a kill is this close


class Scene:
    """Works each thing out when it is first asked for, so that a quiet node costs little."""

    def __init__(self, history: History, level: Level, now: float, boot_time: float) -> None:
        self.level, self.now, self.history = level, now, history
        self.ledger = history.ledgers[level.resource]
        self._boot_time = boot_time
        self._traces: dict[Holder, Trace] = {}
        self._climbs: dict[Holder, Climb | None] = {}

    @property
    def room(self) -> float:
        return max(0, self.level.threshold - self.level.used)

    def held(self, holder: Holder) -> int | None:
        """None once the holder has ended."""
        if isinstance(holder, Identity):
            return self.level.processes.get(holder)
        return self.level.groups.get(holder) if holder else self.level.used

    def series(self, holder: Holder) -> Series:
        if isinstance(holder, Identity):
            return self.ledger.processes[holder]
        return self.ledger.groups[holder] if holder else self.ledger.total

    def trace(self, holder: Holder = None) -> Trace:
        if holder not in self._traces:
            self._traces[holder] = Trace(
                self.history.starts, self.history.ends, self.series(holder)
            )
        return self._traces[holder]

    def steady_climb(self, holder: Holder = None) -> Climb | None:
        if holder not in self._climbs:
            self._climbs[holder] = steady_climb(self.trace(holder), lambda: self.parts(holder))
        return self._climbs[holder]

    def parts(self, holder: Holder) -> list[Trace]:
        """Returns the traces of the processes in a group or in the total."""
        return [self.trace(p) for p in self.level.processes if holder in (None, p.labels[:4])]

    def members(self, group: GroupLabels) -> list[Identity]:
        return [process for process in self.level.processes if process.labels[:4] == group]

    def started(self, process: Identity) -> float:
        return self._boot_time + process.key[1]

    def stops_short(self, group: GroupLabels) -> bool:
        """Whether a limit of the group's own, such as the object store's size, comes first."""
        ceiling = self.level.ceilings.get(group)
        return ceiling is not None and ceiling - self.level.groups[group] < self.room

    @cached_property
    def after_last_death(self) -> float:
        """When usage last came back from the threshold, or 0. A fatal peak excuses no climb."""
        level, total = self.level, self.trace()
        line = level.threshold - _AT_THRESHOLD * level.capacity
        if not level.threshold or max(total.peaks) < line:
            return 0.0
        for index in reversed(range(len(total.peaks) - 1)):
            if total.peaks[index] >= line > total.peaks[index + 1]:
                return total.starts[index + 1]
        return 0.0
