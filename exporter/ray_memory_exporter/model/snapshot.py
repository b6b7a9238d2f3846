"""Who holds what at one moment. Every view reads this and nothing else.

None, or a missing key, means that a thing could not be measured. Sizes are bytes, and times are
seconds since 1970. A method is the bare name that Ray gives a call, such as `save_checkpoint`, or a
task's function.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ray_memory_exporter.model.blind_spots import BlindSpot
from ray_memory_exporter.model.gpu_readings import Allocator
from ray_memory_exporter.model.readings import Collector, Disk, KilledWorker, ProcessKey


class GroupLabels(NamedTuple):
    scope: str
    ray_session: str
    role: str
    group: str


class ProcessLabels(NamedTuple):
    scope: str
    ray_session: str
    role: str
    group: str
    node_id: str
    pid: str
    actor_id: str


class Identity(NamedTuple):
    """One life of a process. `labels.pid` is what Ray prints; only `key` may be signalled."""

    key: ProcessKey
    labels: ProcessLabels

    @property
    def group(self) -> GroupLabels:
        return GroupLabels(*self.labels[:4])


class ProcessInfo(NamedTuple):
    actor_name: str
    ray_job: str
    rank: str


class GpuLabels(NamedTuple):
    gpu: str
    uuid: str


@dataclass(frozen=True)
class Scope:
    name: str
    hostname: str
    ray_pod: str
    ray_namespace: str
    used: int
    peak: int
    limit: int
    kill_threshold: int
    omitted_processes: int
    omitted_groups: int
    # The lowest and highest sample since the snapshot before: each second, and as memory moves.
    extremes: tuple[int, int] | None = None


class Group(NamedTuple):
    labels: GroupLabels
    memory: int | None  # None once its scope or Ray session has ended and only counters remain
    processes: int
    started: float
    gpu_memory: Mapping[GpuLabels, int]
    token_overflows: int | None
    clip_ratios: Mapping[str, float]  # by "prompt" and "response"


class ProcessUsage(NamedTuple):
    labels: ProcessLabels
    memory: int
    children_memory: int | None
    peak: int | None  # of the last minute, if it has a series
    started: float
    info: ProcessInfo | None
    gpu_memory: Mapping[GpuLabels, int]
    owned_objects: Mapping[str, int]  # by location
    token_overflows: int | None
    key: ProcessKey

    @property
    def identity(self) -> Identity:
        return Identity(self.key, self.labels)


@dataclass(frozen=True)
class Gpu:
    labels: GpuLabels
    model: str
    driver_version: str
    used: int
    capacity: int


@dataclass(frozen=True)
class Raylet:
    scope: str
    ray_session: str
    node_id: str
    up: bool
    store_used: int | None
    store_capacity: int | None
    spill_bytes: Mapping[str, int]  # by device
    knows_actor_names: bool = True

    @property
    def labels(self) -> tuple[str, str, str]:
        return self.scope, self.ray_session, self.node_id


class EventCount(NamedTuple):
    scope: str
    event: str
    total: int
    last: float | None
    # Of `gpu_oom`: the last for each value of `was_caught`. One that only a log shows has False.
    gpu_errors: Mapping[bool | None, "GpuError"] = {}


class GpuShare(NamedTuple):
    """What one process held of a card."""

    pid: int  # as Ray or PyTorch would print it. It is a child of `owner` where the two differ.
    owner: Identity | None  # None if the exporter never saw the process
    held: int | None  # by the driver's count: the allocator, the context, NCCL and all else
    allocator: Allocator | None  # None without the agent
    rank: str = ""


class FailedAllocation(NamedTuple):
    """A GPU at the moment when PyTorch's allocator raised its out-of-memory error."""

    time: float
    gpu: GpuLabels
    method: str  # empty outside a call of Ray's; a child has the one that its owner was in
    request: int
    free: int
    total: int
    own: GpuShare  # of the process that asked; it always has `allocator`
    others: tuple[GpuShare, ...]  # largest first; some are missing if the driver hides them
    # Whether the job went on from the error. It is None for one that has only just left its Ray
    # call. A later event settles that, with the same `time` and a count of 0.
    was_caught: bool | None = False
    line: str = ""  # "FILE:NUMBER" of the job's own code that asked
    is_in_backward: bool = False
    limit: int | None = None  # on `reserved`, where the job set `per_process_memory_fraction`
    has_expandable_segments: bool = False


class GpuError(NamedTuple):
    time: float
    allocation: FailedAllocation | None  # None if only a log told of it


@dataclass(frozen=True)
class Event:
    """What one log or counter reported between two snapshots."""

    time: float
    scope: str
    event: str
    count: int  # 0 for a later line that only names victims
    ray_session: str = ""
    node_id: str = ""
    group: str = ""  # whose log it was in
    pids: tuple[int, ...] = ()  # the victims, or the worker whose log it was in
    killed: tuple[KilledWorker, ...] = ()  # for incidents; the history's store leaves it out
    allocation: FailedAllocation | None = None  # likewise, of a `gpu_oom` that the agent saw


