"""The words for a lack of host memory: who held it, who was killed, and what to try."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from ray_memory_exporter.deaths.death import (
    SAVING,
    SETTING_UP,
    CallPeak,
    MemoryUse,
    Party,
    class_in,
    total,
)
from ray_memory_exporter.deaths.verdict import MOST_NAMED, Fact, called, several, who
from ray_memory_exporter.support.text import size

NEWEST_FIRST = "Ray kills the newest work, not the largest."

_LOW_THRESHOLD, _DEFAULT_THRESHOLD, _HIGHEST_THRESHOLD = 0.85, 0.95, 0.99
_MARGIN = 20 << 30  # for the kernel, and for what a job can take between two of Ray's checks
_RAY_SYSTEM = re.compile(r"raylet|dashboard|DashboardAgent|log_monitor")
_IN_THE_JOB = re.compile(r"ray[:_]|VLLM::|sglang::|$")
# Advice for a peak, by what its method is called.
_BY_METHOD = {
    SETTING_UP: (
        "Load less, or without a second copy: mmap=True or low_cpu_mem_usage=True, a shard for each"
        " rank, or one process at a time. Otherwise the job needs more RAM."
    ),
    SAVING: (
        "Saving a checkpoint is a peak. Write it in pieces, straight to the file: no copy of the"
        " state, no buffer in memory, and a shard from each rank in place of a gather."
    ),
    "weight|param|(?<![Aa])sync|broadcast": "Send the weights in smaller buckets, one at a time.",
    "offload|sleep|to_cpu": "Offloading copies GPU state to host memory: offload less of it.",
    "": "Give that call less at a time: a smaller batch, shorter samples, or its input in chunks.",
}
# Advice for workers that Ray starts by itself, whether one of them or many hold the memory.
_BY_POOL = {
    "ray::IDLE(?!_)": "An idle worker keeps what its last task held: @ray.remote(max_calls=1) frees"
    " it.",
    r"\b(?:Map|FlatMap|MapBatches|Filter)\(|ray::Read(?:Parquet|CSV|JSON|Image|Binary|Text)": (
        "Give Ray Data less at a time: a smaller batch_size, more blocks (override_num_blocks), or"
        " fewer tasks (concurrency, or `memory`)."
    ),
}
# Advice by what the culprit is called.
_BY_NAME = {
    "replay|buffer": "If it is a replay buffer, lower its capacity.",
    "(?-i:Env|(?<![A-Za-z])env)|sandbox|reward|verif|judge|grade|tool": (
        "If it runs or parses model output, move that into a subprocess with a memory cap and a"
        " hard kill. A timeout inside the process is not enough."
    ),
    "vllm|enginecore": (
        "Leave vLLM 0.7.x if you are on it. With images, try disable_mm_preprocessor_cache."
    ),
    "taskrunner|driver": (
        "A driver can keep the pages of batches it has sent: call malloc_trim(0) or preload"
        " jemalloc. With verl, set VERL_DATAPROTO_SERIALIZATION_METHOD=numpy."
    ),
    **_BY_POOL,
}
_OFFLOADING = "If you offload, or put engines to sleep, do less of it: it fills host memory."
_OUTSIDE = "Look outside the job: another tenant, files in tmpfs or /dev/shm, or the kernel."
_SMALLER_STORE = (
    "Lower object_store_memory, so that Ray spills sooner, or leave room for all of it beside the"
    " workers. The store never gives back a page that it has used."
)
_BY_SHAPE = {
    "even": "Equal workers most often mean that the job does not fit: add nodes or RAM, run fewer"
    " workers on each node, or shrink the batch.",
    "unexplained": "Look for the rest in shared memory (the object store, /dev/shm, CUDA-pinned"
    " offload buffers), in many small processes, or in another container on the host.",
    "crowd": "Run fewer of them on each node (ask for more CPUs or `memory` for each), have each"
    " keep less, or add nodes or RAM.",
    "mixed": "Run fewer tasks at once (ask for more CPUs or `memory` for each), or add RAM.",
}


def holders(memory: MemoryUse) -> list[Fact]:
    """Returns the sentences on who filled the memory."""
    label = "Grew" if memory.shape == "grew" else "Held by"
    facts = [(label, f"{who(each)} {each.trend}.") for each in memory.blamed]
    if memory.keeper:
        method, kept = memory.keeper
        facts.append(("Calls", f"That is a leak: each call of {method} kept {size(kept)}."))
    if memory.within:
        facts.append(("In call", f"That was within one call of {memory.within}, not yet ended."))
    if peak := memory.peak:
        last = f"{_calls(peak)} then took the last {size(peak.rise)}."
        facts = _peak(peak) if memory.shape == "peak" else [*facts, ("In call", last)]
    if any(each.role == "object_store" for each in memory.blamed):
        facts.append(("Refs", _refs(memory)))
    if memory.users and not memory.blamed:
        facts.append(("Held by", _sizes(memory)))
    return facts + [("Grew", f"{who(each)} {each.trend}.") for each in memory.growers[:2]]


def _calls(peak: CallPeak) -> str:
    """`WorkerDict.save (rank 0, pid 7)`, or `WorkerDict.save (ranks 0 and 1 together)`."""
    first, count = peak.processes[0], len(peak.processes)
    if count == 1:
        return called(first, peak.method)
    ranks = sorted((each.rank for each in peak.processes), key=lambda rank: (len(rank), rank))
    whose = f"ranks {', '.join(ranks[:-1])} and {ranks[-1]}" if all(ranks) else f"{count} processes"
    return f"{called(replace(first, pid=None, rank=''), peak.method)} ({whose} together)"


def _peak(peak: CallPeak) -> list[Fact]:
    what = "It was still loading" if peak.is_load else "It was a peak"
    text = f"{what}: {_calls(peak)} had added {size(peak.rise)}"
    text += f" in {peak.at_once} calls at once." if peak.at_once > 1 else "."
    each = " in each process" if len(peak.processes) > 1 else ""
    if peak.is_rising:
        text += f" Its rise had grown from {size(peak.earlier[0])}{each} in its first call."
    elif peak.earlier:
        text += f" Its last call had added {size(peak.earlier[-1])}{each}, with more room."
    if peak.overlaps:
        text += f" It ran beside {', '.join(peak.overlaps)}, which may have taken part of that."
    return [("In call", text)]


def _advice_on_peak(peak: CallPeak) -> list[str]:
    found = [advice_on_call(peak.method, is_repeated=bool(peak.earlier))]
    if peak.is_rising:
        found.append(f"Find what grows in the input of {peak.method}: more RAM only puts this off.")
    elif peak.earlier:
        found.append("That call has fitted before, so free what was taken since, or add RAM.")
    if peak.at_once > 1:
        found.append("Run fewer calls at once: lower the actor's max_concurrency.")
    elif len(peak.processes) > 1 and peak.processes[0].role == "task":
        found.append("Run fewer of these tasks at once: ask for more CPUs or `memory` for each.")
    elif len(peak.processes) > 1 and not peak.is_load:
        found.append("Have those on one node take turns, so that their peaks do not add up.")
    return found


def advice_on_call(method: str, is_repeated: bool = False) -> str:
    """A call that is repeated, such as `load_batch`, sets nothing up, whatever it is called."""
    kinds = (words for words in _BY_METHOD if not (is_repeated and words == SETTING_UP))
    return _BY_METHOD[next(words for words in kinds if re.search(words, method))]


def _owner(memory: MemoryUse) -> Party | None:
    """Returns the process that owned most of what was in the object store, if Ray said."""
    owners = (each for each in memory.users if each.owned_bytes)
    return max(owners, key=lambda each: each.owned_bytes or 0, default=None)


def _refs(memory: MemoryUse) -> str:
    if owner := _owner(memory):
        owned = size(owner.owned_bytes or 0)
        return f"{who(owner, with_size=False)} held the refs to {owned}, when Ray last said."
    drivers = [who(each, with_size=False) for each in memory.users if each.role == "driver"]
    return (
        "Ray did not say who held the refs. They go to whoever called .remote() or ray.put, most"
        f" often the driver{f', {drivers[0]}' if len(drivers) == 1 else ''}."
    )


def _sizes(memory: MemoryUse) -> str:
    top, largest, used = memory.users[0], memory.largest, memory.used
    rest = memory.users[len(largest) :]
    if memory.shape == "partial":
        text = f"The largest that the log names is {who(top)}. Others may be larger."
    elif memory.shape == "outlier":
        share = f"{total(largest) / used:.0%} of all in use" if used else "the most"
        text = f"{several(largest)} held {share}."
        text += f" The next largest held {size(rest[0].held)}." if rest else ""
        if used and _is_mostly_elsewhere(memory):
            listed = size(total(memory.users))
            text += f" All that Ray lists is only {listed}, so most of it was elsewhere."
    elif memory.shape == "crowd":
        crowd = memory.commonest_class
        text = (
            f"Of the {len(memory.users)} largest processes, {len(crowd)} are"
            f" {who(Party(None, class_in(crowd[0].name)))}, with {size(total(crowd))} together and"
            f" at least {size(crowd[-1].held)} each. More of them probably lie below Ray's table."
            f" The largest is {who(top)}."
        )
    elif memory.shape == "even":
        text = (
            f"{len(largest)}{'' if rest else ' or more'} processes of about the same size held"
            f" {size(largest[-1].held)} and up; none stands out. The largest is {who(top)}."
        )
    elif memory.shape == "unexplained" and used:
        text = (
            f"The largest processes held only {size(total(memory.users))} of the {size(used)}, so"
            f" most of it was elsewhere. The largest is {who(top)}."
        )
    else:
        text = f"{several(memory.users[:3])} held the most. None stands out."
    return text + (f" {who(top, False)} {top.trend}." if top.trend else "")


def _is_mostly_elsewhere(memory: MemoryUse) -> bool:
    """Whether the rows of a log's table, which have no role, are under half of all in use."""
    return not memory.users[0].role and total(memory.users) < (memory.used or 0) / 2


