"""What the guard has done, and when that is reason to give up on a class."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal

from ray_memory_exporter.guard.decision import Target
from ray_memory_exporter.model.snapshot import GroupLabels, Identity
from ray_memory_exporter.support.text import duration

Action = Literal["relieve", "hook", "restart", "dry_run"]

# A loop is this many restarts of one actor within this many seconds.
_LOOPS = ((6, 60.0), (20, 600.0))
# A cap that is reached this often lies below a load, perhaps one on a thread of the actor's own.
_CAP_LOOP = 6, 300.0
_MOST_ACTORS = 1000
_MOST_IN_VAIN = 2  # restarts in a row after which the memory did not come back
_MOST_IN_FIRST_CALL = 3  # restarts in a row of an actor that had not got through its first call


@dataclass
class GuardCounts:
    """Each key starts with a scope and a group."""

    actions: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    refusals: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    last_restart: dict[tuple[str, str], float] = field(default_factory=dict)
    given_up: set[GroupLabels] = field(default_factory=set)


@dataclass
class _Lives:
    """What the earlier lives of one actor have shown."""

    size_before_leak: float = 0.0
    in_first_call: int = 0  # how many in a row were ended there


class RestartRecord:
    def __init__(self) -> None:
        self._restarts: deque[tuple[float, GroupLabels, str]] = deque()
        self._in_vain: Counter[GroupLabels] = Counter()
        self._actors: dict[str, _Lives] = {}  # by actor id, the latest restarted last
        self.given_up: set[GroupLabels] = set()

    def add(self, target: Target, now: float, is_replaced: bool) -> None:
        """An actor that `is_replaced` comes back under another id, as a Serve replica does."""
        actor_id = target.process.labels.actor_id
        lives = self._actors[actor_id] = self._actors.pop(actor_id, _Lives())
        lives.in_first_call = lives.in_first_call + 1 if target.in_first_call else 0
        if target.growth:
            size = target.held - target.growth.gained
            lives.size_before_leak = min(size, lives.size_before_leak or size)
        if len(self._actors) > _MOST_ACTORS:
            del self._actors[next(iter(self._actors))]
        self._restarts.append((now, target.process.group, "" if is_replaced else actor_id))
        while self._restarts[0][0] < now - _LOOPS[-1][1]:
            self._restarts.popleft()

    def size_before_leak(self, process: Identity) -> float:
        """What an earlier life held before it leaked, or 0. Up to there a new life is loading."""
        return self._actors.get(process.labels.actor_id, _Lives()).size_before_leak

    def loop(self, target: Target, now: float, members: int) -> str | None:
        """Why one more restart of this actor would be a loop, if it would."""
        process = target.process
        actor_id = process.labels.actor_id
        lives = self._actors.get(actor_id, _Lives())
        if target.in_first_call and lives.in_first_call >= _MOST_IN_FIRST_CALL:
            return (
                f"one of its actors ran out of memory {_MOST_IN_FIRST_CALL + 1} times in one call."
                " Give it more memory, or split that call into shorter ones"
            )
        # Replaced actors cannot be told apart, so their restarts are shared among the members.
        shares = {actor_id: 1.0, "": 1 / members}
        for most, seconds in (*_LOOPS, _CAP_LOOP) if target.cap else _LOOPS:
            recent = (each for each in self._restarts if now - each[0] <= seconds)
            if (
                sum(shares.get(id_, 0) for _, group, id_ in recent if group == process.group)
                >= most
            ):
                why = f"one of its actors was restarted {most} times in {duration(seconds)}"
                return f"{why}. Raise its cap" if target.cap else why
        return None

    def is_in_vain(self, group: GroupLabels, memory_came_back: bool) -> bool:
        """Notes how a restart turned out, and tells whether restarts do not help."""
        self._in_vain[group] = 0 if memory_came_back else self._in_vain[group] + 1
        return self._in_vain[group] >= _MOST_IN_VAIN
