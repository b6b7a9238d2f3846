"""The two leak alerts. `growth` finds the leaks; this decides who is told, and once."""

from ray_memory_exporter.rules import growth, running_out
from ray_memory_exporter.rules import thresholds as shape
from ray_memory_exporter.rules.growth import GROUP_BYTES, JOB_AGE, LARGE, ROOM
from ray_memory_exporter.rules.messages import (
    SIZE,
    THIS_PROCESS,
    TIME_LEFT,
    addition,
    describe,
    lookup,
    place,
    sentence,
    words,
)
from ray_memory_exporter.rules.promql import GROUP, GROUP_AND_PROCESS, PROCESS, block, lines, over
from ray_memory_exporter.rules.rule import Alert, Group, Record
from ray_memory_exporter.rules.thresholds import Thresholds, climbs
from ray_memory_exporter.rules.trend import WINDOW, either, latch

_PROCESS_LEAK = "process:raymem_leak:bytes_per_second"
_GROUP_LEAK = "group:raymem_leak:bytes_per_second"


def group(t: Thresholds) -> Group:
    return Group(
        "ray-memory-leaks",
        [
            *growth.records(t),
            *_process_leak(t),
            *_group_leak(t),
            *running_out.rules(t, [_PROCESS_LEAK, _GROUP_LEAK]),
        ],
    )


def _latch(
    name: str, size: str, steady: str, runaway: str, t: Thresholds, *exceptions: str
) -> list[Record]:
    start = lines(
        f"ignoring ({WINDOW}) "
        + block(
            steady,
            f"or {runaway}",
            f"  and ignoring ({GROUP_AND_PROCESS}, {WINDOW})"
            f" {JOB_AGE} > {climbs(t, shape.JOB_LOADING)}",
        ),
        *exceptions,
    )
    return latch(
        name, size, start, {steady: t.leak_hold_seconds, runaway: climbs(t, shape.RECENT)}, t
    )


def _seconds_left(rate: str, labels: str) -> str:
    """Two leaks in one scope use up its room together."""
    return lines(
        f"{ROOM} / sum without ({labels}) ({rate})",
        f"+ ignoring ({labels}) group_right () 0 * {rate}",
    )


def _forecast(size: str, rate: str, t: Thresholds) -> list[str]:
    pause = climbs(t, 6)
    return [
        f"on {place(t.resolve_seconds)} holds",
        lookup(over("last", size, t.resolve_seconds), SIZE),
        "and grows",
        lookup(f"3600 * {rate}", SIZE),
        f"an hour. Ray will start killing in {TIME_LEFT}.",
        sentence(
            f"{over('max', size, pause)} <= 1.002 * {over('max', size, pause, pause)}",
            f"That is if the growth resumes: it has set no new high for {words(pause)}.",
        ),
    ]


def _process_leak(t: Thresholds) -> list[Record | Alert]:
    return [
        *_latch("process:raymem_leak", LARGE, growth.PROCESS_GROWTH, growth.PROCESS_RUNAWAY, t),
        Alert(
            "RayProcessMemoryLeak",
            "warning",
            _seconds_left(_PROCESS_LEAK, GROUP_AND_PROCESS),
            "One process's memory grows steadily and will get workers killed.",
            describe(
                THIS_PROCESS,
                *_forecast(
                    f"{growth.PROCESS_BYTES}{{$process}}", f"{_PROCESS_LEAK}{{$process}}", t
                ),
                sentence(
                    "raymem_process_children_memory_bytes{$process}"
                    f" > 0.1 * {growth.PROCESS_BYTES}{{$process}}",
                    f"Its child processes hold {SIZE} of that.",
                ),
                addition(
                    "raymem_process_info{$process}",
                    '{{ with . | first | label "actor_name" }} Its name is {{ . }}.{{ end }}',
                ),
            ),
            "The value is the seconds left.",
            dashboard="actor",
        ),
    ]


def _group_leak(t: Thresholds) -> list[Record | Alert]:
    # A process gets a moment's start, so that a group alert does not come just before its name.
    earlier = [
        over("last", series, t.scrape_gap_seconds, climbs(t, shape.GRAIN))
        for series in (growth.GROUP_GROWTH, growth.GROUP_RUNAWAY)
    ]
    named = lines(
        f"and ignoring ({WINDOW}) {block(*either(earlier))}",
        f"unless ignoring ({PROCESS}) {_PROCESS_LEAK}",
    )
    # The object store's pages are touched one by one, which looks like a leak but ends.
    bounded_store = "unless " + block(
        "sum without (node_id) (raymem_object_store_capacity_bytes)",
        f'- ignoring (role, group) group_right () {GROUP_BYTES}{{role="object_store"}}',
        f"< ignoring ({GROUP}) group_left () {ROOM}",
    )
    # In `host`, a nested scope is one group. If its own limit comes first, so do its own alerts.
    bounded_scope = "unless ignoring (ray_session, role) " + block(
        f'label_replace(label_replace({ROOM}{{scope!="host"}},',
        '  "group", "$1", "scope", "(.+)"), "scope", "host", "", "")',
        f'< ignoring (group) group_left () {ROOM}{{scope="host"}}',
    )
    count, hour = "raymem_group_processes{$group}", climbs(t, 3)
    number_found = '{{ . | first | value | printf "%.0f" }}'
    return [
        *_latch(
            "group:raymem_leak",
            GROUP_BYTES,
            growth.GROUP_GROWTH,
            growth.GROUP_RUNAWAY,
            t,
            named,
            bounded_store,
            bounded_scope,
        ),
        Alert(
            "RayGroupMemoryLeak",
            "warning",
            _seconds_left(_GROUP_LEAK, GROUP),
            "A whole group's memory grows steadily and will get workers killed.",
            describe(
                '{{ if eq $labels.role "unattributed" }}Something outside every visible process',
                "(the kernel, tmpfs or another tenant){{ else }}{{ $labels.group }}{{ end }}",
                *_forecast(f"{GROUP_BYTES}{{$group}}", f"{_GROUP_LEAK}{{$group}}", t),
                sentence(
                    f"{count} > 1", f"No single one of its {number_found} processes stands out."
                ),
                sentence(
                    f"{over('min', count, hour)} - {over('min', count, hour, hour)} > 0",
                    f"It has {number_found} more of them than {words(hour)} ago:"
                    " are they ever released?",
                ),
            ),
            "The value is the seconds left.",
            dashboard="actor",
        ),
    ]
