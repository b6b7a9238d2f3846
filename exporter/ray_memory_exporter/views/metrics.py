"""Snapshot -> Prometheus. Every family is built anew, so nothing that has ended lingers."""

from collections.abc import Iterable, Iterator
from typing import Any

from ray_memory_exporter import __version__
from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.history.levels import gpu_levels
from ray_memory_exporter.model.gpu_readings import Allocator
from ray_memory_exporter.model.snapshot import (
    EventCount,
    GpuLabels,
    GroupLabels,
    ProcessInfo,
    ProcessLabels,
    Snapshot,
)
from ray_memory_exporter.notices.thresholds import as_text, changed
from ray_memory_exporter.settings import ConfigFile
from ray_memory_exporter.views.alert_metrics import ALERT_FAMILIES, THRESHOLDS_FAMILY
from ray_memory_exporter.views.forecast_metrics import FORECAST_FAMILIES, Forecast
from ray_memory_exporter.views.guard_metrics import GUARD_FAMILIES
from ray_memory_exporter.views.metric_family import Family, Source

_G, _P, _GPU = GroupLabels._fields, ProcessLabels._fields, GpuLabels._fields
_SCOPE = ("scope",)
_RAYLET = ("scope", "ray_session", "node_id")
_DEVICE = ("device",)
_COLLECTOR = ("collector",)


def _allocators(snapshot: Snapshot) -> Iterator[tuple[tuple[str, ...], Allocator]]:
    for process in snapshot.processes if snapshot.allocators else ():
        for gpu, allocator in snapshot.allocators.get(process.identity, {}).items():
            yield process.labels + gpu, allocator


def _events(snapshot: Snapshot) -> list[EventCount]:
    """Without its collector an event would read 0 for ever."""
    kernel, logs = snapshot.collects("memory"), snapshot.collects("logs")
    return [e for e in snapshot.event_counts if (kernel if e.event == "kernel_oom_kill" else logs)]


