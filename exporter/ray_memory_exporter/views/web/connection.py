"""One client's connection: the TLS handshake, then request after request."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from tornado.http1connection import HTTP1Connection, HTTP1ConnectionParameters
from tornado.httputil import (
    HTTPHeaders,
    HTTPMessageDelegate,
    RequestStartLine,
    ResponseStartLine,
)
from tornado.iostream import IOStream, SSLIOStream, StreamClosedError, UnsatisfiableReadError

from ray_memory_exporter.views.web.auth import Passwords, TooManyGuesses
from ray_memory_exporter.views.web.complaints import complain
from ray_memory_exporter.views.web.config import WatchedConfig
from ray_memory_exporter.views.web.pool import Pool
from ray_memory_exporter.views.web.routes import Response, Routes, plain
from ray_memory_exporter.views.web.tls import Tls

MAX_REQUEST_BYTES = 32 << 10
FIRST_REQUEST_SECONDS = 10.0
KEEP_ALIVE_SECONDS = 75.0  # Longer than a scrape interval, so that TLS is set up only once.
RESPONSE_SECONDS = 30.0
_KERNEL_BUFFER_BYTES = 64 << 10  # Left alone, it grows to megabytes for a client that never reads.
_HTTP = HTTP1ConnectionParameters(max_header_size=MAX_REQUEST_BYTES, max_body_size=0)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}
# A client that leaves, such as a TCP probe. Which one is raised depends on Python's release.
_HUNG_UP = (ssl.SSLEOFError, ssl.SSLZeroReturnError)
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="ray-memory-exporter", charset="UTF-8"'}

_Respond = Callable[[HTTP1Connection, RequestStartLine, HTTPHeaders], Awaitable[None]]


class _Exchange(HTTPMessageDelegate):
    """Responds as soon as the headers are in, since no request has a body."""

    def __init__(self, http: HTTP1Connection, respond: _Respond) -> None:
        self._http, self._respond = http, respond

    async def headers_received(
        self, start_line: RequestStartLine | ResponseStartLine, headers: HTTPHeaders
    ) -> None:
        assert isinstance(start_line, RequestStartLine)
        with contextlib.suppress(StreamClosedError):
            await self._respond(self._http, start_line, headers)

    def finish(self) -> None:
        self._http.finish()


def _has_body(headers: HTTPHeaders) -> bool:
    announced = "Transfer-Encoding" in headers or "Expect" in headers
    return announced or headers.get("Content-Length", "0") != "0"


class Service:
    def __init__(self, pool: Pool, config: WatchedConfig, routes: Routes) -> None:
        self._pool, self._config, self._routes = pool, config, routes
        self._passwords = Passwords()
        self._tasks: set[asyncio.Task[None]] = set()  # The loop holds them only weakly.

    def take(self, client: socket.socket, peer: str) -> None:
        tls = self._config.current.tls
        try:
            client.setblocking(False)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _KERNEL_BUFFER_BYTES)
            if tls:
                client = tls.context.wrap_socket(client, True, do_handshake_on_connect=False)
            stream = (SSLIOStream if tls else IOStream)(
                client, max_buffer_size=2 * MAX_REQUEST_BYTES, read_chunk_size=4096
            )
        except OSError:  # The client has gone already.
            client.close()
            return
        self._pool.add(stream)
        self._pool.wait_for_client(stream, FIRST_REQUEST_SECONDS)
        task = asyncio.create_task(self._converse(stream, tls, peer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _converse(self, stream: IOStream, tls: Tls | None, peer: str) -> None:
        try:
            if tls and not await self._shake_hands(stream, tls, peer):
                return
            while not stream.closed():
                http = HTTP1Connection(stream, False, _HTTP)
                if not await http.read_response(_Exchange(http, self._respond)):
                    break
                self._pool.wait_for_client(stream, KEEP_ALIVE_SECONDS)
        except (OSError, UnsatisfiableReadError):
            pass
        except Exception as error:
            complain("A request from %s could not be read: %s", peer, repr(error))
        finally:
            if isinstance(stream.error, UnsatisfiableReadError):
                complain("Refused a request from %s of over %s bytes", peer, MAX_REQUEST_BYTES)
            self._pool.close(stream)

    async def _shake_hands(self, stream: IOStream, tls: Tls, peer: str) -> bool:
        assert isinstance(stream, SSLIOStream)
        try:
            if not stream.closed():
                await stream.wait_for_handshake()
        except OSError:
            pass
        if stream.closed():
            error = stream.error
            if isinstance(error, ssl.SSLError) and not isinstance(error, _HUNG_UP):
                complain("The TLS handshake with %s failed: %s", peer, error)
            return False
        if not tls.allows(stream.socket.getpeercert()):
            complain("Refused %s: its certificate has none of client_allowed_sans", peer)
            return False
        return True

    async def _respond(
        self, http: HTTP1Connection, request: RequestStartLine, headers: HTTPHeaders
    ) -> None:
        stream = http.stream
        self._pool.wait_for_client(stream, RESPONSE_SECONDS)
        try:
            response = await self._refusal(request, headers)
            if not response:
                self._pool.keep(stream)
                response = await self._routes.get(request.path, headers)
        except Exception:
            complain("A request failed", exc_info=True)
            response = plain(500, "The exporter failed; see its log")
        fields = _HEADERS | {**response.headers, **self._config.current.headers}
        fields["Content-Length"] = str(len(response.body))
        if _has_body(headers):
            fields["Connection"] = "close"
        status = ResponseStartLine("", response.status, HTTPStatus(response.status).phrase)
        self._pool.wait_for_client(stream, RESPONSE_SECONDS, response.body)
        await http.write_headers(status, HTTPHeaders(fields))
        if request.method != "HEAD":
            await http.write(response.body)  # Apart from the headers, it is sent without a copy.
        if _has_body(headers):
            stream.close()

    async def _refusal(self, request: RequestStartLine, headers: HTTPHeaders) -> Response | None:
        if request.method not in ("GET", "HEAD"):
            return plain(405, "Only GET and HEAD are served", {"Allow": "GET, HEAD"})
        if _has_body(headers):
            return plain(413, "A request must not have a body")
        users, authorization = self._config.current.users, headers.get("Authorization", "")
        try:
            if users and not await self._passwords.admit(users, authorization):
                return plain(401, "Unauthorized", _CHALLENGE)
        except TooManyGuesses:
            complain("Too many passwords wait to be checked, so new ones are turned away")
            return plain(429, "Too many passwords wait to be checked", {"Retry-After": "5"})
        return None
