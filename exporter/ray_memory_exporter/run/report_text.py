"""A report for people: the few lines that end a run, the whole of it, and two side by side."""

import signal
import time
from collections.abc import Iterator, Sequence

from ray_memory_exporter.model.readings import OBJECT_STORE
from ray_memory_exporter.notices.kinds import EVENTS, KINDS
from ray_memory_exporter.run.report import (
    LEAST_RISE,
    LEAST_WORK_SECONDS,
    GroupReport,
    MethodReport,
    Outlier,
    Report,
)
from ray_memory_exporter.support.text import duration, listed, rate, size

_CLOSING_GROUPS, _CLOSING_METHODS, _TABLE_METHODS = 3, 3, 10
_TABLE_NODES = 20


def closing_lines(report: Report) -> list[str]:
    own = [each for each in report.groups if each.role not in ("system", OBJECT_STORE)]
    shown = [g for g in own[:_CLOSING_GROUPS] if g.peak_bytes > report.peak_bytes / 20]
    if report.fastest and report.fastest not in shown:
        shown.append(report.fastest)
    if len(report.groups) == 1 and not report.fastest:
        shown = []  # The headline has said it.
    lines = [*map(_group_line, shown), *map(_method_line, _notable_methods(report))]
    return [headline(report), *(f"  {line}" for line in lines), *findings(report)]


def _notable_methods(report: Report) -> list[MethodReport]:
    """Returns the largest of the phases and of the calls that take much of a GPU."""
    peak = max((each.peak_bytes or 0 for each in report.nodes), default=report.peak_bytes)
    card = max((gpu.capacity_bytes for gpu in report.gpus), default=0)
    return [
        each
        for each in report.methods
        if each.growth_bytes_per_call
        or (each.phase_bytes or 0) > peak / 20
        or ((each.gpu_rise_bytes or 0) > card / 20 and each.method != "__init__")
    ][:_CLOSING_METHODS]


def _method_line(method: MethodReport) -> str:
    ranks = f" in each of {method.phase_processes} processes" * (method.phase_processes > 1)
    parts = [
        f"{size(rise)}{where}" + (f", and {size(growth)} more each time" if growth else "")
        for rise, growth, where in (
            (method.rise_bytes, method.growth_of_one, ranks),
            (method.gpu_rise_bytes, method.gpu_growth_bytes_per_call, " on the GPU"),
        )
        if rise and rise >= LEAST_RISE
    ]
    calls = "1 call" if method.calls == 1 else f"{method.calls:,} calls"
    return f"{method.name} ({calls}) adds at most {'; '.join(parts) or size(method.largest_rise)}"


def headline(report: Report) -> str:
    if len(report.nodes) > 1:
        text = f"{report.program} {_how_it_ended(report)} on {len(report.nodes)} nodes."
        most = max(report.nodes, key=lambda each: each.peak_bytes or 0)
        if not most.peak_bytes:
            return text
        limit = report.memory_limit_bytes or most.limit_bytes
        peak = size(most.peak_bytes) + (f" of {size(limit)}" if limit else "")
        return f"{text} It took most on {report.name_of(most)}: {peak}."
    where = f" on {report.nodes[0].hostname}" if report.is_on_a_cluster else ""
    peak = f", and peaked at {size(report.peak_bytes)}" if report.peak_bytes else ""
    if peak and report.memory_limit_bytes:
        peak += f" of its {size(report.memory_limit_bytes)}"
    return f"{report.program} {_how_it_ended(report)}{where}{peak}."


def _how_it_ended(report: Report) -> str:
    status, length = report.exit_status, duration(report.ended - report.started)
    if status is None:
        return f"had run for {length} when last seen"
    if status >= 0:
        return f"exited with {status} after {length}" if status else f"finished in {length}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was ended by {names.get(-status, f'signal {-status}')} after {length}"


