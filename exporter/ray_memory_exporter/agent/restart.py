"""Answers the guard: what a restart would do to this actor and to its job.

All of this is private to Ray, so any of it may fail. The guard then holds back.
"""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import AsyncIterator, Callable, Collection
from importlib import import_module
from typing import Any, TypeVar

from . import calls, ray_worker, unpatched

T = TypeVar("T")

# Ray's libraries run the user's code in these classes, and each recovers in its own way.
_LIBRARIES = {
    "ray.rllib.env.env_runner.EnvRunner": "rllib",
    "ray.serve._private.replica.ReplicaActor": "serve",
    "ray.data._internal.execution.operators.actor_pool_map_operator._MapWorker": "data",
    "ray.train.v2._internal.execution.worker_group.worker.RayTrainWorker": "train",
    "ray.train._internal.worker_group.RayTrainWorker": "train",
    "ray.tune.trainable.trainable.Trainable": "train",
}
_LIVING_STATES = "DEPENDENCIES_UNREADY", "PENDING_CREATION", "RESTARTING", "ALIVE"
# An actor that gave away a reference this lately may give another before the kill.
_HANDING_OUT_SECONDS = 5.0
_DRAIN_SECONDS = 10.0
_KILL_SECONDS = 3.0  # After a drain, requests wait this long for the kill, and then go on.
_FLUSH_SECONDS = 0.05  # Ray sends a request's result a moment after Serve has counted it as done.
_REST = 20  # times as long as a search took, before the next

_found: dict[Callable[[], Any], tuple[float, Any]] = {}  # each with the time until which it serves


def restart_policy() -> dict[str, Any]:
    """The facts of `RestartPolicy` and `Load`, in the guard's policy.py."""
    worker, actor = ray_worker.worker(), ray_worker.actor()
    if actor is None:
        raise LookupError("not an actor")
    entry = _actor_entry(worker.actor_id)
    record = calls.record or calls.ActorRecord(worker)
    objects = record.known_objects()
    load = calls.ledger.figures() if calls.ledger and calls.record else None
    is_built = load is not None and not load["is_constructing"]
    return {
        "library": _library(type(actor)),
        "max_restarts": entry.max_restarts,
        "restarts_used": entry.num_restarts
        - getattr(entry, "num_restarts_due_to_node_preemption", 0),
        "max_task_retries": _retries(worker.core_worker.get_actor_handle(worker.actor_id)),
        "in_process_group": _is_in_process_group(),
        "owns_actors": _at_a_pace(_owns_actors),
        "owns_objects": _has_lent_objects(record, objects),
        **(_arguments(record, objects) if is_built else {"arguments": "unknown", "borrowed": []}),
        "load": load,
    }


def references() -> dict[str, Any]:
    """The ids of the objects and actors that this process itself keeps alive."""
    counts = ray_worker.worker().core_worker.get_all_reference_counts()
    objects = [name.decode() for name, count in counts.items() if count["local"]]
    # The search for handles cannot see what `gc.freeze` has set aside.
    return {"ids": objects + _at_a_pace(_handles), "is_complete": not gc.get_freeze_count()}


def drain() -> dict[str, bool]:
    """Lets a Serve replica finish its requests, while new ones wait unanswered.

    Serve's router sends a request elsewhere if the replica dies before it has accepted it. So a
    kill that follows at once fails no request.
    """
    import asyncio

    replica: Any = vars(ray_worker.actor())["_replica_impl"]
    vars(replica).pop("handle_request_with_rejection", None)  # left by an earlier drain
    handle, deadline = replica.handle_request_with_rejection, time.monotonic() + _DRAIN_SECONDS
    reopens_at = deadline + _KILL_SECONDS

    async def after_the_wait(*arguments: Any, **options: Any) -> AsyncIterator[Any]:
        await asyncio.sleep(reopens_at - time.monotonic())
        vars(replica).pop("handle_request_with_rejection", None)
        async for answer in handle(*arguments, **options):
            yield answer

    replica.handle_request_with_rejection = after_the_wait
    quiet_since = time.monotonic()
    while (now := time.monotonic()) < deadline and now - quiet_since < _FLUSH_SECONDS:
        unpatched.sleep(_FLUSH_SECONDS / 10)
        if replica.get_num_ongoing_requests():
            quiet_since = time.monotonic()
    return {"is_idle": now < deadline}


def _at_a_pace(find: Callable[[], T]) -> T:
    """Returns the result of `find`, which is reused for longer the slower that was."""
    began = time.monotonic()
    if find not in _found or began >= _found[find][0]:
        result = find()
        _found[find] = began + _REST * (time.monotonic() - began), result
    found: T = _found[find][1]
    return found


