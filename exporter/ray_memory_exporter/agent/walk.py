"""One pass over a process's objects that adds up their sizes by the path that leads to them.

It works in slices of a few milliseconds, in which it keeps the GIL. The job runs only in
`breathe`, and then the walk must hold none of its objects. So a method that breathes deals only in
trails, and a method that handles objects never breathes.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from sys import getrefcount
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from . import sampling
from .holders import Holder, Holders, add_site
from .internals import existing_dict, frame_variables
from .layouts import Layout
from .pace import Pace
from .program import Program
from .tracer import stack_that_made
from .trails import Step, Trails, link_to
from .user_code import Line

_SMALL = 2048  # bytes. A smaller leaf is neither named nor remembered.
_FEW = 8  # elements, which are simply all visited
_SOME = 32  # elements, which may differ too much from each other to be sampled
_WIDTH = 1024  # the most elements that are picked evenly from one container
_WIDE_PER_HOLDER = 128  # containers at one path, beyond which they are themselves sampled
_MOST_ATTRIBUTES = 256  # More are data, and their names are not reported.
_SHARED = 17  # references, from which on an object is no single element's own
_LONGEST_CACHE = 200_000  # entries that can be listed without a pause
_LOOKUPS_PER_HOLDER = 300
_PER_INLINE_ATTRIBUTE = 16  # bytes, with their share of the header and of spare room
_DICTS_STEPS = sampling.values, sampling.keys  # Other containers have only the first.
_FUNCTIONS_GLOBALS = vars(FunctionType)["__globals__"].__get__
_FRAMES_GLOBALS = vars(FrameType)["f_globals"].__get__


class Limits(NamedTuple):
    """The most objects that are visited."""

    per_root: int = 150_000  # for each kind of root
    per_descent: int = 60_000
    per_container: int = 8_000


class Stored(NamedTuple):
    """An ObjectRef that was met. Its object's size cannot be asked with the GIL kept."""

    object_id: bytes
    holder: Holder
    weight: float
    site: tuple[Line, ...]


