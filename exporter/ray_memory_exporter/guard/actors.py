"""What the guard has learnt of each actor from its agent, and how lately."""

import math
from collections.abc import Mapping

from ray_memory_exporter.guard.effects import Effects, Pending
from ray_memory_exporter.guard.policy import ActorState, Library
from ray_memory_exporter.model.snapshot import Identity
from ray_memory_exporter.support.clock import Clock

_MOST_ASKED = 8  # at one time
_SILENT_SECONDS = 120.0
# A first call that lasts longer than this is the actor's main loop, and what it keeps is no load.
_LONGEST_LOAD_SECONDS = 20 * 60.0


class Actors:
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
        """How much of its memory a new life would take again at once. 0 if that is not known."""
        load = self.states.get(process, ActorState()).load
        if load and self.is_loading(process):
            return self._sizes[process] - max(0, load.gained)
        return max(load.loaded if load else 0, self._seen_loaded.get(process, 0))
