"""The names by which users know the calls that Ray's own libraries make for them.

Ray Data's are named by the operator, and Serve's by the user's method. In Tune and Train, one call
lasts from one report to the next. RLlib's are mostly `apply`.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from . import gpu, ray_worker
from .ledger import Ledger, Name

_OF_A_REPLICA = ("__init__", "initialize_and_get_metadata", "reconfigure")
_TRAINING_THREAD = "TrainingThread("


@functools.lru_cache(maxsize=256)
def known_name(function: str, title: str) -> Name | None:
    """Returns a call's name, or None for a library's housekeeping, which is not measured."""
    owner, _, name = function.rpartition(".")
    if "ServeReplica:" in owner:
        return (owner, name) if name in _OF_A_REPLICA else None
    if owner.startswith("ray.data.") and ray_worker.actor() is None:
        return "", title.partition("::")[2]  # One function runs every operator.
    if owner.startswith("ray.train.v2.") and name in ("poll_status", "run_train_fn"):
        return None
    if name == "train":
        tune: Any = sys.modules.get("ray.tune.trainable.function_trainable")
        if tune and issubclass(type(actor := ray_worker.actor()), tune.FunctionTrainable):
            return owner, str(type(actor)._name)  # type: ignore[attr-defined]
    return owner, name


def follow(owner: str, ledger: Ledger, around: Callable[[Any, Name], Any]) -> None:
    """Hooks into Serve or Train, if the actor is theirs.

    Call it as an actor's constructor begins. `around` makes a context manager note a call.
    """
    if "ServeReplica:" in owner:
        _follow_requests(owner, around)
    elif owner.startswith("ray.train.v2.") and owner.endswith("RayTrainWorker"):
        _follow_reports(owner, ledger)


def _follow_requests(owner: str, around: Callable[[Any, Name], Any]) -> None:
    """Notes each of Serve's requests as a call of the user's method.

    To Ray every request is one method. Serve enters this context manager around the user's.
    """
    serve: Any = sys.modules["ray.serve._private.replica"]
    replica: Any = getattr(serve, "ReplicaBase", None) or serve.Replica
    original = replica._handle_errors_and_metrics

    def handle(self: Any, request_metadata: Any, *arguments: Any, **options: Any) -> Any:
        context = original(self, request_metadata, *arguments, **options)
        return around(context, (owner, str(getattr(request_metadata, "call_method", "__call__"))))

    replica._handle_errors_and_metrics = handle


def _follow_reports(owner: str, ledger: Ledger) -> None:
    """Notes the time between two of Train's reports as a call, since its loop is in none."""
    context: Any = sys.modules["ray.train.v2._internal.execution.context"].TrainContext
    original = context.report
    on_gpu: gpu.Call | None = None

    def report(*arguments: Any, **options: Any) -> Any:
        nonlocal on_gpu
        result = original(*arguments, **options)
        try:
            thread = threading.current_thread().name
            if thread.startswith(_TRAINING_THREAD):
                loop = owner, thread[len(_TRAINING_THREAD) : -1]
                ledger.note(loop, False)
                ledger.note(loop, True)
                gpu.end_call(on_gpu)
                on_gpu = gpu.begin_call(*loop)
        except Exception:
            pass
        return result

    context.report = report
