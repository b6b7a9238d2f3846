"""The run's report as it is stored. Sizes are bytes, and times are seconds since 1970."""

from dataclasses import dataclass, field
from typing import Literal

VERSION = 1  # A field may be added, with a default. Any other change is a new version.
LEAST_WORK_SECONDS = 90.0  # In a shorter run, loading cannot be told from leaking.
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

    @property
    def any_growth(self) -> float:
        return max(self.growth_bytes_per_second, self.peak_growth_bytes_per_second)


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


@dataclass
class Request:
    memory_bytes: int
    reasons: list[str]


@dataclass
class Gate:
    max_growth_bytes_per_second: float
    outcome: Literal["passed", "growing", "too_short"]  # The last is any lack of evidence.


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
    peak_bytes: int = 0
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
        groups = (g for g in self.groups if g.any_growth > g.growth_bytes_per_second)
        return max((g for g in groups if not g.is_buffer), key=lambda g: g.any_growth, default=None)

    def rising_method(self, group: str) -> MethodReport | None:
        own = (each for each in self.methods if each.group == group and each.growth_bytes_per_call)
        return max(own, key=lambda each: each.growth_bytes_per_second, default=None)

    def doubtful(self, max_growth: float) -> GroupReport | None:
        """Returns a group that may be growing faster than `max_growth`, if there is one."""
        groups = (each for each in self.groups if not each.is_buffer)
        return next((g for g in groups if g.possible_growth_bytes_per_second > max_growth), None)

    def judge(self, max_growth: float) -> Gate:
        """With no evidence there is no pass."""
        if self.is_too_short:
            return Gate(max_growth, "too_short")
        if any(each and each.any_growth > max_growth for each in (self.fastest, self.rising)):
            return Gate(max_growth, "growing")
        is_unsure = self.workers_unseen or self.doubtful(max_growth)
        return Gate(max_growth, "too_short" if is_unsure else "passed")
