"""The Outlook as metrics. The alert rules and the dashboards read these and estimate nothing."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ray_memory_exporter.attribution.group_sums import UNATTRIBUTED
from ray_memory_exporter.forecast.blame import grower
from ray_memory_exporter.forecast.outlook import EarlyWarning, Outlook, Phase
from ray_memory_exporter.history.levels import Kind, Subject, gpu_levels, object_levels
from ray_memory_exporter.model.snapshot import (
    GpuLabels,
    GroupLabels,
    Identity,
    ProcessLabels,
    Snapshot,
)
from ray_memory_exporter.notices import wording
from ray_memory_exporter.notices.leaks import cache_caveat
from ray_memory_exporter.notices.phases import phase_name
from ray_memory_exporter.views.metric_family import Family, Row

_G, _P, _GPU = GroupLabels._fields, ProcessLabels._fields, GpuLabels._fields
_RAYLET = ("scope", "ray_session", "node_id")
# For each kind of resource: its metrics' prefix, its collector and its labels.
_RESOURCES: dict[Kind, tuple[str, str, tuple[str, ...]]] = {
    "memory": ("raymem_memory", "memory", ("scope",)),
    "gpu": ("raymem_gpu_memory", "gpu", _GPU),
    "object_store": ("raymem_object_store", "object_store", _RAYLET),
    "disk": ("raymem_disk", "disk", ("device",)),
}
# Those that do not apply to a warning are empty, and Prometheus drops an empty label.
WARNING_LABELS = ("alertname", *_P, *_GPU, "device")
_NOTABLE_CHILDREN = 0.1  # of their parent's figure


class Forecast(NamedTuple):
    snapshot: Snapshot
    outlook: Outlook


def _label_values(subject: Subject) -> tuple[str, ...]:
    """Those of the series that measures the subject."""
    resource, holder = subject
    if holder is None:
        return resource.labels
    own = holder.labels if isinstance(holder, Identity) else holder
    return own + resource.labels if resource.kind == "gpu" else own


def _rates(
    kind: Kind, measured: Callable[[Snapshot], Iterable[tuple[str, ...]]]
) -> Callable[[Forecast], Iterable[Row]]:
    """A row for each measured series, so that "not growing" is 0 and "not seen" is absent."""

    def rows(forecast: Forecast) -> Iterable[Row]:
        growing = {
            _label_values(subject): round(growth.bytes_per_second)
            for subject, growth in forecast.outlook.growth.items()
            if subject.resource.kind == kind
        }
        seen = () if forecast.outlook.is_stale else measured(forecast.snapshot)
        return ((labels, growing.get(labels, 0)) for labels in seen)

    return rows


def _exhaustion(kind: Kind, event: str) -> tuple[Family[Forecast], Family[Forecast]]:
    prefix, collector, labels = _RESOURCES[kind]

    def moments(forecast: Forecast) -> Iterator[Row]:
        for resource, end in forecast.outlook.exhaustion.items():
            if resource.kind == kind:
                yield resource.labels, round(end.at, 1)

    def bounds(forecast: Forecast) -> Iterator[Row]:
        for resource, end in forecast.outlook.exhaustion.items():
            if resource.kind == kind:
                yield (*resource.labels, "earliest"), round(end.earliest, 1)
                yield (*resource.labels, "latest"), round(end.latest, 1)

    return (
        Family(f"{prefix}_exhaustion_timestamp_seconds", collector, labels,
               f"When {event}. Absent without a warning.", moments),
        Family(f"{prefix}_exhaustion_range_timestamp_seconds", collector, (*labels, "bound"),
               f"The 80% range of when {event}.", bounds),
    )  # fmt: skip


def _headroom(kind: Kind, limit: str) -> Family[Forecast]:
    prefix, collector, labels = _RESOURCES[kind]

    def rows(forecast: Forecast) -> Iterable[Row]:
        known = () if forecast.outlook.is_stale else forecast.outlook.headroom.items()
        return ((resource.labels, spare) for resource, spare in known if resource.kind == kind)

    help_text = f"What the worst known phase would leave below {limit}. It can be negative."
    return Family(f"{prefix}_headroom_bytes", collector, labels, help_text, rows)


def _warning_labels(warning: EarlyWarning) -> tuple[str, ...]:
    resource, holder = warning.subject
    known = dict(zip(_RESOURCES[resource.kind][2], resource.labels, strict=True))
    if holder is not None:
        known |= (holder.labels if isinstance(holder, Identity) else holder)._asdict()
    return warning.alert, *(known.get(name, "") for name in WARNING_LABELS[1:])


def _warning(
    name: str, help_text: str, figure: Callable[[EarlyWarning, Outlook], float]
) -> Family[Forecast]:
    def rows(forecast: Forecast) -> Iterable[Row]:
        outlook = forecast.outlook
        return ((_warning_labels(w), figure(w, outlook)) for w in outlook.warnings)

    return Family(f"raymem_warning_{name}", None, WARNING_LABELS, help_text, rows)


def _phase(name: str, help_text: str, figure: Callable[[Phase], int | None]) -> Family[Forecast]:
    def rows(forecast: Forecast) -> Iterator[Row]:
        for warning in forecast.outlook.warnings:
            if phase := warning.phase:
                yield (*_warning_labels(warning), phase_name(phase)), figure(phase)

    return Family(f"raymem_warning_phase_{name}", None, (*WARNING_LABELS, "phase"), help_text, rows)


def _suspects(forecast: Forecast) -> Iterable[Row]:
    return (((w.alert, *w.suspect.labels), 1) for w in forecast.outlook.warnings if w.suspect)


def _growers(forecast: Forecast) -> Iterator[Row]:
    snapshot, outlook = forecast
    for level in (*gpu_levels(snapshot), *object_levels(snapshot)) if outlook.growth else ():
        kind, (first, *_) = level.resource
        if found := grower(level, outlook):
            where = ("gpu", "", first) if kind == "gpu" else ("object_store", first, "")
            yield (*where, wording.holder_name(found[0])), round(found[1])


def _hint(warning: EarlyWarning, snapshot: Snapshot, outlook: Outlook) -> Iterator[str]:
    """Sentences for the alert's message. They hold no figure, since each would be a new series."""
    holder = warning.subject.holder
    # A leak's alert mutes that of a phase, so it names the phase too.
    for each in outlook.warnings:
        if each.phase and each.subject.resource == warning.subject.resource:
            yield f"{phase_name(each.phase)} will soon not fit."
    if warning.suspect:
        yield f"{wording.process_name(warning.suspect)} grew most."
    yield from cache_caveat(warning)
    if isinstance(holder, GroupLabels):
        if holder.role == UNATTRIBUTED:
            yield "That is outside every visible process (the kernel, tmpfs or another tenant)."
        elif any(group.labels == holder and group.processes > 1 for group in snapshot.groups):
            yield "No single one of its processes stands out."
    elif holder and (own := next((p for p in snapshot.processes if p.identity == holder), None)):
        children = own.children_memory or 0
        if warning.subject.resource.kind == "memory" and children > _NOTABLE_CHILDREN * own.memory:
            share = "most" if 2 * children > own.memory else "part"
            yield f"Its child processes hold {share} of that."
        if own.info and own.info.actor_name:
            yield f"Its name is {own.info.actor_name}."


