"""A family of metrics, and Prometheus's text format for it.

The format is written here because prometheus-client's encoder, which checks every label name of
every sample, cost as much as all the rest of a scrape.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

Source = TypeVar("Source")
Row = tuple[tuple[str, ...], float | None]  # A row with no value is left out.

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


@dataclass(frozen=True)
class Family(Generic[Source]):
    name: str
    collector: str | None  # the one whose flag switches it off
    labels: tuple[str, ...]
    help: str
    rows: Callable[[Source], Iterable[Row]]

    @property
    def kind(self) -> str:
        return "counter" if self.name.endswith("_total") else "gauge"

    def lines(self, source: Source) -> list[str]:
        """Returns the family in Prometheus's text format, or nothing if it has no value.

        A series must appear only once, so of rows with equal labels the last counts. Two raylets of
        one scope can have the same largest owner, and two warnings the same suspect.
        """
        pairs = ",".join(f'{name}="%s"' for name in self.labels)
        series = f"{self.name}{{{pairs}}}" if pairs else self.name
        values = {labels: value for labels, value in self.rows(source) if value is not None}
        # + 0 turns True into 1.
        samples = [f"{series % _escaped(labels)} {value + 0}" for labels, value in values.items()]
        head = [f"# HELP {self.name} {self.help}", f"# TYPE {self.name} {self.kind}"]
        return head + samples if samples else []


def _escaped(values: tuple[str, ...]) -> tuple[str, ...]:
    joined = "".join(values)
    if "\\" in joined or '"' in joined or "\n" in joined:
        return tuple(value.translate(_ESCAPES) for value in values)
    return values
