"""After a leak warning: one short capture, and one follow-up notice with what it found."""

import logging
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any

from ray_memory_exporter.actions.agent_client import AgentError
from ray_memory_exporter.actions.capture import target, wording
from ray_memory_exporter.actions.capture.diagnosis import diagnose
from ray_memory_exporter.actions.capture.finding import Finding
from ray_memory_exporter.actions.capture.recorder import Abandoned, CaptureRecorder, Displaced
from ray_memory_exporter.history.levels import memory_of
from ray_memory_exporter.monitor import Moment
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.condition import notice_of
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.snapshot import Identity

log = logging.getLogger(__name__)

SECONDS = 20.0
_WARNINGS = "RayProcessMemoryLeak", "RayGroupMemoryLeak", "RayGpuMemoryLeak", "RayMemoryRunningOut"
_LEAST_ROOM, _LEAST_ROOM_SHARE = 64 << 20, 0.02  # below the kill threshold
_LEAST_SECONDS_LEFT = 20.0
_RETRY_SECONDS, _MOST_TRIES = 10.0, 30  # while a person is looking into the same process


class AutomaticCaptures:
    """They run one after another on a thread of their own, so no warning waits for one."""

    def __init__(
        self,
        latest: Callable[[], Moment | None],
        board: NoticeBoard,
        attach: Callable[[Identity, Mapping[str, Any]], None],
        procfs: str,
        seconds: float = SECONDS,
    ) -> None:
        self._latest, self._board, self._attach = latest, board, attach
        self._procfs, self._seconds = procfs, seconds
        self._waiting: queue.SimpleQueue[Identity | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="captures", daemon=True)
        board.subscribe(self._hear)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._waiting.put(None)

    def _hear(self, notice: Notice) -> None:
        moment = self._latest()
        is_warning = notice.kind in _WARNINGS and notice.state == "firing"
        if moment and is_warning and (process := _process_named(notice, moment)):
            self._waiting.put(process)

    def _run(self) -> None:
        while process := self._waiting.get():
            name = f"{process.labels.group} (pid {process.labels.pid})"
            try:
                self._follow_up(process, self._capture(process))
            except Abandoned as reason:
                log.info("No capture of %s: %s.", name, reason)
            except AgentError as problem:
                log.info("No capture of %s: the agent %s.", name, problem)  # Often it has ended.
            except Exception:
                log.exception("The capture of %s failed", name)

    def _capture(self, process: Identity) -> Finding:
        def check(_: float = 0) -> None:
            moment = self._latest()
            if self._stopped.is_set() or moment is None:
                raise Abandoned("the exporter is stopping")
            if is_near_a_kill(process, moment):
                raise Abandoned("memory is too near the kill threshold")

        for _ in range(_MOST_TRIES):
            check()
            recorder = CaptureRecorder(
                process.key, self._seconds, self._procfs, check, is_automatic=True
            )
            try:
                return diagnose(recorder.record(), int(process.labels.pid), process.labels.group)
            except Displaced:
                self._stopped.wait(_RETRY_SECONDS)
        raise Abandoned("someone else is looking into it")

    def _follow_up(self, process: Identity, finding: Finding) -> None:
        if (moment := self._latest()) and not self._stopped.is_set():
            self._attach(process, finding.to_json())
            text, details = wording.headline(finding), wording.details(finding, most=1)
            self._board.publish(notice_of(moment.snapshot, "capture", text, details, process))


def is_near_a_kill(process: Identity, moment: Moment) -> bool:
    """A capture takes a little memory, which must not be what gets a worker killed."""
    snapshot, outlook = moment
    names = {process.labels.scope}
    for _ in snapshot.scopes:  # A scope shows in the one around it as a group with its name.
        names |= {g.labels.scope for g in snapshot.groups if g.labels.group in names}
    for scope in (scope for scope in snapshot.scopes if scope.name in names):
        room = scope.kill_threshold - scope.used
        end = outlook.exhaustion.get(memory_of(scope.name))
        if room < max(_LEAST_ROOM, _LEAST_ROOM_SHARE * scope.kill_threshold):
            return True
        if end and end.at - snapshot.time < _LEAST_SECONDS_LEFT:
            return True
    return False


def _process_named(notice: Notice, moment: Moment) -> Identity | None:
    """The process that the warning names or suspects, or else a typical one of its group."""
    snapshot, outlook = moment
    if notice.group is None:
        suspects = (each.suspect for each in outlook.warnings if each.alert == notice.kind)
        return next(filter(None, suspects), None)
    members = [
        each
        for each in snapshot.memory_by_process
        if (each.labels.scope, each.labels.group) == (notice.scope, notice.group)
        and notice.pid in (None, int(each.labels.pid))
    ]
    rates = {
        holder: growth.bytes_per_second
        for (_, holder), growth in outlook.growth.items()
        if isinstance(holder, Identity)
    }
    return target.typical(members, rates) if members else None
