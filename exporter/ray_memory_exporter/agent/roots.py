"""Where a walk starts: the actor, the user's modules and classes, and frames.

As in walk.py, a function that breathes deals only in trails.
"""

from __future__ import annotations

from types import FrameType, FunctionType
from typing import Any

from . import frames, ray_worker, sampling
from .holders import Holder
from .program import Program, of_module
from .trails import START
from .user_code import function_name
from .walk import Walk

_NOT_VARIABLES = ("__builtins__", "__spec__", "__loader__", "__annotations__", "__ray_metadata__")
_MOST_TASKS = 2000
# Ray Data keeps the user's callable here, and not in the actor. A short survey may not get so far.
_DATA_MODULE, _DATA_VARIABLE = "ray.data", "_map_actor_context"


class Roots:
    def __init__(self, walk: Walk, program: Program, budget: int) -> None:
        self._walk, self._trails, self._program, self._budget = walk, walk.trails, program, budget
        self._namespaces_done = self._globals_done = 0

    def walk_lasting(self) -> None:
        """Walks every root but the threads' frames.

        Frames come and go, so an object should count for a lasting path if it has one.
        """
        walk, trails = self._walk, self._trails
        self._program.meet_modules(walk.breathe)
        walk.budget = self._budget
        walk.attempt(self._add_actor, trails.extend(START, _actor))
        data = trails.extend(START, of_module(_DATA_MODULE).find)
        walk.attempt(
            walk.add_variable, data, _DATA_VARIABLE, walk.holders.root(_DATA_MODULE, False)
        )
        walk.descend()
        walk.attempt(self._meet_functions, trails.extend(START, _remote_functions))
        self._walk_namespaces()
        tasks = trails.extend(START, frames.tasks)
        count = walk.attempt(lambda found, _: sampling.count(found), tasks) or 0
        weight = max(1, count / _MOST_TASKS)
        picks = (trails.extend(tasks, int(n * weight)) for n in range(min(count, _MOST_TASKS)))
        self._walk_stacks([trails.extend(task, frames.of_task) for task in picks], weight)

    def walk_threads(self) -> None:
        trails = self._trails
        threads = trails.extend(START, frames.threads)
        each = (trails.extend(threads, key) for key in self.names(threads))
        self._walk_stacks([trails.extend(thread, frames.of_thread) for thread in each], 1)
        self._walk_namespaces()

    def names(self, trail: int) -> list[str]:
        return self._walk.attempt(_names, trail) or []

    def _walk_namespaces(self) -> None:
        walk, known, found = self._walk, self._program.users_namespaces, self._walk.found_globals
        walk.budget = self._budget
        # Walking them finds more of them.
        while self._namespaces_done < len(known) or self._globals_done < len(found):
            new = known[self._namespaces_done :]
            batch = [(owner, self._trails.extend(START, find)) for owner, find in new]
            batch += found[self._globals_done :]
            self._namespaces_done, self._globals_done = len(known), len(found)
            for owner, trail in batch:
                root = walk.holders.root(owner, True)
                for name in self.names(trail):
                    if name not in _NOT_VARIABLES:
                        walk.attempt(self._add_global, trail, name, root)
            walk.descend()

    def _walk_stacks(self, stacks: list[int], weight: float) -> None:
        walk = self._walk
        users: list[int] = []
        others: list[int] = []
        for stack in stacks:
            for key in self.names(stack):
                trail = self._trails.extend(stack, key)
                (users if walk.attempt(self._is_users, trail) else others).append(trail)
        walk.budget = self._budget
        # The user's frames first. A library's may hold their data too, as a queue's reader does.
        for trail in users + others:
            walk.attempt(self._add_frame, trail, weight)
        walk.descend()

    def _add_actor(self, actor: object, _: int) -> None:
        if actor is not None:
            layout = self._program.layout(type(actor))
            root = self._walk.holders.root("self", layout.is_users)
            root.layout = layout
            self._walk.add(actor, START, _actor, root)

    def _add_global(self, variables: Any, trail: int, name: str, root: Holder) -> None:
        self._program.note_import(variables[name])
        self._walk.add_variable(variables, trail, name, root)

    def _meet_functions(self, functions: list[Any], trail: int) -> None:
        for index, function in enumerate(functions):
            if type(function) is FunctionType:
                self._walk.meet_function(function, self._trails.to(function, trail, index))

    def _is_users(self, frame: FrameType, _: int) -> bool:
        return self._program.code.has_file(frame.f_code.co_filename)

    def _add_frame(self, frame: FrameType, trail: int, weight: float) -> None:
        path = f"{function_name(frame.f_code)}()"
        root = self._walk.holders.root(path, self._is_users(frame, trail))
        self._walk.add_frame(frame, trail, root, weight, ".")


def _actor(_: object) -> object:
    return ray_worker.actor()


def _remote_functions(_: object) -> list[Any]:
    return ray_worker.functions()


def _names(variables: Any, _: int) -> list[str]:
    return [name for name in variables if type(name) is str]
