"""Which holders get a process series. A series once chosen does not flicker."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ray_memory_exporter.attribution.holders import Holder
from ray_memory_exporter.peak import Peak
from ray_memory_exporter.readings import ProcessKey
from ray_memory_exporter.snapshot import Identity, ProcessInfo, ProcessLabels

LARGE = 0.01  # of the scope
_DISPLACE_MARGIN = 1.1

SeriesKey = tuple[ProcessKey, str, str, str, str, ProcessKey | None]


class ChosenSeries:
    __slots__ = ("chosen_at", "info", "labels", "peak")

    def __init__(self, labels: ProcessLabels, now: float) -> None:
        self.labels, self.chosen_at = labels, now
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
        self, holders: Sequence[Holder], limits: Mapping[str, int], now: float
    ) -> tuple[list[tuple[ChosenSeries, Holder]], Counter[str]]:
        """The chosen, and by scope how many that deserve a series were left out."""
        large = {scope: LARGE * limit for scope, limit in limits.items()}
        chosen: dict[SeriesKey, Holder] = {}
        waiting: dict[SeriesKey, Holder] = {}
        important: set[SeriesKey] = set()
        known, self._identities = self._identities, {}
        for holder in holders:
            owner = holder.owner
            # A worker that becomes an actor is a new series, and inherits nothing.
            key = owner.key, holder.scope, owner.role, owner.group, owner.actor_id, owner.raylet
            self._identities[key] = known.get(key) or Identity(owner.key, _labels(holder))
            if holder.gpu or holder.memory > large[holder.scope]:
                important.add(key)
            if key in self._series:
                chosen[key] = holder
            elif key in important or owner.role in ("actor", "driver"):
                waiting[key] = holder

        def rank(key: SeriesKey) -> tuple[bool, int]:
            return key in important, (chosen.get(key) or waiting[key]).memory

        has_room = not self._cap or len(chosen) < self._cap
        for key in sorted(
            waiting if has_room else important & waiting.keys(), key=rank, reverse=True
        ):
            if self._cap and len(chosen) >= self._cap:
                if key not in important:
                    break
                smallest = min(chosen, key=rank)
                # When all are important, a newcomer still gets in, but two cannot take turns.
                has_just_passed = key not in self._was_important and smallest in self._series
                is_larger = waiting[key].memory > _DISPLACE_MARGIN * chosen[smallest].memory
                if smallest in important and not has_just_passed and not is_larger:
                    continue
                waiting[smallest] = chosen.pop(smallest)
            chosen[key] = waiting.pop(key)

        self._was_important = important
        self._series = {
            key: self._series.get(key) or ChosenSeries(self._identities[key].labels, now)
            for key in chosen
        }
        # Two impostors can claim one node id, and equal labels would fail the whole scrape.
        unique = {self._series[key].labels: (self._series[key], h) for key, h in chosen.items()}
        return list(unique.values()), Counter(holder.scope for holder in waiting.values())


def _labels(holder: Holder) -> ProcessLabels:
    owner, raylet = holder.owner, holder.raylet
    # Outside Ray there is no node id to tell two containers' pids apart.
    pid = holder.process.ray_pid if raylet else holder.process.pid
    node_id = raylet.node_id if raylet else ""
    return ProcessLabels(
        holder.scope, owner.ray_session, owner.role, owner.group, node_id, str(pid), owner.actor_id
    )
