"""Alerts on GPU memory."""

from ray_memory_exporter.rules.messages import (
    FOUND_PROCESS,
    PERCENT,
    SIZE,
    THIS_PROCESS,
    TIME_LEFT,
    describe,
    lookup,
    machine,
    place,
)
from ray_memory_exporter.rules.promql import (
    GROUP_AND_PROCESS,
    block,
    duration,
    lines,
    number,
    over,
)
from ray_memory_exporter.rules.rule import Alert, Group, Record
from ray_memory_exporter.rules.thresholds import Thresholds
from ray_memory_exporter.rules.trend import first_of, steady_rise

_HELD = "raymem_process_gpu_memory_bytes"
_USED = "raymem_gpu_memory_used_bytes"
_CAPACITY = "raymem_gpu_memory_capacity_bytes"
_ROOM = "gpu:raymem_gpu_memory_room:bytes"
_GROWTH = "process:raymem_gpu_growth:bytes_per_second"
_OF_DEVICE = f"ignoring (scope, {GROUP_AND_PROCESS})"


def _floor(window: float) -> str:
    return f"process:raymem_gpu_memory_floor:{duration(window)}"


def group(t: Thresholds) -> Group:
    gap, climb = t.scrape_gap_seconds, t.leak_normal_climb_seconds
    windows = [round(k * climb) for k in (0.5, 2, 6)]

    def growth(window: float) -> str:
        ahead = min(36 * window, t.gpu_horizon_seconds)
        return lines(
            block(
                steady_rise(_floor(window), window, 0.65),
                f"> {_OF_DEVICE} group_left () {number(t.leak_least_rise_ratio / 2)} * {_CAPACITY}",
            )
            + f" / {number(window)}",
            f"> {_OF_DEVICE} group_left () {_ROOM} / {number(ahead)}",
        )

    this = "{$process}"
    return Group(
        "ray-memory-gpu",
        [
            Record(_ROOM, f"clamp_min({_CAPACITY} - {over('max', _USED, 1.5 * climb)}, 0)"),
            *(
                Record(_floor(w), f"{over('min', _HELD, w)} and {over('last', _HELD, gap)}")
                for w in windows
            ),
            Record(_GROWTH, first_of(windows, growth)),
            Alert(
                "RayGpuMemoryLeak",
                "warning",
                lines(
                    f"{_ROOM} / {_OF_DEVICE} group_right ()",
                    f"{over('last', _GROWTH, t.leak_hold_seconds / 3)} and {_HELD}",
                ),
                "A process's GPU memory grows steadily and will fill the device.",
                describe(
                    f"{THIS_PROCESS} on {place(gap)} holds",
                    lookup(f"{_HELD}{this}", SIZE),
                    "of GPU {{ $labels.gpu }} and grows",
                    lookup(f"3600 * {over('last', _GROWTH + this, t.leak_hold_seconds / 3)}", SIZE),
                    f"an hour. The GPU will be full in {TIME_LEFT}.",
                ),
                dashboard="actor",
                keep=gap,
            ),
            Alert(
                "RayGpuMemoryHigh",
                "warning",
                f"{_USED} / ({_CAPACITY} > 0) >= {number(t.gpu_high_ratio)}",
                "A GPU's memory is nearly full.",
                describe(
                    f"GPU {{{{ $labels.gpu }}}} on {machine(gap)} is {PERCENT} full.",
                    lookup(
                        f"topk(1, {_HELD}{{$gpu}})",
                        f"The largest holder is {FOUND_PROCESS} with {SIZE}.",
                        "No process in the exporter's sight holds it.",
                    ),
                ),
                wait=t.gpu_high_for_seconds,
                keep=t.resolve_seconds,
            ),
        ],
    )
