"""Every number that decides whether an alert fires. docs/alerts.md says how to tune them."""

import math
from dataclasses import dataclass, fields

from ray_memory_exporter.errors import UserError

MINUTE, HOUR = 60, 3600


@dataclass(frozen=True)
class Thresholds:
    """Names end in their unit. A `_ratio` is a share, above 0 and at most 1."""

    # RayMemoryCritical: this share of the limit, or the kill threshold where that is lower.
    memory_critical_ratio: float = 0.95
    # RayMemoryHigh: this much of the limit below the critical line.
    memory_high_margin_ratio: float = 0.05

    # The longest climb that is normal, such as a model load or a validation pass. Every window of
    # the leak and running-out alerts is a multiple of it.
    leak_normal_climb_seconds: float = 20 * MINUTE
    # Growth that needs longer than this to reach the kill threshold is left alone.
    leak_horizon_seconds: float = 48 * HOUR
    # A smaller rise in one window, as a share of the limit, is noise.
    leak_least_rise_ratio: float = 0.01
    # A leak alert outlasts a pause in the growth of this length, unless the memory is freed.
    leak_hold_seconds: float = 6 * HOUR

    # RayGpuMemoryHigh. Above the 90 to 95% that inference engines reserve on purpose.
    gpu_high_ratio: float = 0.97
    gpu_high_for_seconds: float = 5 * MINUTE
    # RayGpuMemoryLeak: the device will be full within this time.
    gpu_horizon_seconds: float = 24 * HOUR

    # RayDiskCritical: this share of the filesystem, or Ray's disk threshold where that is lower.
    disk_critical_ratio: float = 0.95
    disk_critical_for_seconds: float = 1 * MINUTE
    # RayDiskRunningOut: Ray's disk threshold will be reached within this time.
    disk_horizon_seconds: float = 24 * HOUR

    # RayObjectStoreFull. Ray spills from 80%, so a store that stays above this cannot spill enough.
    object_store_full_ratio: float = 0.95
    object_store_for_seconds: float = 10 * MINUTE
    # RayObjectStoreSpilling: the spill files grow this fast for `object_store_for_seconds`.
    spill_bytes_per_second: float = 20 * 2**20

    # RayTokenOverflowRateHigh: one group's overflows, averaged over the window.
    token_overflows_per_minute: float = 1
    token_window_seconds: float = 15 * MINUTE
    # RayTokenClipRatioHigh: this share of sequences is cut short, for the whole window.
    token_clip_ratio: float = 0.2

    # RayOomKill, RayKernelOomKill and RayWorkerCrash fire for this long after the last event.
    event_seconds: float = 15 * MINUTE
    # RayWorkerCrash and RayletGone wait this long, to see whether the job or node was ending.
    shutdown_seconds: float = 3 * MINUTE
    # RayMemoryExporterDown and RayMemoryExporterBlind wait this long.
    exporter_for_seconds: float = 10 * MINUTE

    # Missed scrapes and exporter restarts of up to this length change no alert.
    scrape_gap_seconds: float = 5 * MINUTE
    # An alert on a level resolves once the level has been normal for this long.
    resolve_seconds: float = 15 * MINUTE

    def __post_init__(self) -> None:
        for field in fields(self):
            _check(field.name, getattr(self, field.name))
        self._check_order("memory_high_margin_ratio", "memory_critical_ratio")
        self._check_order("leak_normal_climb_seconds", "leak_horizon_seconds")
        self._check_order("shutdown_seconds", "event_seconds")

    def _check_order(self, small: str, large: str) -> None:
        low, high = getattr(self, small), getattr(self, large)
        if low >= high:
            raise UserError(f"threshold {small} ({low:g}) must be below {large} ({high:g})")


def _check(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise UserError(f"threshold {name} must be a number, not {value!r}")
    if name.endswith("_ratio"):
        if not 0 < value <= 1:
            raise UserError(f"threshold {name} must be above 0 and at most 1, not {value}")
    elif name.endswith("_seconds"):
        if not 1 <= value <= 30 * 24 * HOUR:
            raise UserError(f"threshold {name} must be from 1 second to 30 days, not {value}")
    elif not 0 < value < math.inf:
        raise UserError(f"threshold {name} must be a finite number above 0, not {value}")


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
