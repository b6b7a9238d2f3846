"""The JSON of `status --json` and of the status page. Sizes are bytes; null is "not measured"."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ray_memory_exporter import __version__
from ray_memory_exporter.recent import Past, Subject
from ray_memory_exporter.snapshot import (
    Gpu,
    GpuLabels,
    Group,
    ProcessInfo,
    ProcessUsage,
    Scope,
    Snapshot,
)

Json = dict[str, Any]


def report(snapshot: Snapshot, past: Past, incidents: Sequence[Json] = ()) -> Json:
    groups = sorted(snapshot.groups, key=lambda group: -(group.memory or 0))
    processes = sorted(snapshot.processes, key=lambda process: -process.memory)
    counts_logs = snapshot.collects("logs")
    return {
        "version": __version__,
        "time": snapshot.time,
        "hostname": snapshot.hostname,
        "history_times": [round(time, 1) for time in past.times],
        "scopes": [_scope(scope, past) for scope in snapshot.scopes],
        "groups": [_group(group, past, counts_logs) for group in groups],
        "processes": [_process(process, past, counts_logs) for process in processes],
        "gpus": [_gpu(gpu) for gpu in snapshot.gpus],
        "raylets": [
            {
                "scope": raylet.scope,
                "ray_session": raylet.ray_session,
                "node_id": raylet.node_id,
                "up": raylet.up,
                "object_store_used_bytes": raylet.store_used,
                "object_store_capacity_bytes": raylet.store_capacity,
                "spill_bytes": dict(raylet.spill_bytes),
            }
            for raylet in snapshot.raylets
        ],
        "disks": [
            {
                "device": disk.device,
                "available_bytes": disk.available,
                "capacity_bytes": disk.capacity,
                "threshold_ratio": disk.threshold,
                "paths": [{"path": path, "purpose": purpose} for path, purpose in disk.paths],
            }
            for disk in snapshot.disks
        ],
        "events": [vars(event) | {"pids": list(event.pids)} for event in reversed(past.events)],
        "incidents": list(incidents),
        "collectors": {collector.name: collector.success for collector in snapshot.collectors},
        "blind_spots": [dict(vars(spot)) for spot in snapshot.blind_spots],
    }


def _trend(subject: Subject, past: Past) -> Json:
    """`history_bytes` has one value for each of `history_times`."""
    growth = past.growth(subject)
    return {
        "growth_bytes_per_second": None if growth is None else round(growth),
        "history_bytes": [None if math.isnan(v) else int(v) for v in past.series.get(subject, ())],
    }


def _by_gpu(sizes: Mapping[GpuLabels, int]) -> list[Json]:
    return [{**gpu._asdict(), "bytes": size} for gpu, size in sizes.items()]


def _scope(scope: Scope, past: Past) -> Json:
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
        **_trend(scope.name, past),
    }


def _group(group: Group, past: Past, counts_logs: bool) -> Json:
    return {
        **group.labels._asdict(),
        "memory_bytes": group.memory,
        "processes": group.processes,
        "gpu_memory": _by_gpu(group.gpu_memory),
        "token_overflows": group.token_overflows if counts_logs else None,
        "token_clip_ratios": dict(group.clip_ratios),
        **_trend(group.labels, past),
    }


def _process(process: ProcessUsage, past: Past, counts_logs: bool) -> Json:
    return {
        **process.labels._asdict(),
        "pid": int(process.labels.pid),
        **(process.info._asdict() if process.info else dict.fromkeys(ProcessInfo._fields, "")),
        "start_time": process.started,
        "memory_bytes": process.memory,
        "children_memory_bytes": process.children_memory,
        "peak_bytes": process.peak,
        "gpu_memory": _by_gpu(process.gpu_memory),
        "owned_object_bytes": dict(process.owned_objects),
        "token_overflows": process.token_overflows if counts_logs else None,
        **_trend(process.labels, past),
    }


def _gpu(gpu: Gpu) -> Json:
    return {
        **gpu.labels._asdict(),
        "model": gpu.model,
        "driver_version": gpu.driver_version,
        "used_bytes": gpu.used,
        "capacity_bytes": gpu.capacity,
    }
