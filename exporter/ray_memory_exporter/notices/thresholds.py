"""The levels at which something is worth saying. The shipped rules start from the same ones."""

from dataclasses import dataclass

from ray_memory_exporter.forecast.settings import MINUTE


@dataclass(frozen=True)
class LevelThresholds:
    """Names end in their unit. A `_ratio` is a share, above 0 and at most 1."""

    # RayMemoryCritical: this share of the limit, or the kill threshold where that is lower.
    memory_critical_ratio: float = 0.95
    # RayMemoryHigh: this much of the limit below the critical line.
    memory_high_margin_ratio: float = 0.05

    # RayGpuMemoryHigh. Above the 90 to 95% that inference engines reserve on purpose.
    gpu_high_ratio: float = 0.97
    # How long the GPU must stay that full.
    gpu_high_for_seconds: float = 5 * MINUTE

    # RayDiskCritical: this share of the filesystem, or Ray's disk threshold where that is lower.
    disk_critical_ratio: float = 0.95
    # How long the disk must stay that full.
    disk_critical_for_seconds: float = 1 * MINUTE

    # RayObjectStoreFull. Ray spills from 80%, so a store that stays above this cannot spill enough.
    object_store_full_ratio: float = 0.95
    # How long the store must stay that full.
    object_store_for_seconds: float = 10 * MINUTE
    # RayObjectStoreSpilling: the spill files grow this fast for `object_store_for_seconds`.
    spill_bytes_per_second: float = 20 * 2**20

    # RayTokenOverflowRateHigh: one group's overflows, averaged over the window.
    token_overflows_per_minute: float = 1
    # The window of the two token alerts.
    token_window_seconds: float = 15 * MINUTE
    # RayTokenClipRatioHigh: this share of sequences is cut short, for the whole window.
    token_clip_ratio: float = 0.2

    # RayWorkerCrash and RayletGone wait this long, to see whether the job or node was ending.
    shutdown_seconds: float = 3 * MINUTE
    # An alert on a level resolves once the level has been normal for this long.
    resolve_seconds: float = 15 * MINUTE
