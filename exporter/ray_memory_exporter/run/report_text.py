"""A report for people: the few lines that end a run, the whole of it, and two side by side."""

import signal
import time
from collections.abc import Iterator, Sequence

from ray_memory_exporter.attribution.group_sums import OBJECT_STORE
from ray_memory_exporter.notices.kinds import EVENTS, KINDS
from ray_memory_exporter.notices.wording import rate
from ray_memory_exporter.run.report import (
    LEAST_WORK_SECONDS,
    Gate,
    GroupReport,
    MethodReport,
    Report,
)
from ray_memory_exporter.support.text import duration, size

_CLOSING_GROUPS, _CLOSING_METHODS, _TABLE_METHODS = 3, 3, 10
_LEAST_RISE = 1 << 20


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
    card = max((gpu.capacity_bytes for gpu in report.gpus), default=0)
    return [
        each
        for each in report.methods
        if each.growth_bytes_per_call
        or (each.phase_bytes or 0) > report.peak_bytes / 20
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
        if rise and rise >= _LEAST_RISE
    ]
    calls = "1 call" if method.calls == 1 else f"{method.calls:,} calls"
    return f"{method.name} ({calls}) adds at most {'; '.join(parts) or size(method.largest_rise)}"


def headline(report: Report) -> str:
    peak = f", and peaked at {size(report.peak_bytes)}" if report.peak_bytes else ""
    if peak and report.memory_limit_bytes:
        peak += f" of its {size(report.memory_limit_bytes)}"
    return f"{report.program} {_how_it_ended(report)}{peak}."


def _how_it_ended(report: Report) -> str:
    status, length = report.exit_status, duration(report.ended - report.started)
    if status is None:
        return f"had run for {length} when last seen"
    if status >= 0:
        return f"exited with {status} after {length}" if status else f"finished in {length}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was ended by {names.get(-status, f'signal {-status}')} after {length}"


def _group_line(group: GroupReport) -> str:
    name = group.group + (f" ({group.processes} processes)" if group.processes > 1 else "")
    gpu = f", {size(group.gpu_peak_bytes)} of GPU memory" if group.gpu_peak_bytes else ""
    growth = group.growth_bytes_per_second
    verb = "filling its buffer by" if group.is_buffer else "growing"
    return f"{name}: {size(group.peak_bytes)}{gpu}{f', {verb} {rate(growth)}' if growth else ''}"


def findings(report: Report) -> Iterator[str]:
    """All but the groups."""
    if report.gpus:
        fullest = max(report.gpus, key=lambda each: each.peak_bytes)
        name = f"GPU {fullest.gpu}" + (
            f", the fullest of {len(report.gpus)}," * (len(report.gpus) > 1)
        )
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
        yield f"The object store peaked at {size(min(peak, capacity))} of {size(capacity)}{spill}."
    counts = {EVENTS[e].summary if e in EVENTS else e: n for e, n in report.events.items()}
    if counts:
        yield " ".join(f"{name}: {count}." for name, count in counts.items())
    yield from _guard_lines(report)
    yield from report.caveats
    if report.request:
        first, *others = report.request.reasons or [""]
        yield f"Next time request {size(report.request.memory_bytes)}: {first}"
        yield from others
    if report.gate:
        yield _gate_line(report, report.gate)


def _gate_line(report: Report, gate: Gate) -> str:
    most, fastest = rate(gate.max_growth_bytes_per_second), report.fastest
    rising, floor_growth = report.rising, fastest.growth_bytes_per_second if fastest else 0
    if gate.outcome == "growing" and rising and rising.any_growth > floor_growth:
        method = report.rising_method(rising.group)
        name, growth = method.name if method else rising.group, rate(rising.any_growth)
        return f"--max-growth failed: the peaks of {name} rose {growth}, more than {most}."
    if gate.outcome == "growing" and fastest:
        growth = rate(fastest.growth_bytes_per_second)
        return f"--max-growth failed: {fastest.group} grew {growth}, more than {most}."
    if gate.outcome != "too_short":
        buffers = [g.group for g in report.groups if g.is_buffer and g.any_growth]
        but = f" but the buffer in {' and '.join(buffers)}" if buffers else ""
        return f"--max-growth passed: nothing{but} grew more than {most}."
    if report.workers_unseen:
        return "--max-growth cannot judge this job: none of its workers was seen."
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
    """A line for each kind of act and each class. `report` lists every single one."""
    same: dict[tuple[str, str], list[str]] = {}
    for notice in report.notices:
        if notice.kind in KINDS and "guard" in notice.kind.lower():
            same.setdefault((notice.kind, notice.group or ""), []).append(notice.text)
    for (kind, group), texts in same.items():
        counted = f"{KINDS[kind].summary}: {group or 'the node'}, {len(texts)} times."
        yield texts[0] if len(texts) == 1 else counted


def when_and_where(report: Report) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M', time.localtime(report.started))} on {report.hostname}"


def notice_lines(report: Report) -> Iterator[str]:
    for notice in report.notices:
        yield f"{duration(notice.time - report.started):>8}  {notice.text}"
        yield from (f"{'':8}  {line}" for line in notice.details)


def group_rows(report: Report) -> list[Sequence[str]]:
    """The first row is the heading."""
    rows: list[Sequence[str]] = [("GROUP", "PROCESSES", "PEAK", "GROWTH/MIN", "GPU", "OVERFLOWS")]
    for each in report.groups:
        gpu = size(each.gpu_peak_bytes) if each.gpu_peak_bytes else ""
        growth = _signed(60 * each.growth_bytes_per_second)
        counts = [str(count or "") for count in (each.processes, each.token_overflows)]
        rows.append((each.group, counts[0], size(each.peak_bytes), growth, gpu, counts[1]))
    return rows


def method_rows(report: Report) -> list[Sequence[str]]:
    """Returns a heading, and a row for each of the few methods that add most."""
    rows: list[Sequence[str]] = [("METHOD", "CALLS", "RISE", "MORE EACH TIME", "GPU RISE", "MORE")]
    for each in report.methods[:_TABLE_METHODS]:
        if each.largest_rise >= _LEAST_RISE:
            host, gpu = (
                size(rise) if rise else "" for rise in (each.rise_bytes, each.gpu_rise_bytes)
            )
            more = _signed(each.growth_of_one), _signed(each.gpu_growth_bytes_per_call)
            rows.append((each.name, f"{each.calls:,}", host, more[0], gpu, more[1]))
    return rows


def comparison_rows(report: Report, baseline: Report) -> list[Sequence[str]]:
    """The whole job, and then the largest change first."""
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
    others = {f"GPU {each.gpu}": each.peak_bytes for each in report.gpus}
    others |= {f"{m.name}, its rise": m.phase_bytes for m in report.methods if m.phase_bytes}
    others["spilled to disk"] = report.spill_peak_bytes
    return {
        "the whole job": (report.peak_bytes, growth),
        **{each.group: (each.peak_bytes, each.growth_bytes_per_second) for each in report.groups},
        **{name: (peak, 0.0) for name, peak in others.items() if peak},
    }


def _signed(count: float) -> str:
    return f"{'+' if count > 0 else ''}{size(count)}" if count else ""
