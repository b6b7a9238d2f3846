"""Levels are compared twice: in the rules, and in the exporter for the page and direct Slack."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from harness.exporter import Scrape
from harness.phased_job import Watcher
from harness.status_reports import GIB, NOW, ReportedNode, steady
from ray_memory_exporter.bundle.thresholds import DEFAULTS
from ray_memory_exporter.views.metrics import render
from tests.rules.nodes import Node, play

MINUTES = 22
OTHERS = DEFAULTS.replaced(
    memory_critical_ratio=0.8,
    memory_high_margin_ratio=0.1,
    gpu_high_ratio=0.6,
    gpu_high_for_seconds=120,
    disk_critical_ratio=0.5,
    disk_critical_for_seconds=300,
    object_store_full_ratio=0.7,
    object_store_for_seconds=240,
    spill_bytes_per_second=2**20,
    token_clip_ratio=0.5,
    token_window_seconds=600,
)


def snapshots(t, share, memory_ratio):
    """One for each minute, with every level at `share` of its threshold."""
    gpu, disk = steady(100 * share * t.gpu_high_ratio), steady(100 * share * t.disk_critical_ratio)
    node = ReportedNode([("Env", steady(100 * share * memory_ratio))], 0, gpu=gpu, disk=disk)
    plain = node.snapshot
    for minute in range(MINUTES + 1):
        spilled = {"x": int(share * t.spill_bytes_per_second * 60 * minute)}
        stored = int(share * t.object_store_full_ratio * 4 * GIB)
        ratios = {"response": share * t.token_clip_ratio}
        yield replace(
            plain,
            time=NOW + 60 * minute,
            raylets=[replace(plain.raylets[0], store_used=stored, spill_bytes=spilled)],
            groups=[plain.groups[0]._replace(clip_ratios=ratios, token_overflows=0)],
            collectors=[
                replace(plain.collectors[0], name=name)
                for name in ("memory", "processes", "gpu", "disk", "object_store", "logs")
            ],
        )


@pytest.mark.parametrize("thresholds", [DEFAULTS, OTHERS], ids=["defaults", "others"])
def test_the_rules_and_the_exporter_raise_the_same_alerts_at_the_same_time(thresholds):
    t, nodes, said = thresholds.alerts, [], {}
    high = t.memory_critical_ratio - t.memory_high_margin_ratio
    for name, case in {
        "below": (0.995, high),
        "above": (1.005, high),
        "below-critical": (0.995, t.memory_critical_ratio),
        "critical": (1.005, t.memory_critical_ratio),
    }.items():
        watcher, series = Watcher(t), defaultdict(lambda: np.full(MINUTES + 1, np.nan))
        for minute, snapshot in enumerate(snapshots(t, *case)):
            watcher.observe(snapshot)
            for sample in Scrape(render(snapshot, watcher.outlook)).samples:
                series[(sample.name, *sample.labels.items())][minute] = sample.value
        said[name] = {notice.kind: (notice.time - NOW) / 60 for notice in watcher.said}
        nodes.append(node := Node(name, MINUTES, step=60))
        for (metric, *labels), values in series.items():
            node.add(metric, values, **dict(labels))
    result = play(None, nodes, every=60, thresholds=thresholds)
    for name, own in said.items():
        fired = {episode.alert: episode.first for episode in result.of(name)}
        if "RayMemoryCritical" in fired:
            del fired["RayMemoryHigh"]  # Alertmanager mutes it.
        assert fired == pytest.approx(own, abs=1), name
    assert said["below"] == {} and len(said["above"]) == len(said["critical"]) == 6
