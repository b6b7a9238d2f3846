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
    leak_least_rise_ratio: float = 0.005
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
    # An alert resolves once its level has been normal, or its leaker gone, for this long.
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


# The shape of the trend tests. These were tuned together on benchmarks/leaks, so they are not
# options: rerun it after a change. Lengths of time are multiples of `leak_normal_climb_seconds`,
# and the comments give them for its default of 20 minutes.


@dataclass(frozen=True)
class Window:
    """Memory must have risen in each of several adjacent windows of this length."""

    length: float
    # No rise is smaller than this share of the mean rise. One step or ramp is not a trend.
    even: float
    # At the smallest rise, memory runs out within this many windows.
    reach: float
    # No rise is smaller than this multiple of `leak_least_rise_ratio`.
    least: float = 1
    # The peak must also be well above the earlier peak, which a repeating cycle never is.
    new_high: bool = True

    def seconds(self, t: Thresholds) -> int:
        return climbs(t, self.length)

    def history(self, t: Thresholds) -> int:
        """A series must be this old, so that its first climb lies before the oldest window."""
        return 4 * self.seconds(t) + climbs(t, min(self.length / 2, 1))


def climbs(t: Thresholds, count: float) -> int:
    """That many normal climbs, in whole seconds."""
    return max(round(count * t.leak_normal_climb_seconds), 1)


# A group's floor, over more than a normal climb: 8, 16, 30, 60, 120 and 240 minutes.
LEAK_WINDOWS = (
    Window(0.4, even=0.7, reach=42),
    Window(0.8, even=0.35, reach=42),
    Window(1.5, even=0.35, reach=42),
    Window(3, even=0.35, reach=42),
    Window(6, even=0.35, reach=42, new_high=False),
    Window(12, even=0.35, reach=42, new_high=False),
)
# A group's floor within a normal climb, so only once little room is left: 30 s, 1 and 3 minutes.
RUNAWAY_WINDOWS = (
    Window(0.025, even=0.35, reach=3, least=4),
    Window(0.05, even=0.35, reach=6, least=4),
    Window(0.15, even=0.35, reach=6, least=4),
)
# A scope's peaks: 16, 60 and 240 minutes. The short reach lets a leak alert come first.
PEAK_WINDOWS = (
    Window(0.8, even=0.65, reach=6, least=2),
    Window(3, even=0.65, reach=6, least=2),
    Window(12, even=0.35, reach=4, least=2, new_high=False),
)
# A process's floor on a GPU: 10, 40 and 120 minutes.
GPU_WINDOWS = (
    Window(0.5, even=0.65, reach=36),
    Window(2, even=0.5, reach=36, new_high=False),
    Window(6, even=0.5, reach=36, new_high=False),
)
# A disk's floor: 5, 20 and 120 minutes.
DISK_WINDOWS = (
    Window(0.25, even=0.5, reach=18, least=0.2),
    Window(1, even=0.5, reach=24, least=0.2),
    Window(6, even=0.5, reach=24, least=0.2),
)

# A disk is said to be not moving while it changes by less than this share in `resolve_seconds`.
DISK_STILL = 0.0001

# Large holders wobble more, so a rise must also exceed this share of the holder's own size.
WOBBLE = 0.01
# "Well above the earlier peak" is this many mean rises.
NEW_HIGH_RISES = 1.5
# How long an earlier peak is remembered (9 h).
PEAK_MEMORY = 27
# Each evaluation looks this far back (1 min), so that it misses no sample since the last one.
GRAIN = 0.05
# The room that is left is measured from the highest peak in this time (30 min).
RECENT = 1.5
# A process is named when it has this share of its group's growth.
CULPRIT_SHARE = 0.3
# A group or process is not blamed if it grows by less than this share of its fastest rival.
RIVAL_SHARE = 0.5
# A runaway is this share of its scope's growth. A job that is loading grows several groups.
RUNAWAY_SHARE = 0.85
# A job younger than this (5 min) is starting, and nothing in it is a runaway.
JOB_START = 0.25
# Up to this age (32 min) a climb may be the model's load. It counts only if one process has this
# share of it and the kill is this near (5 min), and it is not called a leak.
JOB_LOADING, LONE_SHARE, LONE_AHEAD = 1.6, 0.75, 0.25
# Memory counts as freed below this share of what was held when the alert began.
FREED = 0.9

# A surge is too fast for three windows. In each of the last two steps (15 s each) usage rose by
# `SURGE_STEP` of the room that is left. Its climb (over 5 min), with the last two steps counted
# twice, exceeds `SURGE_SIZE` of the kill threshold plus `SURGE_ROOM` of that room. It is
# `SURGE_NEW_HIGH` of the threshold above the earlier peak, in a job older than 10 minutes.
SURGE_STEP_LENGTH, SURGE_LENGTH, SURGE_JOB_AGE = 0.0125, 0.25, 0.5
SURGE_STEP, SURGE_SIZE, SURGE_ROOM, SURGE_NEW_HIGH = 0.1, 0.35, 0.5, 0.1
