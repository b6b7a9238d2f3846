"""What the leak alerts on memory, GPU memory and disks share.

`steady_growth` is the test, `earlier_peak` the memory that keeps a repeating cycle from passing
it, and `latch` turns its flickering result into one alert.
"""

from collections.abc import Callable, Sequence

from ray_memory_exporter.rules import thresholds as shape
from ray_memory_exporter.rules.promql import block, duration, earlier, lines, number, over
from ray_memory_exporter.rules.rule import Record
from ray_memory_exporter.rules.thresholds import Thresholds, Window, climbs

# Tells the windows' results apart. Prefixed, so that it cannot meet a target label.
WINDOW = "raymem_window"

# The expression for some level, as it was that many seconds ago.
Past = Callable[[int], str]


def recorded(name: str) -> Past:
    return lambda ago: earlier(name, ago)


def scanned(function: str, series: str, seconds: int) -> Past:
    return lambda ago: over(function, series, seconds, ago)


def by_length(windows: Sequence[Window], t: Thresholds) -> dict[int, Window]:
    """A very short `leak_normal_climb_seconds` rounds windows to one length; the last one stays."""
    return {window.seconds(t): window for window in windows}


def window_label(seconds: int) -> dict[str, str]:
    return {WINDOW: duration(seconds)}


def slope(level: Past, seconds: int) -> str:
    return f"({level(0)} - {level(seconds)}) / {seconds}"


def least_rise(window: Window, t: Thresholds, room: str, capacity: str, horizon: float) -> str:
    """The rise in one window that is more than noise and uses up the room within reach."""
    w = window.seconds(t)
    windows_ahead = number(min(window.reach, horizon / w))
    least = number(window.least * t.leak_least_rise_ratio)
    return f"{capacity} * clamp_min({room} / {capacity} / {windows_ahead}, {least})"


def steady_growth(
    window: Window, t: Thresholds, level: Past, peak: Past | None, least: str, mark: str | None
) -> str:
    """Bytes a second, where the level rose in each of three windows and the peak in the last.

    A chain of comparisons keeps its left side only if every one of them holds.
    """
    w = window.seconds(t)
    total = f"({level(0)} - {level(3 * w)})"
    rises = [f"{level(k * w)} - {level((k + 1) * w)}" for k in range(3)]
    if peak:
        rises.append(f"{peak(0)} - {peak(w)}")
    tests = [
        slope(level, 3 * w),
        "and "
        + block(
            block(f"{number(window.even)} * {total} / 3", f"> {least}", f"or {least}"),
            *(f"< {rise}" for rise in rises),
        ),
    ]
    if mark and window.new_high:
        tests += [
            f"and {(peak or level)(0)} - {earlier(mark, 3 * w)}",
            f"  > {number(shape.NEW_HIGH_RISES)} * {total} / 3",
        ]
    return lines(*tests)


def earlier_peak(name: str, series: str, t: Thresholds, forget: str = "") -> Record:
    """The highest value within the peak's memory, and since it was last forgotten."""
    latest = over("max", series, climbs(t, shape.GRAIN))
    kept = block(
        f"{over('max', series, climbs(t, shape.PEAK_MEMORY))} <= {name}",
        f"or {latest} > {name}",
        f"or {name} and {over('last', series, t.scrape_gap_seconds)}",
    )
    return Record(
        name,
        lines(f"{kept} {forget}".rstrip(), f"or {latest}"),
        "The earlier peak. The rule reads its own last value, which only rises until it expires.",
    )


def latch(
    name: str, size: str, start: str, evidence: dict[str, float], t: Thresholds
) -> list[Record]:
    """Records `<name>:bytes_per_second`, which exists for as long as the alert is to fire.

    `evidence` maps each recorded growth rate to how long it keeps the alert firing.
    """
    first, rate, gap = f"{name}_start:bytes", f"{name}:bytes_per_second", t.scrape_gap_seconds
    lately = [over("last", series, seconds) for series, seconds in evidence.items()]
    return [
        Record(
            first,
            lines(
                block(
                    f"{first} <= {over('max', size, climbs(t, shape.RECENT))}"
                    f" / {number(shape.FREED)}",
                    f"and {over('max', size, t.resolve_seconds)} > 0",
                    f"and ignoring ({WINDOW}) " + block(*either(lately)),
                ),
                "or " + block(f"{over('min', size, gap)} and {size}", f"and {start}"),
            ),
            "The size when the alert began. It stays until the memory is freed, its holder is "
            "gone, or the growth has stopped, so that one leak is one notification.",
        ),
        Record(
            rate,
            lines(
                block(f"max without ({WINDOW}) ({' or '.join(evidence)})", f"or {rate}"),
                f"and {first}",
            ),
        ),
    ]


def either(parts: Sequence[str]) -> list[str]:
    return [parts[0], *(f"or {part}" for part in parts[1:])]
