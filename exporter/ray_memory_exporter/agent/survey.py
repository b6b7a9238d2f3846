"""Finds the variables of libraries that grow.

Libraries hold far more objects than the user's code does. So they are sized only twice, and only
the variables that grew in between are walked after that.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from .holders import Holder
from .pace import OutOfTime
from .program import Namespace, Program, of_class, of_module
from .trails import START
from .walk import Walk

_PER_SURVEY = 1_500_000  # objects
_SECONDS = 3.0  # of CPU time
_LEAST_CHANGE = 2048  # bytes
_MOST_SUSPECTS = 24
# What these hold is better named by its frame.
_NOT_SURVEYED = ("threading", "asyncio", "concurrent", "builtins", __name__.partition(".")[0])


class Survey:
    def __init__(self, program: Program, per_variable: int) -> None:
        self._program, self.per_variable = program, per_variable
        self._before: dict[str, tuple[float, float]] | None = None
        self._covered: set[str] | None = None  # the owners, if the first survey did not reach all
        self._order: list[str] = []
        self.suspects: list[tuple[Namespace, str]] = []

    def run(self, walk: Walk, add_stored_sizes: Callable[[Walk], None]) -> dict[str, int]:
        """The second time, returns the bytes that each suspect has gained."""
        before, left = self._before, _PER_SURVEY
        deadline = time.thread_time() + _SECONDS * (1 if before is None else 2)
        sizes, changes, variables, covered = {}, {}, {}, set()
        try:
            for namespace in self._namespaces():
                if left <= 0 or time.thread_time() > deadline:
                    raise OutOfTime
                trail = walk.trails.extend(START, namespace.find)
                for name in walk.attempt(self._promising_names, trail) or ():
                    walk.budget = granted = min(left, self.per_variable)
                    holder = Holder(path := f"{namespace.owner}.{name}")
                    walk.attempt(walk.add_variable, trail, name, holder)
                    walk.descend()
                    add_stored_sizes(walk)
                    left -= granted - walk.budget
                    # Entries and opaque objects count too, as they may be all that shows of a leak.
                    weight = holder.total + 64 * holder.entries + _LEAST_CHANGE * holder.opaque
                    if weight >= _LEAST_CHANGE:
                        sizes[path] = weight, holder.total
                        old_weight, old_size = (before or {}).get(path, (0, 0))
                        if before is not None and weight - old_weight >= _LEAST_CHANGE:
                            changes[path] = weight - old_weight, holder.total - old_size
                            variables[path] = namespace, name
                covered.add(namespace.owner)
        except OutOfTime:
            self._covered = covered
        largest = sorted(changes, key=changes.__getitem__, reverse=True)[:_MOST_SUSPECTS]
        self.suspects = [variable for path, variable in variables.items() if path in largest]
        self._before = sizes
        return {path: round(changes[path][1]) for path in largest}

    def _namespaces(self) -> Iterator[Namespace]:
        classes, done = self._program.library_classes, 0
        waiting: dict[str, list[Namespace]] = defaultdict(list)
        for package, modules in self._packages():
            yield from map(of_module, filter(self._is_wanted, modules))
            # Only now, since the modules' variables lead to the classes.
            for reference, name in classes[done:]:
                if self._is_wanted(name):
                    waiting[name.partition(".")[0]].append(of_class(reference, name))
            done = len(classes)
            yield from waiting.pop(package, ())
        for late in waiting.values():
            yield from late

    def _packages(self) -> list[tuple[str, list[str]]]:
        """With their modules. Time may run out, so those that the user's code names come first.

        The order stays that of the first survey, as an object counts for the first path to it.
        """
        modules: dict[str, list[str]] = defaultdict(list)
        for name in self._program.library_modules:
            modules[name.partition(".")[0]].append(name)
        named = self._program.named_packages()
        new = [package for package in modules if package not in self._order]
        self._order += sorted(new, key=lambda p: (p not in named or p == "ray", len(modules[p])))
        return [(package, modules[package]) for package in self._order]

    def _is_wanted(self, owner: str) -> bool:
        if self._covered is not None:
            return owner in self._covered
        return owner.partition(".")[0] not in _NOT_SURVEYED and "tracemalloc" not in owner

    def _promising_names(self, variables: Any, _: int) -> list[str]:
        """Returns the variables that could hold much, unlike plain functions and constants."""
        names = []
        for name, value in variables.items():
            cls = type(value)
            if cls is FunctionType:
                if value.__closure__ is None:
                    continue
            elif cls is str or cls is int or cls is property:
                continue
            elif self._program.layout(cls).is_dead_end:
                if issubclass(cls, type):
                    self._program.meet_class(value)
                continue
            if type(name) is str and not name.startswith("__"):
                names.append(name)
        return names