class Walk:
    """With no `pace`, it is all one slice. `widths` is shared by walks that are to sample alike."""

    def __init__(
        self,
        program: Program,
        pace: Pace | None,
        limits: Limits,
        widths: dict[tuple[str, int], int],
        trails: Trails | None = None,
    ) -> None:
        self.holders, self.trails = Holders(), trails or Trails()
        self.budget = 0  # objects
        self.wants_sites = False
        self.stored: list[Stored] = []
        self.found_globals: list[tuple[str, int]] = []  # of no module, by their names and trails
        self._program, self._pace, self._limits, self._widths = program, pace, limits, widths
        self._seen: set[int] = set()
        self._attributes, self._namespace = program.attributes, program.namespace
        self._buffer_parts, self._frame = program.buffer_parts, program.frame
        # Each holds trail, holder and weight in turn.
        self._queue: list[Any] = []
        self._wide: list[Any] = []

    # These breathe.

    def breathe(self) -> None:
        # A slice that took long to find its place works for as long again, so it gets somewhere.
        if self._pace and self._pace.is_due(2 * self.trails.seconds_finding):
            self.trails.let_go()
            self._pace.rest()

    def descend(self, fan_out: int = 1, nesting: int = 0) -> None:
        """Open all that was added, breadth first, so that the shortest path gets each object.

        Wide containers come last: what their elements share with others is then already counted.
        """
        floor = max(0, self.budget - self._limits.per_descent)
        while self._queue and self.budget > floor:
            level, self._queue = iter(self._queue), []
            for trail, holder, weight in zip(level, level, level):
                if self.budget <= floor:
                    break
                self.attempt(self._open, trail, holder, weight)
        wide, self._wide, self._queue = self._wide, [], []
        met: dict[Holder, int] = {}
        for position in range(0, len(wide) if nesting < 32 else 0, 3):
            share = min(self._limits.per_container, 3 * self.budget // (len(wide) - position))
            trail, holder, weight = wide[position : position + 3]
            # Where every link of a chain has one, ever fewer of them stand for the rest.
            earlier = met[holder] = met.get(holder, -1) + 1
            stride = 1 << (earlier // _WIDE_PER_HOLDER).bit_length()
            if self.budget > 0 and earlier % stride == 0:
                self._sample(trail, holder, weight * stride, share, fan_out, nesting)

    def attempt(self, work: Callable[..., Any], trail: int, *arguments: object) -> Any:
        """Calls `work` with the object at a trail's end. None if the job has changed or removed it.

        What it returns must be none of the job's objects.
        """
        self.breathe()
        try:
            return work(self.trails.find(trail), trail, *arguments)
        except Exception:
            return None

    def _sample(
        self, trail: int, holder: Holder, weight: float, share: int, fan_out: int, nesting: int
    ) -> None:
        length, steps = self.attempt(self._measure_container, trail) or (0, ())
        if length <= _SOME:
            width, share = _SOME, 5 * share
        else:
            holder.limit_levels()
            width = self._widths.get((holder.path, nesting), max(_FEW, _WIDTH // fan_out))
        fan_out *= max(1, min(width, length))
        for step in steps:
            elements = self.trails.extend(trail, step)
            at_hand = self.attempt(_count, elements) or 0
            floor, left = self.budget - share, float(length)
            if length > width and not nesting and self._pace:
                for index in self.attempt(_longest, elements) or ():
                    self.attempt(self._add_element, elements, index, holder, weight)
                    self.descend(1, nesting + 1)
            for count, (index, stands_for) in enumerate(sampling.sample(at_hand, length, width)):
                is_last = count >= 2 and self.budget < floor
                its_weight = weight * (left if is_last else stands_for)
                self.attempt(self._add_element, elements, index, holder, its_weight)
                if self._queue:
                    self.descend(fan_out, nesting + 1)
                left -= stands_for
                if is_last:  # Its elements are heavy, so take fewer of them from now on.
                    if length > _SOME and left >= 1:
                        self._widths[holder.path, nesting] = max(2, 1 << count.bit_length() >> 3)
                    break

    # These handle objects.

    def add(
        self, obj: Any, parent: int, step: Step, holder: Holder, name: str = "", weight: float = 1
    ) -> None:
        """Count an object for `holder`, or for its part `name`. It stands for `weight` objects."""
        self.budget -= 1
        layout = self._program.layout(type(obj))
        if layout.is_dead_end:
            if issubclass(type(obj), type):
                self._program.meet_class(obj)
            return
        size = layout.size(obj) + layout.header
        if layout.is_leaf and size < _SMALL:
            if getrefcount(obj) < _SHARED:
                holder.host += size * weight
                if self.wants_sites:
                    self._find_site(obj, holder, size * weight)
            return
        if not layout.is_made_on_demand:
            if id(obj) in self._seen or id(obj) in self._program.module_ids:
                return
            self._seen.add(id(obj))
        # An instance with many references may have them all from its own parts, as a figure does.
        is_plain = layout.container or layout.buffer or not layout.header
        if weight > 1 and is_plain and (references := getrefcount(obj)) > _SHARED:
            weight = max(1, weight / references)
        if name and holder.levels_left:
            holder = self.holders.part(holder, name, layout, weight)
        trail = self.trails.to(obj, parent, step)
        holder.trail = holder.trail or trail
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
            elif layout.is_made_on_demand:
                holder.host -= size * weight
                return
            if buffer.stored_id:
                site = self._site(obj) if self.wants_sites else ()
                self.stored.append(Stored(buffer.stored_id, holder, weight, site))
            parts = self.trails.to(buffer.parts, trail, self._buffer_parts) if buffer.parts else 0
            if buffer.hides_more:
                hidden = weight
                self._queue += (parts, holder, -weight) if parts else ()
            else:
                for index, part in enumerate(buffer.parts):
                    self.add(part, parts, index, holder, "", weight * buffer.stands_for)
        holder.opaque += hidden
        if self.wants_sites:
            self._find_site(obj, holder, size * weight, hidden)
        if layout.header:
            self._queue += (trail, holder, weight)

    def add_again(self, obj: object, trail: int, holder: Holder) -> None:
        """As `add`, for the object at the end of an earlier walk's trail."""
        self.add(obj, trail, _itself, holder)

    def ignore(self, obj: object) -> None:
        self._seen.add(id(obj))

    def add_variable(
        self, variables: Mapping[str, object], trail: int, name: str, holder: Holder,
        weight: float = 1, mark: str = ".",
    ) -> None:  # fmt: skip
        self.add(variables[name], trail, name, holder, _shown(name, mark), weight)

    def add_frame(
        self, frame: FrameType, trail: int, holder: Holder, weight: float, mark: str
    ) -> None:
        if self._program.code.has_file(frame.f_code.co_filename):
            self._program.code.remember(frame.f_code)
            self._meet_globals(frame.f_globals, trail, _FRAMES_GLOBALS)
        self._add_variables(frame_variables(frame), trail, frame_variables, holder, weight, mark)

    def meet_function(self, function: FunctionType, trail: int) -> bool:
        """Whether it is the user's. One that Ray sent by value has globals of its own."""
        if not self._program.code.has_file(function.__code__.co_filename):
            return False
        self._program.code.remember(function.__code__)
        self._meet_globals(function.__globals__, trail, _FUNCTIONS_GLOBALS)
        return True

    def _meet_globals(self, variables: dict[str, Any], parent: int, step: Step) -> None:
        is_new = id(variables) not in self._seen and id(variables) not in self._program.module_ids
        if is_new and type(variables) is dict and type(name := variables.get("__name__")) is str:
            self._seen.add(id(variables))
            self.found_globals.append((name, self.trails.to(variables, parent, step)))

    def _add_variables(
        self, variables: dict[Any, object], parent: int, step: Step, holder: Holder,
        weight: float, mark: str = ".",
    ) -> None:  # fmt: skip
        if variables:
            trail = self.trails.to(variables, parent, step)
            for name in variables:
                if type(name) is str:
                    self.add_variable(variables, trail, name, holder, weight, mark)

    def _add_element(
        self, elements: Any, trail: int, index: int, holder: Holder, weight: float
    ) -> None:
        self.add(sampling.element(elements, index), trail, index, holder, "[*]", weight)

    def _site(self, obj: object) -> tuple[Line, ...]:
        stack = stack_that_made(obj)
        return self._program.code.site(stack) if stack else ()

    def _find_site(self, obj: object, holder: Holder, size: float, opaque: float = 0) -> None:
        is_worth_it = holder.lookups < _LOOKUPS_PER_HOLDER or size >= 4096 or opaque
        if is_worth_it and (stack := stack_that_made(obj)):
            holder.lookups += 1
            if site := self._program.code.site(stack):
                add_site(holder, site, size, opaque)

    def _open(self, obj: Any, trail: int, holder: Holder, weight: float) -> None:
        if weight < 0:  # the parts of a buffer, put off because they can form a long chain
            for index, part in enumerate(obj):
                self.add(part, trail, index, holder, "", -weight)
            return
        layout = self._program.layout(type(obj))
        if layout.is_dead_end:  # It has been replaced since it was added.
            return
        if layout.is_function:
            self._open_function(obj, trail, holder, weight)
        elif layout.container:
            self._open_container(obj, trail, holder, weight)
            if layout.has_attributes:
                self._open_attributes(obj, trail, layout, holder, weight)
        elif layout.frame_attribute and holder.levels_left:
            if (frame := self._frame(obj)) is not None:
                self.add_frame(
                    frame, self.trails.to(frame, trail, self._frame), holder, weight, "()."
                )
        elif holder.levels_left and not layout.is_sealed:
            named = self._open_attributes(obj, trail, layout, holder, weight)
            self._open_unnamed(obj, trail, layout, holder, weight, named)
        else:
            self._open_unnamed(obj, trail, layout, holder, weight, set())

    def _open_function(self, function: Any, trail: int, holder: Holder, weight: float) -> None:
        variables = _function_variables(function)
        self._add_variables(variables, trail, _function_variables, holder, weight, "().")
        if self.meet_function(function, trail):
            self.holders.mark_as_users(f"{holder.path}().{name}" for name in variables)
            self._add_variables(self._namespace(function), trail, self._namespace, holder, weight)

    def _open_attributes(
        self, obj: Any, trail: int, layout: Layout, holder: Holder, weight: float
    ) -> set[int]:
        """Returns the ids of what it found."""
        variables = layout.attributes(obj)
        namespace = existing_dict(obj, layout.dict_offset)
        is_small = type(namespace) is dict and len(namespace) <= _MOST_ATTRIBUTES
        if not layout.container:
            for name, value in (*variables.items(), *(namespace.items() if is_small else ())):
                if type(value) is type(obj) and type(name) is str:
                    self.add(value, trail, link_to(value), holder, _shown(name), weight)
        self._add_variables(variables, trail, self._attributes, holder, weight)
        found = {id(namespace), id(type(obj)), *map(id, variables.values())}
        if is_small:
            self._seen.add(id(namespace))
            holder.host += namespace.__sizeof__() * weight
            self._add_variables(namespace, trail, self._namespace, holder, weight)
            found.update(map(id, namespace.values()))
        elif namespace is not None:
            self.add(namespace, trail, self._namespace, holder, "", weight)
        else:
            holder.host += _PER_INLINE_ATTRIBUTE * len(variables) * weight
        return found

    def _open_unnamed(
        self, obj: Any, trail: int, layout: Layout, holder: Holder, weight: float, known: set[int]
    ) -> None:
        if layout.is_cache:
            _, _, limit, entries = type(obj).cache_info(obj)
            if limit is not None and entries > _LONGEST_CACHE:  # kept in a chain, not just a dict
                holder.entries += entries * weight
                return
        parts = gc.get_referents(obj)
        if len(parts) > _MOST_ATTRIBUTES:
            self._wide += (self.trails.to(parts, trail, gc.get_referents), holder, weight)
        elif not known.issuperset(map(id, parts)):
            trail = self.trails.to(parts, trail, gc.get_referents)
            for index, part in enumerate(parts):
                if id(part) not in known:
                    self.add(part, trail, index, holder, "", weight)

    def _measure_container(self, container: Any, _: int) -> tuple[int, tuple[Step, ...]]:
        """Its length, and the steps to the sequences of its elements."""
        base = self._program.layout(type(container)).container
        return base.__len__(container), _DICTS_STEPS if base is dict else _DICTS_STEPS[:1]

    def _open_container(self, container: Any, trail: int, holder: Holder, weight: float) -> None:
        length, steps = self._measure_container(container, trail)
        if holder.layout is None or not holder.layout.is_sealed:
            holder.entries += length * weight
        if length > _FEW:
            self._wide += (trail, holder, weight)
        elif length:
            for step in steps:
                elements = step(container)  # type: ignore[operator]
                its_trail = self.trails.to(elements, trail, step)
                for index, element in enumerate(sampling.first(elements, _FEW)):
                    self.add(element, its_trail, index, holder, "[*]", weight)


def _shown(name: str, mark: str = ".") -> str:
    return mark + name if name.isidentifier() and not name.endswith("__") else ""


def _itself(obj: object) -> object:
    return obj


def _count(elements: Any, _: int) -> int:
    return sampling.count(elements)


def _longest(elements: Any, _: int) -> list[int]:
    return sampling.longest(elements)


def _function_variables(function: Any) -> dict[str, Any]:
    """Its closure and its default arguments."""
    if type(function) is not FunctionType:
        return {}
    code, variables = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        for value in gc.get_referents(cell):  # none, if it is empty
            variables[name] = value
    if type(function.__defaults__) is tuple:
        arguments = code.co_varnames[: code.co_argcount]
        variables.update(zip(reversed(arguments), reversed(function.__defaults__)))
    if type(function.__kwdefaults__) is dict:
        variables.update(function.__kwdefaults__)
    return variables
