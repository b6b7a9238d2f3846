"""The verdicts on a log that shows a limit other than host or GPU memory being reached."""

import re

from ray_memory_exporter.deaths.verdict import Fact, Verdict, several, who
from ray_memory_exporter.explain.evidence import Evidence, Finding, first
from ray_memory_exporter.explain.judge import LoggedDeath
from ray_memory_exporter.support.text import size

MOVE_RAYS_FOLDER = (
    "Free Ray's disk (old sessions in its folder can go), or move the folder to a larger one:"
    " `ray start --temp-dir`, or RAY_TMPDIR."
)
_MORE_DISK = (
    "Free space on that node, or spill to a larger disk (`ray start --object-spilling-directory`)."
    " Old sessions in Ray's folder fill it too, and `--temp-dir` moves that."
)
FEWER_OBJECTS = (
    "`ray memory` lists who holds objects: drop references you are done with, and keep fewer"
    " tasks in flight."
)
_REPORTED = ("actor_died", "actor_unavailable", "worker_lost")  # by the caller


def whereabouts(death: LoggedDeath) -> list[Fact]:
    """Says where an error was raised, and which processes died of it."""
    facts = [("Raised in", who(death.raiser) + ".")] if death.raiser else []
    return facts + ([("Died", several(death.ended) + ".")] if death.ended else [])


def during_a_save(death: LoggedDeath, evidence: Evidence) -> list[Fact]:
    """Returns a note on a save before the kill, or in the traceback that reports the death."""
    reports = [f for f in evidence.findings() if f.name in _REPORTED and not evidence.outlived(f)]
    saves = [finding.save for finding in (*death.findings, *reports) if finding.save]
    return [("Note", f"A checkpoint was being saved ({place}).") for place in saves[:1]]


def tokens(death: LoggedDeath, evidence: Evidence) -> Verdict:
    finding = next((f for f in death.findings if "limit" in f.sighting.numbers), None)
    finding = finding or death.findings[0]
    n = finding.sighting.numbers
    prompt, limit = n.get("prompt_tokens"), n.get("limit")
    count = n.get("tokens", None if prompt is None else prompt + n.get("new_tokens", 0))
    figures = f": the limit is {limit:,.0f} tokens" if limit is not None else ""
    if limit is not None and count is not None and count > limit:
        figures = f": {count:,.0f} tokens against a limit of {limit:,.0f}"
    verdict = Verdict(
        death, f"A sequence was too long for the model{figures}.", finding, whereabouts(death)
    )
    each_turn = "Set max_tokens on every turn to what the prompt leaves of the context."
    if finding.name == "no_tokens_left":
        verdict.headline = "A prompt filled the whole context and left no tokens to generate."
        verdict.advice = ["End or trim an episode before its history reaches the context length."]
    elif finding.name == "token_budget":
        verdict.headline = f"A sequence was too long for verl's micro-batch{figures}."
        verdict.advice = [
            "Raise ppo_max_token_len_per_gpu and log_prob_max_token_len_per_gpu to at least the"
            " longest prompt plus response."
        ]
    elif prompt is not None and limit is not None and prompt < limit:
        verdict.headline = (
            f"A request was too long for the model{figures}. The prompt ({prompt:,.0f}) fits, but"
            " not with the reply that was asked for."
        )
        verdict.advice = [each_turn]
    else:
        verdict.advice = [
            "Drop long prompts (verl: data.filter_overlong_prompts=True). Cap image sizes, or raise"
            " max_prompt_length and max_model_len.",
            f"In a multi-turn episode the history grows. {each_turn}",
        ]
    return verdict


def object_store(death: LoggedDeath, evidence: Evidence) -> Verdict:
    finding = first(death.findings, "store_full") or death.findings[0]
    asked = finding.sighting.numbers.get("asked_bytes")
    figures = f": an object of {size(asked)} did not fit" if asked is not None else ""
    advice = [
        FEWER_OBJECTS,
        "Split large objects, or raise object_store_memory. Check that the spill disk has room.",
    ]
    return Verdict(
        death, f"Ray's object store was full{figures}.", finding, whereabouts(death), advice
    )


