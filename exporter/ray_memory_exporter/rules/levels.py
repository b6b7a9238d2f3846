"""Alerts on how full a scope's memory is right now: the backstop behind the leak alerts."""

from ray_memory_exporter.rules.messages import (
    FOUND_PROCESS,
    PERCENT,
    SIZE,
    describe,
    place,
    sentence,
)
from ray_memory_exporter.rules.promql import ROUNDING, lines, number, over
from ray_memory_exporter.rules.rule import Alert, Group, Record
from ray_memory_exporter.rules.thresholds import Thresholds

_PEAK = "scope:raymem_memory_peak:ratio"
_LINE = "scope:raymem_memory_critical:ratio"
_ANY_AND_OWN = ("", "{$scope}")


def largest_holders(window: float) -> list[str]:
    """Sentences on the scope's largest process, and on its largest group where that says more."""
    process = over("max", "raymem_process_memory_bytes{$scope}", window)
    group = over("max", "raymem_group_memory_bytes{$scope}", window)
    return [
        sentence(f"topk(1, {process})", f"The largest process is {FOUND_PROCESS} with {SIZE}."),
        sentence(
            f"topk(1, {group}) > 1.2 * scalar(max({process}) or vector(0))",
            f'The largest group is {{{{ . | first | label "group" }}}} with {SIZE}.',
        ),
    ]


def group(t: Thresholds) -> Group:
    gap = t.scrape_gap_seconds
    limit, own_limit = (over("last", f"raymem_memory_limit_bytes{of}", gap) for of in _ANY_AND_OWN)
    threshold, own_threshold = (
        over("last", f"raymem_memory_kill_threshold_bytes{of}", gap) for of in _ANY_AND_OWN
    )
    description = describe(
        f"Memory on {place(gap)} reached {PERCENT}",
        sentence(own_limit, f"of {SIZE}") + ".",
        sentence(
            f"100 * {own_threshold} / {own_limit}",
            'Killing starts at {{ . | first | value | printf "%.3g" }}%.',
        ),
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
