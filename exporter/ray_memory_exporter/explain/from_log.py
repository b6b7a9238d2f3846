"""The verdict on a log."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ray_memory_exporter.explain import (
    death_stories,
    gpu_story,
    host_story,
    limit_stories,
    resource_stories,
)
from ray_memory_exporter.explain.decision import Decision, decide
from ray_memory_exporter.explain.evidence import Evidence, Finding
from ray_memory_exporter.explain.inputs import Log
from ray_memory_exporter.explain.story import Story, first
from ray_memory_exporter.explain.verdict import Fact, Verdict
from ray_memory_exporter.text import size

_STORIES: dict[str, Callable[[Decision, Evidence], Story]] = {
    "host_memory": host_story.tell,
    "gpu_memory": gpu_story.tell,
    "token_overflow": resource_stories.tokens,
    "object_store": resource_stories.object_store,
    "disk": resource_stories.disk,
    "shared_memory": resource_stories.shared_memory,
    "commit_limit": resource_stories.commit_limit,
    "thread_limit": limit_stories.threads,
    "file_limit": limit_stories.files,
    "time_limit": limit_stories.time,
    "worker_died": death_stories.worker,
    "node_died": death_stories.node,
    "none": death_stories.nothing,
}
_FAILURES = {
    "host_memory": "Host memory ran out",
    "gpu_memory": "A GPU allocation failed",
    "object_store": "The object store was full",
    "disk": "A write failed on a full disk",
    "shared_memory": "/dev/shm was full",
    "commit_limit": "Windows reached its commit limit",
    "thread_limit": "A thread or a process could not be started",
    "file_limit": "The limit on open files was reached",
    "time_limit": "A job reached its time limit",
}
_WARNINGS = {
    "ray_over_threshold": "Host memory went over Ray's threshold, with no kill logged",
    "allocator_retry": "A GPU allocation failed, and the allocator tried again",
    "kv_cache_pressure": "The engine's KV cache filled up, which slows generation",
    "store_not_in_shm": "/dev/shm is too small, so the object store is on disk, which is slow",
    "store_fallback": "The object store was full and overflowed to disk",
    "store_full_on_full_disk": "The object store was full",
}
# No library wraps a lack of resources in one of these.
_BUG = re.compile(
    r"(?:Key|Index|Name|Type|Attribute|UnboundLocal|ZeroDivision|ModuleNotFound|Syntax)Error:"
)


class Ending(NamedTuple):
    verdict: Verdict
    has_bug: bool  # Its last exception is a plain mistake in the code.


def judge_output(output: bytes) -> Ending:
    """For the output of a job that has just failed. What it survived is not its cause."""
    evidence = Evidence()
    evidence.read(Log("", iter([output])))
    decision, last = decide(evidence), evidence.last_exception
    has_bug = bool(last and _BUG.match(last[1]))
    if decision.outlived or (has_bug and decision.cause == "token_overflow"):
        decision = Decision()
    return Ending(_verdict(decision, evidence), has_bug)


def judge(evidence: Evidence) -> Verdict:
    return _verdict(decide(evidence), evidence)


def _verdict(decision: Decision, evidence: Evidence) -> Verdict:
    story = _STORIES[decision.cause](decision, evidence)
    result: list[Fact] = []
    if story.shown_by:
        result.append(("Shown by", f"{story.shown_by.place}: {story.shown_by.sighting.excerpt}"))
    result += story.facts
    if decision.outlived:
        result.append(("Note", "Training went on after this: later steps are in the log."))
        result += death_stories.last_exception(evidence)
    findings = evidence.findings()
    for cause in decision.also:
        of_cause = [f for f in findings if f.cause == cause and f.sighting.level != "clue"]
        if {f.name for f in of_cause} != {"store_full_on_full_disk"}:  # which the headline says
            result.append(_also(of_cause, decision, evidence))
    culprit = decision.table.rows[0] if decision.table else None
    return Verdict(
        decision.cause,
        story.headline,
        result,
        story.advice,
        culprit,
        decision.victims,
        decision.also,
    )


def _also(findings: list[Finding], decision: Decision, evidence: Evidence) -> Fact:
    failures = [f for f in findings if f.sighting.level != "warning"]
    finding = (failures or findings)[0]
    if finding.cause == "token_overflow":
        count = sum(evidence.counts[name] for name in {f.name for f in findings}) or len(findings)
        writers = sorted({f.writer.name for f in findings if f.writer and f.writer.name})
        text = f"{count:,} token overflow{'s' if count > 1 else ''}"
        text += f" in {', '.join(writers[:3])}{', ...' if writers[3:] else ''}" if writers else ""
    elif not failures and first(findings, "disk_warning"):
        state = resource_stories.disk_state([f for f in findings if f.name == "disk_warning"])
        text = f"{state} Spilling to it would fail"
    elif not failures and (spills := [f for f in findings if f.name == "spilling"]):
        spilled = max(f.sighting.numbers["spilled_bytes"] for f in spills)
        text = f"The object store filled up and spilled at least {size(spilled)} to disk"
    else:
        text = _WARNINGS.get(finding.name) or _FAILURES[finding.cause]
    since = "first at " if len(findings) > 1 else ""
    # A second failure that training did not outlive may have had its part in the end.
    harmless = all(evidence.outlived(f) for f in failures)
    if decision.cause == "disk" and finding.cause == "object_store":
        harmless = False
    return ("Not fatal" if harmless else "Also", f"{text} ({since}{finding.place}).")
