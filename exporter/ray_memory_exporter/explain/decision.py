"""Decides, from the evidence, what ended the run, who held the memory and who was ended."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ray_memory_exporter.explain.evidence import DEATHS, Evidence, Finding
from ray_memory_exporter.explain.tables import Table, largest_first
from ray_memory_exporter.explain.verdict import Party

# Wordings that another failure brings about, or that say little: any other is the better cause.
_WEAK = ("no_space_elsewhere", "fallback_failed", "allocation_failed", "memory_error")


@dataclass(frozen=True)
class Decision:
    cause: str = "none"
    shown_by: tuple[Finding, ...] = ()
    table: Table | None = None
    ended: tuple[Party, ...] = ()  # killed or dead
    raiser: Party | None = None
    also: tuple[str, ...] = ()
    outlived: bool = False  # training went on after it
    retried: bool = False

    @property
    def victims(self) -> tuple[Party, ...]:
        return self.ended or ((self.raiser,) if self.raiser else ())


def decide(evidence: Evidence) -> Decision:
    findings = evidence.findings()
    problems = sorted({f.cause for f in findings if f.sighting.level != "clue"} - set(DEATHS))
    failures = [f for f in findings if f.sighting.level in ("kill", "error")]
    if not failures:
        return Decision(also=tuple(problems))

    kills = [f.name for f in failures if f.name in ("ray_kill_retried", "ray_kill_raised")]
    retried = kills[-1:] == ["ray_kill_retried"]
    deaths = [f for f in failures if f.cause in DEATHS and not evidence.outlived(f)]
    death_files = {death.place.file for death in deaths}

    def weight(finding: Finding) -> int:
        if finding.cause in DEATHS:
            return 0 if evidence.outlived(finding) else 3 if finding.cause == "node_died" else 2
        if evidence.outlived(finding):
            return 4 if finding.sighting.level == "kill" else 1
        if finding.cause == "token_overflow":
            # Servers reject long prompts all day, so one does not explain a death elsewhere.
            return 1 if death_files and finding.place.file not in death_files else 6
        return 5 if finding.name in _WEAK or (retried and finding.cause == "host_memory") else 7

    # Of equals, the first paste of a report is its subject, and the last failure in it the end.
    decisive = max(failures, key=lambda f: (weight(f), -f.place.part, f.order))
    cause, outlived = decisive.cause, evidence.outlived(decisive)
    of_cause = [f for f in failures if f.cause == cause]
    shown_by = [f for f in of_cause if evidence.outlived(f) == outlived]
    ended = _ended(of_cause if cause == "host_memory" else shown_by) or _ended(deaths)
    classes = evidence.actor_classes
    return Decision(
        cause=cause,
        shown_by=tuple(shown_by),
        table=_holders(findings) if cause == "host_memory" else None,
        ended=tuple(replace(p, name=p.name or classes.get(p.pid or 0, "")) for p in ended),
        raiser=_raiser(shown_by),
        also=tuple(problem for problem in problems if problem != cause),
        outlived=outlived,
        retried=retried and cause == "host_memory",
    )


def _holders(findings: list[Finding]) -> Table | None:
    """The table that names the largest user. The kernel's kill line is a table of one."""
    host = [f for f in findings if f.cause == "host_memory"]
    tables = [f.sighting.table for f in host if f.sighting.table]
    by_kernel = _ended(f for f in host if f.name == "kernel_kill")
    if killed := largest_first(list(by_kernel), complete=False):
        tables.append(killed)
    used = max((f.sighting.numbers.get("used_bytes", 0) for f in host), default=0)
    # No other process can be larger than one that holds over half, table or no table.
    tables += [Table((victim,)) for victim in _ended(host) if victim.held > used / 2 > 0]
    if not tables:
        return None
    largest = max((table.rows[0] for table in tables), key=lambda row: row.bytes or 0)
    naming_it = [table for table in tables if table.rows[0].pid == largest.pid]
    # The first of them, so that the sizes are those at the first kill.
    return next((table for table in naming_it if table.complete), naming_it[0])


def _ended(findings: Iterable[Finding]) -> tuple[Party, ...]:
    """Each process once, in order, with whatever its several mentions tell."""
    processes: dict[int | None, Party] = {}
    for finding in findings:
        for process in finding.sighting.ended:
            known = processes.get(process.pid, process)
            size = process.bytes if known.bytes is None else known.bytes
            processes[process.pid] = Party(process.pid, known.name or process.name, size)
    return tuple(processes.values())


def _raiser(findings: list[Finding]) -> Party | None:
    candidates = [f.sighting.raiser for f in findings] + [f.writer for f in findings]
    return next((process for process in candidates if process), None)
