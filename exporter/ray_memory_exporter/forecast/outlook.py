"""What the forecast concludes. Every view reads this, and estimates nothing itself.

Sizes are bytes, and times are seconds since 1970.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ray_memory_exporter.history.levels import Resource, Subject, stored_holder, stored_subject
from ray_memory_exporter.history.timeline import Count
from ray_memory_exporter.model.snapshot import GroupLabels, Identity

Alert = Literal[
    "RayProcessMemoryLeak",
    "RayGroupMemoryLeak",
    "RayMemoryRunningOut",
    "RayGpuMemoryLeak",
    "RayGpuMemoryRunningOut",
    "RayDiskRunningOut",
]


class Growth(NamedTuple):
    """A steady climb. It is a plain fact, and no reason for alarm by itself."""

    bytes_per_second: float
    since: float
    gained: float


class Exhaustion(NamedTuple):
    """When a resource will reach its threshold if its growth goes on, with an 80% range."""

    at: float
    earliest: float
    latest: float
    bytes_per_second: float


class Phase(NamedTuple):
    """A method whose calls take memory for a while, and how its next call will fare."""

    process: Identity  # the one that rose most
    method: str
    rank: str  # of that process, if known
    ranks: int  # how many processes rose together
    rise: int  # of them all, at its largest lately, less what they kept and still hold
    growth: int  # how much more it adds each time; 0 unless it grows
    spare: int  # what its next call will leave below the threshold; negative if that will not fit
    calls_left: int | None  # how many more will fit, if that number has an end
    calls: int  # so far; those of ranks that rose together count as one
    last_began: float
    period: float | None  # the usual time from one to the next, unless it has come only once
    possible_growth: int = 0  # Each of its calls has added this much more, but they are too few.
    headroom: int = 0  # as `spare`, but if it came now, before a leak has taken any more


class EarlyWarning(NamedTuple):
    """The judgement that a climb will kill. Its time left is its resource's `Exhaustion`.

    The subject's holder is a process for RayProcessMemoryLeak and a group for RayGroupMemoryLeak.
    For RayGpuMemoryLeak it is a process, or a group where none of its processes stands out. The
    other alerts have none.
    """

    alert: Alert
    subject: Subject
    began: float
    growth: Growth
    held: int  # by the subject, now
    suspect: Identity | None = None  # with no holder: the living process that grew most, if any
    of_peaks: bool = False  # Its peaks grow, over a floor that may stay put.
    phase: Phase | None = None  # with no holder: the phase that will soon not fit
    may_be_cache: bool = False  # on a GPU: only the driver has measured what grows


def stored_warnings(stored: Sequence[Mapping[str, Any]]) -> list[EarlyWarning]:
    """Returns the warnings whose `_asdict()` the history's file kept, less any that is damaged."""
    warnings = []
    for each in stored:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            fields = {name: each[name] for name in EarlyWarning._fields if name in each}
            fields["subject"] = stored_subject(each["subject"])
            fields["suspect"] = stored_holder(each["suspect"])
            fields["growth"] = Growth(*each["growth"][: len(Growth._fields)])
            if phase := each.get("phase"):
                fields["phase"] = Phase._make([stored_holder(phase[0]), *phase[1:]])
            warnings.append(EarlyWarning(**fields))
    return warnings


class Rush(NamedTuple):
    """Growth in a scope that has a warning, or that may reach its threshold within minutes.

    It needs only seconds of evidence, so a model that is loading can cause one. Only the guard
    reads it, to act at the last moment.
    """

    bytes_per_second: float  # of everything that climbs, together
    peak: float  # where usage would lie if the next peak of the job's cycles came now
    swing: float  # how far such a peak can be above the usage
    step: float  # the most that the growers have gained from one reading to the next
    # Whatever climbs, Ray's or not. A group stands for growth in none of its living processes.
    growers: Mapping[Identity | GroupLabels, Growth]
    # What others have lately taken without a climb, beyond all that they had held before.
    risers: Mapping[Identity | GroupLabels, float]
    phase_peak: float = 0.0  # where usage would lie if the worst phase that is expected came now
    # What running calls of known phases hold. They will give it back, so it is in no growth.
    in_phases: Mapping[Identity, float] = {}


@dataclass(frozen=True)
class Outlook:
    time: float
    # Only what grows is here. For anything else the growth is exactly 0.
    growth: Mapping[Subject, Growth] = field(default_factory=dict)
    # For each resource with a warning, and for an object store that the same rule sees filling.
    exhaustion: Mapping[Resource, Exhaustion] = field(default_factory=dict)
    warnings: Sequence[EarlyWarning] = ()
    # Only where the forecaster was asked for them.
    rushes: Mapping[Resource, Rush] = field(default_factory=dict)
    # The forecast has failed since `time`. Its warnings stand, and nothing is known of growth.
    is_stale: bool = False
    # The threshold less what the worst known phase would reach, or less the usage if that is more.
    headroom: Mapping[Resource, int] = field(default_factory=dict)
    # The largest few, where there are any: first the one that leaves least to spare.
    phases: Mapping[Resource, Sequence[Phase]] = field(default_factory=dict)
    # Of each group and process that has logged any.
    overflows: Mapping[GroupLabels | Identity, Count] = field(default_factory=dict)

    def rate(self, subject: Subject) -> float:
        growth = self.growth.get(subject)
        return growth.bytes_per_second if growth else 0.0
