"""How a value looks: its unit, its colours, and the words that stand for special values."""

from dataclasses import dataclass

from grafana_foundation_sdk.builders import dashboard as builders
from grafana_foundation_sdk.models import dashboard as model

from dashboards.generator.queries import NEVER


@dataclass(frozen=True)
class Style:
    unit: str
    decimals: int | None = None
    base_color: str = "text"
    colors_from: tuple[tuple[float, str], ...] = ()
    words: tuple[tuple[float, float, str], ...] = ()  # from, to, text

    def thresholds(self) -> builders.ThresholdsConfig:
        steps = [model.Threshold(value, color) for value, color in self.colors_from]
        return (
            builders.ThresholdsConfig()
            .mode(model.ThresholdsMode.ABSOLUTE)
            .steps([model.Threshold(None, self.base_color), *steps])
        )

    def mappings(self) -> list[model.ValueMapping]:
        result = model.ValueMappingResult
        mappings: list[model.ValueMapping] = [
            model.RangeMap(model.DashboardRangeMapOptions(low, high, result(text)))
            for low, high, text in self.words
        ]
        if self.colors_from:  # A missing value would take the lowest colour, green or red.
            missing = model.DashboardSpecialValueMapOptions(
                model.SpecialValueMatch.NULL, result(color="text")
            )
            mappings.append(model.SpecialValueMap(missing))
        return mappings


BYTES = Style("bytes")
COUNT = Style("none", 0)
DURATION = Style("s", 1)
ROOM = Style("bytes", None, "red", ((1, "text"),))
TROUBLE = Style("none", 0, "green", ((1, "red"),))
FULLNESS = Style("percentunit", 0, "green", ((0.85, "orange"), (0.95, "red")))
TIME_LEFT = Style(
    "s",
    1,
    "red",
    ((3600, "orange"), (12 * 3600, "yellow"), (48 * 3600, "green")),
    ((0, 1, "none"), (NEVER, NEVER, "not in sight")),
)


def properties(values: dict[str, object]) -> list[model.DynamicConfigValue]:
    """The settings of a field override."""
    return [model.DynamicConfigValue(name, value) for name, value in values.items()]
