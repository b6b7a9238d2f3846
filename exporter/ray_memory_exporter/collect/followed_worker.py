"""Samples one worker and its children, and tells its log of calls."""

import math
from functools import partial
from typing import NamedTuple

from ray_memory_exporter.agent.call_layout import BULLETIN
from ray_memory_exporter.collect.call_log import MOVE, CallLog, PublishedCalls, Span, TitledCalls
from ray_memory_exporter.model.readings import ProcessKey, Worker
from ray_memory_exporter.ray.titles import MainThread, call_in_title
from ray_memory_exporter.sources import bulletin
from ray_memory_exporter.sources.process_table import read_small
from ray_memory_exporter.sources.worker_memory import KeptOpen, anonymous, anonymous_of

_MOST_CHILDREN = 64
_TITLE_SECONDS = 1.0


class Child(NamedTuple):
    anonymous: int
    inherited: int  # of that, what it was forked with


class _Lazy:
    """A bulletin that is opened for each read, where too many are open already."""

    def __init__(self, path: str) -> None:
        self._path = path

    def raw(self, offset: int, size: int) -> bytes:
        opened = bulletin.open_bulletin(self._path, BULLETIN)
        return opened.raw(offset, size) if opened else b""


class FollowedWorker:
    def __init__(self, procfs: str, key: ProcessKey, raylet: int) -> None:
        self._procfs, self.key, self.raylet = procfs, key, raylet
        self.known: Worker | None = None  # what its logs said last
        self.size = 0  # without its children
        self.children: dict[int, Child] = {}
        self.moved_at = -math.inf
        self.is_alive = True
        self.is_stuck = False  # reading its title has hung
        self.sweeps_missed = 0
        self.next_search = -math.inf
        self.published: PublishedCalls | None = None
        self._titled = TitledCalls(0)
        self._statm: KeptOpen | None = None
        self._cmdline: KeptOpen | None = None
        self._total = self._total_at_move = 0
        self._titled_at = -math.inf
        self._main_thread = MainThread(partial(_of_main_thread, procfs, key[0]))

    @property
    def log(self) -> CallLog:
        """An agent that has published nothing may have lost its hook in Ray."""
        return self.published if self.published and self.published.has_calls else self._titled

    def start_sampling(self, size: int, children: dict[int, Child]) -> None:
        """The sizes are those from before it moved. Raises OSError if it has ended."""
        folder = f"{self._procfs}/{self.key[0]}"
        self._statm, self._cmdline = KeptOpen(f"{folder}/statm"), KeptOpen(f"{folder}/cmdline")
        self.size, self.children = size, {}
        for pid, child in children.items():
            self.adopt(pid, child)
        held = sum(child.anonymous - child.inherited for child in self.children.values())
        self._total = self._total_at_move = size + held
        self._titled.rest_at(self._total)
        if self.published:
            self.published.children = held

    def stop_sampling(self, now: float) -> None:
        self._statm = self._cmdline = None
        self._titled.see(now, None, self._total)

    def adopt(self, pid: int, child: Child) -> None:
        if len(self.children) < _MOST_CHILDREN:
            self.children.setdefault(pid, child)

    def find_agent(self, since: float, keep_open: bool) -> None:
        if path := bulletin.find(self._procfs, self.key[0], BULLETIN):
            opened = bulletin.open_bulletin(path, BULLETIN) if keep_open else _Lazy(path)
            if opened:
                self.published = PublishedCalls(opened, since)
                self.published.children = self._total - self.size

    def sample(self, now: float) -> int:
        """Returns by how much it and its children have grown since the last sample."""
        size = anonymous(self._statm.read(128)) if self._statm else None
        before = self._total
        if size is not None:
            self.size = size
            self._total = size + self._sample_children() if self.children else size
            if abs(self._total - self._total_at_move) >= MOVE:
                self.moved_at, self._total_at_move = now, self._total
        elif self._statm:
            self.is_alive = False
        if self.published:
            self.published.see(now, size, self._total - self.size)
        return self._total - before

    def _sample_children(self) -> int:
        held = 0
        for pid, child in list(self.children.items()):
            size = anonymous_of(self._procfs, pid)
            if size is None:
                del self.children[pid]
            elif size != child.anonymous:
                child = self.children[pid] = Child(size, min(size, child.inherited))
            held += size - child.inherited if size else 0
        return held

    def wants_title(self, now: float) -> bool:
        """While its size stands still, it matters little when one call gives way to the next."""
        is_due = self.moved_at == now or (
            bool(self._titled.running)
            and (self._titled_at == self.moved_at or now - self._titled_at >= _TITLE_SECONDS)
        )
        return is_due and self.log is self._titled and self.is_alive and not self.is_stuck

    def read_title(self, now: float) -> bytes:
        """It can wait for the process's memory lock."""
        cmdline = self._cmdline
        title = cmdline.read(256) if cmdline else b""
        self._main_thread.observe(title, now)
        return title

    def see_title(self, now: float, title: bytes) -> None:
        if title:  # A dying process has none.
            self._titled_at = now
            self._titled.see(now, call_in_title(title), self._total)

    def take_calls(self) -> list[Span]:
        """Those that have ended since it was last asked, and those that run."""
        spans = [*self.log.take_ended(), *self.log.running.values()]
        if self.log is self._titled and self.known and self.known.role == "actor":
            is_right = self._main_thread.runs_the_calls
            return [span for span in spans if span.is_first or (span.name[0] and is_right)]
        return spans


def _of_main_thread(procfs: str, pid: int, name: str) -> bytes:
    try:
        return read_small(f"{procfs}/{pid}/task/{pid}/{name}")
    except OSError:
        return b""
