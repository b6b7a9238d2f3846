"""One node with every trouble at once, scraped once a minute and not always with success."""

import re

import numpy as np
import pytest

from ray_memory_exporter.notices.kinds import ALERTS
from tests.rules.nodes import GIB, RAYLET, SESSION, TARGET, Node, play, process_labels
from tests.test_docs import page, table

MINUTES, READ_AT = 45, 35
SCOPE, DISK, GPU = {"scope": "host"}, {"device": "/dev/a"}, {"gpu": "3", "uuid": "GPU-abc"}
GROUP, PROCESS = {**SESSION, "role": "actor", "group": "Env"}, process_labels("Env", 2)
# Users route on these.
LABELS = {
    "RayProcessMemoryLeak": PROCESS,
    "RayGroupMemoryLeak": GROUP,
    "RayMemoryRunningOut": SCOPE,
    "RayMemoryCritical": SCOPE,
    "RayMemoryHigh": SCOPE,
    "RayGpuMemoryLeak": PROCESS | GPU,
    "RayGpuMemoryRunningOut": GPU,
    "RayGpuOutOfMemory": SCOPE,
    "RayGpuMemoryHigh": GPU,
    "RayDiskCritical": DISK,
    "RayDiskRunningOut": DISK,
    "RayObjectStoreFull": RAYLET,
    "RayObjectStoreSpilling": RAYLET | DISK,
    "RayOomKill": SCOPE,
    "RayKernelOomKill": SCOPE,
    "RayWorkerCrash": SCOPE,
    "RayletGone": RAYLET,
    "RayTokenOverflowRateHigh": GROUP,
    "RayTokenClipRatioHigh": GROUP | {"sequence": "response"},
    "RayMemoryExporterDown": {},
    "RayMemoryExporterBlind": {"collector": "gpu"},
    "RayMemoryExporterOutdated": {"version": "0.1.0"},
    "RayMemoryThresholdsDiffer": {},
    "RayMemoryGuardGaveUp": SCOPE | {"group": "Env"},
}
# A target's own role may even be one of the exporter's values.
TARGETS = {"plain": {}, "role": {"role": "driver"}, "both": {"role": "other", "group": "gpu"}}


def troubled(name, target):
    node = Node(name, MINUTES, step=60, target=TARGET | target).away(26, 27).forecast()
    node.process("Env", 2, 96).job().info("gpu-7")
    node.largest("process", {"Env": 79}, resource="gpu", gpu="3")
    node.largest("owner", {"Env": 1}, resource="object_store")
    for alert in ALERTS:
        if alert.endswith(("Leak", "RunningOut")):
            node.warning(alert, LABELS[alert], 1, ends=READ_AT + 240)
    for figure, size in (("rise", 30), ("spare", -2)):
        warning = {"alertname": "RayGpuMemoryRunningOut", "phase": "Env.step (rank 3)", **GPU}
        node.add(f"raymem_warning_phase_{figure}_bytes", size * GIB, **warning)
    for event in ("ray_oom_kill", "kernel_oom_kill", "gpu_oom", "worker_crash"):
        node.add("raymem_last_event_timestamp_seconds", 60 * node.t + 1, event=event, **SCOPE)
    for metric, value, labels in (
        ("gpu_memory_used_bytes", 80 * GIB, GPU),
        ("gpu_memory_capacity_bytes", 80 * GIB, GPU),
        ("disk_available_bytes", GIB, DISK),
        ("disk_capacity_bytes", 100 * GIB, DISK),
        ("disk_threshold_ratio", 0.95, DISK),
        ("object_store_used_bytes", GIB, RAYLET),
        ("object_store_capacity_bytes", GIB, RAYLET),
        ("spill_growth_bytes_per_second", GIB, RAYLET | DISK),
        ("raylet_up", 0, RAYLET),
        ("group_token_overflows_total", 3 * node.t, GROUP),
        ("group_token_clip_ratio", 0.5, LABELS["RayTokenClipRatioHigh"]),
        ("collector_success", 0, {"collector": "gpu"}),
        ("build_info", 1, {"version": "0.1.0"}),
        ("thresholds_info", 1, {"alerts": "gpu_high_ratio=0.99"}),
        ("guard_gave_up", 1, LABELS["RayMemoryGuardGaveUp"]),
    ):
        node.add(f"raymem_{metric}", value, **labels)
    down = Node(name, MINUTES, step=60, target=TARGET | target).add("up", np.zeros_like(node.t))
    return node, down


@pytest.fixture(scope="module")
def result():
    nodes = [node for name, target in TARGETS.items() for node in troubled(name, target)]
    read = [(alert, READ_AT) for alert in ALERTS]
    return play(None, nodes, read, every=60)


@pytest.mark.parametrize("name", TARGETS)
def test_each_fires_once_with_exactly_its_labels(result, name):
    target = TARGETS[name]
    for alert in ALERTS:
        own = {f"exported_{k}" if k in target else k: v for k, v in LABELS[alert].items()}
        episode = result.only(name, alert)
        assert episode.labels == {**TARGET, **target, "instance": name, **own}, alert
        assert episode.last == MINUTES


def test_the_manual_gives_the_same_labels_and_severities():
    letters = {"P": PROCESS, "G": GROUP}
    told = {
        alert.strip("`"): (
            severity,
            {n for w in re.findall(r"\w+", names) for n in letters.get(w, [w])},
        )
        for alert, severity, names, _ in table(page("alerts.md"), "Alert")
    }
    assert told == {alert: (ALERTS[alert].severity, set(own)) for alert, own in LABELS.items()}


@pytest.mark.parametrize("name", ["role", "both"])
def test_target_labels_change_no_message_or_link(result, name):
    for alert in ALERTS:
        for annotation in ("description", "dashboard_url"):
            plain = result.says("plain", alert, READ_AT, annotation)
            assert not re.search(r"<error|no value|  |%!|\n", plain)
            own = result.says(name, alert, READ_AT, annotation)
            assert own == plain.replace("=plain", f"={name}").replace("at plain", f"at {name}")


def test_the_warnings_on_gpus_and_disks(result):
    assert result.says("plain", "RayGpuMemoryRunningOut", READ_AT) == (
        "GPU 3 is short of room. Env.step (rank 3) on gpu-7 adds 30GiB. "
        "The next call will not fit: it is 2GiB short."
    )
    assert result.says("plain", "RayGpuMemoryLeak", READ_AT) == (
        "Env (pid 2, actor 3f2a0000) on gpu-7 holds 12GiB of GPU 3 and grows 12GiB an hour. "
        "The GPU will be full in about 4h 0m."
    )
    assert result.says("plain", "RayDiskRunningOut", READ_AT) == (
        "Disk /dev/a on gpu-7 fills by 12GiB an hour. "
        "It will be too full for Ray to spill to in about 4h 0m."
    )
