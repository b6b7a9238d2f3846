"""Explains a lack of tokens, object store, disk, /dev/shm or Windows commit."""

import re

from ray_memory_exporter.explain.decision import Decision
from ray_memory_exporter.explain.evidence import Evidence, Finding
from ray_memory_exporter.explain.story import Story, first, whereabouts
from ray_memory_exporter.text import size

_MORE_DISK = (
    "Free space on that node, or spill to a larger disk (`ray start --object-spilling-directory`)."
    " Old logs under /tmp/ray fill it too."
)
_FEWER_OBJECTS = (
    "`ray memory` lists who holds objects: drop references you are done with, and keep fewer"
    " tasks in flight."
)


def tokens(decision: Decision, evidence: Evidence) -> Story:
    finding = next((f for f in decision.shown_by if "limit" in f.sighting.numbers), None)
    finding = finding or decision.shown_by[0]
    n = finding.sighting.numbers
    prompt, limit = n.get("prompt_tokens"), n.get("limit")
    count = n.get("tokens", None if prompt is None else prompt + n.get("new_tokens", 0))
    figures = f": the limit is {limit:,.0f} tokens" if limit is not None else ""
    if limit is not None and count is not None and count > limit:
        figures = f": {count:,.0f} tokens against a limit of {limit:,.0f}"
    story = Story(
        f"A sequence was too long for the model{figures}.", finding, whereabouts(decision)
    )
    each_turn = "Set max_tokens on every turn to what the prompt leaves of the context."
    if finding.name == "no_tokens_left":
        story.headline = "A prompt filled the whole context and left no tokens to generate."
        story.advice = ["End or trim an episode before its history reaches the context length."]
    elif finding.name == "token_budget":
        story.headline = f"A sequence was too long for verl's micro-batch{figures}."
        story.advice = [
            "Raise ppo_max_token_len_per_gpu and log_prob_max_token_len_per_gpu to at least the"
            " longest prompt plus response."
        ]
    elif prompt is not None and limit is not None and prompt < limit:
        story.headline = (
            f"A request was too long for the model{figures}. The prompt ({prompt:,.0f}) fits, but"
            " not with the reply that was asked for."
        )
        story.advice = [each_turn]
    else:
        story.advice = [
            "Drop long prompts (verl: data.filter_overlong_prompts=True), cap image sizes, or raise"
            " max_prompt_length and max_model_len.",
            f"In a multi-turn episode the history grows. {each_turn}",
        ]
    return story


def object_store(decision: Decision, evidence: Evidence) -> Story:
    finding = first(decision.shown_by, "store_full") or decision.shown_by[0]
    asked = finding.sighting.numbers.get("asked_bytes")
    figures = f": an object of {size(asked)} did not fit" if asked is not None else ""
    advice = [
        _FEWER_OBJECTS,
        "Split large objects, or raise object_store_memory. Check that the spill disk has room.",
    ]
    return Story(f"Ray's object store was full{figures}.", finding, whereabouts(decision), advice)


def disk(decision: Decision, evidence: Evidence) -> Story:
    finding = (
        first(decision.shown_by, "kubernetes_disk_eviction", "out_of_disk", "no_space")
        or decision.shown_by[0]
    )
    story = Story("A disk was full: a write failed.", finding, whereabouts(decision))
    story.advice = [
        "`df -h` and `df -i` on that node show which disk. Checkpoints, spilled objects and the"
        " logs under /tmp/ray are the usual causes."
    ]
    if finding.name == "kubernetes_disk_eviction":
        used = finding.sighting.numbers.get("used_bytes")
        using = f", which was using {size(used)}" if used is not None else ""
        story.headline = f"Disk space ran out, and Kubernetes evicted the pod{using}."
        story.advice = [
            "Request ephemeral-storage for the pod, or mount a volume for /tmp/ray, where Ray"
            " spills objects and writes logs."
        ]
    elif finding.name.startswith("out_of_disk") or finding.name == "fallback_failed":
        story.headline = "Disk space ran out: Ray's object store was full and could not spill."
        story.advice = [_MORE_DISK, _FEWER_OBJECTS]
    elif "quota" in finding.sighting.excerpt:
        story.headline = "A disk quota was reached: a write failed."
        story.advice = ["Delete old checkpoints, or write them where you have more quota."]
    if warnings := [f for f in evidence.findings() if f.name == "disk_warning"]:
        story.facts.insert(0, ("Disk", disk_state(warnings)))
    return story


def disk_state(warnings: list[Finding]) -> str:
    last = warnings[-1].sighting
    free, total = last.numbers["free_bytes"], last.numbers["total_bytes"]
    path = re.search(r"(?:^| )(/|/\S+|[A-Z]:\\\S*) $", last.before)
    where = re.sub(r"[/\\]session_\d.*", "", path[1]) if path else "The disk"
    same_file = [f for f in warnings if f.place.file == warnings[-1].place.file]
    same_disk = [f for f in same_file if f.sighting.numbers["total_bytes"] == total]
    lost = same_disk[0].sighting.numbers["free_bytes"] - free
    trend = ""
    if len(same_disk) > 1:
        trend = f", down by {size(lost)}" if lost > 0.02 * free else ", and not filling"
    share = f"{1 - free / total:.1%}" if total else "nearly"
    return f"{where} is {share} full, with {size(free)} of {size(total)} free{trend}."


def shared_memory(decision: Decision, evidence: Evidence) -> Story:
    with_size = (f for f in decision.shown_by if "asked_bytes" in f.sighting.numbers)
    finding = next(with_size, decision.shown_by[0])
    n = finding.sighting.numbers
    what = "a data loader could not get its share" if finding.name == "data_loader" else ""
    if finding.name == "store_larger_than_shm":
        what = f"the object store needs {size(n['asked_bytes'])} of its {size(n['total_bytes'])}"
    elif finding.name != "data_loader":
        what = f"NCCL could not get {size(n['asked_bytes']) if 'asked_bytes' in n else 'a segment'}"
    advice = [
        "Containers get 64 MiB by default. Give more: `docker run --shm-size=16g`, or in Kubernetes"
        " an emptyDir with `medium: Memory` at /dev/shm.",
        "If it is already large, see what fills it: `df -h /dev/shm`. Ray's object store is there.",
    ]
    headline = f"Shared memory (/dev/shm, not the disk) ran out: {what}."
    return Story(headline, finding, whereabouts(decision), advice)


def commit_limit(decision: Decision, evidence: Evidence) -> Story:
    story = Story(
        "Windows reached its commit limit (error 1455): RAM and the paging file were all promised.",
        decision.shown_by[0],
        [("Held by", "The log does not say."), *whereabouts(decision)],
        [
            "Enlarge the paging file or add RAM, or run fewer trials and workers at once.",
            'Watch "Committed" in Task Manager: it can be at its limit while RAM looks free.',
        ],
    )
    if first(decision.shown_by, "raylet_commit_limit"):
        story.facts.append(("Died", "The raylet. Dead actors and a dead node follow from that."))
    return story
