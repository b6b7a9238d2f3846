"""One capture of a process, together with those of its children that use a GPU.

An engine such as vLLM keeps its tensors in child processes, and they count for the actor above.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

from ray_memory_exporter.agent.gpu_layout import BULLETIN
from ray_memory_exporter.model.readings import Details, Process, ProcessKey
from ray_memory_exporter.model.snapshot import Identity
from ray_memory_exporter.sources import bulletin
from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.why.agent_client import AgentError
from ray_memory_exporter.why.diagnosis import diagnose
from ray_memory_exporter.why.finding import Child, Finding
from ray_memory_exporter.why.outside import descendants
from ray_memory_exporter.why.recorder import Abandoned, CaptureRecorder

_MOST_CHILDREN = 9  # an engine, and its workers on eight cards


def capture(
    process: Identity,
    seconds: float,
    procfs: str,
    on_tick: Callable[[float], None],
    *,
    collect: bool = False,
    is_automatic: bool = False,
    with_children: bool = True,
) -> Finding:
    """Returns the finding on whichever grew most. The arguments are `CaptureRecorder`'s."""
    pid, group, is_given_up = int(process.labels.pid), process.labels.group, Event()
    details: dict[ProcessKey, Details] = {}

    def look(key: ProcessKey, on_tick: Callable[[float], None]) -> Finding:
        recorder = CaptureRecorder(
            key, seconds, procfs, on_tick, collect=collect, is_automatic=is_automatic
        )
        return diagnose(recorder.record(), pid, group)

    def follow_parent(_: float) -> None:
        if is_given_up.is_set():
            raise Abandoned

    def look_into_child(child: Process) -> Finding | None:
        try:
            found = look(child.key, follow_parent)
        except (Abandoned, AgentError):
            return None
        grower = Child(child.ray_pid, details[child.key].program, found.grew_bytes)
        is_leak = found.memory == "gpu" and found.kind != "allocator"
        return replace(found, children=[grower]) if is_leak else None

    children = _children_on_gpu(process.key, procfs, details) if with_children else []
    with ThreadPoolExecutor(_MOST_CHILDREN, "capture") as pool:
        in_children = pool.map(look_into_child, children[:_MOST_CHILDREN])
        try:
            findings = [look(process.key, on_tick), *filter(None, in_children)]
        finally:
            is_given_up.set()
    return max(findings, key=lambda each: each.grew_bytes)


def _children_on_gpu(
    key: ProcessKey, procfs: str, details: dict[ProcessKey, Details]
) -> list[Process]:
    source = Procfs(procfs)
    processes = source.processes()
    family = (
        descendants(processes[key[0]], processes, source, details) if key[0] in processes else []
    )
    return [each for each in family if bulletin.find(procfs, each.pid, BULLETIN)]
