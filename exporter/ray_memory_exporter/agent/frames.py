"""The variables of running threads and waiting tasks."""

from __future__ import annotations

import sys
from _thread import get_ident
from itertools import compress, repeat
from types import CoroutineType, FrameType
from typing import Any

from .atomic import lazily, without_collection
from .user_code import is_agents

_OPTIMIZED = 0x1  # the flag of a function's code, as opposed to a module's or a class's
_MOST_TASKS = 2000
_OWN_REFERENCES = 5  # to a copy of the variables: the frame's, and four in `variables`


def variables(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    if not code.co_flags & _OPTIMIZED or frame.f_trace is not None:  # A debugger may be editing.
        return {}
    held = frame.f_locals
    found = dict(held)
    # Before 3.13, asking leaves a copy in the frame, which would keep every temporary alive.
    # One with further references is in use by the job, which has called `locals` or `eval`.
    if type(held) is dict:
        names = *code.co_varnames, *code.co_cellvars, *code.co_freevars
        is_unused = map(_OWN_REFERENCES.__ge__, lazily(sys.getrefcount, held))
        pop = map(dict.pop, repeat(held), compress(names, is_unused), repeat(None))
        list(pop)
    return found


def thread_frames() -> list[FrameType]:
    """The frames of the job's threads, each thread's outermost first."""
    frames: list[FrameType] = []
    # In older Pythons, a collection during this call can deadlock the process.
    (by_thread,) = without_collection(sys._current_frames)
    del by_thread[get_ident()]  # Its own frame would make a cycle that keeps the whole walk.
    for innermost in by_thread.values():
        stack = []
        frame: FrameType | None = innermost
        while frame is not None:
            stack.append(frame)
            frame = frame.f_back
        # A profiler in Python is handed a frame, and writes the copy of its variables back.
        if not is_agents(stack[-1].f_code.co_filename) and not any(map(_is_hook, stack)):
            frames += reversed(stack)
    return frames


def _is_hook(frame: FrameType) -> bool:
    code = frame.f_code
    return {"frame", "event"} <= set(code.co_varnames[: code.co_argcount])


def task_frames() -> list[tuple[FrameType, float]]:
    """The frames of asyncio's tasks, each with the number of tasks that it stands for."""
    tasks = _tasks()
    weight = max(1, len(tasks) / _MOST_TASKS)
    get_coroutine = sys.modules["asyncio"].Task.get_coro if tasks else None
    frames = []
    for position in range(min(len(tasks), _MOST_TASKS)):
        coroutine = get_coroutine(tasks[int(position * weight)])  # type: ignore[misc]
        while type(coroutine) is CoroutineType and (frame := coroutine.cr_frame) is not None:
            frames.append((frame, weight))
            coroutine = None if coroutine.cr_running else coroutine.cr_await
    return frames


def _tasks() -> list[Any]:
    module: Any = sys.modules.get("asyncio.tasks")
    if not hasattr(sys.modules.get("asyncio"), "Task"):
        return []
    if sys.version_info >= (3, 14):  # They are listed only by loop.
        running = (f for f in thread_frames() if f.f_code.co_name == "run_forever")
        loops = (variables(frame).get("self") for frame in running)
        tasks = [task for loop in loops if loop is not None for task in module.all_tasks(loop)]
    else:
        registry = module._scheduled_tasks if sys.version_info >= (3, 12) else module._all_tasks
        tasks = [reference() for reference in list(registry.data)]
    return [task for task in tasks if issubclass(type(task), module.Task)]