FAMILIES: tuple[Family[Snapshot], ...] = (
    Family("raymem_scope_info", None, (*_SCOPE, "hostname", "ray_pod", "ray_namespace"),
           "Always 1. Names the node and the Ray pod of a scope.",
           lambda s: (((x.name, x.hostname, x.ray_pod, x.ray_namespace), 1)
                      for x in (*s.scopes, *s.ended_scopes))),
    Family("raymem_memory_used_bytes", "memory", _SCOPE,
           "Memory in use, as Ray's killer counts it.",
           lambda s: (((x.name,), x.used) for x in s.scopes)),
    Family("raymem_memory_peak_bytes", "memory", _SCOPE,
           "Highest memory usage in the last minute.",
           lambda s: (((x.name,), x.peak) for x in s.scopes)),
    Family("raymem_memory_limit_bytes", "memory", _SCOPE,
           "Memory limit of a scope.",
           lambda s: (((x.name,), x.limit) for x in s.scopes)),
    Family("raymem_memory_kill_threshold_bytes", "memory", _SCOPE,
           "Usage at which something is killed. With no raylet, 95% of the limit.",
           lambda s: (((x.name,), x.kill_threshold) for x in s.scopes)),

    Family("raymem_group_memory_bytes", "processes", _G,
           "Host memory of a group. A scope's groups add up to its usage.",
           lambda s: ((g.labels, g.memory) for g in s.groups)),
    Family("raymem_group_processes", "processes", _G,
           "Processes in a group, without their children.",
           lambda s: ((g.labels, g.processes) for g in s.groups if g.memory is not None)),
    Family("raymem_group_start_timestamp_seconds", "processes", _G,
           "When a group's first process started.",
           lambda s: ((g.labels, g.started) for g in s.groups if g.memory is not None)),
    Family("raymem_group_gpu_memory_bytes", "gpu", (*_G, *_GPU),
           "GPU memory of a group. A device's groups add up to its usage.",
           lambda s: ((g.labels + gpu, n) for g in s.groups for gpu, n in g.gpu_memory.items())),
    Family("raymem_group_token_overflows_total", "logs", _G,
           "Token overflows of a group, including its ended processes.",
           lambda s: ((g.labels, g.token_overflows) for g in s.groups)),
    Family("raymem_group_token_clip_ratio", "logs", (*_G, "sequence"),
           "Share of prompts or responses cut at the length limit, from verl's last step line.",
           lambda s: (((*g.labels, of), n) for g in s.groups for of, n in g.clip_ratios.items())),
    Family("raymem_omitted_groups", "processes", _SCOPE,
           "Groups that are summed into the overflow group.",
           lambda s: (((x.name,), x.omitted_groups) for x in s.scopes)),

    Family("raymem_method_memory_rise_bytes", "processes", (*_G, "method"),
           "The most host memory that one call added, in the method's last 10 minutes of use.",
           lambda s: (((*m.group, m.method), m.rise) for m in s.methods)),
    Family("raymem_method_gpu_memory_rise_bytes", "gpu", (*_G, "method"),
           "The most that a recent call added on one GPU. Needs the agent.",
           lambda s: (((*m.group, m.method), m.gpu_rise) for m in s.methods)),

    Family("raymem_process_memory_bytes", "processes", _P,
           "Estimated host memory of a process and its children.",
           lambda s: ((p.labels, p.memory) for p in s.processes)),
    Family("raymem_process_children_memory_bytes", "processes", _P,
           "The children's part of a process's memory.",
           lambda s: ((p.labels, p.children_memory) for p in s.processes)),
    Family("raymem_process_memory_peak_bytes", "processes", _P,
           "A process's highest memory in the last minute.",
           lambda s: ((p.labels, p.peak) for p in s.processes)),
    Family("raymem_process_start_timestamp_seconds", "processes", _P,
           "When a process started.",
           lambda s: ((p.labels, p.started) for p in s.processes)),
    Family("raymem_process_info", "processes", (*_P, *ProcessInfo._fields),
           "Always 1. The actor's name, job and rank, where known.",
           lambda s: ((p.labels + p.info, 1) for p in s.processes if p.info)),
    Family("raymem_process_gpu_memory_bytes", "gpu", (*_P, *_GPU),
           "GPU memory of a process and its children.",
           lambda s: ((p.labels + gpu, n) for p in s.processes for gpu, n in p.gpu_memory.items())),
    Family("raymem_process_gpu_allocated_bytes", "gpu", (*_P, *_GPU),
           "GPU memory that PyTorch's tensors hold. Needs the agent.",
           lambda s: ((labels, a.allocated) for labels, a in _allocators(s))),
    Family("raymem_process_gpu_reserved_bytes", "gpu", (*_P, *_GPU),
           "GPU memory that PyTorch has taken, for tensors and its cache.",
           lambda s: ((labels, a.reserved) for labels, a in _allocators(s))),
    Family("raymem_process_gpu_allocation_retries_total", "gpu", (*_P, *_GPU),
           "Allocations that the driver refused, so that PyTorch flushed its cache.",
           lambda s: ((labels, a.retries) for labels, a in _allocators(s))),
    Family("raymem_process_pinned_memory_bytes", "gpu", _P,
           "Host memory that PyTorch has pinned. Needs the agent.",
           lambda s: ((p.labels, s.pinned_memory.get(p.identity))
                      for p in s.processes if s.pinned_memory)),
    Family("raymem_process_object_store_bytes", "owned_objects", (*_P, "location"),
           "Objects that a process owns, on whichever node they lie.",
           lambda s: (((*p.labels, at), n)
                      for p in s.processes for at, n in p.owned_objects.items())),
    Family("raymem_process_token_overflows_total", "logs", _P,
           "Token overflows in a process's own log files.",
           lambda s: ((p.labels, p.token_overflows) for p in s.processes)),
    Family("raymem_omitted_processes", "processes", _SCOPE,
           "Processes that --max-processes leaves without a series.",
           lambda s: (((x.name,), x.omitted_processes) for x in s.scopes)),

    Family("raymem_gpu_info", "gpu", (*_GPU, "model", "driver_version"),
           "Always 1. A GPU's model and driver.",
           lambda s: (((*g.labels, g.model, g.driver_version), 1) for g in s.gpus)),
    Family("raymem_gpu_memory_used_bytes", "gpu", _GPU,
           "Memory of a GPU that is not free, the driver's reserve included.",
           lambda s: ((g.labels, g.used) for g in s.gpus)),
    Family("raymem_gpu_memory_cache_bytes", "gpu", _GPU,
           "The part of a GPU's usage that is PyTorch's cache. Needs the agent.",
           lambda s: ((x.resource.labels, x.used) for x in gpu_levels(s)
                      if x.resource.kind == "gpu_cache")),
    Family("raymem_gpu_memory_capacity_bytes", "gpu", _GPU,
           "Total memory of a GPU.",
           lambda s: ((g.labels, g.capacity) for g in s.gpus)),

    Family("raymem_raylet_up", None, _RAYLET,
           "1 while a raylet runs, 0 for an hour after it vanishes, absent after a clean stop.",
           lambda s: ((r.labels, r.up) for r in s.raylets)),
    Family("raymem_object_store_used_bytes", "object_store", _RAYLET,
           "Objects in a raylet's store. Fallback allocations can take it above the capacity.",
           lambda s: ((r.labels, r.store_used) for r in s.raylets)),
    Family("raymem_object_store_capacity_bytes", "object_store", _RAYLET,
           "Size of a raylet's object store.",
           lambda s: ((r.labels, r.store_capacity) for r in s.raylets)),
    Family("raymem_spill_bytes", "disk", (*_RAYLET, *_DEVICE),
           "A raylet's spill files on disk now.",
           lambda s: (((*r.labels, d), n) for r in s.raylets for d, n in r.spill_bytes.items())),

    Family("raymem_disk_info", "disk", (*_DEVICE, "path", "purpose"),
           "Always 1. A spill, fallback or log directory, or a mount that takes a job's output.",
           lambda s: (((d.device, *use), 1) for d in s.disks for use in d.paths)),
    Family("raymem_disk_available_bytes", "disk", _DEVICE,
           "Space that an ordinary user can still write.",
           lambda s: (((d.device,), d.available) for d in s.disks)),
    Family("raymem_disk_capacity_bytes", "disk", _DEVICE,
           "Size of a filesystem, reserved blocks included.",
           lambda s: (((d.device,), d.capacity) for d in s.disks)),
    Family("raymem_disk_threshold_ratio", "disk", _DEVICE,
           "How full a disk is when Ray stops spilling to it, as 1 - available / capacity.",
           lambda s: (((d.device,), d.threshold) for d in s.disks if d.is_rays)),
    Family("raymem_disk_burst_bytes", "disk", (*_DEVICE, "writer"),
           "Size of a job's recent large writes, such as checkpoints.",
           lambda s: (((device, w.name), w.size) for device, w in s.writers.items())),

    Family("raymem_events_total", None, (*_SCOPE, "event"),
           "Kills, failures and other events since the exporter started.",
           lambda s: (((e.scope, e.event), e.total) for e in _events(s))),
    Family("raymem_last_event_timestamp_seconds", None, (*_SCOPE, "event"),
           "When an event was last seen. Absent until the first.",
           lambda s: (((e.scope, e.event), e.last) for e in _events(s))),
    Family("raymem_log_read_bytes_total", "logs", (),
           "Log text scanned for events.",
           lambda s: [((), s.log_read_bytes)]),
    Family("raymem_log_lag_bytes", "logs", (),
           "Log text that is waiting to be read.",
           lambda s: [((), s.log_lag_bytes)]),

    Family("raymem_collector_success", None, _COLLECTOR,
           "0 if one of a collector's reads failed, hung or was refused.",
           lambda s: (((c.name,), c.success) for c in s.collectors)),
    Family("raymem_collector_duration_seconds", None, _COLLECTOR,
           "How long a collector's last reads took.",
           lambda s: (((c.name,), c.duration) for c in s.collectors)),
    Family("raymem_collector_last_success_timestamp_seconds", None, _COLLECTOR,
           "When a collector last succeeded.",
           lambda s: (((c.name,), c.last_success) for c in s.collectors)),
    Family("raymem_blind_spot_info", None, (*_COLLECTOR, "reason"),
           "Always 1. Something that the exporter cannot see.",
           lambda s: (((b.collector, b.reason), 1) for b in s.blind_spots)),
    Family("raymem_build_info", None, ("version",),
           "Always 1. The exporter's version.",
           lambda s: [((__version__,), 1)]),
    *ALERT_FAMILIES,
)  # fmt: skip
ALL_FAMILIES: tuple[Family[Any], ...] = (
    *FAMILIES,
    THRESHOLDS_FAMILY,
    *FORECAST_FAMILIES,
    *GUARD_FAMILIES,
)


def render(snapshot: Snapshot, outlook: Outlook | None = None) -> str:
    """Prometheus's text format."""

    def lines(families: Iterable[Family[Source]], source: Source) -> Iterator[str]:
        for family in families:
            if not family.collector or snapshot.collects(family.collector):
                yield from family.lines(source)

    forecast = lines(FORECAST_FAMILIES, Forecast(snapshot, outlook)) if outlook else ()
    return "\n".join([*lines(FAMILIES, snapshot), *forecast, ""])


def render_thresholds(config: ConfigFile) -> str:
    """The series by which the rules see whether this exporter was given their thresholds."""
    labels = as_text(changed(config.alerts)), as_text(changed(config.forecast))
    return "\n".join([*THRESHOLDS_FAMILY.lines(labels), ""])
