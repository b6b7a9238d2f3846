"""The rows of processes in the status report, and the choice among them for the page's table."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from ray_memory_exporter.attribution.lookup import find
from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.history.levels import Subject, memory_of, objects_of
from ray_memory_exporter.model.readings import ProcessKey
from ray_memory_exporter.model.snapshot import Identity, ProcessInfo, ProcessUsage, Snapshot
from ray_memory_exporter.views.status_summary import Json
from ray_memory_exporter.views.status_trends import Trends

_LEADERS = 25  # in each column, which is more than the page shows at first
_MOST_HISTORIES = 1000
_NO_INFO = ProcessInfo("", "", "")
COLUMNS = "name", "memory", "peak", "growth", "gpu", "objects", "overflows"


class ProcessRows:
    """The cap on series is Prometheus's, so these rows go beyond it."""

    def __init__(self, snapshot: Snapshot, outlook: Outlook, trends: Trends) -> None:
        self._snapshot, self._outlook, self._trends = snapshot, outlook, trends
        everyone = [*snapshot.processes, *snapshot.without_series()]
        self.everyone = sorted(everyone, key=lambda process: -process.memory)
        self._with_series = {each.key for each in snapshot.processes}
        self._rates: dict[str, dict[ProcessKey, float]] = defaultdict(lambda: defaultdict(float))
        self._totals: dict[ProcessKey, int] = {}  # of overflows
        for (resource, who), growth in outlook.growth.items():
            if isinstance(who, Identity):
                self._rates[resource.kind][who.key] += growth.bytes_per_second
        for who, count in outlook.overflows.items():
            if isinstance(who, Identity):
                self._rates["overflows"][who.key] = count.per_second
                self._totals[who.key] = count.total

    def listed(self, only_leaders: bool) -> list[Json]:
        """Largest first. Only those with a series, and each column's leaders, have a history."""
        leaders = {*self._with_series, *(each.key for each in self.everyone if each.gpu_memory)}
        leaders.update(each.key for each in self.everyone[:_LEADERS])
        active = {*self._totals, *(key for rates in self._rates.values() for key in rates)}
        rivals = [each for each in self.everyone if each.key in active or each.owned_objects]
        for column in ("growth", "objects", "overflows"):
            ranked = heapq.nlargest(_LEADERS, rivals, self._order(column))
            leaders.update(each.key for each in ranked)
        return [
            self._row(each, each.key in leaders)
            for each in self.everyone
            if each.key in leaders or not only_leaders
        ]

    def found(self, text: str, column: str, is_ascending: bool, rows: int) -> Json:
        """Returns the first rows that `text` means. Those that it names in full come first."""
        whole, in_part = find(text, self.everyone, self._snapshot.methods)
        for each in (whole, in_part):
            each.sort(key=self._order(column), reverse=not is_ascending)
        first = enumerate([*whole, *in_part][:rows])
        return {
            "time": self._snapshot.time,
            "history_times": self._trends.times(),
            "process_count": len(whole) + len(in_part),
            "processes": [self._row(each, place < _MOST_HISTORIES) for place, each in first],
        }

    def _order(self, column: str) -> Callable[[ProcessUsage], Any]:
        """Whoever grows now comes before whoever has most."""
        host, gpu, objects, logs = (
            self._rates[kind] for kind in ("memory", "gpu", "objects", "overflows")
        )
        orders: Mapping[str, Callable[[ProcessUsage], Any]] = {
            "name": lambda p: (p.labels.group.lower(), (p.info or _NO_INFO).actor_name.lower()),
            "memory": lambda p: p.memory,
            "peak": self._peak,
            "growth": lambda p: (host[p.key], gpu[p.key] + objects[p.key] + logs[p.key]),
            "gpu": lambda p: (gpu[p.key], sum(p.gpu_memory.values())),
            "objects": lambda p: (objects[p.key], sum(p.owned_objects.values())),
            "overflows": lambda p: (logs[p.key], self._totals.get(p.key, 0)),
        }
        return orders[column]

    def _peak(self, process: ProcessUsage) -> int:
        subject = Subject(memory_of(process.labels.scope), process.identity)
        return process.peak or max(process.memory, self._trends.last_minutes_peak(subject))

    def _row(self, process: ProcessUsage, with_history: bool) -> Json:
        trends, who, scope = self._trends, process.identity, process.labels.scope
        owns = any(process.owned_objects.values())
        return {
            **process.labels._asdict(),
            "pid": int(process.labels.pid),
            **(process.info or _NO_INFO)._asdict(),
            "has_series": process.key in self._with_series,
            "start_time": process.started,
            "memory_bytes": process.memory,
            "children_memory_bytes": process.children_memory,
            "peak_bytes": self._peak(process),
            "gpu_memory": trends.by_gpu(process.gpu_memory, who),
            "owned_object_bytes": dict(process.owned_objects),
            "owned_object_growth_bytes_per_second": (
                trends.growth(Subject(objects_of(scope), who)) if owns else 0
            ),
            **trends.of_overflows(who, process.token_overflows),
            **trends.of(Subject(memory_of(scope), who), with_history),
        }
