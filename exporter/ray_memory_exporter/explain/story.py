"""What the explanation of one cause consists of, and the phrases that all of them share."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ray_memory_exporter.explain.decision import Decision
from ray_memory_exporter.explain.evidence import Finding
from ray_memory_exporter.explain.verdict import Fact, several, who


@dataclass
class Story:
    headline: str
    shown_by: Finding | None = None
    facts: list[Fact] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)


def first(findings: Iterable[Finding], *names: str) -> Finding | None:
    """The earliest finding of the first of these signatures that has one."""
    earliest: dict[str, Finding] = {}
    for finding in findings:
        earliest.setdefault(finding.name, finding)
    return next((earliest[name] for name in names if name in earliest), None)


def whereabouts(decision: Decision) -> list[Fact]:
    """Where an error was raised, and which processes died of it."""
    facts = [("Raised in", who(decision.raiser) + ".")] if decision.raiser else []
    return facts + ([("Died", several(decision.ended) + ".")] if decision.ended else [])
