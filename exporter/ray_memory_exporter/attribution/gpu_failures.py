"""Makes one event of each allocation that failed on a GPU, from an agent or from a log."""

from collections.abc import Iterator, Mapping, Sequence
from math import isclose
from typing import NamedTuple

from ray_memory_exporter.attribution.allocators import Allocators, card_of
from ray_memory_exporter.attribution.calls import known_method
from ray_memory_exporter.attribution.owners import ADOPTING_ROLES
from ray_memory_exporter.model.gpu_readings import Failure, GpuProcess
from ray_memory_exporter.model.readings import EventReading, ProcessKey, Readings, Worker
from ray_memory_exporter.model.snapshot import Call, FailedAllocation, GpuShare

GPU_OOM = "gpu_oom"
_GOES_ON_SECONDS = 5.0  # A process that is still at work this long after its error has caught it.
_CALLER_SECONDS = 30.0  # A caller has this long to go on from an error, as a new worker may need.
_TWIN_SECONDS, _SEQUEL_SECONDS = 600.0, 30.0
_MOST_REMEMBERED = 256
_ROUNDING = 0.01  # of a size in PyTorch's message
_USUAL_OUTSIDE = 4 << 30  # what CUDA and NCCL take in a process, beside PyTorch's allocator
_NEARLY_ALL = 0.9

_Key = tuple[int, int, float]  # a failure's pid, number and time


class Counted(NamedTuple):
    allocation: FailedAllocation
    # With those just before it, which came too fast to be read. It is 0 for more news of an error
    # that has been counted.
    times: int = 1


class _Raised(NamedTuple):
    """An error that has left its Ray call, and which the caller may yet catch."""

    method: str
    worker: Worker | None  # the one that raised it, if a sweep saw it
    before: Mapping[ProcessKey, Worker]  # the drivers and workers on this node at the time
    later_calls: dict[int, float]  # by pid, when it last began the work again


def own_entry(holders: Mapping[int, int], reserved: int) -> int | None:
    """Returns the pid of the holder whose allocator has reserved this much, if the sizes tell.

    An old driver lists a container's processes under the host's pids, which they do not know.
    """
    sizes = sorted(holders.items(), key=lambda each: each[1])
    large = [pid for pid, size in sizes if reserved and (1 + 2 * _ROUNDING) * size >= reserved]
    if large and (len(large) == 1 or holders[large[0]] <= reserved + _USUAL_OUTSIDE):
        return large[0]
    # An allocator that counts more than any holder has a pool that is asleep.
    is_alone = sizes and sizes[-1][1] >= _NEARLY_ALL * sum(holders.values())
    return sizes[-1][0] if reserved and not large and is_alone else None


def _living_workers(readings: Readings) -> dict[ProcessKey, Worker]:
    """Returns the drivers and workers, each with its Ray job where that is known."""
    found = {}
    for key, worker in readings.workers.items():
        # One that has exited can still be listed, with no memory.
        if (process := readings.processes.get(key[0])) and process.anonymous:
            details = readings.details.get(key)
            found[key] = worker._replace(job=worker.job or (details.job if details else ""))
    return found


def _job_runs(raised: _Raised, living: Mapping[ProcessKey, Worker]) -> bool | None:
    """Whether the job of an error is still running, or None if this node cannot tell.

    Ray ends a job's workers with its driver, wherever that is. But a task's worker also ends by
    itself, so only the loss of actors shows the end of a job whose driver is on another node.
    """
    job = raised.worker.job if raised.worker else ""
    drivers = {k for k, w in raised.before.items() if w.role == "driver" and job in ("", w.job)}
    if drivers:
        return drivers <= living.keys()
    if job and any(each.job == job for each in living.values()):
        return True
    had_actors = any(each.role == "actor" and each.job == job for each in raised.before.values())
    return False if job and had_actors else None


