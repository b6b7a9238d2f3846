"""How our processes show in `ps`: as `memory-exporter`, and then their role.

Launch scripts often begin with `pkill -9 ray` and `pkill -9 python`, or the same with `-f`, to
clear up after an earlier run. So neither word may be in our name or our command line. The flags,
and under `run` the job's command, could hold them, and are left out.
"""

import contextlib

NAME = "memory-exporter"  # The kernel keeps 15 bytes.
_ARGUMENTS = slice(45, 47)  # arg_start and arg_end, among the fields of `stat` after the name


def set_title(role: str = "") -> None:
    """Renames this process, on Linux. Call it before threads start, since they copy the name."""
    with contextlib.suppress(OSError, ValueError):
        with open("/proc/self/comm", "w") as name:
            name.write(NAME)
        with open("/proc/self/stat", "rb") as stat:
            start, end = map(int, stat.read().rpartition(b")")[2].split()[_ARGUMENTS])
        # Python has its own copy of the arguments. The environment lies right behind them and
        # must stay whole, so a longer title is cut, and the last byte stays 0.
        title = f"{NAME}\0{role}".encode()[: end - start - 1].ljust(end - start, b"\0")
        with open("/proc/self/mem", "wb", buffering=0) as memory:
            memory.seek(start)
            memory.write(title)
