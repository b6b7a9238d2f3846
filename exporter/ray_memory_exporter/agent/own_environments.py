"""Amends the runtime environments of single actors and tasks, in a job that carries the parcel.

Their own `py_modules` replace the job's, and so need the parcel too. One that names a container
image must not inherit it, or Ray would fail it.
"""

from __future__ import annotations

import contextlib
import functools
import json
import sys
import traceback
from types import FrameType
from typing import Any

from .plan import NAMESPACE, RPC_SECONDS, Plan, node_state

CONTAINERS = "Ray cannot add files to a container image that a runtime environment names"
_INFO = "serialized_runtime_env_info"  # the argument of Ray's `RemoteFunction._remote`
_plan: Plan | None = None  # of the job that this process is connected for
_gcs: Any = None


def names_an_image(environment: dict[str, Any]) -> bool:
    return bool(environment.get("container") or environment.get("image_uri"))


def start(plan: Plan, gcs: Any) -> None:
    """Call it as this process connects to Ray."""
    global _plan, _gcs
    _plan, _gcs = plan, gcs
    with contextlib.suppress(Exception):
        _hook(sys.modules["ray.runtime_env"], sys.modules["ray._private.auto_init_hook"])
        for frame, _ in traceback.walk_stack(sys._getframe()):
            _amend_call(frame)  # Without `ray.init`, it is a task's first call that connects.


def stop() -> None:
    global _plan
    _plan = None


@functools.cache
def _hook(environments: Any, auto_init: Any) -> None:
    """An actor's environment is serialized when it starts, but a task's often before `ray.init`.

    So a task's is amended at each call. A wrapper would show in tracebacks and in Ray's call sites.
    Instead this hooks the function that Ray's own wrapper calls first, and changes its arguments.
    """
    serialize, connect = environments.RuntimeEnv.serialize, auto_init.auto_init_ray

    def auto_init_ray() -> None:
        connect()
        _amend_call(sys._getframe(1))

    environments.RuntimeEnv.serialize = lambda self: _amended(serialize(self), _plan)
    auto_init.auto_init_ray = auto_init_ray


def _amend_call(frame: FrameType) -> None:
    if frame.f_code.co_name == "auto_init_wrapper":
        options = frame.f_locals.get("kwargs", {})
        if _plan and options.get(_INFO):
            with contextlib.suppress(Exception):
                options[_INFO] = _amended_info(options[_INFO], _plan)


@functools.lru_cache(256)
def _amended_info(info: str, plan: Plan) -> str:
    """Returns Ray's `RuntimeEnvInfo`, as JSON, with the environment in it amended."""
    fields = json.loads(info)
    fields["serializedRuntimeEnv"] = _amended(fields["serializedRuntimeEnv"], plan)
    return json.dumps(fields)


def _amended(serialized: str, plan: Plan | None) -> str:
    if plan is None:
        return serialized
    environment = json.loads(serialized)
    if environment.get("py_executable"):  # It may ignore PYTHONPATH, which missed.py looks into.
        _put_once(plan.key("py_executable"), b"1")
    modules = environment.get("py_modules")
    if names_an_image(environment):
        environment["py_modules"] = None
        _put_once(plan.key("state", "containers"), node_state("", "", "unwatched", CONTAINERS))
    elif isinstance(modules, list) and plan.parcel not in modules:
        modules.insert(0, plan.parcel)
    else:
        return serialized
    return json.dumps(environment, sort_keys=True)


@functools.cache
def _put_once(key: bytes, value: bytes) -> None:
    """Sets a key in Ray's store. A job that gives each call an environment waits only once."""
    with contextlib.suppress(Exception):
        _gcs.internal_kv_put(key, value, False, NAMESPACE, RPC_SECONDS)
