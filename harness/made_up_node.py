"""Readings made by hand, for the pure attribution."""

from dataclasses import replace

from harness.exporter import Scrape
from ray_memory_exporter.attribution.assembler import Assembler
from ray_memory_exporter.model.blind_spots import COLLECTORS
from ray_memory_exporter.model.readings import (
    Collector,
    Details,
    Process,
    RayletReading,
    Readings,
    ScopeReading,
    Worker,
)
from ray_memory_exporter.views.metrics import render

GIB = 1 << 30
RAYLET = 10


class Node:
    """A host of 100 GiB with one raylet."""

    def __init__(self, max_processes=250, events=("token_overflow",)):
        self._assembler = Assembler(max_processes, events)
        self.now = 1000.0
        self.processes, self.details, self.workers, self.segments = {}, {}, {}, {}
        self.scopes = [ScopeReading("host", 90 * GIB, 90 * GIB, 100 * GIB)]
        self.raylets = [
            RayletReading(self.start(RAYLET, 1, 0, "raylet").key, RAYLET, "", "host", "s", "n")
        ]

    def start(self, pid, parent, size, program="python", details=None, **fields):
        self.now += 0.01
        self.processes[pid] = Process((pid, self.now), parent, program, size, pid, **fields)
        self.details[pid, self.now] = details or Details(program)
        return self.processes[pid]

    def worker(self, pid, size, actor_class="Env", role="actor", parent=RAYLET, **fields):
        key = self.start(pid, parent, size, **fields).key
        ids = (actor_class, f"a{key}") if role == "actor" else ()
        self.workers[key] = Worker(f"w{key}", role, pid, self.raylets[0].key, *ids)
        return self.workers[key]

    def change(self, pid, **fields):
        self.processes[pid] = self.processes[pid]._replace(**fields)

    def end(self, pid):
        self.workers.pop(self.processes.pop(pid).key, None)
        for child in [each for each in self.processes.values() if each.parent == pid]:
            self.change(child.pid, parent=1)

    def snapshot(self, after=15, growing=(), **more):
        self.now += after
        readings = Readings(
            time=self.now + 1e9,
            uptime=self.now,
            boot_time=1e9,
            processes=dict(self.processes),
            details=self.details,
            segments=self.segments,
            workers=dict(self.workers),
            raylets=self.raylets,
            scopes=self.scopes,
            collectors=[Collector(name, True, 0, None) for name in COLLECTORS],
        )
        return self._assembler.assemble(replace(readings, **more), growing)

    def scrape(self, after=15, **more):
        return Scrape(render(self.snapshot(after, **more)))
