"""All thresholds together, as `bundle` takes them. docs/alerts.md says how to tune them."""

from dataclasses import dataclass, field, replace

from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.notices.thresholds import (
    LevelThresholds,
    RuleThresholds,
    changed,
    check_order,
    numbers,
)


@dataclass(frozen=True)
class Thresholds:
    alerts: LevelThresholds = field(default_factory=LevelThresholds)
    forecast: ForecastSettings = field(default_factory=ForecastSettings)
    rules: RuleThresholds = field(default_factory=RuleThresholds)

    def __post_init__(self) -> None:
        check_order(self.by_name())

    def by_name(self) -> dict[str, float]:
        return numbers(self.alerts) | numbers(self.forecast) | numbers(self.rules)

    def replaced(self, **values: float) -> "Thresholds":
        """A copy in which each value has gone to the section that has its name."""
        sections = {
            key: replace(section, **{n: values.pop(n) for n in numbers(section) if n in values})
            for key, section in vars(self).items()
        }
        if values:
            raise KeyError(f"no such thresholds: {', '.join(values)}")
        return Thresholds(**sections)

    def for_exporter(self) -> dict[str, dict[str, float]]:
        """The sections of the exporter's config file that differ from the defaults."""
        sections = {"alerts": changed(self.alerts), "forecast": changed(self.forecast)}
        return {key: values for key, values in sections.items() if values}


DEFAULTS = Thresholds()
