"""The record of a failure and of its node. docs/formats.md#incidents describes each field."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ray_memory_exporter import __version__
from ray_memory_exporter.model.events import Cause

FORMAT = "ray-memory-exporter/incident"
VERSION = 1  # Raise it only for a change that an older reader would get wrong.
JUMP_SECONDS = 15.0  # What is gained within this time before the end is a jump.
EARLIER_SECONDS = 600.0  # how far back an incident looks for events, and for unsteady growth
ROUNDING_SECONDS = 0.1  # of the times in a file
_CYCLE_SECONDS = 1800.0  # A return to a size that was held this lately is a cycle, and no jump.
_NEARLY = 0.9  # of Ray's threshold for a disk


@dataclass
class GrowthState:
    """By how much a size changed before the end, and over what time."""

    bytes: int
    seconds: float
    bytes_per_second: int
    climbing: bool  # a steady growth that lasted to the end; else only a difference of two sizes


@dataclass(kw_only=True)
class MemoryState:
    memory_bytes: int | None
    growth: GrowthState | None
    jump_bytes: int = 0  # gained in its last seconds, over anything that it held before
    history: list[tuple[float, int]] = field(default_factory=list)

    @property
    def gain(self) -> int:
        """Returns what it gained in a climb or a jump that lasted to the end."""
        return max(
            self.jump_bytes, self.growth.bytes if self.growth and self.growth.climbing else 0
        )


@dataclass(kw_only=True)
class ScopeState(MemoryState):
    scope: str
    ray_pod: str
    ray_namespace: str
    peak_bytes: int | None
    limit_bytes: int | None
    kill_threshold_bytes: int | None


@dataclass(kw_only=True)
class GroupState(MemoryState):
    ray_session: str
    role: str
    group: str
    processes: int


@dataclass
class CallState:
    began: float
    ended: float | None
    level_bytes: int
    rise_bytes: int
    kept_bytes: int
    joint_rise_bytes: int
    calls: int = 1  # in a row if they have ended, and else at once
    is_first: bool = False


@dataclass
class MethodState:
    method: str
    calls: list[CallState]  # oldest first
    overlaps: list[str] = field(default_factory=list)
    growth_before: GrowthState | None = None  # of the process, up to the start of the last call

    @property
    def kept_bytes(self) -> int:
        return sum(call.kept_bytes for call in self.calls)


@dataclass
class GpuMemoryState:
    gpu: str
    bytes: int
    # Only for the GPU of which it held most, in an incident of a GPU.
    growth: GrowthState | None = None
    history: list[tuple[float, int]] = field(default_factory=list)
    methods: list[MethodState] = field(default_factory=list)  # that kept or freed most of it


@dataclass(kw_only=True)
class ProcessState(MemoryState):
    ray_session: str
    role: str = ""
    group: str = ""
    node_id: str = ""
    pid: int
    actor_id: str = ""
    actor_name: str = ""
    task_name: str = ""
    rank: str = ""
    children_memory_bytes: int | None = None
    owned_bytes: int | None = None  # of the objects in the store, when Ray last said
    gpu_memory: list[GpuMemoryState] = field(default_factory=list)
    methods: list[MethodState] = field(default_factory=list)


@dataclass(kw_only=True)
class Victim(ProcessState):
    event: str
    time: float = 0.0
    inferred: bool = False


@dataclass
class GpuState:
    gpu: str
    used_bytes: int
    capacity_bytes: int
    uuid: str = ""
    history: list[tuple[float, int]] = field(default_factory=list)


@dataclass
class CardShare:
    pid: int | None = None
    bytes: int | None = None  # by the driver's count
    group: str = ""
    role: str = ""
    owner_pid: int | None = None  # that of its parent, if it is a worker's child
    rank: str = ""


@dataclass(kw_only=True)
class Allocation:
    """A GPU as an allocation on it failed. A log gives only some of the figures."""

    gpu: str = ""
    method: str = ""
    request_bytes: int
    free_bytes: int | None = None
    total_bytes: int | None = None
    limit_bytes: int | None = None  # on the allocator, where the job set one
    allocated_bytes: int | None = None  # by its tensors, without a pool that is asleep
    cache_bytes: int = 0
    own: CardShare = field(default_factory=CardShare)
    others: list[CardShare] = field(default_factory=list)  # largest first
    line: str = ""
    is_in_backward: bool = False
    has_expandable_segments: bool = False
    has_sleeping_pool: bool = False  # asleep, or awake and able to sleep

    @property
    def outside_bytes(self) -> int | None:
        """Returns what the process held outside PyTorch's allocator."""
        if self.own.bytes is None or self.allocated_bytes is None:
            return None
        return max(0, self.own.bytes - self.allocated_bytes - self.cache_bytes)

    @property
    def others_bytes(self) -> int | None:
        """Returns what all other processes held, listed or not."""
        if self.own.bytes is None or self.total_bytes is None or self.free_bytes is None:
            return None
        return max(0, self.total_bytes - self.free_bytes - self.own.bytes)


