"""The filesystems that jobs write much to, such as the one for their checkpoints."""

import contextlib
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from ray_memory_exporter.collect.bursts import LEAST_WRITE, Bursts, Space, Writes
from ray_memory_exporter.collect.raylet import RayletWatch
from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.families import by_parent, with_descendants
from ray_memory_exporter.model.readings import (
    OUTPUT,
    Disk,
    EventReading,
    Process,
    ProcessKey,
    Worker,
)
from ray_memory_exporter.sources import disk
from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.sources.probe import Probe
from ray_memory_exporter.sources.system import Mount, System
from ray_memory_exporter.support.clock import Clock
from ray_memory_exporter.support.text import label

_LOOK_SECONDS = 0.7  # the least between two looks, so that a sweep beside a tick is no pause
_PATIENCE_SECONDS = 0.2  # with network mounts
# While no filesystem moves, processes are still read this often, or their traffic through pipes
# and sockets would add up to a burst.
_RECOUNT_SECONDS = 60.0
_MAX_PATHS = 3
_NEVER_GIVEN = 32 << 20  # ext4 keeps some blocks even from root


class _SweptRaylet(NamedTuple):
    """What the last sweep found."""

    raylet: Process
    mounts: list[Mount]
    processes: Mapping[int, Process]
    workers: Mapping[ProcessKey, Worker]


class _Place:
    """One mount."""

    def __init__(self, mount: Mount, clock: Clock) -> None:
        self.mount = mount
        self.probe: Probe[Space | None] = Probe(mount.point, clock)
        self.filesystem: disk.Filesystem | None = None
        self.was_open = False  # whether the job was seen to write a file in it
        self._is_file = False  # as /etc/hosts is in a container

    def read(self, root: str, raylet: Process) -> Space | None:
        if not (self.filesystem or self._is_file):
            try:
                folder = Folder.open(self.mount.point, root, raylet.user)
                self.filesystem = disk.read_filesystem(folder, [self.mount])
            except NotADirectoryError:
                self._is_file = True
        if self._is_file:
            return None
        status = os.statvfs(root + self.mount.point)
        if status.f_flag & os.ST_RDONLY or not status.f_blocks:
            return None
        available, block = status.f_bavail * status.f_frsize, status.f_frsize
        has_reserve = raylet.user.uid == 0 and status.f_bfree * block > _NEVER_GIVEN
        is_full = available < LEAST_WRITE and not has_reserve
        return Space(
            status.f_blocks * block - available, available, disk.is_local(self.mount), is_full
        )


class Outputs:
    """Those of every raylet. It reports a disk that a job fills, since often no log does."""

    def __init__(
        self, system: System, procfs: str, events: deque[EventReading], clock: Clock
    ) -> None:
        self._new = partial(_RayletOutputs, system, procfs, clock)
        self._events = events
        self._by_raylet: dict[RayletWatch, _RayletOutputs] = {}

    @property
    def probes(self) -> list[Probe[None]]:
        return [each.probe for each in self._by_raylet.values()]

    def start(
        self,
        raylets: list[RayletWatch],
        processes: Mapping[int, Process],
        workers: Mapping[ProcessKey, Worker],
        unless_newer_than: float,
    ) -> None:
        known, self._by_raylet = self._by_raylet, {}
        failures = {each.ray_session for each in self._events.copy() if each.event == "disk_full"}
        for watch in raylets if sys.platform == "linux" else ():
            if watch.placement:
                own = known.get(watch) or self._new(partial(self._tell_of_failure, watch))
                self._by_raylet[watch] = own
                sweep = _SweptRaylet(watch.process, watch.placement.mounts, processes, workers)
                has_failed = bool(failures & {watch.flags.ray_session, ""})
                # The last look may be all that there is of a job that has ended.
                own.start(sweep, 0.0 if watch.ended_at else unless_newer_than, has_failed)

    def tick(self) -> None:
        for each in self._by_raylet.values():
            each.tick()

    def disks(self) -> list[tuple[int, Disk]]:
        """Returns each with its device number. A burst that has ended is returned once."""
        return [found for each in self._by_raylet.values() for found in each.disks().items()]

    def problems(self) -> Iterator[Blind | None]:
        for each in self._by_raylet.values():
            yield from each.problems()

    def _tell_of_failure(self, watch: RayletWatch, writer: Worker | None) -> None:
        session, node_id = watch.flags.ray_session, watch.node_id
        self._events.append(EventReading("disk_full", 1, watch.scope, session, writer, "", node_id))


