"""Alerts on GPU memory. An engine's reserved share and its sleep and wake have a flat floor."""

from ray_memory_exporter.rules import thresholds as shape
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
    sentence,
    words,
)
from ray_memory_exporter.rules.promql import (
    GROUP_AND_PROCESS,
    duration,
    lines,
    number,
    over,
    throughout,
)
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

_HELD = "raymem_process_gpu_memory_bytes"
_USED = "raymem_gpu_memory_used_bytes"
_CAPACITY = "raymem_gpu_memory_capacity_bytes"
_ROOM = "gpu:raymem_gpu_memory_room:bytes"
_MARK = "process:raymem_gpu_memory_earlier_peak:bytes"
_GROWTH = "process:raymem_gpu_growth:bytes_per_second"
_RATE = "process:raymem_gpu_leak:bytes_per_second"
_OF_DEVICE = f"ignoring (scope, {GROUP_AND_PROCESS})"


def group(t: Thresholds) -> Group:
    return Group("ray-memory-gpu", [*_leak(t), _high(t)])


def _leak(t: Thresholds) -> list[Record | Alert]:
    gap = t.scrape_gap_seconds
    recent_peak = over("max", _USED, climbs(t, shape.RECENT))
    rules: list[Record | Alert] = [
        Record(
            _ROOM, f"clamp_min({over('last', _CAPACITY, t.resolve_seconds)}\n  - {recent_peak}, 0)"
        ),
        earlier_peak(_MARK, _HELD, t),
    ]
    for w, window in by_length(shape.GPU_WINDOWS, t).items():
        name = f"process:raymem_gpu_memory_floor:min{duration(w)}"
        floor = recorded(name)
        of_device = least_rise(window, t, _ROOM, _CAPACITY, t.gpu_horizon_seconds)
        least = f"0 * {name} + {_OF_DEVICE} group_left ()\n  {of_device}"
        growth = steady_growth(window, t, floor, scanned("max", _HELD, w), least, _MARK)
        rules += [
            Record(name, f"{over('min', _HELD, w)}\nand {over('last', _HELD, gap)}"),
            Record(_GROWTH, lines(growth, f"and {floor(window.history(t))}"), "", window_label(w)),
        ]
    start, evidence = f"ignoring ({WINDOW}) {_GROWTH}", {_GROWTH: t.leak_hold_seconds / 2}
    return [
        *rules,
        *latch("process:raymem_gpu_leak", _HELD, start, evidence, t),
        Alert(
            "RayGpuMemoryLeak",
            "warning",
            f"{_ROOM}\n/ {_OF_DEVICE} group_right () {_RATE}",
            "A process's GPU memory grows steadily and will fill the device.",
            describe(
                f"{THIS_PROCESS} on {place(t.resolve_seconds)} holds",
                lookup(over("last", f"{_HELD}{{$process_on_gpu}}", t.resolve_seconds), SIZE),
                "of GPU {{ $labels.gpu }} and grows",
                lookup(f"3600 * {_RATE}{{$process_on_gpu}}", SIZE),
                f"an hour. The GPU will be full in {TIME_LEFT}.",
            ),
            "The value is the seconds left.",
            dashboard="actor",
        ),
    ]


def _high(t: Thresholds) -> Alert:
    gap, wait = t.scrape_gap_seconds, t.gpu_high_for_seconds
    return Alert(
        "RayGpuMemoryHigh",
        "warning",
        throughout("min", _USED, wait, gap) + f" / ({_CAPACITY} > 0) >= {number(t.gpu_high_ratio)}",
        "A GPU's memory is nearly full.",
        describe(
            f"GPU {{{{ $labels.gpu }}}} on {machine(gap)}",
            f"has been {PERCENT} full for {words(wait)}.",
            sentence(
                f"topk(1, {_HELD}{{$gpu}})", f"The largest process is {FOUND_PROCESS} with {SIZE}."
            ),
            sentence(
                f"sum({_USED}{{$gpu}}) - (sum({_HELD}{{$gpu}}) or vector(0))"
                f" > sum({_USED}{{$gpu}}) / 4",
                f"Processes out of the exporter's sight hold {SIZE}.",
            ),
        ),
        keep=t.resolve_seconds,
    )
