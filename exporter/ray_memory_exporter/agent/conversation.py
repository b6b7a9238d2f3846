"""The fixed set of requests. Each is a line of JSON, and so is its answer."""

from __future__ import annotations

import _socket
import json
import time
from _thread import allocate_lock
from typing import TYPE_CHECKING, Any

from . import heap, restart
from .listener import in_forked_child, is_still_ours

if TYPE_CHECKING:
    from .look import Look

PROTOCOL = 1
_OF_A_LOOK = ("measure", "survey", "walk", "trace", "sites", "stop_tracing", "stores")
_LONGEST_REQUEST = 1024
_PATIENCE = 30.0  # with an asker that has fallen silent
_TICK = 0.02


class _Turn:
    """One look at a time, because tracing belongs to the whole process."""

    def __init__(self) -> None:
        self.lock = allocate_lock()
        self.look: Look | None = None
        self.is_wanted = False  # by another asker

    def end(self) -> None:
        look, self.look = self.look, None
        try:
            if look is not None:
                look.end()
        finally:
            self.is_wanted = False
            self.lock = allocate_lock()


_turn = _Turn()
in_forked_child.append(_turn.end)


def converse(connection: _socket.socket) -> None:
    _Conversation(connection).run()


class _Conversation:
    def __init__(self, connection: _socket.socket) -> None:
        self._connection = connection
        self._has_turn = False

    def run(self) -> None:
        try:
            self._send({"protocol": PROTOCOL})
            while line := self._receive():
                try:
                    answer = self._answer(json.loads(line)["do"])
                except Exception as error:
                    answer = {"error": type(error).__name__}  # Its text could quote the job's data.
                self._send(answer)
        finally:
            if self._has_turn:
                _turn.end()

    def _answer(self, request: str) -> dict[str, Any]:
        if request == "relieve":
            return heap.relieve()
        if request == "restart_policy":
            return restart.restart_policy()
        if request == "begin":
            if not self._has_turn and _turn.lock.acquire(blocking=False):
                self._has_turn = True
                from .look import Look

                _turn.look = Look()
            _turn.is_wanted = not self._has_turn
            return {"is_busy": not self._has_turn}
        if request in _OF_A_LOOK and self._has_turn:
            answer: dict[str, Any] = getattr(_turn.look, request)()
            return {**answer, "is_wanted": _turn.is_wanted}
        return {"error": "unknown request"}

    def _receive(self) -> bytes:
        """The next request, or nothing if the conversation is over."""
        line, deadline = b"", time.monotonic() + _PATIENCE
        while not line.endswith(b"\n"):
            if len(line) > _LONGEST_REQUEST or time.monotonic() > deadline:
                return b""
            if not is_still_ours(self._connection):
                return b""
            if self._has_turn and _turn.look:
                _turn.look.keep_limits()
            self._connection.settimeout(_TICK)
            try:
                part = self._connection.recv(_LONGEST_REQUEST)
            except _socket.timeout:
                continue
            if not part:
                return b""
            line += part
        return line

    def _send(self, answer: dict[str, Any]) -> None:
        if is_still_ours(self._connection):
            self._connection.settimeout(_PATIENCE)
            # Without the flag, a dead asker would send SIGPIPE, which some jobs let kill them.
            self._connection.sendall(json.dumps(answer).encode() + b"\n", _socket.MSG_NOSIGNAL)
