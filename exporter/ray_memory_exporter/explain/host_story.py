"""Explains a lack of host memory. The advice follows from the shape of the table of users."""

import re
from typing import Literal

from ray_memory_exporter.explain.evidence import Evidence, Finding
from ray_memory_exporter.explain.story import Story, first, several, who
from ray_memory_exporter.explain.tables import Process, Table
from ray_memory_exporter.explain.verdict import Verdict
from ray_memory_exporter.text import size

Shape = Literal["unknown", "partial", "outlier", "even", "unexplained", "mixed"]

_ALIKE = 0.6  # of the largest user's size
_RAY_SYSTEM = re.compile(r"gcs_server|raylet|dashboard|DashboardAgent|log_monitor")
_IN_THE_JOB = re.compile(r"ray[:_]|VLLM::|sglang::|$")
_WATCH = (
    "Run ray-memory-exporter beside the next run: it shows which process grows, and how long is"
    " left."
)
# Advice by what the largest user is called.
_BY_NAME = (
    (
        r"save|checkpoint|ckpt",
        "It was saving a checkpoint, which is a peak: leave headroom, or save in pieces.",
    ),
    (r"replay|buffer", "If it is a replay buffer, lower its capacity."),
    (
        r"env|sandbox|reward|verif|judge|grade|tool",
        "If it runs or parses model output, move that into a subprocess with a memory cap and a"
        " hard kill. A timeout inside the process is not enough.",
    ),
    (
        r"vllm|enginecore",
        "vLLM: leave 0.7.x if you are on it; with images, try disable_mm_preprocessor_cache.",
    ),
    (
        r"taskrunner|driver",
        "A driver can keep the pages of batches it has sent: call malloc_trim(0) or preload"
        " jemalloc. With verl, set VERL_DATAPROTO_SERIALIZATION_METHOD=numpy.",
    ),
    (
        r"ray::idle",
        "An idle worker keeps what its last task held: @ray.remote(max_calls=1) frees it.",
    ),
)


