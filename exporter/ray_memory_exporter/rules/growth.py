"""Recording rules that find which groups grow, and which of their processes are to blame.

Detection reads only the group series, which are few and outlive their processes.
"""

from ray_memory_exporter.rules import thresholds as shape
from ray_memory_exporter.rules.promql import (
    GROUP,
    GROUP_AND_PROCESS,
    PROCESS,
    block,
    duration,
    lines,
    number,
    over,
)
from ray_memory_exporter.rules.rule import Record
from ray_memory_exporter.rules.thresholds import Thresholds, climbs
from ray_memory_exporter.rules.trend import (
    WINDOW,
    Past,
    by_length,
    earlier_peak,
    least_rise,
    recorded,
    scanned,
    slope,
    steady_growth,
    window_label,
)

USED = "raymem_memory_used_bytes"
PEAK = "raymem_memory_peak_bytes"
LIMIT = "raymem_memory_limit_bytes"
THRESHOLD = "raymem_memory_kill_threshold_bytes"
GROUP_BYTES = "raymem_group_memory_bytes"
PROCESS_BYTES = "raymem_process_memory_bytes"

ROOM = "scope:raymem_memory_room:bytes"
ROOM_NOW = "scope:raymem_memory_room_now:bytes"
JOB_AGE = "scope:raymem_job_age:seconds"
FORGET = "scope:raymem_forget_peaks:bool"
LARGE = "process:raymem_memory_large:bytes"
GROUP_GROWTH = "group:raymem_growth:bytes_per_second"
GROUP_RUNAWAY = "group:raymem_runaway:bytes_per_second"
PROCESS_GROWTH = "process:raymem_growth:bytes_per_second"
PROCESS_RUNAWAY = "process:raymem_runaway:bytes_per_second"

_MARK = "group:raymem_memory_earlier_peak:bytes"
_GROWTH_SUSPECT = "process:raymem_growth_suspect:bytes_per_second"
_RUNAWAY_SUSPECT = "process:raymem_runaway_suspect:bytes_per_second"
_OF_SCOPE = f"ignoring ({GROUP}) group_left ()"


def records(t: Thresholds) -> list[Record]:
    return [
        *_scope(t),
        earlier_peak(_MARK, GROUP_BYTES, t, f"unless ignoring ({GROUP}) {FORGET}"),
        *(rule for w in by_length(shape.RUNAWAY_WINDOWS, t).values() for rule in _runaway(w, t)),
        _without_rivals(PROCESS_RUNAWAY, _RUNAWAY_SUSPECT),
        _large(t),
        *(rule for w in by_length(shape.LEAK_WINDOWS, t).values() for rule in _leak(w, t)),
        _without_rivals(PROCESS_GROWTH, _GROWTH_SUSPECT),
    ]


def _large(t: Thresholds) -> Record:
    shortest = shape.LEAK_WINDOWS[0].seconds(t)
    return Record(
        LARGE,
        lines(
            over("min", PROCESS_BYTES, climbs(t, shape.GRAIN)),
            f"> ignoring ({GROUP_AND_PROCESS}) group_left ()"
            f" {number(t.leak_least_rise_ratio)} * {LIMIT}",
            f"and {PROCESS_BYTES}",
            f"and ignoring ({WINDOW}) "
            + block(
                over("last", PROCESS_BYTES, t.scrape_gap_seconds, shortest),
                f"or {over('last', PROCESS_RUNAWAY, shortest)}",
            ),
        ),
        "The floor of each process that is large and old enough to be named, or is running away. "
        "Long windows read this, and so never meet the thousands of actors that come and go.",
    )


