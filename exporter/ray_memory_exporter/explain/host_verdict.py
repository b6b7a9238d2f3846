"""Explains a log that shows a lack of host memory."""

import re

from ray_memory_exporter.deaths import memory_verdict
from ray_memory_exporter.deaths.death import SAVING, SETTING_UP, MemoryUse
from ray_memory_exporter.deaths.verdict import Fact, Verdict, several, who
from ray_memory_exporter.explain import meanings
from ray_memory_exporter.explain.done import RUN
from ray_memory_exporter.explain.evidence import Evidence, first
from ray_memory_exporter.explain.holders import usage_of
from ray_memory_exporter.explain.judge import LoggedDeath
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
    verdict = meanings.tell(death)
    if usage:
        headline = _usage_headline(numbers, usage.sighting.words.get("node"))
        verdict = Verdict(death, headline, usage, advice=list(meanings.WITHOUT_RAYS_TABLE))
    memory = death.memory
    assert memory
    verdict.facts = memory_verdict.holders(memory) or [("Held by", "The log does not say.")]
    if numbers.get("store_bytes", 0) >= _LEAST_STORE and memory.shape != "store":
        label, held = verdict.facts[0]
        verdict.facts[0] = label, f"{held} The object store held {size(numbers['store_bytes'])}."
    verdict.facts += _killed(death, memory)
    if death.retried:
        verdict.facts.append(("Note", "Ray will retry the task."))
    of_the_job = (*death.victims, death.raiser, None if usage else death.culprit)
    by_sizes = memory_verdict.advice(memory, [each.pid for each in of_the_job if each])
    has_whole_table = memory.shape not in ("partial", "unknown")
    verdict.advice = by_sizes if has_whole_table else verdict.advice + by_sizes
    if death.method and memory.shape != "store":
        verdict.facts.insert(1, ("In call", f"The memory ran out during {death.method}."))
        if re.search(f"{SAVING}|{SETTING_UP}", death.method):  # Their names say what they take.
            general = verdict.advice[:1] if memory.shape == "even" else []
            verdict.advice = [memory_verdict.advice_on_call(death.method), *general]
    if not re.search(SAVING, death.method or "") and (saving := during_a_save(death, evidence)):
        verdict.facts += saving
        verdict.advice.insert(0, memory_verdict.advice_on_call("save"))
    kill = first(shown, "kernel_kill")
    if kill and (n := kill.sighting.numbers).get("shared_bytes", 0) > n["bytes"]:
        shared = f"{size(n['shared_bytes'])} of the killed process's size was shared memory"
        verdict.facts.append(("Note", f"{shared}: Ray's object store, /dev/shm or pinned buffers."))
        verdict.advice.insert(0, "Lower object_store_memory, or offload less from the GPUs.")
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
    share = f" ({numbers.get('used_ratio', used / total):.1%})" if total else ""
    threshold = numbers.get("threshold_ratio")
    return (
        f"Host memory ran out{f' on {node}' if node else ''}: {size(used)} of {size(total)} in use"
        f"{share}, over Ray's threshold{f' of {threshold * 100:.3g}%' if threshold else ''}."
    )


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
    return [("Killed", text)]
