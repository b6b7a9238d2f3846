"""What the explanation of one cause consists of, and the phrases that all of them share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ray_memory_exporter.explain.evidence import Finding
from ray_memory_exporter.explain.tables import Process
from ray_memory_exporter.explain.verdict import Verdict
from ray_memory_exporter.text import size

_LONGEST_NAME = 60


@dataclass
class Story:
    headline: str
    shown_by: Finding | None = None
    facts: list[tuple[str, str]] = field(default_factory=list)  # label and text
    advice: list[str] = field(default_factory=list)


def first(findings: Iterable[Finding], *names: str) -> Finding | None:
    """The earliest finding of the first of these signatures that has one."""
    earliest: dict[str, Finding] = {}
    for finding in findings:
        earliest.setdefault(finding.name, finding)
    return next((earliest[name] for name in names if name in earliest), None)


def who(process: Process) -> str:
    """`GenServer (pid 7, 1.50 GiB)`, or as much of that as is known."""
    name = process.name.removeprefix("ray::").removesuffix(".__init__")
    if name.startswith("/"):
        program, space, arguments = name.partition(" ")
        name = program.rpartition("/")[2] + space + arguments
    if len(name) > _LONGEST_NAME:
        name = name[: _LONGEST_NAME - 3] + "..."
    held = "" if process.bytes is None else size(process.bytes)
    if not name:
        return f"pid {process.pid} ({held})" if held else f"pid {process.pid}"
    return f"{name} (pid {process.pid}, {held})" if held else f"{name} (pid {process.pid})"


def several(processes: Sequence[Process], most: int = 3) -> str:
    names = [who(process) for process in processes[:most]]
    if len(processes) > most:
        names.append(f"{len(processes) - most} more")
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)


def whereabouts(verdict: Verdict) -> list[tuple[str, str]]:
    """Where an error was raised, and which processes died of it."""
    facts = [("Raised in", who(verdict.raiser) + ".")] if verdict.raiser else []
    return facts + ([("Died", several(verdict.ended) + ".")] if verdict.ended else [])