def culprit_first(victims: Sequence[Party], memory: MemoryUse) -> Sequence[Party]:
    """Returns the victims in an order that does not hide the culprit in "and 2 more"."""
    culprit = memory.culprit
    if culprit and len(victims) > MOST_NAMED:
        return sorted(victims, key=lambda victim: victim.pid != culprit.pid)
    return victims


def killed(victims: Sequence[Party], memory: MemoryUse, count: int = 0) -> str:
    """`A (pid 1) and B (pid 2), 1 of them a bystander`."""
    count, innocent = max(count, len(victims)), sum(map(memory.is_bystander, victims))
    culprit = memory.culprit
    text = several(culprit_first(victims, memory), count)
    if innocent and innocent == count:
        return f"{text}, {'all bystanders' if count > 1 else 'a bystander'}"
    if innocent:
        return f"{text}, {innocent} of them {'bystanders' if innocent > 1 else 'a bystander'}"
    if count == 1 and culprit and victims and victims[0].pid == culprit.pid:
        if memory.shape == "grew":
            return f"{text}, which had been filling the memory"
        return f"{text}, the largest user itself" if memory.shape == "outlier" else text
    return text


def advice(memory: MemoryUse, in_the_job: Sequence[int | None] = ()) -> list[str]:
    """Returns what to try. `in_the_job` has pids that are the job's, whatever they are called."""
    growers = [each for each in memory.growers if each.pid is not None]
    late = [f"Look at what {who(each, with_size=False)} keeps." for each in growers[:1]]
    if memory.peak and memory.shape == "peak":
        return _advice_on_peak(memory.peak) + late
    if memory.shape == "outlier" and _is_mostly_elsewhere(memory):
        late.append(_BY_SHAPE["unexplained"])
    is_largest = memory.shape == "outlier" and memory.users[0] in growers
    return late if is_largest else late + _advice_by_size_or_blame(memory, in_the_job)


