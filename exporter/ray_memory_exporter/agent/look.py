"""One asker's look into the process: where its walks start, and what they have learnt.

A walk starts from the actor, the user's modules and classes, and frames. Libraries hold far more
objects, so they are surveyed twice, and only their variables that changed are walked after that.
"""

from __future__ import annotations

import _tracemalloc
import contextlib
import gc
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType, FunctionType
from typing import Any

from . import buffers, frames, heap, ray_worker
from .holders import Holder, add_site
from .layouts import Layout, class_bases, class_module, class_name, class_namespace
from .stores import lines_that_add
from .tracer import Tracer, stack_that_made
from .user_code import Line, UserCode, function_name, modules
from .walk import Walk

Namespace = Mapping[str, Any]

_PER_ROOT_GROUP = 150_000  # objects
_PER_SURVEY = 1_500_000
_SURVEY_SECONDS = 3.0  # of CPU time
_PER_LIBRARY_VARIABLE = 80_000
_LEAST_CHANGE = 2048  # bytes
_MOST_SUSPECTS = 24
_LOOKUPS_PER_HOLDER = 300
# What these hold is better named by its frame.
_NOT_SURVEYED = ("threading", "asyncio", "concurrent", "builtins", __name__.partition(".")[0])
_NOT_VARIABLES = ("__builtins__", "__spec__", "__loader__", "__annotations__", "__ray_metadata__")


