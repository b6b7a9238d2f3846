"""One thread that sleeps on a Unix socket. All the rest is imported at the first request.

Every Python process of a job pays for this file, so it uses the interpreter's built-in modules.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import atexit
import os
import select
import sys
from _thread import start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

SOCKET_NAME = "ray-memory-agent"
FOLDER_VARIABLE = "RAY_MEMORY_EXPORTER_AGENT_DIR"
_LAST_WORDS_VARIABLE = "RAY_MEMORY_EXPORTER_LAST_WORDS"
_MOST_CONNECTIONS = 16

# The listener and its connections, with their inodes. The job may close any descriptor and get
# the same number for a file of its own, so each is checked before it is used.
_sockets: dict[_socket.socket, int] = {}
_socket_file = ""
in_forked_child: list[Callable[[], None]] = []


def start() -> None:
    """Let `ray-memory-exporter why` look into this process. A second call does nothing."""
    if sys.platform != "linux" or hasattr(sys, "_ray_memory_agent"):
        return
    sys._ray_memory_agent = True  # type: ignore[attr-defined]
    os.register_at_fork(before=_excuse_own_thread, after_in_child=_restart_in_child)
    atexit.register(_quietly, _remove_socket_file)
    if path := os.environ.get(_LAST_WORDS_VARIABLE):
        atexit.register(_quietly, _write_last_words, path)
    _quietly(_listen)


def is_still_ours(sock: _socket.socket) -> bool:
    try:
        return os.fstat(sock.fileno()).st_ino == _sockets[sock]
    except (OSError, KeyError):
        return False


def _quietly(work: Callable[..., object], *arguments: object) -> None:
    try:  # noqa: SIM105 (contextlib takes longer to import than this file)
        work(*arguments)
    except BaseException:
        pass


def _listen() -> None:
    global _socket_file
    # The random part keeps others from taking the name first. Askers find it in /proc/net/unix.
    name = f"{SOCKET_NAME}-{os.getpid()}-{os.urandom(4).hex()}"
    listener = _own(_socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM))
    listener.setblocking(False)
    if folder := os.environ.get(FOLDER_VARIABLE):
        os.makedirs(folder, 0o700, exist_ok=True)
        _socket_file = os.path.abspath(os.path.join(folder, name))
        listener.bind(_socket_file)
        # A DaemonSet's root has no right to write to others' files. Each peer's user is checked.
        os.chmod(_socket_file, 0o666)
    else:
        listener.bind("\0" + name)  # An abstract name leaves no file behind after a kill.
    listener.listen(_MOST_CONNECTIONS)
    # The thread inherits the mask, so the job's signals never land on it.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        start_new_thread(_quietly, (_accept, listener))
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _own(sock: _socket.socket) -> _socket.socket:
    _sockets[sock] = os.fstat(sock.fileno()).st_ino
    return sock


def _close(sock: _socket.socket) -> None:
    if is_still_ours(sock):
        sock.close()
    else:
        sock.detach()
    _sockets.pop(sock, None)


def _accept(listener: _socket.socket) -> None:
    # A thread that waits in accept() reserves the lowest free descriptor, and the job's dup2()
    # to that number would fail.
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    while is_still_ours(listener) and waiting.poll() and is_still_ours(listener):
        try:
            descriptor, _ = listener._accept()  # type: ignore[attr-defined]
        except BlockingIOError:
            continue
        connection = _own(_socket.socket(fileno=descriptor))
        peer = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        user = int.from_bytes(peer[4:8], sys.byteorder)
        if user in (0, os.geteuid()) and len(_sockets) <= _MOST_CONNECTIONS:
            _quietly(start_new_thread, _quietly, (_serve, connection))
        else:
            _close(connection)
    _close(listener)


def _serve(connection: _socket.socket) -> None:
    try:
        from .conversation import converse

        converse(connection)
    finally:
        _close(connection)


def _excuse_own_thread() -> None:
    """Python warns of a fork beside other threads. A job that has none must not see that."""
    if sys.version_info >= (3, 12):
        _quietly(_hide_fork_warning)


def _hide_fork_warning() -> None:
    if len(os.listdir("/proc/self/task")) <= 1 + len(_sockets):
        import warnings

        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)


def _restart_in_child() -> None:
    global _socket_file
    _socket_file = ""
    for undo in in_forked_child:
        _quietly(undo)
    for sock in list(_sockets):
        _quietly(_close, sock)
    forker = sys._getframe().f_back
    if not forker or forker.f_code.co_name != "_execute_child":  # subprocess, about to exec
        _quietly(_listen)


def _remove_socket_file() -> None:
    if _socket_file:
        os.unlink(_socket_file)


def _write_last_words(path: str) -> None:
    """Give `run` the exception that ends the driver, which it cannot read off a terminal."""
    error = getattr(sys, "last_value", None)
    # Not after Ctrl-C: an import would make Python forget it, and exit with 1 instead of by SIGINT.
    if isinstance(error, Exception) and not sys.argv[0].endswith("default_worker.py"):
        import traceback

        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.write(text.encode(errors="backslashreplace")[-65536:])
