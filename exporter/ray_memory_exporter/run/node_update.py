"""All that a node's watcher knows of the job so far. The newest update replaces every earlier one.

It is bounded, since it is sent again and again, and a node may die at any time.
"""

import json
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ray_memory_exporter.deaths import incident, incident_file
from ray_memory_exporter.deaths.ending import Failure
from ray_memory_exporter.deaths.last_readings import LastReadings
from ray_memory_exporter.deaths.recorder import Recorded
from ray_memory_exporter.forecast.buffers import Buffer
from ray_memory_exporter.model.events import CAUSES
from ray_memory_exporter.model.snapshot import Snapshot
from ray_memory_exporter.notices.deaths import incident_line
from ray_memory_exporter.notices.kinds import KINDS
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run.peers import Peer, PeerWatch
from ray_memory_exporter.run.report import Report
from ray_memory_exporter.run.sizing import CutShort
from ray_memory_exporter.run.tally import Tally, scope_of_the_node
from ray_memory_exporter.support.clock import SYSTEM_CLOCK, Clock

if TYPE_CHECKING:
    from ray_memory_exporter.app import App
    from ray_memory_exporter.monitor import Moment

_MOST_NOTICES, _MOST_INCIDENTS, _INCIDENT_BYTES = 50, 4, 1 << 20
_NEARLY_FULL = 0.6  # of the kill threshold
_INCIDENT_LINE = incident_line("")


@dataclass(kw_only=True)
class IncidentNote(Failure):
    path: str  # on its node
    content: str  # the file
    line: str  # The verdict can quote the job's output, which stays out of the file.
    text: str
    peak: CutShort | None = None  # the call in which the memory ran out, if that is to blame

    @classmethod
    def of(cls, recorded: Recorded, ended_the_job: bool = False) -> "IncidentNote":
        facts, verdict, path = recorded
        return cls(
            **Failure.fields_of(facts),
            cause=verdict.death.cause,
            ended_the_job=ended_the_job,
            path=path,
            content=incident_file.encode(facts).decode(),
            line=verdict.line,
            text=verdict.text(),
            peak=CutShort.of(verdict.death),
        )

    @property
    def file_name(self) -> str:
        return os.path.basename(self.path)

    def parsed(self) -> incident.Incident:
        return incident_file.parse(self.content.encode(), self.file_name)


@dataclass
class NodeUpdate:
    time: float  # Every time in it is by the node's own clock.
    report: Report  # of this node alone, which is the one entry of its `nodes`
    notices: list[Notice] = field(default_factory=list)  # the latest, oldest first
    notice_count: int = 0  # since the start
    standing: list[Notice] = field(default_factory=list)
    incidents: list[IncidentNote] = field(default_factory=list)
    peers: list[Peer] = field(default_factory=list)
    state: incident.NodeState | None = None  # for the incident, should the node vanish


def encode(update: NodeUpdate) -> str:
    return json.dumps(update, separators=(",", ":"), default=vars)


def decode(text: str | bytes) -> NodeUpdate:
    """Raises ValueError if it is not what `encode` gave."""
    import cattrs

    try:
        update = cattrs.structure(json.loads(text), NodeUpdate)
    except cattrs.BaseValidationError as error:
        raise ValueError(cattrs.transform_error(error)[0]) from None
    kinds = {each.kind for each in (*update.notices, *update.standing)}
    if len(update.report.nodes) != 1 or not kinds <= KINDS.keys():
        raise ValueError("it is no update of one node")
    return update


def incident_path(notice: Notice) -> str | None:
    lines = (each for each in notice.details if each.startswith(_INCIDENT_LINE))
    return next((each.removeprefix(_INCIDENT_LINE) for each in lines), None)


class Journal:
    """Listens to one node's exporter, and makes its updates. Any thread may call it."""

    def __init__(
        self,
        app: "App",
        report: Report,
        buffers: Sequence[Buffer] = (),
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.tally, self._peers = Tally(report, buffers), PeerWatch()
        self._app, self._clock, self._lock = app, clock, threading.Lock()
        self._snapshots: deque[Snapshot] = deque(maxlen=2)
        self._notices: deque[Notice] = deque(maxlen=_MOST_NOTICES)
        self._notice_count = 0
        self._early: list[Notice] = []  # A death is announced just before its incident comes.
        self._incidents: dict[str, IncidentNote] = {}  # by path
        self._listeners: list[Callable[[], None]] = []
        self._latest = NodeUpdate(0.0, self.tally.report())
        app.monitor.subscribe(self._observe)
        app.notices.subscribe(self._hear)
        app.recorder.subscribe(self._record)

    def subscribe(self, listener: Callable[[], None]) -> None:
        """`listener` is called when there is news that should not wait. It must not block."""
        self._listeners.append(listener)

    def update(self, death: Recorded | None = None) -> NodeUpdate:
        """`death` is what ended the job, in this node's view."""
        with self._lock:
            if death:
                self._note(IncidentNote.of(death, ended_the_job=True))
            snapshots, peers = list(self._snapshots), self._peers.peers()
        latest = NodeUpdate(0.0, self.tally.report(), peers=peers)
        if snapshots and (scope := scope_of_the_node(snapshots[-1])):
            readings = LastReadings(scope.name, snapshots, self._app.monitor.history.past())
            is_in_danger = scope.peak > _NEARLY_FULL * scope.kill_threshold
            latest.state = (
                readings.node() if is_in_danger else incident.NodeState.of(readings.scope_state())
            )
        self._latest = latest
        return self.news()

    def news(self) -> NodeUpdate:
        """Returns the last update with the notices and incidents since, which is far cheaper."""
        with self._lock:
            return replace(
                self._latest,
                time=self._clock.now(),
                notices=list(self._notices),
                notice_count=self._notice_count,
                standing=list(self._app.notices.standing())[:_MOST_NOTICES],
                incidents=list(self._incidents.values()),
            )

    def _observe(self, moment: "Moment") -> None:
        self.tally.add(*moment)
        with self._lock:
            self._snapshots.append(moment.snapshot)
            self._peers.add(moment.snapshot)

    def _hear(self, notice: Notice) -> None:
        self.tally.hear(notice)
        with self._lock:
            path = incident_path(notice)
            note = self._incidents.get(path or "")
            if path and not (note and notice.text.endswith(note.line)):
                self._early.append(notice)
                return
            self._add([notice])
        self._tell()

    def _record(self, recorded: Recorded) -> None:
        with self._lock:
            self._note(IncidentNote.of(recorded))
            self._add(self._early)
            self._early = []
        self._tell()

    def _add(self, notices: Sequence[Notice]) -> None:
        self._notices.extend(notices)
        self._notice_count += len(notices)

    def _note(self, note: IncidentNote) -> None:
        """Keeps the latest few, and failures rather than restarts by the guard."""
        notes = self._incidents
        notes.pop(note.path, None)
        for old in sorted(notes.values(), key=lambda each: CAUSES.get(each.event) != "none"):
            held = sum(len(each.content) for each in (note, *notes.values()))
            if len(notes) >= _MOST_INCIDENTS or held > _INCIDENT_BYTES:
                del notes[old.path]
        notes[note.path] = note

    def _tell(self) -> None:
        for listener in self._listeners:
            listener()
