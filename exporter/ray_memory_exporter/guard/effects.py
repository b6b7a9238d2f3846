"""How the guard reaches actors, and keeps track of what it has begun and learnt there."""

import math
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, TypeVar

from ray_memory_exporter.guard.policy import ActorState, Library
from ray_memory_exporter.guard.reporter import Reporter
from ray_memory_exporter.model.snapshot import Identity, Snapshot
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.support.clock import Clock

T = TypeVar("T")

_LAPSE_SECONDS = 300.0
_MOST_ASKED = 8  # at one time
_SILENT_SECONDS = 120.0
# A first call that lasts longer than this is the actor's main loop, and what it keeps is no load.
_LONGEST_LOAD_SECONDS = 20 * 60.0
_RELIEF = "relief"
_LEAST_OF_FIRST = 1 / 8  # Relief is repeated while it gives back this share of what it first did.


class Effects(Protocol):
    """What the guard can do on the node. None of these may keep it waiting."""

    def usage(self, scope: str) -> int | None:
        """Returns the scope's usage at this very moment."""

    def ask_actor(self, process: Identity) -> Future[ActorState | None]: ...

    def capture(self, process: Identity, seconds_left: float | None) -> None:
        """Starts to look for the line that leaks, before a restart destroys the evidence."""

    def drain(self, process: Identity) -> Future[bool | None]:
        """Its result is whether a Serve replica has finished the requests that it had accepted."""

    def relieve(self, process: Identity) -> Future[int | None]:
        """Its result is the bytes given back, or None without an agent."""

    def run_hook(self, notice: Notice) -> Future[str | None]:
        """Its result is what went wrong, if anything did."""

    def restart(self, process: Identity, reason: str) -> None:
        """Kills it. Raises ProcessLookupError if it has ended, and OSError if that fails."""

    def take_duty(self, duty: str, process: Identity | None = None) -> bool:
        """Claims a duty, for that process's class if given. False if another guard has it."""


class Pending:
    """Work that goes on beside the guard. Its results are taken up on the guard's own thread."""

    def __init__(self) -> None:
        self._under_way: dict[Hashable, tuple[Future[Any], Callable[[Any], None]]] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._under_way

    def __len__(self) -> int:
        return len(self._under_way)

    def add(self, name: Hashable, future: Future[T], then: Callable[[T], None]) -> None:
        self._under_way[name] = future, then

    def finish(self) -> None:
        for name, (future, then) in list(self._under_way.items()):
            if future.done():
                del self._under_way[name]
                then(future.result())


