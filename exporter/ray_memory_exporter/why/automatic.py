"""Captures that nobody asked for: after a leak warning, and before a restart by the guard."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ray_memory_exporter.history.levels import memory_of
from ray_memory_exporter.model.snapshot import GroupLabels, Identity
from ray_memory_exporter.monitor import Moment
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.notices.condition import notice_of
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.why import target, wording
from ray_memory_exporter.why.agent_client import AgentError
from ray_memory_exporter.why.capture import capture
from ray_memory_exporter.why.finding import Finding
from ray_memory_exporter.why.recorder import Abandoned, Displaced

log = logging.getLogger(__name__)

SECONDS = 20.0
_WARNINGS = (
    "RayProcessMemoryLeak",
    "RayGroupMemoryLeak",
    "RayMemoryRunningOut",
    "RayGpuMemoryLeak",
    "RayGpuMemoryRunningOut",
)
_LEAST_ROOM, _LEAST_ROOM_SHARE = 64 << 20, 0.02  # below the kill threshold
_LEAST_SECONDS_LEFT = 20.0
_RETRY_SECONDS, _MOST_TRIES = 10.0, 30  # while a person is looking into the same process
_SHORTEST_SECONDS, _SHARE_OF_TIME_LEFT = 4.0, 0.7  # of a capture before a restart
_NOT_FOUND = "none", "unknown", "loading"
_MOST_FRUITLESS = 3  # captures of one class before a restart


class _Request(NamedTuple):
    process: Identity
    ends_by: float | None = None  # for the guard: when it expects to restart the process


class AutomaticCaptures:
    """They run one after another on a thread of their own, so no warning waits for one.

    A warning's capture is said at once. The guard's is said only if it then restarts that class,
    since what looks like a leak for some seconds often is none.
    """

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
        self._waiting: queue.SimpleQueue[_Request | Notice | None] = queue.SimpleQueue()
        # Only the captures' thread uses these three.
        self._explained: set[GroupLabels] = set()  # classes whose leak has been found
        self._fruitless: Counter[GroupLabels] = Counter()
        self._unsaid: dict[tuple[str, str | None], Notice] = {}  # by scope and class
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="captures", daemon=True)
        board.subscribe(self._hear)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._waiting.put(None)

    def start_before_restart(self, process: Identity, seconds_left: float | None) -> None:
        """Looks into an actor that the guard will restart, unless its class's leak is known."""
        # Without a forecast, as under a cap, the capture is kept short to be on the safe side.
        seconds = 2 * _SHORTEST_SECONDS if seconds_left is None else seconds_left
        self._waiting.put(_Request(process, time.monotonic() + seconds))

    def _hear(self, notice: Notice) -> None:
        moment = self._latest()
        is_warning = notice.kind in _WARNINGS and notice.state == "firing" and not notice.method
        if moment and is_warning and (process := _process_named(notice, moment)):
            self._waiting.put(_Request(process))
        elif notice.kind == "guard_restart":
            self._waiting.put(notice)

    def _run(self) -> None:
        while work := self._waiting.get():
            if isinstance(work, Notice):
                if found := self._unsaid.pop((work.scope, work.group), None):
                    self._board.publish(replace(found, time=work.time))
                continue
            labels = work.process.labels
            name = f"{labels.group} (pid {labels.pid})"
            try:
                if work.ends_by is None:
                    self._after_warning(work.process)
                else:
                    self._before_restart(work.process, work.ends_by - time.monotonic())
            except Abandoned as reason:
                log.info("No capture of %s: %s.", name, reason)
            except AgentError as problem:
                log.info("No capture of %s: the agent %s.", name, problem)  # Often it has ended.
            except Exception:
                log.exception("The capture of %s failed", name)

    def _after_warning(self, process: Identity) -> None:
        def check(_: float = 0) -> None:
            if is_near_a_kill(process, self._moment()):
                raise Abandoned("memory is too near the kill threshold")

        for _ in range(_MOST_TRIES):
            check()
            try:
                finding = self._capture(process, self._seconds, check)
            except Displaced:
                self._stopped.wait(_RETRY_SECONDS)
            else:
                self._unsaid.pop((process.labels.scope, process.labels.group), None)
                self._board.publish(self._record(process, finding))
                return
        raise Abandoned("someone else is looking into it")

    def _before_restart(self, process: Identity, seconds_left: float) -> None:
        """Makes a short capture, even near the kill threshold: the guard acts before Ray does."""
        group = process.group
        if group in self._explained or self._fruitless[group] >= _MOST_FRUITLESS:
            return
        if seconds_left < _SHORTEST_SECONDS:
            raise Abandoned("it is about to be restarted")
        seconds = min(self._seconds, max(_SHORTEST_SECONDS, _SHARE_OF_TIME_LEFT * seconds_left))
        self._fruitless[group] += 1
        finding = self._capture(process, seconds, lambda _: self._moment())
        if finding.kind not in _NOT_FOUND or (finding.kind == "unknown" and finding.sites):
            self._unsaid[group.scope, group.group] = self._record(process, finding)

    def _capture(self, process: Identity, seconds: float, check: Callable[[float], Any]) -> Finding:
        """Looks into a process, and into its engines only if a GPU is warned of."""
        is_on_gpu = any(w.subject.resource.kind == "gpu" for w in self._moment().outlook.warnings)
        return capture(
            process, seconds, self._procfs, check, is_automatic=True, with_children=is_on_gpu
        )

    def _record(self, process: Identity, finding: Finding) -> Notice:
        """Keeps the finding for incidents, and returns its notice."""
        snapshot = self._moment().snapshot
        self._attach(process, finding.to_json())
        if finding.kind not in _NOT_FOUND:
            self._explained.add(process.group)
        text, details = wording.headline(finding), wording.details(finding, most=1)
        return notice_of(snapshot, "capture", text, details, process)

    def _moment(self) -> Moment:
        moment = self._latest()
        if self._stopped.is_set() or moment is None:
            raise Abandoned("the exporter is stopping")
        return moment


