"""Alerts on how full a scope's memory is: the backstop behind the early warnings."""

from ray_memory_exporter.rules.messages import (
    PERCENT,
    SIZE,
    fallen,
    figure,
    largest_holders,
    place,
    sentence,
)
from ray_memory_exporter.rules.promql import ROUNDING, SCOPE, block, lines, number, over
from ray_memory_exporter.rules.rule import Alert
from ray_memory_exporter.rules.thresholds import Thresholds

_PEAK, _LIMIT, _THRESHOLD = (
    f"raymem_memory_{name}_bytes" for name in ("peak", "limit", "kill_threshold")
)


def alerts(t: Thresholds) -> list[Alert]:
    window = t.scrape_gap_seconds + t.resolve_seconds
    limit, threshold = over("last", _LIMIT, window), over("last", _THRESHOLD, window)
    own_limit, own_threshold = (
        over("last", f"{metric}{{$scope}}", window) for metric in (_LIMIT, _THRESHOLD)
    )
    peak = lines(over("max", _PEAK, window), f"/ ({limit} > 0)")
    line = (threshold, f"/ {limit},", number(t.memory_critical_ratio))
    margin = number(t.memory_high_margin_ratio)
    description = (
        f"Memory on {place(window)}",
        f"reached {PERCENT}",
        sentence(own_limit, f"of {SIZE}") + ".",
        sentence(f"100 * {own_threshold} / {own_limit}", f"Killing starts at {figure('.3g')}%."),
        fallen(f"raymem_memory_used_bytes{{$scope}} / {own_limit}", f"$value - {margin}"),
        *largest_holders(),
    )
    return [
        Alert(
            "RayMemoryCritical",
            SCOPE,
            f"Peak usage touches the kill threshold or {100 * t.memory_critical_ratio:g}% of the"
            " limit, whichever is lower, even between two scrapes",
            lines(peak, f">= {ROUNDING} * clamp_max{block(*line)}"),
            description,
            "No `for`: Ray kills within a second, and usage then falls.",
        ),
        Alert(
            "RayMemoryHigh",
            SCOPE,
            f"Peak usage is within {100 * t.memory_high_margin_ratio:g} points of that line",
            lines(peak, f">= {ROUNDING} * (clamp_max{block(*line)} - {margin})"),
            description,
        ),
    ]
