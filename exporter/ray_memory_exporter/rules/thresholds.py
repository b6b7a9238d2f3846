"""Every number that decides whether an alert fires. docs/alerts.md says how to tune them."""

from argparse import ArgumentTypeError
from dataclasses import dataclass, fields

from ray_memory_exporter.errors import UserError
from ray_memory_exporter.forecast.settings import HOUR, MINUTE, ForecastSettings
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.units import parse_threshold


@dataclass(frozen=True)
class Thresholds(ForecastSettings, LevelThresholds):
    """Names end in their unit. A `_ratio` is a share, above 0 and at most 1."""

    # RayMemoryExporterDown and RayMemoryExporterBlind wait this long.
    exporter_for_seconds: float = 10 * MINUTE
    # Missed scrapes and exporter restarts of up to this length change no alert.
    scrape_gap_seconds: float = 5 * MINUTE

    def __post_init__(self) -> None:
        for field in fields(self):
            checked(field.name, repr(getattr(self, field.name)))
        self._check_order("memory_high_margin_ratio", "memory_critical_ratio")
        self._check_order("leak_normal_climb_seconds", "leak_horizon_seconds")
        self._check_order("shutdown_seconds", "event_seconds")

    def _check_order(self, small: str, large: str) -> None:
        low, high = getattr(self, small), getattr(self, large)
        if low >= high:
            raise UserError(f"threshold {small} ({low:g}) must be below {large} ({high:g})")

    def for_exporter(self) -> dict[str, float]:
        """The thresholds that only the exporter can honour, as its `forecast` options.

        A rule can hold a warning back or keep it longer, but cannot raise one or end it sooner.
        """
        lower = ("leak_normal_climb_seconds", "leak_least_rise_ratio", "leak_hold_seconds")
        higher = ("leak_horizon_seconds", "gpu_horizon_seconds", "disk_horizon_seconds")
        own, usual = vars(self), vars(DEFAULTS)
        return {
            **{name: own[name] for name in lower if own[name] < usual[name]},
            **{name: own[name] for name in higher if own[name] > usual[name]},
        }

    def forecast(self) -> ForecastSettings:
        return ForecastSettings(**self.for_exporter())


def checked(name: str, text: str) -> float:
    try:
        return parse_threshold(name, text)
    except ArgumentTypeError as error:
        raise UserError(f"threshold {name} {error}") from None


DEFAULTS = Thresholds()

# The same rules for a job of a few minutes, scraped and evaluated every second.
DEMO = Thresholds(
    leak_normal_climb_seconds=30,
    leak_horizon_seconds=1 * HOUR,
    leak_least_rise_ratio=0.001,
    leak_hold_seconds=10 * MINUTE,
    gpu_high_for_seconds=30,
    gpu_horizon_seconds=30 * MINUTE,
    disk_critical_for_seconds=10,
    disk_horizon_seconds=10 * MINUTE,
    object_store_for_seconds=1 * MINUTE,
    token_window_seconds=1 * MINUTE,
    event_seconds=2 * MINUTE,
    shutdown_seconds=20,
    exporter_for_seconds=1 * MINUTE,
    scrape_gap_seconds=15,
    resolve_seconds=1 * MINUTE,
)
