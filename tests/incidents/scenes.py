"""Made-up snapshots, played through the real history and recorder on a clock of their own."""

import json

from ray_memory_exporter.incidents import reading
from ray_memory_exporter.incidents.recorder import Recorder
from ray_memory_exporter.incidents.store import encode
from ray_memory_exporter.readings import Collector
from ray_memory_exporter.recent import History
from ray_memory_exporter.snapshot import (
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


def process(pid, group, memory, session=SESSION, scope="host", role="actor", name="", gpus=None):
    labels = ProcessLabels(scope, session, role, group, NODE, str(pid), f"{pid:032x}")
    info = ProcessInfo(name, "01000000", "")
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
        (int(labels.pid), 0.0),
    )


def event(name, *pids, count=None, session=SESSION, scope="host", group=""):
    count = max(len(pids), 1) if count is None else count
    return {"scope": scope, "event": name, "count": count, "ray_session": session} | {
        "node_id": NODE,
        "group": group,
        "pids": pids,
    }


class Scene:
    """`files` has the newest version of each incident, read back as `explain` would."""

    def __init__(self, has_kernel_counter=True, save=None):
        self.now, self.saves, self.files = START, 0, {}
        self.collectors = [Collector("memory", True, 0, START)]
        self.more_scopes = []
        self._history = History()
        self._recorder = Recorder(
            self._history.past, save or self._save, has_kernel_counter, lambda: self.now
        )

    def _save(self, name, incident):
        self.saves += 1
        self.files[name] = reading.parse(encode(incident), name)
        assert self.files[name] == json.loads(json.dumps(incident))

    @property
    def incidents(self):
        return list(self.files.values())

    @property
    def only(self):
        (incident,) = self.incidents
        return incident

    def step(self, processes=(), *events, seconds=1, unattributed=GIB, **more):
        self.now += seconds
        members = {}
        for each in processes:
            members.setdefault(GroupLabels(*each.labels[:4]), []).append(each.memory)
        groups = [Group(key, sum(m), len(m), START, {}, 0, {}) for key, m in members.items()]
        rest = GroupLabels("host", "", "unattributed", "unattributed")
        groups.append(Group(rest, int(unattributed), 0, START, {}, 0, {}))
        used = sum(group.memory for group in groups)
        snapshot = Snapshot(
            time=self.now,
            hostname="gpu-7",
            scopes=[
                Scope("host", "gpu-7", "", "", used, used, 1000 * GIB, 950 * GIB, 0, 0),
                *self.more_scopes,
            ],
            groups=groups,
            processes=processes,
            new_events=[Event(self.now, **each) for each in events],
            collectors=self.collectors,
            log_lag_bytes=0,
            log_read_bytes=0,
            **dict.fromkeys(("ended_scopes", "event_counts", "blind_spots"), ()),
            **dict.fromkeys(("gpus", "raylets", "disks"), ()) | more,
        )
        self._history.record(snapshot)
        self._recorder.observe(snapshot)
