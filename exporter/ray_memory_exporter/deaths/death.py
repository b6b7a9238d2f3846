"""What is decided about a death, from an incident or a log alike. `verdict` puts it in words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ray_memory_exporter.deaths.incident import Allocation
from ray_memory_exporter.model.events import Cause

Shape = Literal[
    "peak",
    "grew",
    "store",
    "unknown",
    "partial",
    "outlier",
    "even",
    "crowd",
    "unexplained",
    "mixed",
]
GpuReason = Literal["request", "tensors", "fragmentation", "neighbour", "outside_allocator"]

# What a method's name says that it does.
SAVING = "[Ss]ave|[Cc]heckpoint|ckpt|state_dict"
SETTING_UP = r"(?:^|[\W_])(?:init|initiali[sz]e|set_?up|load|restore)(?:$|[\W_])"

_TITLE = re.compile(
    r"(?:ray::)?(?:[\w.<>:-]+\.(\w+)|([a-z_]\w*|(?!ray::|MapWorker)\S*\(\S+\)))(?:\(\))?"
)
_ALIKE = 0.6  # of the largest user's size
_STANDS_OUT = 2.0  # times the next largest
_OUTLIERS_SHARE = 0.2  # of all in use
_NOTABLE_SHARE = 0.1  # of all in use
_RISING = 1.1  # times the rise of its first call


@dataclass(frozen=True)
class Party:
    """A process that had a part in a death or, with no pid, a group. Much may be unknown."""

    pid: int | None
    name: str = ""
    bytes: float | None = None
    # Only an incident knows the rest.
    role: str = ""
    group: str = ""
    processes: int = 1
    trend: str = ""  # the words after its name, such as "was not growing"
    mostly_children: bool = False
    owned_bytes: int | None = None  # of the objects in the store
    rank: str = ""

    @property
    def held(self) -> float:
        return self.bytes or 0

    def includes(self, process: "Party") -> bool:
        return self.group == process.group and self.pid in (None, process.pid)


@dataclass(frozen=True)
class CallPeak:
    """What one method's calls had added when the memory ran out, in one process or several."""

    method: str
    processes: Sequence[Party]  # the largest rise first
    rise: float  # of all of them
    # These are of the first process.
    own_rise: float
    earlier: Sequence[float] = ()  # the rises of its earlier calls, oldest first
    at_once: int = 1  # calls of the method
    overlaps: Sequence[str] = ()  # other methods that ran beside it

    @property
    def is_rising(self) -> bool:
        """Whether one of its last two calls rose clearly more than its first did."""
        rises = [*self.earlier, self.own_rise]
        return max(rises[-2:]) > _RISING * rises[0]

    @property
    def is_load(self) -> bool:
        return not self.earlier and bool(re.search(SETTING_UP, self.method))


@dataclass(frozen=True)
class MemoryUse:
    """Who held the host's memory when it ran out. A log has only sizes, and no growth."""

    shape: Shape
    users: Sequence[Party]  # processes, largest first
    used: float | None
    blamed: Sequence[Party] = ()  # processes or groups, for "peak", "grew" and "store"
    # Those who took memory at the end, but too small a part of it to be blamed.
    growers: Sequence[Party] = ()
    peak: CallPeak | None = None  # Unless that is the shape, it only took the last of the room.
    keeper: tuple[str, float] | None = None  # the method that leaked, and what each call kept
    within: str | None = None  # the one call in which the culprit had done all its growing

    @property
    def largest(self) -> Sequence[Party]:
        """Returns the largest user and those of about its size."""
        return _alike(self.users)

    @property
    def commonest_class(self) -> Sequence[Party]:
        """The users of the class that has the most of them, whichever method each was in."""
        classes = [class_in(each.name) for each in self.users]
        commonest = max(classes, key=classes.count, default="")
        return [each for each in self.users if class_in(each.name) == commonest]

    @property
    def culprit(self) -> Party | None:
        """Returns the process to blame, or None if that is no process or the evidence is split."""
        if self.blamed:
            return next(filter(self.blamed[0].includes, self.users), None)
        if self.growers or self.shape == "unexplained":
            return None
        return next(iter(self.users), None)

    def is_bystander(self, victim: Party) -> bool:
        """Whether a victim was killed for memory that others held."""
        if any(each.includes(victim) for each in (*self.blamed, *self.growers)):
            return False
        if self.blamed:
            return self.shape == "peak" or victim.held < self.blamed[0].held / 2
        if not self.users or victim.bytes is None:
            return False
        if self.shape == "unexplained" and self.used:
            is_largest = victim.pid == self.users[0].pid
            if is_largest and victim.held >= _NOTABLE_SHARE * self.used:
                return False
            return victim.held < (self.used - total(self.users)) / 4
        return victim.held < self.users[0].held / 2