def disk(death: LoggedDeath, evidence: Evidence) -> Verdict:
    finding = (
        first(death.findings, "kubernetes_disk_eviction", "out_of_disk", "no_space")
        or death.findings[0]
    )
    verdict = Verdict(death, "A disk was full: a write failed.", finding, whereabouts(death))
    verdict.advice = [
        "`df -h` and `df -i` on that node show which disk. Checkpoints, spilled objects and the"
        " logs under /tmp/ray are the usual causes."
    ]
    if finding.name == "kubernetes_disk_eviction":
        used = finding.sighting.numbers.get("used_bytes")
        using = f", which was using {size(used)}" if used is not None else ""
        verdict.headline = f"Disk space ran out, and Kubernetes evicted the pod{using}."
        verdict.advice = [
            "Request ephemeral-storage for the pod, or mount a volume for /tmp/ray, where Ray"
            " spills objects and writes logs."
        ]
    elif finding.name.startswith("out_of_disk") or finding.name == "fallback_failed":
        verdict.headline = "Disk space ran out: Ray's object store was full and could not spill."
        verdict.advice = [_MORE_DISK, FEWER_OBJECTS]
    elif "quota" in finding.sighting.excerpt:
        verdict.headline = "A disk quota was reached: a write failed."
        verdict.advice = ["Delete old checkpoints, or write them where you have more quota."]
    if warnings := [f for f in evidence.findings() if f.name == "disk_warning"]:
        verdict.facts.insert(0, ("Disk", disk_state(warnings)))
    is_rays = warnings or first(evidence.findings(), "runtime_env_failed")
    if is_rays and _MORE_DISK not in verdict.advice:
        verdict.advice.append(MOVE_RAYS_FOLDER)
    return verdict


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


def shared_memory(death: LoggedDeath, evidence: Evidence) -> Verdict:
    with_size = (f for f in death.findings if "asked_bytes" in f.sighting.numbers)
    finding = next(with_size, death.findings[0])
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
    return Verdict(death, headline, finding, whereabouts(death), advice)


def commit_limit(death: LoggedDeath, evidence: Evidence) -> Verdict:
    verdict = Verdict(
        death,
        "Windows reached its commit limit (error 1455): RAM and the paging file were all promised.",
        death.findings[0],
        [("Held by", "The log does not say."), *whereabouts(death)],
        [
            "Enlarge the paging file or add RAM, or run fewer trials and workers at once.",
            'Watch "Committed" in Task Manager: it can be at its limit while RAM looks free.',
        ],
    )
    if first(death.findings, "raylet_commit_limit"):
        verdict.facts.append(("Died", "The raylet. Dead actors and a dead node follow from that."))
    return verdict


def threads(death: LoggedDeath, evidence: Evidence) -> Verdict:
    limits = (finding.sighting.numbers.get("limit") for finding in death.findings)
    figure = next((f" of {limit:,.0f}" for limit in limits if limit), "")
    headline = f"A thread or a process could not be started: the limit{figure} on them was reached."
    advice = [
        "Raise `ulimit -u` before Ray starts. In a container, raise the pids limit: the kubelet's"
        " podPidsLimit, or `docker run --pids-limit`.",
        "Or use fewer: Ray starts a worker for each CPU that it sees, so set num_cpus, and"
        " OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1.",
    ]
    return Verdict(death, headline, death.findings[0], whereabouts(death), advice)


def files(death: LoggedDeath, evidence: Evidence) -> Verdict:
    advice = [
        "Run `ulimit -n 65536` before Ray starts, on every node. Sockets count as files.",
        "If it came late in the run, something is never closed: watch `ls /proc/PID/fd | wc -l`.",
    ]
    if any("in system" in finding.sighting.excerpt for finding in death.findings):
        advice[0] = "The limit is the whole node's, not `ulimit -n`: raise the sysctl fs.file-max."
    headline = "A file or a socket could not be opened: the limit on open files was reached."
    return Verdict(death, headline, death.findings[0], whereabouts(death), advice)


def time(death: LoggedDeath, evidence: Evidence) -> Verdict:
    finding = death.findings[0]
    where = "activeDeadlineSeconds" if finding.name == "kubernetes_deadline" else "--time in Slurm"
    advice = [
        f"Ask for more time ({where}), or save checkpoints and resume.",
        "If it should have finished, look for a hang where its output stops.",
    ]
    headline = "The job reached its time limit, and its scheduler ended it."
    return Verdict(death, headline, finding, whereabouts(death), advice)
