"""Explains a log that shows a lack of host memory."""

import re

from ray_memory_exporter.deaths import memory_verdict
from ray_memory_exporter.deaths.death import SAVING, SETTING_UP, MemoryUse
from ray_memory_exporter.deaths.verdict import Fact, Verdict, several, who
from ray_memory_exporter.explain.done import RUN
from ray_memory_exporter.explain.evidence import Evidence, Finding, first
from ray_memory_exporter.explain.judge import LoggedDeath, usage_of
from ray_memory_exporter.explain.resource_verdicts import during_a_save
from ray_memory_exporter.support.text import size

_LEAST_STORE = 1 << 20  # A smaller one is not worth a sentence.
_WATCH = (
    f"One reading cannot tell growth from a peak, so run the job under {RUN}: it shows which"
    " process grows, and what each call adds."
)


def tell(death: LoggedDeath, evidence: Evidence) -> Verdict:
    shown = death.findings
    usage, numbers = usage_of(shown)
    outside = first(
        shown,
        *("kernel_kill", "kernel_killer", "kubernetes_oom", "kubernetes_memory_eviction"),
        *("slurm_oom", "slurm_oom_row", "scheduler_oom", "store_larger_than_ram"),
        *("allocation_failed", "memory_error"),
    )
    if usage:
        verdict = Verdict(death, _usage_headline(numbers, usage.sighting.words.get("node")), usage)
    elif outside:
        verdict = Verdict(death, _outside_headline(outside), outside)
    else:
        verdict = Verdict(
            death,
            "Host memory ran out and Ray's memory monitor stepped in. The node's figures are not"
            " in this log.",
            first(shown, "ray_kill_raised", "ray_kill_error", "ray_kill_summary") or shown[0],
        )
    memory = death.memory
    assert memory
    whole = memory.shape not in ("partial", "unknown")
    verdict.facts = memory_verdict.holders(memory) or [("Held by", "The log does not say.")]
    if numbers.get("store_bytes", 0) >= _LEAST_STORE and memory.shape != "store":
        label, held = verdict.facts[0]
        verdict.facts[0] = label, f"{held} The object store held {size(numbers['store_bytes'])}."
    verdict.facts += _killed(death, memory)
    of_the_job = (*death.victims, death.raiser, None if usage else death.culprit)
    verdict.advice = memory_verdict.advice(memory, [each.pid for each in of_the_job if each])
    if not whole and outside and not usage:
        verdict.advice.insert(0, _beyond_ray(outside))
    elif not whole:
        node = (usage or shown[0]).sighting.words.get("node", "the node that ran out")
        verdict.advice = [
            f"Read the whole kill message, with its table of top users, on {node}:"
            " `ray-memory-exporter explain /tmp/ray/session_latest`."
        ]
    if death.method and memory.shape != "store":
        verdict.facts.insert(1, ("In call", f"The memory ran out during {death.method}."))
        if re.search(f"{SAVING}|{SETTING_UP}", death.method):  # Their names say what they take.
            general = verdict.advice[:1] if memory.shape == "even" else []
            verdict.advice = [memory_verdict.advice_on_call(death.method), *general]
    if not re.search(SAVING, death.method or "") and (saving := during_a_save(death, evidence)):
        verdict.facts += saving
        verdict.advice.insert(0, memory_verdict.advice_on_call("save"))
    if death.other_nodes:
        verdict.facts.append(("Also", f"Ray later killed on {', '.join(death.other_nodes[:5])}."))
    if memory.shape != "store" and not first(shown, "store_larger_than_ram"):
        verdict.advice.append(_WATCH)
    if usage and usage.name != "ray_legacy_monitor":
        threshold = numbers.get("threshold_ratio", 0.95)
        place = 0 if memory_verdict.is_set_low(threshold) else len(verdict.advice)
        about = memory_verdict.about_threshold(threshold, numbers["total_bytes"])
        verdict.advice.insert(place, about)
    return verdict


