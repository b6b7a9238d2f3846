"""Incident files for `explain`: recognises one, checks it, and tells it in a few lines."""

import itertools
import json
import re
import time
from collections.abc import Iterator

from ray_memory_exporter.errors import UserError
from ray_memory_exporter.incidents import verdict
from ray_memory_exporter.incidents.evidence import Json
from ray_memory_exporter.incidents.schema import FORMAT, MAX_BYTES, VERSION, first_fault
from ray_memory_exporter.text import duration, size

_MARK = re.compile(rb'"format"\s*:\s*"' + FORMAT.encode().replace(b"/", rb"\\?/") + b'"')
_MAX_READ = 8 * MAX_BYTES  # It may have been indented since.
_CAUSES = {
    "ray_oom_kill": "host_memory",
    "kernel_oom_kill": "host_memory",
    "commit_limit": "commit_limit",
    "gpu_oom": "gpu_memory",
    "disk_full": "disk",
    "raylet_gone": "node_died",
    "worker_crash": "worker_died",
    "disk_full_warning": "none",
}
_OTHER_TROUBLE = {
    "ray_oom_kill": ("host_memory", "kill by Ray"),
    "kernel_oom_kill": ("host_memory", "kill by the kernel"),
    "commit_limit": ("commit_limit", "commit-limit error"),
    "gpu_oom": ("gpu_memory", "failed GPU allocation"),
    "disk_full": ("disk", "failed write to a full disk"),
    "disk_full_warning": ("disk", "disk warning"),
    "object_store_full": ("object_store", "full object store"),
    "shared_memory_full": ("shared_memory", "full /dev/shm"),
    "token_overflow": ("token_overflow", "token overflow"),
}
_ENDED = {"ray_oom_kill": "Killed", "kernel_oom_kill": "Vanished", "worker_crash": "Died"}
_LISTED = 5
_LAST_DATE = 2**33
_NEAR = 0.9  # of the kill threshold
_DISK_ADVICE = (
    "Free space there, or move the spill directory to a larger disk. Under Kubernetes, request"
    " ephemeral storage. Logs fill it too."
)


def recognise(chunks: Iterator[bytes], name: str) -> tuple[Json | None, Iterator[bytes]]:
    """The incident, if that is what the text is; else None, and the same text again."""
    head = next(chunks, b"")
    if not head.lstrip().startswith(b"{") or not _MARK.search(head):
        return None, itertools.chain([head], chunks)
    content = bytearray(head)
    for chunk in chunks:
        content += chunk
        if len(content) > _MAX_READ:
            raise UserError(f"{name} is too large to be one incident file")
    return parse(bytes(content), name), iter(())


def parse(content: bytes, name: str) -> Json:
    damaged = f"{name} is a damaged incident file"
    try:
        incident: Json = json.loads(content.decode("utf-8", "replace"))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            raise UserError(f"{name} holds more than one incident file; name just one") from None
        raise UserError(f"{damaged}: its JSON breaks off at line {error.lineno}") from None
    except (ValueError, RecursionError):
        raise UserError(f"{damaged}: its JSON cannot be read") from None
    version = incident.get("format_version")
    if type(version) is not int or not 1 <= version < 1 << 31:
        raise UserError(f"{damaged}: format_version is missing or wrong")
    if version > VERSION:
        raise UserError(
            f"{name} is an incident file of format version {version}, and this release reads up"
            f' to {VERSION}; upgrade ray-memory-exporter, or read the file\'s "verdict" field'
        )
    fault = first_fault(incident)
    if not fault and incident["event"] not in _CAUSES:
        fault = "event"
    if not fault and not 0 <= incident["time"] < _LAST_DATE:
        fault = "time"
    if fault:
        raise UserError(f"{damaged}: {fault} is missing or wrong")
    return incident


def as_json(incident: Json) -> dict[str, object]:
    cause = _CAUSES[incident["event"]]
    culprit = verdict.blame(incident).culprit if cause == "host_memory" else None
    victims = [victim["pid"] for victim in incident["victims"] if cause != "none"]
    also = {_OTHER_TROUBLE[event][0] for event in _other_trouble(incident)}
    return {
        "cause": cause,
        "culprit_pid": culprit["pid"] if culprit else None,
        "victim_pid": next(iter(victims), None),
        "victims": victims,
        "also": sorted(also | ({"disk"} if cause == "none" else set())),
    }


def _other_trouble(incident: Json) -> dict[str, int]:
    counts: dict[str, int] = {}
    for each in incident["earlier_events"]:
        counts[each["event"]] = counts.get(each["event"], 0) + each["count"]
    for event, count in incident["event_counts"].items():
        counts[event] = max(count, counts.get(event, 0))
    own = _OTHER_TROUBLE.get(incident["event"], ("",))[0]
    return {e: n for e, n in counts.items() if _OTHER_TROUBLE.get(e, (own,))[0] != own}


def paragraphs(incident: Json) -> list[tuple[str, str]]:
    """Label and text, the most important first. The headline has no label."""
    event, blamed = incident["event"], verdict.blame(incident)
    headline, *details = verdict.sentences(incident)
    is_memory = _CAUSES[event] in ("host_memory", "commit_limit")
    result = [("", headline)]
    if is_memory:
        label = "Grew" if blamed.growers or blamed.group else "Held by"
        result += [(label, sentence) for sentence in verdict.causes(blamed)]
    elif event == "gpu_oom":
        result += [("Held by", state) for state in verdict.gpu_states(incident)]
    elif event.startswith("disk"):
        result += [("Disk", sentence) for sentence in details]
    result += _victims(incident, blamed if is_memory else None)
    if not event.startswith("disk"):
        result += _memory(incident)
    if trouble := _other_trouble(incident):
        kinds = ", ".join(f"{_OTHER_TROUBLE[e][1]} ({count:,})" for e, count in trouble.items())
        result.append(("Also", f"Shortly before: {kinds}."))
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(incident["time"]))
    lasted = incident["last_time"] - incident["time"]
    result.append(("When", f"{when}, and for {duration(lasted)} more." if lasted >= 1 else when))
    return result + [("Try", text) for text in _advice(incident, blamed)]


