"""Alerts on GPU memory."""

from ray_memory_exporter.rules.early_warning import Filling, WarningRule
from ray_memory_exporter.rules.messages import (
    FOUND_HOLDER,
    PERCENT,
    SIZE,
    THIS_HOLDER,
    fallen,
    machine,
    place,
    sentence,
    words,
)
from ray_memory_exporter.rules.promql import GPU, PROCESS, held, number, over, throughout
from ray_memory_exporter.rules.rule import Alert
from ray_memory_exporter.rules.thresholds import Thresholds

_HELD = "raymem_process_gpu_memory_bytes"
_USED = "raymem_gpu_memory_used_bytes"
_CAPACITY = "raymem_gpu_memory_capacity_bytes"
_DEVICE = Filling(GPU, _CAPACITY, "gpu_horizon_seconds", hold_share=0.5)


def alerts(t: Thresholds) -> list[Alert]:
    gap, wait, line = t.scrape_gap_seconds, t.gpu_high_for_seconds, number(t.gpu_high_ratio)
    size = f"({over('last', _HELD, gap)} or {over('last', 'raymem_group_gpu_memory_bytes', gap)})"
    leak = WarningRule("RayGpuMemoryLeak", (*PROCESS, *GPU), _DEVICE, size, t)
    full = throughout("min", _USED, wait, gap, f"/ ({_CAPACITY} > 0) >= {line}")
    used, own = f"{_USED}{{$this}}", f"{_HELD}{{$this}}"
    return [
        leak.alert(
            "One process's GPU memory grows steadily, and will fill the device within"
            f" {words(t.gpu_horizon_seconds)}",
            f"{THIS_HOLDER} on {place(gap)}",
            f"holds {leak.holds()} of GPU {{{{ $labels.gpu }}}}",
            f"and {leak.grows('grows', 'The GPU will be full')}",
        ),
        Alert(
            "RayGpuMemoryHigh",
            GPU,
            f"A GPU stays {100 * t.gpu_high_ratio:g}% full for {words(wait)}",
            held(full, t.resolve_seconds),
            (
                f"GPU {{{{ $labels.gpu }}}} on {machine(gap)}",
                f"has been {PERCENT} full for {words(wait)}.",
                fallen(f"{used} / {_CAPACITY}{{$this}}", line),
                sentence(f"topk(1, {own})", f"The largest process is {FOUND_HOLDER} with {SIZE}."),
                sentence(
                    f"sum({used}) - (sum({own}) or vector(0)) > sum({used}) / 4",
                    f"Processes out of the exporter's sight hold {SIZE}.",
                ),
            ),
        ),
    ]
