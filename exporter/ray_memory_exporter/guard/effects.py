"""How the guard reaches the world, and keeps track of what it has begun there."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from ray_memory_exporter.guard.policy import ActorState
from ray_memory_exporter.model.snapshot import Identity
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.support.clock import Clock

T = TypeVar("T")

_EPISODE_GAP_SECONDS = 300.0


class Effects(Protocol):
    """What the guard can do on the node. None of these may keep it waiting."""

    def usage(self, scope: str) -> int | None:
        """The scope's usage at this very moment."""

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
        """False if another guard on the node does this, for that process's class if given."""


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


class Episodes:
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
        oldest = self._clock.monotonic() - _EPISODE_GAP_SECONDS
        self._last_held = {name: at for name, at in self._last_held.items() if at > oldest}
