"""The run's report as it is stored. Sizes are bytes, and times are seconds since 1970."""

from dataclasses import dataclass, field
from typing import Literal

VERSION = 1  # A field may be added, with a default. Any other change is a new version.
LEAST_WORK_SECONDS = 90.0  # In a shorter run, loading cannot be told from leaking.
LEAST_RISE = 1 << 20  # A method's smaller rise is not shown.
LEAST_UNSEEN_PEAK = 64 << 20  # The kernel's record of a smaller one may be all mapped files.


@dataclass
class GroupReport:
    group: str
    peak_bytes: int  # of all its processes together
    growth_bytes_per_second: float  # before the job began to end; 0 unless it was steady
    role: str = "other"
    processes: int = 0  # the most at once
    gpu_peak_bytes: int = 0
    token_overflows: int = 0
    # How fast it may be growing, where it rose in too few steps to tell.
    possible_growth_bytes_per_second: float = 0.0
    is_buffer: bool = False  # The user said that it fills a buffer, and it has not outgrown that.
    buffer_bytes: int | None = None  # the size that the user gave
    # Of its peaks, where they rise over a floor that stays put.
    peak_growth_bytes_per_second: float = 0.0
    # On several nodes, sizes and counts are sums, and a growth is that of the fastest node.
    nodes: int = 1
    fastest_node: str = ""

    @property
    def any_growth(self) -> float:
        return max(self.growth_bytes_per_second, self.peak_growth_bytes_per_second)

    @property
    def peaks_rise(self) -> bool:
        """Whether its peaks rise faster than its floor."""
        return self.any_growth > self.growth_bytes_per_second


@dataclass
class MethodReport:
    group: str
    method: str
    calls: int = 0
    # The most that one call added to its process. None is not measured.
    rise_bytes: int | None = None
    gpu_rise_bytes: int | None = None
    is_task: bool = False
    # The rest is for a phase, a method that takes memory for a while, as it stood at the end.
    phase_bytes: int | None = None  # what its processes add together on the host
    phase_processes: int = 1
    growth_bytes_per_call: int = 0  # of `phase_bytes`
    gpu_growth_bytes_per_call: int = 0  # of one process
    period_seconds: float | None = None
    next_peak_bytes: int | None = None  # of the whole job, had the method been called once more

    @property
    def largest_rise(self) -> int:
        return max(self.rise_bytes or 0, self.gpu_rise_bytes or 0)

    @property
    def growth_of_one(self) -> int:
        """One process's share of the growth, to be set beside `rise_bytes`."""
        return self.growth_bytes_per_call // max(1, self.phase_processes)

    @property
    def growth_bytes_per_second(self) -> float:
        return self.growth_bytes_per_call / self.period_seconds if self.period_seconds else 0.0

    @property
    def name(self) -> str:
        return self.method if self.is_task else f"{self.group}.{self.method}"


@dataclass
class GpuReport:
    gpu: str
    model: str
    peak_bytes: int  # of the whole device
    capacity_bytes: int
    # From PyTorch's allocator in the job's processes. None without the agent.
    allocated_peak_bytes: int | None = None  # of their tensors
    reserved_peak_bytes: int | None = None  # with the cache
    allocation_retries: int | None = None
    headroom_bytes: int | None = None  # the least that it had
    hostname: str = ""  # only where the job had several nodes


@dataclass
class Said:
    """A notice. The guard's acts and captures are notices too."""

    time: float
    kind: str
    text: str
    details: list[str] = field(default_factory=list)
    state: str = "event"
    group: str | None = None
    pid: int | None = None
    hostname: str = ""
    also_on: list[str] = field(default_factory=list)  # other nodes, of which it was not said again


@dataclass
class Request:
    memory_bytes: int
    reasons: list[str]
    kind: str = ""  # of the nodes that it is for, where the job had several
    nodes: int = 1


@dataclass
class Gate:
    max_growth_bytes_per_second: float
    outcome: Literal["passed", "growing", "too_short"]  # The last is any lack of evidence.


@dataclass
class Layer:
    """A class, or with no `group`: what is outside the job, PyTorch's cache, or the `rest`."""

    group: str
    role: str
    bytes: list[int]


@dataclass
class Mark:
    time: float
    kind: str  # of a notice


@dataclass
class Curve:
    """Each time has one value in each list. Of several readings, the highest was kept."""

    gpu: str | None  # None is the host's memory
    limit_bytes: int  # the kill threshold, or the size of the GPU
    times: list[float]
    used_bytes: list[int]  # of that limit, by the job and by all else
    layers: list[Layer] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)


