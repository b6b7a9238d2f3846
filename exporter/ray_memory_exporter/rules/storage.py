"""Alerts on the object store, and on the disks that it spills to."""

from ray_memory_exporter.rules.early_warning import Filling, WarningRule
from ray_memory_exporter.rules.messages import (
    FOUND_HOLDER,
    PERCENT,
    SIZE,
    fallen,
    figure,
    lookup,
    machine,
    place,
    sentence,
    words,
)
from ray_memory_exporter.rules.promql import (
    DEVICE,
    RAYLET,
    ROUNDING,
    held,
    lines,
    number,
    over,
    throughout,
)
from ray_memory_exporter.rules.rule import Alert
from ray_memory_exporter.rules.thresholds import Thresholds
from ray_memory_exporter.text import size

_AVAILABLE = "raymem_disk_available_bytes"
_CAPACITY = "raymem_disk_capacity_bytes"
_THRESHOLD = "raymem_disk_threshold_ratio"
_DISK = Filling(DEVICE, _CAPACITY, "disk_horizon_seconds", hold_share=0.5, rise_share=0.2)


def alerts(t: Thresholds) -> list[Alert]:
    return [*_disks(t), *_object_store(t)]


def _disks(t: Thresholds) -> list[Alert]:
    gap, growth = t.scrape_gap_seconds, "raymem_disk_growth_bytes_per_second{$this}"
    available, capacity = over("last", _AVAILABLE, gap), over("last", _CAPACITY, gap)
    filling = WarningRule("RayDiskRunningOut", DEVICE, _DISK, f"{capacity} - {available}", t)
    disk = (
        "Disk {{ $labels.device }}",
        sentence("topk(1, raymem_disk_info{$this})", '({{ . | first | label "path" }})'),
        f"on {machine(gap)}",
    )
    spill_files = sentence("sum(raymem_spill_bytes{$this})", f"Ray's spill files hold {SIZE}.")
    return [
        Alert(
            "RayDiskCritical",
            DEVICE,
            "A spill, fallback or log disk reaches Ray's disk threshold or"
            f" {100 * t.disk_critical_ratio:g}%, whichever is lower",
            lines(
                f"1 - {available} / ({capacity} > 0)",
                f">= {ROUNDING} * clamp_max({over('last', _THRESHOLD, gap)},"
                f" {number(t.disk_critical_ratio)})",
            ),
            (
                *disk,
                f"is {PERCENT} full",
                sentence(over("last", f"{_AVAILABLE}{{$this}}", gap), f"with {SIZE} free") + ".",
                sentence(f"{growth} == 0", "It is not growing."),
                sentence(f"3600 * {growth} > 0", f"It fills by {SIZE} an hour."),
                sentence(
                    f"100 * {_THRESHOLD}{{$this}}",
                    f"Above {figure('.3g')}%, tasks fail if Ray must spill.",
                ),
                spill_files,
            ),
            wait=t.disk_critical_for_seconds,
            keep=t.resolve_seconds,
        ),
        filling.alert(
            "Such a disk fills steadily, and will reach Ray's threshold within"
            f" {words(t.disk_horizon_seconds)}",
            *disk,
            filling.grows("fills by", "It will be too full for Ray to spill to"),
            spill_files,
        ),
    ]


def _object_store(t: Thresholds) -> list[Alert]:
    gap, wait = t.scrape_gap_seconds, t.object_store_for_seconds
    used, capacity = "raymem_object_store_used_bytes", "raymem_object_store_capacity_bytes"
    line, rate = number(t.object_store_full_ratio), number(t.spill_bytes_per_second)
    full = throughout("min", used, wait, gap, f"/ ({capacity} > 0) >= {line}")
    spilling = throughout("min", "raymem_spill_growth_bytes_per_second", wait, gap, f">= {rate}")
    owner = lookup(
        "topk(1, sum without (location) (raymem_process_object_store_bytes{$scope}) > 0)",
        f"The largest owner on this node is {FOUND_HOLDER} with {SIZE} of objects.",
        "No owner of the objects is known on this node.",
    )
    return [
        Alert(
            "RayObjectStoreFull",
            RAYLET,
            f"The object store stays {100 * t.object_store_full_ratio:g}% full for {words(wait)}",
            held(full, t.resolve_seconds),
            (
                f"The object store on {place(gap)}",
                f"has been {PERCENT} full for {words(wait)}.",
                fallen(f"{used}{{$this}} / {capacity}{{$this}}", line),
                owner,
            ),
        ),
        Alert(
            "RayObjectStoreSpilling",
            (*RAYLET, *DEVICE),
            f"Spill files grow by {size(t.spill_bytes_per_second)} a second for {words(wait)}",
            held(spilling, t.resolve_seconds),
            (
                f"Ray on {place(gap)}",
                'spills {{ template "size" $value }} a second to {{ $labels.device }}.',
                owner,
            ),
        ),
    ]
