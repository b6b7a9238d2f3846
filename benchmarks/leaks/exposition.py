"""A scenario as the series that the exporter would publish: only those the rules must have."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from benchmarks.leaks.node import KILL, UNATTRIBUTED, Scenario
from benchmarks.leaks.series import STEP, Series


@dataclass(frozen=True)
class Samples:
    """One series. NaN is a scrape in which it was absent."""

    name: str
    labels: Mapping[str, str]
    values: Series
    first: int = 0  # the index of the first value

    @property
    def selector(self) -> str:
        pairs = (f"{key}={json.dumps(value)}" for key, value in self.labels.items())
        return f"{self.name}{{{','.join(pairs)}}}"


def published(s: Scenario, target: Mapping[str, str], role: str = "actor") -> Iterator[Samples]:
    """`role="task"` makes it a node that runs only tasks."""
    scope, ones = {**target, "scope": "host"}, np.ones_like(s.used)
    yield Samples("raymem_memory_used_bytes", scope, s.used)
    yield Samples("raymem_memory_peak_bytes", scope, s.used)
    yield Samples("raymem_memory_limit_bytes", scope, s.limit * ones)
    yield Samples("raymem_memory_kill_threshold_bytes", scope, KILL * s.limit * ones)

    def group(cls: str) -> dict[str, str]:
        if cls == UNATTRIBUTED:
            return {**scope, "role": cls, "group": cls}
        return {**scope, "ray_session": "session_1", "role": role, "group": cls}

    for cls, x in s.groups.items():
        first = int(np.argmax(~np.isnan(x)))
        yield Samples("raymem_group_memory_bytes", group(cls), x[first:], first)
        start = first * STEP * ones[first:]
        yield Samples("raymem_group_start_timestamp_seconds", group(cls), start, first)
    for p in s.processes:
        labels = {**group(p.cls), "node_id": "n1", "pid": str(p.pid)}
        if role == "actor":
            labels["actor_id"] = f"{p.pid:032x}"[::-1]
        first, start = p.span.start, np.full_like(p.bytes, p.start)
        yield Samples("raymem_process_memory_bytes", labels, p.bytes, first)
        yield Samples("raymem_process_start_timestamp_seconds", labels, start, first)