def _scope(t: Thresholds) -> list[Record]:
    gap, started = t.scrape_gap_seconds, "raymem_process_start_timestamp_seconds"
    recent_peak = over("max", PEAK, climbs(t, shape.RECENT))
    return [
        Record(
            ROOM,
            f"clamp_min({over('last', THRESHOLD, t.resolve_seconds)}\n  - {recent_peak}, 0)",
            "What is left between the recent peak and the kill threshold.",
        ),
        Record(ROOM_NOW, f"clamp_min({THRESHOLD} - {USED}, 0)"),
        Record(
            JOB_AGE,
            "time() - "
            + block(
                f'min without ({GROUP_AND_PROCESS}) ({started}{{role=~"actor|driver|task"}})',
                f"or min without ({GROUP}) (raymem_group_start_timestamp_seconds)",
            ),
        ),
        Record(
            FORGET,
            lines(
                block(
                    f"{JOB_AGE} < bool {climbs(t, shape.JOB_START)}",
                    f'and ignoring ({GROUP_AND_PROCESS}) {started}{{role=~"actor|driver"}}',
                )
                + " == 1",
                f"or ({over('max', PEAK, gap)} >= bool {THRESHOLD}) == 1",
            ),
            "An earlier peak excuses nothing if another job made it, or if it ended in a kill.",
        ),
    ]


def _least(window: shape.Window, t: Thresholds, floor: Past, room: str) -> str:
    of_scope = least_rise(window, t, room, LIMIT, t.leak_horizon_seconds)
    return f"{number(shape.WOBBLE)} * {floor(0)} + {_OF_SCOPE}\n  {of_scope}"


def _leak(window: shape.Window, t: Thresholds) -> list[Record]:
    w = window.seconds(t)
    name = f"group:raymem_memory_floor:min{duration(w)}"
    floor, peak = recorded(name), scanned("max", GROUP_BYTES, w)
    own_floor = scanned("min", LARGE, max(w - climbs(t, shape.GRAIN), 1))
    growth = lines(
        steady_growth(window, t, floor, peak, _least(window, t, floor, ROOM), _MARK),
        f"and {slope(floor, 3 * w)}",
        f"  > {_OF_SCOPE} {number(shape.RIVAL_SHARE)} * max without ({GROUP}) (",
        f"    {slope(floor, 3 * w)})",
        f"and {floor(3 * w)} > 0",
        f"and {floor(window.history(t))}",
    )
    return [
        Record(name, over("min", GROUP_BYTES, w), f"Leaks, in windows of {duration(w)}."),
        Record(GROUP_GROWTH, growth, labels=window_label(w)),
        _suspects(_GROWTH_SUSPECT, own_floor, floor, GROUP_GROWTH, w),
    ]


def _runaway(window: shape.Window, t: Thresholds) -> list[Record]:
    """These windows may be shorter than the evaluation interval, so they read raw samples."""
    w = window.seconds(t)
    floor, peak = scanned("min", GROUP_BYTES, w), scanned("max", GROUP_BYTES, w)
    growth = lines(
        steady_growth(window, t, floor, peak, _least(window, t, floor, ROOM_NOW), _MARK),
        f"and {slope(floor, 3 * w)}",
        f"  > {_OF_SCOPE} {number(shape.RUNAWAY_SHARE)}",
        f"    * {slope(scanned('min', USED, w), 3 * w)}",
        f"and ignoring ({GROUP}) {JOB_AGE} > {climbs(t, shape.JOB_START) + 4 * w}",
    )
    return [
        Record(GROUP_RUNAWAY, growth, f"Runaways, in windows of {duration(w)}.", window_label(w)),
        _suspects(_RUNAWAY_SUSPECT, scanned("min", PROCESS_BYTES, w), floor, GROUP_RUNAWAY, w),
    ]


def _suspects(name: str, own: Past, of_group: Past, growth: str, w: int) -> Record:
    """Compares the last two rises only: the third may hold the end of a process's start-up."""
    return Record(
        name,
        lines(
            slope(own, 2 * w),
            f"> ignoring ({PROCESS}) group_left () "
            + block(
                f"{number(shape.CULPRIT_SHARE)} * {slope(of_group, 2 * w)}",
                f'and ignoring ({WINDOW}) {growth}{{{WINDOW}="{duration(w)}"}}',
            ),
        ),
        labels=window_label(w),
    )


def _without_rivals(name: str, suspects: str) -> Record:
    return Record(
        name,
        lines(
            suspects,
            f"> ignoring ({PROCESS}) group_left () {number(shape.RIVAL_SHARE)}",
            f"  * max without ({PROCESS}) ({suspects})",
        ),
        "The suspects, less those that grow far slower than another of their group.",
    )