def is_near_a_kill(process: Identity, moment: Moment) -> bool:
    """Whether the little memory that a capture takes could get a worker killed."""
    snapshot, outlook = moment
    names, around = [process.labels.scope], snapshot.scopes_around()
    while outer := around.pop(names[-1], None):
        names.append(outer)
    for scope in (scope for scope in snapshot.scopes if scope.name in names):
        room = scope.kill_threshold - scope.used
        end = outlook.exhaustion.get(memory_of(scope.name))
        if room < max(_LEAST_ROOM, _LEAST_ROOM_SHARE * scope.kill_threshold):
            return True
        if end and end.at - snapshot.time < _LEAST_SECONDS_LEFT:
            return True
    return False


def _process_named(notice: Notice, moment: Moment) -> Identity | None:
    """Returns the process that a warning names or suspects, or a typical one of its group."""
    snapshot, outlook = moment
    warnings = [each for each in outlook.warnings if each.alert == notice.kind and not each.phase]
    if notice.group is None:  # A GPU's notice does not say which card, so it is the newest.
        own = memory_of(notice.scope)
        warnings.sort(key=lambda each: (each.subject.resource == own, each.began))
        return warnings[-1].suspect if warnings else None
    kinds = {each.subject.resource.kind for each in warnings}
    members = [
        each
        for each in snapshot.memory_by_process
        if (each.labels.scope, each.labels.group) == (notice.scope, notice.group)
        and notice.pid in (None, int(each.labels.pid))
    ]
    rates = {
        holder: growth.bytes_per_second
        for (resource, holder), growth in outlook.growth.items()
        if isinstance(holder, Identity) and resource.kind in kinds
    }
    return target.typical(members, rates) if members else None
