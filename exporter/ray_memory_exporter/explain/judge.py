"""Decides the `Death` that a log shows: its cause, who held the memory and who was ended."""

import re
from collections.abc import Set
from dataclasses import dataclass, replace
from enum import IntEnum

from ray_memory_exporter.deaths import gpu
from ray_memory_exporter.deaths.death import Death, Party, method_in
from ray_memory_exporter.explain import holders
from ray_memory_exporter.explain.done import EXPANDABLE_SEGMENTS
from ray_memory_exporter.explain.evidence import Evidence, Finding, ended_in, first
from ray_memory_exporter.explain.sightings import CRASHES
from ray_memory_exporter.model.events import UNEXPLAINED, Cause

# Wordings that another failure brings about, or that say little: any other is the better cause.
_WEAK = ("no_space_elsewhere", "disk_quota", "fallback_failed", "allocation_failed", "memory_error")
_MEMORY = ("gpu_memory", "object_store", "shared_memory", "commit_limit")
_PEERS = ("collective_timeout", "peer_lost")  # what a rank says when another has gone
_ENGINE_FAILURES = ("engine_failed", "engine_timeout")
_SIGNALS = {
    "SIGSEGV": "SIGSEGV|Segmentation",
    "SIGBUS": "SIGBUS|Bus error",
    "SIGILL": "SIGILL|Illegal",
    "SIGFPE": "SIGFPE|Floating",
    "SIGTRAP": "SIGTRAP|trap",
}


class _Weight(IntEnum):
    """How well a failure explains the end of a run."""

    SURVIVED_DEATH = 0
    INCIDENTAL = 1
    WORKER_DEATH = 2
    NODE_DEATH = 3
    SURVIVED_KILL = 4
    WEAK_RESOURCE = 5
    TOKEN_OVERFLOW = 6
    RESOURCE = 7


@dataclass(frozen=True)
class LoggedDeath(Death):
    findings: tuple[Finding, ...] = ()  # those that show its cause
    ended: tuple[Party, ...] = ()  # killed or dead
    raiser: Party | None = None
    crash: Finding | None = None  # the first that is no echo of another process's end
    other_nodes: tuple[str, ...] = ()  # that ran out of memory later
    outlived: bool = False  # training went on after it
    retried: bool = False


def judge(evidence: Evidence, survived: Set[Cause] = frozenset()) -> LoggedDeath:
    """Returns the death. `survived` are causes that the job is known to have outlived."""
    findings = evidence.findings()
    problems = sorted({f.cause for f in findings if f.sighting.level != "clue"} - {*UNEXPLAINED})
    failures = [
        f
        for f in findings
        if f.sighting.level in ("kill", "error")
        # An actor or an engine that did not answer, in a run that went on, had not died.
        and not (f.cause in UNEXPLAINED and f.sighting.level == "error" and evidence.outlived(f))
    ]
    # When one rank fails, the others can hang for minutes before they die of it.
    if survived and not first(findings, "collective_timeout"):
        lines = [f.place.line for f in failures if f.cause in UNEXPLAINED]
        lines += [evidence.exceptions[-1].place.line] if evidence.exceptions else []
        last = max(lines, default=0)
        failures = [f for f in failures if f.cause not in survived or f.place.line >= last]
    if not failures:
        return LoggedDeath(also=tuple(problems))

    kills = [f.name for f in failures if f.name in ("ray_kill_retried", "ray_kill_raised")]
    retried = kills[-1:] == ["ray_kill_retried"]
    deaths = [f for f in failures if f.cause in UNEXPLAINED and not evidence.outlived(f)]
    crash = _first_crash(deaths, findings)
    decisive = _decisive(failures, deaths, crash, retried, evidence)
    cause, outlived = decisive.cause, evidence.outlived(decisive)
    of_cause, other_nodes = _on_the_first_node([f for f in failures if f.cause == cause])
    shown_by = [f for f in of_cause if evidence.outlived(f) == outlived] or [decisive]
    ended = ended_in(of_cause if cause == "host_memory" else shown_by) or ended_in(deaths)
    if cause == "worker_died" and crash and (crashed := crash.writer):
        ended = tuple(sorted(ended, key=lambda each: each.pid != crashed.pid))
    classes = evidence.actor_classes
    ended = tuple(replace(p, name=p.name or classes.get(p.pid or 0, "")) for p in ended)
    raiser = _raiser(sorted(shown_by, key=lambda f: f is not crash and f.name != "engine_failed"))
    if all(f.name == "engine_lost" for f in shown_by):  # Its caller wrote those.
        raiser = next((e.writer for e in evidence.own_exceptions()[::-1] if e.writer), raiser)
    memory = None
    if cause == "host_memory":
        host = _on_the_first_node([f for f in findings if f.cause == cause])[0]
        memory = holders.memory_use(holders.best_table(host), shown_by)
    culprit = memory.users[0] if memory and memory.users else None  # A log shows no growth.
    method = holders.method_of(memory, ended, raiser, shown_by) if memory else None
    if cause in _MEMORY and raiser:
        method = method_in(raiser.name)
    failed = None
    if error := holders.torch_error(shown_by, raiser):
        failed = holders.allocation_in(error, raiser, findings)
        failed.has_expandable_segments = EXPANDABLE_SEGMENTS in evidence.done
        culprit = gpu.neighbour(failed)
    return LoggedDeath(
        cause=cause,
        victims=ended or ([raiser] if raiser else []),
        culprit=culprit,
        memory=memory,
        method=method,
        allocation=failed,
        gpu_reason=gpu.reason(failed) if failed else None,
        findings=tuple(shown_by),
        ended=ended,
        raiser=raiser,
        crash=crash,
        other_nodes=other_nodes,
        also=tuple(problem for problem in problems if problem != cause),
        outlived=outlived,
        retried=retried and cause == "host_memory",
    )


