"""Puts two histories of one host together."""

from bisect import bisect_left

from ray_memory_exporter.history.series import Past, Series
from ray_memory_exporter.history.timeline import MAX_EVENTS, SPAN_SECONDS


def joined(older: Past, newer: Past) -> Past:
    """`newer`, after what `older` has from before it began. `newer` itself if that is nothing."""
    first = bisect_left(older.ends, newer.ends[-1] - SPAN_SECONDS)
    stop = bisect_left(older.ends, newer.starts[0])
    if stop <= first:
        return newer
    series = {}
    for subject, old in older.series.items():
        kept = slice(max(0, first - old.first), max(0, stop - old.first))
        if floors := old.floors[kept]:
            series[subject] = Series(max(0, old.first - first), floors, old.peaks[kept])
    for subject, new in newer.series.items():
        begins = new.first + stop - first
        whole = series.setdefault(subject, Series.starting_at(begins))
        missed = begins - whole.stop  # As in the history, it is taken to have stood still.
        whole.floors += whole.floors[-1:] * missed + new.floors
        whole.peaks += whole.peaks[-1:] * missed + new.peaks
    events = [e for e in older.events if e.time < newer.starts[0] and e not in newer.events]
    calls = {resource: dict(records) for resource, records in older.calls.items()}
    for resource, records in newer.calls.items():
        own = calls.setdefault(resource, {})
        for key, later in records.items():
            own[key] = (*(c for c in own.get(key, ()) if c.began < later[0].began), *later)
    return Past(
        [*older.starts[first:stop], *newer.starts],
        [*older.ends[first:stop], *newer.ends],
        series,
        [*events, *newer.events][-MAX_EVENTS:],
        calls,
    )