def _advice_by_size_or_blame(memory: MemoryUse, in_the_job: Sequence[int | None]) -> list[str]:
    if memory.shape in _BY_SHAPE:
        many = memory.commonest_class if memory.shape == "crowd" else memory.largest
        pooled = [text for words, text in _BY_POOL.items() if re.search(words, many[0].name)]
        if pooled and memory.shape != "unexplained":
            return pooled[:1]
        return [_BY_SHAPE[memory.shape], *[_OFFLOADING] * (memory.shape == "even")]
    if memory.shape in ("unknown", "partial"):
        return _by_name(memory)
    first = (memory.blamed or memory.users)[0]
    pid = first.pid
    if first.role == "object_store":
        owner = _owner(memory)
        return [
            f"Have {f'pid {owner.pid}' if owner else 'the caller'} drop the refs that it is done"
            " with, and keep fewer tasks in flight. `ray memory` lists where each ref was made.",
            _SMALLER_STORE,
        ]
    if first.role == "unattributed":
        return [_OUTSIDE]
    where = f" in each call of {memory.keeper[0]}" if memory.keeper else ""
    if pid is None:
        if memory.keeper:
            return [f"Look at what every {first.name} keeps{where}."]
        return [
            "The whole group grew: look at what each of its processes keeps, and whether they"
            " are ever released. If it was still loading, the job does not fit."
        ]
    is_stranger = not first.role and not _IN_THE_JOB.match(first.name) and pid not in in_the_job
    if (first.role == "system" or is_stranger) and "gcs_server" in first.name:
        return [
            f"pid {pid} is Ray's GCS, which keeps a record of the last 100,000 tasks. Start the"
            " head with RAY_task_events_max_num_task_in_gcs=10000, or submit fewer, larger tasks."
        ]
    if first.role == "system" or (is_stranger and _RAY_SYSTEM.search(first.name)):
        return [f"pid {pid} is part of Ray: upgrade it, or submit fewer, larger tasks."]
    if first.role == "other" or is_stranger:
        return [
            f"pid {pid} is not a Ray worker, so Ray cannot kill it. If it is not your driver or a"
            " child of your job, stop it or give it a memory limit."
        ]
    if first.mostly_children:
        return [f"Look at the child processes of pid {pid}: they held most of its memory."]
    if first.trend and not memory.blamed:
        return [f"pid {pid} was not climbing, so the job may not fit: shrink it, or add RAM."]
    if memory.within:
        return [
            f"If {memory.within} is a loop, look at what pid {pid} keeps in it. If it is one step,"
            " it does not fit: give it less at a time.",
            *_by_name(memory),
        ]
    return [f"Look at what pid {pid} keeps{where}.", *_by_name(memory)]


