"""A finding in words. `why` and the follow-up to a leak warning say the same."""

import os
from collections.abc import Iterator
from dataclasses import replace

from ray_memory_exporter.deaths.memory_verdict import advice_on_call
from ray_memory_exporter.notices.wording import rate
from ray_memory_exporter.support.text import duration, printable, size
from ray_memory_exporter.why.finding import (
    ENDED,
    Finding,
    HoldingObject,
    Kind,
    Memory,
    NoAgentReason,
    Site,
)

_WHY = "ray-memory-exporter why"
_WHERE: dict[Memory, str] = {
    "host": "",
    "gpu": " on the GPU",
    "object_store": " in the object store",
}
_KINDS: dict[Kind, str] = {
    "retained": "objects that the program still holds",
    "garbage": "reference cycles that wait for a collection",
    "allocator": "memory that was freed, but not given back",
    "native": "memory that no Python object owns",
    "children": "the memory of its child processes",
    "loading": "the actor is still being built",
    "peak": "a call takes it, and gives it back",
    "unknown": "the capture could not tell",
}
_HELD_ELSEWHERE: dict[Memory, str] = {
    "gpu": "CUDA tensors that the program still holds",
    "object_store": "ObjectRefs that the program still holds",
}
_REMEDIES: dict[tuple[Kind, Memory], str] = {
    ("retained", "host"): "Clear the holder or give it a bound, such as deque(maxlen=N). If it "
    "holds tensors, store their .item() or .detach(). If it holds plots, close them.",
    ("retained", "gpu"): "Keep .item() or .detach().cpu() of each tensor, or clear the holder.",
    ("retained", "object_store"): "Drop each ObjectRef once its result has been used.",
    ("garbage", "host"): "Break the cycle, with weakref or by clearing a link, or call "
    "gc.collect() every few steps. Look for gc.disable().",
    ("garbage", "gpu"): "Break the cycle that holds the tensors, or call gc.collect() each step.",
    ("allocator", "host"): 'Call ctypes.CDLL("libc.so.6").malloc_trim(0) every few steps, set '
    "MALLOC_MMAP_THRESHOLD_=65536, or preload jemalloc.",
    ("allocator", "gpu"): "PyTorch's cache is no leak: it is flushed before an allocation fails. "
    "If another process needs the room, call torch.cuda.empty_cache() between phases.",
    ("native", "host"): "Look for a handle that is never closed, or upgrade the extension. "
    "`memray attach --native {pid}` can name the function. Until then, restart it now and then.",
    ("unknown", "gpu"): "torch.cuda.memory._record_memory_history() shows what made each tensor.",
}
_WITHOUT_AGENT: dict[NoAgentReason, str] = {
    "not_installed": "For the line and the holder, start the job with "
    "`ray-memory-exporter run -- COMMAND`.",
    "left_out": "For the line and the holder, leave out --no-agent. Where the job or its "
    "runtime_env sets PYTHONPATH, end the value with :${PYTHONPATH}.",
    "not_started": "The agent starts only where Ray connects or CUDA starts. For the line and the "
    "holder, have this program call ray_memory_exporter.agent.start().",
    "no_answer": "For the line and the holder, deal with what the note says and ask again.",
}


def headline(finding: Finding) -> str:
    name, watched = f"{finding.group} (pid {finding.pid})", duration(finding.seconds)
    if finding.kind == "peak" and finding.phase:
        return printable(finding.phase["text"])
    if finding.kind == "none" and ENDED in finding.notes:
        return f"{name} ended {watched} into the look, which cannot tell whether it grew."
    if finding.kind == "none":
        return f"{name} did not grow steadily in {watched}."
    grew = f"{size(finding.grew_bytes)}{_WHERE[finding.memory]}"
    return f"{name} grew {grew} in {watched}, or {_rate(finding.grew_bytes, finding)}."


def details(finding: Finding, most: int) -> list[str]:
    """Labelled lines, with at most `most` holders, sites and children."""
    return [printable(f"{label:<10}{text}") for label, text in _rows(finding, most)]


