"""What each call began at and kept, published for the exporter, which sees the peaks between.

What the process gains between two readings is charged to one running call, so the calls' figures
add up to its growth. The constructor and each method's first call *load*: a new life would take
that memory again. So where calls overlap, a repeated one is charged rather than a first one.

No thread ever waits here. Each leaves a note, and whichever finds the ledger free enters them all.
"""

from __future__ import annotations

from collections import deque
from resource import RUSAGE_THREAD, getrusage, struct_rusage
from time import monotonic
from typing import Any

from . import call_layout as layout
from . import statm
from .bulletin import FRAME, Bulletin

_LONG_SECONDS, _LARGE = 0.05, 4 << 20  # A call that is neither gets no entry of its own.
_LONGEST_STRETCH_SECONDS = 5.0  # if calls end within it. A busy method may never be idle.
_FRESH_SECONDS = 0.005
_TINY_SECONDS, _CALM_SECONDS, _CALM = 0.001, 0.05, 64 << 10

Name = tuple[str, str]  # a method's class or module, and its own name


class Method:
    """A method's totals, and its latest stretch."""

    def __init__(self, row: int, owner: str, name: str) -> None:
        self.row, self.owner, self.name = row, owner, name
        self.calls = self.kept = self.first_kept = 0
        self.running = self.finished = 0  # calls of the stretch
        self.began = self.ended = 0.0
        self.level = self.held = self.record_before = self.faults_before = self.beside = 0

    @property
    def is_loading(self) -> bool:
        return not (self.calls or self.finished) and self.running == 1


class _Tally:
    """Counts a method's tiny calls, one after another, for as long as no reading is taken."""

    def __init__(
        self,
        bulletin: Bulletin,
        key: Name,
        method: Method,
        sizes: statm.Sizes,
        usage: struct_rusage,
    ) -> None:
        self.key, self.method, self.sizes, self.usage = key, method, sizes, usage
        self.steps, self.began = 0, 0.0
        self.bulletin, self.at = bulletin, (method.row * layout.ROW_SIZE + layout.TALLY_AT) // 8
        bulletin.numbers[self.at + 2] = 0
        bulletin.numbers[self.at] = method.calls


