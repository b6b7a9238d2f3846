"""The first steps of a process that a Ray worker has left behind."""

import contextlib
import os
from pathlib import Path

from ray_memory_exporter.support.process_title import set_title


def stop_being_a_worker(role: str, raylet: int) -> None:
    """Takes the raylet's priority and OOM score, since Ray gives its workers worse ones."""
    set_title(role)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(
            Path(f"/proc/{raylet}/oom_score_adj").read_text()
        )
    with contextlib.suppress(OSError):  # Only root can raise it again.
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, raylet))