def _group_line(group: GroupReport) -> str:
    nodes = f" on {group.nodes} nodes" * (group.nodes > 1)
    name = group.group + (f" ({group.processes} processes{nodes})" if group.processes > 1 else "")
    gpu = f", {size(group.gpu_peak_bytes)} of GPU memory" if group.gpu_peak_bytes else ""
    growth = group.growth_bytes_per_second
    verb = "filling its buffer by" if group.is_buffer else "growing"
    grows = f", {verb} {rate(growth)}{where_it_grew(group)}" if growth else ""
    return f"{name}: {size(group.peak_bytes)}{gpu}{grows}"


def where_it_grew(group: GroupReport) -> str:
    return f" on {group.fastest_node}" if group.fastest_node else ""


def outlier_line(outlier: Outlier) -> str:
    rank = f"rank {outlier.rank}, " if outlier.rank else ""
    peers = f"its {outlier.peers} peers hold about" if outlier.peers > 1 else "its peer holds"
    return (
        f"{outlier.group} ({rank}pid {outlier.pid}) on {outlier.hostname} stands out: it holds"
        f" {size(outlier.bytes)}{' of GPU tensors' * outlier.is_on_gpu}, and {peers}"
        f" {size(outlier.peer_bytes)}{' each' * (outlier.peers > 1)}."
    )


def _node_lines(report: Report) -> Iterator[str]:
    """Returns a line for the dead nodes, and one for each reason why some were not watched."""
    if dead := [report.name_of(each) for each in report.nodes if each.state == "dead"]:
        nodes, its = ("Nodes", "their") if len(dead) > 1 else ("Node", "its")
        yield f"{nodes} {listed(dead)} died, so {its} figures are the last that arrived."
    by_reason: dict[str, list[str]] = {}
    for node in report.unwatched:
        by_reason.setdefault(node.note.rstrip("."), []).append(report.name_of(node))
    for why, names in by_reason.items():
        nodes, was = ("Nodes", "were") if len(names) > 1 else ("Node", "was")
        yield f"{nodes} {listed(names)} {was} not watched: {why}."


def findings(report: Report) -> Iterator[str]:
    """Yields all that is to be said of a run but its headline, classes and methods."""
    yield from map(outlier_line, report.outliers[:_CLOSING_GROUPS])
    if report.gpus:
        fullest = max(report.gpus, key=lambda each: each.peak_bytes)
        name = f"GPU {fullest.gpu}" + f" on {fullest.hostname}" * bool(fullest.hostname)
        name += f", the fullest of {len(report.gpus)}," * (len(report.gpus) > 1)
        tensors = fullest.allocated_peak_bytes
        yield f"{name} peaked at {size(fullest.peak_bytes)} of {size(fullest.capacity_bytes)}." + (
            f" The job's tensors took up to {size(tensors)}, and with PyTorch's cache"
            f" {size(fullest.reserved_peak_bytes or tensors)}."
            if tensors
            else ""
        )
    if retries := sum(each.allocation_retries or 0 for each in report.gpus):
        yield f"Near misses on a GPU, where PyTorch had to flush its cache and retry: {retries}."
    if report.object_store_peak_bytes > report.object_store_capacity_bytes / 20 > 0:
        peak, capacity = report.object_store_peak_bytes, report.object_store_capacity_bytes
        spill = f", and spilled {size(report.spill_peak_bytes)}" if report.spill_peak_bytes else ""
        store = "The nodes' object stores" if len(report.nodes) > 1 else "The object store"
        yield f"{store} peaked at {size(min(peak, capacity))} of {size(capacity)}{spill}."
    counts = {EVENTS[e].summary if e in EVENTS else e: n for e, n in report.events.items()}
    if report.verdict:  # Workers are then ended with the job, and an older Ray kills by SIGTERM.
        counts.pop(EVENTS["worker_terminated"].summary, None)
    if counts:
        yield " ".join(f"{name}: {count}." for name, count in counts.items())
    yield from _guard_lines(report)
    yield from _node_lines(report)
    yield from report.caveats
    yield from request_lines(report)
    if report.gate:
        yield gate_line(report)


