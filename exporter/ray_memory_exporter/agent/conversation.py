"""The fixed set of requests. Each is a line of JSON, and so is its answer."""

from __future__ import annotations

import _socket
import json
import time
from typing import Any

from . import heap, ray_worker
from .listener import is_still_ours

PROTOCOL = 1
_LONGEST_REQUEST = 1024
_PATIENCE = 30.0  # with an asker that has fallen silent
_TICK = 0.02


def converse(connection: _socket.socket) -> None:
    _send(connection, {"protocol": PROTOCOL})
    while line := _receive(connection):
        try:
            answer = _answer(json.loads(line))
        except Exception as error:
            answer = {"error": type(error).__name__}  # Its message could quote the job's data.
        _send(connection, answer)


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    name = request["do"]
    if name == "relieve":
        return heap.relieve()
    if name == "restart_policy":
        return ray_worker.restart_policy()
    return {"error": "unknown request"}


def _receive(connection: _socket.socket) -> bytes:
    """The next request, or nothing if the conversation is over."""
    line, deadline = b"", time.monotonic() + _PATIENCE
    while not line.endswith(b"\n"):
        if len(line) > _LONGEST_REQUEST or time.monotonic() > deadline:
            return b""
        if not is_still_ours(connection):
            return b""
        connection.settimeout(_TICK)
        try:
            part = connection.recv(_LONGEST_REQUEST)
        except _socket.timeout:
            continue
        if not part:
            return b""
        line += part
    return line


def _send(connection: _socket.socket, answer: dict[str, Any]) -> None:
    if is_still_ours(connection):
        connection.settimeout(_PATIENCE)
        # Without the flag, a dead asker would send SIGPIPE, which some jobs let kill them.
        connection.sendall(json.dumps(answer).encode() + b"\n", _socket.MSG_NOSIGNAL)
