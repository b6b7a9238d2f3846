"""What a capture saw, before anything is concluded. Times are seconds since it began."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray_memory_exporter.why.agent_client import Relief
from ray_memory_exporter.why.finding import NoAgentReason

Samples = list[tuple[float, float]]
Answer = dict[str, Any]


class Frame(NamedTuple):
    file: str
    line: int
    function: str = ""
    qualified_name: str = ""


Stack = tuple[Frame, ...]
"""A line in the user's own code, and then its callers there."""


@dataclass
class ChildRecording:
    pid: int  # as Ray prints it
    program: str
    memory: Samples = field(default_factory=list)


@dataclass
class OutsideRecording:
    """From /proc, which needs no agent."""

    private: Samples = field(default_factory=list)
    shared: Samples = field(default_factory=list)  # without Ray's object store
    all_children: Samples = field(default_factory=list)
    child_count: Samples = field(default_factory=list)
    children: list[ChildRecording] = field(default_factory=list)
    gains_by_call: dict[str, int] = field(default_factory=dict)  # by `Class.method`
    busy_lines: list[Frame] = field(default_factory=list)  # from py-spy
    has_ended: bool = False


@dataclass
class InsideRecording:
    """The agent's answers. The first half is left quiet, and the second is traced."""

    measures: list[tuple[float, Answer]] = field(default_factory=list)
    walks: list[tuple[float, list[Answer]]] = field(default_factory=list)
    sites: list[tuple[float, dict[Stack, float]]] = field(default_factory=list)
    quiet_until: float = 0.0
    library_gains: dict[str, int] = field(default_factory=dict)  # in the quiet half, by variable
    stores: dict[str, Stack] = field(default_factory=dict)  # lines that add to each name
    is_traced_by_job: bool = False
    can_walk: bool = True  # not in a Python whose GIL the agent cannot keep
    relief: Relief | None = None
    after_relief: Answer = field(default_factory=dict)


@dataclass
class Recording:
    seconds: float
    outside: OutsideRecording
    inside: InsideRecording | None = None
    agent_problem: str = ""  # completes "The agent ..."
    no_agent_reason: NoAgentReason | None = None


def as_stack(frames: list[list[Any]]) -> Stack:
    return tuple(Frame(*frame) for frame in frames)
