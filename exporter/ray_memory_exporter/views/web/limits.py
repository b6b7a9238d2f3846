"""The limits on clients: their number, their time, their memory and their lines in the log."""

import asyncio
import contextlib
import logging
import socket
import struct
import sys
from typing import NamedTuple

from tornado.iostream import IOStream

from ray_memory_exporter.support.text import printable

MAX_CONNECTIONS = 128
MAX_REQUEST_BYTES = 32 << 10
MAX_UNSENT_BYTES = 4 << 20
FIRST_REQUEST_SECONDS = 10.0
KEEP_ALIVE_SECONDS = 75.0  # Longer than a scrape interval, so that TLS is set up only once.
RESPONSE_SECONDS = 30.0
SWEEP_SECONDS = 9.0  # Prometheus waits for ten.
END_WAIT_SECONDS = 25.0  # Proxies give up on a silent request after 30 or more.
LAST_ANSWER_SECONDS = 2.0
_GRACE_SECONDS = 0.05  # In a crowd of good clients, each gets the time to make its request.
_RESET_ON_CLOSE = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
log = logging.getLogger(__name__)

_QUIET_SECONDS = 60.0
_quiet_until: dict[str, float] = {}


class _Wait(NamedTuple):
    since: float
    timeout: asyncio.TimerHandle
    body: bytes  # what the client has yet to take


def _now() -> float:
    return asyncio.get_running_loop().time()


def _capacity() -> int:
    """Clients get a quarter of the descriptors at most; the sweep needs some too."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if limit < 0 else min(MAX_CONNECTIONS, max(1, limit // 4))


class Connections:
    """A connection is idle while it is the client's turn, whether to write or to read."""

    def __init__(self) -> None:
        self._open: set[IOStream] = set()
        self._idle: dict[IOStream, _Wait] = {}  # longest first

    @property
    def is_full(self) -> bool:
        return len(self._open) >= _capacity()

    def add(self, stream: IOStream) -> None:
        self._open.add(stream)
        self.wait_for_client(stream, FIRST_REQUEST_SECONDS)

    def close_all(self) -> None:
        for stream in list(self._open):
            self.close(stream)

    def wait_for_request(self, stream: IOStream) -> None:
        """The wait for the first one began with the connection, and goes on."""
        wait = self._idle.get(stream)
        if not wait or wait.body:
            self.wait_for_client(stream, KEEP_ALIVE_SECONDS)

    def close(self, stream: IOStream) -> None:
        wait = self._end_wait(stream)
        if wait and wait.body and not stream.closed():
            with contextlib.suppress(OSError):  # Or the kernel would keep the rest for minutes.
                stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._open.discard(stream)
        stream.close()

    def wait_for_client(self, stream: IOStream, seconds: float, body: bytes = b"") -> None:
        """Closes the connection after `seconds`, or sooner if its place is needed."""
        self._end_wait(stream)
        if stream in self._open:
            timeout = asyncio.get_running_loop().call_later(seconds, self.close, stream)
            self._idle[stream] = _Wait(_now(), timeout, body)
            if body:
                self._limit_unsent(body)

    def keep(self, stream: IOStream) -> None:
        """It is the server's turn, so the connection keeps its place."""
        self._end_wait(stream)

    def drop_longest_idle(self) -> bool:
        stream, wait = next(iter(self._idle.items()), (None, None))
        if not stream or not wait or _now() - wait.since < _GRACE_SECONDS:
            return False
        complain("%s connections are open, so the longest idle ones are closed", len(self._open))
        self.close(stream)
        return True

    def _end_wait(self, stream: IOStream) -> _Wait | None:
        wait = self._idle.pop(stream, None)
        if wait:
            wait.timeout.cancel()
        return wait

    def _limit_unsent(self, newest: bytes) -> None:
        """Clients share a body, but each slow one can keep a different old body alive."""
        counted, total, now = {id(newest)}, 0, _now()
        for stream, wait in reversed(list(self._idle.items())):
            if not wait.body or id(wait.body) in counted:
                continue
            # Those that began within a second are being served, however large the body is.
            if total + len(wait.body) > MAX_UNSENT_BYTES and now - wait.since > 1:
                self.close(stream)
            else:
                counted.add(id(wait.body))
                total += len(wait.body)


def complain(template: str, *details: object, exc_info: bool = False) -> None:
    """Logs what a client caused: each template at most once a minute, cut short and escaped."""
    now = asyncio.get_running_loop().time()
    if now >= _quiet_until.get(template, now):
        _quiet_until[template] = now + _QUIET_SECONDS
        shown = (printable(str(detail)[:200]) for detail in details)
        log.warning(template, *shown, exc_info=exc_info)
