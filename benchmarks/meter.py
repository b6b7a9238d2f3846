"""Measures a sandbox's process from outside."""

import os
import re
import time
from pathlib import Path

MB = 1e6


class Meter:
    """CPU and memory of a process and of its helpers, the ended ones included."""

    def __init__(self, process):
        self.sandbox, self.pid = process.sandbox, process.pid
        proc = Path("/proc")
        wanted = os.readlink(proc / str(self.sandbox.init_pid) / "ns/pid")
        self._outer_pid = next(
            int(status.parent.name)
            for status in proc.glob("[0-9]*/status")
            if re.search(rf"NSpid:.*\t{self.pid}\n", _text(status))
            and os.readlink(status.parent / "ns/pid") == wanted
        )

    def _family(self):
        children = Path(f"/proc/{self._outer_pid}/task").glob("*/children")
        return [self._outer_pid, *(int(pid) for each in children for pid in _text(each).split())]

    def cpu_seconds(self):
        reaped = _text(Path(f"/proc/{self._outer_pid}/stat")).rpartition(")")[2].split()[13:15]
        # The clock id of a whole process, as clock_getcpuclockid(3) makes it: exact, unlike ticks.
        running = sum(time.clock_gettime((~pid << 3) | 2) for pid in self._family())
        return running + sum(map(int, reaped)) / os.sysconf("SC_CLK_TCK")

    def resident(self):
        """Bytes of the process itself, and of its helpers."""
        pages = [int(_text(Path(f"/proc/{pid}/statm")).split()[1]) for pid in self._family()]
        return pages[0] * os.sysconf("SC_PAGESIZE"), sum(pages[1:]) * os.sysconf("SC_PAGESIZE")

    def descriptors(self):
        return len(os.listdir(f"/proc/{self._outer_pid}/fd"))


def _text(path):
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
