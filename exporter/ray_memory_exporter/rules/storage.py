"""Alerts on the object store, and on the disks that it spills to."""

from ray_memory_exporter.rules import thresholds as shape
from ray_memory_exporter.rules.messages import (
    FOUND_PROCESS,
    PERCENT,
    SIZE,
    TIME_LEFT,
    describe,
    lookup,
    machine,
    place,
    sentence,
    words,
)
from ray_memory_exporter.rules.promql import ROUNDING, duration, lines, number, over, throughout
from ray_memory_exporter.rules.rule import Alert, Group, Record
from ray_memory_exporter.rules.thresholds import Thresholds, climbs
from ray_memory_exporter.rules.trend import (
    WINDOW,
    by_length,
    earlier_peak,
    latch,
    least_rise,
    recorded,
    scanned,
    steady_growth,
    window_label,
)

_AVAILABLE = "raymem_disk_available_bytes"
_CAPACITY = "raymem_disk_capacity_bytes"
_THRESHOLD = "raymem_disk_threshold_ratio"
_USED = "device:raymem_disk_used:bytes"
_FULLNESS = "device:raymem_disk_used:ratio"
_ROOM = "device:raymem_disk_room:bytes"
_MARK = "device:raymem_disk_earlier_peak:bytes"
_GROWTH = "device:raymem_disk_growth:bytes_per_second"
_RATE = "device:raymem_disk_filling:bytes_per_second"


def group(t: Thresholds) -> Group:
    return Group("ray-memory-storage", [*_disk_critical(t), *_disk_filling(t), *_object_store(t)])


def _disk(gap: float) -> list[str]:
    return [
        "Disk {{ $labels.device }}",
        sentence("topk(1, raymem_disk_info{$disk})", '({{ . | first | label "path" }})'),
        f"on {machine(gap)}",
    ]


_SPILL_FILES = sentence("sum(raymem_spill_bytes{$disk})", f"Ray's spill files hold {SIZE}.")


def _disk_critical(t: Thresholds) -> list[Record | Alert]:
    gap, window = t.scrape_gap_seconds, t.resolve_seconds
    capacity = over("last", _CAPACITY, gap)
    available = f"{_AVAILABLE}{{$disk}}"
    filling = f"-deriv({available}[{duration(window)}])"
    still = f"{number(shape.DISK_STILL)} * {_CAPACITY}{{$disk}} / {number(window)}"
    return [
        Record(_USED, f"{capacity} - {over('last', _AVAILABLE, gap)}"),
        Record(_FULLNESS, f"{_USED} / ({capacity} > 0)"),
        Alert(
            "RayDiskCritical",
            "critical",
            lines(
                f"{_FULLNESS} >= {ROUNDING} * {over('last', _THRESHOLD, gap)}",
                f"or {_FULLNESS} >= {ROUNDING} * {number(t.disk_critical_ratio)}",
            ),
            "A disk is too full for Ray to spill objects to it.",
            describe(
                *_disk(gap),
                f"is {PERCENT} full",
                sentence(over("last", available, gap), f"with {SIZE} free") + ".",
                sentence(f"abs({filling}) <= {still}", "It is not moving."),
                sentence(f"3600 * ({filling} > {still})", f"It fills by {SIZE} an hour"),
                sentence(
                    f"{available} / ({filling} > {still})",
                    'and will be full in {{ template "time" (. | first | value) }}.',
                ),
                sentence(f"{filling} < -{still}", "Space is being freed."),
                sentence(
                    f"100 * {_THRESHOLD}{{$disk}}",
                    'Above {{ . | first | value | printf "%.3g" }}%, tasks fail if Ray must spill.',
                ),
                _SPILL_FILES,
            ),
            wait=t.disk_critical_for_seconds,
            keep=t.resolve_seconds,
        ),
    ]


def _disk_filling(t: Thresholds) -> list[Record | Alert]:
    gap = t.scrape_gap_seconds
    rules: list[Record | Alert] = [
        Record(
            _ROOM,
            lines(
                f"clamp_min({over('last', _THRESHOLD, gap)} * {over('last', _CAPACITY, gap)}",
                f"  - {over('max', _USED, climbs(t, shape.RECENT))}, 0)",
            ),
        ),
        earlier_peak(_MARK, _USED, t),
    ]
    for w, window in by_length(shape.DISK_WINDOWS, t).items():
        floor = f"device:raymem_disk_floor:min{duration(w)}"
        least = least_rise(window, t, _ROOM, _CAPACITY, t.disk_horizon_seconds)
        growth = steady_growth(window, t, recorded(floor), scanned("max", _USED, w), least, _MARK)
        rules += [
            Record(floor, over("min", _USED, w)),
            Record(_GROWTH, growth, labels=window_label(w)),
        ]
    start = f"ignoring ({WINDOW}) {_GROWTH}\nand {_ROOM} > 0"
    return [
        *rules,
        *latch("device:raymem_disk_filling", _USED, start, {_GROWTH: t.leak_hold_seconds / 2}, t),
        Alert(
            "RayDiskRunningOut",
            "warning",
            f"{_ROOM} / {_RATE}",
            "A disk fills steadily and will reach Ray's threshold.",
            describe(
                *_disk(gap),
                "fills by",
                lookup(f"3600 * {_RATE}{{$disk}}", SIZE),
                f"an hour. In {TIME_LEFT} Ray can no longer spill to it.",
                _SPILL_FILES,
            ),
            "The value is the seconds left.",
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
            throughout("min", "raymem_object_store_used_bytes", wait, gap)
            + f" / (raymem_object_store_capacity_bytes > 0) >= {number(t.object_store_full_ratio)}",
            "Ray's object store stays full.",
            describe(
                f"The object store on {place(gap)} has been {PERCENT} full for {words(wait)}.",
                owner,
            ),
            keep=t.resolve_seconds,
        ),
        Alert(
            "RayObjectStoreSpilling",
            "warning",
            lines(
                f"deriv(raymem_spill_bytes[{duration(wait / 2)}])"
                f" >= {number(t.spill_bytes_per_second)}",
                f"and {over('last', 'raymem_spill_bytes', gap)} > 0",
            ),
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
