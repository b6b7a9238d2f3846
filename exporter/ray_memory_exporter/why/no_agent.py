"""Why a process has no agent, as its environment shows."""

from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.why.finding import NoAgentReason

_SET_BY_RUN = "RAY_MEMORY_EXPORTER_URL"


def why_not_loaded(pid: int, procfs: str) -> NoAgentReason:
    try:
        variables = Procfs(procfs).environment(pid, ("PYTHONPATH", _SET_BY_RUN))
    except OSError:
        return "not_installed"
    if "ray_memory_exporter/agent/boot" in variables.get("PYTHONPATH", ""):
        return "not_started"
    return "left_out" if _SET_BY_RUN in variables else "not_installed"
