"""The verdict on a log."""

import re
import shlex
from collections.abc import Callable, Set

from ray_memory_exporter.deaths.ending import Ending, JobOutput
from ray_memory_exporter.deaths.verdict import MOST_NAMED, Fact, Verdict
from ray_memory_exporter.explain import (
    gpu_verdict,
    host_verdict,
    meanings,
    resource_verdicts,
    unexplained_verdicts,
)
from ray_memory_exporter.explain.evidence import Evidence, Finding, first
from ray_memory_exporter.explain.inputs import Log
from ray_memory_exporter.explain.judge import LoggedDeath, judge
from ray_memory_exporter.model.events import OF_A_WORKERS_DEATH, UNEXPLAINED, Cause
from ray_memory_exporter.support.text import OWN_LINE, size

# For any other cause, the meaning of its message is the whole verdict.
_TELLERS: dict[Cause, Callable[[LoggedDeath, Evidence], Verdict]] = {
    "host_memory": host_verdict.tell,
    "gpu_memory": gpu_verdict.tell,
    "token_overflow": resource_verdicts.tokens,
    "disk": resource_verdicts.disk,
    "commit_limit": resource_verdicts.commit_limit,
    "worker_died": unexplained_verdicts.worker,
    "node_died": unexplained_verdicts.node,
    "none": unexplained_verdicts.nothing,
}
_WARNINGS = {
    "ray_over_threshold": "Host memory went over Ray's threshold, with no kill logged",
    "allocator_retry": "A GPU allocation failed, and the allocator tried again",
    "kv_cache_pressure": "The engine's KV cache filled up, which slows generation",
    "store_not_in_shm": "/dev/shm is too small, so the object store is on disk, which is slow",
    "store_fallback": "The object store was full and overflowed to disk",
}
_NO_ROOM = 5 << 30  # With less free, an install or a checkpoint may well have failed.
_LAST_WORDS_LINES = 200  # A job that prints more after an exception has gone on from it.
# No library wraps a lack of resources in one of these.
_BUG = re.compile(
    r"(?:Key|Index|Name|Type|Attribute|UnboundLocal|ZeroDivision|ModuleNotFound|Syntax)Error:"
)
# A library may raise one of these for a worker's death, but then it shows Ray's error too.
_CHECK = re.compile(r"(?:Value|Assertion|NotImplemented|FileNotFound|FloatingPoint)Error\b")
_NEWS_OF_A_DEATH = re.compile(rb"(?:OutOfMemory|Died|RayActor|Unavailable|Crashed|ObjectLost)Error")


def read_output(output: bytes, survived: Set[Cause]) -> JobOutput:
    """Returns what the output of a job that has just failed shows, without what it survived."""
    evidence = Evidence()
    evidence.read(Log("", iter([output])))
    evidence.done.read(OWN_LINE.encode())  # The job ran under `run`, whose lines are left out.
    death = judge(evidence, survived)
    ends_in = _ending(death, evidence, output)
    if death.outlived or (ends_in == "bug" and death.cause == "token_overflow"):
        death = LoggedDeath()
    has_timed_out = bool(first(evidence.findings(), "collective_timeout"))
    return JobOutput(_verdict(death, evidence), ends_in, has_timed_out)


def _ending(death: LoggedDeath, evidence: Evidence, output: bytes) -> Ending:
    """Returns the kind of the exception with which the output ends."""
    last = evidence.exceptions[-1] if evidence.exceptions else None
    if last and _BUG.match(last.text):
        return "bug"
    if not last or output.count(b"\n") - last.place.line > _LAST_WORDS_LINES:
        return "other"
    if _NEWS_OF_A_DEATH.search(output):
        return "failure"
    if _CHECK.match(last.text):
        return "check"
    # Ray prints its notices of deaths into the output whether or not the job minds them.
    is_raised = {each.place for each in death.findings} & {e.place for e in evidence.exceptions}
    return "failure" if is_raised or death.cause not in OF_A_WORKERS_DEATH else "other"


def verdict_on(evidence: Evidence) -> Verdict:
    return _verdict(judge(evidence), evidence)


def _verdict(death: LoggedDeath, evidence: Evidence) -> Verdict:
    tell = _TELLERS.get(death.cause)
    verdict = tell(death, evidence) if tell else meanings.tell(death)
    if len(death.ended) > MOST_NAMED:
        verdict.facts.append(("Note", f"`explain --json` gives all {len(death.ended)} pids."))
    if death.outlived:
        verdict.facts.append(("Note", "Training went on after this: later steps are in the log."))
        verdict.facts += unexplained_verdicts.last_exception(evidence)
    findings = evidence.findings()
    for cause in death.also:
        of_cause = [f for f in findings if f.cause == cause and f.sighting.level != "clue"]
        if {f.name for f in of_cause} != {"store_full_on_full_disk"}:  # which the headline says
            verdict.facts.append(_also(of_cause, death, evidence))
    if death.cause in (*UNEXPLAINED, "none") and first(findings, "disk_warning"):
        verdict.advice.append(resource_verdicts.MOVE_RAYS_FOLDER)
    if death.cause == "time_limit":
        verdict.facts += unexplained_verdicts.notes(evidence, "unschedulable")
    verdict.advice = evidence.done.left_of(verdict.advice)
    if evidence.done.incident:
        command = f"ray-memory-exporter explain {shlex.quote(evidence.done.incident)}"
        verdict.advice.insert(0, f"See what `run` recorded at that moment: `{command}`.")
    return verdict


def _also(findings: list[Finding], death: LoggedDeath, evidence: Evidence) -> Fact:
    """Describes a second resource in trouble, and says whether the run outlived that."""
    failures = [f for f in findings if f.sighting.level != "warning"]
    finding = (failures or findings)[0]
    if finding.cause == "token_overflow":
        count = sum(evidence.counts[name] for name in {f.name for f in findings}) or len(findings)
        writers = sorted({f.writer.name for f in findings if f.writer and f.writer.name})
        text = f"{count:,} token overflow{'s' if count > 1 else ''}"
        text += f" in {', '.join(writers[:3])}{', ...' if writers[3:] else ''}" if writers else ""
    elif not failures and first(findings, "disk_warning"):
        state = resource_verdicts.disk_state([f for f in findings if f.name == "disk_warning"])
        text = f"{state} Spilling to it would fail"
    elif not failures and (spills := [f for f in findings if f.name == "spilling"]):
        spilled = max(f.sighting.numbers["spilled_bytes"] for f in spills)
        text = f"The object store filled up and spilled at least {size(spilled)} to disk"
    else:
        meaning = meanings.tell(LoggedDeath(finding.cause, findings=(finding,))).headline
        text = _WARNINGS.get(finding.name, meaning.removesuffix("."))
    since = "first at " if len(findings) > 1 else ""
    # A second failure that training did not outlive may have had its part in the end.
    # So may an error that was logged as a warning, if nothing else explains the death.
    if death.cause in UNEXPLAINED:
        failures = [f for f in findings if f.sighting.signature.level != "warning"]
    harmless = all(evidence.outlived(f) for f in failures)
    if death.cause == "disk" and finding.cause == "object_store":
        harmless = False
    elif finding.name == "disk_warning" and death.cause in (*UNEXPLAINED, "none"):
        is_full = findings[-1].sighting.numbers["free_bytes"] < _NO_ROOM
        harmless = not is_full or evidence.outlived(findings[-1])
    return ("Not fatal" if harmless else "Also", f"{text} ({since}{finding.place}).")
