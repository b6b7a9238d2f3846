"""The history in memory. All series share one row of intervals, which widen as they age."""

import threading
from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ray_memory_exporter.history.calls import CallLog, Records
from ray_memory_exporter.history.levels import Level, Resource, Subject
from ray_memory_exporter.history.series import Past, Series
from ray_memory_exporter.model.snapshot import Event, GroupLabels, Identity

SPAN_SECONDS = 50 * 3600.0
MAX_EVENTS = 100
MAX_ENDED = 500  # series of ended processes and groups, for each resource
KEEP_ENDED_SECONDS = 600.0  # long enough for an incident to show the victim
CHARTED_ENDED_GROUPS = 20  # of each scope. The largest stay for as long as the chart goes back.
COUNT_SECONDS = 60.0

# An interval is at most a twelfth as wide as it is old, so the whole span takes about 250.
_WIDTHS = (4096, 1024, 256, 64, 16, 4, 1)
_AGE_PER_WIDTH = 12
_THIN_EVERY = 16  # readings
_EMPTY = Past()

Key = TypeVar("Key", GroupLabels, Identity)


class Count(NamedTuple):
    """How often something was logged."""

    total: int
    per_second: float  # in the last `COUNT_SECONDS`
    last: float  # when it last was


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
        self._readings, self._first_reading = 0, 0.0
        # Counters begin at 0 at each start of the exporter. The history adds what came before.
        self._counted = {
            subject: int(series.peaks[-1])
            for subject, series in past.series.items()
            if subject.resource.kind == "overflows" and any(series.peaks[-1:])
        }

    def past(self) -> Past:
        with self._lock:
            series: dict[Subject, Series] = {}
            for resource, ledger in self.ledgers.items():
                series[Subject(resource)] = ledger.total.copy()
                for holders in (ledger.groups, ledger.processes):
                    series |= {Subject(resource, h): each.copy() for h, each in holders.items()}
            calls = {r: dict(x.calls.records) for r, x in self.ledgers.items() if x.calls.records}
            return Past(self.starts[:], self.ends[:], series, list(self.events), calls)

    def overflows(self) -> dict[GroupLabels | Identity, Count]:
        """Returns the counts of the groups and living processes that have logged any."""
        ends, found = self.ends, {}
        # From a reading to a reading, so that the rate does not depend on when they came.
        since = bisect_right(ends, ends[-1] - COUNT_SECONDS) - 1
        since = min(max(since, bisect_left(ends, self._first_reading)), len(ends) - 1)
        seconds = max(ends[-1] - ends[since], COUNT_SECONDS)
        holders: dict[GroupLabels | Identity, Series] = {}
        for ledger in (each for of, each in self.ledgers.items() if of.kind == "overflows"):
            holders.update([*ledger.groups.items(), *ledger.processes.items()])
        for holder, series in holders.items():
            if series.stop == len(ends) and (total := (peaks := series.peaks)[-1]):
                before = peaks[since - series.first] if since >= series.first else 0
                last = ends[series.first + min(bisect_left(peaks, total), len(peaks) - 1)]
                found[holder] = Count(int(total), max(0, total - before) / seconds, last)
        return found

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
            self._first_reading = min(self._first_reading or now, now)
            for level in levels:
                is_resumed = self._counted and level.resource.kind == "overflows"
                self._add_level(self._with_earlier_counts(level) if is_resumed else level, index)
            self._readings += 1
            if self._readings % _THIN_EVERY == 0:
                self._thin(now)

    def _add_event(self, event: Event) -> None:
        """A stream of overflows is one entry, so that it cannot push a kill out of the list."""
        if event.allocation and event.allocation.was_caught:  # The store keeps only its name.
            event = replace(event, event="gpu_oom_caught")
        for earlier in list(self.events) if event.group else ():
            # An error that a caller might yet catch is part of whatever it turns out to be.
            was_open = earlier.allocation and earlier.allocation.was_caught is None
            is_same = earlier.event == event.event or (was_open and event.allocation)
            if is_same and (earlier.scope, earlier.group) == (event.scope, event.group):
                self.events.remove(earlier)
                pids = tuple(dict.fromkeys(event.pids + earlier.pids))[:8]
                event = replace(event, count=earlier.count + event.count, pids=pids)
        self.events.append(event)

    def _with_earlier_counts(self, level: Level) -> Level:
        groups, processes = Counter(level.groups), Counter(level.processes)
        for (resource, holder), count in self._counted.items():
            if resource != level.resource:
                continue
            if isinstance(holder, Identity) and holder in level.living:
                processes[holder] += count
            elif isinstance(holder, GroupLabels) and holder in groups:
                groups[holder] += count
        return level._replace(used=groups.total(), groups=groups, processes=processes)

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
            charted = CHARTED_ENDED_GROUPS if resource.kind == "memory" else 0
            _forget_ended(ledger.groups, recent, len(ends), charted)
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


def _forget_ended(held: dict[Key, Series], recent: int, count: int, largest: int = 0) -> None:
    """Keeps those that ended lately, and the `largest` of the others."""
    ended = [(s.stop > recent, s.peaks[-1:], key) for key, s in held.items() if s.stop < count]
    ended.sort(reverse=True)
    old = [key for place, (is_new, _, key) in enumerate(ended) if place >= MAX_ENDED or not is_new]
    if largest:
        old.sort(key=lambda key: -max(held[key].peaks, default=0))
    for place, key in enumerate(old):
        if place >= largest or not any(held[key].peaks):
            del held[key]
        elif held[key].peaks[-1]:  # If it comes back, it must not be taken to have stood still.
            held[key].floors.append(0)
            held[key].peaks.append(0)
