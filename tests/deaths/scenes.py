"""Made-up snapshots, played through the real history and recorder on a clock of their own."""

import json
from functools import partial

from harness.clock import FakeClock
from ray_memory_exporter.deaths.incident_file import encode, parse
from ray_memory_exporter.deaths.incident_verdict import verdict_on
from ray_memory_exporter.deaths.recorder import Recorder
from ray_memory_exporter.explain.from_log import read_output
from ray_memory_exporter.history.levels import levels
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.readings import Collector, KilledWorker
from ray_memory_exporter.model.snapshot import (
    Event,
    Group,
    GroupLabels,
    ProcessInfo,
    ProcessLabels,
    ProcessUsage,
    Scope,
    Snapshot,
)

MIB, GIB = 1 << 20, 1 << 30
SESSION, NODE = "session_a", "ab12cd34" * 7
START = 1_790_000_000.0


def process(
    pid, group, memory, session=SESSION, scope="host", role="actor", name="", gpus=None, rank=""
):
    labels = ProcessLabels(scope, session, role, group, NODE, str(pid), f"{pid:032x}")
    info = ProcessInfo(name, "01000000", rank)
    return ProcessUsage(
        labels,
        int(memory),
        None,
        int(memory),
        START,
        info,
        gpus or {},
        {},
        0,
        (pid, float(len(scope) + ord(session[-1]))),  # Equal pids in two namespaces are two keys.
    )


def event(name, *pids, count=None, session=SESSION, scope="host", group="", killed=(), **more):
    count = max(len(pids), 1) if count is None else count
    return {"scope": scope, "event": name, "count": count, "ray_session": session} | {
        "node_id": NODE,
        "group": group,
        "pids": pids,
        "killed": tuple(KilledWorker(*each) for each in killed),
        **more,
    }


def told(incident):
    """The verdict on an incident's JSON, as `explain` gives it."""
    return verdict_on(parse(json.dumps(incident).encode(), "it"))


def finish(recorder, status, pid, output):
    """What `run` is told when its job ends with this status and output."""
    return recorder.finish(status, pid, partial(read_output, output))


class Scene:
    """`files` has the newest version of each incident, as JSON."""

    def __init__(self, has_kernel_counter=True, save=None):
        self.now, self.saves, self.files = START, 0, {}
        self.collectors = [Collector("memory", True, 0, START)]
        self.more_scopes, self.limits = [], (1000 * GIB, 950 * GIB)
        self.without_series = set()  # pids
        self._history = History()
        self._clock = FakeClock()
        self._clock.now = lambda: self.now
        self.recorder = Recorder(
            self._history.past, save or self._save, has_kernel_counter, self._clock
        )

    def _save(self, name, incident):
        self.saves += 1
        self.files[name] = json.loads(encode(incident))
        assert parse(encode(incident), name) == incident
        return name

    @property
    def incidents(self):
        return list(self.files.values())

    @property
    def only(self):
        (incident,) = self.incidents
        return incident

    def step(self, processes=(), *events, seconds=1, unattributed=GIB, store=0, **more):
        members = {}
        for each in processes:
            members.setdefault(GroupLabels(*each.labels[:4]), []).append(each.memory)
        groups = [Group(key, sum(m), len(m), START, {}, 0, {}) for key, m in members.items()]
        rest = GroupLabels("host", "", "unattributed", "unattributed")
        groups.append(Group(rest, int(unattributed), 0, START, {}, 0, {}))
        if store:
            labels = GroupLabels("host", SESSION, "object_store", "object_store")
            groups.append(Group(labels, store, 0, START, {}, 0, {}))
        used = sum(group.memory for group in groups)
        snapshot = Snapshot(
            time=self.now + seconds,
            hostname="gpu-7",
            scopes=[
                Scope("host", "gpu-7", "", "", used, used, *self.limits, 0, 0),
                *self.more_scopes,
            ],
            groups=groups,
            processes=[each for each in processes if each.key[0] not in self.without_series],
            new_events=[Event(self.now + seconds, **each) for each in events],
            collectors=self.collectors,
            memory_by_process={each.identity: each.memory for each in processes},
            gpu_memory_by_process={p.identity: p.gpu_memory for p in processes if p.gpu_memory},
            objects_by_process={p.identity: p.owned_objects for p in processes if p.owned_objects},
            log_lag_bytes=0,
            log_read_bytes=0,
            **dict.fromkeys(("ended_scopes", "event_counts", "blind_spots"), ()),
            **dict.fromkeys(("gpus", "raylets", "disks"), ()) | more,
        )
        self.observe(snapshot)

    def observe(self, snapshot):
        self._clock.advance(max(0, snapshot.time - self.now))
        self.now = snapshot.time
        self._history.record(self.now, levels(snapshot), snapshot.new_events)
        self.recorder.observe(snapshot)
