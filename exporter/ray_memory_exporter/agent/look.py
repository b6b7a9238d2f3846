"""One asker's look into the process. Each request is a method, called with the GIL kept."""

from __future__ import annotations

import _tracemalloc
import contextlib
import gc
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

from . import buffers, calls, gil, gpu, heap, ray_worker, unpatched
from .holders import Holder, add_site, as_json
from .pace import UNASKED_MOST_DEBT, Pace
from .program import Program
from .roots import Roots
from .stores import Stores
from .survey import Survey
from .tracer import Tracer
from .trails import START, Trails
from .user_code import Line
from .walk import Limits, Walk

_PER_LIBRARY_VARIABLE = 80_000  # objects
_OBJECTS_PER_UNASKED_SECOND = 3000  # in each walk, so that a look has time for enough of them
_MOST_GLANCES, _PER_GLANCE = 6, 300  # holders, and the objects of each
_STORED_AT_ONCE = 32


class Look:
    """If nobody asked for it, `unasked_seconds` is its length, and it takes less from the job."""

    def __init__(self, unasked_seconds: float | None) -> None:
        self._is_asked, self._limits = unasked_seconds is None, Limits()
        if unasked_seconds is not None:
            most = round(min(self._limits.per_root, _OBJECTS_PER_UNASKED_SECOND * unasked_seconds))
            self._limits = Limits(most, most // 2, most // 12)
        self._tracer: Tracer | None = None
        self.pace = Pace(self._is_asked, self._keep_limits)
        self._program = Program()
        self._survey = Survey(self._program, min(_PER_LIBRARY_VARIABLE, self._limits.per_root))
        self._stores = Stores(self.pace.breathe)
        self._malloc = heap.MallocMeter()
        self._widths: dict[tuple[str, int], int] = {}
        self._stored_sizes: dict[bytes, int] = {}
        self._first_sizes: dict[str, tuple[float, float]] | None = None  # bytes and entries
        self._growing: list[Holder] = []  # by the last walk, fastest first
        self._trails = Trails()  # of that walk
        self._glances: list[Holder] = []  # since that walk

    def end(self) -> None:
        if self._tracer:
            self._tracer.stop()

    def _keep_limits(self) -> None:
        if self._tracer:
            self._tracer.keep_limits()

    # The requests.

    def measure(self) -> dict[str, Any]:
        began = time.thread_time()
        malloc = gil.released(self._malloc.read)
        self.pace.charge(time.thread_time() - began)  # The job's calls to `malloc` waited.
        return {
            **malloc,
            **gpu.usage(),
            "tracer": self._tracer.overhead if self._tracer else 0,
            "first_call": gil.released(calls.first_call),
            "was_cut": bool(self._tracer and self._tracer.was_cut),
            "collects": gil.is_collector_on() and gc.get_threshold()[0] > 0,
        }

    def survey(self) -> dict[str, Any]:
        """Size libraries' variables. The second time, tell which have grown, and keep them."""
        if not gil.CAN_BE_KEPT:
            return {"grown": {}}
        with self._walking({}) as (walk, roots):  # Both surveys then take the same samples.
            roots.walk_lasting()
            return {"grown": self._survey.run(walk, self._add_stored_sizes)}

    def walk(self) -> dict[str, Any]:
        if not gil.CAN_BE_KEPT:
            return {"holders": []}
        with self._walking(self._widths) as (walk, roots):
            walk.wants_sites = self._tracer is not None and _tracemalloc.is_tracing()
            roots.walk_lasting()
            for namespace, name in self._survey.suspects:
                walk.budget, root = (
                    self._survey.per_variable,
                    walk.holders.root(namespace.owner, False),
                )
                walk.attempt(
                    walk.add_variable, walk.trails.extend(START, namespace.find), name, root
                )
                walk.descend()
            roots.walk_threads()
            self._add_stored_sizes(walk)
            return {"holders": self._report(walk)}

    def stores(self) -> dict[str, Any]:
        """Returns the lines that add to each holder that grows, by the holder's name."""
        with self._untraced():
            names = {re.findall(r"\w+", holder.path)[-1] for holder in self._growing}
            codes = self._program.code.codes()
            lines = {name: self._describe(self._stores.lines(name, codes)) for name in names}
            return {"lines": {name: found for name, found in lines.items() if found}}

    def trace(self) -> dict[str, Any]:
        most_debt = None if self._is_asked else UNASKED_MOST_DEBT
        self._tracer = self._tracer or Tracer(self.pace, most_debt, self._glance)
        return {"is_ours": self._tracer.is_ours}

    def stop_tracing(self) -> dict[str, Any]:
        if self._tracer:
            gil.released(unpatched.sleep, self._tracer.seconds_until_stoppable)
        self.end()
        return {}

    def sites(self) -> dict[str, Any]:
        """The bytes that each line has made since tracing began, and that still live."""
        sites: dict[int, tuple[Line, ...]] = {}  # Equal stacks are one object.
        sizes: dict[tuple[Line, ...], float] = {}
        with self._untraced():
            if self._tracer is None or (live := self._tracer.live_bytes()) is None:
                return {}
            for stack, size in live:
                self.pace.breathe()
                if id(stack) not in sites:
                    sites[id(stack)] = self._program.code.site(stack)
                if site := sites[id(stack)]:
                    sizes[site] = sizes.get(site, 0) + size
            largest = sorted(sizes, key=lambda site: -sizes[site])[:100]
            return {"sites": [[self._describe(site), sizes[site]] for site in largest]}

    def _untraced(self) -> contextlib.AbstractContextManager[None]:
        return self._tracer.held() if self._tracer else contextlib.nullcontext()

    @contextlib.contextmanager
    def _walking(self, widths: dict[tuple[str, int], int]) -> Iterator[tuple[Walk, Roots]]:
        walk = Walk(self._program, self.pace, self._limits, widths)
        walk.ignore(self)
        with self._untraced(), buffers.without_tensor_hooks():
            try:
                yield walk, Roots(walk, self._program, self._limits.per_root)
            finally:
                walk.trails.let_go()

    def _add_stored_sizes(self, walk: Walk) -> None:
        """Counts the objects in Ray's store that the walk's ObjectRefs keep alive."""
        if not walk.stored:
            return
        walk.trails.let_go()
        sizes, stored, walk.stored = self._stored_sizes, walk.stored, []
        unknown = [each.object_id for each in stored if not sizes.get(each.object_id)]
        for start in range(0, len(unknown), _STORED_AT_ONCE):
            began = time.thread_time()
            with contextlib.suppress(Exception):  # Ray has shut down, say.
                ids = unknown[start : start + _STORED_AT_ONCE]
                sizes.update(gil.released(ray_worker.stored_bytes, ids))
            self.pace.charge(time.thread_time() - began)
            self.pace.rest()
        for object_id, holder, weight, site in stored:
            holder.store += (size := sizes.get(object_id, 0) * weight)
            if site:
                add_site(holder, site, size, 0)

    def _report(self, walk: Walk) -> list[dict[str, Any]]:
        glances, self._glances = self._glances, []
        for glance in glances:
            for site, amounts in (glance.sites or {}).items():
                add_site(walk.holders.get(glance.path) or Holder(), site, *amounts)
        notable = walk.holders.notable(walk.breathe)
        self._note_growth(notable)
        self._trails, answers = walk.trails, []
        for holder in notable:
            walk.breathe()
            answers.append(answer := as_json(holder))
            for site in answer["sites"]:
                site[0] = self._describe(site[0])
        return answers

    def _note_growth(self, holders: list[Holder]) -> None:
        sizes = {each.path: (each.total + 2048 * each.opaque, each.entries) for each in holders}
        first = self._first_sizes = sizes if self._first_sizes is None else self._first_sizes
        gains = {path: size - first.get(path, (0, 0))[0] for path, (size, _) in sizes.items()}
        explained = {each.parent.path for each in holders if each.parent and gains[each.path] > 0}
        self._growing = [
            each
            for each in sorted(holders, key=lambda each: -gains[each.path])
            if each.entries > first.get(each.path, (0, 0))[1]
            or (gains[each.path] > 0 and each.path not in explained)
        ]

    def _glance(self) -> None:
        """Looks up where growing holders' newest objects were made, before that is forgotten."""
        limits = Limits(_PER_GLANCE, _PER_GLANCE, _PER_GLANCE)
        holders = [each for each in self._growing if each.trail and not each.path.endswith("[*]")]
        with buffers.without_tensor_hooks():
            for holder in holders[:_MOST_GLANCES]:
                walk, glance = (
                    Walk(self._program, None, limits, {}, self._trails),
                    Holder(holder.path),
                )
                walk.budget, walk.wants_sites = _PER_GLANCE, True
                walk.attempt(walk.add_again, holder.trail, glance)
                walk.descend()
                walk.trails.let_go()
                self._glances.append(glance)

    def _describe(self, site: Sequence[Line]) -> list[tuple[str, int, str, str]]:
        return [self._program.code.describe(*line) for line in site]
