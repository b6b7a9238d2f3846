"""Publishes the state of a GPU at each of the allocator's out-of-memory errors, and what followed.

PyTorch calls the observer on the thread that asked, before the error unwinds, so the tensors are
still alive. An exception from the observer would replace the job's error.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import json
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from . import allocator, frames, ray_worker, unpatched
from . import gpu_layout as layout
from .allocator import Device
from .bulletin import FRAME, Bulletin
from .user_code import is_agents

if TYPE_CHECKING:
    from .gpu import Call

_READ_ATTEMPTS, _READ_PAUSE_SECONDS = 20, 0.005
_MOST_LISTED, _MOST_HOLDERS, _MOST_ANCESTORS, _LONGEST_CHAIN = 256, 32, 6, 16
_LONGEST_TEXT = 100  # JSON can take 12 bytes for a character, and the record must fit.
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class _Open(NamedTuple):
    """A failure of which it is not yet known whether the job caught it."""

    record: dict[str, Any]
    thread: int
    call: Call | None
    device: Device
    tensors: int  # allocated until then
    last_error: int  # the id of the last one that reached the top of the program

    @property
    def has_gone_on(self) -> bool:
        """Whether the process has allocated tensors since."""
        return self.device.counters.large_tensors > self.tensors


class Failures:
    """Observes a process's failed allocations, and finds out whether it caught each."""

    def __init__(
        self,
        module: Any,
        devices: list[Device],
        bulletin: Bulletin,
        running: list[Call],
        publish: Callable[[], None],
    ) -> None:
        self._devices, self._bulletin = devices, bulletin
        self._running, self._publish = running, publish
        self.count = 0
        self._open: dict[int, _Open] = {}  # by thread
        self._follows_ray = False
        package, _, kind = module.__name__.partition(".")
        attach = getattr(
            sys.modules[f"{package}._C"], f"_{kind}_attach_out_of_memory_observer", None
        )
        if attach:
            attach(self._observe)
            atexit.register(self._exit)

    def _observe(self, *arguments: int) -> None:
        try:  # noqa: SIM105 (one more call could overflow the stack outside the guard)
            self._record(*arguments[:4])
        except Exception:
            pass

    def _record(self, index: int, request: int, allowed: int, free: int) -> None:
        device = self._devices[index]
        for _ in range(_READ_ATTEMPTS):
            if device.read(has_just_failed=True):
                break
            unpatched.sleep(_READ_PAUSE_SECONDS)
        is_in_backward = sys.modules["torch._C"]._current_graph_task_id() != -1
        thread, stack = _asker(is_in_backward)
        call = _call_of(thread, [function for _, _, function in stack], self._running[::-1])
        if call:  # The error frees its tensors, often before any other reading.
            call.highest[device] = max(call.highest.get(device, 0), device.counters.allocated)
        worker, total = ray_worker.worker(), device.properties.total_memory
        record = {
            "time": time.time(),
            "pid": os.getpid(),
            "ancestors": _ancestors(),
            "rank": os.environ.get("RANK", "")[:16],
            "actor": call.owner[-_LONGEST_TEXT:]
            if call and getattr(worker, "actors", None)
            else "",
            "method": call.method[:_LONGEST_TEXT] if call else "",
            "line": _line(stack)[-_LONGEST_TEXT:],
            "is_in_backward": is_in_backward,
            "device": (device.index, device.uuid, device.name, device.counters[:6]),
            "request": request,
            "free": free,
            "total": total,
            "limit": allowed if allowed < 0.999 * total else None,
            "has_expandable_segments": "expandable_segments:True" in allocator.settings(),
            "holders": _holders(device),
            "was_caught": None,
        }
        self._settle(thread, True)  # It has gone on to ask again.
        self.count += 1
        record["number"] = self.count
        tensors = device.counters.large_tensors
        self._open[thread] = _Open(record, thread, call, device, tensors, id(_last_error()))
        self._post(record)
        self._publish()
        if call:
            self._follow_ray()

    def _post(self, record: dict[str, Any]) -> None:
        if record["number"] > self.count - layout.FAILURES:
            at = layout.FAILURES_AT + record["number"] % layout.FAILURES * layout.FAILURE_SIZE
            self._bulletin.post(at, json.dumps(record).encode()[: layout.FAILURE_SIZE - FRAME.size])

    def _settle(self, thread: int, was_caught: bool) -> None:
        if failure := self._open.pop(thread, None):
            self._post({**failure.record, "was_caught": was_caught})

    def _follow_ray(self) -> None:
        """Hooks the error that Ray makes when an exception leaves a call, to learn that one did."""
        if self._follows_ray:
            return
        self._follows_ray, kind = True, sys.modules["ray.exceptions"].RayTaskError
        original = kind.__init__

        def note_error(error: Any, *arguments: Any, **options: Any) -> None:
            original(error, *arguments, **options)
            with contextlib.suppress(Exception):
                for failure in list(self._open.values()):
                    if failure.call and "out of memory" in error.traceback_str:
                        self._settle(failure.thread, False)

        kind.__init__ = note_error

    def end_call(self, call: Call) -> None:
        for failure in list(self._open.values()):
            if failure.call is call:
                self._settle(failure.thread, True)

    def follow(self) -> None:
        """Looks whether an error has reached the top of the program, or has ended its thread."""
        for failure in list(self._open.values()):
            if id(error := _last_error()) != failure.last_error:
                # A search for a batch size is not to blame for another error, hours later.
                self._settle(failure.thread, failure.has_gone_on and not _is_out_of_memory(error))
            elif failure.thread not in sys._current_frames():
                self._settle(failure.thread, failure.has_gone_on)

    def _exit(self) -> None:
        with contextlib.suppress(Exception):
            self.follow()
            # `multiprocessing` catches a child's error, so there a clean exit proves nothing.
            if not getattr(sys.modules.get("multiprocessing.process"), "_parent_process", None):
                for failure in list(self._open.values()):
                    self._settle(failure.thread, failure.has_gone_on or not failure.call)

    def forget(self) -> None:
        self._open.clear()


