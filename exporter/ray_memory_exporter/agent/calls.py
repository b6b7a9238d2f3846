"""Follows a worker's calls, to learn what each takes, and what an actor's restart would need.

Ray keeps neither fact, so they must be noted as they happen. All that this touches is private to
Ray, and no fault here may reach the job.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import deque
from typing import Any

from . import gpu, libraries, ray_worker
from .ledger import Ledger, Name

_REMEMBERED_REFERENCES = 1000


class ActorRecord:
    """What has been noted since the actor's constructor was called."""

    def __init__(self, worker: Any) -> None:
        self.core = worker.core_worker
        self._own_id = self.core.get_worker_id().binary()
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
        """Looks up the arguments' owners. Call it as the constructor ends, while Ray knows them."""
        self.arguments = {each: owner_address(self.core, each) for each in self.arguments}

    def owns(self, object_id: bytes) -> bool:
        return self._own_id in owner_address(self.core, object_id)

    def note_handed_out(self, reference: Any) -> None:
        object_id = reference.binary()
        if not actor_of(object_id) and self._own_id in self.core.get_owner_address(reference):
            self.handed_out.append(object_id)
            self.handed_out_at = time.monotonic()


ledger: Ledger | None = None  # None unless this is a worker
record: ActorRecord | None = None  # None unless this is an actor, followed from its start
_was_followed_early = False  # before the worker became an actor


def first_call() -> str | None:
    """The method whose first call is under way in this actor, if any: `__init__` as it is built."""
    if record and ledger:
        return ledger.newest_first_call()
    # Ray imports the class, and all that its module does, before it calls the constructor.
    return "__init__" if _was_followed_early and not ray_worker.worker().actor_id.is_nil() else None


def follow_calls() -> None:
    """Hooks into Ray, if this is a worker that has connected. A second call does nothing."""
    global ledger, _was_followed_early
    ray: Any = sys.modules.get("ray._private.worker")
    if ray is None or ray.global_worker.mode != ray.WORKER_MODE:
        return
    worker, change_title = ray.global_worker, ray._changeproctitle

    def around_call(title: str, *others: Any, **options: Any) -> Any:
        context = change_title(title, *others, **options)
        try:
            # Not the title, which a caller can change with `.options(name=...)`.
            function = worker.core_worker.get_current_task_function_name()
            if record is None and function.endswith(".__init__") and not worker.actor_id.is_nil():
                _follow_actor(worker, function.rpartition(".")[0])
            method = libraries.known_name(function, title)
            return _Call(context, method) if method else context
        except Exception:
            return context

    if change_title.__name__ != around_call.__name__:
        ledger, _was_followed_early = Ledger(), worker.actor_id.is_nil()
        ray._changeproctitle = around_call


def _follow_actor(worker: Any, owner: str) -> None:
    global record
    _follow_references()
    record = ActorRecord(worker)
    with contextlib.suppress(Exception):  # The library works otherwise in this release.
        assert ledger
        libraries.follow(owner, ledger, _Call)


class _Call:
    """Stands in for a context manager that Ray enters around a call.

    Unlike a wrapper of the method, it leaves no frame in the job's tracebacks.
    """

    __slots__ = ("_context", "_gpu", "_is_first", "_method")

    def __init__(self, context: Any, method: Name) -> None:
        self._context, self._method, self._is_first = context, method, False
        self._gpu: gpu.Call | None = None

    def __enter__(self) -> Any:
        entered = self._context.__enter__()
        try:
            if ledger:
                self._is_first = ledger.is_new(self._method)
                ledger.note(self._method, True)
            self._gpu = gpu.begin_call(*self._method)
        except Exception:
            pass
        return entered

    def __exit__(self, *error: Any) -> Any:
        gpu.end_call(self._gpu)
        try:
            if ledger:
                ledger.note(self._method, False)
                if record and self._is_first:
                    if self._method[1] == "__init__":
                        record.note_arguments_owners()
                    ledger.post_rank(os.environ.get("RANK") or _rank())
        except Exception:
            pass
        return self._context.__exit__(*error)


def _rank() -> str:
    """The actor's own attribute of that name, if it has one."""
    actor = ray_worker.actor()
    for name in "rank", "_rank":
        # A property or a `__getattr__` would run the job's code.
        if not any(name in vars(each) for each in type(actor).__mro__):
            with contextlib.suppress(AttributeError):
                if type(rank := object.__getattribute__(actor, name)) is int:
                    return str(rank)
    return ""


def _follow_references() -> None:
    """Notes each reference that this actor hands out, since Ray tracks borrowers only in C++."""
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
    """Returns the id of the object whose references Ray counts as an actor's handles."""
    return b"\xff" * 8 + actor_id + b"\1\0\0\0"


def actor_of(object_id: bytes) -> bytes | None:
    """The id of the actor whose handles this object stands for, if it does."""
    return object_id[8:24] if object_id == handle_id(object_id[8:24]) else None
