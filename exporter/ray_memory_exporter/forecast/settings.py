"""The forecast's options: the config file's `forecast` section, and `bundle`'s thresholds."""

from dataclasses import dataclass

MINUTE, HOUR = 60, 3600


@dataclass(frozen=True)
class ForecastSettings:
    # The longest climb that is normal, such as a model load or a validation pass.
    leak_normal_climb_seconds: float = 20 * MINUTE
    # Growth that needs longer than this to reach the kill threshold raises no warning.
    leak_horizon_seconds: float = 48 * HOUR
    # A smaller rise in one third of a climb, as a share of the limit, is noise.
    leak_least_rise_ratio: float = 0.005
    # The longest pause in the growth that a warning outlasts.
    leak_hold_seconds: float = 6 * HOUR
    # The horizon for a GPU's memory.
    gpu_horizon_seconds: float = 24 * HOUR
    # The horizon for a disk.
    disk_horizon_seconds: float = 24 * HOUR

    def horizon(self, kind: str) -> float:
        own = {"gpu": self.gpu_horizon_seconds, "disk": self.disk_horizon_seconds}
        return own.get(kind, self.leak_horizon_seconds)
