"""One thread that sleeps on a Unix socket, and one more for each conversation.

All that they need is imported here, on the job's own thread. An import on theirs would change
`sys.modules` under a job that is reading it.
"""

from __future__ import annotations

import _socket
import atexit
import os
import select
import sys

from . import conversation, gil, sockets, threads, unpatched

_MOST_CONNECTIONS = 16
_PAUSE_SECONDS = 0.5
_CONVERSATIONS_STACK = 8 << 20  # A collection runs the job's finalizers on it.

_socket_file = ""


def listen() -> None:
    """Start the thread. It never ends, which a subinterpreter that closes could not bear."""
    global _socket_file
    if not gil.is_main_interpreter() or not threads.has_room():
        return
    # The random part keeps others from taking the name first. Askers find it in /proc/net/unix.
    name = f"{sockets.SOCKET_NAME}-{os.getpid()}-{os.urandom(4).hex()}"
    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        listener.setblocking(False)
        if folder := os.environ.get(sockets.FOLDER_VARIABLE):
            os.makedirs(folder, 0o700, exist_ok=True)
            _socket_file = os.path.abspath(os.path.join(folder, name))
            listener.bind(_socket_file)
            atexit.register(threads.quietly, _remove_socket_file)
            # A DaemonSet's root may not write to others' files. Each peer's user is checked.
            os.chmod(_socket_file, 0o666)
        else:
            listener.bind("\0" + name)  # An abstract name leaves no file behind after a kill.
        listener.listen(_MOST_CONNECTIONS)
    except OSError:
        listener.close()
        return
    if not threads.start(threads.SMALL_STACK, _accept, sockets.own(listener)):
        sockets.close(listener)


def _accept(listener: _socket.socket) -> None:
    # A thread that waits in accept() reserves the lowest free descriptor, and the job's dup2()
    # to that number would fail.
    waiting = unpatched.poll()
    waiting.register(listener, select.POLLIN)
    while sockets.is_still_ours(listener) and waiting.poll() and sockets.is_still_ours(listener):
        try:
            descriptor, _ = listener._accept()  # type: ignore[attr-defined]
        except BlockingIOError:
            continue
        except OSError:  # The process has no descriptor to spare, which may pass.
            unpatched.sleep(_PAUSE_SECONDS)
            continue
        connection = sockets.own(_socket.socket(fileno=descriptor))
        peer = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        user = int.from_bytes(peer[4:8], sys.byteorder)
        if user not in (0, os.geteuid()) or len(sockets.owned) > _MOST_CONNECTIONS:
            sockets.close(connection)
        elif threads.has_room():
            if not threads.start(_CONVERSATIONS_STACK, _serve, connection):
                sockets.close(connection)
        else:
            threads.quietly(
                conversation.refuse, connection, "is too near the process's memory rlimit"
            )
            sockets.close(connection)
    sockets.close(listener)


def _serve(connection: _socket.socket) -> None:
    try:
        conversation.converse(connection)
    finally:
        sockets.close(connection)


def _leave_forked_child() -> None:
    """A fork has no agent until it connects to Ray or starts CUDA itself."""
    global _socket_file
    _socket_file = ""
    threads.quietly(conversation.end_inherited_look)
    for sock in list(sockets.owned):
        threads.quietly(sockets.close, sock)


def _remove_socket_file() -> None:
    if _socket_file:
        os.unlink(_socket_file)


os.register_at_fork(after_in_child=_leave_forked_child)
