"""Folds the hits of one read into one reading for each kind of event, so a flood stays small."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ray_memory_exporter.logs.matcher import Hit
from ray_memory_exporter.model.readings import EventReading

_MAX_VICTIMS = 1000


def fold(hits: Iterable[Hit], origin: EventReading) -> Iterator[EventReading]:
    """`origin` says whose log the hits came from."""
    by_event: dict[str, list[Hit]] = {}
    for hit in hits:
        by_event.setdefault(hit.event, []).append(hit)
    for event, same in by_event.items():
        values = {name: value for hit in same for name, value in hit.values.items()}
        if "used_bytes" in values:
            values["used_bytes"] = max(hit.values.get("used_bytes", 0) for hit in same)
        pids = tuple(dict.fromkeys(pid for hit in same for pid in hit.pids))[:_MAX_VICTIMS]
        count = sum(hit.count for hit in same)
        killed = tuple(worker for hit in same for worker in hit.killed)[:_MAX_VICTIMS]
        yield replace(origin, event=event, count=count, pids=pids, values=values, killed=killed)
