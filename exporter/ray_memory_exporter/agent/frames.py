"""The frames of running threads and waiting tasks. Each function is a step of a trail."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from types import CoroutineType, FrameType
from typing import Any

from .internals import frame_variables
from .user_code import is_agents


def threads(_: object = None) -> dict[str, FrameType]:
    """The innermost frame of each of the job's threads."""
    return {
        str(thread): frame
        for thread, frame in sys._current_frames().items()
        if not is_agents(frame.f_code.co_filename)
    }


def of_thread(innermost: FrameType) -> dict[str, FrameType]:
    stack = [innermost]
    while (caller := stack[-1].f_back) is not None:
        stack.append(caller)
    return _keyed(reversed(stack))


def tasks(_: object = None) -> list[Any]:
    """Asyncio's tasks, or weak references to them."""
    module: Any = sys.modules.get("asyncio.tasks")
    if not hasattr(sys.modules.get("asyncio"), "Task"):
        return []
    if sys.version_info >= (3, 14):  # They are listed only by loop.
        frames = (frame for thread in threads().values() for frame in of_thread(thread).values())
        running = (frame for frame in frames if frame.f_code.co_name == "run_forever")
        loops = (frame_variables(frame).get("self") for frame in running)
        return [task for loop in loops if loop is not None for task in module.all_tasks(loop)]
    registry = module._scheduled_tasks if sys.version_info >= (3, 12) else module._all_tasks
    return list(registry.data)


def of_task(task: Any) -> dict[str, FrameType]:
    base = sys.modules["asyncio.tasks"].Task
    task = task() if type(task) is weakref.ref else task
    coroutine = base.get_coro(task) if issubclass(type(task), base) else None
    stack = []
    while type(coroutine) is CoroutineType and (frame := coroutine.cr_frame) is not None:
        stack.append(frame)
        coroutine = None if coroutine.cr_running else coroutine.cr_await
    return _keyed(stack)


def _keyed(stack: Iterable[FrameType]) -> dict[str, FrameType]:
    """Returns frames, outermost first, by keys that name both their depth and their function."""
    return {f"{depth} {id(frame.f_code)}": frame for depth, frame in enumerate(stack)}