def remedy(finding: Finding) -> str:
    again = f"{_WHY} {finding.pid}"
    if finding.kind == "loading":
        return f"A load is no leak. Ask again once its constructor has returned: {again}"
    if finding.phase and finding.kind in ("peak", "none"):
        leak = _remedy_of_a_leak(replace(finding, kind="none"), again)
        # What a method's name suggests is advice on host memory.
        method = finding.phase["method"] if finding.phase["memory"] == "host" else ""
        return f"{advice_on_call(method)} {leak}"
    if finding.first_call and finding.kind != "none":
        loading = f"It is in its first call of {finding.first_call}, and may still be loading."
        return f"{loading} If so, ask again afterwards. If not: {_remedy_of_a_leak(finding, again)}"
    return _remedy_of_a_leak(finding, again)


def _remedy_of_a_leak(finding: Finding, again: str) -> str:
    if finding.kind == "none" and ENDED in finding.notes:
        return f"In the next run, ask sooner: {_WHY}"
    if finding.kind == "none":
        longer = max(300, round(finding.seconds) * 10)
        return f"A slow or rare leak needs a longer look: {again} --seconds {longer}"
    if finding.kind == "children":
        if finding.children:
            return f"Look into the child: {_WHY} {finding.children[0].pid}"
        return "End or reuse the processes that it starts."
    if finding.no_agent_reason:
        memray = f"If memray is installed in the job, `memray attach {finding.pid}` works now."
        return f"{_WITHOUT_AGENT[finding.no_agent_reason]} {memray}"
    was_refused = finding.collected_bytes is None and finding.trimmed_bytes is not None
    if was_refused and finding.kind == "unknown":
        return "Have the job call gc.collect() between steps, and see whether that ends the growth."
    known = _REMEDIES.get((finding.kind, finding.memory))
    return known.format(pid=finding.pid) if known else f"Look again, with a collection: {again}"


def _rows(finding: Finding, most: int) -> Iterator[tuple[str, str]]:
    if finding.kind != "none":
        held = _HELD_ELSEWHERE.get(finding.memory) if finding.kind == "retained" else None
        yield "Kind", f"{finding.kind}: {held or _KINDS[finding.kind]}"
    if finding.phase and finding.kind != "peak":
        yield "Peak", finding.phase["text"]
    for holder in finding.holders[:most]:
        label = "Pinned by" if finding.kind == "allocator" else "Held by"
        yield label, f"{_holder(holder)}, +{_rate(holder.grew_bytes, finding)}"
    for site in finding.sites[:most]:
        share = f", +{_rate(site.grew_bytes, finding)}" if len(finding.sites) > 1 else ""
        yield f"{site.action.capitalize()} at", _site(site) + share
    for child in finding.children[:most]:
        yield "Child", f"{child.program} (pid {child.pid}), +{_rate(child.grew_bytes, finding)}"
    if finding.method and not finding.sites and finding.kind != "peak":
        yield "During", f"calls to {finding.method}"
    for line in finding.busy_lines[:most] if finding.kind != "none" else ():
        yield "Busy at", os.path.basename(line)
    if finding.kind == "garbage" and finding.collected_bytes:
        yield "Freed", f"{size(finding.collected_bytes)}, by the collection at the end"
    if finding.kind == "allocator" and finding.trimmed_bytes:
        yield "Freed", f"{size(finding.trimmed_bytes)}, by the trim at the end"
    for note in finding.notes:
        yield "Note", note
    yield "Next", remedy(finding)


def _holder(holder: HoldingObject) -> str:
    entries = f", {holder.entries:,} entries" if holder.entries else ""
    return f"{holder.path} ({holder.type}{entries}){_WHERE[holder.memory]}"


def _site(site: Site) -> str:
    function = f" in {site.function}" if site.function else ""
    caller = next((f", called from {name}" for name in site.callers if name), "")
    return f"{os.path.basename(site.file)}:{site.line}{function}{caller}"


def _rate(gain: int, finding: Finding) -> str:
    return rate(gain / max(finding.seconds, 0.1))
