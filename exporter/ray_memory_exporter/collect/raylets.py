"""Finds every raylet on the node, and remembers those that have ended."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ray_memory_exporter.collect.inspector import RAYLET_NAMES
from ray_memory_exporter.collect.raylet import RayletWatch
from ray_memory_exporter.collect.scopes import Tenant
from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.collect_settings import CollectSettings
from ray_memory_exporter.model.readings import HOST, Disk, Process, ProcessKey
from ray_memory_exporter.ray.flags import RayletFlags
from ray_memory_exporter.ray.placement import slurm_job
from ray_memory_exporter.sources.files import SELF
from ray_memory_exporter.sources.system import System
from ray_memory_exporter.support.clock import Clock
from ray_memory_exporter.support.text import label

MAX_RAYLETS = 64
MAX_RAYLETS_OF_ONE_USER = 32
_LAST_WORDS_SECONDS = 20.0  # Its workers outlive it a little, and their logs are still wanted.
_MISSED_FOR_SECONDS = 3600.0


class Raylets:
    def __init__(self, system: System, settings: CollectSettings, clock: Clock) -> None:
        self._clock = clock
        self._system, self._settings = system, settings
        self._watches: dict[ProcessKey, RayletWatch] = {}
        self.problem: Blind | None = None
        self._has_neighbour = False

    @property
    def all(self) -> list[RayletWatch]:
        return list(self._watches.values())

    @property
    def live(self) -> list[RayletWatch]:
        return [each for each in self.all if each.ended_at is None and each.placement]

    @property
    def to_publish(self) -> list[RayletWatch]:
        """The live ones, and those that vanished without a clean stop."""
        vanished = [each for each in self.all if each.vanished]
        unique = {(each.flags.ray_session, each.node_id): each for each in vanished}
        unique |= {(each.flags.ray_session, each.node_id): each for each in reversed(self.live)}
        return list(unique.values())

    def discover(
        self, processes: Mapping[int, Process], flags: Mapping[ProcessKey, RayletFlags]
    ) -> None:
        now = self._system.uptime()
        for key, watch in list(self._watches.items()):
            if (process := processes.get(key[0])) and process.key == key:
                watch.process, watch.ended_at = process, None
            elif watch.ended_at is None:
                watch.ended_at = now
            elif now - watch.ended_at > _LAST_WORDS_SECONDS:
                watch.release()
                if not watch.vanished or now - watch.ended_at > _MISSED_FOR_SECONDS:
                    del self._watches[key]
        for watch in [each for each in self.all if each.ended_at is not None][:-MAX_RAYLETS]:
            del self._watches[watch.process.key]

        others = _other_slurm_jobs(processes)
        self._has_neighbour = bool(others)
        named = {
            p.pid: p
            for p in processes.values()
            if p.name in RAYLET_NAMES and p.cgroup not in others
        }
        users = Counter(each.process.user.uid for each in self.all if each.ended_at is None)
        refused = 0
        for process in sorted(named.values(), key=lambda p: (p.user.uid != SELF.uid, p.started)):
            # A raylet's child bears its name for a moment, between fork and exec.
            if process.key in self._watches or process.key not in flags or process.parent in named:
                continue
            uid = process.user.uid
            if users[uid] >= MAX_RAYLETS_OF_ONE_USER or users.total() >= MAX_RAYLETS:
                refused += 1
                continue
            users[uid] += 1
            parent = processes.get(process.parent)
            self._watches[process.key] = RayletWatch(
                self._system,
                self._settings,
                process,
                flags[process.key],
                parent.ray_pid if parent else 0,
                self._clock,
            )
        self.problem = Blind("too_many_raylets", refused) if refused else None

    def settle(self) -> tuple[list[Tenant], set[str], bool]:
        """Give each live raylet its scope. Returns what `Scopes.assign` takes."""
        before = {each.scope for each in self.live}
        for watch in self.all:
            watch.settle()
        tenants, holders = [], dict[str, object]()
        for watch in self.live:
            assert watch.placement
            name, cgroup = watch.placement.scope, watch.placement.cgroup
            # Two containers can look alike from outside; the newer gets a suffix.
            if cgroup and holders.setdefault(name, cgroup.identity) != cgroup.identity:
                name = label(f"{name}#{watch.node_id[:8] or watch.process.pid}")
            if not watch.scope.startswith(f"{name}#"):
                watch.scope = name
            counts_active_cache = watch.flags.counts_active_cache and watch.watched_scope() != HOST
            namespace = watch.process.pid_namespace
            tenants.append(Tenant(watch.scope, watch.placement, namespace, counts_active_cache))
        return tenants, before - {tenant.scope for tenant in tenants}, self._has_neighbour

    def disks(
        self, outputs: Iterable[tuple[int, Disk]]
    ) -> tuple[list[Disk], dict[ProcessKey, dict[str, int]]]:
        """Returns each filesystem once, `outputs` included, and each raylet's spill by device."""
        disks: dict[int, Disk] = {}
        spilled: dict[ProcessKey, dict[str, int]] = {}
        for watch in self.live:
            spill_bytes = spilled[watch.process.key] = {}
            counted = set()
            for path, directory in watch.directories.items():
                if (found := directory.space.value) is None:
                    continue
                name, threshold = found.name, watch.disk_threshold
                if before := disks.get(found.number):
                    name, threshold = before.device, min(threshold, before.threshold)
                elif any(disk.device == name for disk in disks.values()):
                    name = f"{name}#{found.number}"
                new_paths = ((label(path), purpose) for purpose in directory.purposes)
                paths = tuple(dict.fromkeys((*(before.paths if before else ()), *new_paths)))
                disks[found.number] = Disk(name, found.available, found.capacity, threshold, paths)
                if (size := directory.spill.value) is not None and found.folder not in counted:
                    counted.add(found.folder)
                    spill_bytes[name] = spill_bytes.get(name, 0) + size
        for number, output in outputs:
            if before := disks.get(number):
                output = replace(
                    before,
                    paths=tuple(dict.fromkeys(before.paths + output.paths)),
                    bursts=before.bursts + output.bursts,
                    has_failed=before.has_failed or output.has_failed,
                )
            elif any(disk.device == output.device for disk in disks.values()):
                output = replace(output, device=f"{output.device}#{number}")
            disks[number] = output
        return list(disks.values()), spilled


def _other_slurm_jobs(processes: Mapping[int, Process]) -> set[str]:
    """Returns other Slurm jobs' cgroups, which an exporter within one job does not watch."""
    exporter = processes.get(os.getpid())
    if not (exporter and (own := slurm_job(exporter.cgroup))):
        return set()
    cgroups = {process.cgroup for process in processes.values()}
    return {cgroup for cgroup in cgroups if slurm_job(cgroup) not in ("", own)}