class Once:
    """Lets a thing be done once for as long as its reason keeps coming back."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._last_held: dict[Hashable, float] = {}

    def begins(self, name: Hashable) -> bool:
        """Notes that the reason holds. True the first time, and after it has lapsed for a while."""
        is_new = name not in self._last_held
        self._last_held[name] = self._clock.monotonic()
        return is_new

    def prolong(self, name: Hashable) -> None:
        if name in self._last_held:
            self.begins(name)

    def end(self, name: Hashable) -> None:
        self._last_held.pop(name, None)

    def end_lapsed(self) -> None:
        oldest = self._clock.monotonic() - _LAPSE_SECONDS
        self._last_held = {name: at for name, at in self._last_held.items() if at > oldest}


class Actors:
    """What the guard has learnt of each actor from its agent, and how lately."""

    def __init__(self, effects: Effects, pending: Pending, clock: Clock) -> None:
        self._effects, self._pending, self._clock = effects, pending, clock
        self._sizes: Mapping[Identity, int] = {}
        self.states: dict[Identity, ActorState] = {}  # of those that have been asked
        self._asked_at: dict[Identity, float] = {}  # when the last question ended
        self._answered_at: dict[Identity, float] = {}
        self._asking: set[Identity] = set()
        # An agent measures its own process alone. This is what an actor held, children and all,
        # when it was last seen loading.
        self._seen_loaded: dict[Identity, int] = {}

    def observe(self, sizes: Mapping[Identity, int]) -> None:
        self._sizes = sizes
        for ended in self.states.keys() - sizes.keys():
            del self.states[ended], self._asked_at[ended], self._answered_at[ended]
            self._seen_loaded.pop(ended, None)
        for process, seen in self._seen_loaded.items():  # A load can give some back as it ends.
            self._seen_loaded[process] = min(seen, sizes[process])

    def refresh(self, process: Identity, seconds: float) -> bool:
        """Returns whether its state is at most that old. If not, a new one is asked for."""
        oldest = self._clock.monotonic() - seconds
        if self._answered_at.get(process, -math.inf) >= oldest:
            return True
        is_due = self._asked_at.get(process, -math.inf) < oldest and process not in self._asking
        if is_due and len(self._asking) < _MOST_ASKED:
            self._asking.add(process)
            answer = self._effects.ask_actor(process)
            self._pending.add(("ask", process), answer, lambda state: self._note(process, state))
        return False

    def _note(self, process: Identity, state: ActorState | None) -> None:
        self._asking.discard(process)
        now = self._asked_at[process] = self._clock.monotonic()
        state, before = state or ActorState(), self.states.get(process, ActorState())
        # An agent is silent while the job holds the GIL. What it last said then stands for a while.
        if (
            before.policy
            and not state.policy
            and now - self._answered_at[process] < _SILENT_SECONDS
        ):
            return
        self.states[process], self._answered_at[process] = state, now
        if state.load and self.is_loading(process):
            self._seen_loaded[process] = self._sizes.get(process, 0) - max(0, state.load.gained)
        elif state.load and state.load.first_call_seconds is not None:
            self._seen_loaded.pop(process, None)

    def is_loading(self, process: Identity) -> bool:
        """Whether it is in its constructor, or in the first call of a method."""
        load = self.states.get(process, ActorState()).load
        if load is None or load.first_call_seconds is None:
            return False
        return load.is_constructing or load.first_call_seconds < _LONGEST_LOAD_SECONDS

    def is_constructing(self, process: Identity) -> bool:
        load = self.states.get(process, ActorState()).load
        return load is not None and load.is_constructing

    def library(self, process: Identity) -> Library:
        policy = self.states.get(process, ActorState()).policy
        return policy.library if policy else ""

    def loaded(self, process: Identity) -> int:
        """Returns how much of its memory a new life would take again at once, or 0 if unknown."""
        load = self.states.get(process, ActorState()).load
        if load and self.is_loading(process):
            return self._sizes[process] - max(0, load.gained)
        return max(load.loaded if load else 0, self._seen_loaded.get(process, 0))


class _Repeat(NamedTuple):
    """When to relieve a process again.

    Once relieved, it looks like a healthy sawtooth, so the forecast would not point to it.
    """

    size: int  # It is relieved again whenever it is back at this size.
    wanted: float


class Reliever:
    """The gentlest step: the agent in the culprit collects cycles and trims the heap.

    A collection stalls its process. So one runs at a time, and only where it may help.
    """

    def __init__(
        self,
        effects: Effects,
        reporter: Reporter,
        pending: Pending,
        once: Once,
        dry_run: bool,
    ) -> None:
        self._effects, self._reporter, self._dry_run = effects, reporter, dry_run
        self._pending, self._once = pending, once
        self._repeats: dict[Identity, _Repeat] = {}
        # For each process that was just relieved, how many more snapshots may show its old size.
        # It starts at two, since the next one may come from a sweep that had already begun.
        self.helped: dict[Identity, int] = {}

    @property
    def is_busy(self) -> bool:
        return _RELIEF in self._pending or bool(self.helped)

    def observe(self, snapshot: Snapshot) -> None:
        sizes = snapshot.memory_by_process
        self.helped = {who: left - 1 for who, left in self.helped.items() if left > 1}
        self._repeats = {who: repeat for who, repeat in self._repeats.items() if who in sizes}
        for process, repeat in self._repeats.items():
            if sizes[process] >= repeat.size and self._is_free_for(process):
                self._ask(process, repeat.size, repeat.wanted)

    def try_on(self, process: Identity, held: int, wanted: float) -> None:
        """Relieves it, unless that has lately given back less than `wanted` in its class."""
        if not self._is_free_for(process) or not self._once.begins((_RELIEF, process.group)):
            return
        if self._dry_run:
            self._reporter.would_relieve(process)
        elif self._effects.take_duty("relieve", process):
            self._ask(process, held, wanted)

    def _is_free_for(self, process: Identity) -> bool:
        return _RELIEF not in self._pending and process not in self.helped

    def _ask(self, process: Identity, size: int, wanted: float) -> None:
        def judge(returned: int | None) -> None:
            repeat = self._repeats.pop(process, None)
            if returned is None:
                return
            self._reporter.relieved(process, returned, is_enough=returned >= wanted)
            if returned >= wanted:
                self._repeats[process] = repeat or _Repeat(size, _LEAST_OF_FIRST * returned)
                self._once.end((_RELIEF, process.group))
                self.helped[process] = 2

        self._pending.add(_RELIEF, self._effects.relieve(process), judge)
