"""The JSON of `status --json` and of the status page. Sizes are bytes; null is "not measured"."""

from collections.abc import Mapping, Sequence

from ray_memory_exporter import __version__
from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.history.levels import Holder, Resource, Subject, memory_of
from ray_memory_exporter.history.series import Past
from ray_memory_exporter.model.events import CAUSES
from ray_memory_exporter.model.readings import Disk
from ray_memory_exporter.model.snapshot import (
    Event,
    Gpu,
    GpuLabels,
    Group,
    MethodUsage,
    ProcessInfo,
    ProcessUsage,
    Raylet,
    Scope,
    Snapshot,
    Writer,
)
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.kinds import EVENTS, NoticeKind
from ray_memory_exporter.notices.thresholds import numbers
from ray_memory_exporter.views.status_summary import Json as Json
from ray_memory_exporter.views.status_summary import summarized
from ray_memory_exporter.views.status_trends import Trends

_BRIEF_INCIDENTS, _BRIEF_METHODS = 3, 20


def report(
    snapshot: Snapshot,
    past: Past,
    outlook: Outlook,
    notices: NoticeBoard,
    incidents: Sequence[Json] = (),
    brief: bool = False,
) -> Json:
    """A brief report is for those who ask often: its size does not depend on the processes."""
    trends = Trends(snapshot, past, outlook, notices.levels, brief)
    counts_logs = snapshot.collects("logs")
    groups = sorted(snapshot.groups, key=lambda group: -(group.memory or 0))
    fields: Json = {
        "version": __version__,
        "time": snapshot.time,
        "hostname": snapshot.hostname,
        "thresholds": numbers(notices.levels.thresholds),
        "history_times": trends.times(),
        "scopes": [_scope(scope, trends) for scope in snapshot.scopes],
        "groups": [_group(group, trends, counts_logs) for group in groups],
        "methods": [
            _method(each) for each in snapshot.methods[: _BRIEF_METHODS if brief else None]
        ],
        "gpus": [_gpu(gpu, trends) for gpu in snapshot.gpus],
        "raylets": [_raylet(raylet, trends) for raylet in snapshot.raylets],
        "disks": [
            _disk(disk, snapshot.writers.get(disk.device), trends) for disk in snapshot.disks
        ],
        "warnings": trends.warnings(),
        "notices": [notice.to_json() for notice in notices.standing()],
        "incidents": [incident | _about(incident["event"]) for incident in incidents],
        "events": [_event(event) for event in reversed(past.events)],
        "recent_notices": [notice.to_json() for notice in reversed(notices.recent())],
        "collectors": {collector.name: collector.success for collector in snapshot.collectors},
        "blind_spots": [dict(vars(spot)) for spot in snapshot.blind_spots],
    }
    fields = summarized(fields)
    if brief:
        del fields["events"], fields["recent_notices"], fields["incidents"][_BRIEF_INCIDENTS:]
        return fields
    processes = sorted(snapshot.processes, key=lambda process: -process.memory)
    return fields | {"processes": [_process(each, trends, counts_logs) for each in processes]}


def _about(event: str) -> Json:
    """An event from the user's own patterns has only its name."""
    kind = EVENTS.get(event) or NoticeKind(event, "info", event)
    about = {"summary": kind.summary, "severity": kind.severity, "runbook": kind.runbook or None}
    return about | {"cause": CAUSES.get(event)}


def _event(event: Event) -> Json:
    names = "time", "scope", "event", "count", "ray_session", "node_id", "group"
    fields = {name: getattr(event, name) for name in names}
    return fields | {"pids": list(event.pids)} | _about(event.event)


def _by_gpu(sizes: Mapping[GpuLabels, int], holder: Holder, trends: Trends) -> list[Json]:
    return [
        {**gpu._asdict(), "bytes": size, **trends.of(Subject(Resource("gpu", tuple(gpu)), holder))}
        | trends.of_allocators(gpu, holder)
        for gpu, size in sizes.items()
    ]


def _scope(scope: Scope, trends: Trends) -> Json:
    return {
        "scope": scope.name,
        "ray_pod": scope.ray_pod,
        "ray_namespace": scope.ray_namespace,
        "used_bytes": scope.used,
        "peak_bytes": scope.peak,
        "limit_bytes": scope.limit,
        "kill_threshold_bytes": scope.kill_threshold,
        "omitted_processes": scope.omitted_processes,
        "omitted_groups": scope.omitted_groups,
        **trends.of_resource(memory_of(scope.name)),
    }


def _group(group: Group, trends: Trends, counts_logs: bool) -> Json:
    labels = group.labels
    return {
        **labels._asdict(),
        "memory_bytes": group.memory,
        "processes": group.processes,
        "gpu_memory": _by_gpu(group.gpu_memory, labels, trends),
        "token_overflows": group.token_overflows if counts_logs else None,
        "token_clip_ratios": dict(group.clip_ratios),
        **trends.of_overflows(labels),
        **trends.of(Subject(memory_of(labels.scope), labels)),
    }


def _process(process: ProcessUsage, trends: Trends, counts_logs: bool) -> Json:
    return {
        **process.labels._asdict(),
        "pid": int(process.labels.pid),
        **(process.info._asdict() if process.info else dict.fromkeys(ProcessInfo._fields, "")),
        "start_time": process.started,
        "memory_bytes": process.memory,
        "children_memory_bytes": process.children_memory,
        "peak_bytes": process.peak,
        "gpu_memory": _by_gpu(process.gpu_memory, process.identity, trends),
        "owned_object_bytes": dict(process.owned_objects),
        "token_overflows": process.token_overflows if counts_logs else None,
        **trends.of(Subject(memory_of(process.labels.scope), process.identity)),
    }


def _method(usage: MethodUsage) -> Json:
    return {
        **usage.group._asdict(),
        "method": usage.method,
        "calls": usage.calls,
        "rise_bytes": usage.rise,
        "gpu_rise_bytes": usage.gpu_rise,
    }


def _gpu(gpu: Gpu, trends: Trends) -> Json:
    return {
        **gpu.labels._asdict(),
        "model": gpu.model,
        "driver_version": gpu.driver_version,
        "used_bytes": gpu.used,
        "capacity_bytes": gpu.capacity,
        **trends.of_allocators(gpu.labels, None),
        **trends.of_resource(Resource("gpu", tuple(gpu.labels))),
    }


def _raylet(raylet: Raylet, trends: Trends) -> Json:
    return {
        "scope": raylet.scope,
        "ray_session": raylet.ray_session,
        "node_id": raylet.node_id,
        "up": raylet.up,
        "actor_names_known": raylet.knows_actor_names,
        "object_store_used_bytes": raylet.store_used,
        "object_store_capacity_bytes": raylet.store_capacity,
        "object_store": trends.of_resource(Resource("object_store", raylet.labels)),
        "spill_bytes": dict(raylet.spill_bytes),
        "spill": {
            device: trends.of_resource(Resource("spill", (*raylet.labels, device)))
            for device in raylet.spill_bytes
        },
    }


def _disk(disk: Disk, writer: Writer | None, trends: Trends) -> Json:
    return {
        "device": disk.device,
        "available_bytes": disk.available,
        "capacity_bytes": disk.capacity,
        "threshold_ratio": disk.threshold,
        "paths": [{"path": path, "purpose": purpose} for path, purpose in disk.paths],
        "writer": writer and {"name": writer.name, "burst_bytes": writer.size},
        **trends.of_resource(Resource("disk", (disk.device,))),
    }
