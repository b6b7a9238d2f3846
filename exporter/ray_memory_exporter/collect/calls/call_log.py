"""One worker's calls, put together from samples of its size and from its agent or its titles.

Nothing here reads a process or a clock. Times are monotonic.
"""

import contextlib
import math
import mmap
import struct
from dataclasses import dataclass
from typing import Protocol

from ray_memory_exporter.agent import call_layout as layout
from ray_memory_exporter.sources.bulletin import unframe
from ray_memory_exporter.support.text import label

MOVE = 2 << 20  # A smaller change is the allocator's noise.
_SMALL_RISE = 4 << 20
_MOST_OF_A_METHOD, _MOST_METHODS = 8, layout.METHODS  # between two sweeps
_LARGEST = 1 << 50
_GIVEN_BACK = 0.9
_MOST_UNSEEN = 512 << 20  # the most that a call can take between two samples
_MOST_SLOWING = 4  # One step of a climb is taken to be at most this many times the next.

Name = tuple[str, str]
"""A method's class or module, which only tells it from others, and its own name."""


@dataclass(slots=True)
class Span:
    """A call, or several of one method."""

    name: Name
    began: float
    level: int
    rise: int = 0
    kept: int = 0
    joint_rise: int = 0
    ended: float | None = None
    calls: int = 1
    is_first: bool = False
    overlaps: tuple[str, ...] = ()
    above: int = 0  # how far above `level` the latest sample was
    children: int = 0  # the part of `level` that its children held, or that is shared memory
    sure_rise: int = 0  # without an agent: the part of `rise` that cannot be the next call's

    def absorb(self, later: "Span") -> None:
        self.ended, self.overlaps = later.ended, tuple(sorted({*self.overlaps, *later.overlaps}))
        self.rise, self.sure_rise = max(self.rise, later.rise), max(self.rise, later.sure_rise)
        self.joint_rise = max(self.joint_rise, later.joint_rise)
        self.kept += later.kept
        self.calls += later.calls


class WorkerCalls:
    """The calls that run in one worker, and those that have ended since the last sweep."""

    def __init__(self) -> None:
        self.running: dict[Name, Span] = {}
        self.rank = ""
        self._ended: dict[Name, list[Span]] = {}

    def take_ended(self) -> list[Span]:
        ended, self._ended = self._ended, {}
        return [span for spans in ended.values() for span in spans]

    def shift(self, change: int) -> None:
        """Raises the running calls' levels, for memory that is newly counted but none added."""
        for span in self.running.values():
            span.level += change
            span.children += change

    def _refund(self, name: Name, fall: int) -> int:
        """Takes a fall off what the method's last call kept, unless that has been reported."""
        if fall <= 0 or not (spans := self._ended.get(name)):
            return 0
        spans[-1].kept -= fall
        return fall

    def _keep(self, span: Span) -> None:
        """Stores an ended call, merged with the one before if both are small or many."""
        if span.name not in self._ended and len(self._ended) >= _MOST_METHODS:
            span.name, span.is_first = ("", layout.OTHER_METHODS), False
        spans = self._ended.setdefault(span.name, [])
        is_small = spans and max(span.rise, spans[-1].rise) < _SMALL_RISE
        if (is_small and not spans[-1].is_first) or len(spans) >= _MOST_OF_A_METHOD:
            spans[-1].absorb(span)
        else:
            spans.append(span)


