"""Tornado's HTTP server, on a thread of its own. A stalled client holds no thread."""

import asyncio
import contextlib
import logging
import socket
import ssl
import threading
from collections.abc import Callable

from tornado.http1connection import HTTP1ServerConnection
from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPConnection, HTTPMessageDelegate
from tornado.iostream import IOStream, SSLIOStream, UnsatisfiableReadError

from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.views.status import Status
from ray_memory_exporter.views.web import limits
from ray_memory_exporter.views.web.auth import Passwords, is_owner
from ray_memory_exporter.views.web.bodies import Bodies
from ray_memory_exporter.views.web.config import WatchedConfig
from ray_memory_exporter.views.web.limits import complain
from ray_memory_exporter.views.web.port import Port
from ray_memory_exporter.views.web.routes import Served, application
from ray_memory_exporter.views.web.tls import Tls

_RETRY_SECONDS = 0.05
_KERNEL_BUFFER_BYTES = 64 << 10  # Left alone, it grows to megabytes for a client that never reads.
# A client that leaves, such as a TCP probe. Which one is raised depends on Python's release.
_HUNG_UP = (ssl.SSLEOFError, ssl.SSLZeroReturnError)


class WebServer:
    """Answers on its port from `start` on."""

    def __init__(
        self, monitor: Monitor, status: Status, port: Port, more_metrics: Callable[[], str]
    ) -> None:
        config = port.config or WatchedConfig(None)
        bodies = Bodies(status.report, more_metrics)
        self._site = Served(monitor, status, bodies, config, Passwords(), limits.Connections())
        self._listeners, self.port, self.address = port.listeners, port.number, port.address
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="web", daemon=True)

    def start(self) -> None:
        # Tornado logs each bad request in the client's own words. `complain` takes its place.
        logging.getLogger("tornado.general").disabled = True
        self._site.config.start()
        # Windows' default loop cannot watch a socket without an extra thread.
        self._loop = asyncio.SelectorEventLoop()
        self._thread.start()

    def stop(self) -> None:
        self._site.config.stop()
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        server = _CappedServer(self._site)
        accepting = [asyncio.create_task(server.accept(each)) for each in self._listeners]
        await self._stopping.wait()
        await self._site.end.announce()
        self._site.connections.close_all()
        tasks = {*accepting, *asyncio.all_tasks()} - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for listener in self._listeners:
            listener.close()


class _CappedServer(HTTPServer):
    """Tornado's own loop accepts without limit, and spins when descriptors run out."""

    def initialize(self, site: Served) -> None:  # type: ignore[override]
        super().initialize(
            application(site), max_header_size=limits.MAX_REQUEST_BYTES, max_body_size=0
        )
        self._config, self._capped = site.config, site.connections
        self._handshakes: set[asyncio.Task[None]] = set()  # The loop holds them only weakly.

    async def accept(self, listener: socket.socket) -> None:
        while True:
            try:
                client, peer = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                if not isinstance(error, ConnectionError):
                    complain("Cannot accept a connection: %s", error.strerror)
                self._capped.drop_longest_idle()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            while self._capped.is_full and not self._capped.drop_longest_idle():
                await asyncio.sleep(_RETRY_SECONDS)
            self._take(client, peer)
            await asyncio.sleep(0)  # In a flood, those already taken get their turn.

    def _take(self, client: socket.socket, peer: tuple[str, int]) -> None:
        tls = None if is_owner(client) else self._config.current.tls
        try:
            if not is_owner(client):
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _KERNEL_BUFFER_BYTES)
            if tls:
                client = tls.context.wrap_socket(client, True, do_handshake_on_connect=False)
            stream = (SSLIOStream if tls else IOStream)(
                client, max_buffer_size=2 * limits.MAX_REQUEST_BYTES, read_chunk_size=4096
            )
        except OSError:  # The client has gone already.
            client.close()
            return
        self._capped.add(stream)
        task = asyncio.create_task(self._admit(stream, tls, peer))
        self._handshakes.add(task)
        task.add_done_callback(self._handshakes.discard)

    async def _admit(self, stream: IOStream, tls: Tls | None, peer: tuple[str, int]) -> None:
        if (not tls or await _shake_hands(stream, tls, peer[0])) and not stream.closed():
            self.handle_stream(stream, peer)
        else:
            self._capped.close(stream)

    def start_request(self, server_conn: object, request: HTTPConnection) -> HTTPMessageDelegate:
        """Tornado calls this when it begins to wait for each request."""
        assert isinstance(server_conn, HTTP1ServerConnection)
        self._capped.wait_for_request(server_conn.stream)
        return super().start_request(server_conn, request)

    def on_close(self, server_conn: object) -> None:
        assert isinstance(server_conn, HTTP1ServerConnection)
        if isinstance(server_conn.stream.error, UnsatisfiableReadError):
            peer = server_conn.context
            complain("Refused a request from %s of over %s bytes", peer, limits.MAX_REQUEST_BYTES)
        self._capped.close(server_conn.stream)
        super().on_close(server_conn)


async def _shake_hands(stream: IOStream, tls: Tls, peer: str) -> bool:
    assert isinstance(stream, SSLIOStream)
    with contextlib.suppress(OSError):
        if not stream.closed():
            await stream.wait_for_handshake()
    if stream.closed():
        if isinstance(stream.error, ssl.SSLError) and not isinstance(stream.error, _HUNG_UP):
            complain("The TLS handshake with %s failed: %s", peer, stream.error)
        return False
    if not tls.allows(stream.socket.getpeercert()):
        complain("Refused %s: its certificate has none of client_allowed_sans", peer)
        return False
    return True