def _hints(forecast: Forecast) -> Iterable[Row]:
    snapshot, outlook = forecast
    hints = {_warning_labels(w): " ".join(_hint(w, snapshot, outlook)) for w in outlook.warnings}
    return (((*labels, hint), 1) for labels, hint in hints.items() if hint)


FORECAST_FAMILIES: tuple[Family[Forecast], ...] = (
    Family("raymem_forecast_timestamp_seconds", None, (),
           "When the forecast was last made.",
           lambda f: [((), f.outlook.time)]),

    Family("raymem_memory_growth_bytes_per_second", "memory", ("scope",),
           "Steady growth of a scope's usage.",
           _rates("memory", lambda s: ((x.name,) for x in s.scopes))),
    Family("raymem_group_memory_growth_bytes_per_second", "processes", _G,
           "Steady growth of a group's host memory.",
           _rates("memory", lambda s: (g.labels for g in s.groups if g.memory is not None))),
    Family("raymem_process_memory_growth_bytes_per_second", "processes", _P,
           "Steady growth of a process's host memory.",
           _rates("memory", lambda s: (p.labels for p in s.processes))),
    *_exhaustion("memory", "the kill threshold will be reached"),
    _headroom("memory", "the kill threshold"),

    Family("raymem_gpu_memory_growth_bytes_per_second", "gpu", _GPU,
           "Steady growth of a GPU's usage.",
           _rates("gpu", lambda s: (g.labels for g in s.gpus))),
    Family("raymem_group_gpu_memory_growth_bytes_per_second", "gpu", (*_G, *_GPU),
           "Steady growth of a group's GPU memory.",
           _rates("gpu", lambda s: (g.labels + gpu for g in s.groups for gpu in g.gpu_memory))),
    Family("raymem_process_gpu_memory_growth_bytes_per_second", "gpu", (*_P, *_GPU),
           "Steady growth of a process's GPU memory.",
           _rates("gpu", lambda s: (p.labels + gpu for p in s.processes for gpu in p.gpu_memory))),
    *_exhaustion("gpu", "a GPU will be full"),
    _headroom("gpu", "a GPU's capacity"),

    Family("raymem_object_store_growth_bytes_per_second", "object_store", _RAYLET,
           "Steady growth of the objects in a raylet's store.",
           _rates("object_store",
                  lambda s: (r.labels for r in s.raylets if r.store_used is not None))),
    *_exhaustion("object_store", "a raylet's object store will be full"),
    Family("raymem_spill_growth_bytes_per_second", "disk", (*_RAYLET, "device"),
           "Steady growth of a raylet's spill files.",
           _rates("spill", lambda s: ((*r.labels, d) for r in s.raylets for d in r.spill_bytes))),
    Family("raymem_disk_growth_bytes_per_second", "disk", ("device",),
           "Steady growth of a filesystem's usage.",
           _rates("disk", lambda s: ((d.device,) for d in s.disks))),
    *_exhaustion("disk", "a disk will be full, or at Ray's threshold"),

    _warning("timestamp_seconds",
             "One for each warning that stands. The value is the time of the forecast.",
             lambda w, o: o.time),
    _warning("exhaustion_timestamp_seconds",
             "When the memory, GPU or disk that a warning is about will run out.",
             lambda w, o: round(o.exhaustion[w.subject.resource].at, 1)),
    _warning("held_bytes", "What a warning's subject holds now.",
             lambda w, o: w.held),
    _warning("growth_bytes_per_second", "How fast a warning's subject grows.",
             lambda w, o: round(w.growth.bytes_per_second)),
    _warning("growth_start_timestamp_seconds", "When a warning's subject began to grow.",
             lambda w, o: round(w.growth.since)),
    _warning("gained_bytes", "What a warning's subject has gained since it began to grow.",
             lambda w, o: round(w.growth.gained)),
    _phase("rise_bytes", "What a phase that will soon not fit adds, in all its ranks.",
           lambda p: p.rise),
    _phase("growth_bytes", "How much more a warning's phase adds with each call.",
           lambda p: p.growth),
    _phase("spare_bytes", "What a warning's phase will leave next time. It can be negative.",
           lambda p: p.spare),
    _phase("calls_left", "How many more calls of a warning's phase will fit, if anything grows.",
           lambda p: p.calls_left),
    Family("raymem_holder_growth_bytes_per_second", None, ("resource", "scope", "gpu", "holder"),
           "Growth of the fastest-growing holder of a GPU or an object store.",
           _growers),
    Family("raymem_warning_suspect_info", None, ("alertname", *_P),
           "Always 1. The living process that grew most, where a warning blames none.",
           _suspects),
    Family("raymem_warning_hint_info", None, (*WARNING_LABELS, "hint"),
           "Always 1. What a warning's message adds in words, such as the suspect.",
           _hints),
)  # fmt: skip
