"""RayMemoryRunningOut: the roads to a kill that are no leak, or too quick to be called one."""

from ray_memory_exporter.rules import thresholds as shape
from ray_memory_exporter.rules.growth import (
    FORGET,
    GROUP_RUNAWAY,
    JOB_AGE,
    LARGE,
    LIMIT,
    PEAK,
    PROCESS_RUNAWAY,
    ROOM,
    ROOM_NOW,
    THRESHOLD,
    USED,
)
from ray_memory_exporter.rules.levels import largest_holders
from ray_memory_exporter.rules.messages import (
    FOUND_PROCESS,
    SIZE,
    TIME_LEFT,
    describe,
    place,
    sentence,
    words,
)
from ray_memory_exporter.rules.promql import (
    GROUP_AND_PROCESS,
    PROCESS,
    block,
    duration,
    earlier,
    lines,
    number,
    over,
)
from ray_memory_exporter.rules.rule import Alert, Record
from ray_memory_exporter.rules.thresholds import Thresholds, climbs
from ray_memory_exporter.rules.trend import (
    WINDOW,
    by_length,
    earlier_peak,
    latch,
    least_rise,
    recorded,
    steady_growth,
    window_label,
)

_MARK = "scope:raymem_memory_earlier_peak:bytes"
_GROWTH = "scope:raymem_growth:bytes_per_second"
_RUNAWAY = "scope:raymem_runaway:bytes_per_second"
_RATE = "scope:raymem_running_out:bytes_per_second"


def rules(t: Thresholds, leaks: list[str]) -> list[Record | Alert]:
    """The alert does not start in a scope where one of the `leaks` series exists."""
    start = lines(
        f"ignoring ({WINDOW}) ({_GROWTH} or {_RUNAWAY})",
        *(f"unless ignoring ({GROUP_AND_PROCESS}) {leak}" for leak in leaks),
    )
    evidence = {_GROWTH: t.leak_hold_seconds, _RUNAWAY: climbs(t, shape.RECENT)}
    return [
        earlier_peak(_MARK, PEAK, t, f"unless {FORGET}"),
        *(rule for w in by_length(shape.PEAK_WINDOWS, t).values() for rule in _peaks(w, t)),
        _early_runaway(t),
        _surge(t),
        *latch("scope:raymem_running_out", PEAK, start, evidence, t),
        Alert(
            "RayMemoryRunningOut",
            "warning",
            f"{ROOM} / {_RATE}",
            "Memory will reach the level at which Ray kills workers.",
            _description(t),
        ),
    ]


def _peaks(window: shape.Window, t: Thresholds) -> list[Record]:
    w = window.seconds(t)
    name = f"scope:raymem_memory_ceiling:max{duration(w)}"
    ceiling = recorded(name)
    of_scope = least_rise(window, t, ROOM, LIMIT, t.leak_horizon_seconds)
    least = f"{number(shape.WOBBLE)} * {name}\n  + {of_scope}"
    growth = lines(
        steady_growth(window, t, ceiling, None, least, _MARK), f"and {ceiling(window.history(t))}"
    )
    return [
        Record(name, over("max", PEAK, w), f"Growing peaks, in windows of {duration(w)}."),
        Record(_GROWTH, growth, labels=window_label(w)),
    ]


def _early_runaway(t: Thresholds) -> Record:
    return Record(
        _RUNAWAY,
        lines(
            f"max without ({GROUP_AND_PROCESS}, {WINDOW}) "
            + block(
                PROCESS_RUNAWAY,
                f"> ignoring ({PROCESS}) group_left ()",
                f"  {number(shape.LONE_SHARE)} * {GROUP_RUNAWAY}",
            ),
            f"> {ROOM_NOW} / {climbs(t, shape.LONE_AHEAD)}",
            f"and {JOB_AGE} <= {climbs(t, shape.JOB_LOADING)}",
        ),
        "One process runs away while the job may still be loading.",
        {WINDOW: "early"},
    )


def _surge(t: Thresholds) -> Record:
    step, length = climbs(t, shape.SURGE_STEP_LENGTH), climbs(t, shape.SURGE_LENGTH)
    before, first = earlier(USED, step), earlier(USED, 2 * step)
    return Record(
        _RUNAWAY,
        lines(
            f"({USED} - {first}) / {2 * step}",
            f"and {number(shape.SURGE_STEP)} * {ROOM_NOW}",
            f"  < {USED} - {before}",
            f"  < {before} - {first}",
            f"and 2 * {USED} - {over('min', USED, length)} - {first}",
            f"  > {number(shape.SURGE_SIZE)} * {THRESHOLD}"
            f" + {number(shape.SURGE_ROOM)} * {ROOM_NOW}",
            f"and {USED} - {earlier(_MARK, length)}",
            f"  > {number(shape.SURGE_NEW_HIGH)} * {THRESHOLD}",
            f"and {JOB_AGE} > {climbs(t, shape.SURGE_JOB_AGE)}",
        ),
        "A surge: a climb that is too fast for three windows and too large for a normal step.",
        {WINDOW: "surge"},
    )


def _description(t: Thresholds) -> list[str]:
    gap, recent, hour = t.scrape_gap_seconds, climbs(t, shape.RECENT), climbs(t, 3)
    process = "raymem_process_memory_bytes{$scope}"
    large = f"{LARGE}{{$scope}}"
    surging = over("last", f"{_RUNAWAY}{{$scope}}", recent)
    return describe(
        f"Memory on {place(gap)}",
        sentence(f"60 * {_RATE}{{$scope}} and on () {surging}", f"climbs {SIZE} a minute."),
        sentence(
            f"3600 * {_RATE}{{$scope}} unless on () {surging}", f"peaks {SIZE} higher each hour."
        ),
        f"Ray will start killing in {TIME_LEFT}.",
        sentence(
            f"topk(1, {process} - {over('min', process, gap)} > 0) and on () {surging}",
            f"{FOUND_PROCESS} grew most, by {SIZE} in {words(gap)}.",
        ),
        sentence(
            f"topk(1, {over('max', large, hour)} - {over('max', large, hour, hour)} > 0)"
            f" unless on () {surging}",
            f"The peak of {FOUND_PROCESS} grew most, by {SIZE} in {words(hour)}.",
        ),
        *largest_holders(gap),
    )
