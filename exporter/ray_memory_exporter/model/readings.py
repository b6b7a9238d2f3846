"""What the sources saw, before anyone is blamed for it.

Records that exist once for each process are named tuples, which are several times cheaper to
build than frozen dataclasses.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ray_memory_exporter.model.blind_spots import BlindSpot
from ray_memory_exporter.model.gpu_readings import GpuProcess

HOST = "host"
CONTAINER = "container"
COMMIT = "commit"
SMALLEST_FORK = 16 << 20  # What a smaller one copies is not looked into.
JOB = "job"  # the scope of `run --memory-limit`
JOB_OUTPUT = "\0job"  # the `file_group` of what the job of `run` printed; no config can name it
OBJECT_STORE = "object_store"  # a role, and the name of its one group
OUTPUT = "output"  # the purpose of a mount that the job writes much to

ProcessKey = tuple[int, float]
"""A pid and its start in seconds since boot: pids alone are reused."""


class User(NamedTuple):
    uid: int = 0
    gid: int = 0
    groups: tuple[int, ...] = ()


class Process(NamedTuple):
    key: ProcessKey
    parent: int
    name: str
    anonymous: int
    ray_pid: int  # its pid in its own namespace, which is the one that Ray prints
    shared: int = 0  # resident shared memory, the object store's pages included
    pid_namespace: str = ""  # empty in the exporter's own
    cgroup: str = ""
    user: User = User()
    forked: bool = False  # forked and never exec'd, so it may share its parent's pages
    image: int = 0  # equal among the forks of one program run; 0 if unknown
    faulted: int = 0  # page faults times the page size
    peak_anonymous: int = 0
    commit: int = 0  # Windows only

    @property
    def pid(self) -> int:
        return self.key[0]

    @property
    def started(self) -> float:
        return self.key[1]


class Details(NamedTuple):
    """All that is kept of a command line and an environment, which can hold secrets."""

    program: str
    ray_program: str = ""  # set for Ray's own processes
    ray_session: str = ""
    title_class: str = ""  # the actor's class, if the title looks like an actor's
    raylet_pid: int = 0
    job: str = ""
    rank: str = ""


Segments = Mapping[tuple[str, int, int], int]
"""Sizes of a process's shared mappings outside the object store, by device, inode and offset."""


class Worker(NamedTuple):
    """What Ray's log files say of a worker or a driver."""

    worker_id: str
    role: Literal["actor", "task", "driver", "system"]
    ray_pid: int
    raylet: ProcessKey | None = None  # None if no process was seen for it
    actor_class: str = ""
    actor_id: str = ""
    job: str = ""


@dataclass(frozen=True)
class ScopeReading:
    name: str
    used: int
    peak: int
    limit: int
    cgroup: str | None = None  # the path under which its processes lie; None for the whole host
    pid_namespace: str = ""  # set for a container seen from outside
    ray_pod: str = ""
    ray_namespace: str = ""
    extremes: tuple[int, int] | None = None  # lowest and highest sample since the readings before
    inside: str = ""  # for the job's scope, which has no cgroup: the scope around it


@dataclass(frozen=True)
class RayletReading:
    key: ProcessKey
    ray_pid: int
    pid_namespace: str
    scope: str
    ray_session: str
    node_id: str
    up: bool = True
    kill_thresholds: Mapping[str, int] = field(default_factory=dict)  # by scope
    logs_readable: bool | None = None  # None until the first attempt ends
    store_capacity: int | None = None
    store_used: int | None = None
    store_resident: int = 0  # host memory that the store has touched; it is never given back
    spill_bytes: Mapping[str, int] = field(default_factory=dict)  # by device
    owned_objects: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # id, location
    actor_names: Mapping[str, str] | None = None  # by actor id; None where Ray cannot be asked
    cluster_nodes: int = 0  # itself included; 0 if unknown


@dataclass(frozen=True)
class GpuReading:
    gpu: str
    uuid: str
    model: str
    driver_version: str
    used: int
    capacity: int
    by_pid: Mapping[int, int]  # only figures that can be trusted, under the exporter's pids
    is_host_memory: bool = False  # whether the host's usage includes it


