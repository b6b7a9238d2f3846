"""Status reports of made-up nodes, through the real history and report code."""

from ray_memory_exporter.blind_spots import BlindSpot
from ray_memory_exporter.readings import Collector, Disk
from ray_memory_exporter.recent import History
from ray_memory_exporter.snapshot import (
    Event,
    Gpu,
    GpuLabels,
    Group,
    GroupLabels,
    ProcessInfo,
    ProcessLabels,
    ProcessUsage,
    Raylet,
    Scope,
    Snapshot,
)
from ray_memory_exporter.views.status_json import report

GIB = 1 << 30
START = 1_900_000_000
THRESHOLD = 95 * GIB


def node_report(actors, seconds=1800, text="x", troubled=False):
    """`actors` is a list of (class, its GiB as a function of the seconds before now).

    `text` goes into every field that a user or a program can word."""
    history = History()
    for ago in range(seconds, -1, -5):
        snapshot = _snapshot(actors, ago, START + seconds - ago, text, troubled)
        history.record(snapshot)
    incidents = [
        {"file": file, "time": snapshot.time - 300, "event": text, "verdict": text}
        for file in (f"/incidents/it's {text}.json", "")
    ]
    return report(snapshot, history.past(), incidents if troubled else [])


def _snapshot(actors, ago, now, text, troubled):
    gpu, processes, members = GpuLabels("0", "GPU-0"), [], {}
    for pid, (name, gibibytes) in enumerate(actors, 100):
        labels = ProcessLabels("host", text, "actor", name, "f" * 56, str(pid), f"{pid:x}" * 16)
        size, info = int(gibibytes(ago) * GIB), ProcessInfo(text, text, text)
        on_gpu, objects = {gpu: 78 * GIB} if pid == 100 else {}, {"spilled": pid % 2 * GIB}
        processes.append(
            ProcessUsage(labels, size, None, size, START, info, on_gpu, objects, pid, (pid, 0.0))
        )
        members.setdefault(GroupLabels(*labels[:4]), []).append(processes[-1])
    groups = [
        Group(labels, sum(p.memory for p in each), len(each), START, each[0].gpu_memory, 3, {})
        for labels, each in members.items()
    ]
    used = sum(group.memory for group in groups)
    events = [
        Event(now, "host", "ray_oom_kill", 1, pids=(99,)),
        Event(now, "host", text, 2, group=text),
    ]
    return Snapshot(
        time=now,
        hostname=text,
        scopes=[Scope("host", text, text, text, used, used, 100 * GIB, THRESHOLD, 0, 0)],
        ended_scopes=[],
        groups=groups,
        processes=processes,
        gpus=[Gpu(gpu, text, text, 78 * GIB, (80 if troubled else 141) * GIB)],
        raylets=[Raylet("host", text, "f" * 56, not troubled, GIB, 4 * GIB, {text: GIB})],
        disks=[Disk(text, (3 if troubled else 60) * GIB, 100 * GIB, 0.95, ((text, "spill"),))],
        event_counts=[],
        new_events=events if troubled and ago == 300 else [],
        log_lag_bytes=0,
        log_read_bytes=0,
        collectors=[Collector("logs", True, 0, now)],
        blind_spots=[BlindSpot("gpu", "timeout", text, text, troubled)],
    )