def _by_name(memory: MemoryUse) -> list[str]:
    name = memory.culprit.name if memory.culprit else ""
    if name.startswith("/"):  # a path says nothing: `/opt/env/bin/python`
        return []
    return [text for words, text in _BY_NAME.items() if re.search(words, name, re.IGNORECASE)][:1]


def is_set_low(threshold_ratio: float) -> bool:
    return threshold_ratio < _LOW_THRESHOLD


def about_threshold(ratio: float, limit: float, is_leak: bool = False) -> str:
    """Says whether to raise Ray's threshold. Its 5% is a thin margin only on a small node."""
    if is_set_low(ratio):
        return f"Check RAY_memory_usage_threshold: it is {ratio:.3g} here, and 0.95 by default."
    safe = min(math.floor(100 * (1 - _MARGIN / limit)) / 100, _HIGHEST_THRESHOLD) if limit else 0
    if (safe - ratio) * limit < _MARGIN:
        safe = _DEFAULT_THRESHOLD
    if safe - ratio < 0.005:
        return "Do not raise Ray's threshold: that only hands the kill to the kernel."
    unused = f"Ray's threshold leaves {size((1 - ratio) * limit)} unused."
    more = f"RAY_memory_usage_threshold={safe:g} gives the job {size((safe - ratio) * limit)} more"
    if is_leak:
        return f"{unused} {more}, but that only buys time."
    return f"{unused} {more}, which is enough only if it nearly fits."
