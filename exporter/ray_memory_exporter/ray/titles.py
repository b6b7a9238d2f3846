"""What a worker's title says that it is running."""

import functools
import math
from collections.abc import Callable

from ray_memory_exporter.support.text import label

_CERTAIN = 4.0
_TICK_SECONDS = 0.01


@functools.lru_cache(maxsize=256)
def call_in_title(title: bytes) -> tuple[str, str] | None:
    """The class, if any, and the method or function. An idle actor's title reads as a function."""
    text = title.partition(b"\0")[0].strip()
    if not text.startswith(b"ray::") or text.startswith(b"ray::IDLE"):
        return None
    owner, _, name = label(text[5:].removesuffix(b"()")).rpartition(".")
    return (owner, name) if name.isidentifier() or not owner else ("", f"{owner}.{name}")


class MainThread:
    """Learns whether an actor runs its calls on its main thread, as only one that takes a call at
    a time does. In any other, each call's end clears the title, which therefore misleads.

    `ask` reads a file of that thread in `/proc`.
    """

    def __init__(self, ask: Callable[[str], bytes]) -> None:
        self._ask = ask
        self._evidence = 0.0
        self._ticks, self._ticks_at = 0, -math.inf
        self._switches, self._switches_at = b"", -math.inf

    @property
    def runs_the_calls(self) -> bool:
        return self._evidence > 0

    def observe(self, title: bytes, now: float) -> None:
        """Weighs a title that has just been read as evidence of which thread runs the calls."""
        name = call_in_title(title) if self._evidence < _CERTAIN else None
        if name and name[0] and name[1] != "__init__":
            self._evidence = max(-_CERTAIN, self._evidence + self._weigh(title, name[0], now))

    def _weigh(self, title: bytes, owner: str, now: float) -> float:
        # Setting the title also names the thread that does so, but only with its first 15 bytes.
        if len(f"ray::{owner}".encode()) < 15:
            is_named = self._ask("comm").rstrip(b"\n") == title.partition(b"\0")[0][:15]
            return _CERTAIN if is_named else -1
        # Otherwise the main thread waits for Ray's next message, and now and then for the GIL.
        waits_in = self._ask("wchan")
        if b"ep_poll" in waits_in or b"epoll" in waits_in:
            return -1
        if b"futex" in waits_in:
            return self._waits_unwoken(now)
        return waits_in not in (b"", b"0") or self._is_busy(now)

    def _waits_unwoken(self, now: float) -> bool:
        """A thread that waits for the GIL wakes every 5 ms. One that awaits a result does not."""
        switches = self._ask("status").rpartition(b"\nvoluntary_ctxt_switches")[2]
        before, seconds = self._switches, now - self._switches_at
        self._switches, self._switches_at = switches, now
        return bool(switches) and switches == before and seconds > 0.02

    def _is_busy(self, now: float) -> bool:
        ticks = sum(map(int, self._ask("stat").rpartition(b") ")[2].split(b" ", 13)[11:13]))
        used, seconds = (ticks - self._ticks) * _TICK_SECONDS, now - self._ticks_at
        if seconds > 1.5:
            self._ticks, self._ticks_at = ticks, now
        return used > max(2 * _TICK_SECONDS, seconds / 5)
