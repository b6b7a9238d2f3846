"""Receives and reads what agent/gpu.py publishes. Any process can write one, so none is trusted."""

import contextlib
import json
import os
import socket
import struct
import threading
from collections import deque
from typing import Any

from ray_memory_exporter.agent import gpu_layout as layout
from ray_memory_exporter.model.gpu_readings import Allocator, Device, Failure, GpuCall, GpuProcess
from ray_memory_exporter.sources.bulletin import Bulletin, open_bulletin, unframe
from ray_memory_exporter.support.text import label, printable

_MOST_WAITING, _MOST_DEVICES = 128, 16
_LARGEST = 1 << 50
_MALFORMED = ValueError, TypeError, LookupError, RecursionError, OverflowError, struct.error


class Inbox:
    """A socket to which each process hands its bulletin as it starts CUDA.

    The kernel says who sent it. It has a thread, since closing what a stranger sent can hang.
    """

    def __init__(self) -> None:
        self.arrivals: deque[tuple[int, Bulletin]] = deque(maxlen=_MOST_WAITING)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{layout.INBOX}-{os.urandom(4).hex()}")
        self._socket.listen(_MOST_WAITING)
        threading.Thread(target=self._run, name="gpu-inbox", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                with self._socket.accept()[0] as sender:
                    self._receive(sender)
            except OSError:  # Out of descriptors, say.
                threading.Event().wait(0.1)

    def _receive(self, sender: socket.socket) -> None:
        sender.settimeout(1)
        pid = struct.unpack("iII", sender.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        for descriptor in socket.recv_fds(sender, 1, 1)[1]:
            bulletin = open_bulletin(f"/proc/self/fd/{descriptor}", layout.BULLETIN)
            os.close(descriptor)
            if bulletin and pid:  # It is 0 for a process outside the exporter's namespace.
                self.arrivals.append((pid, bulletin))


class GpuBulletin:
    """Failures before `since` were for an earlier exporter to count."""

    def __init__(self, bulletin: Bulletin, since: float) -> None:
        self._bulletin, self._since = bulletin, since
        self._devices: dict[int, Device] = {}
        self.allocators: dict[Device, Allocator] = {}
        self._pinned: int | None = None
        self._methods = self._entries = self._failures = 0  # as published
        self._entries_read = self._failures_read = 0
        self.unsettled: dict[int, float] = {}  # by a failure's number, its time

    @property
    def has_new_failure(self) -> bool:
        return self._failures > self._failures_read

    def refresh(self) -> None:
        """Reads the counters. If they are half written, the last ones stand."""
        with contextlib.suppress(*_MALFORMED):
            devices, pinned, *counts = json.loads(self._post(0, layout.COUNTERS_SIZE))
            found = {_size(each[0]): _device(each) for each in devices[:_MOST_DEVICES]}
            self._methods, self._entries, self._failures = map(_size, counts)
            self._devices = {index: device for index, (device, _) in found.items()}
            self.allocators, self._pinned = dict(found.values()), _optional_size(pinned)

    def read(self, pid: int, is_alive: bool) -> GpuProcess:
        """A living process keeps the counters of the last `refresh`, which fit the driver's."""
        earlier = self.allocators if is_alive else {}
        self.refresh()
        allocators = self.allocators | earlier
        calls = self._new_calls() if self._entries != self._entries_read else []
        return GpuProcess(pid, is_alive, allocators, self._pinned, calls, self._new_failures())

    def _post(self, offset: int, size: int) -> bytes:
        return self._bulletin.read(offset, size) or b""

    def _new_calls(self) -> list[GpuCall]:
        found = []
        for row in range(min(self._methods, layout.METHODS)):
            raw = self._bulletin.raw(layout.ROWS_AT + row * layout.ROW_SIZE, layout.ROW_SIZE)
            for at in range(layout.NAME_SIZE, layout.ROW_SIZE, layout.ENTRY_SIZE):
                with contextlib.suppress(*_MALFORMED):
                    post = unframe(raw[at : at + layout.ENTRY_SIZE]) or b""
                    entry = layout.Entry(*layout.ENTRY.unpack(post))
                    if self._entries_read < entry.number <= self._entries:
                        names = label(unframe(raw) or b""), self._devices[entry.device]
                        times = _time(entry.began), _time(entry.ended) or None
                        sizes = _size(entry.level), _size(entry.rise), entry.kept
                        found.append((entry.number, GpuCall(*names, *times, *sizes)))
        self._entries_read = self._entries
        return [call for _, call in sorted(found, key=lambda each: each[0])]

    def _new_failures(self) -> list[Failure]:
        oldest = max(1, self._failures - layout.FAILURES + 1)
        self.unsettled = {n: time for n, time in self.unsettled.items() if n >= oldest}
        found = []
        for number in (
            *self.unsettled,
            *range(max(oldest, self._failures_read + 1), self._failures + 1),
        ):
            at = layout.FAILURES_AT + number % layout.FAILURES * layout.FAILURE_SIZE
            with contextlib.suppress(*_MALFORMED):
                failure = _failure(json.loads(self._post(at, layout.FAILURE_SIZE)))
                if failure.number != number or (
                    number in self.unsettled and failure.was_caught is None
                ):
                    continue
                unread = max(0, number - self._failures_read - 1)
                self._failures_read = max(self._failures_read, number)
                self.unsettled.pop(number, None)
                if failure.time >= self._since:
                    found.append(failure._replace(unread=unread))
                    if failure.was_caught is None:
                        self.unsettled[number] = failure.time
        return found


def _size(value: Any) -> int:
    if type(value) is not int or not 0 <= value < _LARGEST:
        raise ValueError(value)
    return value


def _optional_size(value: Any) -> int | None:
    return None if value is None else _size(value)


def _time(value: Any) -> float:
    _size(int(value))
    return float(value)


def _device(published: Any) -> tuple[Device, Allocator]:
    _, uuid, name, counters = published
    allocated, reserved, fragments, pools, retries, errors = map(_size, counters)
    allocator = Allocator(allocated, reserved, fragments, pools, 0, retries, errors)
    return Device(label(str(uuid)), label(str(name))), allocator


def _failure(record: Any) -> Failure:
    was_caught = record["was_caught"]
    return Failure(
        _size(record["number"]),
        _time(record["time"]),
        _size(record["pid"]),
        tuple(map(_size, record["ancestors"])),
        label(str(record["rank"])),
        label(str(record["actor"]).rpartition(".")[2]),
        label(str(record["method"])),
        printable(str(record["line"])),
        bool(record["is_in_backward"]),
        *_device(record["device"]),
        min(_LARGEST, max(0, int(record["request"]))),  # A fault in a shape can ask for any size.
        _size(record["free"]),
        _size(record["total"]),
        _optional_size(record["limit"]),
        bool(record["has_expandable_segments"]),
        {_size(pid): _size(held) for pid, held in record["holders"] or ()},
        None if was_caught is None else bool(was_caught),
    )