def _handles() -> list[str]:
    """Returns the ids of the actor handles in the heap, which Ray's counts leave out."""
    cls = sys.modules["ray.actor"].ActorHandle
    handles = [vars(each) for each in gc.get_referrers(cls) if type(each) is cls]
    strong = (each for each in handles if each.get("_ray_weak_ref") is False)
    return [calls.handle_id(each["_ray_actor_id"].binary()).hex() for each in strong]


def _owns_actors() -> bool:
    """Unless it is detached, an actor ends with the process that created it."""
    worker, table = ray_worker.worker(), _table("ActorTableData")
    own_id = worker.core_worker.get_worker_id().binary()
    living = (_gcs().get_actor_table(worker.current_job_id, state) for state in _LIVING_STATES)
    related = (table.FromString(each) for entries in living for each in entries if own_id in each)
    return any(a.owner_address.worker_id == own_id and not a.is_detached for a in related)


def _library(cls: type) -> str:
    """Which of Ray's libraries runs the user's code in this actor, or "ray" for Ray's own."""
    for base in cls.__mro__:
        if library := _LIBRARIES.get(f"{base.__module__}.{base.__name__}"):
            return library
    return "ray" if cls.__module__.startswith("ray.") else ""


def _gcs() -> Any:
    state = sys.modules["ray._private.state"].state
    if hasattr(state, "_connect_and_get_accessor"):
        return state._connect_and_get_accessor()
    state._check_connected()  # older releases
    return state.global_state_accessor


def _table(name: str) -> Any:
    return getattr(import_module("ray.core.generated.gcs_pb2"), name)


def _actor_entry(actor_id: Any) -> Any:
    return _table("ActorTableData").FromString(_gcs().get_actor_info(actor_id))


def _retries(handle: Any) -> int:
    """How often the least retried method's call is repeated after a restart. -1 is for ever."""
    of_class = handle._ray_max_task_retries
    retries = [
        handle._ray_method_max_task_retries.get(method, of_class)
        for method in handle._ray_method_signatures
        if not method.startswith("_") or method == "__call__"
    ] or [of_class]
    fewest = min((count for count in retries if count >= 0), default=-1)
    # Unless the class has retries too, calls fail at once for as long as the restart takes, and
    # each failure uses up one of the method's.
    return int(fewest if of_class or fewest < 0 else 0)


def _is_in_process_group() -> bool:
    distributed: Any = sys.modules.get("torch.distributed")
    is_joined = hasattr(distributed, "is_initialized") and distributed.is_initialized()
    return bool(is_joined and distributed.get_world_size() > 1)


def _has_lent_objects(record: calls.ActorRecord, objects: Collection[bytes]) -> bool:
    """Whether another process may hold a reference to an object that would die with this one."""
    if time.monotonic() - record.handed_out_at < _HANDING_OUT_SECONDS:
        return True
    handed_out = set(record.handed_out.copy())
    # With an agent that started late, or after very many, any object may have been handed out.
    is_known = record is calls.record and len(record.handed_out) != record.handed_out.maxlen
    return any(record.owns(each) for each in objects if each in handed_out or not is_known)


def _arguments(record: calls.ActorRecord, objects: Collection[bytes]) -> dict[str, Any]:
    """Whether the constructor's arguments still exist.

    Those that this actor holds a reference to may exist for that reason alone, until it is
    killed. They are `borrowed`: each with the pid of its owner, who must hold it too.
    """
    borrowed = []
    for each, owner in record.arguments.items():
        if actor_id := calls.actor_of(each):
            entry = _actor_entry(sys.modules["ray"].ActorID(actor_id))
            if entry.state == entry.DEAD:
                return {"arguments": "lost", "borrowed": []}
            if not entry.is_detached:
                borrowed.append((_pid_of(entry.owner_address), each.hex()))
        elif not owner:
            return {"arguments": "unknown", "borrowed": []}
        elif each in objects:
            address = import_module("ray.core.generated.common_pb2").Address.FromString(owner)
            borrowed.append((_pid_of(address), each.hex()))
        elif not _exists(record.core, each, owner):
            return {"arguments": "lost", "borrowed": []}
    return {"arguments": "kept", "borrowed": borrowed}


def _exists(core: Any, object_id: bytes, owner: bytes) -> bool:
    """Asks the object's owner where it is. Nothing is fetched, and the object is not kept alive."""
    reference_type = sys.modules["ray"].ObjectRef
    reference = reference_type(object_id, owner)
    core.deserialize_and_register_object_ref(object_id, reference_type.nil(), owner, b"")
    # With no timeout, since Ray 2.47's runs out about a thousand times too soon.
    places = core.get_object_locations([reference], -1)
    # A task's small result has no place in the store, but its owner knows its size.
    return any(place["node_ids"] or place["object_size"] for place in places.values())


def _pid_of(address: Any) -> int:
    entry = _gcs().get_worker_info(sys.modules["ray"].WorkerID(address.worker_id))
    return int(_table("WorkerTableData").FromString(entry).pid) if entry else 0