@dataclass(frozen=True)
class GpuLeak:
    """A process whose memory had piled up on the GPU that ran out."""

    process: Party  # with its trend, if it had grown for long enough to have one
    is_asker: bool
    keeper: tuple[str, float] | None  # the method that leaked, and what each call kept


@dataclass(frozen=True)
class Death:
    """Its `cause` is "none" if nothing died, as when a log has only warnings."""

    cause: Cause = "none"
    victims: Sequence[Party] = ()
    culprit: Party | None = None
    also: Sequence[str] = ()  # the other resources that had a problem
    memory: MemoryUse | None = None  # if that is what ran out
    method: str | None = None  # the call in which it ran out
    allocation: Allocation | None = None  # on a GPU
    gpu_reason: GpuReason | None = None
    gpu_leak: GpuLeak | None = None

    def as_json(self) -> dict[str, object]:
        """Returns what `explain --json` prints."""
        victims = [victim.pid for victim in self.victims]
        return {
            "cause": self.cause,
            "culprit_pid": self.culprit.pid if self.culprit else None,
            "victim_pid": next(iter(victims), None),
            "victims": victims,
            "also": list(self.also),
            "method": self.method,
            "gpu_reason": self.gpu_reason,
        }


def method_in(title: str) -> str | None:
    """Returns the method in Ray's name for a call, such as `ray::Class.method` or `function`.

    An idle actor has its class's name alone, which is told from a task's by its capital. Ray Data
    calls a task `MapBatches(f)`, and an actor `MapWorker(MapBatches(F))`.
    """
    found = _TITLE.fullmatch(title.strip(" \ufffd"))  # which a lost colour code leaves
    return found[1] or found[2] if found else None


def class_in(title: str) -> str:
    """Returns the class or function in the title of a Ray worker, or any other title as it is."""
    return title.removeprefix("ray::").partition(".")[0] if title.startswith("ray::") else title


def total(parties: Sequence[Party]) -> float:
    return sum(party.held for party in parties)


def shape_of(users: Sequence[Party], used: float | None, all_processes: float = 0) -> Shape:
    """Describes the sizes of `users`, which are the largest processes in order.

    `all_processes` is what every process held together, where that is known.
    """
    if not users:
        return "unknown"
    listed, largest = max(total(users), all_processes), _alike(users)
    rest = users[len(largest) :]
    stands_out = len(largest) <= 3 and (not rest or largest[-1].held >= _STANDS_OUT * rest[0].held)
    # Three alike with nothing else of any size are the job itself, not three strays.
    is_whole_job = len(largest) == 3 and total(largest) > 0.9 * listed
    if stands_out and not is_whole_job and total(largest) >= _OUTLIERS_SHARE * (used or listed):
        return "outlier"
    if used and listed < used / 2:
        return "unexplained"
    return "even" if len(largest) >= 3 else "mixed"


def _alike(users: Sequence[Party]) -> Sequence[Party]:
    return [each for each in users if each.held >= _ALIKE * users[0].held]
