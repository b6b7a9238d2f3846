"""Everything that the exporter can fail to see: the cause, and how to mend it."""

from dataclasses import dataclass
from typing import NamedTuple

from ray_memory_exporter.support.text import printable

COLLECTORS = {
    "memory": "each scope's usage, peak, limit and kill threshold",
    "processes": "host memory of each group and process",
    "gpu": "memory of each GPU and of each process on it",
    "object_store": "each raylet's object store",
    "owned_objects": "the objects that each worker owns, and actors' names, from Ray's HTTP ports",
    "disk": "spill files and the filesystems that Ray and its jobs write to",
    "logs": "token overflows and other events, from log files",
}


class _Wording(NamedTuple):
    cause: str
    mend: str
    failure: bool = True  # False where there is merely nothing to read


_WORDINGS = {
    "read_failed": _Wording("Reading {} failed: {}", "Look at that path; the exporter retries."),
    "timeout": _Wording(
        "Reading {} has hung", "Look for a stuck mount, driver or process; the rest goes on."
    ),
    "no_raylet": _Wording(
        "No raylet is running here", "Start Ray on this node; it is found at once.", failure=False
    ),
    "no_shared_pid_namespace": _Wording(
        "A raylet's socket is here, but its process is in another pid namespace",
        "Set shareProcessNamespace: true (sidecar), hostPID: true (DaemonSet) or pid: host.",
    ),
    "hidepid": _Wording(
        "/proc is mounted with hidepid, which hides other users' processes",
        "Run the exporter as Ray's user, as root, or in the group of the mount's gid= option.",
        failure=False,
    ),
    "wrong_gid": _Wording(
        "Ray runs with gid {} and the exporter with gid {}, so Ray's limit, pinned memory and "
        "environment are out of reach",
        "Run the exporter with Ray's gid (runAsGroup in a pod).",
    ),
    "wrong_uid": _Wording(
        "Ray runs with uid {} and the exporter with uid {}, so Ray's limit, pinned memory and "
        "environment are out of reach",
        "Run the exporter as Ray's user, or as root with SYS_PTRACE and DAC_READ_SEARCH.",
    ),
    "no_ptrace_access": _Wording(
        "The kernel refuses access to /proc/{}, although the uid and gid are Ray's",
        "Add SYS_PTRACE and DAC_READ_SEARCH, or lift the exporter's AppArmor profile.",
    ),
    "limit_unreadable": _Wording(
        "Ray's memory limit of {} is in a cgroup that the exporter cannot read",
        "Run the exporter with Ray's uid and gid.",
    ),
    "too_many_raylets": _Wording(
        "{} processes named raylet are beyond the limit, and are not watched",
        "Look for a stray program of that name.",
    ),
    "logs_unreadable": _Wording(
        "Ray's log folder {} cannot be read ({}), so actors are known by their titles only",
        "Mount Ray's temp folder at the same path, or run the exporter with Ray's uid and gid.",
    ),
    "raylet_log_missing": _Wording(
        "Ray's log {} is not there, so actors' ids and messages may be lost, and Ray's kills are "
        "counted from its event log, which leaves out those that follow closely",
        "Start Ray without RAY_LOG_TO_STDERR and --no-redirect-output, and keep its log files.",
    ),
    "event_log_missing": _Wording(
        "{} has no events/event_RAYLET.log, so workers' crashes are not counted",
        "Leave Ray's event_log_reporter_enabled on, and keep its log files.",
        failure=False,
    ),
    "quiet_logs": _Wording(
        "Ray logs nothing below a warning, so actors have no ids, and its kills are counted from "
        "its event log, which leaves out those that follow closely",
        "Start Ray without RAY_BACKEND_LOG_LEVEL.",
        failure=False,
    ),
    "log_file_missing": _Wording(
        "No file matches {} yet", "Check log_files in the config.", failure=False
    ),
    "pattern_too_slow": _Wording(
        "The pattern {} took too long and was switched off",
        "Remove its nested repetition, then restart the exporter.",
    ),
    "store_usage_unknown": _Wording(
        "Raylet {} has not reported its object store's usage lately",
        "It does so every minute; check that it is healthy.",
        failure=False,
    ),
    "minimal_ray": _Wording(
        "Nothing serves the metrics port of raylet {}, so objects have no known owner",
        "Install ray[default]; minimal Ray has no metrics port and no State API.",
        failure=False,
    ),
    "no_owner_metrics": _Wording(
        "The metrics port of raylet {} does not say who owns objects",
        "Ray 2.61 does once a worker owns one; for older Ray, pass its dashboard as --ray.address.",
        failure=False,
    ),
    "other_cluster": _Wording(
        "Raylet {} is not in the cluster at --ray.address, so its objects have no known owner",
        "Point --ray.address at that cluster's dashboard, or upgrade Ray.",
        failure=False,
    ),
    "no_token": _Wording(
        "Ray at {} wants a token, and none was found that may be sent there",
        "Pass --ray.token-file (Ray keeps it in ~/.ray/auth_token), and run as Ray's user.",
    ),
    "wrong_token": _Wording(
        "Ray at {} refused the token", "Pass that cluster's token with --ray.token-file."
    ),
    "ray_api_failed": _Wording(
        "Ray at {} gave no usable answer: {}", "Look at dashboard.log and dashboard_agent.log."
    ),
    "objects_truncated": _Wording(
        "Ray's State API listed only a part of the objects, so no owner's sum is known",
        "Upgrade to a Ray whose metrics port has ray_owned_objects_size.",
        failure=False,
    ),
    "history_not_saved": _Wording(
        "The history cannot be saved in {} ({}), so a restart would lose it",
        "Mend that disk, or name another folder with --history.directory.",
    ),
    "history_damaged": _Wording(
        "The history in {} was damaged ({}), and has been set aside and begun again",
        "If it happens again, look at that disk.",
    ),
    "incidents_not_saved": _Wording(
        "Incidents cannot be written to {} ({}), and wait in memory",
        "Mend that disk, or name another folder with --incidents.directory.",
    ),
    "slack_not_delivered": _Wording(
        "Slack has not taken {} ({})",
        "Check the webhook and its channel. A new URL in its file is used with no restart.",
    ),
    "forecast_failed": _Wording(
        "The forecast failed ({}), so growth is not known and no new warning can begin",
        "Please report it, with the traceback in the exporter's log.",
    ),
    "no_gpu": _Wording(
        "NVIDIA's driver is not here, so there are no GPU figures",
        "If this node has GPUs, set NVIDIA_VISIBLE_DEVICES=all on the exporter's container.",
        failure=False,
    ),
    "nvml_failed": _Wording("NVML failed: {}", "Check that nvidia-smi works beside the exporter."),
    "gpu_lost": _Wording("GPU {} does not answer: {}", "Look for Xid errors in dmesg."),
    "gpu_no_access": _Wording(
        "GPU {} refuses access ({}), as one does that belongs to another job or container",
        "If it is Ray's, give the exporter the same devices as Ray.",
        failure=False,
    ),
    "gpu_unsupported": _Wording(
        "GPU {} does not report its memory: {}",
        "An integrated GPU's memory is counted as host memory.",
        failure=False,
    ),
    "old_driver": _Wording(
        "Driver {} gives no usable per-process figures in a container, so GPU memory is "
        "unattributed",
        "Upgrade to driver 565 or newer, or run the exporter as a hostPID DaemonSet.",
        failure=False,
    ),
    "gpu_processes_hidden": _Wording(
        "GPU {} gives no figure for some of its processes, which are unattributed",
        "MIG needs access to the instance; Windows needs the TCC driver model.",
        failure=False,
    ),
}
REASONS = tuple(_WORDINGS)


@dataclass(frozen=True)
class BlindSpot:
    collector: str
    reason: str
    cause: str
    mend: str
    failure: bool


class Blind(Exception):
    """A source cannot see something, for one of the known reasons."""

    def __init__(self, reason: str, *facts: object) -> None:
        wording = _WORDINGS[reason]
        super().__init__(wording.cause.format(*(printable(str(fact))[:300] for fact in facts)))
        self.reason = reason

    @classmethod
    def reading(cls, what: str, error: Exception) -> "Blind":
        return cls("read_failed", what, getattr(error, "strerror", None) or repr(error))

    def spot(self, collector: str) -> BlindSpot:
        wording = _WORDINGS[self.reason]
        return BlindSpot(collector, self.reason, f"{self}.", wording.mend, wording.failure)
