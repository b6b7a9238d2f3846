"""Memory that belongs to a Python object but lies outside it: arrays, tensors, Ray's objects.

No library is imported. Each is asked through its own C type, so a subclass's code never runs.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

_ARROW = ("Table", "RecordBatch", "ChunkedArray", "Array")
_OBJECTS_OF_AN_ARRAY = 32


class Buffer(NamedTuple):
    place: str = "host"  # or "gpu", or "store" for Ray's object store
    size: int = 0
    address: int = 0  # set where several objects can share it
    parts: Sequence[object] = ()  # objects that it keeps alive
    stands_for: float = 1  # each of the parts, where they are a sample
    hides_more: bool = False
    stored_id: bytes = b""  # of an object in Ray's store, whose size is asked later


def buffer_reader(
    bases: dict[str, Any], namespaces: list[dict[str, Any]]
) -> Callable[[Any], Buffer] | None:
    """Returns the function that sizes the buffer of a class's objects, if they have one.

    `bases` are a class's, by their full names, and `namespaces` are theirs.
    """
    if array := bases.get("numpy.ndarray"):
        return partial(_array, array)
    for name in _ARROW:
        if measure := getattr(bases.get(f"pyarrow.lib.{name}"), "get_total_buffer_size", None):
            return partial(_sized_by, "host", measure)
    if buffer := bases.get("pyarrow.lib.Buffer"):
        return partial(_sized_by, "host", buffer.size.__get__)
    if reference := bases.get("ray._raylet.ObjectRef") or bases.get("ray.ObjectRef"):
        return partial(_object_ref, reference)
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
            return partial(_autograd_node, namespace["next_functions"], namespace["_sequence_nr"])
    return None


def is_made_on_demand(reader: object) -> bool:
    """Whether its objects are wrappers that come and go, told apart only by `address`."""
    return getattr(reader, "func", None) is _autograd_node


def without_tensor_hooks() -> contextlib.AbstractContextManager[object]:
    """Keeps PyTorch from passing this thread's questions to a subclass's `__torch_function__`."""
    switch = getattr(sys.modules.get("torch._C"), "DisableTorchFunction", contextlib.nullcontext)
    return switch()


def started_cuda() -> Any:
    """Returns `torch.cuda`, if the process has started to use it."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "__dict__", {}).get("_initialized") else None


def _object_ref(base: Any, reference: object) -> Buffer:
    return Buffer("store", stored_id=base.binary(reference))


def _sized_by(place: str, measure: Callable[[Any], int], owner: object) -> Buffer:
    return Buffer(place, measure(owner))


def _memory_view(view: memoryview) -> Buffer:
    return Buffer(parts=(view.obj,))


def _array(ndarray: Any, array: object) -> Buffer:
    """Returns what a NumPy array keeps alive beside its own data.

    Its `__sizeof__` has the data that it owns. A view keeps the whole of its base alive.
    """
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


def _autograd_node(next_functions: Any, number: Any, node: object) -> Buffer:
    """The tensors that it saved are left alone: reading one can run the job's hooks."""
    parts = [following for following, _ in next_functions.__get__(node) if following is not None]
    address = 2 * number(node) + 1  # odd, as no real one is
    return Buffer(address=address, parts=parts, hides_more=True)