class Ledger:
    def __init__(self) -> None:
        self._bulletin: Bulletin | None
        try:
            self._bulletin = Bulletin(layout.BULLETIN, layout.SIZE)
        except (OSError, AttributeError):  # The exporter will go by titles.
            self._bulletin = None
        self._notes: deque[tuple[Name, bool, float, statm.Sizes, struct_rusage]] = deque()
        self._taken: dict[bool, object] = {}  # by whose note, while notes are being entered
        self._methods: dict[Name, Method] = {}
        self._running: list[Method] = []  # oldest first
        self._charged: Method | None = None
        self._just_ended: Method | None = None
        self._tally: _Tally | None = None
        self._entries = 0
        self._sizes, self._usage = statm.Sizes(0, 0, 0, 0), getrusage(RUSAGE_THREAD)
        self._read_at = self._noted_at = 0.0
        self._is_calm = False
        self._size = self._loaded = 0  # as of the last note entered

    def note(self, method: Name, begins: bool) -> None:
        """Notes that a call begins or ends."""
        now = monotonic()
        pause, self._noted_at = now - self._noted_at, now
        if not (
            self._is_calm
            and (pause < _FRESH_SECONDS if begins else pause < _TINY_SECONDS)
            and (begins or now - self._read_at < _CALM_SECONDS)
        ):
            self._read(now, is_tiny_call=not begins and pause < _TINY_SECONDS)
        sizes, usage = self._sizes, self._usage
        self._notes.append(note := (method, begins, now, sizes, usage))
        while self._notes:
            try:
                if self._taken.setdefault(True, note) is not note:
                    return
                while self._notes:
                    self._enter(*self._notes.popleft())
            finally:
                if self._taken.get(True) is note:
                    self._taken.clear()

    def _read(self, now: float, is_tiny_call: bool) -> None:
        """A reading costs more than all the rest. So there is none without a page fault or a pause,
        and few in a run of tiny calls that have not moved the size."""
        before, usage = self._sizes, getrusage(RUSAGE_THREAD)
        if usage.ru_minflt != self._usage.ru_minflt or now - self._read_at > _FRESH_SECONDS:
            self._sizes, self._read_at = statm.read() or before, now
        self._usage = usage
        self._is_calm = is_tiny_call and abs(self._sizes.private - before.private) < _CALM

    def is_new(self, method: Name) -> bool:
        return method not in self._methods

    def post_rank(self, rank: str) -> None:
        if self._bulletin and rank:
            self._bulletin.post(layout.RANK_AT, rank.encode()[: layout.RANK_SIZE - FRAME.size])

    def newest_first_call(self) -> str | None:
        return next((each.name for each in self._running[::-1] if each.is_loading), None)

    def figures(self) -> dict[str, Any]:
        """Splits an actor's memory into what it loaded and what it has gained since."""
        first = [each for each in self._running[:] if each.is_loading]
        size = self._size if self._charged in first else statm.private_bytes() or self._size
        return {
            "loaded": self._loaded,
            "gained": size - self._loaded - sum(each.held for each in first),
            "first_call_seconds": monotonic() - first[-1].began if first else None,
            "is_constructing": any(each.name == "__init__" for each in first),
        }

    def _enter(
        self,
        key: Name,
        begins: bool,
        now: float,
        sizes: statm.Sizes,
        usage: struct_rusage,
    ) -> None:
        if tally := self._tally:
            if key == tally.key and usage is tally.usage and begins != tally.steps % 2:
                if begins:
                    tally.bulletin.numbers[tally.at + 1] = tally.began = now
                tally.bulletin.numbers[tally.at + 2] = tally.steps = tally.steps + 1
                return
            self._close_tally(tally)
        method, running = self._methods.get(key) or self._add(key), self._running
        gain, self._size = sizes.private - self._size, sizes.private
        if gain < 0 and self._just_ended:
            gain += self._refund(self._just_ended, -gain)
        self._just_ended = None
        if self._charged:
            self._charged.held += gain
        if begins:
            if method.name == "__init__" and not method.calls:
                self._loaded = self._size
            if not method.running:
                self._begin_stretch(method, now, usage)
                running.append(method)
            else:
                method.beside |= 1 << method.row
            method.running += 1
        elif method.running:
            if method.is_loading:
                self._loaded = min(self._loaded + max(0, method.held), self._size)
            method.running -= 1
            method.finished += 1
            if not method.running:
                running.remove(method)
                self._end_stretch(method, now, usage, sizes.shared)
                self._post(method)
                self._just_ended = method
                if self._is_calm and self._bulletin and not running:
                    self._tally = _Tally(self._bulletin, key, method, sizes, usage)
            elif now - method.began > _LONGEST_STRETCH_SECONDS:
                self._end_stretch(method, now, usage, sizes.shared)
                self._begin_stretch(method, now, usage)
        if len(running) > 1:
            self._charged = max(reversed(running), key=lambda each: not each.is_loading)
        else:
            self._charged = running[0] if running else None
        for each in running:
            self._post(each)

    def _close_tally(self, tally: _Tally) -> None:
        self._tally, method = None, tally.method
        if tally.steps > 1:
            method.calls += tally.steps // 2
            method.ended = max(method.ended, tally.began)
            self._post(method)
        if tally.steps % 2:
            self._enter(tally.key, True, tally.began, tally.sizes, tally.usage)

    def _refund(self, method: Method, fall: int) -> int:
        """Takes a fall off what the last call kept, since Ray frees its result only afterwards."""
        refund = min(fall, max(0, method.held))
        method.kept -= refund
        if method.calls == method.finished:
            method.first_kept -= refund
        self._post(method)
        return refund

    def _add(self, key: Name) -> Method:
        if len(self._methods) >= layout.METHODS - 1:
            key = "", layout.OTHER_METHODS
        if key not in self._methods:
            method = self._methods[key] = Method(len(self._methods), *key)
            if self._bulletin:
                name = f"{method.owner[-30:]}\0{method.name}".encode(errors="replace")
                at = layout.NAMES_AT + method.row * layout.NAME_SIZE
                self._bulletin.post(at, name[: layout.NAME_SIZE - FRAME.size])
        return self._methods[key]

    def _begin_stretch(self, method: Method, now: float, usage: struct_rusage) -> None:
        method.began, method.ended, method.level = now, 0.0, self._size
        method.record_before, method.faults_before = usage.ru_maxrss, usage.ru_minflt
        method.held = method.finished = method.beside = 0
        for other in self._running:
            other.beside |= 1 << method.row
            method.beside |= 1 << other.row

    def _end_stretch(self, method: Method, now: float, usage: struct_rusage, shared: int) -> None:
        record = (usage.ru_maxrss << 10) - shared if usage.ru_maxrss > method.record_before else 0
        is_large = abs(method.held) >= _LARGE or record - method.level >= _LARGE
        if self._bulletin and (is_large or now - method.began >= _LONG_SECONDS):
            entry = layout.ENTRY.pack(
                self._entries, method.row, method.calls, method.kept, method.finished, method.began,
                now, method.level, method.held, record, usage.ru_minflt - method.faults_before,
                method.beside.to_bytes(16, "little"),
            )  # fmt: skip
            at = layout.RING_AT + self._entries % layout.ENTRIES * layout.ENTRY_SIZE
            self._bulletin.post(at, entry)
            self._entries += 1
        if not method.calls:
            method.first_kept = method.held
        method.calls += method.finished
        method.kept += method.held
        method.ended = now

    def _post(self, method: Method) -> None:
        if self._bulletin:
            row = layout.ROW.pack(
                self._entries, method.calls, method.kept, method.first_kept, method.began,
                method.ended, method.level, method.held, self._size, method is self._charged,
                method.beside.to_bytes(16, "little"),
            )  # fmt: skip
            self._bulletin.post(method.row * layout.ROW_SIZE, row)