class GpuFailures:
    def __init__(self, allocators: Allocators) -> None:
        self._allocators = allocators
        self._recent: dict[_Key, FailedAllocation] = {}
        self._uncounted: dict[_Key, int] = {}
        self._raised: dict[_Key, _Raised] = {}
        self._workers: dict[ProcessKey, Worker] = {}

    def settle(self, readings: Readings, calls: Sequence[Call]) -> list[Counted]:
        """Returns the errors with news: caught, not caught, or now up to a caller."""
        outcomes: dict[_Key, bool | None] = {}
        before = self._workers
        self._workers = _living_workers(readings) if readings.gpu_processes or self._raised else {}
        for process in readings.gpu_processes:
            for failure in process.failures:
                key = process.pid, failure.number, failure.time
                if key not in self._recent and self._is_watched(process.pid, failure, readings):
                    self._recent[key] = self._attribute(failure, process, readings, calls)
                    self._uncounted[key] = 1 + failure.unread
                if key in self._recent and failure.was_caught is not None:
                    outcomes[key] = failure.was_caught
                    if failure.method and not failure.was_caught:
                        known, owner = before | self._workers, self._recent[key].own.owner
                        worker = known.get(owner.key) if owner else None
                        self._raised[key] = _Raised(failure.method, worker, known, {})
        outcomes.update(self._by_callers(readings))
        for key in self._uncounted:
            is_alive = any(each.pid == key[0] and each.is_alive for each in readings.gpu_processes)
            if not is_alive or readings.time - key[2] > _GOES_ON_SECONDS:
                outcomes.setdefault(key, is_alive)
        settled = []
        for key, was_caught in sorted(outcomes.items(), key=lambda each: each[0][2]):
            if key in self._uncounted or was_caught != self._recent[key].was_caught:
                self._recent[key] = self._recent[key]._replace(was_caught=was_caught)
                settled.append(Counted(self._recent[key], self._uncounted.pop(key, 0)))
        for key in list(self._recent)[:-_MOST_REMEMBERED]:
            if key not in self._uncounted and key not in self._raised:
                del self._recent[key]
        return settled

    def _by_callers(self, readings: Readings) -> Iterator[tuple[_Key, bool | None]]:
        """Yields whether a caller caught each error that left its call, or None if it is too soon.

        It did if the same process, or the same method in another, uses a GPU again. Calls that were
        already queued also run while a job dies, so that must come late, or its process live on.
        Ray may retry a task on another node, so for a task it is enough that its job lives on. That
        is not enough for an actor, whose peers may only be waiting for it.
        """
        alive = {each.pid for each in readings.gpu_processes if each.is_alive}
        for key, raised in list(self._raised.items()):
            method, worker, _, later_calls = raised
            pid, _, time = key
            for process in readings.gpu_processes:
                for call in process.calls:
                    if call.began > time and (process.pid == pid or call.method == method):
                        later_calls[process.pid] = call.began
            # Under `run`, the job's exit status says more than a driver's end.
            job_runs = True if readings.job else _job_runs(raised, self._workers)
            has_ended, is_late = job_runs is False, readings.time - time > _CALLER_SECONDS
            is_task = worker is not None and worker.role == "task"
            was_caught = bool(is_late and is_task and job_runs) or any(
                began - time > _GOES_ON_SECONDS or (is_late and each in alive and not has_ended)
                for each, began in later_calls.items()
            )
            if was_caught or is_late or has_ended:
                del self._raised[key]
            yield key, None if key in self._raised else was_caught

    def only_logged(self, readings: Readings) -> list[EventReading]:
        """Returns the errors in the logs, without those that an agent has told of.

        PyTorch's own message is known by its size. One with no size, such as an engine's last
        words, is taken for a sequel if an error has just gone uncaught.
        """
        now, logged = readings.time, (each for each in readings.events if each.event == GPU_OOM)

        def is_twin(event: EventReading, known: FailedAllocation) -> bool:
            if asked := event.values.get("asked_bytes"):
                is_same = isclose(asked, known.request, rel_tol=_ROUNDING)
                return is_same and now - known.time < _TWIN_SECONDS
            return not known.was_caught and now - known.time < _SEQUEL_SECONDS

        return [e for e in logged if not any(is_twin(e, a) for a in self._recent.values())]

    def _is_watched(self, pid: int, failure: Failure, readings: Readings) -> bool:
        """Whether its errors count. Under `run`, only those of the job's own processes do."""
        for each in (pid, *failure.ancestors):
            if (sweep := self._allocators.last_sight(each)) and (job := sweep.readings.job):
                return sweep.readings.processes[each].key in job.processes
        return readings.job is None

    def _attribute(
        self, failure: Failure, process: GpuProcess, readings: Readings, calls: Sequence[Call]
    ) -> FailedAllocation:
        known, owner_of = self._allocators.known_processes(), self._allocators.owner_of
        gpu, held = card_of(failure.device, process.pid, readings.gpus)
        asker = known.get(process.pid)
        namespace = asker.pid_namespace if asker else ""
        local = {p.ray_pid: pid for pid, p in known.items() if p.pid_namespace == namespace}
        swept = next((each.by_pid for each in readings.gpus if each.uuid == gpu.uuid), {})
        if failure.pid in failure.holders:  # The driver gave the pids that the process knows.
            held = failure.holders[failure.pid]
            others = {
                local.get(pid, pid): size
                for pid, size in failure.holders.items()
                if pid != failure.pid
            }
            # It shows a container no other's processes, which the exporter may see.
            others |= {
                pid: size
                for pid, size in swept.items()
                if pid in known and known[pid].pid_namespace != namespace
            }
        elif process.pid in failure.holders:  # It gave the host's, which the exporter knows.
            others = dict(failure.holders)
            held = others.pop(process.pid)
        elif not swept and (own := own_entry(failure.holders, failure.allocator.reserved)):
            others = dict(failure.holders)
            held = others.pop(own)
        else:  # These are from a moment later, when the process itself may have let go.
            others, held = {pid: size for pid, size in swept.items() if pid != process.pid}, None

        def share(pid: int, size: int) -> GpuShare:
            other = known.get(pid)
            details = other and readings.details.get(other.key)
            figures = owner_of(pid), size, self._allocators.resident(pid, gpu, size)
            return GpuShare(
                other.ray_pid if other else pid, *figures, details.rank if details else ""
            )

        above = (owner_of(local[pid]) for pid in failure.ancestors if pid in local)
        owner = owner_of(process.pid) or next(
            (each for each in above if each and each.labels.role in ADOPTING_ROLES), None
        )
        if owner and failure.actor and owner.labels.role == "task":  # It died as it was built.
            owner = owner._replace(labels=owner.labels._replace(role="actor", group=failure.actor))
        most = held or failure.total - failure.free - sum(others.values())
        allocator = self._allocators.resident(process.pid, gpu, max(0, most), failure.allocator)
        around = [
            call.method
            for call in calls
            if owner and call.process.key == owner.key != (asker and asker.key)
            if call.began <= failure.time <= (call.ended or failure.time)
        ]
        return FailedAllocation(
            failure.time,
            gpu,
            (known_method(failure.method, owner) if owner else failure.method)
            or (around[-1] if around else ""),
            failure.request,
            failure.free,
            failure.total,
            GpuShare(failure.pid, owner, held, allocator, failure.rank),
            tuple(share(*each) for each in sorted(others.items(), key=lambda each: -each[1])),
            False,
            failure.line,
            failure.is_in_backward,
            failure.limit,
            failure.has_expandable_segments,
        )