def request_lines(report: Report) -> list[str]:
    """Returns a size for each kind of node. What holds for several kinds is said once."""
    sizes, advice = [], dict[str, str]()
    for request in report.requests or filter(None, [report.request]):
        first, *others = request.reasons or [""]
        kind = f" for {'each' if request.nodes > 1 else 'the'} {request.kind}" * bool(request.kind)
        sizes.append(f"Next time request {size(request.memory_bytes)}{kind}: {first}")
        for line in others:  # The first is that of the largest kind.
            advice.setdefault(line.partition(": ")[0], line)
    return [*sizes, *advice.values()]


def gate_line(report: Report) -> str:
    """Returns the outcome of --max-growth with its reason, or "" for a run without it."""
    if not (gate := report.gate):
        return ""
    most = rate(gate.max_growth_bytes_per_second)
    if gate.outcome == "growing" and (group := report.grower):
        name, growth = report.what_grew(group) + where_it_grew(group), rate(group.any_growth)
        what = f"the peaks of {name} rose" if group.peaks_rise else f"{name} grew"
        return f"--max-growth failed: {what} {growth}, more than {most}."
    if gate.outcome != "too_short":
        buffers = [g.group for g in report.groups if g.is_buffer and g.any_growth]
        but = f" but the buffer in {' and '.join(buffers)}" if buffers else ""
        return f"--max-growth passed: nothing{but} grew more than {most}."
    if report.unwatched:
        names = listed([report.name_of(each) for each in report.unwatched])
        return f"--max-growth cannot judge this job: it ran unwatched on {names}."
    if report.workers_unseen:
        which = "not all of its workers were" if report.has_workers else "none of its workers was"
        return f"--max-growth cannot judge this job: {which} seen."
    if not report.is_too_short and (group := report.doubtful(gate.max_growth_bytes_per_second)):
        return (
            f"--max-growth cannot tell: {group.group} rose in too few steps to judge, and may be"
            f" growing {rate(group.possible_growth_bytes_per_second)}. Run the job for longer."
        )
    return (
        f"--max-growth: {duration(report.work_seconds)} of work is too short to judge; it takes"
        f" {LEAST_WORK_SECONDS:.0f} s."
    )


def _guard_lines(report: Report) -> Iterator[str]:
    """Yields a line for each kind of act of the guard, and each class."""
    same: dict[tuple[str, str], list[str]] = {}
    for notice in report.notices:
        if notice.kind in KINDS and "guard" in notice.kind.lower():
            texts = same.setdefault((notice.kind, notice.group or ""), [])
            texts += [notice.text] * (1 + len(notice.also_on))
    for (kind, group), texts in same.items():
        counted = f"{KINDS[kind].summary}: {group or 'the node'}, {len(texts)} times."
        yield texts[0] if len(texts) == 1 else counted


def when_and_where(report: Report) -> str:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(report.started))
    return f"{when} {'from' if report.is_on_a_cluster else 'on'} {report.hostname}"


def notice_lines(report: Report) -> Iterator[str]:
    for notice in report.notices:
        yield f"{duration(notice.time - report.started):>8}  {notice.text}"
        yield from (f"{'':8}  {line}" for line in notice.details)
        if notice.also_on:
            yield f"{'':8}  The same on {listed(notice.also_on, 8)}."


def node_rows(report: Report) -> list[Sequence[str]]:
    """Returns a heading, and a row for each of the nodes that matter most."""
    rows: list[Sequence[str]] = [("NODE", "JOB'S PEAK", "NODE'S PEAK", "OF", "STATE")]
    in_trouble_first = sorted(report.nodes, key=lambda each: each.state == "watched")
    for each in in_trouble_first[:_TABLE_NODES]:
        sizes = each.peak_bytes, each.used_peak_bytes, each.limit_bytes
        peak, used, limit = (size(n) if n else "" for n in sizes)
        state = each.state * (each.state != "watched")
        rows.append((report.name_of(each) + " (head)" * each.is_head, peak, used, limit, state))
    if (more := len(report.nodes) - _TABLE_NODES) > 0:
        rows.append((f"and {more} more, in --json", "", "", "", ""))
    return rows