def tell(verdict: Verdict, evidence: Evidence) -> Story:
    shown = verdict.shown_by
    usage = first(shown, "ray_usage", "ray_legacy_monitor", "ray_kill_early", "ray_exact_usage")
    outside = first(
        shown,
        *("kernel_kill", "kernel_killer", "kubernetes_oom", "kubernetes_memory_eviction"),
        *("slurm_oom", "allocation_failed"),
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
    used = numbers.get("used_bytes")
    shape = _shape(verdict.table, used)
    held = _held(verdict.table, shape, used)
    if "store_bytes" in numbers:
        held += f" The object store held {size(numbers['store_bytes'])}."
    story.facts = [("Held by", held), *_killed(verdict, shape)]
    story.advice = _advice(verdict, shape, None if usage else outside)
    threshold = numbers.get("threshold_ratio", 0.95)
    if threshold < 0.85:
        story.advice.insert(
            0, f"Check RAY_memory_usage_threshold: it is {threshold:g} here, and 0.95 by default."
        )
    elif usage and usage.name != "ray_legacy_monitor":
        story.advice.append("Do not raise Ray's threshold: that only hands the kill to the kernel.")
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
        return "Host memory ran out: Kubernetes reports the container as OOMKilled."
    if finding.name == "kubernetes_memory_eviction":
        using = f", using {size(numbers['used_bytes'])}" if "used_bytes" in numbers else ""
        return f"Host memory ran out on the node, and Kubernetes evicted the pod{using}."
    if finding.name == "slurm_oom":
        return "Host memory ran out: the job reached its Slurm memory limit and was killed."
    asked = f" of {size(numbers['asked_bytes'])}" if "asked_bytes" in numbers else ""
    return f"Host memory ran out: an allocation{asked} failed."


def _bytes(process: Process) -> float:
    return process.bytes or 0


def _largest(table: Table) -> list[Process]:
    """The largest user and those of about its size."""
    return [row for row in table.rows if _bytes(row) >= _ALIKE * _bytes(table.rows[0])]


def _shape(table: Table | None, used: float | None) -> Shape:
    if table is None:
        return "unknown"
    if not table.complete:
        return "partial"
    largest, listed = _largest(table), sum(map(_bytes, table.rows))
    rest = table.rows[len(largest) :]
    stands_out = len(largest) <= 3 and (not rest or _bytes(largest[-1]) >= 2 * _bytes(rest[0]))
    same_kind = len({row.name.partition(".")[0] for row in largest}) == 1
    # Three alike with nothing else of any size are the job itself, not three strays.
    whole_job = len(largest) == 3 and sum(map(_bytes, largest)) > 0.9 * listed
    if stands_out and not whole_job and sum(map(_bytes, largest)) >= 0.2 * (used or listed):
        return "outlier"
    if len(largest) == 10 and same_kind:  # the table ends before they do
        return "even"
    if used and listed < 0.5 * used:
        return "unexplained"
    return "even" if len(largest) >= 3 else "mixed"


def _held(table: Table | None, shape: Shape, used: float | None) -> str:
    if table is None:
        return "The log does not say."
    top, largest = table.rows[0], _largest(table)
    rest = table.rows[len(largest) :]
    if shape == "partial":
        return f"The largest that the log names is {who(top)}. Others may be larger."
    if shape == "outlier":
        share = f": {sum(map(_bytes, largest)) / used:.0%} of all in use" if used else ""
        runner_up = f" The next largest held {size(_bytes(rest[0]))}." if rest else ""
        return f"{several(largest)}{share}.{runner_up}"
    if shape == "even":
        return (
            f"{len(largest)}{'' if rest else ' or more'} processes of about the same size,"
            f" {size(_bytes(largest[-1]))} and up; none stands out. The largest is {who(top)}."
        )
    if shape == "unexplained" and used:
        listed = size(sum(map(_bytes, table.rows)))
        return (
            f"Mostly not the processes listed, which hold {listed} of the {size(used)}."
            f" The largest is {who(top)}."
        )
    return f"{several(table.rows[:3])}. None stands out."


def _killed(verdict: Verdict, shape: Shape) -> list[tuple[str, str]]:
    rows = {row.pid: row for row in verdict.table.rows} if verdict.table else {}
    top = verdict.table.rows[0] if verdict.table else None
    if not verdict.ended:
        early = first(verdict.shown_by, "ray_kill_early")
        if early and (name := early.sighting.words.get("name", "").removesuffix(".__init__")):
            return [("Killed", f"{name}, for being the newest task. It may be a bystander.")]
        if verdict.raiser:
            note = ", the largest user" if top and top.pid == verdict.raiser.pid else ""
            return [("Raised in", f"{who(verdict.raiser)}{note}.")]
        return []
    if not any(finding.sighting.ended for finding in verdict.shown_by):
        return [("Died", f"{several(verdict.ended)}.")]

    victims = [rows.get(p.pid, p) if p.bytes is None else p for p in verdict.ended]
    others = [p for p in victims if top and p.pid != top.pid and p.bytes is not None]
    small = [p for p in others if top and _bytes(p) < 0.5 * _bytes(top)]
    text = several(victims)
    by_ray = any(finding.name.startswith("ray_") for finding in verdict.shown_by)
    why = " Ray kills the newest work, not the largest." if by_ray else ""
    if len(victims) == 1 and small:
        text += f": a bystander.{why}"
    elif len(small) == len(victims):
        text += f": all bystanders.{why}"
    elif small:
        were = "was a bystander" if len(small) == 1 else "were bystanders"
        text += f". {len(small)} of the {len(victims)} {were}.{why}"
    elif shape == "outlier" and top and [top.pid] == verdict.victims:
        text += ", the largest user itself."
    else:
        text += "." if top else f".{why}"
    return [("Killed", text + (" Ray will retry the task." if verdict.retried else ""))]


def _advice(verdict: Verdict, shape: Shape, outside: Finding | None) -> list[str]:
    if outside and shape in ("unknown", "partial"):
        return [_beyond_ray(outside), *_by_name(verdict.table), _WATCH]
    if verdict.table is None or shape == "partial":
        return [
            "Read the whole kill message, with its table of top users, on the node that ran out:"
            " `ray-memory-exporter explain /tmp/ray/session_latest`.",
            _WATCH,
        ]
    top = verdict.table.rows[0]
    if shape == "even":
        return [
            "Equal workers mean that the job does not fit: add nodes or RAM, run fewer workers on"
            " each node, or shrink the batch.",
            *(
                _by_name(verdict.table, only=1)
                or ["Offloading and engine sleep copy GPU state to host memory: turn them down."]
            ),
        ]
    if shape == "unexplained":
        return [
            "Look for the rest in shared memory (the object store, /dev/shm, CUDA-pinned offload"
            " buffers), in many small processes, or in another container on the host.",
            "Run ray-memory-exporter beside the next run: its figures add up to the node's.",
        ]
    if shape == "mixed":
        return [
            "Run fewer tasks at once (ask for more CPUs or `memory` for each), or add RAM.",
            _WATCH,
        ]
    known = {*verdict.victims, *([verdict.raiser.pid] if verdict.raiser else [])}
    if not _IN_THE_JOB.match(top.name) and top.pid not in known and not outside:
        if _RAY_SYSTEM.search(top.name):
            return [f"pid {top.pid} is part of Ray: upgrade it, or submit fewer, larger tasks."]
        return [
            f"pid {top.pid} is not a Ray worker, so Ray cannot kill it. If it is not your driver"
            " or a child of your job, stop it or give it a memory limit.",
            _WATCH,
        ]
    return [
        f"Look at what pid {top.pid} keeps. One reading cannot tell a leak from a peak:"
        " ray-memory-exporter, run beside the job, shows whether it grows.",
        *_by_name(verdict.table),
    ]


def _by_name(table: Table | None, only: int = len(_BY_NAME)) -> list[str]:
    name = table.rows[0].name if table else ""
    if name.startswith("/"):  # a path says nothing: `/opt/env/bin/python`
        return []
    return [text for words, text in _BY_NAME[:only] if re.search(words, name, re.IGNORECASE)][:1]


def _beyond_ray(finding: Finding) -> str:
    if finding.name == "slurm_oom":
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
    if finding.name == "allocation_failed":
        return "Check that the size is what you meant; then shrink the batch, or add RAM."
    return "Give the job more memory, or find what the killed process keeps."
