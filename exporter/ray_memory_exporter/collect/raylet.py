"""Everything that is read for one raylet, each part behind its own deadline."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ray_memory_exporter.logs.catalogue import Source
from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.collect_settings import CollectSettings
from ray_memory_exporter.model.readings import HOST, Process, RayletReading
from ray_memory_exporter.ray import http
from ray_memory_exporter.ray.api import Answer, Question, RayApi
from ray_memory_exporter.ray.flags import RayletFlags
from ray_memory_exporter.ray.placement import Placement, locate
from ray_memory_exporter.ray.raylet_log import RayletLog, Startup
from ray_memory_exporter.sources.disk import Filesystem, read_filesystem, size_of_files
from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.sources.probe import Probe
from ray_memory_exporter.sources.system import Mount, System
from ray_memory_exporter.support.clock import Clock
from ray_memory_exporter.support.text import size

MAX_AGE_SECONDS = 5.0  # of a GPU or disk figure that a scrape shows
_RELOCATE_AFTER_SECONDS = 1.0
_ASK_RAY_AFTER_SECONDS = 2.0
_OPENS_LOGS_SECONDS = 10.0
_STORE_GROWTH, _STORE_GROWTH_BYTES = 1.25, 64 << 20  # after which its owners are asked for again


class Notes(NamedTuple):
    """What the raylet's own files say."""

    folder: Folder
    out_name: str
    startup: Startup
    store_used: int | None
    stopped_cleanly: bool | None  # None while it runs
    missing: tuple[Source, ...]  # its logs that are not there


class Directory:
    """One of Ray's folders. Its two probes are apart, since adding up spill files can be slow."""

    def __init__(self, path: str, clock: Clock) -> None:
        self.purposes: tuple[str, ...] = ()
        self.space: Probe[Filesystem] = Probe(path, clock, max_age=MAX_AGE_SECONDS)
        self.spill: Probe[int] = Probe(f"the spill files in {path}", clock, deadline=30.0, rest=50)
        self.probes: tuple[Probe[Any], ...] = self.space, self.spill


