"""The JSON of `status --json` and of the status page. Sizes are bytes; null is "not measured"."""

from collections.abc import Iterator, Sequence

from ray_memory_exporter import __version__
from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.history.calls import LARGE
from ray_memory_exporter.history.levels import Resource, Subject, memory_of
from ray_memory_exporter.history.series import Past
from ray_memory_exporter.model.events import CAUSES
from ray_memory_exporter.model.readings import Disk
from ray_memory_exporter.model.snapshot import (
    Event,
    Gpu,
    Group,
    GroupLabels,
    Identity,
    MethodUsage,
    Raylet,
    Scope,
    Snapshot,
    Writer,
)
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.kinds import EVENTS, NoticeKind
from ray_memory_exporter.notices.thresholds import numbers
from ray_memory_exporter.views.status_processes import ProcessRows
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
    only_leaders: bool = False,
) -> Json:
    """The last two are for those who ask often: the size then stops growing with the processes."""
    trends = Trends(snapshot, past, outlook, notices.levels, brief)
    groups = sorted(snapshot.groups, key=lambda group: -(group.memory or 0))
    methods = [*snapshot.methods, *_earlier_methods(snapshot, past)]
    methods.sort(key=lambda each: -max(each.rise or 0, each.gpu_rise or 0))
    fields: Json = {
        "version": __version__,
        "time": snapshot.time,
        "hostname": snapshot.hostname,
        "thresholds": numbers(notices.levels.thresholds),
        "history_times": trends.times(),
        "scopes": [_scope(scope, trends) for scope in snapshot.scopes],
        "groups": [_group(group, trends) for group in groups],
        "methods": [_method(each) for each in methods[: _BRIEF_METHODS if brief else None]],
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
    rows = ProcessRows(snapshot, outlook, trends)
    return fields | {
        "ended_groups": list(trends.ended_groups({group.labels for group in groups})),
        "process_count": len(rows.everyone),
        "processes": rows.listed(only_leaders),
    }


def _earlier_methods(snapshot: Snapshot, past: Past) -> Iterator[MethodUsage]:
    """Yields those that the history has from before a restart, until they are called again."""
    groups, known = {each.labels for each in snapshot.groups}, {m[:2] for m in snapshot.methods}
    rises: dict[tuple[GroupLabels, str], dict[str, int]] = {}
    calls: dict[tuple[GroupLabels, str], dict[Identity, int]] = {}
    for resource, records in past.calls.items():
        for (process, method), entries in records.items() if resource.kind != "disk" else ():
            if (key := (process.group, method)) not in known and process.group in groups:
                own = rises.setdefault(key, {})
                own[resource.kind] = max(own.get(resource.kind, 0), entries[-1].rise)
                calls.setdefault(key, {})[process] = sum(each.calls for each in entries)
    for key, own in rises.items():
        if max(own.values()) >= LARGE:
            yield MethodUsage(*key, sum(calls[key].values()), own.get("memory"), own.get("gpu"))


def _about(event: str) -> Json:
    """An event from the user's own patterns has only its name."""
    kind = EVENTS.get(event) or NoticeKind(event, "info", event)
    about = {"summary": kind.summary, "severity": kind.severity, "runbook": kind.runbook or None}
    return about | {"cause": CAUSES.get(event)}


def _event(event: Event) -> Json:
    names = "time", "scope", "event", "count", "ray_session", "node_id", "group"
    fields = {name: getattr(event, name) for name in names}
    return fields | {"pids": list(event.pids)} | _about(event.event)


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


def _group(group: Group, trends: Trends) -> Json:
    labels = group.labels
    return {
        **labels._asdict(),
        "memory_bytes": group.memory,
        "processes": group.processes,
        "gpu_memory": trends.by_gpu(group.gpu_memory, labels),
        "token_clip_ratios": dict(group.clip_ratios),
        **trends.of_overflows(labels, group.token_overflows),
        **trends.of(Subject(memory_of(labels.scope), labels)),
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