@dataclass
class NodeReport:
    node_id: str  # Ray's; empty where no Ray ran
    hostname: str
    peak_bytes: int | None  # of the job's processes there. None is not measured.
    state: Literal["watched", "dead", "unwatched"] = "watched"
    note: str = ""  # why it is dead or was not watched
    is_head: bool = False
    is_container: bool = False  # Its limit is a cgroup's, as of a pod or a Slurm job.
    limit_bytes: int | None = None
    kill_bytes: int | None = None  # the level at which Ray kills
    used_peak_bytes: int | None = None  # of that limit, by the job and by all else
    ray_bytes: int = 0  # the most that Ray and its store held, where the job did not start them
    gpus: int = 0
    curves: list[Curve] = field(default_factory=list)

    @property
    def long_name(self) -> str:
        """For nodes that share a host name."""
        return f"{self.hostname}/{self.node_id[:8]}".lstrip("/")

    @property
    def fullness(self) -> float:
        return (self.used_peak_bytes or 0) / self.kill_bytes if self.kill_bytes else 0.0


@dataclass
class Outlier:
    """An actor that holds much more than the others of its class."""

    group: str
    rank: str  # empty if it has none
    pid: int
    hostname: str
    is_on_gpu: bool
    bytes: int
    peer_bytes: int  # their median
    peers: int


@dataclass
class Report:
    version: int
    groups: list[GroupReport]  # largest first
    program: str = ""  # Its arguments can hold secrets, and are not kept.
    hostname: str = ""
    started: float = 0.0
    ended: float = 0.0
    exit_status: int | None = None  # negative for a signal; null if its end was not seen
    work_seconds: float = 0.0  # how long its workers ran, or the program if it had none here
    memory_limit_bytes: int | None = None
    peak_bytes: int = 0  # On several nodes, this and the next three are sums of their peaks.
    object_store_peak_bytes: int = 0
    object_store_capacity_bytes: int = 0
    spill_peak_bytes: int = 0
    gpus: list[GpuReport] = field(default_factory=list)
    events: dict[str, int] = field(default_factory=dict)  # kills, crashes and overflows
    caveats: list[str] = field(default_factory=list)  # what these figures leave out
    notices: list[Said] = field(default_factory=list)
    verdict: str | None = None
    incident: str | None = None  # its file
    request: Request | None = None
    gate: Gate | None = None
    workers_unseen: bool = False  # Its work ran where it could not be measured.
    methods: list[MethodReport] = field(default_factory=list)  # largest rise first
    nodes: list[NodeReport] = field(default_factory=list)  # those that matter most first
    requests: list[Request] = field(default_factory=list)  # by kind of node; `request` is the first
    outliers: list[Outlier] = field(default_factory=list)

    def name_of(self, node: NodeReport) -> str:
        is_unique = node.hostname and sum(n.hostname == node.hostname for n in self.nodes) == 1
        return node.hostname if is_unique else node.long_name

    @property
    def unwatched(self) -> list[NodeReport]:
        return [each for each in self.nodes if each.state == "unwatched"]

    @property
    def is_on_a_cluster(self) -> bool:
        """Whether its figures are of other machines than the one on which `run` was started."""
        return len(self.nodes) > 1 or any(each.hostname != self.hostname for each in self.nodes)

    @property
    def is_too_short(self) -> bool:
        return self.work_seconds < LEAST_WORK_SECONDS

    @property
    def has_workers(self) -> bool:
        return any(each.role in ("actor", "task") for each in self.groups)

    @property
    def leaking(self) -> list[GroupReport]:
        """The groups that were still growing, and are not buffers."""
        return [g for g in self.groups if g.growth_bytes_per_second > 0 and not g.is_buffer]

    @property
    def fastest(self) -> GroupReport | None:
        return max(self.leaking, key=lambda each: each.growth_bytes_per_second, default=None)

    @property
    def rising(self) -> GroupReport | None:
        """The group whose peaks rose fastest, if it is no buffer and they outran its floor."""
        groups = (each for each in self.groups if each.peaks_rise and not each.is_buffer)
        return max(groups, key=lambda each: each.any_growth, default=None)

    @property
    def grower(self) -> GroupReport | None:
        """The group whose floor or peaks grew fastest, if it is no buffer."""
        groups = (each for each in self.groups if each.any_growth > 0 and not each.is_buffer)
        return max(groups, key=lambda each: each.any_growth, default=None)

    def what_grew(self, group: GroupReport) -> str:
        """Returns the name of the method whose peaks rose, or else that of the group."""
        own = (m for m in self.methods if m.group == group.group and m.growth_bytes_per_call)
        method = max(own, key=lambda each: each.growth_bytes_per_second, default=None)
        return method.name if method and group.peaks_rise else group.group

    def doubtful(self, max_growth: float) -> GroupReport | None:
        """Returns a group that may be growing faster than `max_growth`, if there is one."""
        groups = (each for each in self.groups if not each.is_buffer)
        return next((g for g in groups if g.possible_growth_bytes_per_second > max_growth), None)

    def judge(self, max_growth: float) -> Gate:
        """Returns the outcome of --max-growth. With no evidence there is no pass."""
        if self.is_too_short:
            return Gate(max_growth, "too_short")
        if self.grower and self.grower.any_growth > max_growth:
            return Gate(max_growth, "growing")
        is_unsure = self.workers_unseen or self.unwatched or self.doubtful(max_growth)
        return Gate(max_growth, "too_short" if is_unsure else "passed")