def _victims(incident: Json, blamed: verdict.Blame | None) -> Iterator[tuple[str, str]]:
    victims = incident["victims"]
    for victim in victims[:_LISTED]:
        text = verdict.who(victim)
        if victim["event"] not in _ENDED:
            yield "Raised in", f"{verdict.who(victim, with_size=False)}."
            continue
        if blamed and verdict.is_bystander(victim, blamed):
            text += ": a bystander."
            if victim is victims[0] and victim["event"] == "ray_oom_kill":
                text += " Ray kills the newest work, not the largest."
        elif blamed and any(verdict.is_same(victim, each) for each in blamed.growers):
            text += ", which had been filling the memory."
        elif victim["memory_bytes"] is None:
            text += ", too small or too short-lived to have been watched."
        else:
            text += f" {verdict.trend(victim)}."
        yield _ENDED[victim["event"]], text
    if (more := max(0, len(victims) - _LISTED) + incident["omitted_victims"]) > 0:
        yield "And", f"{more} more."


def _memory(incident: Json) -> Iterator[tuple[str, str]]:
    scope = incident["scope"]
    if incident["event"] not in ("gpu_oom", "commit_limit"):
        yield "Kernel", verdict.KERNEL_COUNTER[incident["kernel_kill_counter"]]
    line = scope["kill_threshold_bytes"]
    threshold = f"; the kill threshold was {size(line)}" if line else ""
    if scope["scope"] == "commit":
        yield "Memory", f"The commit charge had peaked at {verdict.usage(incident)}."
    else:
        yield "Memory", f"Host memory had peaked at {verdict.usage(incident)}{threshold}."
    largest = sorted(incident["processes"], key=verdict.held, reverse=True)[:3]
    if largest and incident["event"] != "gpu_oom":
        yield "Largest", f"{verdict.several(largest, most=3)}."


def _advice(incident: Json, blamed: verdict.Blame) -> list[str]:
    event = incident["event"]
    if event.startswith("disk"):
        return [_DISK_ADVICE]
    if event == "gpu_oom":
        return [
            "Run `ray-memory-exporter explain` on the job's log: the error says how much was asked"
            " for, and the advice depends on it."
        ]
    if event in ("worker_crash", "raylet_gone"):
        return _after_a_death(incident)
    advice = [_for_memory(blamed)]
    if event == "kernel_oom_kill":
        advice.append("`dmesg -T` on the node names the process that the kernel killed.")
    elif event == "commit_limit":
        advice.append("A larger paging file raises the commit limit.")
    elif event == "ray_oom_kill" and verdict.is_set_low(incident):
        advice.append("Check RAY_memory_usage_threshold: it is 0.95 by default.")
    elif event == "ray_oom_kill":
        advice.append("Do not raise Ray's threshold: that only hands the kill to the kernel.")
    return advice


def _for_memory(blamed: verdict.Blame) -> str:
    if blamed.growers:
        grower = blamed.growers[0]
        pid = grower["pid"]
        if grower["role"] == "other":
            return f"pid {pid} is outside Ray, which cannot kill it: give it a memory limit."
        if (grower["children_memory_bytes"] or 0) > verdict.held(grower) / 2:
            return f"Look at the child processes of pid {pid}: they held most of its memory."
        return (
            f"Look at what pid {pid} keeps. If it runs or parses model output, move that into a"
            " subprocess with a memory cap and a hard kill."
        )
    role = blamed.group["role"] if blamed.group else ""
    if role == "unattributed":
        return "Look outside the job: another tenant, files in tmpfs or /dev/shm, or the kernel."
    if role == "object_store":
        return "Lower object_store_memory, or leave room for all of it beside the workers."
    if role:
        return (
            "The whole group grew: look at what each of its processes keeps, and whether they are"
            " ever released. If it was still loading, the job does not fit."
        )
    return (
        "No leak shows, so it was a sudden peak or the job does not fit: add nodes or RAM, offload"
        " less, or shrink the batch."
    )


def _after_a_death(incident: Json) -> list[str]:
    victims, scope = incident["victims"], incident["scope"]
    log = f"worker-*-{victims[0]['pid']}.err" if victims else "raylet.out"
    advice = [f"Read the end of {log} in the Ray session's logs folder."]
    if incident["kernel_kill_counter"] == "unknown":
        return [*advice, "`dmesg -T | ray-memory-exporter explain` shows the kernel's kills."]
    if (scope["peak_bytes"] or 0) > _NEAR * (scope["kill_threshold_bytes"] or float("inf")):
        return [
            *advice,
            "Memory was nearly full, so look for a killer that the kernel does not count: earlyoom,"
            " systemd-oomd, a Kubernetes eviction or Slurm's own accounting.",
        ]
    return [
        *advice,
        "It was no kill by Ray or the kernel for memory. Look for a crash in native code, or a"
        " SIGKILL from a person, a script or the scheduler.",
    ]