def group_rows(report: Report) -> list[Sequence[str]]:
    """Returns a heading, and a row for each class."""
    heading = "GROUP", "PROCESSES", "NODES", "PEAK", "GROWTH/MIN", "FASTEST ON", "GPU", "OVERFLOWS"
    rows: list[Sequence[str]] = [heading]
    for each in report.groups:
        gpu = size(each.gpu_peak_bytes) if each.gpu_peak_bytes else ""
        growth = _signed(60 * each.growth_bytes_per_second)
        counts = each.processes, each.nodes * (len(report.nodes) > 1), each.token_overflows
        processes, nodes, overflows = (str(count or "") for count in counts)
        figures = size(each.peak_bytes), growth, each.fastest_node * bool(growth), gpu
        rows.append((each.group, processes, nodes, *figures, overflows))
    return rows


def method_rows(report: Report) -> list[Sequence[str]]:
    """Returns a heading, and a row for each of the few methods that add most."""
    rows: list[Sequence[str]] = [("METHOD", "CALLS", "RISE", "MORE EACH TIME", "GPU RISE", "MORE")]
    for each in report.methods[:_TABLE_METHODS]:
        if each.largest_rise >= LEAST_RISE:
            host, gpu = (
                size(rise) if rise else "" for rise in (each.rise_bytes, each.gpu_rise_bytes)
            )
            more = _signed(each.growth_of_one), _signed(each.gpu_growth_bytes_per_call)
            rows.append((each.name, f"{each.calls:,}", host, more[0], gpu, more[1]))
    return rows


def comparison_rows(report: Report, baseline: Report) -> list[Sequence[str]]:
    """Returns a heading, the whole job, and then the rest by the size of their change."""
    now, before = _figures(report), _figures(baseline)
    rows: list[Sequence[str]] = [("", "PEAK", "WAS", "CHANGE", "GROWTH/MIN", "WAS")]
    change = {name: now.get(name, (0,))[0] - before.get(name, (0,))[0] for name in now | before}
    for name in sorted(change, key=lambda name: (name != "the whole job", -abs(change[name]))):
        peaks = [size(each[name][0]) if name in each else "-" for each in (now, before)]
        growth = [_signed(60 * each[name][1]) if name in each else "" for each in (now, before)]
        rows.append((name, *peaks, _signed(change[name]), *growth))
    for event in report.events | baseline.events:
        count, was = report.events.get(event, 0), baseline.events.get(event, 0)
        rows.append((event, str(count), str(was), f"{count - was:+}", "", ""))
    return rows


def _figures(report: Report) -> dict[str, tuple[int, float]]:
    growth = sum(each.growth_bytes_per_second for each in report.groups)
    # Nodes have new names in each run, so only the fullest of each kind can be compared.
    others = {f"GPU {g.gpu}": g.peak_bytes for g in sorted(report.gpus, key=lambda g: g.peak_bytes)}
    nodes = sorted(report.nodes, key=lambda each: each.peak_bytes or 0) * (len(report.nodes) > 1)
    for node in nodes:
        others[f"the {'head' if node.is_head else 'fullest worker'} node"] = node.peak_bytes or 0
    others |= {f"{m.name}, its rise": m.phase_bytes for m in report.methods if m.phase_bytes}
    others["spilled to disk"] = report.spill_peak_bytes
    return {
        "the whole job": (report.peak_bytes, growth),
        **{each.group: (each.peak_bytes, each.growth_bytes_per_second) for each in report.groups},
        **{name: (peak, 0.0) for name, peak in others.items() if peak},
    }


def _signed(count: float) -> str:
    return f"{'+' if count > 0 else ''}{size(count)}" if count else ""
