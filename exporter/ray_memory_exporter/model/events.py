"""Which events are deaths, and which cause each shows. No other module keeps such a list."""

from collections.abc import Mapping
from typing import Literal

Cause = Literal[
    "host_memory",
    "gpu_memory",
    "object_store",
    "disk",
    "shared_memory",
    "commit_limit",
    "thread_limit",
    "file_limit",
    "time_limit",
    "token_overflow",
    "worker_died",
    "node_died",
    "none",
]
UNEXPLAINED: tuple[Cause, ...] = ("worker_died", "node_died")
"""The causes of a death for which no resource is shown to be the reason."""
OF_A_WORKERS_DEATH: tuple[Cause, ...] = ("host_memory", *UNEXPLAINED)
"""The causes that end a process. The others raise an error in it, which it may catch."""

CAUSES: Mapping[str, Cause] = {
    "guard_restart": "none",
    "ray_oom_kill": "host_memory",
    "kernel_oom_kill": "host_memory",
    "commit_limit": "commit_limit",
    "gpu_oom": "gpu_memory",
    "disk_full": "disk",
    "raylet_gone": "node_died",
    "worker_crash": "worker_died",
    "disk_full_warning": "none",
}
"""The events that start an incident. Of those that come together, the first explains the rest."""

FAILURES = frozenset(event for event, cause in CAUSES.items() if cause != "none")
KILLS = frozenset(event for event, cause in CAUSES.items() if cause == "host_memory")
CRASHES = frozenset(event for event, cause in CAUSES.items() if cause in UNEXPLAINED)
DEATHS = KILLS | CRASHES
_LAST_SIGNAL = 31

TITLES = {
    "guard_restart": "Restarted by the guard",
    "ray_oom_kill": "Killed by Ray for memory",
    "kernel_oom_kill": "Killed by the kernel for memory",
    "commit_limit": "Commit limit reached",
    "gpu_oom": "GPU out of memory",
    "disk_full": "Disk full",
    "raylet_gone": "Raylet gone",
    "worker_crash": "Worker crashed",
    "disk_full_warning": "Disk nearly full",
    "token_overflow": "Token overflow",
    "worker_terminated": "Worker ended by SIGTERM",
    "object_store_full": "Object store full",
    "shared_memory_full": "Shared memory full",
}


def signal_in(exit_status: int) -> int | None:
    """Returns the signal that ended a process: a negative status, or a shell's 128 plus it."""
    number = -exit_status if exit_status < 0 else exit_status - 128
    return number if 0 < number <= _LAST_SIGNAL else None


def is_orderly_end(exit_status: int) -> bool:
    """Whether a job succeeded, or was asked to end by SIGHUP, SIGINT, SIGPIPE or SIGTERM."""
    return exit_status == 0 or signal_in(exit_status) in (1, 2, 13, 15)