def _ancestors() -> list[int]:
    """Returns their pids, nearest first. The exporter may never have seen even the parent."""
    found = [os.getppid()]
    with contextlib.suppress(OSError):
        while found[-1] > 1 and len(found) < _MOST_ANCESTORS:
            with open(f"/proc/{found[-1]}/stat", "rb") as stat:
                found.append(int(stat.read().rpartition(b")")[2].split()[1]))
    return found


def _last_error() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an error is the allocator's, or was raised because of that."""
    for _ in range(_LONGEST_CHAIN):
        if error is None or type(error).__name__ == "OutOfMemoryError":
            return error is not None
        error = error.__context__ if error.__cause__ is None else error.__cause__
    return False


def _asker(is_in_backward: bool) -> tuple[int, list[tuple[str, int, str]]]:
    """The job's thread that is waiting for the memory, and its stack from the innermost frame.

    `backward()` runs on a thread of autograd's own, which has none of the job's frames.
    """
    thread, frame = _thread.get_ident(), sys._getframe(1)
    for name, innermost in frames.threads().items() if is_in_backward else ():
        code = innermost.f_code
        if "/torch/autograd/" in code.co_filename and "_execution_engine" in code.co_names:
            thread, frame = int(name), innermost
    stack = frames.of_thread(frame).values()
    lines = [(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in stack]
    return thread, [line for line in reversed(lines) if not is_agents(line[0])]


def _call_of(thread: int, functions: list[str], newest_first: list[Call]) -> Call | None:
    """Returns the call that a thread works for, given the functions on its stack.

    An async actor's calls run on a thread that is none of theirs, so there the names tell. A
    wrapper may have put a prefix on the name, as verl's does.
    """

    def fits(call: Call) -> tuple[bool, bool, bool]:
        is_wrapped = any(call.method.endswith(f"_{name}") for name in functions)
        return call.thread == thread, call.method in functions, is_wrapped

    return max(newest_first, key=fits, default=None)


def _line(stack: list[tuple[str, int, str]]) -> str:
    """Returns the job's own innermost line or, if all is installed, that outside PyTorch."""
    for foreign in ("-packages/", "-packages/torch/"):
        for file, line, _ in stack:
            is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
            if foreign not in file and not is_standard and "/ray/_private/" not in file:
                return f"{file}:{line}"
    return ""


class _Holder(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("held", ctypes.c_ulonglong))


def _holders(device: Device) -> list[tuple[int, int]] | None:
    """Returns each pid's bytes on the card, by the calls to NVML that PyTorch has just made."""
    try:
        nvml, card = ctypes.CDLL("libnvidia-ml.so.1", os.RTLD_NOLOAD), ctypes.c_void_p()
        properties = device.properties
        if hasattr(properties, "pci_bus_id"):
            place = properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id
            failed = nvml.nvmlDeviceGetHandleByPciBusId_v2(
                b"%08X:%02X:%02X.0" % place, ctypes.byref(card)
            )
        else:
            failed = nvml.nvmlDeviceGetHandleByUUID(
                f"GPU-{device.uuid}".encode(), ctypes.byref(card)
            )
        count, found = ctypes.c_uint(_MOST_LISTED), (_Holder * _MOST_LISTED)()
        if failed or nvml.nvmlDeviceGetComputeRunningProcesses(card, ctypes.byref(count), found):
            return None
    except (OSError, AttributeError):
        return None
    holders = [(each.pid, each.held) for each in found[: count.value] if 0 < each.held < 1 << 60]
    return sorted(holders, key=lambda each: (each[0] != os.getpid(), -each[1]))[:_MOST_HOLDERS]
