"""Makes one report of those of a job's nodes. With one node, its figures stay as they are."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from ray_memory_exporter.run.report import GroupReport, MethodReport, Report
from ray_memory_exporter.support.text import listed

T = TypeVar("T")
_Named = tuple[str, T]  # with the name of its node


def merged(base: Report, reports: Sequence[_Named[Report]]) -> Report:
    """Returns `base` with the nodes' figures. A node has a report for each job that it served."""
    several = len({name for name, _ in reports}) > 1
    working = [each for _, each in reports if each.has_workers] or [each for _, each in reports]
    is_judged = any(not each.is_too_short for each in working)
    groups: dict[str, list[_Named[GroupReport]]] = {}
    methods: dict[tuple[str, str], list[MethodReport]] = {}
    caveats: dict[str, list[str]] = {}
    events: Counter[str] = Counter()
    for name, report in reports:
        for group in report.groups:
            group = _unjudged(group) if is_judged and report.is_too_short else group
            groups.setdefault(group.group, []).append((name, group))
        for method in report.methods:
            methods.setdefault((method.group, method.method), []).append(method)
        for caveat in report.caveats:
            caveats.setdefault(caveat, []).append(name)
        events.update(report.events)
    gpus = {
        (name, gpu.gpu): replace(gpu, hostname=name * several)
        for name, report in sorted(reports, key=lambda each: each[1].peak_bytes)
        for gpu in report.gpus
    }
    return replace(
        base,
        groups=sorted((_group(g, several) for g in groups.values()), key=lambda g: -g.peak_bytes),
        methods=sorted(map(_method, methods.values()), key=lambda each: -each.largest_rise),
        gpus=list(gpus.values()),
        events=dict(events),
        caveats=[f"On {listed(on)}: {text}" if several else text for text, on in caveats.items()],
        work_seconds=max((each.work_seconds for each in working), default=0.0),
        workers_unseen=any(each.workers_unseen for each in working) or not reports,
        peak_bytes=_total(reports, lambda each: each.peak_bytes),
        object_store_peak_bytes=_total(reports, lambda each: each.object_store_peak_bytes),
        object_store_capacity_bytes=_total(reports, lambda each: each.object_store_capacity_bytes),
        spill_peak_bytes=_total(reports, lambda each: each.spill_peak_bytes),
    )


def _total(parts: Iterable[_Named[T]], figure: Callable[[T], int]) -> int:
    """Returns the sum of each node's highest."""
    highest: dict[str, int] = {}
    for name, part in parts:
        highest[name] = max(highest.get(name, 0), figure(part))
    return sum(highest.values())


def _unjudged(group: GroupReport) -> GroupReport:
    """Returns it with its growth as only possible: on a late node it may still be loading."""
    possible = max(group.any_growth, group.possible_growth_bytes_per_second)
    return replace(
        group,
        growth_bytes_per_second=0.0,
        peak_growth_bytes_per_second=0.0,
        possible_growth_bytes_per_second=possible if group.role != "system" else 0.0,
    )


def _group(parts: Sequence[_Named[GroupReport]], several: bool) -> GroupReport:
    """Merges a class. Its growth is the fastest node's, since each node has its own limit."""
    # A buffer that has outgrown its size on one node is a leak there.
    node, fastest = max(
        parts, key=lambda p: (p[1].any_growth * (not p[1].is_buffer), p[1].any_growth)
    )
    alike = [each for _, each in parts if each.is_buffer == fastest.is_buffer]
    return replace(
        fastest,
        role=next((each.role for _, each in parts if each.role != "other"), "other"),
        peak_bytes=_total(parts, lambda each: each.peak_bytes),
        processes=_total(parts, lambda each: each.processes),
        gpu_peak_bytes=_total(parts, lambda each: each.gpu_peak_bytes),
        token_overflows=sum(each.token_overflows for _, each in parts),
        growth_bytes_per_second=max(each.growth_bytes_per_second for each in alike),
        peak_growth_bytes_per_second=max(each.peak_growth_bytes_per_second for each in alike),
        possible_growth_bytes_per_second=max(g.possible_growth_bytes_per_second for g in alike),
        nodes=len({name for name, _ in parts}),
        fastest_node=node if several and fastest.any_growth else "",
    )


def _method(parts: Sequence[MethodReport]) -> MethodReport:
    """Merges a method. Its phase is that of the node where it rises fastest, or is largest."""

    def highest(figures: Iterable[int | None]) -> int | None:
        return max((each for each in figures if each is not None), default=None)

    return replace(
        max(parts, key=lambda each: (each.growth_bytes_per_second, each.phase_bytes or 0)),
        calls=sum(each.calls for each in parts),
        rise_bytes=highest(each.rise_bytes for each in parts),
        gpu_rise_bytes=highest(each.gpu_rise_bytes for each in parts),
        gpu_growth_bytes_per_call=max(each.gpu_growth_bytes_per_call for each in parts),
    )
