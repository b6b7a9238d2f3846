"""One incident: which events belong to it, and its JSON as it stands."""

import os
import time

from ray_memory_exporter import __version__
from ray_memory_exporter.incidents import verdict
from ray_memory_exporter.incidents.evidence import Evidence, Json
from ray_memory_exporter.incidents.schema import FORMAT, VERSION
from ray_memory_exporter.snapshot import Event

# What starts an incident. Of events that come together, the first here explains the others.
EVENTS = (
    "ray_oom_kill",
    "kernel_oom_kill",
    "commit_limit",
    "gpu_oom",
    "disk_full",
    "raylet_gone",
    "worker_crash",
    "disk_full_warning",
)
MAX_VICTIMS = 100
_VICTIMS_WITH_HISTORY = 10
_KILLS = ("ray_oom_kill", "kernel_oom_kill")
_DISK = ("disk_full", "disk_full_warning")
_DEATHS = (*_KILLS, "raylet_gone", "worker_crash")
_TOGETHER_SECONDS = 30.0
_STORM_SECONDS = 120.0  # An incident is over after this long without its event.
_DISK_SECONDS = 3600.0  # A disk that hovers at its threshold is still the same trouble.
_UNSEEN: Json = {
    **dict.fromkeys(("role", "group", "actor_id", "actor_name"), ""),
    **dict.fromkeys(("children_memory_bytes", "memory_bytes", "growth")),
    "gpu_memory": [],
    "history": [],
}


class Incident:
    """`now` is on a clock that never jumps."""

    def __init__(self, first: Event, hostname: str, state: Json, now: float) -> None:
        self.scope, self.event = first.scope, first.event
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(first.time))
        self.file_name = f"incident-{stamp}-{os.urandom(3).hex()}.json"
        self._hostname, self._state = hostname, state
        self._time = self._last_time = first.time
        self._began = self._repeated = now
        self._counts: dict[str, int] = {}
        self._victims: dict[tuple[str, int], Json] = {}
        self._omitted_victims = 0
        self._raylets: list[Json] = []
        self.guess: Json | None = None  # at the kernel's victim
        self.saw_kernel_counter = True

    def is_over(self, now: float) -> bool:
        return now - self._repeated > (_DISK_SECONDS if self.event in _DISK else _STORM_SECONDS)

    def is_fresh(self, now: float) -> bool:
        return now - self._began < _TOGETHER_SECONDS

    def takes(self, event: Event, now: float) -> bool:
        kinds = {self.event, event.event}
        if event.scope != self.scope or len(kinds) == 1:
            return event.scope == self.scope
        if self.event == "disk_full" and event.event in _DISK:
            return True
        if "disk_full_warning" in kinds:  # Jobs run for days beside it, and die of other things.
            return kinds == set(_DISK) and self.is_fresh(now)
        if self.event in _KILLS and event.event in _DEATHS:
            # The kernel can take most of a minute to free a very large victim.
            return now - self._repeated < 2 * _TOGETHER_SECONDS
        return self.is_fresh(now)

    def add(self, event: Event, evidence: Evidence, now: float) -> bool:
        """Returns whether it told more than that the same trouble goes on."""
        before = self.event, len(self._victims)
        self.event = min(self.event, event.event, key=EVENTS.index)
        if event.event == self.event or event.event in _DISK:
            self._repeated = now
        self._last_time = event.time
        self._counts[event.event] = self._counts.get(event.event, 0) + event.count
        if event.event == "raylet_gone" and len(self._raylets) < MAX_VICTIMS:
            self._raylets.append({"ray_session": event.ray_session, "node_id": event.node_id})
        for pid in event.pids:
            self._add_victim(event, pid, evidence)
        return event.event in _DEATHS or before != (self.event, len(self._victims))

    def _add_victim(self, event: Event, pid: int, evidence: Evidence) -> None:
        if known := self._victims.get((event.ray_session, pid)):
            known["event"] = min(known["event"], event.event, key=EVENTS.index)
        elif len(self._victims) >= MAX_VICTIMS:
            self._omitted_victims += event.event in _DEATHS
        else:
            unseen = {"ray_session": event.ray_session, "node_id": event.node_id, "pid": pid}
            victim = evidence.victim(event.ray_session, pid) or (
                _UNSEEN | unseen | {"group": event.group}
            )
            if len(self._victims) >= _VICTIMS_WITH_HISTORY:
                victim["history"] = []
            how = {"event": event.event, "time": round(event.time, 1), "inferred": False}
            self._victims[event.ray_session, pid] = how | victim

    def as_json(self) -> Json:
        victims = [dict(victim) for victim in self._victims.values()]
        victims.sort(key=lambda victim: EVENTS.index(victim["event"]))
        if (guess := self.guess) and (guess["ray_session"], guess["pid"]) not in self._victims:
            named = max((victim["memory_bytes"] or 0 for victim in victims), default=0)
            # A worker that Ray saw crash may have followed its driver, which Ray does not report.
            if guess["memory_bytes"] > named:
                how = {"event": "kernel_oom_kill", "time": round(self._time, 1), "inferred": True}
                victims.insert(0, how | guess)
        if "kernel_oom_kill" in self._counts:
            counter = "moved"
        else:
            counter = "did_not_move" if self.saw_kernel_counter else "unknown"
        incident = {
            "format": FORMAT,
            "format_version": VERSION,
            "exporter_version": __version__,
            "verdict": "",
            "event": self.event,
            "time": round(self._time, 1),
            "last_time": round(self._last_time, 1),
            "hostname": self._hostname,
            "event_counts": dict(self._counts),
            "kernel_kill_counter": counter,
            "victims": victims,
            "omitted_victims": self._omitted_victims,
            "vanished_raylets": list(self._raylets),
            **self._state,
        }
        return incident | {"verdict": verdict.one_line(incident)}
