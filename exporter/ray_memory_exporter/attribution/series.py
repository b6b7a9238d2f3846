"""Which holders get a process series. A series once chosen does not flicker."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from ray_memory_exporter.attribution.holders import OwnerSum
from ray_memory_exporter.model.readings import ProcessKey
from ray_memory_exporter.model.snapshot import Identity, ProcessInfo, ProcessLabels
from ray_memory_exporter.support.peak import Peak

LARGE = 0.01  # of the scope
_DISPLACE_MARGIN = 1.1

SeriesKey = tuple[ProcessKey, str, str, str, str, ProcessKey | None]


class ChosenSeries:
    __slots__ = ("chosen_at", "info", "labels", "largest", "peak")

    def __init__(self, labels: ProcessLabels, now: float, memory: int) -> None:
        self.labels, self.chosen_at, self.largest = labels, now, memory
        self.peak = Peak()
        self.info: ProcessInfo | None = None


class SeriesChooser:
    def __init__(self, cap: int) -> None:
        self._cap = cap  # 0 for no cap
        self._series: dict[SeriesKey, ChosenSeries] = {}
        self._was_important: set[SeriesKey] = set()
        self._identities: dict[SeriesKey, Identity] = {}

    @property
    def identities(self) -> Iterable[Identity]:
        """One for each holder that `choose` was last given, in the same order."""
        return self._identities.values()

    def choose(
        self,
        holders: Sequence[OwnerSum],
        limits: Mapping[str, int],
        now: float,
        growing: Container[ProcessKey] = (),
    ) -> tuple[list[tuple[ChosenSeries, OwnerSum]], Counter[str]]:
        """The chosen, and by scope how many that deserve a series were left out."""
        large = {scope: LARGE * limit for scope, limit in limits.items()}
        chosen: dict[SeriesKey, OwnerSum] = {}
        waiting: dict[SeriesKey, OwnerSum] = {}
        important: set[SeriesKey] = set()
        known, self._identities = self._identities, {}
        for holder in holders:
            owner = holder.owner
            # A worker that becomes an actor is a new series, and inherits nothing.
            key = owner.key, holder.scope, owner.role, owner.group, owner.actor_id, owner.raylet
            self._identities[key] = known.get(key) or Identity(owner.key, _labels(holder))
            uses_gpu = holder.gpu or holder.has_allocator
            if is_important := uses_gpu or holder.memory > large[holder.scope]:
                important.add(key)
            if series := self._series.get(key):
                chosen[key] = holder
                series.largest = max(series.largest, holder.memory)
            elif is_important or owner.role in ("actor", "driver") or owner.key in growing:
                waiting[key] = holder

        def rank(key: SeriesKey) -> tuple[bool, bool, int]:
            size = (chosen.get(key) or waiting[key]).memory
            if key in important:
                return True, False, size
            # By its largest size ever, so that processes that cycle do not take turns.
            return (
                False,
                key[0] in growing,
                self._series[key].largest if key in self._series else size,
            )

        def displaces(key: SeriesKey, other: SeriesKey) -> bool:
            ours, theirs = rank(key), rank(other)
            if ours[:2] != theirs[:2]:
                return ours > theirs
            if key not in important:
                return ours[2] > _far_above(theirs[2])
            # When all are important, a newcomer still gets in, but two cannot take turns.
            has_just_passed = key not in self._was_important and other in self._series
            return has_just_passed or ours[2] > _DISPLACE_MARGIN * theirs[2]

        hopeful = list(waiting)
        if waiting and 0 < self._cap <= len(chosen):
            bar = _far_above(min(series.largest for series in self._series.values()))
            hopeful = [
                key
                for key, holder in waiting.items()
                if holder.memory > bar or key[0] in growing or (important and key in important)
            ]
        for key in sorted(hopeful, key=rank, reverse=True):
            if 0 < self._cap <= len(chosen):
                if displaces(key, smallest := min(chosen, key=rank)):
                    waiting[smallest] = chosen.pop(smallest)
                elif key in important:
                    continue
                else:
                    break
            chosen[key] = waiting.pop(key)

        self._was_important = important
        self._series = {
            key: self._series.get(key)
            or ChosenSeries(self._identities[key].labels, now, holder.memory)
            for key, holder in chosen.items()
        }
        # Two impostors can claim one node id, and equal labels would fail the whole scrape.
        unique = {self._series[key].labels: (self._series[key], h) for key, h in chosen.items()}
        return list(unique.values()), Counter(holder.scope for holder in waiting.values())


def _far_above(size: int) -> int:
    return 2 * size + (16 << 20)


def _labels(holder: OwnerSum) -> ProcessLabels:
    owner, raylet = holder.owner, holder.raylet
    # Outside Ray there is no node id to tell two containers' pids apart.
    pid = holder.process.ray_pid if raylet else holder.process.pid
    node_id = raylet.node_id if raylet else ""
    return ProcessLabels(
        holder.scope, owner.ray_session, owner.role, owner.group, node_id, str(pid), owner.actor_id
    )
