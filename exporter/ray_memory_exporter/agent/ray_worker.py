"""What the process's own Ray knows. All of this is private to Ray, so any of it may fail."""

from __future__ import annotations

import sys
from typing import Any


def worker() -> Any:
    return getattr(sys.modules.get("ray._private.worker"), "global_worker", None)


def actor() -> object | None:
    """The instance that this worker runs, if it is an actor."""
    return next(iter(list(getattr(worker(), "actors", {}).values())), None)


def functions() -> list[Any]:
    """The remote functions that this worker has loaded. Ray sends their globals along with them."""
    manager = getattr(worker(), "function_actor_manager", None)
    return [
        info.function for info in getattr(manager, "_function_execution_info", {}).values() if info
    ]


def stored_bytes(ids: list[bytes]) -> dict[bytes, int]:
    """The sizes of objects in Ray's store. It asks no other process, but releases the GIL."""
    reference = sys.modules["ray._raylet"].ObjectRef
    found = worker().core_worker.get_local_object_locations([reference(each) for each in ids])
    return {each.binary(): place["object_size"] or 0 for each, place in found.items()}
