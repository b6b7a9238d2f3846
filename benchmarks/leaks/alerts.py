"""What a detector says about a scenario."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.leaks.node import Scenario
from benchmarks.leaks.series import Mask

PROCESS_LEAK = "RayProcessMemoryLeak"
GROUP_LEAK = "RayGroupMemoryLeak"
RUNNING_OUT = "RayMemoryRunningOut"


@dataclass(frozen=True)
class Verdict:
    cls: str
    pids: frozenset[int]  # empty: the class as a whole
    seconds_left: float | None = None


@dataclass(frozen=True)
class Identity:
    """One alert's labels. Each time it starts to fire, someone is notified."""

    name: str
    cls: str = ""
    pid: int = 0


@dataclass(frozen=True)
class Alerts:
    firing: Mask  # a leak alert fires; one value a sample
    explain: Callable[[int], Verdict]  # what it says at a sample index
    each: dict[Identity, Mask] | None = None  # every alert, running-out too, where that is known


Detector = Callable[[Scenario], Alerts]