def _decisive(
    failures: list[Finding],
    deaths: list[Finding],
    crash: Finding | None,
    retried: bool,
    evidence: Evidence,
) -> Finding:
    """Returns the failure that ended the run."""
    death_files = {death.place.file for death in deaths}
    # The lines on which a process that died gave a reason of its own.
    reasons = [f.place.line for f in deaths if f is crash or f.name in _ENGINE_FAILURES]
    if first(deaths, "engine_lost"):
        reasons = [each.place.line for each in evidence.own_exceptions()[-1:]]
    fatal = [f for f in failures if f.name == "ray_kill_raised" and not evidence.outlived(f)]
    first_death = min((f.order for f in (*deaths, *fatal)), default=0)

    def weight(finding: Finding) -> _Weight:
        if evidence.outlived(finding):
            if finding.cause in UNEXPLAINED:
                return _Weight.SURVIVED_DEATH
            return _Weight.SURVIVED_KILL if finding.sighting.level == "kill" else _Weight.INCIDENTAL
        if finding.cause == "worker_died":
            return _Weight.WORKER_DEATH
        if finding.cause == "node_died":
            # Workers die with their node, but a node that goes after a crash was only shut down.
            is_later = crash and crash.writer and crash.order < finding.order
            return _Weight.INCIDENTAL if is_later else _Weight.NODE_DEATH
        if finding.cause == "token_overflow":
            # Servers reject long prompts all day, so one does not explain a death elsewhere.
            is_elsewhere = death_files and finding.place.file not in death_files
            is_earlier = finding.place.line < min(reasons, default=0)
            return _Weight.INCIDENTAL if is_elsewhere or is_earlier else _Weight.TOKEN_OVERFLOW
        is_weak = finding.name in _WEAK or (retried and finding.cause == "host_memory")
        return _Weight.WEAK_RESOURCE if is_weak else _Weight.RESOURCE

    # Of equals, the first paste of a report is its subject. In it, the failure that led to the
    # first death is the cause, since the other nodes then fail in their own ways.
    return max(failures, key=lambda f: (weight(f), -f.place.part, f.order <= first_death, f.order))


def _first_crash(deaths: list[Finding], findings: list[Finding]) -> Finding | None:
    """Returns the first crash, but not the abort of a rank that had only lost its peers."""
    complaints = [f for f in findings if f.name in _PEERS]

    def is_echo(crash: Finding) -> bool:
        return signal_of(crash) == "SIGABRT" and any(
            each.place.line <= crash.place.line + 3  # C++ gives the reason on the next line.
            and (each.writer == crash.writer or not (each.writer and crash.sighting.last_words))
            for each in complaints
        )

    return next((f for f in deaths if f.name in CRASHES and not is_echo(f)), None)


def signal_of(crash: Finding) -> str:
    """Returns the signal by which a process ended itself. A failed check aborts."""
    said = crash.sighting.excerpt if crash.name != "failed_check" else ""
    return next((name for name, words in _SIGNALS.items() if re.search(words, said)), "SIGABRT")


def _on_the_first_node(findings: list[Finding]) -> tuple[list[Finding], tuple[str, ...]]:
    """Returns the messages of the node where Ray killed first, and the other nodes' names."""
    nodes: dict[str, None] = {}
    kept, node = [], None
    for finding in findings:
        if finding.name == "ray_usage" and (node := finding.sighting.words.get("node")):
            nodes.setdefault(node)
        if node in (None, next(iter(nodes), None)):
            kept.append(finding)
    return kept, tuple(nodes)[1:]


def _raiser(findings: list[Finding]) -> Party | None:
    """Returns the process that a RayTaskError names, or else the one in a line's prefix."""
    candidates = [f.sighting.raiser for f in findings] + [f.writer for f in findings]
    return next((process for process in candidates if process), None)
