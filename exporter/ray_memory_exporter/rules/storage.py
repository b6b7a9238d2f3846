"""Alerts on the object store, and on the disks that it spills to."""

from ray_memory_exporter.rules.messages import (
    FOUND_PROCESS,
    PERCENT,
    SIZE,
    TIME_LEFT,
    describe,
    lookup,
    machine,
    place,
)
from ray_memory_exporter.rules.promql import ROUNDING, block, duration, lines, number, over
from ray_memory_exporter.rules.rule import Alert, Group, Record
from ray_memory_exporter.rules.thresholds import Thresholds
from ray_memory_exporter.rules.trend import first_of, steady_rise

_AVAILABLE = "raymem_disk_available_bytes"
_CAPACITY = "raymem_disk_capacity_bytes"
_THRESHOLD = "raymem_disk_threshold_ratio"
_USED = "device:raymem_disk_used:ratio"
_ROOM = "device:raymem_disk_room:bytes"
_GROWTH = "device:raymem_disk_growth:bytes_per_second"


def _floor(window: float) -> str:
    return f"device:raymem_disk_floor:{duration(window)}"


def group(t: Thresholds) -> Group:
    return Group("ray-memory-storage", [*_disk(t), *_object_store(t)])


def _disk(t: Thresholds) -> list[Record | Alert]:
    gap, climb = t.scrape_gap_seconds, t.leak_normal_climb_seconds
    windows = [round(k * climb) for k in (0.25, 1, 6)]
    disk = f"Disk {{{{ $labels.device }}}} on {machine(gap)}"

    def growth(window: float) -> str:
        ahead = min(24 * window, t.disk_horizon_seconds)
        return lines(
            f"{steady_rise(_floor(window), window, 0.5)} / {number(window)}",
            f"> ({_ROOM} > 0) / {number(ahead)}",
        )

    return [
        Record(
            _USED, f"1 - {over('last', _AVAILABLE, gap)} / ({over('last', _CAPACITY, gap)} > 0)"
        ),
        Alert(
            "RayDiskCritical",
            "critical",
            lines(
                f"{_USED} >= {ROUNDING} * {over('last', _THRESHOLD, gap)}",
                f"or {_USED} >= {ROUNDING} * {number(t.disk_critical_ratio)}",
            ),
            "A disk is too full for Ray to spill objects to it.",
            describe(f"{disk} is {PERCENT} full."),
            wait=t.disk_critical_for_seconds,
            keep=t.resolve_seconds,
        ),
        Record(_ROOM, f"{_AVAILABLE} - (1 - {_THRESHOLD}) * {_CAPACITY}"),
        *(Record(_floor(w), f"{_CAPACITY} - {over('max', _AVAILABLE, w)}") for w in windows),
        Record(_GROWTH, first_of(windows, growth)),
        Alert(
            "RayDiskRunningOut",
            "warning",
            f"{_ROOM} / {_GROWTH}",
            "A disk fills steadily and will reach Ray's threshold.",
            describe(f"{disk} will reach Ray's threshold in {TIME_LEFT}."),
            keep=4 * t.resolve_seconds,
        ),
    ]


def _object_store(t: Thresholds) -> list[Record | Alert]:
    gap, wait = t.scrape_gap_seconds, t.object_store_for_seconds
    owner = lookup(
        "topk(1, sum without (location) (raymem_process_object_store_bytes{$scope}) > 0)",
        f"The largest owner on this node is {FOUND_PROCESS} with {SIZE} of objects.",
        "No owner of the objects is known on this node.",
    )
    return [
        Alert(
            "RayObjectStoreFull",
            "warning",
            block(
                over("last", "raymem_object_store_used_bytes", gap),
                f"/ ({over('last', 'raymem_object_store_capacity_bytes', gap)} > 0)",
            )
            + f" >= {number(t.object_store_full_ratio)}",
            "Ray's object store stays full.",
            describe(f"The object store on {place(gap)} is {PERCENT} full.", owner),
            wait=wait,
            keep=t.resolve_seconds,
        ),
        Alert(
            "RayObjectStoreSpilling",
            "warning",
            f"deriv(raymem_spill_bytes[{duration(wait / 2)}])"
            f" >= {number(t.spill_bytes_per_second)}",
            "Ray keeps spilling objects to disk.",
            describe(
                f"Ray on {place(gap)} spills",
                '{{ template "size" $value }} a second to {{ $labels.device }}.',
                owner,
            ),
            wait=wait,
            keep=t.resolve_seconds,
        ),
    ]
