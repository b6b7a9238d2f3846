"""Publishes what PyTorch's allocator holds, what each call adds to it, and its failures.

It begins when the job starts CUDA, and only reads: it imports no PyTorch, starts no device, and
resets and sets nothing. The job's threads read as a call begins and ends, and ours in between.
"""

from __future__ import annotations

import _socket
import _thread
import contextlib
import json
import os
import re
import struct
import time
from typing import Any

from . import allocator, gil, gpu_failures, threads, unpatched
from . import gpu_layout as layout
from .allocator import Counters, Device
from .bulletin import FRAME, Bulletin

_CALL_SECONDS, _IDLE_SECONDS, _SLOW_SECONDS = 0.05, 0.5, 2.0  # between two readings
_REPEATS = 8  # After so many calls alike, a method is no longer sampled closely.
_NOTHING = Counters()
_UNREAD_SECONDS = 30.0  # An exporter may not have seen an entry that is younger.
_MOST_INBOXES = 16


class Call:
    """One of Ray's calls, from its beginning."""

    __slots__ = ("before", "began", "highest", "is_sampled", "method", "owner", "places", "thread")

    def __init__(self, owner: str, method: str) -> None:
        self.owner, self.method = owner, method
        self.began, self.thread = time.time(), _thread.get_ident()
        self.is_sampled = _watch is None  # CUDA may start within it.
        # By device.
        self.before: dict[Device, Counters] = {}
        self.highest: dict[Device, int] = {}
        self.places: dict[Device, int] = {}  # of its entries in its method's row


