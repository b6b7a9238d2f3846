"""The config file's `alerts` section: the levels at which something is worth saying.

The page, the terminal and direct Slack obey these, and `bundle` writes the same into the rules.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ray_memory_exporter.forecast.settings import MINUTE
from ray_memory_exporter.support.errors import UserError

_LEAST_OVERFLOWS = 3  # One or two are no rate, whatever the thresholds.
_MUST_BE_BELOW = {
    "memory_high_margin_ratio": "memory_critical_ratio",
    "shutdown_seconds": "event_seconds",
    "leak_normal_climb_seconds": "leak_horizon_seconds",
}


@dataclass(frozen=True)
class LevelThresholds:
    """Names end in their unit. A `_ratio` is a share, above 0 and at most 1."""

    # RayMemoryCritical: this share of the limit, or the kill threshold where that is lower.
    memory_critical_ratio: float = 0.95
    # RayMemoryHigh: this much of the limit below the critical line.
    memory_high_margin_ratio: float = 0.05

    # RayGpuMemoryHigh. Inference engines reserve up to 95% on purpose.
    gpu_high_ratio: float = 0.97
    # How long the GPU must stay that full.
    gpu_high_for_seconds: float = 5 * MINUTE
    # A GPU that was already that full this long ago raises nothing.
    gpu_by_design_seconds: float = 60 * MINUTE

    # RayDiskCritical: this share of the filesystem, or Ray's disk threshold where that is lower.
    disk_critical_ratio: float = 0.95
    # How long the disk must stay that full.
    disk_critical_for_seconds: float = 1 * MINUTE

    # RayObjectStoreFull. Ray starts to spill at 80%.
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
    # A kill or a crash keeps its alert firing for this long.
    event_seconds: float = 15 * MINUTE

    @property
    def gpu_was_full_seconds(self) -> float:
        """How much further back than `gpu_by_design_seconds` a full GPU is remembered."""
        return 3 * self.gpu_by_design_seconds

    @property
    def token_overflow_count(self) -> float:
        """The overflows in one window that raise RayTokenOverflowRateHigh."""
        in_window = self.token_overflows_per_minute * self.token_window_seconds / MINUTE
        return max(in_window, _LEAST_OVERFLOWS)

    @property
    def token_wait_seconds(self) -> float:
        """How long that alert waits, so that a burst at a job's end sends nothing."""
        return self.token_window_seconds / 3


@dataclass(frozen=True)
class RuleThresholds:
    """These are about scraping, so only the rules have them."""

    # RayMemoryExporterDown and RayMemoryExporterBlind wait this long.
    exporter_for_seconds: float = 10 * MINUTE
    # Missed scrapes and exporter restarts of up to this length change no alert.
    scrape_gap_seconds: float = 5 * MINUTE


def numbers(section: Any) -> dict[str, float]:
    """The thresholds of one section of the config file, by name."""
    return {
        each.name: getattr(section, each.name) for each in fields(section) if each.type is float
    }


def changed(section: Any) -> dict[str, float]:
    """Those of a section's thresholds that differ from their defaults."""
    defaults = numbers(type(section)())
    return {name: value for name, value in numbers(section).items() if value != defaults[name]}


def as_text(values: Mapping[str, float]) -> str:
    """`a=1 b=0.5`. The rules compare this text with the exporter's, so its order is fixed."""
    return " ".join(f"{name}={value:.10g}" for name, value in sorted(values.items()))


def check_order(values: Mapping[str, float]) -> None:
    """Raises UserError where one threshold would keep another from ever acting."""
    for small, large in _MUST_BE_BELOW.items():
        if values[small] >= values[large]:
            raise UserError(
                f"{small} ({values[small]:.10g}) must be below {large} ({values[large]:.10g})"
            )