class RayletWatch:
    def __init__(
        self,
        system: System,
        settings: CollectSettings,
        process: Process,
        flags: RayletFlags,
        parent_pid: int,
        clock: Clock,
    ) -> None:
        """`parent_pid` is the raylet's parent as Ray prints it."""
        self._parent_pid, self._clock = parent_pid, clock
        self._system, self._settings = system, settings
        self.process, self.flags = process, flags
        self.ended_at: float | None = None
        self.vanished = False
        self.scope, self.node_id = HOST, flags.node_id
        self.placement: Placement | None = None  # the last good one
        self.notes: Notes | None = None
        self.logged_disk_threshold: float | None = None
        self.locating: Probe[tuple[Placement, int | None]] = Probe(
            f"raylet {process.pid}'s limit", clock
        )
        self.reading_log: Probe[Notes] = Probe(flags.log_dir, clock)
        self.asking: Probe[Answer] = Probe("Ray's HTTP ports", clock, deadline=5.0, rest=20)
        self._store_when_asked = 0
        self.directories: dict[str, Directory] = {}  # by path
        self._log: RayletLog | None = None
        self._folder: Folder | None = None
        address = http.parse_address(settings.ray_address) if settings.ray_address else None
        self._api = RayApi(system, flags, address, settings.token_file, clock)

    def start_locating(
        self, gcs: Process | None, host_limit: int, unless_newer_than: float
    ) -> list[Probe[Any]]:
        if self.ended_at is None:
            pause = max(unless_newer_than, _RELOCATE_AFTER_SECONDS)
            self.locating.start(partial(self._locate, gcs, host_limit), pause)
            self.reading_log.start(self._take_notes, unless_newer_than)
        elif self._folder:
            self.reading_log.start(self._take_notes)
        return [self.locating, self.reading_log]

    def settle(self) -> None:
        """Take in what `start_locating` has found."""
        if self.locating.value and self.ended_at is None:
            found = self.locating.value[0]
            if not (found.limit_problem and self.placement and self.placement.cgroup):
                self.placement = found
        self.notes = self.reading_log.value or self.notes
        if self.notes and not self.node_id:
            self.node_id = self.notes.startup.node_id
        if self.ended_at is None:
            self.vanished = False
        elif self.placement and self.notes:
            # Without its log, a crash cannot be told from a clean stop, and none is claimed.
            can_tell = self.placement.settings.logs_its_stop
            self.vanished = can_tell and self.notes.stopped_cleanly is False

    def release(self) -> None:
        """Closes all that is open of an ended raylet, so that its pod's volumes can be removed."""
        self.placement = self.notes = self._log = self._folder = None
        self.locating, self.reading_log = Probe("", self._clock), Probe("", self._clock)
        self.asking, self.directories = Probe("", self._clock), {}

    def _locate(self, gcs: Process | None, host_limit: int) -> tuple[Placement, int | None]:
        placement = locate(self._system, self._settings.sysfs, self.process, gcs, host_limit)
        resident = None
        with contextlib.suppress(OSError):
            resident = self._system.store_resident(self.process.pid)
        # A raylet that ends in mid-read looks as if it had no limit.
        with contextlib.suppress(PermissionError):
            self._system.root(self.process.pid)
        return placement, resident

    def _open(self, path: str) -> Folder:
        try:
            root = self._system.root(self.process.pid)
        except PermissionError:
            root = "/"  # The same volume may be mounted at the same path here.
        return Folder.open(path, root, self.process.user)

    def _log_name(self) -> str:
        """Returns its log's name, such as raylet.1.out. Older Ray has no flag that gives it."""
        if not self.flags.out_name:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                name = os.path.basename(self._system.open_files(self.process.pid).get(1, ""))
                if re.fullmatch(r"raylet(\.\d+)?\.out", name):
                    return name
        return self.flags.out_name or "raylet.out"

    def _take_notes(self) -> Notes:
        ended = self.ended_at is not None
        if self._folder is None or self._log is None:
            try:
                self._folder = self._open(self.flags.log_dir)
            except OSError as error:
                raise Blind("logs_unreadable", self.flags.log_dir, error.strerror) from None
            self._log = RayletLog(self._folder, self._log_name())
        folder, log = self._folder, self._log
        store_used = None
        # Once known it stays known, although the job may then delete its logs.
        stopped_cleanly = self.notes.stopped_cleanly if ended and self.notes else None
        with contextlib.suppress(OSError):  # The tailer reports a log that cannot be read.
            log.read_startup()
            if ended:
                stopped_cleanly = log.stopped_cleanly(self._parent_pid)
            else:
                store_used = log.store_used(self.flags.node_id or log.startup.node_id)
        missing = log.missing()
        if self._system.uptime() - self.process.started < _OPENS_LOGS_SECONDS:
            # It is yet to open them, unless it was told of no file to write to.
            missing = () if self.flags.out_name else tuple({*missing} - {"raylet.events"})
        return Notes(folder, log.name, log.startup, store_used, stopped_cleanly, missing)

    @property
    def silent_logs(self) -> tuple[Source, ...]:
        """Its logs that will not tell of a kill or a full disk."""
        assert self.notes and self.placement
        is_quiet = not self.placement.settings.logs_its_stop
        silent = {*self.notes.missing, *(["raylet.out"] if is_quiet else [])}
        return tuple(each for each in ("raylet.out", "raylet.err") if each in silent)

    def start_asking(self, question: Question, unless_newer_than: float) -> Probe[Answer]:
        store = (self.locating.value and self.locating.value[1]) or 0
        # If the store fills the node, the verdict needs to know whose objects those were.
        if store > _STORE_GROWTH * self._store_when_asked + _STORE_GROWTH_BYTES:
            unless_newer_than = 0.0
        pause = max(unless_newer_than, _ASK_RAY_AFTER_SECONDS)
        self.asking.start(partial(self._ask, question, store), pause)
        return self.asking

    def _ask(self, question: Question, store: int) -> Answer:
        self._store_when_asked = store
        return self._api.ask(question)

    def start_measuring_disks(self, unless_newer_than: float) -> Iterator[Probe[Any]]:
        assert self.placement
        flags, mounts = self.flags, self.placement.mounts
        spill_dirs = self.placement.settings.spill_dirs or [flags.default_spill_dir]
        wanted = [(path, "spill") for path in (*spill_dirs, *self._settings.file.spill_directories)]
        purposes: dict[str, dict[str, None]] = {}
        for path, purpose in (*wanted, (flags.fallback_dir, "fallback"), (flags.log_dir, "log")):
            purposes.setdefault(os.path.normpath(path), {})[purpose] = None
        self.directories = {
            path: self.directories.get(path) or Directory(path, self._clock) for path in purposes
        }
        for path, directory in self.directories.items():
            directory.purposes = tuple(purposes[path])
            directory.space.start(partial(self._measure, path, mounts), unless_newer_than)
            if "spill" in directory.purposes:
                directory.spill.start(partial(self._add_up_spill, path), unless_newer_than)
            yield from directory.probes

    def _measure(self, path: str, mounts: list[Mount]) -> Filesystem:
        return read_filesystem(self._open(path), mounts)

    def _add_up_spill(self, path: str) -> int:
        return size_of_files(self._open(path), self.flags.spill_folder)

    @property
    def disk_threshold(self) -> float:
        """Ray's threshold: from its warning, else from the config, else from its own settings.

        A worker node cannot see the head's `_system_config` until a warning prints it.
        """
        assert self.placement
        known = self.logged_disk_threshold, self._settings.file.disk_threshold
        return next((each for each in known if each), self.placement.settings.disk_threshold)

    def _hidden_limit(self, limits: Mapping[str, int]) -> int | None:
        """The limit that Ray logged, if it is that of a cgroup which the exporter cannot read."""
        logged = self.notes.startup.total if self.notes else None
        placement = self.placement
        unseen = (
            placement and (placement.limit_problem or not placement.root) and self.scope == HOST
        )
        return logged if unseen and logged and logged < 0.99 * limits.get(HOST, 0) else None

    def watched_scope(self) -> str:
        """The scope that Ray's own monitor measures: it cannot see Slurm's or systemd's limit."""
        assert self.placement
        if self.placement.root is None and self.notes and self.placement.cgroup:
            return self.scope if self.placement.cgroup.is_top else HOST
        return self.scope if self.placement.watched_limit else HOST

    def _kill_thresholds(self, limits: Mapping[str, int]) -> dict[str, int]:
        assert self.placement
        startup, watched = self.notes.startup if self.notes else Startup(), self.watched_scope()
        if self._hidden_limit(limits):
            return {}
        total = self.placement.watched_limit or limits.get(watched, 0)
        threshold = startup.threshold or self.placement.settings.kill_threshold(total)
        if startup.monitor_disabled or not total:
            threshold = total or limits.get(self.scope, 0)
        return {self.scope: threshold, watched: threshold}

    def problems(self, limits: Mapping[str, int]) -> Iterator[tuple[str, Blind | None]]:
        """Yields each collector's name with a failure to read, or with None."""
        yield "memory", self.locating.problem
        yield "memory", self.locating.value[0].limit_problem if self.locating.value else None
        if hidden := self._hidden_limit(limits):
            yield "memory", Blind("limit_unreadable", size(hidden))
        yield "processes", self.placement.access_problem if self.placement else None
        yield "logs", self.reading_log.problem or self._log_problem()
        yield "owned_objects", self.asking.problem
        for problem in self.asking.value.problems if self.asking.value else ():
            yield "owned_objects", problem
        for directory in self.directories.values():
            yield "disk", directory.space.problem or directory.spill.problem
        if self.placement and self._store_used() is None:
            yield (
                "object_store",
                self.reading_log.problem or Blind("store_usage_unknown", self.node_id[:8]),
            )

    def _log_problem(self) -> Blind | None:
        missing = self.notes.missing if self.notes else ()
        if self.notes and "raylet.out" in missing:
            return Blind("raylet_log_missing", f"{self.flags.log_dir}/{self.notes.out_name}")
        if "raylet.events" in missing:
            return Blind("event_log_missing", self.flags.log_dir)
        if self.placement and not self.placement.settings.logs_its_stop:
            return Blind("quiet_logs")
        return None

    def _store_used(self) -> int | None:
        if self.asking.value and self.asking.value.store_used is not None:
            return self.asking.value.store_used
        return self.reading_log.value.store_used if self.reading_log.value else None

    def reading(self, limits: Mapping[str, int], spill_bytes: Mapping[str, int]) -> RayletReading:
        process = self.process
        known = process.key, process.ray_pid, process.pid_namespace, self.scope
        if self.ended_at is not None:
            return RayletReading(*known, self.flags.ray_session, self.node_id, up=False)
        resident = self.locating.value[1] if self.locating.value else None
        if resident is None:
            resident = min(self._store_used() or 0, self.flags.store_capacity or 0)
        answer = self.asking.value or Answer(actor_names=self._api.actor_names)
        first_answer_pending = (
            self.asking.busy and not self.asking.value and not self.asking.problem
        )
        return RayletReading(
            *known,
            ray_session=self.flags.ray_session,
            node_id=self.node_id,
            kill_thresholds=self._kill_thresholds(limits),
            logs_readable=bool(self.notes) if self.notes or self.reading_log.problem else None,
            store_capacity=self.flags.store_capacity,
            store_used=self._store_used(),
            store_resident=resident,
            cluster_nodes=self._log.cluster_nodes if self._log else 0,
            spill_bytes=spill_bytes,
            owned_objects=answer.owned,
            actor_names={} if first_answer_pending else answer.actor_names,
        )
