"""An incident's figures in the shape of a report, so that one page can draw either."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from statistics import median_low

from ray_memory_exporter.attribution.group_sums import UNATTRIBUTED
from ray_memory_exporter.deaths.incident import Incident, ProcessState
from ray_memory_exporter.run.report import (
    VERSION,
    Curve,
    GpuReport,
    GroupReport,
    Layer,
    Mark,
    MethodReport,
    NodeReport,
    Report,
)

_History = Sequence[tuple[float, int]]


def figures_of(incident: Incident) -> Report:
    report = Report(VERSION, [], hostname=incident.hostname, started=incident.time)
    for group in sorted(incident.groups, key=lambda each: -_peak(each.history)):
        if group.role != UNATTRIBUTED:
            peak = max(group.memory_bytes or 0, _peak(group.history))
            report.groups.append(GroupReport(group.group, peak, 0.0, group.role, group.processes))
    report.methods = _methods(_processes(incident))
    report.gpus = [
        GpuReport(each.gpu, "", max(each.used_bytes, _peak(each.history)), each.capacity_bytes)
        for each in incident.gpus
    ]
    curves = [curve for curve in (_host(incident), _gpu(incident)) if curve and curve.times[1:]]
    report.nodes = [NodeReport("", incident.hostname, 0, curves=curves)]
    return report


def _processes(incident: Incident) -> Iterable[ProcessState]:
    """A victim may be among the largest processes too."""
    return {(p.ray_session, p.pid): p for p in (*incident.victims, *incident.processes)}.values()


def _peak(history: _History) -> int:
    return max((size for _, size in history), default=0)


def _methods(processes: Iterable[ProcessState]) -> list[MethodReport]:
    found: dict[tuple[str, str], MethodReport] = {}
    for process in processes:
        on_gpus = [method for share in process.gpu_memory for method in share.methods]
        for name in dict.fromkeys(method.method for method in (*process.methods, *on_gpus)):
            key = process.group, name
            row = found.setdefault(key, MethodReport(*key, is_task=process.role == "task"))
            host, gpu = (
                [call for method in methods if method.method == name for call in method.calls]
                for methods in (process.methods, on_gpus)
            )
            row.calls += max(sum(call.calls for call in calls) for calls in (host, gpu))
            row.rise_bytes = max([row.rise_bytes or 0, *(call.rise_bytes for call in host)])
            row.gpu_rise_bytes = max([row.gpu_rise_bytes or 0, *(call.rise_bytes for call in gpu)])
    return sorted(found.values(), key=lambda each: -each.largest_rise)


def _host(incident: Incident) -> Curve:
    scope = incident.scope
    used = sorted(scope.history)
    if used and (scope.peak_bytes or 0) > _peak(used):  # It fell between two readings.
        used.append((max(incident.time, used[-1][0]), scope.peak_bytes or 0))
    classes = ((each.group, each.role, each.history) for each in incident.groups)
    curve = _curve(None, scope.kill_threshold_bytes or 0, used, classes)
    curve.marks = [Mark(incident.time, incident.event)] * (incident.event != "gpu_oom")
    return curve


def _gpu(incident: Incident) -> Curve | None:
    """Returns the curve of the GPU that ran out or, where that is not known, of the fullest."""
    failed = incident.allocation.gpu if incident.allocation else None
    cards = (each for each in incident.gpus if each.history)
    if not (card := max(cards, key=lambda c: (c.gpu == failed, c.used_bytes), default=None)):
        return None
    classes = (
        (process.group, process.role, share.history)
        for process in _processes(incident)
        for share in process.gpu_memory
        if share.gpu == card.gpu
    )
    curve = _curve(card.gpu, card.capacity_bytes, sorted(card.history), classes)
    curve.marks = [Mark(incident.time, incident.event)]
    return curve


def _curve(
    gpu: str | None, limit: int, used: _History, classes: Iterable[tuple[str, str, _History]]
) -> Curve:
    times = [time for time, _ in used]
    layers: dict[tuple[str, str], Layer] = {}
    for group, role, history in classes:
        layer = layers.setdefault((group, role), Layer(group, role, [0] * len(times)))
        own = sorted(history)
        own_times = [time for time, _ in own]
        for index, time in enumerate(times):
            # A total is the peak since the reading before, when a victim was still there.
            if own and own_times[0] <= time and times[max(0, index - 1)] <= own_times[-1]:
                layer.bytes[index] += own[bisect_right(own_times, time) - 1][1]
    totals = [size for _, size in used]
    # The file has only the leading classes. Any more than their usual gap is a brief peak.
    gaps = [
        max(0, n - sum(each.bytes[i] for each in layers.values())) for i, n in enumerate(totals)
    ]
    usual = median_low(gaps or [0])
    rest = Layer("", "rest", [min(gap, usual) for gap in gaps])
    return Curve(gpu, limit, times, totals, [*layers.values(), rest])
