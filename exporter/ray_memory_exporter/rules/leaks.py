"""The leak and running-out alerts."""

from ray_memory_exporter.rules.levels import largest_holders
from ray_memory_exporter.rules.messages import (
    SIZE,
    THIS_PROCESS,
    TIME_LEFT,
    describe,
    lookup,
    place,
)
from ray_memory_exporter.rules.promql import GROUP, PROCESS, block, duration, lines, number, over
from ray_memory_exporter.rules.rule import Alert, Group, Record
from ray_memory_exporter.rules.thresholds import Thresholds
from ray_memory_exporter.rules.trend import WINDOW, steady_rise


def group(t: Thresholds) -> Group:
    gap, g, p = t.scrape_gap_seconds, "raymem_group_memory_bytes", "raymem_process_memory_bytes"
    room = "scope:raymem_memory_room:bytes"
    used = over("max", "raymem_memory_used_bytes", gap)
    rules: list[Record | Alert] = [
        Record(room, f"clamp_min(raymem_memory_kill_threshold_bytes - {used}, 0)")
    ]
    for multiple in (0.5, 1, 2, 4.5, 9):
        w = round(multiple * t.leak_normal_climb_seconds)
        floor, labels = f"group:raymem_memory_floor:{duration(w)}", {WINDOW: duration(w)}
        ahead = number(min(36 * w, t.leak_horizon_seconds))
        rules += [
            Record(floor, over("min", g, w)),
            Record(
                "group:raymem_growth:bytes_per_second",
                block(
                    steady_rise(floor, w, 0.65),
                    f"> ignoring ({GROUP}) group_left ()"
                    f" {t.leak_least_rise_ratio} * raymem_memory_limit_bytes",
                )
                + f" / {w} > ignoring ({GROUP}) group_left () {room} / {ahead}",
                labels=labels,
            ),
            Record(
                "process:raymem_growth:bytes_per_second",
                lines(
                    f"({over('min', p, w)} - {over('min', p, 4 * w)}) / {3 * w}",
                    f"> ignoring ({PROCESS}, {WINDOW}) group_left ()",
                    f'0.35 * group:raymem_growth:bytes_per_second{{{WINDOW}="{duration(w)}"}}',
                    f"and {p}",
                ),
                labels=labels,
            ),
        ]
    held = {
        level: f"max without ({WINDOW}) "
        f"({over('last', f'{level}:raymem_growth:bytes_per_second', t.leak_hold_seconds)})"
        for level in ("process", "group")
    }
    rules += [
        Record("process:raymem_leak:bytes_per_second", f"{held['process']} and {p}"),
        Record("group:raymem_leak:bytes_per_second", f"{held['group']} and {g} > 0"),
    ]
    for name, level, extra, who, metric, unless in (
        ("RayProcessMemoryLeak", "process", f", {PROCESS}", THIS_PROCESS, p, ""),
        (
            "RayGroupMemoryLeak",
            "group",
            "",
            "{{ $labels.group }}",
            g,
            f" unless ignoring ({PROCESS}) {held['process']}",
        ),
    ):
        rate = f"{level}:raymem_leak:bytes_per_second"
        rules.append(
            Alert(
                name,
                "warning",
                f"{room} / ignoring ({GROUP}{extra}) group_right () {rate}{unless}",
                f"A {level}'s memory grows steadily and will get workers killed.",
                describe(
                    f"{who} on {place(gap)} holds",
                    lookup(f"{metric}{{${level}}}", SIZE),
                    "and grows",
                    lookup(f"3600 * {rate}{{${level}}}", SIZE),
                    f"an hour. Ray will start killing in {TIME_LEFT}.",
                ),
                dashboard="actor",
                keep=gap,
            )
        )
    rules.append(
        Alert(
            "RayMemoryRunningOut",
            "warning",
            f"{room} / (deriv(raymem_memory_used_bytes[{duration(gap)}]) > 0) < {gap / 10}"
            f" unless ignoring ({GROUP}) group:raymem_leak:bytes_per_second",
            "Memory will reach the level at which Ray kills workers.",
            describe(
                f"Memory on {place(gap)} is running out. Ray will start killing in {TIME_LEFT}.",
                *largest_holders(gap),
            ),
            keep=t.resolve_seconds,
        )
    )
    return Group("ray-memory-leaks", rules)
