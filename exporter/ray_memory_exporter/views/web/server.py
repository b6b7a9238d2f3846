"""The HTTP server. It runs on one event loop, so a stalled client holds no thread."""

import asyncio
import contextlib
import logging
import re
import socket
import threading

from tornado.netutil import bind_sockets

from ray_memory_exporter.clock import Clock
from ray_memory_exporter.errors import UserError
from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.views.web.complaints import complain
from ray_memory_exporter.views.web.config import WatchedConfig
from ray_memory_exporter.views.web.connection import Service
from ray_memory_exporter.views.web.pool import Pool
from ray_memory_exporter.views.web.routes import Routes, StatusView

_BACKLOG = 1024
_RETRY_SECONDS = 0.05


class WebServer:
    """Binds its port when it is built, and answers from `start` on."""

    def __init__(
        self,
        monitor: Monitor,
        status: StatusView,
        address: str,
        web_config_file: str | None,
        clock: Clock,
    ) -> None:
        self._config = WatchedConfig(web_config_file)
        self._listeners = listen(address)
        host, port = self._listeners[0].getsockname()[:2]
        self.port: int = port
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._routes = Routes(monitor, status)
        # Windows' default loop cannot watch a socket without an extra thread.
        self._loop = asyncio.SelectorEventLoop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="web", daemon=True)

    def start(self) -> None:
        # Tornado logs each bad request in the client's own words. `complain` takes its place.
        logging.getLogger("tornado.general").disabled = True
        self._config.start()
        self._thread.start()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        pool = Pool()
        service = Service(pool, self._config, self._routes)
        tasks = {asyncio.create_task(_accept(each, pool, service)) for each in self._listeners}
        await self._stopping.wait()
        tasks |= asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for listener in self._listeners:
            listener.close()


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