class Burst(NamedTuple):
    """What a job wrote to one filesystem without a pause, as for a checkpoint."""

    writer: ProcessKey  # the worker or driver that wrote most, with its children
    began: float
    ended: float | None  # None while it goes on, or while old files may yet be deleted
    level: int  # the usage before it
    rise: int  # the room that it needed
    kept: int


@dataclass(frozen=True)
class Disk:
    device: str
    available: int  # to a user other than root
    capacity: int
    threshold: float  # Ray's; 1 where Ray has no directory
    paths: tuple[tuple[str, str], ...]  # (path, purpose)
    bursts: tuple[Burst, ...] = ()  # those that ended since the readings before, and one under way
    has_failed: bool = False  # A write has just failed for lack of space, and it was here.

    @property
    def is_rays(self) -> bool:
        return any(purpose != OUTPUT for _, purpose in self.paths)


class KilledWorker(NamedTuple):
    """As Ray's own message has it. A worker can grow and be killed between two sweeps."""

    pid: int
    task: str
    memory: int


@dataclass(frozen=True)
class EventReading:
    event: str
    count: int
    scope: str | None = None  # None for a file from the config
    ray_session: str = ""
    worker: Worker | None = None  # whose log it was in
    file_group: str = ""  # the group of a file from the config
    node_id: str = ""
    pids: tuple[int, ...] = ()  # victims, as Ray prints them
    values: Mapping[str, float] = field(default_factory=dict)
    killed: tuple[KilledWorker, ...] = ()


class CallReading(NamedTuple):
    """As `Call` and `Change` in the snapshot, before its process has labels."""

    process: ProcessKey
    method: str
    began: float
    ended: float | None
    level: int
    rise: int
    kept: int
    joint_rise: int
    calls: int = 1
    is_first: bool = False
    overlaps: tuple[str, ...] = ()
    rank: str = ""


@dataclass(frozen=True)
class Collector:
    name: str
    success: bool
    duration: float
    last_success: float | None


@dataclass(frozen=True)
class JobReading:
    program: str
    memory_limit: int | None
    processes: Set[ProcessKey]
    drivers: Sequence[Worker] = ()
    sessions: Set[str] = frozenset()  # the Ray sessions that it has joined
    # By how much a process exceeded its present size since the readings before.
    spikes: Mapping[ProcessKey, int] = field(default_factory=dict)
    ray_jobs: Set[str] = frozenset()  # Ray's ids of it, wherever its drivers run


@dataclass(frozen=True)
class Readings:
    time: float
    uptime: float  # seconds since boot; unlike `time`, it never jumps
    boot_time: float
    hostname: str = ""
    processes: Mapping[int, Process] = field(default_factory=dict)
    details: Mapping[ProcessKey, Details] = field(default_factory=dict)
    segments: Mapping[ProcessKey, Segments] = field(default_factory=dict)
    # By fork, how much of its anonymous memory spot checks found in an older relative too.
    overlaps: Mapping[ProcessKey, int] = field(default_factory=dict)
    workers: Mapping[ProcessKey, Worker] = field(default_factory=dict)
    raylets: Sequence[RayletReading] = ()
    scopes: Sequence[ScopeReading] = ()
    gpus: Sequence[GpuReading] = ()
    gpu_processes: Sequence[GpuProcess] = ()  # those with the agent
    disks: Sequence[Disk] = ()
    events: Sequence[EventReading] = ()  # those since the readings before
    log_file_groups: Sequence[str] = ()
    log_lag_bytes: int = 0
    log_read_bytes: int = 0
    collectors: Sequence[Collector] = ()
    blind_spots: Sequence[BlindSpot] = ()
    job: JobReading | None = None  # only under `run`
    calls: Sequence[CallReading] = ()  # running, cut short, or ended since the readings before


def is_under(path: str, ancestor: str) -> bool:
    """Whether a file's or cgroup's path lies in another. One out of sight reads `/../NAME`."""
    if not path.startswith(ancestor):
        return False
    rest = path[len(ancestor.rstrip("/\\")) :]
    return (rest == "" or rest[0] in "/\\") and not rest.startswith("/..")


def is_system_slice(cgroup: str) -> bool:
    """Whether it is the cgroup in which resource isolation keeps Ray's own processes."""
    return cgroup.endswith("/system/leaf")
