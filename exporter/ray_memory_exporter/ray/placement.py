"""Where a raylet runs: the limit that binds it, its pod, its settings, and what is out of reach."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.readings import CONTAINER, HOST, Process
from ray_memory_exporter.ray.flags import RaySettings, ray_settings, system_config, whole_number
from ray_memory_exporter.sources import cgroup
from ray_memory_exporter.sources.cgroup import Cgroup
from ray_memory_exporter.sources.files import SELF, Folder
from ray_memory_exporter.sources.system import Mount, System
from ray_memory_exporter.support.text import label

_SETTINGS = (
    "RAY_memory_",
    "RAY_count_swap_",
    "RAY_min_memory_",
    "RAY_local_fs_",
    "RAY_object_spilling_",
    "RAY_BACKEND_LOG_LEVEL=",
)
_POD = ("KUBERNETES_SERVICE_HOST=", "HOSTNAME=", "RAY_CLOUD_INSTANCE_ID=", "RAY_CLUSTER_NAMESPACE=")
_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_KUBERNETES_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})")
_CONTAINER_ID = re.compile(r"([0-9a-f]{12})[0-9a-f]{52}")
_TERMINATION_LOG = re.compile(r"/([0-9a-f-]{32,36})/containers/([a-z0-9-]+)/")
# Since Slurm 26.05 a job's cgroup bears its SLUID, and only the environment has its number.
_SLURM_JOB = re.compile(r"slurm.*?/job_(\w+)|slurmstepd\.scope/(s[0-9A-Z]{13})(?:/|$)")


@dataclass(frozen=True)
class Placement:
    root: str | None = None  # None where the raylet's own view of the files is out of reach
    mounts: list[Mount] = field(default_factory=list)
    scope: str = HOST
    cgroup: Cgroup | None = None
    kill_counters: tuple[Cgroup, ...] = ()  # where a kill in that cgroup shows
    parent_cgroup: Cgroup | None = None
    watched_limit: int | None = None  # of the cgroup that Ray's own monitor watches, if any
    ray_pod: str = ""
    ray_namespace: str = ""
    settings: RaySettings = field(default_factory=RaySettings)
    access_problem: Blind | None = None
    limit_problem: Blind | None = None


def locate(
    system: System, sysfs: str, raylet: Process, gcs: Process | None, host_limit: int
) -> Placement:
    root, problem = None, None
    environment: dict[str, str] = {}
    try:
        root = system.root(raylet.pid)
        environment = system.environment(raylet.pid, (*_SETTINGS, *_POD, "SLURM_JOB_ID="))
    except PermissionError:
        problem = _why_refused(raylet)
    mounts = _mounts(system, raylet.pid)
    config = {}
    with contextlib.suppress(OSError):
        config = system_config(system.command(gcs.pid)) if gcs else {}

    pod, namespace = _pod(environment, root, raylet)
    on_host = Placement(
        root=root,
        mounts=mounts,
        ray_pod=pod,
        ray_namespace=namespace,
        settings=ray_settings(environment, config),
        access_problem=problem,
    )
    try:
        chains = list(_chains(system, sysfs, raylet, root, mounts))
        limited = [
            (limit, chain, depth)
            for chain in chains
            for depth, each in enumerate(chain)
            if (limit := _limit(each)) and limit < host_limit
        ]
        isolated = next((s for s in map(cgroup.user_slice, chains) if s and _limit(s)), None)
        placement = _bound(on_host, limited) if limited else on_host
        if outermost := placement.cgroup or isolated:
            placement = replace(
                placement, scope=_scope_name(outermost, raylet, mounts, environment)
            )
        if isolated:
            placement = replace(
                placement,
                cgroup=isolated,
                kill_counters=(isolated,),
                watched_limit=isolated.limit(),
            )
        if on_host.settings.counts_swap and placement.cgroup and placement.cgroup.seen_by_ray:
            swap = system.memory()[HOST].swap_limit
            placement = replace(placement, cgroup=replace(placement.cgroup, host_swap=swap))
    except OSError as error:
        return replace(on_host, limit_problem=Blind.reading(f"raylet {raylet.pid}'s cgroup", error))
    return placement


def _bound(on_host: Placement, limited: list[tuple[int, list[Cgroup], int]]) -> Placement:
    """Returns the placement under the lowest of these limits.

    Each of `limited` is a limit, a chain of cgroups, and the depth of its own in that chain.
    """
    # Among equal limits the first is the outermost of Ray's own view, which fills first.
    _, chain, depth = min(limited, key=lambda found: found[0])
    binding = chain[depth]
    watched = (limit for limit, chain, depth in limited if chain[depth].seen_by_ray)
    return replace(
        on_host,
        cgroup=binding,
        kill_counters=(binding,) if binding.version == 2 else tuple(chain[depth:]),
        parent_cgroup=chain[depth - 1] if depth and binding.version == 2 else None,
        watched_limit=next(watched, None),
    )


def slurm_job(cgroup_path: str) -> str:
    """Returns the id of the Slurm job that a cgroup is in, or nothing."""
    found = _SLURM_JOB.search(cgroup_path)
    return found[1] or found[2] if found else ""


def _chains(
    system: System, sysfs: str, raylet: Process, root: str | None, mounts: list[Mount]
) -> Iterator[list[Cgroup]]:
    if root:
        yield list(cgroup.as_ray_sees_it(root, raylet.cgroup, mounts))
    if raylet.cgroup:
        own_mounts = _mounts(system, None)
        chain = list(cgroup.as_exporter_sees_it(sysfs, raylet.cgroup, own_mounts))
        # A limit at the top of the exporter's own view is that of the exporter's container.
        yield chain if own_mounts == mounts or sysfs != "/sys" else chain[1:]


def _mounts(system: System, pid: int | None) -> list[Mount]:
    try:
        return system.mounts(pid)
    except (FileNotFoundError, PermissionError):
        return []


def _limit(candidate: Cgroup) -> int | None:
    try:
        return candidate.limit()
    except FileNotFoundError:
        return None  # The memory controller is not enabled at this level.


def _why_refused(raylet: Process) -> Blind:
    if raylet.user.uid != SELF.uid:
        return Blind("wrong_uid", raylet.user.uid, SELF.uid)
    if raylet.user.gid != SELF.gid:
        return Blind("wrong_gid", raylet.user.gid, SELF.gid)
    return Blind("no_ptrace_access", raylet.pid)


def _scope_name(
    binding: Cgroup, raylet: Process, mounts: Sequence[Mount], environment: dict[str, str]
) -> str:
    from_outside = bool(raylet.pid_namespace)
    if binding.is_top and not from_outside:
        return CONTAINER
    if job := slurm_job(binding.path):
        number = whole_number(environment.get("SLURM_JOB_ID", ""))
        return label(f"slurm:{job if job.isdigit() else number or job}")
    pod = _POD_UID.search(binding.path)
    if pod and not from_outside:
        return CONTAINER  # A privileged container sees the host's whole hierarchy.
    # The container's name outlives a restart, and only this mount tells it.
    logs = (_TERMINATION_LOG.search(m.root) for m in mounts if m.point == "/dev/termination-log")
    named = next(filter(None, logs), None)
    if named and (pod or binding.is_top):
        return label(f"pod:{named[1]}/{named[2]}")
    if pod:
        container = _CONTAINER_ID.search(raylet.cgroup)
        return f"pod:{pod[1].replace('_', '-')}/{container[1] if container else 'ray'}"
    return label(f"cgroup:{re.sub(r'^(/[.][.])+', '', binding.path) or '/'}")


def _pod(environment: dict[str, str], root: str | None, raylet: Process) -> tuple[str, str]:
    namespace = environment.get("RAY_CLUSTER_NAMESPACE", "")
    if root and not namespace:
        with contextlib.suppress(OSError):
            namespace = Folder.read_path(_NAMESPACE_FILE, root, raylet.user, 256).decode("latin-1")
    if not namespace and "KUBERNETES_SERVICE_HOST" not in environment:
        return "", ""
    # KubeRay sets the first to the pod's name; with hostNetwork, the second is the node's.
    pod = environment.get("RAY_CLOUD_INSTANCE_ID") or environment.get("HOSTNAME", "")
    if root and not pod:
        with contextlib.suppress(OSError):
            pod = Folder.read_path("/etc/hostname", root, raylet.user, 256).decode("latin-1")
    return _kubernetes_name(pod), _kubernetes_name(namespace)


def _kubernetes_name(text: str) -> str:
    return text.strip() if _KUBERNETES_NAME.fullmatch(text.strip()) else ""
