"""Samples one worker and its children, and tells its log of calls."""

import contextlib
import math
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from ray_memory_exporter.agent.call_layout import BULLETIN
from ray_memory_exporter.collect.calls.call_log import (
    MOVE,
    PublishedCalls,
    Span,
    TitledCalls,
    WorkerCalls,
)
from ray_memory_exporter.model.readings import ProcessKey, Segments, Worker
from ray_memory_exporter.ray.titles import MainThread, call_in_title
from ray_memory_exporter.sources import bulletin, worker_memory
from ray_memory_exporter.sources.worker_memory import KeptOpen, read_or_nothing

_MOST_CHILDREN = 64
_SHARED_STEP = 4 << 20
_TITLE_SECONDS = 1.0
_START_SLACK_SECONDS = 0.05  # The kernel gives a process's start, and the uptime, in hundredths.
_TITLE_SLACK_SECONDS = 0.25  # A title is first read up to a sample after its call began.


class ChildSize(NamedTuple):
    anonymous: int
    inherited: int  # of that, what it was forked with


class _Bulletin:
    """An agent's bulletin, opened for each read unless its worker is sampled or few are open."""

    def __init__(self, path: str, stays_open: bool) -> None:
        self._path, self._stays_open = path, stays_open
        self._open: bulletin.Bulletin | None = None

    def keep_open(self, is_sampled: bool) -> None:
        self._open = self._opened() if is_sampled or self._stays_open else None

    def raw(self, offset: int, size: int) -> bytes:
        opened = self._opened()
        return opened.raw(offset, size) if opened else b""

    def _opened(self) -> bulletin.Bulletin | None:
        return self._open or bulletin.open_bulletin(self._path, BULLETIN)


