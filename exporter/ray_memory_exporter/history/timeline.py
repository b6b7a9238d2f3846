"""The history in memory. All series share one row of intervals, which widen as they age."""

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from ray_memory_exporter.history.calls import CallLog, Records
from ray_memory_exporter.history.levels import Level, Resource, Subject
from ray_memory_exporter.history.series import Past, Series
from ray_memory_exporter.model.snapshot import Event, GroupLabels, Identity

SPAN_SECONDS = 50 * 3600.0
MAX_EVENTS = 100
MAX_ENDED = 500  # series of ended processes and groups, for each resource
KEEP_ENDED_SECONDS = 600.0  # long enough for an incident to show the victim

# An interval is at most a twelfth as wide as it is old, so the whole span takes about 250.
_WIDTHS = (4096, 1024, 256, 64, 16, 4, 1)
_AGE_PER_WIDTH = 12
_THIN_EVERY = 16  # readings
_EMPTY = Past()

Key = TypeVar("Key", GroupLabels, Identity)


class Ledger:
    """The series of one resource, and the calls that have moved it."""

    def __init__(self, total: Series, calls: Records) -> None:
        self.total, self.calls = total, CallLog(calls)
        self.groups: dict[GroupLabels, Series] = {}
        self.processes: dict[Identity, Series] = {}

    def __iter__(self) -> Iterator[Series]:
        yield self.total
        yield from self.groups.values()
        yield from self.processes.values()


class History:
    """One thread records and may read the attributes. Others call `past`."""

    def __init__(self, past: Past = _EMPTY) -> None:
        self._lock = threading.Lock()
        self.starts, self.ends = list(past.starts), list(past.ends)
        self.ledgers = {
            s.resource: Ledger(v.copy(), past.calls.get(s.resource, {}))
            for s, v in past.series.items()
            if not s.holder
        }
        for (resource, holder), series in past.series.items():
            if (ledger := self.ledgers.get(resource)) and isinstance(holder, Identity):
                ledger.processes[holder] = series.copy()
            elif ledger and isinstance(holder, GroupLabels):
                ledger.groups[holder] = series.copy()
        self.events: deque[Event] = deque(past.events, maxlen=MAX_EVENTS)
        self._readings = 0

    def past(self) -> Past:
        with self._lock:
            series: dict[Subject, Series] = {}
            for resource, ledger in self.ledgers.items():
                series[Subject(resource)] = ledger.total.copy()
                for holders in (ledger.groups, ledger.processes):
                    series |= {Subject(resource, h): each.copy() for h, each in holders.items()}
            calls = {r: dict(x.calls.records) for r, x in self.ledgers.items() if x.calls.records}
            return Past(self.starts[:], self.ends[:], series, list(self.events), calls)

    def record(self, now: float, levels: Sequence[Level], events: Iterable[Event] = ()) -> None:
        with self._lock:
            for event in events:
                self._add_event(event)
            if self.ends and now <= self.ends[-1]:  # The clock was set back.
                shift = self.ends[-1] - now + 1
                self.starts[:] = [time - shift for time in self.starts]
                self.ends[:] = [time - shift for time in self.ends]
            index = len(self.starts)
            self.starts.append(now)
            self.ends.append(now)
            for level in levels:
                self._add_level(level, index)
            self._readings += 1
            if self._readings % _THIN_EVERY == 0:
                self._thin(now)

    def _add_event(self, event: Event) -> None:
        """A stream of overflows is one entry, so that it cannot push a kill out of the list."""
        same = event.scope, event.event, event.group
        for earlier in self.events if event.group else ():
            if (earlier.scope, earlier.event, earlier.group) == same:
                self.events.remove(earlier)
                pids = tuple(dict.fromkeys(event.pids + earlier.pids))[:8]
                event = replace(event, count=earlier.count + event.count, pids=pids)
                break
        self.events.append(event)

    def _add_level(self, level: Level, index: int) -> None:
        if (ledger := self.ledgers.get(level.resource)) is None:
            ledger = self.ledgers[level.resource] = Ledger(Series.starting_at(index), {})
        low, high = level.extremes or (level.used, level.used)
        _bridge(ledger.total, index)
        ledger.total.floors.append(min(low, level.used))
        ledger.total.peaks.append(max(high, level.used))
        _append(ledger.groups, level.groups, index)
        _append(ledger.processes, level.processes, index)
        ledger.calls.record(level.calls, level.used)
        if level.living and self._readings % _THIN_EVERY == _THIN_EVERY - 1:
            ledger.calls.forget(level.is_over)

    def _thin(self, now: float) -> None:
        starts, ends = self.starts, self.ends
        runs = _runs_to_merge(starts, now)
        for start, stop in runs:
            del starts[start + 1 : stop], ends[start : stop - 1]
        expired = bisect_left(ends, now - SPAN_SECONDS)
        del starts[:expired], ends[:expired]
        recent = bisect_left(ends, now - KEEP_ENDED_SECONDS)
        gone: list[Resource] = []
        for resource, ledger in self.ledgers.items():
            for series in ledger:
                series.merge(runs)
                if expired:
                    series.drop_oldest(expired)
            if ledger.total.stop <= recent:
                gone.append(resource)
            _forget_ended(ledger.groups, recent, len(ends))
            _forget_ended(ledger.processes, recent, len(ends))
        for resource in gone:
            del self.ledgers[resource]


def _append(held: dict[Key, Series], sizes: Mapping[Key, int], index: int) -> None:
    for holder, size in sizes.items():
        series = held.get(holder)
        if series is None:
            series = held[holder] = Series.starting_at(index)
        floors = series.floors
        if series.first + len(floors) != index:
            _bridge(series, index)
        floors.append(size)
        series.peaks.append(size)


def _bridge(series: Series, index: int) -> None:
    """What could not be measured for a few readings is taken to have stood still."""
    if missed := index - series.stop:
        series.floors.extend([series.floors[-1]] * missed)
        series.peaks.extend([series.peaks[-1]] * missed)


def _runs_to_merge(starts: Sequence[float], now: float) -> list[tuple[int, int]]:
    """Newest first, the runs of intervals that share a cell which is now old enough to be one."""
    runs, start = [], 0
    for width in _WIDTHS:
        edge = bisect_left(starts, (now - _AGE_PER_WIDTH * width) // width * width)
        while start < edge:
            stop = bisect_left(starts, (starts[start] // width + 1) * width, start + 1)
            if stop > start + 1:
                runs.append((start, stop))
            start = stop
    return runs[::-1]


def _forget_ended(held: dict[Key, Series], recent: int, count: int) -> None:
    ended = [(s.stop > recent, s.peaks[-1:], key) for key, s in held.items() if s.stop < count]
    ended.sort(reverse=True)
    for place, (is_recent, _, key) in enumerate(ended):
        if place >= MAX_ENDED or not is_recent:
            del held[key]
