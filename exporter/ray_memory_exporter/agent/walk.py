"""One pass over a process's objects that adds up their sizes by the path that leads to them.

It is plain Python with no long call, so the job gets the GIL back every few milliseconds.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Mapping
from sys import getrefcount
from types import FunctionType
from typing import TYPE_CHECKING, Any

from . import frames, sampling
from .holders import Holder, Holders
from .layouts import Layout

if TYPE_CHECKING:
    from .look import Look

_SMALL = 2048  # bytes. A smaller leaf is neither named nor remembered.
_FEW = 8  # elements, which are simply all visited
_SOME = 32  # elements, which may differ too much from each other to be sampled
_WIDTH = 1024  # the most elements that are picked evenly from one container
_PER_CONTAINER = 8_000  # objects
_PER_DESCENT = 60_000
_SHARED = 16  # references, from which on an object is no single element's own
_MOST_ATTRIBUTES = 256  # More are data, and their names are not reported.
_LONGEST_CACHE = 200_000  # entries that can be listed without a pause


class Walk:
    def __init__(self, look: Look, seen: Iterable[int]) -> None:
        self.holders = Holders()
        self.budget = 0  # objects
        self._look = look
        self._seen = set(seen)
        self._kept: list[object] = []  # made for this walk; a freed one's id would be used again
        # Each holds object, holder and weight in turn: tuples would set off the job's collector.
        self._queue: list[Any] = []
        self._wide: list[Any] = []

    def add(self, obj: object, holder: Holder, name: str = "", weight: float = 1) -> None:
        """Count an object for `holder`, or for its part `name`. It stands for `weight` objects."""
        self.budget -= 1
        layout = self._look.layouts.get(id(type(obj))) or self._look.learn(type(obj))
        if layout.is_dead_end:
            if issubclass(type(obj), type):
                self._look.meet_class(obj)  # type: ignore[arg-type]
            return
        try:
            size = layout.size(obj) + layout.header
        except Exception:
            return
        if layout.is_leaf and size < _SMALL:
            if getrefcount(obj) < _SHARED:
                holder.host += size * weight
                if self._look.wants_sites:
                    self._look.find_site(obj, holder, size * weight)
            return
        if id(obj) in self._seen:
            return
        self._seen.add(id(obj))
        # An instance with many references may have them all from its own parts, as a figure does.
        is_plain = layout.container or layout.buffer or not layout.header
        if weight > 1 and is_plain and (references := getrefcount(obj)) > _SHARED:
            weight = max(1, weight / references)
        if name and holder.levels_left:
            holder = self.holders.part(holder, name, layout, weight)
        holder.host += size * weight
        hidden = weight if layout.is_opaque else 0
        if layout.buffer:
            try:
                buffer = layout.buffer(obj)
            except Exception:  # a sparse tensor, say
                return
            if not buffer.address or -buffer.address not in self._seen:
                self._seen.add(-buffer.address)
                setattr(holder, buffer.place, getattr(holder, buffer.place) + buffer.size * weight)
                size += buffer.size
            if buffer.hides_more:
                hidden = weight
                self._kept += buffer.parts
                self._queue += (buffer.parts, holder, -weight)
            else:
                for part in buffer.parts:
                    self.add(part, holder, "", weight * buffer.stands_for)
        holder.opaque += hidden
        if self._look.wants_sites:
            self._look.find_site(obj, holder, size * weight, hidden)
        if layout.header:
            self._queue += (obj, holder, weight)

    def add_variables(
        self, variables: Mapping[Any, object], holder: Holder, weight: float = 1, mark: str = "."
    ) -> None:
        for name, value in variables.items():
            named = type(name) is str and name.isidentifier() and not name.endswith("__")
            self.add(value, holder, mark + name if named else "", weight)

    def descend(self, fan_out: int = 1, nesting: int = 0) -> None:
        """Open all that was added, breadth first, so that the shortest path gets each object.

        Wide containers come last: what their elements share with others is then already counted.
        """
        floor = max(0, self.budget - _PER_DESCENT)
        while self._queue and self.budget > floor:
            level, self._queue = iter(self._queue), []
            for obj, holder, weight in zip(level, level, level):
                if self.budget <= floor:
                    break
                try:
                    self._open(obj, holder, weight)
                except Exception:  # It changed meanwhile.
                    continue
            self._look.keep_limits()
        wide, self._wide, self._queue = self._wide, [], []
        for position in range(0, len(wide) if nesting < 32 else 0, 3):
            share = min(_PER_CONTAINER, 3 * self.budget // (len(wide) - position))
            if self.budget > 0:
                container, holder, weight = wide[position : position + 3]
                self._sample(container, holder, weight, share, fan_out, nesting)

    def _open(self, obj: Any, holder: Holder, weight: float) -> None:
        if weight < 0:  # the parts of a buffer, put off because they can form a long chain
            for part in obj:
                self.add(part, holder, "", -weight)
            return
        layout = self._look.layouts[id(type(obj))]
        if type(obj) is FunctionType:
            self._open_function(obj, holder, weight)
        elif layout.container:
            self._open_container(obj, layout.container, holder, weight)
            if layout.attributes or layout.slots:
                self._open_attributes(obj, layout, holder, weight)
        elif layout.frame_attribute and holder.levels_left:
            if (frame := getattr(obj, layout.frame_attribute)) is not None:
                self._look.meet_frame(frame)
                self.add_variables(frames.variables(frame), holder, weight, "().")
        elif holder.levels_left and not layout.is_sealed:
            named = self._open_attributes(obj, layout, holder, weight)
            if layout.has_hidden_parts or not layout.attributes:
                self._open_unnamed(obj, layout, holder, weight, named)
        else:
            self._open_unnamed(obj, layout, holder, weight, ())

    def _open_function(self, function: FunctionType, holder: Holder, weight: float) -> None:
        code, variables = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            for value in gc.get_referents(cell):  # none, if it is empty
                variables[name] = value
        if type(function.__defaults__) is tuple:
            arguments = code.co_varnames[: code.co_argcount]
            variables.update(zip(reversed(arguments), reversed(function.__defaults__)))
        if type(function.__kwdefaults__) is dict:
            variables.update(function.__kwdefaults__)
        self.add_variables(variables, holder, weight, "().")
        if self._look.meet_function(function):
            self.holders.mark_as_users(f"{holder.path}().{name}" for name in variables)
            self.add_variables(dict.copy(function.__dict__), holder, weight)

    def _open_attributes(self, obj: Any, layout: Layout, holder: Holder, weight: float) -> set[int]:
        """Returns the ids of what it found."""
        variables = {}
        for name, slot in layout.slots:
            try:
                variables[name] = slot.__get__(obj)
            except AttributeError:
                continue
        namespace = layout.attributes.__get__(obj) if layout.attributes else None
        if type(namespace) is dict and len(namespace) <= _MOST_ATTRIBUTES:
            variables.update(namespace)
            self._seen.add(id(namespace))
            holder.host += namespace.__sizeof__() * weight
        elif namespace is not None:
            self.add(namespace, holder, "", weight)
        self.add_variables(variables, holder, weight)
        return {id(namespace), *map(id, variables.values())}

    def _open_unnamed(
        self, obj: Any, layout: Layout, holder: Holder, weight: float, known: Iterable[int]
    ) -> None:
        if layout.is_cache:
            _, _, limit, entries = layout.cls.cache_info(obj)  # type: ignore[attr-defined]
            if limit is not None and entries > _LONGEST_CACHE:  # kept in a chain, not just a dict
                holder.entries += entries * weight
                return
        parts = gc.get_referents(obj)
        if len(parts) > _MOST_ATTRIBUTES:
            self._wide += (parts, holder, weight)
            return
        for part in parts:
            if id(part) not in known:
                self.add(part, holder, "", weight)

    def _open_container(self, container: Any, base: Any, holder: Holder, weight: float) -> None:
        length = base.__len__(container)
        if holder.layout is None or not holder.layout.is_sealed:
            holder.entries += length * weight
        if length > _FEW:
            self._wide += (container, holder, weight)
        elif length:
            for elements in sampling.as_sequences(container, base):
                for element in sampling.first(elements, _FEW):
                    self.add(element, holder, "[*]", weight)

    def _sample(
        self, container: Any, holder: Holder, weight: float, share: int, fan_out: int, nesting: int
    ) -> None:
        base = self._look.layouts[id(type(container))].container
        length = base.__len__(container)
        if length <= _SOME:
            width, share = _SOME, 5 * share
        else:
            holder.limit_levels()
            width = self._look.widths.get((holder.path, nesting), max(_FEW, _WIDTH // fan_out))
        fan_out *= max(1, min(width, length))
        for elements in sampling.as_sequences(container, base):
            floor, left = self.budget - share, float(length)
            if length > width and not nesting:
                for element in sampling.longest(elements):
                    self.add(element, holder, "[*]", weight)
                    self.descend(1, nesting + 1)
            for count, (element, stands_for) in enumerate(sampling.sample(elements, length, width)):
                is_last = count >= 2 and self.budget < floor
                self.add(element, holder, "[*]", weight * (left if is_last else stands_for))
                if self._queue:
                    self.descend(fan_out, nesting + 1)
                left -= stands_for
                if is_last:  # Its elements are heavy, so take fewer of them from now on.
                    if length > _SOME and left >= 1:
                        self._look.widths[holder.path, nesting] = max(
                            2, 1 << count.bit_length() >> 3
                        )
                    break
