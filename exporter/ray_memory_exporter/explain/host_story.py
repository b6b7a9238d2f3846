"""Explains a log that shows a lack of host memory."""

from ray_memory_exporter.explain import blame
from ray_memory_exporter.explain.decision import Decision
from ray_memory_exporter.explain.evidence import Evidence, Finding
from ray_memory_exporter.explain.story import Story, first
from ray_memory_exporter.explain.verdict import Fact, several, who
from ray_memory_exporter.text import size

_WATCH = (
    "One reading cannot tell growth from a peak. Run the job under `ray-memory-exporter run`: it"
    " shows which process grows, and how long is left."
)


def tell(decision: Decision, evidence: Evidence) -> Story:
    shown = decision.shown_by
    usage = first(shown, "ray_usage", "ray_legacy_monitor", "ray_kill_early", "ray_exact_usage")
    outside = first(
        shown,
        *("kernel_kill", "kernel_killer", "kubernetes_oom", "kubernetes_memory_eviction"),
        *("slurm_oom", "slurm_oom_row", "scheduler_oom", "store_larger_than_ram"),
        *("allocation_failed", "memory_error"),
    )
    numbers = usage.sighting.numbers if usage else {}
    if exact := first(shown, "ray_exact_usage"):
        numbers = exact.sighting.numbers | numbers
    if usage:
        story = Story(_usage_headline(numbers, usage.sighting.words.get("node")), usage)
    elif outside:
        story = Story(_outside_headline(outside), outside)
    else:
        story = Story(
            "Host memory ran out and Ray's memory monitor stepped in. The node's figures are not"
            " in this log.",
            first(shown, "ray_kill_raised", "ray_kill_error", "ray_kill_summary") or shown[0],
        )
    table = decision.table
    rows, whole = (table.rows, table.complete) if table else ((), False)
    blamed = blame.blame(rows, numbers.get("used_bytes"), whole=whole)
    ((label, held),) = blame.holders(blamed) or [("Held by", "The log does not say.")]
    if "store_bytes" in numbers:
        held += f" The object store held {size(numbers['store_bytes'])}."
    story.facts = [(label, held), *_killed(decision, blamed)]
    of_the_job = (*decision.victims, decision.raiser, None if usage else blamed.culprit)
    story.advice = blame.advice(blamed, [each.pid for each in of_the_job if each])
    if not whole and outside and not usage:
        story.advice.insert(0, _beyond_ray(outside))
    elif not whole:
        story.advice = [
            "Read the whole kill message, with its table of top users, on the node that ran out:"
            " `ray-memory-exporter explain /tmp/ray/session_latest`."
        ]
    if blamed.shape != "even" and not first(shown, "store_larger_than_ram"):
        story.advice.append(_WATCH)
    threshold = numbers.get("threshold_ratio", 0.95)
    if blame.is_set_low(threshold):
        story.advice.insert(0, blame.about_threshold(threshold))
    elif usage and usage.name != "ray_legacy_monitor":
        story.advice.append(blame.about_threshold(threshold))
    return story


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


def _killed(decision: Decision, blamed: blame.Blame) -> list[Fact]:
    rows = {row.pid: row for row in blamed.users}
    if not decision.ended:
        early = first(decision.shown_by, "ray_kill_early")
        if early and (name := early.sighting.words.get("name", "").removesuffix(".__init__")):
            return [("Killed", f"{name}, for being the newest task. It may be a bystander.")]
        if decision.raiser:
            note = ", the largest user" if decision.raiser.pid == next(iter(rows), None) else ""
            return [("Raised in", f"{who(decision.raiser)}{note}.")]
        return []
    if not any(finding.sighting.ended for finding in decision.shown_by):
        return [("Died", f"{several(decision.ended)}.")]
    victims = [rows.get(p.pid, p) if p.bytes is None else p for p in decision.ended]
    text = f"{blame.killed(victims, blamed)}."
    by_ray = any(finding.name.startswith("ray_") for finding in decision.shown_by)
    if by_ray and (not rows or any(map(blamed.is_bystander, victims))):
        text += f" {blame.NEWEST_FIRST}"
    return [("Killed", text + (" Ray will retry the task." if decision.retried else ""))]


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
