"""Ray logs a worker that the guard ended as it does any crash. This takes such lines back out."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ray_memory_exporter.model.readings import EventReading, Readings
from ray_memory_exporter.model.snapshot import Identity

_REMEMBERED = 256


class ExpectedDeaths:
    def __init__(self) -> None:
        self._expected: deque[tuple[str, str, int]] = deque(maxlen=_REMEMBERED)

    @contextmanager
    def of(self, process: Identity) -> Iterator[None]:
        """For a block that kills the process: unless the block fails, its end is no crash.

        Any thread may call it.
        """
        labels = process.labels
        self._expected.append(death := (labels.ray_session, labels.node_id, int(labels.pid)))
        try:
            yield
        except OSError:
            self._expected.remove(death)
            raise

    def without_them(self, readings: Readings) -> Readings:
        if not self._expected:
            return readings
        events = (self._of_others(event) for event in readings.events)
        return replace(readings, events=[event for event in events if event])

    def _of_others(self, event: EventReading) -> EventReading | None:
        origin, expected = (event.ray_session, event.node_id), self._expected.copy()
        ours = [pid for pid in event.pids if (*origin, pid) in expected]
        if event.event != "worker_crash" or not ours:
            return event
        for pid in ours:  # A later worker may get the same pid, and really crash.
            self._expected.remove((*origin, pid))
        others = tuple(pid for pid in event.pids if pid not in ours)
        count = event.count - len(ours)
        return replace(event, count=count, pids=others) if count > 0 else None
