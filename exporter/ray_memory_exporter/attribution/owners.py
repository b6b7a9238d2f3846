"""Which series each process belongs to: its own, or that of the worker or driver above it."""

from collections.abc import Mapping
from operator import itemgetter
from typing import NamedTuple

from ray_memory_exporter.model.families import image_of
from ray_memory_exporter.model.readings import (
    Details,
    Process,
    ProcessKey,
    RayletReading,
    Readings,
    Worker,
)
from ray_memory_exporter.support.text import label

TASK_GROUP = "worker"
ADOPTING_ROLES = ("actor", "task", "driver")
_TITLE_AFTER_SECONDS = 10.0  # A starting worker has no log files yet.


class Owner(NamedTuple):
    key: ProcessKey
    role: str
    group: str
    ray_session: str = ""
    raylet: ProcessKey | None = None
    actor_id: str = ""
    job: str = ""
    worker_id: str = ""


Owners = Mapping[ProcessKey, Owner]


def find_owners(readings: Readings, before: Owners) -> Owners:
    """Returns each process's owner. `before` is the last answer, for orphans to keep theirs."""
    return _Finder(readings, before).run()


class _Finder:
    def __init__(self, readings: Readings, before: Owners) -> None:
        self._readings, self._before = readings, before
        self._raylets = {raylet.key: raylet for raylet in readings.raylets}
        self._owners: dict[ProcessKey, Owner] = {}
        self._images: dict[tuple[int, str, int], list[Process]] | None = None

    def run(self) -> Owners:
        owners, workers, raylets = self._owners, self._readings.workers, self._raylets
        rest, launched = [], []
        for process in self._readings.processes.values():
            key = process.key
            worker = workers.get(key)
            if worker and worker.role != "driver" and worker.raylet in raylets:
                owners[key] = _worker(key, worker, raylets[worker.raylet])
                if process.parent != worker.raylet[0]:
                    launched.append(process)
            else:
                rest.append((key[1], key[0], process))
        for process in launched:
            self._claim_launchers(process)
        for _, _, process in sorted(rest, key=itemgetter(0, 1)):  # parents first
            if process.key in owners:
                continue
            details = self._readings.details.get(process.key) or Details(label(process.name))
            owners[process.key] = (
                self._as_rays_own(process, details)
                or self._as_descendant(process, details)
                or self._as_outsider(process, details)
            )
        return owners

    def _parent(self, process: Process) -> Process | None:
        parent = self._readings.processes.get(process.parent)
        return parent if parent and parent.started <= process.started else None

    def _claim_launchers(self, worker: Process) -> None:
        """Counts the processes between a worker and its raylet, such as `uv run`, as the worker."""
        owner, launchers = self._owners[worker.key], list[ProcessKey]()
        above = self._parent(worker)
        while above and above.key not in self._owners and above.key not in launchers:
            if above.key == owner.raylet:
                self._owners.update(dict.fromkeys(launchers, owner))
            if above.key in self._raylets:
                return
            launchers.append(above.key)
            above = self._parent(above)

    def _as_rays_own(self, process: Process, details: Details) -> Owner | None:
        key, parent = process.key, self._parent(process)
        if raylet := self._raylets.get(key):
            return Owner(key, "system", "raylet", raylet.ray_session, key)
        raylet = self._raylets.get(parent.key) if parent else None
        worker = self._readings.workers.get(key)
        # Ray's dashboard and agents connect as drivers too. Its client server does so for a user.
        if (
            worker
            and worker.raylet in self._raylets
            and details.ray_program in ("", "client_server")
        ):
            session = self._raylets[worker.raylet].ray_session
            fields = session, worker.raylet, "", worker.job, worker.worker_id
            return Owner(key, "driver", details.program, *fields)
        if details.ray_program:
            above = self._owners.get(parent.key) if parent else None
            session = raylet.ray_session if raylet else details.ray_session
            if not session and above and above.role == "system":
                session = above.ray_session
            raylet = raylet or self._raylet_of(session, process)
            return Owner(
                key, "system", details.ray_program, session, raylet.key if raylet else None
            )
        return self._by_title(process, details, raylet) if raylet else None

    def _raylet_of(self, session: str, process: Process) -> RayletReading | None:
        wanted = session, process.pid_namespace
        same = (r for r in self._raylets.values() if (r.ray_session, r.pid_namespace) == wanted)
        return min(same, key=lambda raylet: raylet.key[1], default=None)

    def _by_title(self, process: Process, details: Details, raylet: RayletReading) -> Owner:
        """Names a raylet's child by its title, as a last resort where no log file names it."""
        before = self._before.get(process.key)
        if before and before.role == "actor" and before.key == process.key:
            return before
        settled = self._readings.uptime - process.started > _TITLE_AFTER_SECONDS
        has_no_logs = raylet.logs_readable is False or (raylet.logs_readable and settled)
        if details.title_class and has_no_logs:
            role, group = "actor", details.title_class
        else:
            role, group = "task", TASK_GROUP
        return Owner(process.key, role, group, raylet.ray_session, raylet.key, job=details.job)

    def _as_descendant(self, process: Process, details: Details) -> Owner | None:
        parent, before = self._parent(process), self._before.get(process.key)
        above = self._owners.get(parent.key) if parent else None
        remembered = self._owners.get(before.key) if before else None
        if remembered and remembered.role in ("actor", "task"):
            # A submitted job's script is its supervisor's child until it connects as a driver.
            is_new_driver = above and above.role == "driver" and above.key[1] > remembered.key[1]
            return above if is_new_driver else remembered
        if before and before.role in ("actor", "task") and before.key == process.key:
            # Its raylet has ended. It keeps its name for as long as that raylet is remembered.
            return before if before.raylet in self._raylets else None
        origin = self._forked_from(process) if process.forked and process.image else None
        if origin and origin.role in ADOPTING_ROLES:
            return origin
        if (
            above
            and above.role == "driver"
            and details.raylet_pid
            and self._left_by_worker(above, details)
        ):
            return None
        if above and above.role == "system":
            return above._replace(key=process.key, worker_id="")
        if before and before.role == "system" and before.key == process.key:
            return before  # The dashboard's helpers outlive it as Ray stops.
        for owner in (above, remembered):
            if owner and owner.role in ADOPTING_ROLES:
                return owner
        return None

    def _left_by_worker(self, driver: Owner, details: Details) -> bool:
        """Whether a driver's child is really an orphan of one of the raylet's workers.

        Only a worker's descendants have the raylet's pid in their environment, unless the driver
        itself was started by one, as a submitted job's is.
        """
        own = self._readings.details.get(driver.key)
        return own is not None and own.raylet_pid != details.raylet_pid

    def _forked_from(self, process: Process) -> Owner | None:
        if self._images is None:
            self._images = {}
            for each in self._readings.processes.values():
                if not each.forked:
                    self._images.setdefault(image_of(each), []).append(each)
        origins = self._images.get(image_of(process), [])
        parent = self._parent(process)
        if len(origins) != 1 or (parent and parent.image == process.image):
            return None
        return self._owners.get(origins[0].key)

    def _as_outsider(self, process: Process, details: Details) -> Owner:
        """Makes a process its own owner. A worker's orphan stays in its Ray session and job."""
        key, before = process.key, self._before.get(process.key)
        raylet = self._raylets.get(before.raylet) if before and before.raylet else None
        for each in self._raylets.values() if details.raylet_pid and not raylet else ():
            same = (each.ray_pid, each.pid_namespace) == (details.raylet_pid, process.pid_namespace)
            if same and each.key[1] <= process.started:
                raylet = each
        if raylet is None or not raylet.up:
            return Owner(key, "other", details.program)
        job = (before and before.job) or details.job
        return Owner(key, "other", details.program, raylet.ray_session, raylet.key, job=job)


def _worker(key: ProcessKey, worker: Worker, raylet: RayletReading) -> Owner:
    worker_id, role, _, _, actor_class, actor_id, job = worker
    if role == "actor":
        return Owner(
            key, role, actor_class, raylet.ray_session, raylet.key, actor_id, job, worker_id
        )
    group = TASK_GROUP if role == "task" else "io_worker"
    return Owner(key, role, group, raylet.ray_session, raylet.key, "", job, worker_id)
