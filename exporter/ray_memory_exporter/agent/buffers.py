"""Memory that belongs to a Python object but lies outside it: arrays, tensors, Ray's objects.

No library is imported. Each is asked through its own C type, so a subclass's code never runs.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from . import ray_worker

_ARROW = ("Table", "RecordBatch", "ChunkedArray", "Array")
_OBJECTS_OF_AN_ARRAY = 32


class Buffer(NamedTuple):
    place: str = "host"  # or "gpu", or "store" for Ray's object store
    size: int = 0
    address: int = 0  # set where several objects can share it
    parts: Sequence[object] = ()  # objects that it keeps alive
    stands_for: float = 1  # each of the parts, where they are a sample
    hides_more: bool = False


def buffer_reader(
    bases: dict[str, Any], namespaces: list[dict[str, Any]]
) -> Callable[[Any], Buffer] | None:
    """`bases` are a class's, by their full names, and `namespaces` are theirs."""
    if array := bases.get("numpy.ndarray"):
        return partial(_array, array)
    for name in _ARROW:
        if measure := getattr(bases.get(f"pyarrow.lib.{name}"), "get_total_buffer_size", None):
            return partial(_sized_by, "host", measure)
    if buffer := bases.get("pyarrow.lib.Buffer"):
        return partial(_sized_by, "host", buffer.size.__get__)
    if "ray._raylet.ObjectRef" in bases or "ray.ObjectRef" in bases:
        return partial(_sized_by, "store", ray_worker.stored_bytes)
    if text := bases.get("_io.StringIO"):  # It declares no size, but its position shows one.
        return partial(_sized_by, "host", text.tell)
    if "builtins.memoryview" in bases:
        return _memory_view
    tensor = bases.get("torch._C.TensorBase") or bases.get("torch._C._TensorBase")
    # A subclass with its own dispatch only wraps tensors, which are among its attributes.
    if tensor and not any("__torch_dispatch__" in namespace for namespace in namespaces[:-3]):
        return partial(_tensor, tensor)
    for namespace in namespaces:
        if "_sequence_nr" in namespace and "next_functions" in namespace:
            return partial(_autograd_node, namespace["next_functions"])
    return None


def without_tensor_hooks() -> contextlib.AbstractContextManager[object]:
    """Keeps PyTorch from passing this thread's questions to a subclass's `__torch_function__`."""
    switch = getattr(sys.modules.get("torch._C"), "DisableTorchFunction", contextlib.nullcontext)
    return switch()


def gpu_usage() -> dict[str, int]:
    """PyTorch's own count of its CUDA memory, if it has started to use any."""
    cuda: Any = sys.modules.get("torch.cuda")
    if not getattr(cuda, "_initialized", False):
        return {}
    devices = range(cuda.device_count())
    return {
        "gpu_in_use": sum(map(cuda.memory_allocated, devices)),
        "gpu_reserved": sum(map(cuda.memory_reserved, devices)),
    }


def _sized_by(place: str, measure: Callable[[Any], int], owner: object) -> Buffer:
    return Buffer(place, measure(owner))


def _memory_view(view: memoryview) -> Buffer:
    return Buffer(parts=(view.obj,))


def _array(ndarray: Any, array: object) -> Buffer:
    """Its `__sizeof__` has the data that it owns. A view keeps the whole of its base alive."""
    base = ndarray.base.__get__(array)
    if base is not None:
        return Buffer(parts=(base,))
    count = ndarray.size.__get__(array)
    if count and ndarray.dtype.__get__(array).kind == "O":
        picks = range(count - 1, -1, -max(1, count // _OBJECTS_OF_AN_ARRAY))
        parts = [ndarray.item(array, index) for index in picks]
        return Buffer(parts=parts, stands_for=count / len(parts))
    return Buffer()


def _tensor(base: Any, tensor: object) -> Buffer:
    if base._is_view(tensor):  # Asking a view for its `grad_fn` can rebuild it.
        owner = base._base.__get__(tensor)
        graph = base.grad_fn.__get__(owner)
    else:
        graph = base.grad_fn.__get__(tensor)
    storage = base.untyped_storage(tensor)
    device = storage.device.type
    return Buffer(
        "host" if device == "cpu" else "gpu",
        0 if device == "meta" else storage.nbytes(),
        storage._cdata,
        () if graph is None else (graph,),
        hides_more=graph is not None,
    )


def _autograd_node(next_functions: Any, node: object) -> Buffer:
    """The tensors that it saved are left alone: reading one can run the job's hooks."""
    parts = [following for following, _ in next_functions.__get__(node) if following is not None]
    return Buffer(parts=parts, hides_more=True)
