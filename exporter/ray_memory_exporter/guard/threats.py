"""The detector: which scopes the forecast sees nearing their threshold, and how near is too near.

Every rate, gain and peak here is the forecast's.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ray_memory_exporter.forecast.outlook import Outlook, Rush
from ray_memory_exporter.forecast.rush import near_enough
from ray_memory_exporter.history.levels import Resource, memory_of
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, Snapshot
from ray_memory_exporter.settings import Cap

# The margin below the threshold is this much time at the rate of growth, one step of the growth,
# and these shares of the job's own swing and of what has leaked.
_MARGIN_SECONDS, _MARGIN_OF_SWING, _MARGIN_OF_GAIN = 1.0, 0.15, 0.02
# A load may rightly come very near the threshold. Only within this time of it, and at most this
# share, is it taken not to fit.
_BRINK_SECONDS, _BRINK_SHARE = 0.5, 0.005
_SWEEP_MOVE = 0.01  # of the room that is left


@dataclass(frozen=True)
class Threat:
    """`age` is the time since the forecast saw this, and `usage` is the scope's at that age."""

    scope: str
    threshold: int
    rush: Rush

    @property
    def resource(self) -> Resource:
        return memory_of(self.scope)

    @property
    def gained(self) -> float:
        return sum(growth.gained for growth in self.rush.growers.values())

    @property
    def margin(self) -> float:
        rush, most = self.rush, near_enough(self.threshold)
        wanted = _MARGIN_SECONDS * rush.bytes_per_second + rush.step
        wanted += _MARGIN_OF_SWING * rush.swing + _MARGIN_OF_GAIN * self.gained
        return min(max(wanted, most / 3), most)

    @property
    def brink(self) -> float:
        """The room at which even an actor that seems to be loading is past saving otherwise."""
        wanted = _BRINK_SECONDS * self.rush.bytes_per_second + self.rush.step
        return min(wanted, _BRINK_SHARE * self.threshold)

    def room(self, usage: int, age: float) -> float:
        """What the job's next peak leaves."""
        rush = self.rush
        peak = min(rush.peak + rush.bytes_per_second * age, usage + rush.swing)
        return self.threshold - max(usage, peak)

    def unexplained(self, usage: int, age: float) -> float:
        """Usage that neither the growers nor the job's own peaks account for."""
        rush = self.rush
        return max(0.0, usage - rush.peak - rush.step - 2 * rush.bytes_per_second * age)

    def grew_most(self) -> Identity | GroupLabels:
        taken = {who: growth.gained for who, growth in self.rush.growers.items()}
        taken |= self.rush.risers
        return max(taken, key=taken.__getitem__)


def find_threats(snapshot: Snapshot, outlook: Outlook) -> Iterator[Threat]:
    for scope in snapshot.scopes:
        if rush := outlook.rushes.get(memory_of(scope.name)):
            yield Threat(scope.name, scope.kill_threshold, rush)


def is_worth_a_sweep(
    snapshot: Snapshot, outlook: Outlook, usage: Callable[[str], int | None], caps: Iterable[Cap]
) -> bool:
    """A quiet node is swept every few seconds, which is too seldom to follow a fast leak."""
    least_cap = min((cap.size for cap in caps), default=math.inf)
    for scope in snapshot.scopes:
        used = usage(scope.name) or 0
        if abs(used - scope.used) > _SWEEP_MOVE * min(scope.kill_threshold - used, least_cap):
            return True
    return any(
        each.rush.peak + 4 * each.margin > each.threshold
        for each in find_threats(snapshot, outlook)
    )
