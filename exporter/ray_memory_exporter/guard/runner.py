"""The guard's thread, and its effects on the real node."""

import contextlib
import fcntl
import logging
import os
import struct
import threading
import zlib
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from ray_memory_exporter.deaths.recorder import Recorder
from ray_memory_exporter.guard import policy, signals
from ray_memory_exporter.guard.decision import is_worth_a_sweep
from ray_memory_exporter.guard.guard import Guard
from ray_memory_exporter.guard.hook import Hook
from ray_memory_exporter.guard.reporter import Reporter
from ray_memory_exporter.model.snapshot import Identity
from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.settings import Settings
from ray_memory_exporter.support.clock import Clock
from ray_memory_exporter.why import agent_client

if TYPE_CHECKING:
    from ray_memory_exporter.why.automatic import AutomaticCaptures

log = logging.getLogger(__name__)

T = TypeVar("T")

_RELIEF_SECONDS = 30.0
_CPU_SHARE = 0.2  # the most that the fast loop may take of one core
_JOB_ID_DIGITS = 8  # An actor's id ends in that of its job.
_FLOCK = "hhqqi4x"  # struct flock: type, whence, start, length, pid
_OFD_GETLK, _OFD_SETLK = 36, 37  # Not every build of Python has their names.


class GuardRunner:
    """Building it raises `UserError` if the guard could not do what it is asked to."""

    def __init__(
        self,
        settings: Settings,
        monitor: Monitor,
        recorder: Recorder,
        board: NoticeBoard,
        clock: Clock,
        captures: "AutomaticCaptures | None",
    ) -> None:
        assert settings.guard
        own = self._settings = settings.guard
        if own.restart or own.caps:
            signals.check_support(settings.procfs)
        self._procfs, self._job, self._clock = settings.procfs, settings.job, clock
        self._monitor, self._recorder, self._captures = monitor, recorder, captures
        self._hook = Hook(own.hook, own.hook_timeout_seconds) if own.hook else None
        reporter = Reporter(board.publish, clock)
        self.counts, self._guard = reporter.counts, Guard(own, self, reporter, clock)
        self._duties = Duties()
        self._ray_sessions: list[str] = []
        self._wake, self._is_stopped = threading.Event(), False
        monitor.subscribe(lambda _: self._wake.set())
        monitor.sweep_also_when(self._wants_a_sweep)

    def start(self) -> None:
        threading.Thread(target=self._run, name="guard", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()
        if self._hook:
            self._hook.stop()

    def _wants_a_sweep(self) -> bool:
        moment = self._monitor.latest
        return moment is not None and is_worth_a_sweep(*moment, self.usage, self._settings.caps)

    def _run(self) -> None:
        observed, wait = None, None
        while True:
            self._wake.wait(wait)
            self._wake.clear()
            if self._is_stopped:
                return
            try:
                if (moment := self._monitor.latest) and moment is not observed:
                    observed = moment
                    self._ray_sessions = [r.ray_session for r in moment.snapshot.raylets if r.up]
                    self._duties.keep_only(self._ray_sessions)
                    self._guard.observe(*moment)
                cpu = self._clock.thread_cpu()
                if (wait := self._guard.step()) is not None:
                    wait = max(wait, (self._clock.thread_cpu() - cpu) / _CPU_SHARE)
            except Exception:
                log.exception("The guard failed, and will look again after the next sweep")
                wait = None

    def usage(self, scope: str) -> int | None:
        return self._monitor.usage_now(scope)

    def ask_actor(self, process: Identity) -> Future[policy.ActorState | None]:
        assert self._monitor.latest
        others = self._monitor.latest.snapshot.memory_by_process

        def find_process(ray_pid: int) -> int | None:
            same = (each for each in others if each.labels.pid == str(ray_pid) and each != process)
            session = process.labels.ray_session
            return next((each.key[0] for each in same if each.labels.ray_session == session), None)

        return _in_thread(lambda: policy.ask_actor(process.key[0], self._procfs, find_process))

    def capture(self, process: Identity, seconds_left: float | None) -> None:
        if self._captures:
            self._captures.start_before_restart(process, seconds_left)

    def drain(self, process: Identity) -> Future[bool | None]:
        return _in_thread(lambda: policy.drain(process.key[0], self._procfs))

    def relieve(self, process: Identity) -> Future[int | None]:
        def ask() -> int | None:
            relief = agent_client.relieve(process.key[0], _RELIEF_SECONDS, self._procfs)
            return relief.returned if relief else None

        return _in_thread(ask)

    def run_hook(self, notice: Notice) -> Future[str | None]:
        hook = self._hook
        assert hook
        return _in_thread(lambda: hook.run(notice))

    def restart(self, process: Identity, reason: str) -> None:
        with self._monitor.deaths.expecting(process):
            signals.kill(self._procfs, process.key)
        _in_thread(lambda: self._recorder.record_restart(process, reason))

    def take_duty(self, duty: str, process: Identity | None = None) -> bool:
        if process:
            labels = process.labels
            session, whose = labels.ray_session, (labels.actor_id[-_JOB_ID_DIGITS:], labels.group)
        else:  # Each job under `run` has its hook called, and so has each different hook.
            session = min(self._ray_sessions, default="")
            whose = str(self._job.supervisor if self._job else ""), self._settings.hook
        folder = self._monitor.log_folder(session)
        return not folder or self._duties.take(session, folder.reopen_path, f"{duty} {whose}")


def _in_thread(work: Callable[[], T]) -> Future[T | None]:
    """Runs `work` on a thread that does not delay the exit. Its result is None if it fails."""
    future: Future[T | None] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception:
            log.exception("A step of the guard failed")
            future.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return future


class Duties:
    """Keeps two guards on one node from doing the same duty.

    The first to need a duty locks one byte of Ray's log folder, which every guard can open,
    whatever its container or user. The kernel releases the lock when that guard ends.
    """

    def __init__(self) -> None:
        self._folders: dict[str, int] = {}  # by Ray session
        self._held: set[tuple[str, str]] = set()

    def take(self, ray_session: str, folder_path: str, duty: str) -> bool:
        if (ray_session, duty) in self._held:
            return True
        # Where nothing can be locked, no other guard has a lock either.
        with contextlib.suppress(OSError):
            if ray_session not in self._folders:
                self._folders[ray_session] = os.open(folder_path, os.O_RDONLY | os.O_DIRECTORY)
            folder, byte = self._folders[ray_session], zlib.crc32(duty.encode())
            # A folder takes only shared locks. So take one, and then see if anyone else has.
            _lock(folder, _OFD_SETLK, fcntl.F_RDLCK, byte)
            if _lock(folder, _OFD_GETLK, fcntl.F_WRLCK, byte) != fcntl.F_UNLCK:
                _lock(folder, _OFD_SETLK, fcntl.F_UNLCK, byte)
                return False
            self._held.add((ray_session, duty))
        return True

    def keep_only(self, ray_sessions: Collection[str]) -> None:
        for ended in [each for each in self._folders if each not in ray_sessions]:
            os.close(self._folders.pop(ended))
            self._held = {each for each in self._held if each[0] != ended}


def _lock(folder: int, command: int, kind: int, byte: int) -> int:
    answer = fcntl.fcntl(folder, command, struct.pack(_FLOCK, kind, os.SEEK_SET, byte, 1, 0))
    return int(struct.unpack(_FLOCK, answer)[0])
