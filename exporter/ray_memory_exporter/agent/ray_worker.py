"""What the process's own Ray knows. All of this is private to Ray, so any of it may fail."""

from __future__ import annotations

import sys
from typing import Any


def worker() -> Any:
    return getattr(sys.modules.get("ray._private.worker"), "global_worker", None)


def actor() -> object | None:
    """The instance that this worker runs, if it is an actor."""
    return next(iter(list(getattr(worker(), "actors", {}).values())), None)


def stored_bytes(object_ref: object) -> int:
    """The size of the object that an ObjectRef keeps alive. It asks no other process."""
    found = worker().core_worker.get_local_object_locations([object_ref])
    return sum(place["object_size"] or 0 for place in found.values())
