"""The fixed set of requests. Each is a line of JSON, and so is its answer.

A conversation keeps the GIL except while it waits. So the job's collector, which any allocation
can set off, does not run the job's finalizers on this thread.
"""

from __future__ import annotations

import _socket
import json
import select
import time
from collections.abc import Callable
from typing import Any

from . import gil, heap, restart, unpatched
from .look import Look
from .pace import OutOfTime
from .sockets import is_still_ours

PROTOCOL = 1
_OF_A_LOOK = ("measure", "survey", "walk", "trace", "sites", "stop_tracing", "stores")
_OF_THE_GUARD: dict[str, Callable[[], dict[str, Any]]] = {
    "relieve": heap.relieve,
    "restart_policy": restart.restart_policy,
    "references": restart.references,
    "drain": restart.drain,
}
_LONGEST_REQUEST = 1024
_PATIENCE = 30.0  # with an asker that has fallen silent
_TICK, _TRACED_TICK = 20, 4  # milliseconds


class _Turn:
    """One look at a time, because tracing belongs to the whole process."""

    def __init__(self) -> None:
        self.lock = unpatched.allocate_lock()
        self.look: Look | None = None
        self.is_wanted = False  # by another asker

    def end(self) -> None:
        look, self.look = self.look, None
        try:
            if look is not None:
                look.end()
        finally:
            self.is_wanted = False
            self.lock = unpatched.allocate_lock()


_turn = _Turn()
end_inherited_look = _turn.end


def converse(connection: _socket.socket) -> None:
    connection.setblocking(False)
    gil.take()
    try:
        _Conversation(connection).run()
    finally:
        gil.give()


def refuse(connection: _socket.socket, reason: str) -> None:
    """Turns an asker away. `reason` completes "The agent ..."."""
    connection.send(_line({"protocol": PROTOCOL, "refusal": reason}), _socket.MSG_NOSIGNAL)


def _line(answer: dict[str, Any]) -> bytes:
    return json.dumps(answer).encode() + b"\n"


class _Conversation:
    def __init__(self, connection: _socket.socket) -> None:
        self._connection = connection
        self._has_turn = False
        self._waiting = unpatched.poll()
        self._waiting.register(connection, select.POLLIN)

    def run(self) -> None:
        try:
            self._send({"protocol": PROTOCOL})
            while line := self._receive():
                try:
                    answer = self._answer(json.loads(line))
                except OutOfTime:
                    answer = {"is_late": True}
                except Exception as error:
                    answer = {"error": type(error).__name__}  # Its text could quote the job's data.
                self._send(answer)
        except OSError:  # The asker has gone.
            pass
        finally:
            if self._has_turn and _turn.look:
                _turn.look.stop_tracing()
            if self._has_turn:
                _turn.end()

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """Carries out one request.

        `seconds` is the most that a request may take or, for `begin`, an unasked look.
        """
        name, seconds = request["do"], float(request.get("seconds", "inf"))
        if name in _OF_THE_GUARD:
            return gil.released(_OF_THE_GUARD[name])
        if name == "begin":
            if not self._has_turn and _turn.lock.acquire(blocking=False):
                self._has_turn = True
                _turn.look = Look(seconds if "seconds" in request else None)
            _turn.is_wanted = not self._has_turn
            return {"is_busy": not self._has_turn, "can_walk": gil.CAN_BE_KEPT}
        if name in _OF_A_LOOK and self._has_turn and (look := _turn.look):
            look.pace.deadline = time.monotonic() + seconds
            look.pace.rest()  # for what earlier requests took
            answer: dict[str, Any] = getattr(look, name)()
            return {**answer, "is_wanted": _turn.is_wanted}
        return {"error": "unknown request"}

    def _receive(self) -> bytes:
        """The next request, or nothing if the conversation is over."""
        line, deadline = b"", time.monotonic() + _PATIENCE
        while not line.endswith(b"\n"):
            if len(line) > _LONGEST_REQUEST or time.monotonic() > deadline:
                return b""
            if self._wait():
                if not (part := gil.released(self._read)):
                    return b""
                line += part
        return line

    def _wait(self) -> object:
        if self._has_turn and (look := _turn.look):
            tick = _TRACED_TICK if look.pace.is_tracing else _TICK
            return look.pace.wait(self._waiting.poll, tick)
        return gil.released(self._waiting.poll, 1000)

    def _read(self) -> bytes:
        return self._connection.recv(_LONGEST_REQUEST) if is_still_ours(self._connection) else b""

    def _send(self, answer: dict[str, Any]) -> None:
        rest, deadline = _line(answer), time.monotonic() + _PATIENCE
        self._waiting.modify(self._connection, select.POLLOUT)
        while rest := rest[gil.released(self._write, rest) :]:
            while not self._wait():
                if time.monotonic() > deadline:
                    raise TimeoutError
        self._waiting.modify(self._connection, select.POLLIN)

    def _write(self, data: bytes) -> int:
        if not is_still_ours(self._connection):
            raise BrokenPipeError
        # Without the flag, a dead asker would send SIGPIPE, which some jobs let kill them.
        return self._connection.send(data, _socket.MSG_NOSIGNAL)
