"""A bundle for a job of a few minutes, scraped and evaluated every second."""

from ray_memory_exporter.bundle import BundleSettings
from ray_memory_exporter.bundle.alertmanager import Timings
from ray_memory_exporter.bundle.thresholds import DEFAULTS

THRESHOLDS = DEFAULTS.replaced(
    leak_normal_climb_seconds=30,
    leak_least_rise_ratio=0.001,
    leak_hold_seconds=600,
    gpu_high_for_seconds=30,
    disk_critical_for_seconds=10,
    object_store_for_seconds=60,
    token_window_seconds=60,
    event_seconds=120,
    shutdown_seconds=20,
    exporter_for_seconds=60,
    scrape_gap_seconds=15,
    resolve_seconds=60,
)
TIMINGS = Timings(
    group_wait="1s", group_interval="5s", urgent_group_wait="1s", urgent_group_interval="5s"
)
SETTINGS = BundleSettings(THRESHOLDS, TIMINGS)
