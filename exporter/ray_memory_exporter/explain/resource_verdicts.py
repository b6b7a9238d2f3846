"""The verdicts on tokens, disks and Windows' commit limit, which say more than their meanings."""

import re

from ray_memory_exporter.deaths.verdict import Fact, Verdict
from ray_memory_exporter.explain import meanings
from ray_memory_exporter.explain.evidence import Evidence, Finding, first
from ray_memory_exporter.explain.judge import LoggedDeath
from ray_memory_exporter.support.text import size

MOVE_RAYS_FOLDER = (
    "Free Ray's disk (old sessions in its folder can go), or move the folder to a larger one:"
    " `ray start --temp-dir`, or RAY_TMPDIR."
)
_REPORTED = ("actor_died", "actor_unavailable", "worker_lost")  # by the caller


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
    headline = f"A sequence was too long for the model{figures}."
    verdict = Verdict(death, headline, finding, meanings.whereabouts(death))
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


def disk(death: LoggedDeath, evidence: Evidence) -> Verdict:
    verdict = meanings.tell(death)
    if warnings := [f for f in evidence.findings() if f.name == "disk_warning"]:
        verdict.facts.insert(0, ("Disk", disk_state(warnings)))
    if saving := during_a_save(death, evidence):
        verdict.facts += saving
        verdict.advice.insert(0, "Keep fewer checkpoints, or write them to a larger disk.")
    is_rays = warnings or first(evidence.findings(), "runtime_env_failed")
    if is_rays and not any("--temp-dir" in each for each in verdict.advice):
        verdict.advice.append(MOVE_RAYS_FOLDER)
    return verdict


def disk_state(warnings: list[Finding]) -> str:
    """Says how full Ray's disk was at the last of its warnings, and whether it was filling."""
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


def commit_limit(death: LoggedDeath, evidence: Evidence) -> Verdict:
    verdict = meanings.tell(death)
    verdict.facts.insert(0, ("Held by", "The log does not say."))
    if first(death.findings, "raylet_commit_limit"):
        verdict.facts.append(("Died", "The raylet. Dead actors and a dead node follow from that."))
    return verdict
