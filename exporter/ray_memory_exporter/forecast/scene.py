"""One resource at one moment: its level, and the traces of whatever holds it."""

from collections.abc import Sequence
from functools import cached_property

from ray_memory_exporter.forecast.buffers import Buffer, filling
from ray_memory_exporter.forecast.climb import Climb
from ray_memory_exporter.forecast.trace import Trace
from ray_memory_exporter.forecast.trend import steady_climb
from ray_memory_exporter.history.levels import Holder, Level, memory_of
from ray_memory_exporter.history.series import Series
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.events import CAUSES
from ray_memory_exporter.model.snapshot import GroupLabels, Identity

_CAUSE_OF = {"memory": "host_memory", "gpu": "gpu_memory", "disk": "disk"}
_FREEING_SECONDS = 5.0  # A victim's memory is still in use this long after the kill.


class Scene:
    """One resource at one moment. Each thing is worked out only when it is asked for.

    `levels` has every level of that moment, among which are those of the scopes within this one.
    """

    def __init__(
        self,
        history: History,
        level: Level,
        now: float,
        buffers: Sequence[Buffer] = (),
        levels: Sequence[Level] = (),
    ) -> None:
        self.level, self.now, self.history = level, now, history
        self.ledger = history.ledgers[level.resource]
        self._buffers = buffers if level.resource.kind == "memory" else ()
        self._levels = levels
        self._traces: dict[Holder, Trace] = {}
        self._climbs: dict[Holder, Climb | None] = {}

    @property
    def room(self) -> float:
        return max(0, self.level.threshold - self.level.used)

    @cached_property
    def nested(self) -> dict[GroupLabels, "Scene"]:
        """The scopes within this one, at any depth, by the group as which each shows outside."""
        found: dict[GroupLabels, Scene] = {}
        rest = [each for each in self._levels if each is not self.level]
        for group in self.level.ceilings:
            for level in rest:
                if group.role == "other" and level.resource == memory_of(group.group):
                    inner = Scene(self.history, level, self.now, self._buffers, rest)
                    found |= {group: inner, **inner.nested}
        return found

    def of(self, holder: Holder) -> "Scene":
        """Returns the scene of the holder's own scope, which may lie within this one."""
        scope = holder and (holder.labels if isinstance(holder, Identity) else holder).scope
        return next((each for g, each in self.nested.items() if g.group == scope), self)

    def held(self, holder: Holder) -> int | None:
        """Returns what a holder holds now, or None once it has ended."""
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
        """Returns the climb behind a holder's trend, if it is growing."""
        if holder not in self._climbs:
            self._climbs[holder] = steady_climb(self.trace(holder), lambda: self.parts(holder))
        return self._climbs[holder]

    def members(self, holder: Holder) -> list[Identity]:
        """Returns the living processes of a group, or of the total."""
        return [each for each in self.level.processes if holder in (None, each.labels[:4])]

    def parts(self, holder: Holder) -> list[Trace]:
        return [*map(self.trace, self.members(holder))]

    @cached_property
    def bounded(self) -> frozenset[GroupLabels]:
        """The groups that will reach a limit of their own before they have used up the room.

        They are the object store, nested scopes, and the buffers that the user has declared.
        """
        level, ceilings = self.level, dict(self.level.ceilings)
        for group, held in level.groups.items() if self._buffers else ():
            if buffer := filling(self._buffers, group.group, held):
                ceilings[group] = buffer.size or -1  # With no size, it is trusted to fit.
        return frozenset(g for g, most in ceilings.items() if most - level.groups[g] < self.room)

    @cached_property
    def after_last_death(self) -> float:
        """When the resource had last run out and been freed, or 0."""
        kind, labels = self.level.resource
        scopes = {*labels, *(group.group for group in self.nested)}
        deaths = (
            event.time + _FREEING_SECONDS
            for event in self.history.events
            if CAUSES.get(event.event) == _CAUSE_OF.get(kind, kind)
            and (kind != "memory" or event.scope in scopes)
        )
        return max(deaths, default=0.0)
