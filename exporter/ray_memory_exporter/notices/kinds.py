"""Each kind of alert and event, declared once."""

from typing import Literal, NamedTuple

from ray_memory_exporter.model.events import TITLES

Severity = Literal["critical", "warning", "info"]


class NoticeKind(NamedTuple):
    name: str  # an alert's name, or the value of the label `event`
    severity: Severity
    summary: str  # a sentence for an alert, a title for an event
    runbook: str = ""  # the alert whose runbook helps, if any does
    counted: bool = False  # an event that has a counter in every scope


def _alert(name: str, severity: Severity, summary: str) -> NoticeKind:
    return NoticeKind(name, severity, summary, runbook=name)


def _event(name: str, severity: Severity, runbook: str = "", counted: bool = True) -> NoticeKind:
    return NoticeKind(name, severity, TITLES[name], runbook, counted)


def _by_name(*kinds: NoticeKind) -> dict[str, NoticeKind]:
    return {kind.name: kind for kind in kinds}


# fmt: off
ALERTS = _by_name(
    _alert("RayProcessMemoryLeak", "warning",
           "One process's memory grows steadily and will get workers killed."),
    _alert("RayGroupMemoryLeak", "warning",
           "A whole group's memory grows steadily and will get workers killed."),
    _alert("RayMemoryRunningOut", "warning",
           "Memory will reach the level at which Ray kills workers."),
    _alert("RayMemoryCritical", "critical",
           "Memory has reached the level at which Ray kills workers."),
    _alert("RayMemoryHigh", "warning", "Memory is close to the level at which Ray kills workers."),
    _alert("RayGpuMemoryLeak", "warning",
           "A process's GPU memory grows steadily and will fill the device."),
    _alert("RayGpuMemoryRunningOut", "warning", "A GPU is filling, or a call will soon not fit."),
    _alert("RayGpuOutOfMemory", "critical", "An allocation on a GPU failed."),
    _alert("RayGpuMemoryHigh", "warning", "A GPU's memory is nearly full."),
    _alert("RayDiskCritical", "critical", "A disk is too full for Ray to spill objects to it."),
    _alert("RayDiskRunningOut", "warning", "A disk will soon have too little room."),
    _alert("RayObjectStoreFull", "warning", "Ray's object store stays full."),
    _alert("RayObjectStoreSpilling", "warning", "Ray keeps spilling objects to disk."),
    _alert("RayOomKill", "critical", "Ray killed a worker because memory ran out."),
    _alert("RayKernelOomKill", "critical", "The kernel killed a process because memory ran out."),
    _alert("RayWorkerCrash", "warning",
           "A Ray worker died unexpectedly while its job was running."),
    _alert("RayletGone", "critical", "A raylet vanished without a clean stop."),
    _alert("RayTokenOverflowRateHigh", "warning",
           "Sequences keep overflowing the model's context."),
    _alert("RayTokenClipRatioHigh", "info", "Many sequences are cut at the length limit."),
    _alert("RayMemoryExporterDown", "warning", "Prometheus cannot scrape the exporter."),
    _alert("RayMemoryExporterBlind", "warning", "The exporter cannot read one of its sources."),
    _alert("RayMemoryExporterOutdated", "warning", "An exporter is too old for these rules."),
    _alert("RayMemoryThresholdsDiffer", "warning",
           "An exporter was not given the same thresholds as these rules."),
    _alert("RayMemoryGuardGaveUp", "critical", "The guard has stopped restarting a leaking class."),
)

EVENTS = _by_name(
    _event("guard_restart", "warning", counted=False),
    _event("ray_oom_kill", "critical", "RayOomKill"),
    _event("kernel_oom_kill", "critical", "RayKernelOomKill"),
    _event("commit_limit", "critical"),
    _event("gpu_oom", "critical", "RayGpuOutOfMemory"),
    _event("disk_full", "critical", "RayDiskCritical"),
    _event("raylet_gone", "critical", "RayletGone", counted=False),
    _event("worker_crash", "warning", "RayWorkerCrash"),
    _event("disk_full_warning", "warning", "RayDiskCritical"),
    _event("token_overflow", "info", "RayTokenOverflowRateHigh"),
    _event("worker_terminated", "info"),
    _event("object_store_full", "warning", "RayObjectStoreFull"),
    _event("shared_memory_full", "warning"),
    # The rest are only ever notices.
    NoticeKind("job_failed", "critical", "The job failed"),
    NoticeKind("gpu_oom_caught", "info", "The job caught a GPU error", "RayGpuOutOfMemory"),
    NoticeKind("node_unwatched", "warning", "A node is not watched"),
    NoticeKind("outlier", "info", "An actor differs from its peers"),
    NoticeKind("capture", "info", "What leaks", "RayProcessMemoryLeak"),
    NoticeKind("guard_relief", "info", "The guard tried to free memory"),
    NoticeKind("guard_hook", "info", "The guard ran the hook"),
    NoticeKind("guard_hook_failed", "warning", "The guard's hook failed"),
    NoticeKind("guard_refusal", "warning", "The guard holds back"),
    NoticeKind("guard_dry_run", "info", "What the guard would do"),
    NoticeKind("test", "info", "Test message"),
)
# fmt: on

KINDS = ALERTS | EVENTS
COUNTED_EVENTS = tuple(name for name, kind in EVENTS.items() if kind.counted)