class TitledCalls(WorkerCalls):
    """Calls as the worker's title shows them, where it has no agent.

    A call's ends are known only to the nearest sample, and a brief one is missed. So only a
    constructor is known to be a first call.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self._is_rising = size, False
        # Between two samples one call may give memory back and the next take some. So a fall, down
        # to this level, may show that the call before had freed that much.
        self._lowest_level = size
        self._before: Name = "", ""
        self._kept_from = size
        self._is_new = False
        # The growth between the last sample of the call before and the first of this one. Either
        # may have caused it, and it is charged to the one before until a sample says otherwise.
        self._doubtful = 0

    def shift(self, change: int) -> None:
        super().shift(change)
        self._size += change
        self._lowest_level += change
        self._kept_from += change

    def rest_at(self, size: int) -> None:
        self._size = self._lowest_level = size
        self._is_rising = False

    def see(self, now: float, name: Name | None, size: int) -> None:
        """Takes one sample. `name` is the call in the title, or None if the worker is idle."""
        before, was_rising = self._size, self._is_rising
        self._size, self._is_rising = size, size - before >= MOVE
        span = next(iter(self.running.values()), None)
        if span and self._is_new:
            self._settle_start(span, size - before, has_ended=span.name != name)
        self._is_new = False
        if span is None:
            boundary = min(before, max(size, self._lowest_level))
            self._refund(self._before, before - boundary)
        elif span.name != name:
            # A fall, or the last of a climb, belongs to the call that has ended.
            boundary = size if name is None or size < before or was_rising else before
        elif self._is_rising and _is_given_back(span):
            boundary = before  # Calls in a row have one title.
        else:
            self._sample(span, size)
            return
        self._doubtful = max(0, boundary - before) if name else 0
        if span:
            self._sample(span, boundary - self._doubtful)
            span.sure_rise = span.rise
            self._sample(span, boundary)
            span.ended, self._before = now, span.name
            self._lowest_level = min(span.level, boundary)
            self._keep(self.running.pop(span.name))
        if name:
            unseen = _MOST_UNSEEN if span and abs(size - before) >= MOVE else 0
            self._lowest_level = max(self._lowest_level, boundary - unseen)
            self._kept_from, self._is_new = boundary, True
            new = self.running[name] = Span(name, now, boundary, is_first=name[1] == "__init__")
            self._sample(new, size)

    def _settle_start(self, span: Span, step: int, has_ended: bool) -> None:
        """Corrects the level at which a call began, by the step to the sample after its first."""
        was_a_spike = has_ended and self._size > span.level - self._doubtful - MOVE
        if step < -MOVE and not was_a_spike:
            self._lowest_level = span.level  # It frees what was there, rather than its own.
        elif step >= MOVE and not has_ended:  # The climb goes on, so it was this call's.
            self._lower(span, min(self._doubtful, _MOST_SLOWING * step))

    def _sample(self, span: Span, size: int) -> None:
        if (lower := span.level - max(size, self._lowest_level)) > 0:
            self._lower(span, lower)
        span.kept, span.above = size - self._kept_from, size - span.level
        span.rise = max(span.rise, span.above)

    def _lower(self, span: Span, amount: int) -> None:
        """Lowers the level at which a call began, and takes that much off the call before."""
        span.level -= amount
        span.rise += amount
        span.above += amount
        if refund := self._refund(self._before, amount):
            self._kept_from -= refund
            last = self._ended[self._before][-1]
            last.rise = max(last.sure_rise, last.rise - refund)


def _is_given_back(span: Span) -> bool:
    return span.rise >= _SMALL_RISE and span.above <= (1 - _GIVEN_BACK) * span.rise


class Readable(Protocol):
    def raw(self, offset: int, size: int) -> bytes: ...


@dataclass(slots=True)
class _Method:
    """One row of the ledger, as last read."""

    name: Name
    raw: bytes = b""
    row: layout.Row | None = None
    calls: int = 0  # the totals that have been accounted for
    kept: int = 0
    until: float = 0.0  # the end of the last of those


class PublishedCalls(WorkerCalls):
    """Calls as the agent's ledger has them; see agent/call_layout.py.

    The agent knows each call's ends exactly, and samples add its peak and what its children hold.
    Calls that ended before `since` are left out: an earlier exporter may have reported them.
    """

    def __init__(self, bulletin: Readable, since: float) -> None:
        super().__init__()
        self._bulletin, self._since = bulletin, since
        self._methods: list[_Method] = []
        self._raw, self._entries = b"", 0
        self._last_end = 0.0
        self._just_ended: tuple[_Method, int, int] | None = None  # with its last and first size
        self.children = 0  # what they held at the last sample

    def shift(self, change: int) -> None:
        super().shift(change)
        self.children += change

    @property
    def has_calls(self) -> bool:
        return bool(self._methods)

    def see(self, now: float, size: int | None, children: int) -> None:
        """Takes one sample, and the ledger's news. `size` leaves out the children."""
        raw = self._bulletin.raw(0, min(len(self._methods) + 1, layout.METHODS) * layout.ROW_SIZE)
        if raw != self._raw:
            if any(raw[len(self._methods) * layout.ROW_SIZE :]):
                raw = self._bulletin.raw(0, layout.NAMES_AT)
            self._just_ended = None
            self._follow(raw, now, children)
            self._raw = raw[: (len(self._methods) + 1) * layout.ROW_SIZE]
            self._last_end = max((method.until for method in self._methods), default=0.0)
        self.children = children
        if self._just_ended and size is not None and not self.running:
            # Ray frees a call's result after its end, and the agent sees that only at the next.
            method, end, level = self._just_ended
            if method.until == self._last_end <= now:
                refund = self._refund(method.name, end - max(size, level))
                method.kept, self._just_ended = method.kept - refund, (method, end - refund, level)
        for method in self._methods if self.running and size is not None else ():
            span, row = self.running.get(method.name), method.row
            if span and row and size is not None and span.began <= now:
                gained = size - row.reading if row.is_charged else 0
                span.kept = row.held + gained + children - span.children
                span.above = size + children - span.level
                span.rise = max(span.rise, span.above)

    def take_ended(self) -> list[Span]:
        ended = super().take_ended()
        if (ended or self.running) and not self.rank:
            rank = unframe(self._bulletin.raw(layout.RANK_AT, layout.RANK_SIZE)) or b""
            self.rank = rank.decode() if rank.isdigit() else ""
        return ended

    def _follow(self, raw: bytes, now: float, children: int) -> None:
        """Ends and begins calls, by the ledger's rows that have changed and its new entries."""
        is_first_look, changed = not self._raw, []
        for index in range(len(raw) // layout.ROW_SIZE):
            own = raw[index * layout.ROW_SIZE : (index + 1) * layout.ROW_SIZE]
            if index == len(self._methods) and not (any(own) and self._add_method(index)):
                break
            method = self._methods[index]
            if own != method.raw and (fields := _unpack(layout.ROW, own, now)):
                method.raw, method.row = own, _with_tally(layout.Row(*fields), own, now)
                changed.append((method, method.row))
        entries = max((row.entries for _, row in changed), default=0)
        for number in range(max(self._entries, entries - layout.ENTRIES), entries):
            at = layout.RING_AT + number % layout.ENTRIES * layout.ENTRY_SIZE
            fields = _unpack(layout.ENTRY, self._bulletin.raw(at, layout.ENTRY_SIZE), now)
            entry = layout.Entry(*fields) if fields else None
            if entry and entry.number == number and entry.row < len(self._methods):
                self._end(self._methods[entry.row], entry, children, is_first_look)
        self._entries = max(self._entries, entries)
        for method, row in changed:
            if row.calls < method.calls:
                continue  # An entry was newer.
            size, until = (row.reading, row.ended) if row.ended else (row.level, row.began)
            self._end_brief(method, row.calls, row.kept, size, until, is_first_look)
            if not row.ended:
                span = self.running[method.name] = self._span(method, row.began, row.level)
                span.kept, span.overlaps = row.held, self._names(row.beside)

    def _add_method(self, index: int) -> bool:
        text = unframe(
            self._bulletin.raw(layout.NAMES_AT + index * layout.NAME_SIZE, layout.NAME_SIZE)
        )
        if text:
            owner, _, name = text.partition(b"\0")
            self._methods.append(_Method((label(owner), label(name))))
        return bool(text)

    def _span(self, method: _Method, began: float, level: int) -> Span:
        """Takes out the running span of that call, or returns a new one if there is none."""
        span = self.running.pop(method.name, None)
        if span and span.began == began:
            return span
        children, is_first = self.children, not method.calls
        return Span(method.name, began, level + children, is_first=is_first, children=children)

    def _end(self, method: _Method, entry: layout.Entry, children: int, is_old: bool) -> None:
        """Ends the call that an entry describes, and the brief ones before it."""
        if entry.calls_before < method.calls:
            return
        totals = entry.calls_before, entry.kept_before
        self._end_brief(method, *totals, entry.level, entry.began, is_old)
        span = self._span(method, entry.began, entry.level)
        span.ended, span.calls, span.overlaps = entry.ended, entry.calls, self._names(entry.beside)
        # Children's growth is charged only to a call during which a sample was taken.
        refunded_late = min(0, entry.kept_before - method.kept)
        span.kept = entry.kept + refunded_late + (children - span.children if span.rise else 0)
        # The kernel's record of the highest size also rises for a mapped file. So it is believed
        # only if page faults or a sample account for half of it.
        to_record = entry.record - entry.level
        is_borne_out = 2 * max(span.rise, entry.faults * mmap.PAGESIZE) >= to_record
        span.rise = max(span.rise, entry.kept, to_record if is_borne_out else 0)
        method.calls, method.kept = totals[0] + entry.calls, totals[1] + entry.kept
        method.until = entry.ended
        self._just_ended = method, entry.level + entry.kept, entry.level
        if entry.ended >= self._since:
            self._keep(span)

    def _end_brief(
        self, method: _Method, calls: int, kept: int, size: int, until: float, is_old: bool
    ) -> None:
        """Accounts for the calls that have no entry, up to these totals and to this size."""
        count, gain = calls - method.calls, kept - method.kept
        if count <= 0:
            method.kept -= self._refund(method.name, -gain)
            return
        first_kept = method.row.first_kept if method.row else 0
        parts = [(1, first_kept), (count - 1, gain - first_kept)] if not method.calls else []
        sampled = self.running.pop(method.name, None)
        began = sampled.began if sampled else min(until, method.until or until)
        level, overlaps = size - gain + self.children, self._beside(method)
        for part_calls, part_kept in parts or [(count, gain)]:
            if part_calls and not (is_old and self._since > -math.inf):
                span = Span(method.name, began, level, max(0, part_kept // part_calls), part_kept)
                span.ended, span.calls, span.overlaps = until, part_calls, overlaps
                span.is_first = not method.calls
                if sampled:
                    span.rise, span.joint_rise = max(span.rise, sampled.rise), sampled.joint_rise
                self._keep(span)
            method.calls, level, sampled = method.calls + part_calls, level + part_kept, None
        method.kept, method.until = kept, until

    def _beside(self, method: _Method) -> tuple[str, ...]:
        return self._names(method.row.beside) if method.row else ()

    def _names(self, rows: bytes) -> tuple[str, ...]:
        bits = int.from_bytes(rows, "little")
        methods = enumerate(self._methods) if bits else ()
        return tuple(sorted({method.name[1] for row, method in methods if bits >> row & 1}))


def _with_tally(row: layout.Row, raw: bytes, now: float) -> layout.Row:
    """Returns a row with the calls added that the agent has only counted, and not measured."""
    calls, began, steps = layout.TALLY.unpack_from(raw, layout.TALLY_AT)
    if not (calls == row.calls and row.ended and 0 < steps < _LARGEST and 0 < began < now + 3600):
        return row
    count, is_running = divmod(int(steps), 2)
    row = row._replace(calls=row.calls + count, began=began, level=row.reading, held=0)
    return row._replace(ended=0 if is_running else began, is_charged=True, beside=b"")


def _unpack(shape: struct.Struct, raw: bytes, now: float) -> tuple | None:  # type: ignore[type-arg]
    """Returns a record's fields, or None if it is half written or holds impossible values."""
    with contextlib.suppress(struct.error):
        fields = shape.unpack(unframe(raw) or b"")
        limits = {int: _LARGEST, float: now + 3600}
        if all(abs(each) <= limits[type(each)] for each in fields if type(each) in limits):
            return fields
    return None
