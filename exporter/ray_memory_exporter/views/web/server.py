"""The HTTP server. It runs on one event loop, so a stalled client holds no thread."""

import asyncio
import contextlib
import logging
import os
import re
import signal
import socket
from collections.abc import Iterator

from tornado.netutil import bind_sockets

from ray_memory_exporter import __version__
from ray_memory_exporter.errors import UserError
from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.views.web.complaints import complain
from ray_memory_exporter.views.web.config import WatchedConfig
from ray_memory_exporter.views.web.connection import Service
from ray_memory_exporter.views.web.pool import Pool
from ray_memory_exporter.views.web.routes import Routes, StatusView

log = logging.getLogger(__name__)

_BACKLOG = 1024
_RETRY_SECONDS = 0.05


def serve(monitor: Monitor, status: StatusView, address: str, web_config_file: str | None) -> int:
    """Serves until SIGTERM or Ctrl-C ends the process."""
    config = WatchedConfig(web_config_file)
    listeners = listen(address)
    # Tornado logs each bad request in the client's own words. `complain` takes its place.
    logging.getLogger("tornado.general").disabled = True
    pool = Pool()
    service = Service(pool, config, Routes(monitor, status))
    # Windows' default loop cannot watch a socket without an extra thread.
    with contextlib.closing(asyncio.SelectorEventLoop()) as loop, _exit_on_signal(loop):
        monitor.start()
        config.start()
        log.info("ray-memory-exporter %s is listening on %s", __version__, _name(listeners[0]))
        tasks = [loop.create_task(_accept(listener, pool, service)) for listener in listeners]
        loop.run_until_complete(asyncio.gather(*tasks))
    return 0


def listen(address: str) -> list[socket.socket]:
    match = re.fullmatch(r"(?:\[([-:.%\w]+)\]|([^:\[\]/\s]*)):([0-9]{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise UserError(
            f"--web.listen-address must be HOST:PORT, [IPV6]:PORT or :PORT, not {address!r}"
        )
    try:
        listeners = bind_sockets(int(match[3]), match[1] or match[2] or None, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot listen on {address}: {cause}") from None
    if not listeners:  # Tornado skips IPv6 addresses that it cannot bind.
        raise UserError(f"cannot listen on {address}: this machine has no such address")
    return listeners


def _name(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextlib.contextmanager
def _exit_on_signal(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Exits at once: an orderly exit could wait for ever for a thread stuck in a driver."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    # Handlers run on this thread only, so a signal that lands on another must wake the loop.
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        loop.add_reader(reader, reader.recv, 64)
        try:
            yield
        finally:
            signal.set_wakeup_fd(-1)


async def _accept(listener: socket.socket, pool: Pool, service: Service) -> None:
    """Unlike Tornado's own loop, this one keeps to a cap, and rests when descriptors run out."""
    while True:
        await _readable(listener)
        while pool.is_full and not pool.drop_longest_idle():
            await asyncio.sleep(_RETRY_SECONDS)
        try:
            client, peer = listener.accept()
        except (BlockingIOError, ConnectionError):
            continue
        except OSError as error:
            complain("Cannot accept a connection: %s", error.strerror)
            if not pool.drop_longest_idle():
                await asyncio.sleep(_RETRY_SECONDS)
        else:
            service.take(client, peer[0])


async def _readable(listener: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(listener)
