"""The part of the status report that comes from the history and the forecast."""

from bisect import bisect_left
from collections.abc import Container, Iterator, Mapping

from ray_memory_exporter.forecast.blame import grower
from ray_memory_exporter.forecast.outlook import Outlook, Phase
from ray_memory_exporter.history.levels import (
    Holder,
    Level,
    Resource,
    Subject,
    levels,
    memory_of,
    overflows_of,
)
from ray_memory_exporter.history.series import Past
from ray_memory_exporter.model.snapshot import GpuLabels, GroupLabels, Identity, Snapshot
from ray_memory_exporter.notices import wording
from ray_memory_exporter.notices.leaks import warning_notice
from ray_memory_exporter.notices.levels import JudgedLevels, owners
from ray_memory_exporter.notices.phases import phase_name, phase_text
from ray_memory_exporter.views.status_summary import Json

_BRIEF_HISTORY_SECONDS = 600.0
_PEAK_SECONDS = 60.0
_MOST_OF_GROUP = 0.6  # A process with this share of its group's size is named in its place.


class Trends:
    """A brief report has ten minutes of history, and only for each scope and its grower."""

    def __init__(
        self, snapshot: Snapshot, past: Past, outlook: Outlook, judged: JudgedLevels, brief: bool
    ) -> None:
        self._judged = judged
        self._snapshot, self._past, self._outlook, self._brief = snapshot, past, outlook, brief
        self._levels = {level.resource: level for level in levels(snapshot)}
        self._peaks_from = bisect_left(past.ends, snapshot.time - _PEAK_SECONDS)
        self._counts_logs = snapshot.collects("logs")
        self._first = bisect_left(past.ends, snapshot.time - _BRIEF_HISTORY_SECONDS) if brief else 0

    def times(self) -> list[float]:
        return [round(time, 1) for time in self._past.ends[self._first :]]

    def of(self, subject: Subject, with_history: bool = True) -> Json:
        fields: Json = {"growth_bytes_per_second": self.growth(subject)}
        if not self._brief:
            fields["history_bytes"] = self._peaks(subject) if with_history else []
        return fields

    def growth(self, subject: Subject) -> int | None:
        is_known = len(self._past.ends) > 1 and not self._outlook.is_stale
        return round(self._outlook.rate(subject)) if is_known else None

    def last_minutes_peak(self, subject: Subject) -> int:
        series = self._past.series.get(subject)
        peaks = series.peaks[max(0, self._peaks_from - series.first) :] if series else ()
        return int(max(peaks, default=0))

    def by_gpu(self, sizes: Mapping[GpuLabels, int], holder: Holder) -> list[Json]:
        return [
            {
                **gpu._asdict(),
                "bytes": size,
                **self.of(Subject(Resource("gpu", tuple(gpu)), holder)),
            }
            | self.of_allocators(gpu, holder)
            for gpu, size in sizes.items()
        ]

    def ended_groups(self, present: Container[GroupLabels]) -> Iterator[Json]:
        """Yields those that only the history still has, for the chart."""
        for subject, series in self._past.series.items():
            resource, group = subject
            if resource.kind != "memory" or not isinstance(group, GroupLabels):
                continue
            if group not in present and resource in self._levels and any(series.peaks):
                yield {**group._asdict(), "memory_bytes": 0, "processes": 0} | self.of(subject)

    def of_allocators(self, gpu: GpuLabels, holder: Holder) -> Json:
        """Returns the sums of PyTorch's figures, over its processes that have the agent."""
        known = self._snapshot.allocators
        members = [holder] if isinstance(holder, Identity) else known
        own = [
            known[who][gpu]
            for who in members
            if gpu in known.get(who, ()) and holder in (None, who, who.group)
        ]
        return {
            "allocated_bytes": sum(each.allocated for each in own) if own else None,
            "reserved_bytes": sum(each.reserved for each in own) if own else None,
            "allocation_retries": sum(each.retries for each in own) if own else None,
        }

    def of_overflows(self, holder: GroupLabels | Identity, counted: int | None) -> Json:
        """`counted` is the metric's figure. The history's includes those before a restart."""
        count = self._outlook.overflows.get(holder)
        total = max(count.total, counted or 0) if count else counted
        rate = round(count.per_second, 4) if count else 0.0
        fields: Json = {
            "token_overflows": total if self._counts_logs else None,
            "token_overflows_per_second": rate if len(self._past.ends) > 1 else None,
            "last_token_overflow_time": count and round(count.last, 1),
        }
        if isinstance(holder, GroupLabels) and not self._brief:
            subject = Subject(overflows_of(holder.scope), holder)
            fields["token_overflow_history"] = self._peaks(subject) if total else []
        return fields

    def of_resource(self, resource: Resource) -> Json:
        level = self._levels.get(resource, Level(resource, 0))
        warnings = [w for w in self._outlook.warnings if w.subject.resource == resource]
        alerts = [warning_notice(each, self._snapshot, self._outlook) for each in warnings]
        # Unlike a message, a colour does not wait to see whether a level lasts.
        if crossed := self._judged.crossed.get(resource):
            alerts.append(crossed.notice)
        severities = {alert.severity for alert in alerts}
        fields = self.of(Subject(resource)) | {
            "exhaustion": self._exhaustion(resource),
            "alerts": [alert.to_json() for alert in alerts],
            "severity": next((s for s in ("critical", "warning") if s in severities), None),
        }
        if resource.kind in ("memory", "gpu", "disk"):
            fields["headroom_bytes"] = self._outlook.headroom.get(resource)
            fields["phases"] = [_phase(each) for each in self._outlook.phases.get(resource, ())]
        if resource.kind in ("memory", "gpu"):
            found, largest = grower(level, self._outlook), _largest(level)
            fields["grower"] = found and self._holder(level, found[0], with_history=True)
            fields["largest"] = largest and self._holder(level, largest, with_history=False)
        if resource.kind == "object_store":
            fields["grower"] = self._growing_owner(resource)
        if resource.kind == "memory" and self._brief:
            fields["history_bytes"] = self._peaks(Subject(resource))
        return fields

    def warnings(self) -> list[Json]:
        return [
            warning_notice(warning, self._snapshot, self._outlook).to_json()
            | {
                "resource": warning.subject.resource.kind,
                "began": warning.began,
                "held_bytes": warning.held,
                "growth_bytes_per_second": round(warning.growth.bytes_per_second),
                "exhaustion": self._exhaustion(warning.subject.resource),
            }
            for warning in self._outlook.warnings
        ]

    def _peaks(self, subject: Subject) -> list[int | None]:
        """One for each of `times`, or none at all."""
        if (series := self._past.series.get(subject)) is None:
            return []
        peaks: list[int | None] = [None] * len(self._past.ends)
        peaks[series.first : series.stop] = map(int, series.peaks)
        return peaks[self._first :]

    def _exhaustion(self, resource: Resource) -> Json | None:
        """A countdown shows only while a warning stands, and not for a call that may never come."""
        end = self._outlook.exhaustion.get(resource)
        own = [each for each in self._outlook.warnings if each.subject.resource == resource]
        if end is None or not own or any(each.phase and not each.phase.period for each in own):
            return None
        left = max(0.0, end.at - self._snapshot.time)
        return {
            "time": round(end.at, 1),
            "earliest": round(end.earliest, 1),
            "latest": round(end.latest, 1),
            "seconds_left": round(left, 1),
            "time_left": wording.time_left(left),
            "growth_bytes_per_second": round(end.bytes_per_second),
        }

    def _growing_owner(self, store: Resource) -> Json | None:
        level = owners(store, self._snapshot)
        if (found := grower(level, self._outlook)) is None:
            return None
        held = sum(size for who, size in level.processes.items() if found[0] in (who, who.group))
        figures = {"bytes": held, "growth_bytes_per_second": round(found[1])}
        return self._holder(level, found[0], with_history=False) | figures

    def _holder(self, level: Level, holder: GroupLabels | Identity, with_history: bool) -> Json:
        if level.resource.kind == "memory":  # A warning can name someone in a nested scope.
            scope = (holder.labels if isinstance(holder, Identity) else holder).scope
            level = self._levels.get(memory_of(scope), level)
        subject = Subject(level.resource, holder)
        if isinstance(holder, Identity):
            group, pid, held = holder.group, int(holder.labels.pid), level.processes.get(holder)
        else:
            group, pid, held = holder, None, level.groups.get(holder)
        return {
            **group._asdict(),
            "pid": pid,
            "name": wording.holder_name(holder),
            "bytes": held or 0,
            "growth_bytes_per_second": round(self._outlook.rate(subject)),
            **({"history_bytes": self._peaks(subject)} if with_history else {}),
        }


def _phase(phase: Phase) -> Json:
    return {
        **phase.process.group._asdict(),
        "pid": int(phase.process.labels.pid),
        "method": phase.method,
        "name": phase_name(phase),
        "text": phase_text(phase),
        "processes": phase.ranks,
        "rise_bytes": phase.rise,
        "growth_bytes_per_call": phase.growth,
        "spare_bytes": phase.spare,
        "calls_left": phase.calls_left,
        "period_seconds": phase.period and round(phase.period, 3),
    }


def _largest(level: Level) -> GroupLabels | Identity | None:
    """Returns the largest group, or the one process that makes up most of it."""
    groups, processes = level.groups, level.processes
    group = max(groups, key=groups.__getitem__, default=None)
    members = [who for who in processes if group is None or who.group == group]
    process = max(members, key=processes.__getitem__, default=None)
    if process and (group is None or processes[process] > _MOST_OF_GROUP * groups[group]):
        return process
    return group
