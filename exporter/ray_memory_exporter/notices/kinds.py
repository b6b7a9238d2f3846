"""Each kind of alert and event, declared once."""

from typing import Literal, NamedTuple

Severity = Literal["critical", "warning", "info"]


class NoticeKind(NamedTuple):
    name: str  # an alert's name, or the value of the label `event`
    severity: Severity
    summary: str  # a sentence for an alert, a title for an event
    runbook: str = ""  # the alert whose runbook helps, if any does
    counted: bool = False  # an event that has a counter in every scope
    cause: str = ""  # the verdict's cause, for an event that starts an incident


def _alert(name: str, severity: Severity, summary: str) -> NoticeKind:
    return NoticeKind(name, severity, summary, runbook=name)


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
    _alert("RayGpuMemoryHigh", "warning", "A GPU's memory is nearly full."),
    _alert("RayDiskCritical", "critical", "A disk is too full for Ray to spill objects to it."),
    _alert("RayDiskRunningOut", "warning", "A disk fills steadily and will reach Ray's threshold."),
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

# Of events that come together, the first here explains the others.
EVENTS = _by_name(
    NoticeKind("guard_restart", "warning", "Restarted by the guard", cause="none"),
    NoticeKind("ray_oom_kill", "critical", "Killed by Ray for memory", "RayOomKill",
               counted=True, cause="host_memory"),
    NoticeKind("kernel_oom_kill", "critical", "Killed by the kernel for memory",
               "RayKernelOomKill", counted=True, cause="host_memory"),
    NoticeKind("commit_limit", "critical", "Commit limit reached",
               counted=True, cause="commit_limit"),
    NoticeKind("gpu_oom", "critical", "GPU out of memory", "RayGpuMemoryHigh",
               counted=True, cause="gpu_memory"),
    NoticeKind("disk_full", "critical", "Disk full", "RayDiskCritical", counted=True, cause="disk"),
    NoticeKind("raylet_gone", "critical", "Raylet gone", "RayletGone", cause="node_died"),
    NoticeKind("worker_crash", "warning", "Worker crashed", "RayWorkerCrash",
               counted=True, cause="worker_died"),
    NoticeKind("disk_full_warning", "warning", "Disk nearly full", "RayDiskCritical",
               counted=True, cause="none"),
    NoticeKind("token_overflow", "info", "Token overflow", "RayTokenOverflowRateHigh",
               counted=True),
    NoticeKind("worker_terminated", "info", "Worker ended by SIGTERM", counted=True),
    NoticeKind("object_store_full", "warning", "Object store full", "RayObjectStoreFull",
               counted=True),
    NoticeKind("shared_memory_full", "warning", "Shared memory full", counted=True),
    # The rest are only ever notices.
    NoticeKind("job_failed", "critical", "The job failed"),
    NoticeKind("capture", "info", "What leaks", "RayProcessMemoryLeak"),
    NoticeKind("guard_relief", "info", "Memory given back"),
    NoticeKind("guard_hook", "info", "The guard ran the hook"),
    NoticeKind("guard_hook_failed", "warning", "The guard's hook failed"),
    NoticeKind("guard_refusal", "warning", "The guard holds back"),
    NoticeKind("guard_dry_run", "info", "What the guard would do"),
    NoticeKind("test", "info", "Test message"),
)
# fmt: on

KINDS = ALERTS | EVENTS
COUNTED_EVENTS = tuple(name for name, kind in EVENTS.items() if kind.counted)
INCIDENT_EVENTS = tuple(name for name, kind in EVENTS.items() if kind.cause)
