"""The phrases that notices share."""

from ray_memory_exporter.attribution.group_sums import OBJECT_STORE, UNATTRIBUTED
from ray_memory_exporter.deaths import gpu
from ray_memory_exporter.deaths.verdict import called, who
from ray_memory_exporter.history.levels import Resource
from ray_memory_exporter.model.readings import CONTAINER, HOST
from ray_memory_exporter.model.snapshot import FailedAllocation, GroupLabels, Identity, Snapshot
from ray_memory_exporter.support.text import duration, short_ids
from ray_memory_exporter.support.text import rate as rate

_GROUPS_OF_NO_PROCESS = {
    UNATTRIBUTED: "Memory outside every visible process (the kernel, tmpfs or another tenant)",
    OBJECT_STORE: "Ray's object store",
}


def process_name(process: Identity) -> str:
    labels = process.labels
    actor = f", actor {labels.actor_id[:8]}" if labels.actor_id else ""
    return f"{labels.group} (pid {labels.pid}{actor})"


def is_rays_disk(resource: Resource, snapshot: Snapshot) -> bool:
    """Whether Ray has a directory there, so that its threshold applies."""
    return any(disk.is_rays for disk in snapshot.disks if disk.device == resource.labels[0])


def holder_name(holder: Identity | GroupLabels) -> str:
    if isinstance(holder, Identity):
        return process_name(holder)
    return _GROUPS_OF_NO_PROCESS.get(holder.role, holder.group)


def caller_and_reason(allocation: FailedAllocation) -> tuple[str, str]:
    """Returns `Trainer.step (pid 7)`, and why its request failed if the figures tell."""
    failed = gpu.allocation_of(allocation)
    reason, neighbour = gpu.reason(failed), gpu.neighbour(failed)
    why = gpu.because(failed, reason) if reason else ""
    why += f" The largest is {who(neighbour, with_size=False)}." if neighbour else ""
    return called(gpu.party(failed.own), failed.method), why


def time_left(seconds: float) -> str:
    return "under a minute" if seconds < 60 else f"about {duration(seconds)}"


def percent(ratio: float) -> str:
    return f"{100 * ratio:.3g}%"


def resource_name(resource: Resource, snapshot: Snapshot) -> str:
    """`memory on gpu-7 (job)`, `GPU 0 on gpu-7`, `disk sda1 (/tmp/ray) on gpu-7`."""
    first = resource.labels[0]
    if resource.kind == "gpu":
        return f"GPU {first} on {snapshot.hostname}"
    if resource.kind == "disk":
        paths = [path for disk in snapshot.disks if disk.device == first for path, _ in disk.paths]
        return f"disk {first}{f' ({paths[0]})' if paths else ''} on {snapshot.hostname}"
    what = "memory" if resource.kind == "memory" else "the object store"
    return f"{what} on {place(first, snapshot)}"


def place(scope: str, snapshot: Snapshot) -> str:
    """The Ray pod, else the host name, with the scope where that says more."""
    for each in (*snapshot.scopes, *snapshot.ended_scopes):
        if each.name == scope and each.ray_pod:
            return f"pod {each.ray_namespace}{'/' if each.ray_namespace else ''}{each.ray_pod}"
    return snapshot.hostname + ("" if scope in (HOST, CONTAINER) else f" ({short_ids(scope)})")


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
