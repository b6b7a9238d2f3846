"""The gentlest step: the agent in the culprit collects cycles and trims the heap."""

from typing import NamedTuple

from ray_memory_exporter.actions.guard.errands import Episodes, Errands, Hands
from ray_memory_exporter.actions.guard.voice import Voice
from ray_memory_exporter.snapshot import Identity, Snapshot

_ERRAND = "relief"
_LEAST_OF_FIRST = 1 / 8  # Relief is repeated while it gives back this share of what it first did.


class _Habit(NamedTuple):
    """Once relieved, a process looks like a healthy sawtooth, which the forecast passes over."""

    size: int  # It is relieved again whenever it is back at this size.
    wanted: float


class Relief:
    """A collection stalls its process. So one runs at a time, and only where it may help."""

    def __init__(
        self, hands: Hands, voice: Voice, errands: Errands, episodes: Episodes, dry_run: bool
    ) -> None:
        self._hands, self._voice, self._dry_run = hands, voice, dry_run
        self._errands, self._episodes = errands, episodes
        self._habits: dict[Identity, _Habit] = {}
        # Those whose relief no snapshot shows yet, with the snapshots to wait for. The first may
        # come from a sweep that had already begun.
        self.helped: dict[Identity, int] = {}

    @property
    def is_busy(self) -> bool:
        return _ERRAND in self._errands or bool(self.helped)

    def observe(self, snapshot: Snapshot) -> None:
        sizes = snapshot.memory_by_process
        self.helped = {who: left - 1 for who, left in self.helped.items() if left > 1}
        self._habits = {who: habit for who, habit in self._habits.items() if who in sizes}
        for process, habit in self._habits.items():
            if sizes[process] >= habit.size and self._is_free_for(process):
                self._ask(process, habit.size, habit.wanted)

    def try_on(self, process: Identity, held: int, wanted: float) -> None:
        """A class in which it gave back less than `wanted` is left alone for this episode."""
        if not self._is_free_for(process) or not self._episodes.begins((_ERRAND, process.group)):
            return
        if self._dry_run:
            self._voice.would_relieve(process)
        elif self._hands.take_charge("relieve", process):
            self._ask(process, held, wanted)

    def _is_free_for(self, process: Identity) -> bool:
        return _ERRAND not in self._errands and process not in self.helped

    def _ask(self, process: Identity, size: int, wanted: float) -> None:
        def judge(returned: int | None) -> None:
            habit = self._habits.pop(process, None)
            if returned is None:
                return
            self._voice.relieved(process, returned, is_enough=returned >= wanted)
            if returned >= wanted:
                self._habits[process] = habit or _Habit(size, _LEAST_OF_FIRST * returned)
                self._episodes.end((_ERRAND, process.group))
                self.helped[process] = 2

        self._errands.add(_ERRAND, self._hands.relieve(process), judge)
