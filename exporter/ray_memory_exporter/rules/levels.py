"""Alerts on how full a scope's memory is right now: the backstop behind the leak alerts."""

from ray_memory_exporter.rules.messages import (
    FOUND_PROCESS,
    PERCENT,
    SIZE,
    describe,
    lookup,
    place,
)
from ray_memory_exporter.rules.promql import ROUNDING, lines, number, over
from ray_memory_exporter.rules.rule import Alert, Group, Record
from ray_memory_exporter.rules.thresholds import Thresholds

_PEAK = "scope:raymem_memory_peak:ratio"
_LINE = "scope:raymem_memory_critical:ratio"


def largest_holders(window: float) -> list[str]:
    """Sentences on the scope's largest process, and on its largest group where that says more."""
    process = over("max", "raymem_process_memory_bytes{$scope}", window)
    group = over("max", "raymem_group_memory_bytes{$scope}", window)
    return [
        lookup(
            f"topk(1, {process})", f" The largest process is {FOUND_PROCESS} with {SIZE}."
        ).replace("{{ with", "{{- with", 1),
        lookup(
            f"topk(1, {group}) > 1.2 * scalar(max({process}) or vector(0))",
            f' The largest group is {{{{ . | first | label "group" }}}} with {SIZE}.',
        ).replace("{{ with", "{{- with", 1),
    ]


def group(t: Thresholds) -> Group:
    gap = t.scrape_gap_seconds
    limit = over("last", "raymem_memory_limit_bytes", gap)
    threshold = over("last", "raymem_memory_kill_threshold_bytes", gap)
    description = describe(
        f"Memory on {place(gap)} reached {PERCENT}",
        lookup(over("last", "raymem_memory_limit_bytes{$scope}", gap), f"of {SIZE}") + ".",
        lookup(
            "100 * raymem_memory_kill_threshold_bytes{$scope} / raymem_memory_limit_bytes{$scope}",
            ' Killing starts at {{ . | first | value | printf "%.3g" }}%.',
        ).replace("{{ with", "{{- with", 1),
        *largest_holders(gap),
    )
    return Group(
        "ray-memory-levels",
        [
            Record(
                _PEAK,
                lines(over("max", "raymem_memory_peak_bytes", gap), f"/ ({limit} > 0)"),
                "The exporter samples every second, so the peak covers the time between scrapes.",
            ),
            Record(
                _LINE,
                lines(
                    f"clamp_max({threshold}",
                    f"  / {limit}, {number(t.memory_critical_ratio)})",
                ),
            ),
            Alert(
                "RayMemoryCritical",
                "critical",
                f"{_PEAK} >= {ROUNDING} * {_LINE}",
                "Memory has reached the level at which Ray kills workers.",
                description,
                "No `for`: Ray kills within a second, and usage then falls.",
                keep=t.resolve_seconds,
            ),
            Alert(
                "RayMemoryHigh",
                "warning",
                f"{_PEAK} >= {ROUNDING} * ({_LINE} - {number(t.memory_high_margin_ratio)})",
                "Memory is close to the level at which Ray kills workers.",
                description,
                keep=t.resolve_seconds,
            ),
        ],
    )
