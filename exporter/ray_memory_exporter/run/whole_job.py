"""A job on all its nodes, as the machine that started it knows it: one voice, verdict and report.

A job on one machine is the case of one node. Nothing here does I/O, and times are by this machine's
clock unless they are in a node's update.
"""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ray_memory_exporter.deaths.ending import OutputReader, what_ended
from ray_memory_exporter.deaths.incident import Incident, NodeLoss
from ray_memory_exporter.deaths.incident_verdict import verdict_on
from ray_memory_exporter.deaths.node_loss import incident_of_loss
from ray_memory_exporter.deaths.recorder import Recorded
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.deaths import DeathWatch, incident_line
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run import curves, peers
from ray_memory_exporter.run.merging import merged
from ray_memory_exporter.run.node_update import IncidentNote, NodeUpdate, incident_path
from ray_memory_exporter.run.problems import Problems, each_once, naming
from ray_memory_exporter.run.report import NodeReport, Outlier, Report, Request, Said
from ray_memory_exporter.run.report_text import outlier_line
from ray_memory_exporter.run.sizing import by_kind_of_node, what_to_request

HERE = ""  # the key of this machine's own watcher
_MOST_SAID, _NODES_WITH_CLASSES = 200, 4
_DELIVERY_SECONDS = 5.0  # A clock that seems behind by less may only be a slow delivery.
_UPDATE_SECONDS = 5.0, 30.0  # the least and the most between a node's updates
_NOTICED_SECONDS = 60.0  # within which Ray gives up a silent node
_COMPARE_SECONDS, _ODD_SECONDS = 10.0, 60.0
_ODD_SHARE = 0.02  # of a node's memory. An outlier with a smaller excess waits for the report.


@dataclass
class _Watcher:
    update: NodeUpdate
    heard: int = 0  # of its notices
    arrivals: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=20))
    kept: dict[str, tuple[int, str]] = field(default_factory=dict)  # by path: hash, and path here

    @property
    def node(self) -> NodeReport:
        return self.update.report.nodes[0]

    @property
    def ahead(self) -> float:
        """Seconds by which its clock is ahead. The quickest delivery tells that best."""
        ahead = max((sent - arrived for sent, arrived in self.arrivals), default=0.0)
        return 0.0 if -_DELIVERY_SECONDS < ahead <= 0 else ahead


class NodeNow(NamedTuple):
    name: str
    node: NodeReport
    update: NodeUpdate | None = None
    heard_at: float = 0.0
    is_here: bool = False


