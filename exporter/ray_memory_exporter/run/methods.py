"""Adds up a job's calls, and the phases that the forecast finds in them, for its report."""

from collections.abc import Collection
from dataclasses import replace
from statistics import median_high
from typing import NamedTuple

from ray_memory_exporter.forecast.outlook import Outlook, Phase
from ray_memory_exporter.history.levels import memory_of
from ray_memory_exporter.model.readings import JOB, ProcessKey
from ray_memory_exporter.model.snapshot import Call, JobUsage, Snapshot
from ray_memory_exporter.run.report import MethodReport

_MOST_METHODS = 500
# A phase is reported by its median in this last stretch. One reading can fall in the job's
# shutdown, or between the sizes of the job and of its scope, which are read a moment apart.
_ENDING_SECONDS = 30.0


class _Sighting(NamedTuple):
    time: float
    phase: Phase
    next_peak: int  # of the whole job, in the phase's next call


class Methods:
    def __init__(self) -> None:
        self._methods: dict[tuple[str, str], MethodReport] = {}
        self._sightings: dict[tuple[str, str], list[_Sighting]] = {}  # on the host, the last few
        self._members: Collection[ProcessKey] = ()

    def add(self, snapshot: Snapshot, outlook: Outlook, job: JobUsage) -> list[Call]:
        """Returns the job's own calls. A call's process may have ended since the last snapshot."""
        members, self._members = {*self._members, *job.processes}, job.processes.keys()
        own = [c for c in snapshot.calls if c.process.key in members]
        for call in own:
            if not call.method.startswith("__ray_"):
                self._add_call(call)
        scopes = [each for each in snapshot.scopes if each.name == JOB] or snapshot.scopes
        rooms = {memory_of(each.name): each.kill_threshold - each.used for each in scopes}
        for resource, phases in outlook.phases.items():
            for phase in phases:
                key = phase.process.labels.group, phase.method
                if key in self._methods and resource.kind == "gpu":
                    self._methods[key].gpu_growth_bytes_per_call = phase.growth // phase.ranks
                elif key in self._methods and resource in rooms:
                    oldest = snapshot.time - _ENDING_SECONDS
                    recent = (each for each in self._sightings.get(key, ()) if each.time > oldest)
                    next_peak = job.used + rooms[resource] - phase.headroom
                    self._sightings[key] = [*recent, _Sighting(snapshot.time, phase, next_peak)]
        return own

    def _add_call(self, call: Call) -> None:
        key = call.process.labels.group, call.method
        if key not in self._methods and len(self._methods) >= _MOST_METHODS:
            smallest = min(self._methods, key=lambda each: self._methods[each].largest_rise)
            del self._methods[smallest]
            self._sightings.pop(smallest, None)
        method = self._methods.setdefault(key, MethodReport(*key))
        method.is_task = call.process.labels.role == "task"
        method.calls += 0 if call.ended is None else call.calls
        if call.host:
            method.rise_bytes = max(method.rise_bytes or 0, call.host.rise)
        for change in call.gpus.values():
            method.gpu_rise_bytes = max(method.gpu_rise_bytes or 0, change.rise)

    def possible_growth(self, group: str) -> float:
        """Returns how fast a group's phases may be rising, where they were too few to tell."""
        phases = (each[-1].phase for key, each in self._sightings.items() if key[0] == group)
        return max(
            (each.possible_growth / each.period for each in phases if each.period), default=0
        )

    def report(self) -> list[MethodReport]:
        """Returns them with the largest rise first. A call that never ended counts if alone."""
        methods = {key: replace(m, calls=max(1, m.calls)) for key, m in self._methods.items()}
        for key, sightings in self._sightings.items():
            method = methods[key]
            method.phase_bytes = median_high(each.phase.rise for each in sightings)
            method.next_peak_bytes = median_high(each.next_peak for each in sightings)
            method.phase_processes = sightings[-1].phase.ranks
            method.growth_bytes_per_call = sightings[-1].phase.growth
            period = sightings[-1].phase.period
            method.period_seconds = period and round(period, 3)
        return sorted(methods.values(), key=lambda each: -each.largest_rise)