class _Method:
    """A method's row on the bulletin, and what its calls so far have shown."""

    def __init__(self, at: int) -> None:
        self.at, self.next_place = at, 0
        self.entries = [(0.0, 0)] * layout.ENTRIES  # when each was written, and its rise
        self.kept: dict[Device, int] = {}
        self._last_ends: dict[Device, tuple[float, int]] = {}  # the time, and the level then
        # The bytes that each of the latest calls allocated in all, and the highest of their rises.
        self.known: dict[Device, tuple[int, int]] = {}
        self.repeats = 0  # calls in a row that allocated as much as the one before

    def rise(self, call: Call, device: Device, has_ended: bool) -> int:
        """Returns the most that a call has added, which is exact if it set PyTorch's record."""
        before, now = call.before.get(device, _NOTHING), device.counters
        is_record = now.peak != before.peak  # or the job has reset it within the call
        highest = max(call.highest.get(device, 0), now.peak if is_record else now.allocated)
        call.highest[device], rise = highest, max(0, highest - before.allocated)
        total, most = now.large_bytes - before.large_bytes, now.peak - before.allocated
        known_total, known = self.known.get(device, (-1, 0))
        is_alike = abs(total - known_total) <= known_total // 100
        if not is_record and (tensors := now.large_tensors - before.large_tensors) > 0:
            # Readings miss a brief peak. It is at least one of the call's tensors, and a call that
            # allocates just what earlier ones did is taken to rise as they did.
            rise = max(rise, min(most, known if is_alike else total // tensors))
        if has_ended:
            self.known[device] = known_total if is_alike else total, rise
            self.repeats = self.repeats + 1 if is_alike else 0
        return rise

    def kept_by_all(self, oldest: Call, device: Device, now: float, has_ended: bool) -> int:
        """Returns what the method's calls have kept, given the oldest of those that still run.

        It counts on from the last end, or calls that overlap would each count the same tensors.
        """
        ended, level = self._last_ends.get(device, (0.0, 0))
        if ended <= oldest.began:
            level = oldest.before.get(device, _NOTHING).allocated
        kept = self.kept.get(device, 0) + device.counters.allocated - level
        if has_ended:
            self.kept[device], self._last_ends[device] = kept, (now, device.counters.allocated)
        return kept

    def take_place(self, rise: int, now: float) -> int:
        """Returns the entry to overwrite: the oldest, unless it is larger and may be unread."""
        written, old_rise = self.entries[self.next_place]
        is_spared = now - written < _UNREAD_SECONDS and old_rise > 1.1 * rise
        place = (self.next_place + is_spared) % layout.ENTRIES
        self.next_place = (place + 1) % layout.ENTRIES
        return place


class _Watch:
    """Reads the devices, and writes the bulletin."""

    def __init__(self, module: Any, devices: list[Device]) -> None:
        self.devices, self._is_cuda = devices, module.__name__ == "torch.cuda"
        self.bulletin = Bulletin(layout.BULLETIN, layout.SIZE)
        self._used: list[Device] = []
        self._methods: dict[str, _Method] = {}
        self._entries = 0
        self._pinned: int | None = None
        self._figures: object = None
        self._encoded = b""
        self._sampled_at, self._is_idle = time.monotonic(), False
        self._alarm = unpatched.allocate_lock()  # The thread sleeps on it.
        self._alarm.acquire()
        self.failures = gpu_failures.Failures(module, devices, self.bulletin, running, self.publish)

    def read(self, everything: bool = False) -> list[Device]:
        """Reads and returns the devices in use, which are seldom more than one of the eight."""
        is_search = everything or not self._used
        for device in self.devices if is_search else self._used:
            if everything or device.may_have_changed():
                device.read()
        if is_search:
            self._used = [device for device in self.devices if device.was_used]
        return self._used

    def publish(self) -> None:
        devices = [(d.index, d.uuid, d.name, d.counters[:6]) for d in self.devices if d.was_used]
        if (devices, self._pinned) != self._figures:
            self._figures = devices, self._pinned
            self._encoded = json.dumps(self._figures).encode()[:-1][: layout.COUNTERS_SIZE - 100]
        counts = len(self._methods), self._entries, self.failures.count
        self.bulletin.post(0, b"%s, %d, %d, %d]" % (self._encoded, *counts))

    def begin(self, call: Call) -> None:
        call.before = {device: device.counters for device in self.read()}
        method = self._methods.get(call.method)
        if not method or method.repeats < _REPEATS:
            self._sampled_at, call.is_sampled = time.monotonic(), True
            if self._is_idle:
                self._is_idle = False
                with contextlib.suppress(RuntimeError):  # Another call has woken it.
                    self._alarm.release()

    def note(self, call: Call, device: Device, has_ended: bool) -> None:
        before, counters = call.before.get(device, _NOTHING), device.counters
        if counters == before and not (has_ended and call.method in self._methods):
            return
        if not (method := self._methods.get(call.method) or self._add(call.method)):
            return
        now, rise = time.time(), method.rise(call, device, has_ended)
        others = (each for each in running if each.method == call.method)
        oldest = min(next(others, call), call, key=lambda each: each.began)
        kept = method.kept_by_all(oldest, device, now, has_ended)
        if device not in call.places:
            call.places[device] = method.take_place(rise, now)
        place, ended = call.places[device], now if has_ended else 0
        method.entries[place] = now, rise
        self._entries += 1
        figures = self._entries, device.index, call.began, ended, before.allocated, rise, kept
        at = method.at + layout.NAME_SIZE + place * layout.ENTRY_SIZE
        self.bulletin.post(at, layout.ENTRY.pack(*figures))

    def _add(self, name: str) -> _Method | None:
        if len(self._methods) >= layout.METHODS:
            return None
        method = self._methods[name] = _Method(
            layout.ROWS_AT + len(self._methods) * layout.ROW_SIZE
        )
        self.bulletin.post(
            method.at, name.encode(errors="replace")[: layout.NAME_SIZE - FRAME.size]
        )
        return method

    def run(self) -> None:
        """Keeps the GIL except to sleep, so that the job's collector never runs on this thread."""
        all_read_at = 0.0
        gil.take()
        try:
            while True:
                is_recent = time.monotonic() - self._sampled_at < _SLOW_SECONDS
                self._is_idle = not is_recent and not any(call.is_sampled for call in running)
                pause = _IDLE_SECONDS if self._is_idle else _CALL_SECONDS
                gil.released(self._alarm.acquire, True, pause)
                if is_due := time.monotonic() - all_read_at >= _SLOW_SECONDS:
                    all_read_at = time.monotonic()
                with contextlib.suppress(Exception):
                    self._sample(is_due)
        finally:
            gil.give()

    def _sample(self, everything: bool) -> None:
        # An async actor can run thousands of calls at once, and the job waits while we note them.
        oldest = {call.method: call for call in reversed(running)}
        for device in self.read(everything):
            for call in oldest.values():
                self.note(call, device, False)
        self.failures.follow()
        self.publish()
        if everything and self._is_cuda and (pinned := allocator.pinned_bytes()) is not None:
            self._pinned = pinned


running: list[Call] = []  # oldest first
_watch: _Watch | None = None


def start(module: Any) -> None:
    """Begins to watch `torch.cuda` or its like, which the job is starting."""
    global _watch
    if (
        _watch is None
        and gil.is_main_interpreter()
        and threads.has_room()
        and (devices := allocator.find_devices(module))
    ):
        _watch = _Watch(module, devices)
        threads.start(threads.SMALL_STACK, _watch.run)
        _hand_to_exporters(_watch.bulletin.descriptor)


def begin_call(owner: str, method: str) -> Call:
    call = Call(owner, method)
    if _watch:
        _watch.begin(call)
    running.append(call)
    return call


def end_call(call: Call | None) -> None:
    """Publishes what a call took. It never raises."""
    if call and call in running:
        running.remove(call)
        if _watch:
            with contextlib.suppress(Exception):
                _watch.failures.end_call(call)
                for device in _watch.read():
                    _watch.note(call, device, True)
                _watch.publish()


def usage() -> dict[str, int]:
    """Returns the sum of all devices for a capture, if they can be read just now."""
    if not _watch or not all([device.read() for device in _watch.devices]):  # noqa: C419
        return {}
    return {
        "gpu_in_use": sum(device.counters.allocated for device in _watch.devices),
        "gpu_reserved": sum(device.counters.reserved for device in _watch.devices),
    }


def _hand_to_exporters(descriptor: int) -> None:
    """Sends the bulletin to each exporter, since a process can fail and end before any sweep."""
    with open("/proc/self/net/unix", "rb") as table:
        names = re.findall(rb" @(%s-[0-9a-f]{8})\n" % layout.INBOX.encode(), table.read())
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", descriptor))]
    for name in list(dict.fromkeys(names))[:_MOST_INBOXES]:
        inbox = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        with contextlib.closing(inbox), contextlib.suppress(OSError):
            inbox.setblocking(False)
            inbox.connect(b"\0" + name)
            peer = inbox.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
            if struct.unpack("iII", peer)[1] in (0, os.geteuid()):  # Anyone can take such a name.
                inbox.sendmsg([b"."], rights, _socket.MSG_NOSIGNAL)


def _leave_forked_child() -> None:
    global _watch
    if _watch:
        _watch.failures.forget()
    _watch = None
    running.clear()


os.register_at_fork(after_in_child=_leave_forked_child)
