"""Follows an actor's calls, to learn what a restart would repeat and what it would need.

Ray keeps neither fact, so they must be noted as they happen. All that this touches is private to
Ray, and no fault here may reach the job.
"""

from __future__ import annotations

import ctypes
import os
import sys
import time
from collections import deque
from typing import Any

from . import ray_worker, unpatched

_REMEMBERED_REFERENCES = 1000

_libc = ctypes.PyDLL(None)


class Load:
    """Splits the actor's memory into what it loaded and what it gained since.

    What the constructor and the first call of each method take is loaded: a new life would take
    it again. Where calls overlap, the memory goes to the repeated ones.
    """

    def __init__(self) -> None:
        self._lock = unpatched.allocate_lock()
        self._first_calls: dict[str, int] = {}  # those under way, and what each has taken
        self._began: dict[str, float] = {}  # by method, its first call
        self._repeated_calls = 0  # under way
        self._loaded = self._last_reading = _private_bytes()

    def begin(self, method: str) -> bool:
        """Notes the start of a call, and returns whether it is its method's first."""
        with self._lock:
            is_first = method not in self._began
            if is_first or self._first_calls:
                self._read()
            if is_first:
                self._first_calls[method], self._began[method] = 0, time.monotonic()
            else:
                self._repeated_calls += 1
            return is_first

    def end(self, method: str, is_first: bool) -> None:
        with self._lock:
            if self._first_calls:
                self._read()
            if is_first:
                taken = max(0, self._first_calls.pop(method))
                self._loaded = min(self._loaded + taken, self._last_reading)
            else:
                self._repeated_calls -= 1

    def newest_first_call(self) -> str | None:
        with self._lock:
            return next(reversed(self._first_calls), None)

    def figures(self) -> dict[str, Any]:
        with self._lock:
            self._read()
            began = max((self._began[method] for method in self._first_calls), default=None)
            return {
                "loaded": self._loaded,
                "gained": self._last_reading - self._loaded - sum(self._first_calls.values()),
                "first_call_seconds": None if began is None else time.monotonic() - began,
                "is_constructing": "__init__" in self._first_calls,
            }

    def _read(self) -> None:
        before = self._last_reading
        self._last_reading = _private_bytes() or before
        if self._first_calls and not self._repeated_calls:
            self._first_calls[next(reversed(self._first_calls))] += self._last_reading - before


class ActorRecord:
    """What has been noted since the actor's constructor was called."""

    def __init__(self, worker: Any) -> None:
        self.core = worker.core_worker
        self._own_id = self.core.get_worker_id().binary()
        self.load = Load()
        # By object id, the address of its owner: the constructor's arguments that came by
        # reference. Only they are in Ray's table when the constructor begins.
        self.arguments: dict[bytes, bytes] = dict.fromkeys(self.known_objects(), b"")
        # The latest of its own objects whose references it has given to others.
        self.handed_out: deque[bytes] = deque(maxlen=_REMEMBERED_REFERENCES)
        self.handed_out_at = float("-inf")

    def known_objects(self) -> set[bytes]:
        """The ids of those that it holds a reference to, or owns and others do."""
        return {bytes.fromhex(name.decode()) for name in self.core.get_all_reference_counts()}

    def note_arguments_owners(self) -> None:
        """Call it as the constructor ends, when Ray knows them all and has forgotten none."""
        self.arguments = {each: owner_address(self.core, each) for each in self.arguments}

    def owns(self, object_id: bytes) -> bool:
        return self._own_id in owner_address(self.core, object_id)

    def note_handed_out(self, reference: Any) -> None:
        object_id = reference.binary()
        if not actor_of(object_id) and self._own_id in self.core.get_owner_address(reference):
            self.handed_out.append(object_id)
            self.handed_out_at = time.monotonic()


record: ActorRecord | None = None  # None unless this is an actor, followed from its start
_was_followed_early = False  # before the worker became an actor


def first_call() -> str | None:
    """The method whose first call is under way in this actor, if any: `__init__` as it is built."""
    if record:
        return record.load.newest_first_call()
    # Ray imports the class, and all that its module does, before it calls the constructor.
    return "__init__" if _was_followed_early and not ray_worker.worker().actor_id.is_nil() else None


def follow_calls() -> None:
    """Hooks into Ray, if this is a worker that has connected. A second call does nothing."""
    global _was_followed_early
    ray: Any = sys.modules.get("ray._private.worker")
    if ray is None or ray.global_worker.mode != ray.WORKER_MODE:
        return
    worker, change_title = ray.global_worker, ray._changeproctitle

    def around_call(*titles: str) -> Any:
        context = change_title(*titles)
        return context if worker.actor_id.is_nil() else _Call(worker, context)

    if change_title.__name__ != around_call.__name__:
        ray._changeproctitle, _was_followed_early = around_call, worker.actor_id.is_nil()


class _Call:
    """Stands in for the context manager that Ray enters around each call.

    Unlike a wrapper of the method, it leaves no frame in the job's tracebacks.
    """

    def __init__(self, worker: Any, context: Any) -> None:
        self._worker, self._context = worker, context
        self._begun: tuple[str, bool] | None = None

    def __enter__(self) -> Any:
        global record
        try:
            # Not the title, which a caller can change with `.options(name=...)`.
            method = self._worker.core_worker.get_current_task_function_name().rpartition(".")[2]
            if method == "__init__" and record is None:
                _follow_references()
                record = ActorRecord(self._worker)
            if record:
                self._begun = method, record.load.begin(method)
        except Exception:
            pass
        return self._context.__enter__()

    def __exit__(self, *error: Any) -> Any:
        try:
            if record and self._begun:
                if self._begun == ("__init__", True):
                    record.note_arguments_owners()
                record.load.end(*self._begun)
        except Exception:
            pass
        return self._context.__exit__(*error)


def _follow_references() -> None:
    """Ray tells an owner that others borrow its object only in C++, so watch them leave."""
    from ray._private.serialization import SerializationContext

    add = SerializationContext.add_contained_object_ref

    def add_and_note(context: Any, reference: Any, *arguments: Any, **options: Any) -> Any:
        try:
            if record:
                record.note_handed_out(reference)
        except Exception:
            pass
        return add(context, reference, *arguments, **options)

    SerializationContext.add_contained_object_ref = add_and_note


def owner_address(core: Any, object_id: bytes) -> bytes:
    """The serialized address of the object's owner, or nothing if Ray no longer knows it."""
    from ray import ObjectRef

    try:
        # Never with `skip_adding_local_ref`: its end would still take one from Ray's count.
        return bytes(core.get_owner_address(ObjectRef(object_id)))
    except ValueError:
        return b""


def handle_id(actor_id: bytes) -> bytes:
    """Ray counts an actor's handles as references to this object, the result of its constructor."""
    return b"\xff" * 8 + actor_id + b"\1\0\0\0"


def actor_of(object_id: bytes) -> bytes | None:
    """The id of the actor whose handles this object stands for, if it does."""
    return object_id[8:24] if object_id == handle_id(object_id[8:24]) else None


def _private_bytes() -> int:
    """The process's private memory, or 0 if it has no descriptor to spare.

    It keeps the GIL, since getting that back from a busy thread would delay each call.
    """
    descriptor = _libc.open(b"/proc/self/statm", os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return 0
    text = ctypes.create_string_buffer(256)
    _libc.read(descriptor, text, ctypes.c_size_t(len(text) - 1))
    _libc.close(descriptor)
    _, resident, shared, *_ = text.value.split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGESIZE")
