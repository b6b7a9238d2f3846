"""What a capture concludes. Its fields are those of `why --json`."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Kind = Literal[
    "retained", "garbage", "allocator", "native", "children", "loading", "peak", "none", "unknown"
]
Memory = Literal["host", "gpu", "object_store"]
NoAgentReason = Literal["not_installed", "left_out", "not_started", "no_answer"]
ENDED = "The process ended while it was watched."  # a note


@dataclass(frozen=True)
class Site:
    file: str
    line: int
    function: str
    grew_bytes: int
    callers: tuple[str, ...] = ()  # innermost first
    action: Literal["made", "kept"] = "made"  # "kept" where no line of the user's made it


@dataclass(frozen=True)
class HoldingObject:
    path: str
    type: str
    grew_bytes: int
    memory: Memory = "host"  # where most of that is
    entries: int | None = None  # of a container


@dataclass(frozen=True)
class Child:
    pid: int
    program: str
    grew_bytes: int


@dataclass(frozen=True)
class Finding:
    pid: int  # as Ray prints it
    group: str
    seconds: float
    grew_bytes: int
    kind: Kind
    memory: Memory = "host"
    sites: list[Site] = field(default_factory=list)
    holders: list[HoldingObject] = field(default_factory=list)
    children: list[Child] = field(default_factory=list)
    method: str | None = None  # during whose calls it grew
    first_call: str | None = None  # the method whose first call went on for most of the time
    phase: dict[str, Any] | None = None  # its largest, as the status report has it
    busy_lines: list[str] = field(default_factory=list)
    collected_bytes: int | None = None  # None if there was no collection
    trimmed_bytes: int | None = None
    has_agent: bool = True
    no_agent_reason: NoAgentReason | None = None
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