def _usage_headline(numbers: dict[str, float], node: str | None) -> str:
    used, total = numbers["used_bytes"], numbers["total_bytes"]
    share = f" ({used / total:.1%})" if total else ""
    threshold = numbers.get("threshold_ratio")
    return (
        f"Host memory ran out{f' on {node}' if node else ''}: {size(used)} of {size(total)} in use"
        f"{share}, over Ray's threshold{f' of {threshold * 100:.3g}%' if threshold else ''}."
    )


def _outside_headline(finding: Finding) -> str:
    numbers = finding.sighting.numbers
    if finding.name.startswith("kernel"):
        if "cgroup" in finding.sighting.before or "MEMCG" in finding.sighting.excerpt:
            return "Host memory ran out: a cgroup reached its limit, and the kernel killed in it."
        return "Host memory ran out, and the kernel's out-of-memory killer stepped in."
    if finding.name == "kubernetes_oom":
        words = finding.sighting.words
        container = f"the container {words.get('container', '')}".strip()
        limit = f", with a limit of {words['limit']}" if "limit" in words else ""
        return f"Host memory ran out: Kubernetes reports {container} as OOMKilled{limit}."
    if finding.name == "kubernetes_memory_eviction":
        using = f", using {size(numbers['used_bytes'])}" if "used_bytes" in numbers else ""
        return f"Host memory ran out on the node, and Kubernetes evicted the pod{using}."
    if finding.name.startswith("slurm_oom"):
        return "Host memory ran out: the job reached its Slurm memory limit and was killed."
    if finding.name == "scheduler_oom":
        return "Host memory ran out: the job reached its memory limit, and its scheduler killed it."
    if finding.name == "store_larger_than_ram":
        return "Ray could not start: host memory is too small for the object store that was set."
    asked = f" of {size(numbers['asked_bytes'])}" if "asked_bytes" in numbers else ""
    return f"Host memory ran out: an allocation{asked} failed."


def _killed(death: LoggedDeath, memory: MemoryUse) -> list[Fact]:
    rows = {row.pid: row for row in memory.users}
    if not death.ended:
        early = first(death.findings, "ray_kill_early")
        if early and (name := early.sighting.words.get("name", "").removesuffix(".__init__")):
            return [("Killed", f"{name}, for being the newest task. It may be a bystander.")]
        if death.raiser:
            note = ", the largest user" if death.raiser.pid == next(iter(rows), None) else ""
            return [("Raised in", f"{who(death.raiser)}{note}.")]
        return []
    if not any(finding.sighting.ended for finding in death.findings):
        return [("Died", f"{several(death.ended)}.")]
    victims = [rows.get(p.pid, p) if p.bytes is None else p for p in death.ended]
    text = f"{memory_verdict.killed(victims, memory)}."
    by_ray = any(finding.name.startswith("ray_") for finding in death.findings)
    spared_the_largest = next(iter(rows), None) not in {each.pid for each in victims}
    if by_ray and (not rows or (spared_the_largest and any(map(memory.is_bystander, victims)))):
        text += f" {memory_verdict.NEWEST_FIRST}"
    return [("Killed", text + (" Ray will retry the task." if death.retried else ""))]


def _beyond_ray(finding: Finding) -> str:
    if finding.name == "store_larger_than_ram":
        return "Lower object_store_memory (--object-store-memory), which is in bytes, or add RAM."
    if finding.name.startswith("slurm_oom"):
        return (
            "Ask Slurm for more (--mem), or use less. Ray may not see Slurm's limit, so it gives no"
            " warning. `dmesg -T` on the node names the process that was killed."
        )
    if finding.name == "kubernetes_oom":
        return (
            "Raise the container's memory limit, or use less; the object store counts towards it."
            " `dmesg -T` on the node names the process that was killed."
        )
    if finding.name == "kubernetes_memory_eviction":
        return "Set the pod's memory request equal to its limit, so that it is evicted last."
    if finding.name in ("allocation_failed", "memory_error"):
        return "Check that the size is what you meant; then shrink the batch, or add RAM."
    return "Give the job more memory, or find what the killed process keeps."
