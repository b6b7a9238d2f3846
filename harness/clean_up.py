"""Whom a launch script's clean-up would kill. It only looks, and only inside a sandbox."""

import re

# `ray stop` looks for these in a process's name, and for the rest in its command line.
_RAY_STOP = (
    ["raylet|plasma_store|gcs_server|ray::"],
    ["-f", r"monitor\.py|ray\.util|_worker\.py|fork_server\.py|dashboard\.py|ray_process_reaper"],
)
# With -w, threads count too. `ps aux | grep WORD` matches what -f does.
_PATTERNS = (["-w", "ray|python"], ["-f", "ray|python"], *_RAY_STOP)


def matching(sandbox, *arguments):
    """The pids that pkill would signal, given the same arguments, but for the sandbox's first."""
    process = sandbox.start("pgrep", *arguments)
    assert process.wait() in (0, 1), process.output
    return set(map(int, re.findall(r"(?m)^\d+$", process.output))) - {1}


def doomed(sandbox):
    return set().union(*(matching(sandbox, *arguments) for arguments in _PATTERNS))
