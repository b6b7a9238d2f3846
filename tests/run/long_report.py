"""The report of a made-up week on many nodes of 2 TiB, with as much in it as a report can hold."""

import math
import random

from ray_memory_exporter.run.curves import outline
from ray_memory_exporter.run.report import (
    VERSION,
    Curve,
    GpuReport,
    GroupReport,
    Layer,
    Mark,
    MethodReport,
    NodeReport,
    Report,
    Said,
)

GIB, WEEK, START = 1 << 30, 7 * 86400, 1_790_000_000.0
LIMIT, CARD = 2048 * GIB, 80 * GIB
CLASSES = ["Env", "WorkerDict", "RolloutServer", *(f"Helper{n}" for n in range(6))]
_TIMES = [START + (WEEK - 300) * n / 240 for n in range(240)]
_TIMES += [START + WEEK - 3 * n for n in range(99, -1, -1)]


def _curve(gpu, limit, leak, draw):
    """Env grows by the share `leak` of the limit."""

    def share(rank, time):
        growth = leak * (time - START) / WEEK if rank == 0 else 0
        return growth + 0.2 / (1 + rank) ** 1.5 * (1 + math.sin(time) * draw.random() / 20)

    layers = [
        Layer(name, "job", [int(limit * share(rank, time)) for time in _TIMES])
        for rank, name in enumerate(CLASSES)
    ]
    used = [sum(sizes) for sizes in zip(*(each.bytes for each in layers), strict=True)]
    return Curve(gpu, limit, _TIMES, used, layers)


def cluster_report(count):
    """The first node is killed for a leak. The second, if there are more, was not watched."""
    draw, nodes, end = random.Random(0), [], START + WEEK
    for n in range(count):
        host = _curve(None, int(0.95 * LIMIT), 0.615 if n == 0 else 0.2 / n, draw)
        curves = [host, _curve("3", CARD, 0, draw)] if n < 4 else outline([host])
        nodes.append(NodeReport(f"{n:056x}", f"gpu-{n}", max(host.used_bytes), curves=curves))
    nodes[0].curves[0].marks = [
        Mark(START + 0.6 * WEEK, "RayProcessMemoryLeak"),
        Mark(START + 0.8 * WEEK, "guard_restart"),
        Mark(end, "ray_oom_kill"),
    ]
    if count > 2:
        nodes[1] = NodeReport("b" * 56, "gpu-1", None, "unwatched", "Its Python is 3.9.")
    report = Report(VERSION, [], "train.py", "laptop", START, end, 1, WEEK, nodes=nodes)
    report.peak_bytes = sum(each.peak_bytes or 0 for each in nodes)
    report.verdict = "Host memory ran out on gpu-0, at 1.90 TiB. Env (pid 7) had been growing."
    names = [*CLASSES, *(f"Other{n}" for n in range(490))]
    report.groups = [GroupReport(g, 900 * GIB // n, 0, "actor", 8) for n, g in enumerate(names, 1)]
    report.methods = [MethodReport(g, "step", 9000, 90 * GIB // n) for n, g in enumerate(names, 1)]
    report.gpus = [
        GpuReport(str(n), "H100", draw.randrange(CARD // 2, CARD), CARD, hostname=node.hostname)
        for node in nodes
        for n in range(8)
    ]
    text = "Env (pid 7) grows 7.50 GiB an hour, and holds 1.20 TiB. " * 3
    report.notices = [Said(end - 200 + n, "RayProcessMemoryLeak", text) for n in range(200)]
    return report
