"""A made-up job of calls as `run` sees it: its report, and the status report of its watcher."""

import json
from collections import Counter
from dataclasses import replace

from harness.phased_job import GIB, PhasedJob
from ray_memory_exporter.model.gpu_readings import Allocator
from ray_memory_exporter.model.snapshot import Gpu, GpuLabels, JobProcess, JobUsage, MethodUsage
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.run.report import VERSION, Report
from ray_memory_exporter.run.sizing import what_to_request
from ray_memory_exporter.run.tally import Tally
from ray_memory_exporter.views.status_json import report

GPU = GpuLabels("0", "GPU-0")


class ReportedJob(PhasedJob):
    """With `on_gpu`, its processes hold as much again in tensors, and 5 GiB each in the cache."""

    def __init__(self, buffers=(), on_gpu=False):
        super().__init__()
        self.tally, self._on_gpu = Tally(Report(VERSION, []), buffers), on_gpu
        self._counts, self._rises, self.listeners = Counter(), Counter(), []

    def saving(self, rises, method="save_checkpoint", group="Trainer"):
        """Two ranks of 20 GiB, of which the first adds each of `rises`, half a minute apart."""
        self.saver, _ = (self.start(group, 20, rank) for rank in range(2))
        self.wait(10)
        for rise in rises:
            self.call(self.saver, method, rise, seconds=6, then=24)
        return self

    def observe(self, snapshot):
        sizes = snapshot.memory_by_process
        for call in snapshot.calls:
            key = call.process.group, call.method
            self._counts[key] += call.ended is not None
            self._rises[key] = max(self._rises[key], call.host.rise)
        snapshot = replace(
            snapshot,
            job=JobUsage(sum(sizes.values()), 0, {p.key: JobProcess(p.key, 0) for p in sizes}),
            methods=[
                MethodUsage(*key, self._counts[key], rise, rise if self._on_gpu else None)
                for key, rise in self._rises.most_common()
            ],
        )
        super().observe(_with_gpu(snapshot) if self._on_gpu else snapshot)
        for listener in (self.tally.add, *self.listeners):
            listener(self.snapshot, self.outlook)

    def run_report(self, max_growth):
        made = self.tally.report()
        made.request, made.gate = what_to_request(made), made.judge(max_growth)
        return made

    def report(self, incidents=(), brief=False):
        board = NoticeBoard()
        board.set_standing(self._tracker.standing)
        board.levels = self._tracker.levels
        made = report(self.snapshot, self.history.past(), self.outlook, board, incidents, brief)
        return json.loads(json.dumps(made, allow_nan=False))


def _with_gpu(snapshot):
    sizes = snapshot.memory_by_process
    own = {p: Allocator(size, size + 5 * GIB, retries=1) for p, size in sizes.items()}
    held = {p: {GPU: each.reserved} for p, each in own.items()}
    used = sum(each.reserved for each in own.values())
    return replace(
        snapshot,
        gpus=[Gpu(GPU, "H200", "570", used, 140 * GIB)],
        allocators={p: {GPU: each} for p, each in own.items()},
        gpu_memory_by_process=held,
        groups=[
            g._replace(gpu_memory={GPU: sum(held[p][GPU] for p in held if p.group == g.labels)})
            for g in snapshot.groups
        ],
        processes=[p._replace(gpu_memory=held[p.identity]) for p in snapshot.processes],
        calls=[call._replace(gpus={GPU: call.host}) for call in snapshot.calls],
    )
