"""What a restart would do to this actor, from Ray's private state. Any of it may fail."""

from __future__ import annotations

import sys
from importlib import import_module

from . import ray_worker


def restart_policy() -> dict[str, int]:
    """Whether Ray would restart this actor and retry its call. -1 stands for no limit."""
    worker, state = ray_worker.worker(), sys.modules["ray._private.state"].state
    if ray_worker.actor() is None:
        raise LookupError("not an actor")
    if hasattr(state, "_connect_and_get_accessor"):
        gcs = state._connect_and_get_accessor()
    else:  # older releases
        state._check_connected()
        gcs = state.global_state_accessor
    table = import_module("ray.core.generated.gcs_pb2").ActorTableData
    entry = table.FromString(gcs.get_actor_info(worker.actor_id))
    # Unless it is detached, an actor ends with the process that created it.
    own_id = entry.address.worker_id
    alive = gcs.get_actor_table(worker.current_job_id, "ALIVE") if entry.max_restarts else []
    related = [table.FromString(each) for each in alive if own_id in each]
    owned = [a for a in related if a.owner_address.worker_id == own_id and not a.is_detached]
    handle = worker.core_worker.get_actor_handle(worker.actor_id)
    # A method can override its class, and any of them may be running, so the weakest counts.
    retries = [
        handle._ray_method_max_task_retries.get(method, handle._ray_max_task_retries)
        for method in handle._ray_method_signatures
        if not method.startswith("_") or method == "__call__"
    ] or [handle._ray_max_task_retries]
    return {
        "max_restarts": entry.max_restarts,
        "restarts_used": entry.num_restarts
        - getattr(entry, "num_restarts_due_to_node_preemption", 0),
        "max_task_retries": min((count for count in retries if count >= 0), default=-1),
        "owned_actors": len(owned),
    }