class _RayletOutputs:
    """Reads the room on one raylet's mounts, and its processes if they may have written."""

    def __init__(
        self, system: System, procfs: str, clock: Clock, on_full: Callable[[Worker | None], None]
    ) -> None:
        self._system, self._procfs, self._clock, self._on_full = system, procfs, clock, on_full
        self.probe: Probe[None] = Probe("what the job writes", clock)
        self._sweep: _SweptRaylet | None = None
        self._mounts: list[Mount] = []
        self._places: dict[Mount, _Place] = {}
        self._counts: dict[ProcessKey, tuple[ProcessKey, int]] | None = None  # worker, bytes
        self._positions: dict[ProcessKey, Mapping[tuple[str, str], int]] = {}
        self._counted_at = float("-inf")
        self._has_failed = False
        self._lock = threading.Lock()  # for the next three, which `disks` reads
        self._bursts = Bursts()
        self._spaces: Mapping[int, Space] = {}
        self._full: int | None = None

    def start(self, sweep: _SweptRaylet, unless_newer_than: float, has_failed: bool) -> None:
        """Starts a look, unless one is recent. `has_failed` is whether a log shows a full disk."""
        self._sweep, self._has_failed = sweep, self._has_failed or has_failed
        pause = 0.0 if self._has_failed else max(unless_newer_than, _LOOK_SECONDS)
        self.probe.start(partial(self._look, sweep), pause)

    def tick(self) -> None:
        """Follows a burst between sweeps, to see its peak and its end."""
        with self._lock:
            is_busy = any(each.is_being_written for each in self._bursts.targets.values())
        if self._sweep and is_busy:
            self.start(self._sweep, 0.0, has_failed=False)

    def disks(self) -> dict[int, Disk]:
        with self._lock:
            full, self._full = self._full, None
            return {
                device: Disk(
                    places[0].filesystem.name,
                    space.available,
                    space.used + space.available,
                    1.0,
                    tuple((label(each.mount.point), OUTPUT) for each in places),
                    target.take_bursts(),
                    device == full,
                )
                for device, target in self._bursts.targets.items()
                if (space := self._spaces.get(device)) and not self.probe.problem
                if (places := self._likeliest(device)) and places[0].filesystem
            }

    def problems(self) -> Iterator[Blind | None]:
        """Yields failures to read, but of a mount only if the job writes to it."""
        yield self.probe.problem
        for device in list(self._bursts.targets):
            yield from (place.probe.problem for place in self._likeliest(device))

    def _likeliest(self, device: int) -> list[_Place]:
        places = [
            each
            for each in self._places.values()
            if each.filesystem and each.filesystem.number == device
        ]
        return ([each for each in places if each.was_open] or places)[:_MAX_PATHS]

    def _look(self, sweep: _SweptRaylet) -> None:
        has_failed, self._has_failed = self._has_failed, False
        spaces, bursts = self._read_spaces(sweep), self._bursts
        is_due = self._clock.monotonic() - self._counted_at > _RECOUNT_SECONDS
        if not (has_failed or is_due or bursts.targets or bursts.has_moved(spaces)):
            return
        counted = set(self._counts or ())
        writes, self._counted_at = self._read_writes(sweep), self._clock.monotonic()
        now, ended = self._clock.now(), counted.difference(self._counts or ())
        with self._lock:
            self._spaces, failed = spaces, bursts.update(now, spaces, writes, ended)
            if has_failed or failed:
                self._full = bursts.find_full(now)
        for writer in () if has_failed else failed:
            self._on_full(sweep.workers.get(writer))

    def _read_spaces(self, sweep: _SweptRaylet) -> dict[int, Space]:
        if sweep.mounts != self._mounts:
            self._mounts, known = sweep.mounts, self._places
            mounts = disk.writable_mounts(sweep.mounts)
            self._places = {m: known.get(m) or _Place(m, self._clock) for m in mounts}
        try:
            root, places = self._system.root(sweep.raylet.pid), list(self._places.values())
        except OSError:  # The job's last write may have failed, and its Ray have ended.
            own = self._system.mounts(None)
            root, places = "/", [each for each in self._places.values() if each.mount in own]
        found: dict[_Place, Space | None] = {}
        remote = [place for place in places if not disk.is_local(place.mount)]
        for place in remote:
            place.probe.start(partial(place.read, root, sweep.raylet))
        for place in (each for each in places if each not in remote):
            with contextlib.suppress(OSError):
                found[place] = place.read(root, sweep.raylet)
        for place in remote:
            place.probe.wait(float("inf"), _PATIENCE_SECONDS)
            found[place] = place.probe.value
        return {p.filesystem.number: space for p, space in found.items() if space and p.filesystem}

    def _read_writes(self, sweep: _SweptRaylet) -> dict[str, Writes]:
        before, self._counts = self._counts, {}
        for worker, process in _families(sweep):
            with contextlib.suppress(OSError):
                self._counts[process.key] = worker, disk.bytes_written(self._procfs, process.pid)
        if before is None:
            return {}
        # A child's count moves to its parent when it ends, so only a family's sum means anything.
        written = Counter[ProcessKey]()
        for sign, counts in ((1, self._counts), (-1, before)):
            for worker, count in counts.values():
                written[worker] += sign * count
        by_class: dict[str, tuple[dict[ProcessKey, int], Counter[int]]] = {}
        for key, (worker, count) in self._counts.items():
            if written[worker] >= LEAST_WRITE / 8:
                about = sweep.workers[worker]
                writers, files = by_class.setdefault(
                    about.actor_class or about.role, ({}, Counter())
                )
                writers[worker] = written[worker]
                if (own := count - before.get(key, (worker, 0))[1]) >= LEAST_WRITE:
                    files.update(self._into_open_files(key, own))
        self._positions = {
            key: each for key, each in self._positions.items() if key in self._counts
        }
        return {name: Writes(*each) for name, each in by_class.items()}

    def _into_open_files(self, key: ProcessKey, written: int) -> Counter[int]:
        """Returns, by device, how far the process's open files have got since they were seen."""
        before, gains = self._positions.pop(key, {}), Counter[int]()
        with contextlib.suppress(OSError):
            self._positions[key] = disk.write_positions(self._procfs, key[0])
        places = {place.mount.mount_id: place for place in self._places.values()}
        for file, position in self._positions.get(key, {}).items():
            gain = position - before.get(file, 0)
            gain = position if gain < 0 else gain  # The descriptor is another file's now.
            # A file that has got further than all that was just written is an old one, as a log.
            place = places.get(file[1]) if LEAST_WRITE <= gain <= 2 * written else None
            if place and place.filesystem:
                gains[place.filesystem.number] += min(gain, written)
                place.was_open = True
        return gains


def _families(sweep: _SweptRaylet) -> Iterator[tuple[ProcessKey, Process]]:
    """Yields each of the raylet's workers and drivers with itself, and with its descendants.

    A driver that started Ray is the parent of Ray's own processes, whose spilling is not the job's.
    """
    others = (p for p in sweep.processes.values() if p.key not in sweep.workers)
    children = by_parent(p for p in others if p.name not in ("raylet", "gcs_server"))
    for key, worker in sweep.workers.items():
        own = sweep.processes.get(key[0])
        if own and worker.raylet == sweep.raylet.key and worker.role != "system":
            yield from ((key, member) for member in with_descendants(own, children))
