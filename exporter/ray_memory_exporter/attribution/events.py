"""The event counters of each scope, and the token overflows of each worker."""

from collections.abc import Iterable, Sequence

from ray_memory_exporter.attribution.gpu_failures import GPU_OOM
from ray_memory_exporter.model.readings import Readings, Worker
from ray_memory_exporter.model.snapshot import EventCount, FailedAllocation, GpuError

AFTER_END_SECONDS = 3600.0
_WORKER_GRACE_SECONDS = 60.0  # Its lines can be read before any sweep has seen its process.


class EventCounters:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = tuple(dict.fromkeys(names))
        self._counts: dict[str, dict[str, EventCount]] = {}
        self._seen_at: dict[str, float] = {}

    def see(self, scope: str, now: float) -> None:
        self._seen_at[scope] = now
        if scope not in self._counts:
            self._counts[scope] = {name: EventCount(scope, name, 0, None) for name in self._names}

    def add(
        self,
        scope: str,
        event: str,
        count: int,
        readings: Readings,
        allocation: FailedAllocation | None = None,
    ) -> None:
        self.see(scope, readings.uptime)
        before = self._counts[scope].get(event, EventCount(scope, event, 0, None))
        errors = dict(before.gpu_errors)
        if event == GPU_OOM:
            if allocation and errors.get(None, (0, None))[1] == allocation._replace(
                was_caught=None
            ):
                del errors[None]
            was_caught = allocation.was_caught if allocation else False
            errors[was_caught] = GpuError(readings.time, allocation)
        total = before.total + count
        self._counts[scope][event] = EventCount(scope, event, total, readings.time, errors)

    def forget(self, scope: str) -> None:
        self._seen_at.pop(scope, None)
        self._counts.pop(scope, None)

    def publish(self, now: float) -> Sequence[EventCount]:
        for scope in [s for s, at in self._seen_at.items() if now - at > AFTER_END_SECONDS]:
            self.forget(scope)
        return [count for counts in self._counts.values() for count in counts.values()]


class WorkerOverflows:
    """Counts each worker's overflows. One that becomes an actor starts again from 0."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], tuple[int, float]] = {}

    def add(self, worker: Worker, count: int, now: float) -> None:
        key = worker.worker_id, worker.role
        self._counts[key] = self._counts.get(key, (0,))[0] + count, now

    def counts(self) -> dict[tuple[str, str], int]:
        """Returns them by worker id and role."""
        return {key: count for key, (count, _) in self._counts.items()}

    def forget_ended(self, readings: Readings) -> None:
        if self._counts and readings.workers:
            alive = {worker.worker_id for worker in readings.workers.values()}
            self._counts = {
                key: (count, at)
                for key, (count, at) in self._counts.items()
                if key[0] in alive or readings.uptime - at < _WORKER_GRACE_SECONDS
            }