@dataclass
class DiskState:
    device: str
    path: str
    available_bytes: int
    capacity_bytes: int
    threshold_ratio: float
    spill_bytes: int | None
    is_rays: bool = True  # Ray has a directory on it.
    has_failed: bool = False  # The write that failed was here.
    writer: str = ""
    burst_bytes: int | None = None

    @property
    def used_ratio(self) -> float:
        return 1 - self.available_bytes / self.capacity_bytes

    @property
    def is_full(self) -> bool:
        """Whether a write is known to have failed on it, or Ray was close to giving it up."""
        is_rays = self.is_rays and self.capacity_bytes > 0
        return self.has_failed or (is_rays and self.used_ratio > _NEARLY * self.threshold_ratio)


@dataclass
class EarlierEvent:
    event: str
    count: int
    time: float = 0.0
    group: str = ""


@dataclass
class MissingSource:
    collector: str
    reason: str


@dataclass
class VanishedRaylet:
    node_id: str
    ray_session: str = ""


@dataclass
class Named:
    pid: int
    group: str
    event: str = ""


@dataclass
class JobEnd:
    """How the command of `run` ended, and the verdict on its output."""

    exit_status: int  # negative for a signal
    cause: Cause
    headline: str
    advice: list[str]
    method: str | None = None


@dataclass
class NodeLoss:
    """A node vanished with its watcher, so the incident has only the last readings that it sent."""

    reason: str  # Ray's
    silent_seconds: float  # from those readings until Ray gave the node up
    seconds_between_updates: float
    is_certain: bool = True  # A head's death looks the same as a broken connection to it.


@dataclass(kw_only=True)
class NodeState:
    scope: ScopeState
    processes: list[ProcessState]
    groups: list[GroupState]
    gpus: list[GpuState]
    disks: list[DiskState]
    earlier_events: list[EarlierEvent]
    blind_spots: list[MissingSource]

    @staticmethod
    def of(scope: ScopeState) -> "NodeState":
        """Returns one with the scope alone."""
        lists = "processes", "groups", "gpus", "disks", "earlier_events", "blind_spots"
        return NodeState(scope=scope, **{name: [] for name in lists})


@dataclass(kw_only=True)
class Occurrence:
    format: str = FORMAT
    format_version: int = VERSION
    exporter_version: str = __version__
    verdict: str = ""
    event: str
    time: float
    last_time: float
    hostname: str
    event_counts: dict[str, int] = field(default_factory=dict)
    kernel_kill_counter: Literal["moved", "did_not_move", "unknown"] = "unknown"
    culprit: Named | None = None
    victims: list[Victim] = field(default_factory=list)
    omitted_victims: int = 0
    vanished_raylets: list[VanishedRaylet] = field(default_factory=list)
    restart_reason: str = ""
    allocation: Allocation | None = None
    job: JobEnd | None = None
    node_loss: NodeLoss | None = None
    captures: list[dict[str, Any]] = field(default_factory=list)  # as `why --json` prints them


@dataclass(kw_only=True)
class Incident(NodeState, Occurrence):
    """What happened, and the node at that moment.

    `Occurrence` is the last base so that its fields, and so the verdict, come first in the file.
    """

    @property
    def is_hearsay(self) -> bool:
        """Whether only a log shows the error, and nothing on this node bears it out.

        A driver prints the errors of its workers on all nodes, so it may have happened elsewhere.
        """
        if self.event == "disk_full":
            has_raiser = any(each.role in ("actor", "task") for each in self.victims)
            return not has_raiser and not any(each.is_full for each in self.disks)
        if self.job:  # The output gave a pid, if anything, and a sweep here may have seen it.
            return not (self.allocation and any(each.memory_bytes for each in self.victims))
        return self.event == "gpu_oom" and not (self.victims or self.allocation)


def highest_before(history: Sequence[tuple[float, int]], time: float) -> int | None:
    """Returns the highest size in the half hour up to `time`, or None if it had not been read."""
    earlier = [point for point in history if point[0] <= time]
    lately = [size for at, size in earlier if at >= time - _CYCLE_SECONDS]
    return max(lately, default=earlier[-1][1] if earlier else None)
