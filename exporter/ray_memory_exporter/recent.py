"""Recent memory of each scope, group and process, in a fixed amount of memory.

The past is thinned as it ages: seconds apart just now, minutes apart some hours ago.
"""

import math
import threading
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ray_memory_exporter.snapshot import Event, GroupLabels, ProcessLabels, Snapshot

MAX_POINTS = 180
MAX_SERIES = 1500
MAX_EVENTS = 100
_SPAN_SECONDS = 12 * 3600.0
_MIN_GAP_SECONDS = 0.9
_KEEP_ENDED_SECONDS = 300.0
_GROWTH_SECONDS = 600.0
_MIN_GROWTH_SECONDS = 3.0

Subject = str | GroupLabels | ProcessLabels
"""A string is a scope's name."""


@dataclass(frozen=True)
class Past:
    """A copy that views may keep. Each series has one value for each time, NaN where absent."""

    times: Sequence[float]
    series: Mapping[Subject, Sequence[float]]
    events: Sequence[Event]  # oldest first

    def points(self, subject: Subject) -> list[tuple[float, float]]:
        pairs = zip(self.times, self.series.get(subject, ()), strict=False)
        return [(time, value) for time, value in pairs if not math.isnan(value)]

    def growth(self, subject: Subject, seconds: float = _GROWTH_SECONDS) -> float | None:
        """Bytes a second over the series' last `seconds`: a least-squares slope, in which each
        point weighs as much as the time that it stands for."""
        points = self.points(subject)
        points = [point for point in points if point[0] >= points[-1][0] - seconds]
        if len(points) < 2 or points[-1][0] - points[0][0] < _MIN_GROWTH_SECONDS:
            return None
        times = [time - points[0][0] for time, _ in points]
        edges = [times[0], *times, times[-1]]
        weights = [after - before for before, after in zip(edges, edges[2:], strict=False)]
        middle = sum(w * t for w, t in zip(weights, times, strict=True)) / sum(weights)
        rows = list(zip(weights, times, points, strict=True))
        spread = sum(w * (t - middle) ** 2 for w, t, _ in rows)
        return sum(w * (t - middle) * (point[1] - points[0][1]) for w, t, point in rows) / spread


class History:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._times: list[float] = []
        self._series: dict[Subject, array[float]] = {}
        self._last_seen: dict[Subject, tuple[float, float]] = {}  # when, and how large
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)

    def past(self) -> Past:
        with self._lock:
            series = {subject: values[:] for subject, values in self._series.items()}
            return Past(self._times[:], series, list(self._events))

    def record(self, snapshot: Snapshot) -> None:
        values: dict[Subject, float] = {scope.name: scope.used for scope in snapshot.scopes}
        values |= {g.labels: g.memory for g in snapshot.groups if g.memory}
        largest = sorted(snapshot.processes, key=lambda process: -process.memory)
        values |= {p.labels: p.memory for p in largest[: max(0, MAX_SERIES * 2 // 3 - len(values))]}
        with self._lock:
            for event in snapshot.new_events:
                self._add_event(event)
            self._add_point(snapshot.time, values)

    def _add_event(self, event: Event) -> None:
        """A stream of overflows is one entry, so that it cannot push a kill out of the list."""
        same = event.scope, event.event, event.group
        for earlier in self._events if event.group else ():
            if (earlier.scope, earlier.event, earlier.group) == same:
                self._events.remove(earlier)
                event = replace(event, count=earlier.count + event.count)
                break
        self._events.append(event)

    def _add_point(self, now: float, values: Mapping[Subject, float]) -> None:
        times = self._times
        if times and now < times[-1]:  # The clock was set back.
            times[:] = [time - (times[-1] - now) - 1 for time in times]
        if len(times) > 1 and now - times[-2] < 2 * _MIN_GAP_SECONDS:
            self._drop(len(times) - 1)
        while times and now - times[0] > _SPAN_SECONDS:
            self._drop(0)
        if len(times) >= MAX_POINTS:
            gaps = (
                ((times[i + 1] - times[i - 1]) / (now - times[i] + 60), i)
                for i in range(1, len(times) - 1)
            )
            self._drop(min(gaps)[1])
        self._last_seen |= {subject: (now, value) for subject, value in values.items()}
        ended = sorted(self._last_seen.keys() - values.keys(), key=lambda s: self._last_seen[s][1])
        for subject in ended:  # smallest first
            expired = abs(now - self._last_seen[subject][0]) > _KEEP_ENDED_SECONDS
            if expired or len(self._last_seen) > MAX_SERIES:
                del self._last_seen[subject], self._series[subject]
        for subject in values.keys() - self._series.keys():
            self._series[subject] = array("d", [math.nan]) * len(times)
        times.append(now)
        for subject, series in self._series.items():
            series.append(values.get(subject, math.nan))

    def _drop(self, index: int) -> None:
        del self._times[index]
        for series in self._series.values():
            del series[index]
