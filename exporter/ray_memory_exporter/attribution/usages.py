"""What is known of each process in one sweep, whether or not it has a series."""

from collections.abc import Container, Iterable, Mapping, Sequence

from ray_memory_exporter.attribution.events import WorkerOverflows
from ray_memory_exporter.attribution.holders import OwnerSum
from ray_memory_exporter.attribution.series import ChosenSeries
from ray_memory_exporter.model.readings import COMMIT, Readings
from ray_memory_exporter.model.snapshot import Identity, ProcessInfo, ProcessLabels, ProcessUsage

_NAME_WAIT_SECONDS = 120.0
_LEAST_OWNED = 1 << 20  # Most workers own a few small objects, and each owner costs a history.
_NO_OBJECTS: Mapping[str, int] = {}


class Usages:
    """`owned_before` stay among the owners of objects, so that a fall to nothing is seen."""

    def __init__(
        self,
        readings: Readings,
        everyone: Sequence[tuple[Identity, OwnerSum]],
        overflows: WorkerOverflows,
        owned_before: Container[Identity],
    ) -> None:
        self._everyone, self._details = everyone, readings.details
        self._now, self._boot_time = readings.uptime, readings.boot_time
        self._counts = counts = overflows.counts()
        self.overflows = {
            who: count
            for who, holder in (everyone if counts else ())
            if (count := self._overflows(holder))
        }
        self.objects = {
            who: owned
            for who, holder in (everyone if any(r.owned_objects for r in readings.raylets) else ())
            if sum((owned := _objects(holder)).values()) >= _LEAST_OWNED or who in owned_before
        }

    def of_series(self, series: ChosenSeries, holder: OwnerSum) -> ProcessUsage:
        """Returns the usage of a process that has a series.

        Its `info` is None until it is complete, since a changed label would break a join.
        """
        if series.info is None:
            names, owner = _actor_names(holder), holder.owner
            is_named = names is None or owner.actor_id in names
            is_late = self._now - series.chosen_at >= _NAME_WAIT_SECONDS
            if is_late or (is_named and owner.key in self._details):
                series.info = self._info(holder)
        peak = series.peak.add(self._now, holder.memory)
        return self._usage(series.labels, holder, peak, series.info)

    def without_series(self, chosen: Iterable[tuple[ChosenSeries, OwnerSum]]) -> list[ProcessUsage]:
        """Returns the usages of the processes that have no series.

        Any thread may call it. It leaves out the node's small programs, which are not Ray's.
        """
        taken = {holder for _, holder in chosen}
        return [
            self._usage(who.labels, holder, None, self._info(holder))
            for who, holder in self._everyone
            if holder not in taken and (holder.owner.role != "other" or holder.gpu)
        ]

    def _usage(
        self, labels: ProcessLabels, holder: OwnerSum, peak: int | None, info: ProcessInfo | None
    ) -> ProcessUsage:
        key = holder.owner.key
        return ProcessUsage(
            labels, holder.memory, holder.children, peak, self._boot_time + key[1], info,
            holder.gpu, _objects(holder), self._overflows(holder), key,
        )  # fmt: skip

    def _info(self, holder: OwnerSum) -> ProcessInfo:
        owner, details = holder.owner, self._details.get(holder.owner.key)
        name = (_actor_names(holder) or {}).get(owner.actor_id, "")
        job = owner.job or (details.job if details and owner.ray_session else "")
        return ProcessInfo(name, job, details.rank if details else "")

    def _overflows(self, holder: OwnerSum) -> int | None:
        owner = holder.owner
        return self._counts.get((owner.worker_id, owner.role), 0) if _is_worker(holder) else None


def _is_worker(holder: OwnerSum) -> bool:
    owner = holder.owner
    return bool(owner.worker_id) and owner.role != "system" and holder.scope != COMMIT


def _objects(holder: OwnerSum) -> Mapping[str, int]:
    if holder.raylet and _is_worker(holder):
        return holder.raylet.owned_objects.get(holder.owner.worker_id, _NO_OBJECTS)
    return _NO_OBJECTS


def _actor_names(holder: OwnerSum) -> Mapping[str, str] | None:
    return holder.raylet.actor_names if holder.raylet and holder.owner.actor_id else None