class FollowedWorker:
    """A worker whose memory has moved or that has an agent. Only the first kind is sampled."""

    def __init__(self, procfs: str, key: ProcessKey, raylet: int, known: Worker | None) -> None:
        self._procfs, self.key, self.raylet = procfs, key, raylet
        self.known = known  # what its logs said last
        self.size = 0  # its own anonymous memory
        self.children: dict[int, ChildSize] = {}
        self.moved_at = -math.inf
        self.is_alive = True
        self.is_stuck = False  # reading its title has hung
        self.shared_waits_since = math.inf  # for the budget
        self.sweeps_missed = 0
        self.next_search = -math.inf
        self.published: PublishedCalls | None = None
        self._titled = TitledCalls(0)
        self._statm: KeptOpen | None = None
        self._cmdline: KeptOpen | None = None
        self._segments: Segments = {}
        self._last_statm = b""
        self._bulletin: _Bulletin | None = None
        self._total = self._total_at_move = 0
        self._own_shared = self._mapped = self._mapped_at_look = 0
        self._titled_at, self._was_moving = -math.inf, False
        thread = f"{procfs}/{key[0]}/task/{key[0]}"
        self._main_thread = MainThread(lambda name: read_or_nothing(f"{thread}/{name}"))

    @property
    def log(self) -> WorkerCalls:
        """The agent's calls or, while it has published none, those that titles show."""
        return self.published if self.published and self.published.has_calls else self._titled

    def start_sampling(self, size: int, own_shared: int, children: dict[int, ChildSize]) -> None:
        """Opens its files, given its sizes before it moved. Raises OSError if it has ended."""
        folder = f"{self._procfs}/{self.key[0]}"
        self._statm, self._cmdline = KeptOpen(f"{folder}/statm"), KeptOpen(f"{folder}/cmdline")
        self.size, self._own_shared, self._mapped_at_look = size, own_shared, -_SHARED_STEP
        self._mapped, self._segments, self._last_statm = 0, {}, b"?"
        self.children = dict(islice(children.items(), _MOST_CHILDREN))
        beside = own_shared + sum(
            each.anonymous - each.inherited for each in self.children.values()
        )
        self._total = self._total_at_move = size + beside
        self._titled.rest_at(self._total)
        if self.published and self._bulletin:
            self.published.shift(beside - self.published.children)
            self._bulletin.keep_open(True)

    def stop_sampling(self, now: float) -> None:
        self._statm = self._cmdline = None
        self._titled.see(now, None, self._total)
        if self._bulletin:
            self._bulletin.keep_open(False)

    def adopt(self, pid: int, child: ChildSize) -> None:
        if len(self.children) < _MOST_CHILDREN:
            self.children.setdefault(pid, child)

    def see_overlap(self, now: float, pid: int, forked_at: float, overlap: int) -> None:
        """Charges a running call for the pages that its own fork has copied; see forks.py.

        No size shows such a copy. When an older fork made its copies is not known closely enough.
        """
        began = min((span.began for span in self.log.running.values()), default=math.inf)
        slack = _TITLE_SLACK_SECONDS if self.log is self._titled else _START_SLACK_SECONDS
        if (child := self.children.get(pid)) and began <= forked_at + slack:
            self.children[pid] = child._replace(inherited=min(child.inherited, overlap))
            self.sample(now)

    def find_agent(self, since: float, stays_open: bool) -> None:
        if path := bulletin.find(self._procfs, self.key[0], BULLETIN):
            self._bulletin = _Bulletin(path, stays_open)
            self._bulletin.keep_open(self._statm is not None)
            self.published = PublishedCalls(self._bulletin, since)
            self.published.shift(self._total - self.size)

    def sample(self, now: float) -> int:
        """Reads its sizes, and returns by how much its family's anonymous memory has grown."""
        statm = self._statm.read(128) if self._statm else b""
        if statm == self._last_statm and not (self.children or self.published):
            return 0
        found, self._last_statm = worker_memory.sizes_in(statm), statm
        before = self._total - self._own_shared
        if found:
            # A fall counts at once, lest the call that has just ended seem to have kept it.
            self._own_shared = max(0, self._own_shared + min(0, found[1] - self._mapped))
            self.size, self._mapped = found
            children = self._sample_children() if self.children else 0
            self._note_total(now, self.size + self._own_shared + children)
        elif self._statm:
            self.is_alive = False
        if self.published:
            beside = self._total - self.size
            self.published.see(now, self.size if found else None, beside)
            if self.published.running and not self._statm:  # It may have moved before we came.
                size = worker_memory.anonymous_of(self._procfs, self.key[0])
                self.published.see(now, size, beside)
        return self._total - self._own_shared - before

    def _note_total(self, now: float, total: int) -> None:
        self._total = total
        if abs(total - self._total_at_move) >= MOVE:
            self.moved_at, self._total_at_move = now, total

    @property
    def may_have_new_shared(self) -> bool:
        return abs(self._mapped - self._mapped_at_look) >= _SHARED_STEP and not self.is_stuck

    def read_own_shared(self, segments: Callable[[int], Segments]) -> int:
        """Returns its resident shared memory outside the object store, such as pinned memory.

        The read can wait for the process's memory lock.
        """
        shared = worker_memory.shared_of(self._procfs, self.key[0]) or 0
        # Mappings are costly to read, and those that were there can fill up without a new look.
        if shared < _SHARED_STEP:
            self._segments = {}
        elif self._mapped < self._mapped_at_look or shared > sum(self._segments.values()):
            self._segments = {}
            with contextlib.suppress(OSError):
                self._segments = segments(self.key[0])
        return own_shared(self._segments, shared)

    def see_own_shared(self, now: float, size: int) -> None:
        """Takes the result of `read_own_shared`."""
        change, self._own_shared = size - self._own_shared, size
        self._mapped_at_look = self._mapped
        if self.shared_waits_since < min((s.began for s in self.log.running.values()), default=now):
            self.log.shift(change)  # The call that made the change has ended.
        self.shared_waits_since = math.inf
        self._note_total(now, self._total + change)
        if self.published:
            self.published.see(now, self.size, self._total - self.size)

    def _sample_children(self) -> int:
        held = 0
        for pid, child in list(self.children.items()):
            size = worker_memory.anonymous_of(self._procfs, pid)
            if size is None:
                del self.children[pid]
            elif size != child.anonymous:
                child = self.children[pid] = ChildSize(size, min(size, child.inherited))
            held += size - child.inherited if size else 0
        return held

    def wants_title(self, now: float) -> bool:
        """Whether to read its title now: at once after a move, and else each second in a call."""
        is_due = self.moved_at > self._titled_at or (
            bool(self._titled.running)
            and (self._was_moving or now - self._titled_at >= _TITLE_SECONDS)
        )
        return is_due and self.log is self._titled and self.is_alive and not self.is_stuck

    def read_title(self, now: float) -> bytes:
        """Returns its title. The read can wait for the process's memory lock."""
        cmdline = self._cmdline
        title = cmdline.read(256) if cmdline else b""
        self._main_thread.observe(title, now)
        return title

    def see_title(self, now: float, title: bytes) -> None:
        if title:  # A dying process has none.
            self._was_moving, self._titled_at = self.moved_at > self._titled_at, now
            name = call_in_title(title)
            is_idle = name and not name[0] and self.known and self.known.role == "actor"
            self._titled.see(now, None if is_idle else name, self._total)

    def take_calls(self) -> list[Span]:
        """Returns the calls that have ended since it was last asked, and those that run."""
        spans = [*self.log.take_ended(), *self.log.running.values()]
        if self.log is self._titled and self.known and self.known.role == "actor":
            is_right = self._main_thread.runs_the_calls
            return [span for span in spans if span.is_first or (span.name[0] and is_right)]
        return spans


def own_shared(segments: Segments, resident: int) -> int:
    """Returns the part of a process's resident shared memory that is not the object store's."""
    return min(sum(segments.values()), resident)