class WholeJob:
    """Merges the nodes' updates, on any thread. `keep` stores an incident and returns its path."""

    def __init__(self, base: Report, keep: Callable[[str, Incident], str]) -> None:
        self.program = ""  # of a submitted job, once there is one
        self.notices = NoticeBoard()  # what is said of the job
        self._base, self._keep, self._lock = base, keep, threading.RLock()
        self._watchers: dict[str, _Watcher] = {}
        self._names: dict[str, str] = {}  # by node id
        self._troubled: dict[str, NodeReport] = {}  # the dead and the unwatched, by node id
        self._losses: dict[str, tuple[str, IncidentNote]] = {}  # by node id, as in `_incidents`
        self._problems, self._told = Problems(), DeathWatch(0)
        self._said: deque[Said] = deque(maxlen=_MOST_SAID)
        self._outliers: dict[tuple[str, bool], tuple[Outlier, float]] = {}  # and since when
        self._compared_at = -math.inf
        self._first_node = ""  # the id of the node with the first death

    @property
    def name(self) -> str:
        return self.program or self._base.program

    @property
    def is_spread(self) -> bool:
        """Whether any of the job is watched by other watchers than this machine's own."""
        with self._lock:
            return bool(self.program or self._troubled or self._watchers.keys() - {HERE})

    def update(self, key: str, update: NodeUpdate, now: float) -> None:
        """Takes a watcher's newest update. A node has one watcher for each job that it serves."""
        with self._lock:
            watcher = self._watchers.setdefault(key, _Watcher(update))
            if key != HERE and not any(sent == update.time for sent, _ in watcher.arrivals):
                watcher.arrivals.append((update.time, now))
            watcher.update, name = update, self._name(update.report.nodes[0])
            for note in update.incidents:
                if note.path in watcher.kept:
                    self._bring_here(key, note)
            if (count := update.notice_count - watcher.heard) > 0:
                watcher.heard = update.notice_count
                for notice in update.notices[-count:]:
                    self._pass_on(key, replace(notice, time=notice.time - watcher.ahead))
            self._problems.stand(name, update.standing, now)

    def unwatched(self, node_id: str, hostname: str, why: str, now: float) -> None:
        """Notes and says that a node runs the job without a watcher, or has lost it."""
        with self._lock:
            if node_id not in self._troubled:
                self._troubled[node_id] = node = NodeReport(
                    node_id, hostname, None, "unwatched", why
                )
                name = self._name(node)
                text = f"Node {name} is not watched: {why.rstrip('.')}. The job runs all the same."
                self._say(name, Notice(now, "node_unwatched", text))

    def node_died(self, node_id: str, hostname: str, reason: str, now: float) -> None:
        """Notes and says that Ray has given up a node of the job. `reason` is in Ray's words."""
        with self._lock:
            own = [each for each in self._watchers.items() if each[1].node.node_id == node_id]
            key, watcher = own[-1] if own else (node_id, None)
            if node_id in self._losses or (watcher and key == HERE):
                return
            node = NodeReport(node_id, watcher.node.hostname if watcher else hostname, None)
            was_unwatched = self._troubled.get(node_id)
            self._troubled[node_id] = was_unwatched or replace(node, state="dead", note=reason)
            name, ahead = self._name(node), watcher.ahead if watcher else 0.0
            recorded = self._loss(node, watcher, reason, now, is_certain=True)
            died = max(recorded.incident.time - ahead, now - _NOTICED_SECONDS)
            note = replace(IncidentNote.of(recorded), time=died, last_time=now)
            self._losses[node_id] = key, note
            for notice in DeathWatch(0).hear(recorded, ended_the_job=True):
                self._say(name, replace(notice, time=now), (key, note))
            self._recover(now, name)

    def silent_head(self, now: float) -> IncidentNote | None:
        """Returns what the head's last figures say, for when its dashboard does not answer.

        The job may be well, so nothing is noted as dead, and only a lack of memory is announced.
        """
        with self._lock:
            heads = [(key, each) for key, each in self._watchers.items() if each.node.is_head]
            if not heads or heads[-1][0] == HERE:
                return None
            key, watcher = heads[-1]
            recorded = self._loss(watcher.node, watcher, "", now, is_certain=False)
            note = IncidentNote.of(recorded)
            if note.cause == "host_memory":
                for notice in DeathWatch(0).hear(recorded, ended_the_job=True):
                    self._say(self._name(watcher.node), replace(notice, time=now), (key, note))
            return replace(note, path=self._bring_here(key, note))

    def _loss(
        self, node: NodeReport, watcher: _Watcher | None, reason: str, now: float, is_certain: bool
    ) -> Recorded:
        """Returns the incident of a node that has vanished, from its last figures."""
        sent = [time for time, _ in watcher.arrivals] if watcher else [now]
        least, most = _UPDATE_SECONDS
        pace = min(most, max([least, *(b - a for a, b in itertools.pairwise(sent))]))
        state, ahead = (watcher.update.state, watcher.ahead) if watcher else (None, 0.0)
        loss = NodeLoss(reason, round(now + ahead - sent[-1], 1), round(pace, 1), is_certain)
        name, incident = incident_of_loss(node.node_id, self._name(node), state, sent[-1], loss)
        return Recorded(incident, verdict_on(incident), name)

    def tick(self, now: float) -> None:
        """Says recoveries and outliers that are due. Call it about once a second."""
        with self._lock:
            if abs(now - self._compared_at) >= _COMPARE_SECONDS:
                self._recover(now)
                self._compare_peers(now)
                self._point_out(now)

    def first_death(self, exit_status: int, read: OutputReader, end: float) -> IncidentNote | None:
        """For a job that failed: announces what ended it, and returns that with its path here."""
        with self._lock:
            incidents = self._incidents()
            if not (found := what_ended([note for _, note in incidents], exit_status, read, end)):
                return None
            if not (best := self._best_record(found.failure, incidents)):
                return None
            key, note = best
            node = self._watchers[key].node if key in self._watchers else self._troubled[key]
            self._first_node = "" if note.is_hearsay else node.node_id
            recorded = self._recorded(key, note)
            for notice in self._told.hear(recorded, ended_the_job=True):
                self._say(self._name(node), replace(notice, time=note.time))
            return replace(note, path=recorded.path)

    def _incidents(self) -> list[tuple[str, IncidentNote]]:
        """Returns those of all nodes, by this machine's clock, each with its watcher's key."""
        found = list(self._losses.values())
        for key, watcher in self._watchers.items():
            for note in watcher.update.incidents:
                time, last_time = note.time - watcher.ahead, note.last_time - watcher.ahead
                found.append((key, replace(note, time=time, last_time=last_time)))
        return found

    def _best_record(
        self, fatal: IncidentNote | None, incidents: list[tuple[str, IncidentNote]]
    ) -> tuple[str, IncidentNote] | None:
        """Returns the incident that tells best of the job's end, with its watcher's key.

        Where no node saw the failure itself, several may have recorded what the job's output says.
        """
        own = [(key, note) for key, note in incidents if note is fatal]
        records = [(key, note) for key, note in incidents if note.event == "job_failed"]
        if fatal and fatal.event == "guard_restart":
            records = [(key, note) for key, note in records if key == own[0][0]]
        elif fatal and not fatal.is_hearsay:
            return own[0]
        elif fatal:
            records += (e for e in incidents if e[1].is_hearsay and e[1].could_lead_to(fatal.time))
            records = [(key, note) for key, note in records if note.cause == fatal.cause]

        def merit(record: tuple[str, IncidentNote]) -> tuple[bool, bool, bool, bool]:
            key, note = record
            groups = self._watchers[key].update.report.groups if key in self._watchers else []
            had_driver = any(group.role == "driver" for group in groups)
            return not note.is_hearsay, had_driver, note.event != "job_failed", key != HERE

        return max(records, key=merit, default=None)

    def report(self, started: float, ended: float, exit_status: int | None) -> Report:
        """Returns all but the verdict and the gate."""
        with self._lock:
            self._compare_peers(ended)
            watchers, here = self._of_the_job(), self._watchers.get(HERE)
            base = replace(self._base, program=self.name, started=started, ended=ended)
            base.exit_status, base.hostname = exit_status, here.node.hostname if here else ""
            report = merged(base, [(self._name(w.node), w.update.report) for w in watchers])
            report.notices = [replace(each, also_on=each.also_on[:]) for each in self._said]
            report.outliers = [outlier for outlier, _ in self._outliers.values()]
            report.nodes = self._nodes(watchers, report)
            if not report.workers_unseen:
                # A node that lost its watcher may have needed any amount afterwards.
                lost = {each.node_id for each in report.unwatched}
                known = [each for each in watchers if each.node.node_id not in lost]
                requests = [(w.node, self._request(w, exit_status)) for w in known]
                report.requests = by_kind_of_node(requests, len(report.nodes) > 1)
                report.request = next(iter(report.requests), None)
            return report

    def nodes_now(self) -> list[NodeNow]:
        """Returns the latest that is known of each node."""
        with self._lock:
            nodes = {key: NodeNow(self._name(each), each) for key, each in self._troubled.items()}
            for each in self._of_the_job():
                node, heard_at = self._with_trouble(each.node), each.update.time - each.ahead
                is_here = each is self._watchers.get(HERE)
                nodes[node.node_id] = NodeNow(
                    self._name(node), node, each.update, heard_at, is_here
                )
            return list(nodes.values())

    def standing(self) -> list[Notice]:
        """Returns the alerts that hold now, each problem once, the most urgent first."""
        nodes = (each for each in self.nodes_now() if each.node.state == "watched")
        return each_once((n.name, alert) for n in nodes if n.update for alert in n.update.standing)

    def _with_trouble(self, node: NodeReport) -> NodeReport:
        trouble = self._troubled.get(node.node_id, node)
        return replace(node, state=trouble.state, note=trouble.note)

    def _name(self, node: NodeReport) -> str:
        """Returns its host name, with its id if another node has had that name."""
        if node.node_id and node.node_id not in self._names:
            is_taken = node.hostname in self._names.values() or not node.hostname
            self._names[node.node_id] = node.long_name if is_taken else node.hostname
        return self._names.get(node.node_id, node.hostname)

    def _of_the_job(self) -> list[_Watcher]:
        """Returns the watchers, without this machine's if it only submitted the job."""

        def takes_part(watcher: _Watcher) -> bool:
            report = watcher.update.report
            has_driver = any(each.role == "driver" for each in report.groups)
            leaks = report.fastest and not report.is_too_short
            return bool(watcher.node.node_id or has_driver or leaks or not self.is_spread)

        return [each for key, each in self._watchers.items() if key != HERE or takes_part(each)]

    def _pass_on(self, key: str, notice: Notice) -> None:
        watcher = self._watchers[key]
        is_told = notice.kind == "raylet_gone" and watcher.node.node_id in self._losses
        if notice.kind == "job_failed" or is_told or self._is_echo(key, notice):
            return  # Every node sees the job fail. `first_death` says it once.
        path = incident_path(notice)
        note = next((each for each in watcher.update.incidents if each.path == path), None)
        self._say(
            self._name(watcher.node) or notice.hostname, notice, (key, note) if note else None
        )

    def _is_echo(self, key: str, notice: Notice) -> bool:
        """Whether it is a crash that followed a lack of memory on another node, or its death."""
        return notice.kind == "worker_crash" and any(
            other != key
            and note.cause not in ("none", "worker_died")
            and note.could_lead_to(notice.time)
            for other, note in self._incidents()
        )

    def _say(
        self, node: str, notice: Notice, about: tuple[str, IncidentNote] | None = None
    ) -> None:
        """Says it unless another node has. `about` is its watcher's key and its incident."""
        notice = naming(node, notice) if self.is_spread else notice
        if not (said := self._problems.hear(node, notice)):
            return
        if about:
            recorded = self._recorded(*about)
            self._told.hear(recorded, ended_the_job=True)
            said.details[-1] = incident_line(recorded.path)
        self._publish(said, notice)

    def _publish(self, said: Said, notice: Notice) -> None:
        self._said.append(said)
        text, details = said.text, tuple(said.details)
        self.notices.publish(replace(notice, text=text, details=details, hostname=said.hostname))

    def _recorded(self, key: str, note: IncidentNote) -> Recorded:
        incident = note.parsed()
        return Recorded(incident, verdict_on(incident), self._bring_here(key, note))

    def _bring_here(self, key: str, note: IncidentNote) -> str:
        """Copies a node's incident to this machine if it has changed, and returns its path."""
        if key == HERE:
            return note.path
        kept = self._watchers[key].kept if key in self._watchers else {}
        if kept.get(note.path, (0, ""))[0] != hash(note.content):
            kept[note.path] = hash(note.content), self._keep(note.file_name, note.parsed())
        return kept[note.path][1]

    def _recover(self, now: float, dead: str | None = None) -> None:
        for said, notice in self._problems.forget(now, dead):
            self._publish(said, notice)

    def _compare_peers(self, now: float) -> None:
        self._compared_at = now
        by_node = {self._name(each.node): each.update.peers for each in self._watchers.values()}
        groups = [peer.group for each in by_node.values() for peer in each]
        before, found = self._outliers, peers.outliers(by_node)
        # A finding outlasts the actors, for the report.
        self._outliers = {k: v for k, v in before.items() if groups.count(k[0]) <= v[0].peers}
        for each in found:
            topic = each.group, each.is_on_gpu
            self._outliers[topic] = each, before.get(topic, (each, now))[1]

    def _point_out(self, now: float) -> None:
        """Says an outlier that has lasted, once for a class, unless it grows and so is a leak."""
        limits = {self._name(w.node): w.node.limit_bytes or 0 for w in self._watchers.values()}
        growing = {g.group for w in self._watchers.values() for g in w.update.report.leaking}
        for odd, since in self._outliers.values():
            matters = odd.bytes - odd.peer_bytes > _ODD_SHARE * limits.get(odd.hostname, 0)
            is_new = odd.group not in growing and not any(
                said.group == odd.group for said in self._said
            )
            if (matters or odd.is_on_gpu) and is_new and now - since >= _ODD_SECONDS:
                text = outlier_line(odd)
                self._say(odd.hostname, Notice(now, "outlier", text, group=odd.group, pid=odd.pid))

    def _nodes(self, watchers: list[_Watcher], report: Report) -> list[NodeReport]:
        """Returns that of the first death, the dead, those where a class grew, then the fullest."""
        growing = {each.fastest_node for each in report.groups if each.role != "system"}
        nodes = dict(self._troubled)
        aheads = {}
        for watcher in sorted(watchers, key=lambda each: each.node.peak_bytes or 0):
            node = self._with_trouble(watcher.node)
            nodes[node.node_id], aheads[node.node_id] = node, watcher.ahead
        ordered = sorted(
            map(replace, nodes.values()),
            key=lambda n: (
                n.node_id != self._first_node,
                n.state != "dead",
                self._name(n) not in growing,
                -n.fullness,
            ),
        )
        for place, node in enumerate(ordered):
            shown = node.curves if place < _NODES_WITH_CLASSES else curves.outline(node.curves)
            node.curves = curves.shifted(shown, -aheads.get(node.node_id, 0.0))
        return ordered

    def _request(self, watcher: _Watcher, exit_status: int | None) -> Request | None:
        report = replace(watcher.update.report, exit_status=exit_status, workers_unseen=False)
        report.notices = list(self._said)
        # `is_on_a_cluster` compares this with its node's name.
        report.hostname = report.hostname if watcher is self._watchers.get(HERE) else ""
        loss = self._losses.get(watcher.node.node_id)
        notes = [*watcher.update.incidents, *([loss[1]] if loss else [])]
        kills = [
            each for each in notes if each.cause == "host_memory" and each.event != "job_failed"
        ]
        return what_to_request(report, kills[-1].peak if kills else None, bool(kills))
