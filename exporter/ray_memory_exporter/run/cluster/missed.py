"""Finds workers that never loaded the parcel. They cannot say so, but Ray knows where they ran."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from typing import Any

from ray_memory_exporter.agent.plan import NAMESPACE, RPC_SECONDS, Plan, ThisNode, node_state

_NOT_LOADED = "its workers did not load the watcher, as when `py_executable` ignores PYTHONPATH"
_DROPPED = "its driver was started with another PYTHONPATH, and set `py_modules` of its own"
_NO_RECORD = "its `py_executable` may ignore PYTHONPATH, and Ray did not say where its tasks ran"


def note(
    gcs: Any, plan: Plan, here: ThisNode, nodes: dict[str, Any], states: Collection[dict[str, Any]]
) -> None:
    """Puts an `unwatched` state into Ray's store for each such node, and for each such driver.

    `nodes` is Ray's list of them, and `states` has those that the couriers have put.
    """

    def put(why: str, node_id: str = "", hostname: str = "") -> None:
        state = node_state(node_id, hostname, "unwatched", why)
        gcs.internal_kv_put(plan.key("state", node_id or why), state, True, NAMESPACE, RPC_SECONDS)

    jobs = {}  # the runtime environments of those that carry the plan, by Ray's id
    for job, environment in asyncio.run(_environments(gcs, plan)).items():
        if plan.submission and plan.parcel not in environment:
            put(_DROPPED)
        elif plan.submission or plan.encode() in environment:
            jobs[job] = environment
    # One watcher serves all the raylets of a machine, and `run` itself serves its own.
    hosts = {here.hostname, plan.hostname, *(each["hostname"] for each in states)}
    known = {here.node_id, *(each["node_id"] for each in states)}
    others = {id_ for id_, node in nodes.items() if node.node_manager_hostname not in hosts} - known
    if not jobs or not others:
        return
    used = asyncio.run(_nodes_of_actors(gcs, jobs))
    # Ray gives the records of all jobs' tasks or none, so they are read only where there is doubt.
    if any('"py_executable"' in each for each in jobs.values()) or gcs.internal_kv_exists(
        plan.key("py_executable"), NAMESPACE, RPC_SECONDS
    ):
        used |= (of_tasks := _nodes_of_tasks(here.gcs, jobs))
        if not of_tasks:
            put(_NO_RECORD)
    for node_id in others & used:
        put(_NOT_LOADED, node_id, nodes[node_id].node_manager_hostname)


async def _environments(gcs: Any, plan: Plan) -> dict[Any, str]:
    drivers = await gcs.async_get_all_job_info(
        job_or_submission_id=plan.submission or None,
        skip_submission_job_info_field=True,
        skip_is_running_tasks_field=True,
        timeout=RPC_SECONDS,
    )
    return {job: d.config.runtime_env_info.serialized_runtime_env for job, d in drivers.items()}


async def _nodes_of_actors(gcs: Any, jobs: Collection[Any]) -> set[str]:
    found = [await gcs.async_get_all_actor_info(job_id=job, timeout=RPC_SECONDS) for job in jobs]
    return {actor.node_id.hex() for actors in found for actor in actors.values() if actor.pid}


def _nodes_of_tasks(address: str, jobs: Collection[Any]) -> set[str]:
    """Returns nothing if Ray has no record. With one, a task that never started gives ""."""
    try:
        import ray
        from ray.core.generated.gcs_pb2 import TaskEvents

        options = ray._private.services._get_gcs_client_options(address)
        accessor = ray._raylet.GlobalStateAccessor(options)
        accessor.connect()
        own, tasks = {job.binary() for job in jobs}, accessor.get_task_events()
        events = map(TaskEvents.FromString, tasks)
        return {each.state_updates.node_id.hex() for each in events if each.job_id in own}
    except Exception:  # None of this is public, and another release may lack it.
        return set()
