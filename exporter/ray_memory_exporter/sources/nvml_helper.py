"""The only code that calls NVML. It runs in its own process, since a call can hang for ever."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from ray_memory_exporter.support.helper_process import serve

_DEADLINE = 60.0  # Starting NVML on eight cards takes seconds.
_SLOW_OPENING_SECONDS = 2.0
_ABSENT = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
# The count of devices includes those that a container or a Slurm job may not open.
_REASONS = {pynvml.NVML_ERROR_NO_PERMISSION: "gpu_no_access"} | dict.fromkeys(
    _UNSUPPORTED, "gpu_unsupported"
)
_PROCESS_LISTS = ("Compute", "Graphics", "MPSCompute")


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in _UNSUPPORTED:
            raise
        return None


def _process_list(handle: object, kind: str, driver: str) -> list[Any] | None:
    # v3 is missing from old drivers, and early R535 gave it a layout that scrambles the pids.
    versions = ("_v2", "_v3") if driver.startswith("535.") else ("_v3", "_v2")
    for version in versions:
        call = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses{version}", None)
        if call is None:
            continue
        try:
            found = _optional(call, handle)
        except pynvml.NVMLError_InsufficientSize:  # it grew between being measured and fetched
            found = _optional(call, handle)
        if found is not None:
            return list(found)
    return None


def _processes(handle: object, driver: str) -> tuple[dict[int, int], bool]:
    """Bytes by pid, and whether that is all of them."""
    by_pid: dict[int, int] = {}
    complete = True
    for kind in _PROCESS_LISTS:
        try:
            found = _process_list(handle, kind, driver)
        except pynvml.NVMLError:
            found = None
        if found is None and kind == "Compute":
            complete = False
        for process in found or ():
            # A process that is in two lists has the same figure in both.
            by_pid[process.pid] = max(by_pid.get(process.pid, 0), process.usedGpuMemory or 0)
    return {pid: size for pid, size in by_pid.items() if size}, complete and all(by_pid.values())


def _instances(index: int) -> Iterator[tuple[str, object]]:
    """The card, or its MIG instances: each has its own memory, and the card's needs privileges."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    found = False
    if mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        for slot in range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
            try:
                instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            except (pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
                continue
            found = True
            yield f"{index}:{slot}", instance
    if not found:
        yield str(index), handle


def _device(handle: object, driver: str) -> dict[str, Any]:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    by_pid, complete = _processes(handle, driver)
    if memory is None and not (complete or by_pid):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    numa_node = None
    with contextlib.suppress(AttributeError, pynvml.NVMLError):  # Old releases lack the call.
        numa_node = pynvml.nvmlDeviceGetNumaNodeId(handle)
    return {
        "uuid": _text(pynvml.nvmlDeviceGetUUID(handle)),
        "model": _text(_optional(pynvml.nvmlDeviceGetName, handle) or ""),
        # `used` means different things in different versions; these two do not.
        "used": memory.total - memory.free if memory else sum(by_pid.values()),
        "capacity": memory.total if memory else None,
        "numa_node": numa_node,
        "by_pid": by_pid,
        "complete": complete,
    }


def _devices(index: int, driver: str) -> Iterator[dict[str, Any]]:
    try:
        for gpu, handle in _instances(index):
            try:
                yield {"gpu": gpu, **_device(handle, driver)}
            except pynvml.NVMLError as error:
                yield _failure(gpu, error)
    except pynvml.NVMLError as error:
        yield _failure(str(index), error)


def _failure(gpu: str, error: Any) -> dict[str, Any]:
    return {"gpu": gpu, "error": _describe(error), "reason": _REASONS.get(error.value, "gpu_lost")}


def _describe(error: Any) -> str:
    return type(error).__name__.removeprefix("NVMLError_")


def _should_stay_open(devices: list[dict[str, Any]], opening_seconds: float) -> bool:
    """Whether to keep NVML open until the next reading.

    While NVML is open, no GPU can be reset or repartitioned, and the driver cannot be unloaded.

    That costs nothing if jobs hold every GPU anyway. Where they hold only some, it stays open only
    if opening it for each reading would leave those jobs unwatched for long.
    """
    ours = [each for each in devices if each.get("reason") != "gpu_no_access"]
    in_use = [bool(each.get("by_pid")) for each in ours]
    needs_reset = any(each.get("reason") == "gpu_lost" for each in ours)
    is_slow = opening_seconds > _SLOW_OPENING_SECONDS
    return any(in_use) and (all(in_use) or is_slow) and not needs_reset


class _Reader:
    """`reopening_seconds` in an answer is what the next one will cost, beyond the reading."""

    def __init__(self) -> None:
        self._is_open, self._opening_seconds = False, 0.0

    def __call__(self, _request: None) -> dict[str, Any]:
        was_open, began = self._is_open, time.monotonic()
        try:
            if not was_open:
                pynvml.nvmlInit()
                self._is_open = True
            driver = _text(_optional(pynvml.nvmlSystemGetDriverVersion) or "")
            cards = range(pynvml.nvmlDeviceGetCount())
            devices = [each for index in cards for each in _devices(index, driver)]
            if not was_open:  # NVML may wake a GPU only when it is first asked about it.
                self._opening_seconds = time.monotonic() - began
            if not _should_stay_open(devices, self._opening_seconds):
                self._is_open = False
                pynvml.nvmlShutdown()
        except pynvml.NVMLError as error:
            return {"error": _describe(error), "absent": error.value in _ABSENT}
        reopening = 0.0 if self._is_open else self._opening_seconds
        return {"driver": driver, "devices": devices, "reopening_seconds": reopening}


if __name__ == "__main__":
    serve("nvml", _Reader(), _DEADLINE)