class Look:
    def __init__(self) -> None:
        actor = ray_worker.actor()
        self._code = UserCode("" if actor is None else class_module(type(actor)))
        self.layouts: dict[int, Layout] = {}
        self.widths: dict[tuple[str, int], int] = {}
        self.wants_sites = False
        self._tracer: Tracer | None = None
        self._namespaces: dict[int, tuple[str, Namespace]] = {}  # the user's
        self._classes: dict[int, type] = {}  # all that were met
        self._malloc = heap.MallocMeter()
        self._surveyed: dict[str, tuple[float, float]] | None = None
        self._last_surveyed = ""  # where the first survey's budget ran out, if it did
        self._holder_names: set[str] = set()
        self._suspects: list[tuple[str, Namespace, str]] = []
        self.learn(list)

    def end(self) -> None:
        if self._tracer:
            self._tracer.stop()

    def keep_limits(self) -> None:
        if self._tracer:
            self._tracer.keep_limits()

    # The requests.

    def measure(self) -> dict[str, Any]:
        return {
            **self._malloc.read(),
            **buffers.gpu_usage(),
            "tracer": self._tracer.overhead if self._tracer else 0,
            "collections": sum(generation["collections"] for generation in gc.get_stats()),
            "collects": gc.isenabled() and gc.get_threshold()[0] > 0,
        }

    def survey(self) -> dict[str, Any]:
        """Size every library's variables. The second time, tell which have grown, and keep them."""
        walk, before, left = self._new_walk(), self._surveyed, _PER_SURVEY
        deadline = time.thread_time() + _SURVEY_SECONDS * (1 if before is None else 2)
        sizes, changes, variables = {}, {}, {}
        widths, self.widths = self.widths, {}  # so that both surveys take the same samples
        with buffers.without_tensor_hooks():
            self._walk_users(walk)
            for owner, namespace, name, value in self._library_variables():
                walk.budget = granted = min(left, _PER_LIBRARY_VARIABLE)
                holder = Holder(path := f"{owner}.{name}")
                walk.add(value, holder)
                walk.descend()
                left -= granted - walk.budget
                # Entries and opaque objects count too, as they may be all that shows of a leak.
                weight = holder.total + 64 * holder.entries + _LEAST_CHANGE * holder.opaque
                if weight >= _LEAST_CHANGE:
                    sizes[path] = weight, holder.total
                    old_weight, old_size = (before or {}).get(path, (0, 0))
                    if before is not None and weight - old_weight >= _LEAST_CHANGE:
                        changes[path] = weight - old_weight, holder.total - old_size
                        variables[path] = owner, namespace, name
                if left <= 0 or time.thread_time() > deadline or path == self._last_surveyed:
                    self._last_surveyed = path
                    break
        largest = sorted(changes, key=changes.__getitem__, reverse=True)[:_MOST_SUSPECTS]
        self._suspects = [variable for path, variable in variables.items() if path in largest]
        self._surveyed, self.widths = sizes, widths
        return {"grown": {path: round(changes[path][1]) for path in largest}}

    def walk(self) -> dict[str, Any]:
        with self._untraced(), buffers.without_tensor_hooks():
            walk = self._new_walk()
            self.wants_sites = self._tracer is not None and _tracemalloc.is_tracing()
            self._walk_users(walk)
            for owner, namespace, name in self._suspects:
                walk.budget = _PER_LIBRARY_VARIABLE
                walk.add(namespace.get(name), walk.holders.root(owner, False), f".{name}")
                walk.descend()
            # Last, because frames come and go, and would take objects from lasting paths.
            self._walk_frames(walk, [(frame, 1) for frame in frames.thread_frames()])
            self.wants_sites = False
            holders = walk.holders.report()
            for holder in holders:
                for site in holder["sites"]:
                    site[0] = self._describe(site[0])
            paths = (holder["path"] for holder in holders if holder["entries"])
            self._holder_names = {re.findall(r"\w+", path)[-1] for path in paths}
        return {"holders": holders}

    def stores(self) -> dict[str, Any]:
        """By the name of each container in the last walk, the lines that add to it."""
        codes = self._code.codes()
        lines = {name: lines_that_add(name, codes) for name in self._holder_names}
        return {"lines": {name: self._describe(found) for name, found in lines.items() if found}}

    def trace(self) -> dict[str, Any]:
        self._tracer = self._tracer or Tracer()
        return {"is_ours": self._tracer.is_ours}

    def stop_tracing(self) -> dict[str, Any]:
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
                if id(stack) not in sites:
                    sites[id(stack)] = self._code.site(stack)
                if site := sites[id(stack)]:
                    sizes[site] = sizes.get(site, 0) + size
            largest = sorted(sizes, key=lambda site: -sizes[site])[:100]
            return {"sites": [[self._describe(site), sizes[site]] for site in largest]}

    def _untraced(self) -> contextlib.AbstractContextManager[None]:
        return self._tracer.held() if self._tracer else contextlib.nullcontext()

    # What a walk tells of the objects on its way.

    def learn(self, cls: type) -> Layout:
        layout = self.layouts[id(cls)] = Layout(cls, self._code.has_module(class_module(cls)))
        self.meet_class(cls)
        return layout

    def meet_class(self, cls: type) -> None:
        if id(cls) not in self._classes:
            for base in reversed(class_bases(cls)):
                self._classes.setdefault(id(base), base)
                if self._code.has_module(class_module(base)):
                    self._namespaces.setdefault(id(base), (class_name(base), class_namespace(base)))

    def meet_function(self, function: FunctionType) -> bool:
        """Whether it is the user's. One that Ray sent by value has globals of its own."""
        if not self._code.has_file(function.__code__.co_filename):
            return False
        self._code.remember(function.__code__)
        self._meet_globals(function.__globals__)
        return True

    def meet_frame(self, frame: FrameType) -> bool:
        if not self._code.has_file(frame.f_code.co_filename):
            return False
        self._code.remember(frame.f_code)
        self._meet_globals(frame.f_globals)
        return True

    def find_site(self, obj: object, holder: Holder, size: float, opaque: float = 0) -> None:
        is_worth_it = holder.lookups < _LOOKUPS_PER_HOLDER or size >= 4096 or opaque
        if is_worth_it and (stack := stack_that_made(obj)):
            holder.lookups += 1
            if site := self._code.site(stack):
                add_site(holder, site, size, opaque)

    def _meet_globals(self, namespace: Namespace) -> None:
        if type(namespace) is dict and type(name := namespace.get("__name__")) is str:
            self._namespaces.setdefault(id(namespace), (name, namespace))

    def _describe(self, site: Sequence[Line]) -> list[tuple[str, int, str, str]]:
        return [self._code.describe(*line) for line in site]

    def _new_walk(self) -> Walk:
        everywhere = modules().values()
        for namespace in everywhere:
            if self._code.has_file(namespace.get("__file__")):
                self._meet_globals(namespace)
        return Walk(self, [id(self), *map(id, everywhere), *self._namespaces])

    def _walk_users(self, walk: Walk) -> None:
        walk.budget = _PER_ROOT_GROUP
        if (actor := ray_worker.actor()) is not None:
            layout = self.learn(type(actor))
            root = walk.holders.root("self", layout.is_users)
            root.layout = layout
            walk.add(actor, root)
            walk.descend()
        walk.budget, done = _PER_ROOT_GROUP, 0
        while done < len(self._namespaces):  # Walking them finds more of them.
            batch = list(self._namespaces.values())[done:]
            done += len(batch)
            for owner, namespace in batch:
                variables = namespace.copy()  # type: ignore[attr-defined]
                for name in _NOT_VARIABLES:
                    variables.pop(name, None)
                walk.add_variables(variables, walk.holders.root(owner, True))
            walk.descend()
        self._walk_frames(walk, frames.task_frames())

    def _walk_frames(self, walk: Walk, found: list[tuple[FrameType, float]]) -> None:
        walk.budget = _PER_ROOT_GROUP
        # The user's frames first. A library's may hold their data too, as a queue's reader does.
        for frame, weight in sorted(found, key=lambda each: not self.meet_frame(each[0])):
            is_users = self._code.has_file(frame.f_code.co_filename)
            root = walk.holders.root(f"{function_name(frame.f_code)}()", is_users)
            walk.add_variables(frames.variables(frame), root, weight)
        walk.descend()

    def _library_variables(self) -> Iterator[tuple[str, Namespace, str, object]]:
        for module, namespace in modules().items():
            is_skipped = module.partition(".")[0] in _NOT_SURVEYED or "tracemalloc" in module
            if not is_skipped and id(namespace) not in self._namespaces:
                yield from self._variables(module, namespace)
        for cls in list(self._classes.values()):
            module = class_module(cls)
            if id(cls) not in self._namespaces and module.partition(".")[0] not in _NOT_SURVEYED:
                yield from self._variables(f"{module}.{class_name(cls)}", class_namespace(cls))

    def _variables(
        self, owner: str, namespace: Namespace
    ) -> Iterator[tuple[str, Namespace, str, object]]:
        """Those that could hold much. Most are plain functions, classes and constants."""
        for name, value in namespace.copy().items():  # type: ignore[attr-defined]
            cls = type(value)
            if cls is FunctionType:
                if value.__closure__ is None:
                    continue
            elif cls is str or cls is int or cls is property:
                continue
            elif (self.layouts.get(id(cls)) or self.learn(cls)).is_dead_end:
                if issubclass(cls, type):
                    self.meet_class(value)
                continue
            if type(name) is str and not name.startswith("__"):
                yield owner, namespace, name, value
