"""Under `run`: which processes are the job's, and what they held between two sweeps."""

import re
from collections import deque
from collections.abc import Iterable, Mapping

from ray_memory_exporter.model.collect_settings import WatchedJob
from ray_memory_exporter.model.families import by_parent, with_descendants
from ray_memory_exporter.model.readings import (
    Details,
    JobReading,
    Process,
    ProcessKey,
    RayletReading,
    Worker,
)
from ray_memory_exporter.model.snapshot import JobUsage
from ray_memory_exporter.sources.process_table import read_small
from ray_memory_exporter.sources.worker_memory import anonymous_of
from ray_memory_exporter.support.process_title import NAME

_STATUS = re.compile(rb"\n(VmHWM|RssFile|RssShmem):\s+(\d+)")
_UNKNOWN = Details("")
_MOST_RECORDS_READ = 200  # in one sweep. The kernel keeps a record, so the rest can wait.


class JobWatch:
    def __init__(self, job: WatchedJob, procfs: str) -> None:
        self._job, self._procfs = job, procfs
        self._descendants: set[ProcessKey] = set()
        # By process: its highest resident size, and what it had resident of files and the store.
        self._records: dict[ProcessKey, tuple[int, int]] = {}
        self._turns: deque[ProcessKey] = deque()

    def read(
        self,
        processes: Mapping[int, Process],
        workers: Mapping[ProcessKey, Worker],
        details: Mapping[ProcessKey, Details],
        raylets: Iterable[RayletReading],
    ) -> JobReading:
        if processes:  # A sweep that failed is no reason to forget.
            self._descendants = self._find_descendants(processes)
        # A driver that joined a cluster has its workers under a raylet that is not the job's.
        drivers = [w for key in self._descendants if (w := workers.get(key)) and w.role == "driver"]
        session: dict[ProcessKey | None, str] = {each.key: each.ray_session for each in raylets}
        jobs = {(session[d.raylet], d.job) for d in drivers if d.raylet in session}
        jobs |= self._job.ray_jobs
        hired = [
            key[0]
            for key, worker in workers.items()
            # Ray's logs give no job for a worker that runs tasks, but its environment may.
            if (session.get(worker.raylet), worker.job or details.get(key, _UNKNOWN).job) in jobs
        ]
        members = self._descendants | _families(hired, processes) if processes else set()
        # Couriers and watchers are left behind by the job's processes, but are not the job.
        members = {
            key
            for key in members
            if NAME not in (processes[key[0]].name, details.get(key, _UNKNOWN).program)
        }
        spikes = self._spikes(members, processes)
        return JobReading(
            self._job.program,
            self._job.memory_limit,
            members,
            drivers,
            {s for s, _ in jobs},
            spikes,
            {job for _, job in jobs},
        )

    def _find_descendants(self, processes: Mapping[int, Process]) -> set[ProcessKey]:
        """Returns the job's processes. Known ones stay, since outside Linux an orphan leaves."""
        job = self._job
        known = [pid for pid, process in processes.items() if process.key in self._descendants]
        supervisor = processes.get(job.supervisor)
        children = [
            pid
            for pid, process in processes.items()
            if process.parent == job.supervisor and pid not in job.helpers
            if supervisor and supervisor.started <= process.started
        ]
        return _families((*known, *children), processes)

    def _spikes(
        self, members: set[ProcessKey], processes: Mapping[int, Process]
    ) -> dict[ProcessKey, int]:
        self._records = {key: record for key, record in self._records.items() if key in members}
        self._turns = self._turns or deque(members)
        spikes = {}
        for _ in range(min(len(self._turns), _MOST_RECORDS_READ)):
            if (key := self._turns.popleft()) not in members or key[0] not in processes:
                continue
            try:
                status = read_small(f"{self._procfs}/{key[0]}/status")
                sizes = {name: int(kibibytes) << 10 for name, kibibytes in _STATUS.findall(status)}
                highest, mapped = sizes[b"VmHWM"], sizes[b"RssFile"] + sizes[b"RssShmem"]
            except (OSError, KeyError):
                continue
            highest_before, mapped_before = self._records.get(key, (0, 0))
            self._records[key] = highest, mapped
            spike = highest - max(mapped, mapped_before) - processes[key[0]].anonymous
            if highest > highest_before and spike > 0:
                spikes[key] = spike
        return spikes


def _families(pids: Iterable[int], processes: Mapping[int, Process]) -> set[ProcessKey]:
    """These processes and all their descendants."""
    firsts = [processes[pid] for pid in pids if pid in processes]
    children = by_parent(processes.values() if firsts else ())
    return {each.key for first in firsts for each in with_descendants(first, children)}


def job_usage_now(job: JobUsage, procfs: str) -> int:
    """The last sweep's usage, and what its processes have gained since. Any thread may call it."""
    used = job.used
    for (pid, _), process in job.processes.items():
        anonymous = anonymous_of(procfs, pid)
        used += max(-process.size, anonymous - process.anonymous) if anonymous else -process.size
    return used
