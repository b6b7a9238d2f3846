"""Under `run`: which kills for memory are the job's, and whether its own size brought them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ray_memory_exporter.readings import HOST, EventReading, ProcessKey, ScopeReading

_TOGETHER_SECONDS = 5.0  # The counter and the victim's size do not move in the same instant.
_AFTERMATH_SECONDS = 60.0
_NEARLY_FULL = 0.8
_KILLS = ("ray_oom_kill", "kernel_oom_kill")


class _Loss(NamedTuple):
    time: float
    was_largest: bool


class KernelKills:
    """The kernel counts kills and names no one, so a kill is the job's if it lost a process."""

    def __init__(self) -> None:
        self._sizes: Mapping[ProcessKey, int] = {}
        self._losses: list[_Loss] = []
        self._held_back: list[tuple[float, EventReading]] = []
        self._last_sweep = 0.0

    def claim(
        self,
        now: float,
        kills: Sequence[EventReading],
        sizes: Mapping[ProcessKey, int],
        scopes: Sequence[ScopeReading],
    ) -> list[EventReading]:
        """`sizes` are those of the job's processes. Returns the kills now known to be the job's."""
        since, self._last_sweep = min(now - _TOGETHER_SECONDS, self._last_sweep), now
        # A victim stays listed, with a size of 0, for as long as the kernel takes to free it.
        lost = [size for key, size in self._sizes.items() if size and not sizes.get(key)]
        self._losses = [loss for loss in self._losses if loss.time >= since]
        if lost:
            self._losses.append(_Loss(now, max(lost) == max(self._sizes.values())))
        self._sizes = sizes

        # The machine's counter also moves for any container that meets a limit of its own.
        host_was_full = any(s.name == HOST and s.peak > _NEARLY_FULL * s.limit for s in scopes)
        is_hosts = any(host_was_full or loss.was_largest for loss in self._losses)
        waiting = [each for each in self._held_back if each[0] >= since]
        claimed, self._held_back = [], []
        for time, kill in (*waiting, *((now, kill) for kill in kills)):
            if is_hosts if kill.scope == HOST else self._losses:
                claimed.append(kill)
            else:
                self._held_back.append((time, kill))
        return claimed


class Crowding:
    """A job that is well under its --memory-limit can be killed for what others took."""

    def __init__(self) -> None:
        self._others_least = float("inf")
        self._others_fault_until = self._now = 0.0
        self._is_crowded_out = False

    def observe(self, now: float, job: ScopeReading, outer: ScopeReading | None) -> None:
        self._now, self._is_crowded_out = now, False
        if outer and job.peak < _NEARLY_FULL * job.limit:
            self._others_least = min(self._others_least, outer.used - job.used)
            self._is_crowded_out = outer.peak - job.peak - self._others_least > job.peak

    def is_others_doing(self, event: EventReading) -> bool:
        """Then it is judged in the scope around the job, where those others can be seen."""
        if event.event in _KILLS and self._is_crowded_out:
            self._others_fault_until = self._now + _AFTERMATH_SECONDS
            return True
        return event.event == "worker_crash" and self._now < self._others_fault_until
