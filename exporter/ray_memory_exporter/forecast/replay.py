"""Runs the forecast over recorded readings of one resource, for `replay` and the benchmark."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ray_memory_exporter.forecast.buffers import Buffer
from ray_memory_exporter.forecast.fitted import RULE
from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.outlook import Alert, EarlyWarning, Exhaustion
from ray_memory_exporter.forecast.rule import Rule
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.history.calls import MeasuredCall
from ray_memory_exporter.history.levels import Kind, Level, Resource, Subject
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.readings import CallReading
from ray_memory_exporter.model.snapshot import Event, GroupLabels, Identity, ProcessLabels

_SCOPE = "replay"
_UNATTRIBUTED = GroupLabels(_SCOPE, "", "unattributed", "unattributed")
_EMPTY_GROUP_SECONDS = 12 * 3600.0
_AT_THRESHOLD = 0.015  # of the limit: the last reading before a kill is this close
_DEFAULTS = ForecastSettings()

Processes = Iterable[tuple[int, str, int]]  # pid, group, bytes


class AlertChange(NamedTuple):
    """An alert resolves under the names that it fired with."""

    alert: Alert
    is_firing: bool
    group: str | None
    pid: int | None
    method: str | None = None  # of a phase that will not fit


class Replay:
    def __init__(
        self,
        kind: Kind = "memory",
        settings: ForecastSettings = _DEFAULTS,
        buffers: Sequence[Buffer] = (),
        rule: Rule = RULE,
    ) -> None:
        self._resource, self.history = Resource(kind, (_SCOPE,)), History()
        self._forecaster = Forecaster(self.history, settings, (), buffers, rule)
        self._alive: dict[tuple[int, str], tuple[Identity, GroupLabels]] = {}
        self._occupied_at: dict[GroupLabels, float] = {}
        self._was_at_threshold = False
        self._firing: dict[Subject, AlertChange] = {}
        self.exhaustion: Exhaustion | None = None

    def feed(self, time: float, *reading: Any) -> list[AlertChange]:
        """Returns the alerts that one more reading fires or resolves. `record` has its parts."""
        watch = self._forecaster.warn(time, self.record(time, *reading))
        self.exhaustion = watch.exhaustion
        earlier = self._firing
        self._firing = {w.subject: earlier.get(w.subject) or _firing(w) for w in watch.warnings}
        ended = [c._replace(is_firing=False) for s, c in earlier.items() if s not in self._firing]
        return ended + [each for subject, each in self._firing.items() if subject not in earlier]

    def record(
        self,
        time: float,
        limit: int,
        threshold: int,
        used: int,
        processes: Processes,
        calls: Sequence[CallReading] = (),
    ) -> Level:
        """Adds a reading to the history, and returns it as the forecast takes it.

        A call's process is known by its pid alone, since readings have no start times.
        """
        before, alive = self._alive, {}
        sizes: dict[Identity, int] = {}
        groups = dict.fromkeys(self._occupied_at, 0)
        for pid, name, size in processes:
            process, group = alive[pid, name] = before.get((pid, name)) or _born(pid, name, time)
            sizes[process] = size
            groups[group] = groups.get(group, 0) + size
        # Readings hold no events, so a process that ends at the threshold is taken to be killed.
        was_killed = self._was_at_threshold and not before.keys() <= alive.keys()
        events = [Event(time, _SCOPE, "ray_oom_kill", 1)] if was_killed else []
        self._alive, self._was_at_threshold = alive, used >= threshold - _AT_THRESHOLD * limit
        self._occupied_at = {
            group: at
            for group, size in groups.items()
            if time - (at := time if size else self._occupied_at.get(group, 0))
            < _EMPTY_GROUP_SECONDS
        }
        if self._resource.kind != "disk":
            groups[_UNATTRIBUTED] = max(0, used - sum(sizes.values()))
        level = Level(self._resource, used, limit, threshold, groups, sizes, living=sizes)
        if calls:
            known = {pid: who for (pid, _), (who, _) in (before | alive).items()}
            measured = [
                MeasuredCall(who, *call[1:10])  # The two types begin with the same fields.
                for call in calls
                if (who := known.get(call.process[0]))
            ]
            level = level._replace(calls=measured)
        self.history.record(time, (level,), events)
        return level


def _firing(warning: EarlyWarning) -> AlertChange:
    phase = warning.phase
    named = phase.process if phase else warning.subject.holder or warning.suspect
    if isinstance(named, Identity):
        method = phase.method if phase else None
        return AlertChange(warning.alert, True, named.labels.group, named.key[0], method)
    return AlertChange(warning.alert, True, named.group if named else None, None)


def _born(pid: int, name: str, time: float) -> tuple[Identity, GroupLabels]:
    process = Identity((pid, time), ProcessLabels(_SCOPE, "", "actor", name, "", str(pid), ""))
    return process, process.group
