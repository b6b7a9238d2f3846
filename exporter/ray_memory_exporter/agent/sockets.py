"""The agent's sockets. The job may close any descriptor and get its number for a file of its own,
so each is checked before it is used."""

from __future__ import annotations

import _socket

SOCKET_NAME = "ray-memory-agent"
FOLDER_VARIABLE = "RAY_MEMORY_EXPORTER_AGENT_DIR"

owned: dict[_socket.socket, object] = {}  # each with its address, which has a random part


def own(sock: _socket.socket) -> _socket.socket:
    owned[sock] = sock.getsockname()
    return sock


def is_still_ours(sock: _socket.socket) -> bool:
    try:
        return bool(sock.getsockname() == owned[sock])
    except (OSError, KeyError):
        return False


def close(sock: _socket.socket) -> None:
    if is_still_ours(sock):
        sock.close()
    else:
        sock.detach()
    owned.pop(sock, None)
