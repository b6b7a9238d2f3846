"""The gentlest step: the agent in the culprit collects cycles and trims the heap."""

from typing import NamedTuple

from ray_memory_exporter.guard.effects import Effects, Episodes, Pending
from ray_memory_exporter.guard.reporter import Reporter
from ray_memory_exporter.model.snapshot import Identity, Snapshot

_RELIEF = "relief"
_LEAST_OF_FIRST = 1 / 8  # Relief is repeated while it gives back this share of what it first did.


class _Repeat(NamedTuple):
    """When to relieve a process again.

    Once relieved, it looks like a healthy sawtooth, so the forecast would not point to it.
    """

    size: int  # It is relieved again whenever it is back at this size.
    wanted: float


class Relief:
    """A collection stalls its process. So one runs at a time, and only where it may help."""

    def __init__(
        self,
        effects: Effects,
        reporter: Reporter,
        pending: Pending,
        episodes: Episodes,
        dry_run: bool,
    ) -> None:
        self._effects, self._reporter, self._dry_run = effects, reporter, dry_run
        self._pending, self._episodes = pending, episodes
        self._repeats: dict[Identity, _Repeat] = {}
        # Those whose relief no snapshot shows yet, with the snapshots to wait for. The first may
        # come from a sweep that had already begun.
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
        """A class in which it gave back less than `wanted` is left alone for this episode."""
        if not self._is_free_for(process) or not self._episodes.begins((_RELIEF, process.group)):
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
                self._episodes.end((_RELIEF, process.group))
                self.helped[process] = 2

        self._pending.add(_RELIEF, self._effects.relieve(process), judge)
