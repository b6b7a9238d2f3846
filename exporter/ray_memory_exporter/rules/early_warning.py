"""The rule that passes one of the exporter's warnings on as an alert.

With the default thresholds it fires and resolves exactly when the exporter says. A threshold that
is stricter or longer adds a line or two.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ray_memory_exporter.rules.messages import SIZE, TIME_LEFT, lookup
from ray_memory_exporter.rules.promql import CONTESTED, beyond, block, lines, number, over
from ray_memory_exporter.rules.rule import Alert
from ray_memory_exporter.rules.thresholds import DEFAULTS, Thresholds

_COMMENT = (
    "The value is the seconds left. The warning outlasts a missed scrape, and ends at the first "
    "scrape that lacks it."
)
# Memory counts as freed below this share of what was held when the warning ended.
_FREED = 0.9


@dataclass(frozen=True)
class Filling:
    """What differs between host memory, GPUs and disks."""

    labels: Sequence[str]
    capacity: str  # a metric with those labels
    horizon: str  # the name of a threshold
    hold_share: float = 1  # of `leak_hold_seconds`
    rise_share: float = 1  # of `leak_least_rise_ratio`


@dataclass(frozen=True)
class WarningRule:
    name: str
    labels: Sequence[str]
    filling: Filling
    size: str  # PromQL for what the warning's subject holds, with the same labels
    t: Thresholds

    def alert(self, when: str, *description: str) -> Alert:
        resolve = self.t.resolve_seconds
        return Alert(
            self.name,
            self.labels,
            when,
            self._expression(),
            description,
            _COMMENT,
            dashboard="actor" if "group" in self.labels else "node",
            keep=resolve if resolve > DEFAULTS.resolve_seconds else 0,
        )

    def holds(self) -> str:
        return lookup(self._own("held_bytes", max(self.t.scrape_gap_seconds, self._hold)), SIZE)

    def grows(self, verb: str, fate: str, per_minute: bool = False) -> str:
        """`grows 12 GiB an hour. <fate> in about 4.0 h.`"""
        seconds, period = (60, "a minute") if per_minute else (3600, "an hour")
        return lookup(
            f"{seconds} * {self._own('growth_bytes_per_second', self.t.scrape_gap_seconds)}",
            f"{verb} {SIZE} {period}. {fate} in {TIME_LEFT}.",
            "has stopped growing for now." if self._hold else "",
        )

    def _own(self, figure: str, seconds: float) -> str:
        return over("last", f'raymem_warning_{figure}{{alertname="{self.name}",$this}}', seconds)

    def _figure(self, function: str, figure: str, seconds: float) -> str:
        return over(function, f'raymem_warning_{figure}{{alertname="{self.name}"}}', seconds)

    @property
    def _hold(self) -> float:
        hold = self.t.leak_hold_seconds
        return hold * self.filling.hold_share if hold > DEFAULTS.leak_hold_seconds else 0

    def _expression(self) -> str:
        gap = self.t.scrape_gap_seconds
        latest = over("last", "raymem_forecast_timestamp_seconds", gap)
        own = dict.fromkeys(["alertname", *self.labels, *CONTESTED])
        expression = lines(
            self._seconds_left(gap),
            "unless",
            f"  {self._figure('last', 'timestamp_seconds', gap)}",
            f"  < ignoring {beyond(list(own))} group_left ()",
            f"  max without ({', '.join(CONTESTED)}) ({latest})",
        )
        if self._hold:
            paused = lines(
                self._seconds_left(self._hold),
                f"and ignoring (alertname) {self.size}",
                f"  >= ignoring (alertname) {_FREED}"
                f" * {self._figure('last', 'held_bytes', self._hold)}",
            )
            expression = f"{block(expression)} or {block(paused)}"
        if stricter := self._stricter():
            return lines(block(expression), *(f"and {test}" for test in stricter))
        return expression

    def _seconds_left(self, seconds: float) -> str:
        end = self._figure("last", "exhaustion_timestamp_seconds", seconds)
        return f"clamp_min({end} - time(), 0)"

    def _stricter(self) -> list[str]:
        """Each test takes the worst recent figure, so one that hovers at its line cannot flap."""
        t, filling, tests = self.t, self.filling, []
        recent = max(t.scrape_gap_seconds, t.resolve_seconds, self._hold)
        left = f"{self._figure('min', 'exhaustion_timestamp_seconds', recent)} - time()"
        horizon = getattr(t, filling.horizon)
        if horizon < getattr(DEFAULTS, filling.horizon):
            tests.append(f"{left} < {number(horizon)}")
        if (climb := t.leak_normal_climb_seconds) > DEFAULTS.leak_normal_climb_seconds:
            # A shorter climb counts once it has taken two thirds of the room.
            tests.append(
                f"time() - {self._figure('min', 'growth_start_timestamp_seconds', recent)}\n"
                f"  > clamp(2 * ({left}), {number(climb / 10)}, {number(climb)})"
            )
        if t.leak_least_rise_ratio > DEFAULTS.leak_least_rise_ratio:
            least = 3 * filling.rise_share * t.leak_least_rise_ratio
            tests.append(
                f"{self._figure('max', 'gained_bytes', recent)}\n"
                f"  >= ignoring {beyond(['alertname', *self.labels], filling.labels)} group_left ()"
                f"\n  {number(least)} * {over('last', filling.capacity, t.scrape_gap_seconds)}"
            )
        return tests
