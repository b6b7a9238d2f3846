"""The test for steady growth, which memory, GPU memory and disks share."""

from collections.abc import Callable, Sequence

from ray_memory_exporter.rules.promql import block, earlier, lines, number

WINDOW = "raymem_window"


def rises(level: str, window: float, count: int = 3) -> list[str]:
    """How far a recorded level rose in each of the last windows, the latest first."""
    return [
        f"{earlier(level, k * window)} - {earlier(level, (k + 1) * window)}" for k in range(count)
    ]


def mean_rise(level: str, window: float, count: int = 3) -> str:
    return f"({level} - {earlier(level, count * window)}) / {count}"


def steady_rise(level: str, window: float, even: float, count: int = 3) -> str:
    """The mean rise in a window, where no single rise is under `even` times that mean."""
    mean = mean_rise(level, window, count)
    return block(mean, *(f"< ({rise}) / {number(even)}" for rise in rises(level, window, count)))


def first_of(windows: Sequence[float], expr: Callable[[float], str]) -> str:
    return lines(*(f"{'or ' if k else ''}{block(expr(w))}" for k, w in enumerate(windows)))
