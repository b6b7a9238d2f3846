"""Made-up nodes, played through the shipped rules by `promtool test rules`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from benchmarks.leaks import promtool
from benchmarks.leaks.exposition import Samples
from harness.tools import program

GIB = 2**30
TARGET = {"job": "ray", "namespace": "ml", "ray_io_cluster": "train"}
SESSION = {"scope": "host", "ray_session": "s1"}
RAYLET = {**SESSION, "node_id": "0123456789abcdef"}
HOSTILE = 'A"b\\c{d}`e`%s'


class Node:
    """One target. Its name is its `instance`, and `t` holds the minute of each scrape."""

    def __init__(self, name, minutes, step=15, target=TARGET):
        self.name, self.target, self.step = name, {**target, "instance": name}, step
        self.t = np.arange(minutes * 60 // step + 1) * step / 60
        self.absent = np.zeros(len(self.t), bool)
        self.rows, self.groups = [], {}

    def add(self, metric, values, **labels):
        """NaN leaves the series out of that scrape."""
        self.rows.append((metric, {**self.target, **labels}, values + 0 * self.t))
        return self

    def away(self, first, last=np.inf):
        """No scrape succeeds between those minutes."""
        self.absent |= (first <= self.t) & (self.t <= last)
        return self

    def between(self, first, last=np.inf):
        """1 between those minutes and otherwise absent."""
        return np.where((first <= self.t) & (self.t <= last), 1, np.nan)

    def ramp(self, first, last):
        return np.clip((self.t - first) / (last - first), 0, 1)

    def memory(self, used, limit=100, threshold=0.95, peak=None, scope="host"):
        self.add("raymem_memory_used_bytes", used * GIB, scope=scope)
        self.add("raymem_memory_peak_bytes", (used if peak is None else peak) * GIB, scope=scope)
        self.add("raymem_memory_limit_bytes", limit * GIB, scope=scope)
        return self.add("raymem_memory_kill_threshold_bytes", threshold * limit * GIB, scope=scope)

    def process(self, group, pid, gib, role="actor", started=None):
        """A process and its part of its group. `job` then publishes the sums."""
        gib = gib + 0 * self.t
        labels = process_labels(group, pid, role)
        started = 60 * self.t[np.argmax(~np.isnan(gib))] if started is None else started
        self.add("raymem_process_memory_bytes", gib * GIB, **labels)
        self.add("raymem_process_start_timestamp_seconds", started + 0 * gib, **labels)
        self.groups.setdefault((role, group), []).append(gib)
        return self

    def job(self, besides=0, **memory):
        used = besides + 0 * self.t
        for (role, group), members in self.groups.items():
            labels = {**SESSION, "role": role, "group": group}
            self.add("raymem_group_memory_bytes", np.nansum(members, 0) * GIB, **labels)
            self.add("raymem_group_processes", np.isfinite(members).sum(0), **labels)
            self.add("raymem_group_start_timestamp_seconds", 0, **labels)
            used = used + np.nansum(members, 0)
        return self.memory(used, **memory)

    def info(self, hostname, **pod):
        return self.add("raymem_scope_info", 1, scope="host", hostname=hostname, **pod)

    def samples(self):
        for metric, labels, values in self.rows:
            yield Samples(metric, labels, np.where(self.absent, np.nan, values))


def process_labels(group, pid, role="actor"):
    actor = {"actor_id": f"3f2a{pid:028}"} if role == "actor" else {}
    return {**RAYLET, "role": role, "group": group, "pid": str(pid), **actor}


@dataclass(frozen=True)
class Episode:
    """One alert's unbroken firing, in minutes: one notification."""

    alert: str
    labels: dict
    first: float
    last: float


@dataclass
class Result:
    episodes: list
    annotations: dict

    def of(self, node, alert=None):
        return [
            e for e in self.episodes if e.labels["instance"] == node and alert in (None, e.alert)
        ]

    def only(self, node, alert):
        """The node's one episode of that alert."""
        (episode,) = self.of(node, alert)
        return episode

    def fired(self, alert):
        return {e.labels["instance"] for e in self.episodes if e.alert == alert}

    def says(self, node, alert, minute, annotation="description"):
        found = self.annotations[alert, round(60 * minute)]
        (own,) = [a for a in found if a["runbook_url"].startswith(f"http://{node}/")]
        return own[annotation]


def play(group, nodes, read=(), every=30, text=None):
    """Evaluates one rule group: no group reads another's records, and this saves most time."""
    rules = yaml.load(
        text or promtool.RULES.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    )
    (own,) = [g for g in rules["groups"] if g["name"] == f"ray-memory-{group}"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rules.yml")
        path.write_text(yaml.safe_dump({"groups": [own]}))
        report = promtool.run(
            program("promtool"),
            [series for node in nodes for series in node.samples()],
            end=round(60 * max(node.t[-1] for node in nodes)),
            read=[(alert, round(60 * minute)) for alert, minute in read],
            rules=path,
            step=nodes[0].step,
            every=every,
        )
    spans = {}
    for time, alerts in sorted(report.firing.items()):
        for labels in alerts:
            own = spans.setdefault(tuple(labels.items()), [])
            if own and own[-1][1] == time - every:
                own[-1][1] = time
            else:
                own.append([time, time])
    episodes = []
    for key, own in spans.items():
        labels = dict(key)
        alert = labels["alertname"]
        for name in ("__name__", "alertname", "alertstate", "severity", "component"):
            del labels[name]
        episodes += [Episode(alert, labels, first / 60, last / 60) for first, last in own]
    return Result(episodes, report.annotations)
