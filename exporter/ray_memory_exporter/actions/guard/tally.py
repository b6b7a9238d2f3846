"""What the guard has done, and when that is reason to give up on a class."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal

from ray_memory_exporter.actions.guard.decision import Target
from ray_memory_exporter.snapshot import GroupLabels, Identity

Action = Literal["relieve", "hook", "restart", "dry_run"]

# A loop is this many restarts of one actor within this many seconds.
_LOOPS = ((6, 60.0), (20, 600.0))
_MOST_ACTORS = 1000
_MOST_IN_VAIN = 2  # restarts in a row after which the memory did not come back


@dataclass
class GuardCounts:
    """Each key starts with a scope and a group."""

    actions: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    refusals: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    last_restart: dict[tuple[str, str], float] = field(default_factory=dict)
    given_up: set[GroupLabels] = field(default_factory=set)


class RestartRecord:
    def __init__(self) -> None:
        self._restarts: deque[tuple[float, GroupLabels, str]] = deque()
        self._in_vain: Counter[GroupLabels] = Counter()
        self.fresh_sizes: dict[str, float] = {}  # by actor id: what it held before it leaked

    def add(self, target: Target, now: float) -> None:
        actor_id = target.process.labels.actor_id
        if target.growth:
            size = target.held - target.growth.gained
            self.fresh_sizes[actor_id] = min(size, self.fresh_sizes.pop(actor_id, size))
            if len(self.fresh_sizes) > _MOST_ACTORS:
                del self.fresh_sizes[next(iter(self.fresh_sizes))]
        self._restarts.append((now, target.process.group, actor_id))
        while self._restarts[0][0] < now - _LOOPS[-1][1]:
            self._restarts.popleft()

    def loop(self, process: Identity, now: float) -> tuple[int, float] | None:
        """The limit that this actor's restarts have reached, if any."""
        actor = process.group, process.labels.actor_id
        ages = [now - time for time, group, id_ in self._restarts if (group, id_) == actor]
        reached = (loop for loop in _LOOPS if sum(age <= loop[1] for age in ages) >= loop[0])
        return next(reached, None)

    def is_in_vain(self, group: GroupLabels, memory_came_back: bool) -> bool:
        """Notes how a restart turned out, and tells whether restarts do not help."""
        self._in_vain[group] = 0 if memory_came_back else self._in_vain[group] + 1
        return self._in_vain[group] >= _MOST_IN_VAIN
