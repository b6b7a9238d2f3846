"""What a look has learnt of the program: its classes, its modules, and which code is the user's.

It holds names, numbers and weak references, so it keeps nothing of the job's alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from . import ray_worker
from .internals import existing_dict
from .layouts import Layout, class_bases, class_module, class_name, class_namespace
from .user_code import UserCode, module_names, module_variables


class Namespace(NamedTuple):
    """The variables of a module or a class."""

    owner: str
    find: Callable[[Any], Any]  # the first step of a trail


def of_module(name: str, owner: str = "") -> Namespace:
    return Namespace(owner or name, partial(_of_module, name))


def _of_module(name: str, _: object) -> Any:
    return module_variables(name)


def of_class(reference: weakref.ref[type], owner: str) -> Namespace:
    return Namespace(owner, partial(_of_class, reference))


def _of_class(reference: weakref.ref[type], _: object) -> Any:
    return {} if (cls := reference()) is None else class_namespace(cls)


class Program:
    def __init__(self) -> None:
        self.code = UserCode(_actors_module(), _main_files())
        self.users_namespaces: list[Namespace] = []
        self.library_modules: list[str] = []
        self.library_classes: list[tuple[weakref.ref[type], str]] = []  # with their full names
        self.module_ids: set[int] = set()  # of each one's variables
        self._modules: set[str] = set()
        self._imported: set[str] = set()
        self._layouts: dict[int, Layout] = {}
        self._classes: dict[int, weakref.ref[type]] = {}

    def layout(self, cls: type) -> Layout:
        layout = self._layouts.get(id(cls))
        if layout is None or layout.cls() is not cls:
            layout = self._layouts[id(cls)] = Layout(cls, self.code.has_module(class_module(cls)))
            self.meet_class(cls)
        return layout

    def meet_class(self, cls: type) -> None:
        if self._has_met(cls):
            return
        for base in reversed(class_bases(cls)):
            if not self._has_met(base):
                reference = self._classes[id(base)] = weakref.ref(base)
                if self.code.has_module(module := class_module(base)):
                    self.users_namespaces.append(of_class(reference, class_name(base)))
                else:
                    self.library_classes.append((reference, f"{module}.{class_name(base)}"))

    def _has_met(self, cls: type) -> bool:
        return id(cls) in self._classes and self._classes[id(cls)]() is cls

    def meet_modules(self, breathe: Callable[[], None]) -> None:
        for name in [name for name in module_names() if name not in self._modules]:
            self._meet_module(name)
            breathe()

    def _meet_module(self, name: str) -> None:
        self._modules.add(name)
        variables = module_variables(name)
        if variables and id(variables) not in self.module_ids:
            self.module_ids.add(id(variables))
            owner = variables.get("__name__")
            file = variables.get("__file__")
            is_notebook = name == "__main__" and file is None
            if type(owner) is str and (is_notebook or self.code.has_file(file)):
                self.users_namespaces.append(of_module(name, owner))
            else:
                self.library_modules.append(name)

    def named_packages(self) -> set[str]:
        """The packages that the user's code mentions, or whose things it has imported."""
        names = {name for code in self.code.codes() for name in code.co_names}
        return self._imported | {name.partition(".")[0] for name in names}

    def note_import(self, value: Any) -> None:
        """Notes the package from which the value of one of the user's globals comes."""
        if (cls := type(value)) is ModuleType:
            name = vars(value).get("__name__")
        elif cls is FunctionType:
            name = value.__module__
        else:
            name = class_module(value if issubclass(cls, type) else cls)
        if type(name) is str:
            self._imported.add(name.partition(".")[0])

    # Steps of trails. Each looks the layout up anew, as the object may since have been replaced.

    def attributes(self, obj: object) -> dict[str, Any]:
        return self.layout(type(obj)).attributes(obj)

    def namespace(self, obj: object) -> Any:
        return existing_dict(obj, self.layout(type(obj)).dict_offset)

    def buffer_parts(self, obj: object) -> Any:
        read = self.layout(type(obj)).buffer
        return read(obj).parts if read else ()

    def frame(self, generator: object) -> Any:
        name = self.layout(type(generator)).frame_attribute
        return getattr(generator, name) if name else None


def _main_files() -> set[str]:
    """Returns the file of `__main__` and, in a worker, that of the driver whose code Ray sent."""
    bases = class_bases(type(ray_worker.actor()))
    methods = (each for base in bases for each in class_namespace(base).values())
    files = [
        each.__code__.co_filename
        for each in (*methods, *ray_worker.functions())
        if type(each) is FunctionType and each.__globals__.get("__name__") == "__main__"
    ]
    return {
        each for each in (*files, module_variables("__main__").get("__file__")) if type(each) is str
    }


def _actors_module() -> str:
    actor = ray_worker.actor()
    return "" if actor is None else class_module(type(actor))
