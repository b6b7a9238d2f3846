"""The real threads, locks and waits, which gevent replaces with those of its own event loop."""

from __future__ import annotations

import _thread
import select
import sys
import time
from types import ModuleType
from typing import Any


def _original(module: ModuleType, name: str) -> Any:
    saved = getattr(sys.modules.get("gevent.monkey"), "saved", {}).get(module.__name__, {})
    return saved.get(name) or getattr(module, name)


allocate_lock = _original(_thread, "allocate_lock")
poll = _original(select, "poll")
sleep = _original(time, "sleep")
stack_size = _original(_thread, "stack_size")
start_new_thread = _original(_thread, "start_new_thread")