class Change(NamedTuple):
    """What one call did to its process's memory, on the host or on one GPU."""

    level: int  # at which the call began
    rise: int  # the most that it added above that level
    kept: int  # what stayed when it ended, or is held so far; negative if it freed more
    # The most that the same method added at one moment in all the processes of its group.
    joint_rise: int


class Call(NamedTuple):
    """One call, or several in a row that were too brief or too small to tell apart."""

    process: Identity
    method: str
    began: float
    ended: float | None  # None while it runs, and if its process died in it
    host: Change | None  # None is not measured
    gpus: Mapping[GpuLabels, Change] = {}
    calls: int = 1
    is_first: bool = False  # of its method in this process; a constructor always is
    overlaps: tuple[str, ...] = ()  # the methods that ran beside it, and share its rise
    rank: str = ""  # its actor's, where the agent found one; `ProcessInfo` may have it otherwise


class MethodUsage(NamedTuple):
    """The recent calls of one method, in all the processes of a group."""

    group: GroupLabels
    method: str
    calls: int  # since it was first seen
    rise: int | None  # the largest among recent calls
    gpu_rise: int | None


class Write(NamedTuple):
    """A `Burst` on a disk, and who wrote it."""

    process: Identity
    method: str  # empty unless its name says that it saves
    began: float
    ended: float | None
    level: int
    rise: int  # for each of its calls
    kept: int
    calls: int = 1


class Writer(NamedTuple):
    """Who has lately written the largest bursts to a disk."""

    process: Identity
    method: str
    size: int

    @property
    def name(self) -> str:
        """`Trainer.save (pid 7)`, or the process alone where the call is not known."""
        labels = self.process.labels
        return f"{labels.group}{self.method and '.'}{self.method} (pid {labels.pid})"


class JobProcess(NamedTuple):
    owner: ProcessKey  # itself, or the worker or driver that it counts for
    spike: int  # by how much it exceeded its present size since the snapshot before
    size: int = 0  # what it is blamed for, without its children
    anonymous: int = 0  # as the kernel counts it, with what a fork shares


@dataclass(frozen=True)
class JobUsage:
    """What the command of `run` holds, with or without a limit."""

    used: int  # with `store`
    store: int  # resident, of the object stores that it started
    processes: Mapping[ProcessKey, JobProcess]
    has_other_nodes: bool = False  # whether its drivers' cluster reaches beyond this machine


@dataclass(frozen=True)
class Snapshot:
    time: float
    hostname: str
    scopes: Sequence[Scope]
    ended_scopes: Sequence[Scope]  # as last seen, for as long as their counters stay
    groups: Sequence[Group]
    processes: Sequence[ProcessUsage]
    gpus: Sequence[Gpu]
    raylets: Sequence[Raylet]
    disks: Sequence[Disk]
    event_counts: Sequence[EventCount]
    new_events: Sequence[Event]  # since the snapshot before
    log_lag_bytes: int
    log_read_bytes: int
    collectors: Sequence[Collector]
    blind_spots: Sequence[BlindSpot]
    boot_time: float = 0.0  # A process started at this time plus `key[1]`.
    # These two have every process, also those that have no series in `processes`.
    memory_by_process: Mapping[Identity, int] = field(default_factory=dict)
    gpu_memory_by_process: Mapping[Identity, Mapping[GpuLabels, int]] = field(default_factory=dict)
    # Likewise, but only those that have owned a MiB of objects, or have logged an overflow.
    objects_by_process: Mapping[Identity, Mapping[str, int]] = field(default_factory=dict)
    overflows_by_process: Mapping[Identity, int] = field(default_factory=dict)
    # Ray's processes that have no series. A scrape needs none of them, so they are made on demand.
    without_series: Callable[[], list[ProcessUsage]] = field(default=list, compare=False)
    # Only those with the agent, each summed with its children, as in `gpu_memory_by_process`.
    allocators: Mapping[Identity, Mapping[GpuLabels, Allocator]] = field(default_factory=dict)
    pinned_memory: Mapping[Identity, int] = field(default_factory=dict)  # PyTorch's, on the host
    job: JobUsage | None = None  # only under `run`
    # Those that ended since the snapshot before, those that a death cut short, and those that run.
    calls: Sequence[Call] = ()
    methods: Sequence[MethodUsage] = ()
    # By device. The writes are those under way, and those just ended that are likely to recur.
    writes: Mapping[str, Sequence[Write]] = field(default_factory=dict)
    writers: Mapping[str, Writer] = field(default_factory=dict)

    def collects(self, collector: str) -> bool:
        return any(each.name == collector for each in self.collectors)

    def scopes_around(self) -> dict[str, str]:
        """By the name of each nested scope, the scope around it, where it shows as one group."""
        names = [scope.name for scope in self.scopes]
        groups = (group.labels for group in self.groups if not group.processes)
        return {g.group: g.scope for g in groups if g.role == "other" and g.group in names}
