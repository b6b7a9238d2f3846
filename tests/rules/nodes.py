"""Made-up nodes, played through the shipped rules by `promtool test rules`."""

from dataclasses import dataclass

import numpy as np
import yaml

from ray_memory_exporter.bundle.rules import render
from ray_memory_exporter.bundle.thresholds import DEFAULTS
from tests.rules import promtool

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
        self.rows, self.groups, self.processes = [], {}, {}

    def add(self, metric, values, **labels):
        """NaN leaves the series out of that scrape. A target's labels win, as in Prometheus."""
        labels = {f"exported_{k}" if k in self.target else k: v for k, v in labels.items()}
        self.rows.append((metric, {**self.target, **labels}, values + 0 * self.t))
        return self

    def away(self, first, last=np.inf):
        """No scrape succeeds between those minutes."""
        self.absent |= (first <= self.t) & (self.t <= last)
        return self

    def between(self, first, last=np.inf):
        """1 between those minutes and otherwise absent."""
        return np.where((first <= self.t) & (self.t <= last), 1, np.nan)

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
        self.processes[process_name(group, pid)] = gib
        self.groups.setdefault((role, group), []).append(gib)
        return self

    def job(self, besides=0, **memory):
        used = besides + 0 * self.t
        for (role, group), members in self.groups.items():
            labels = {**SESSION, "role": role, "group": group}
            self.add("raymem_group_memory_bytes", np.nansum(members, 0) * GIB, **labels)
            self.add("raymem_group_processes", np.isfinite(members).sum(0), **labels)
            used = used + np.nansum(members, 0)
        most = self.largest("process", self.processes)
        sums = {group: np.nansum(members, 0) for (_, group), members in self.groups.items()}
        self.largest("group", sums, above=1.2 * most)
        return self.memory(used, **memory)

    def largest(self, kind, gib_by_name, above=0, resource="memory", **labels):
        """Publishes whoever is largest at each scrape, and returns that size."""
        sizes = np.nan_to_num([gib + 0 * self.t for gib in gib_by_name.values()])
        labels = {"resource": resource, "holder_kind": kind, **(labels or {"scope": "host"})}
        for row, name in enumerate(gib_by_name):
            leads = (sizes.argmax(0) == row) & (sizes[row] > above)
            held = np.where(leads, sizes[row] * GIB, np.nan)
            self.add("raymem_largest_holder_bytes", held, holder=name, **labels)
        return sizes.max(0)

    def forecast(self):
        return self.add("raymem_forecast_timestamp_seconds", 60 * self.t)

    def warning(self, alert, labels, stands, ends, gib=12, per_hour=12):
        """The exporter's warning, where `stands` is 1. `ends` is a minute."""
        for figure, value in {
            "timestamp_seconds": 60 * self.t,
            "exhaustion_timestamp_seconds": 60 * ends,
            "held_bytes": gib * GIB,
            "growth_bytes_per_second": per_hour * GIB / 3600,
        }.items():
            self.add(f"raymem_warning_{figure}", value * stands, alertname=alert, **labels)
        return self

    def info(self, place):
        self.add("raymem_place_info", 1, place=place)
        return self.add("raymem_place_info", 1, scope="host", place=place)

    def samples(self):
        for metric, labels, values in self.rows:
            yield metric, labels, np.where(self.absent, np.nan, values)


def process_name(group, pid):
    return f"{group} (pid {pid}, actor 3f2a0000)"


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
    severity: str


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
        (own,) = [a for a in found if f"?var-instance={node}&" in a["dashboard_url"] + "&"]
        return own[annotation]


def play(group, nodes, read=(), every=30, thresholds=DEFAULTS):
    """Evaluates one group of the rules or, with None, all. `read` holds (alert, minute)."""
    groups = yaml.safe_load(render(thresholds))["groups"]
    own = [each for each in groups if group is None or each["name"] == f"ray-memory-{group}"]
    report = promtool.run(
        yaml.safe_dump({"groups": own}),
        [series for node in nodes for series in node.samples()],
        end=round(60 * max(node.t[-1] for node in nodes)),
        read=[(alert, round(60 * minute)) for alert, minute in read],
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
        alert, severity = labels["alertname"], labels["severity"]
        for name in ("__name__", "alertname", "alertstate", "severity", "component"):
            del labels[name]
        episodes += [Episode(alert, labels, a / 60, b / 60, severity) for a, b in own]
    return Result(episodes, report.annotations)
