"""GET requests that are bounded in time and size, with no proxy and no redirect."""

import http.client
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

TIMEOUT_SECONDS = 10.0  # An exporter gives up on a reading after nine.


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls: bool = False
    prefix: str = ""
    login: str = field(default="", repr=False)  # user:password
    socket: str = ""  # a Unix socket that leads to the same server, with no TLS and no password

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https://' if self.tls else ''}{host}:{self.port}{self.prefix}"


class Refused(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class TooLarge(Exception):
    pass


def get(address: Address, path: str, headers: Mapping[str, str], limit: int) -> Iterator[bytes]:
    """Yields the body of an answer of 200 in pieces. It also raises what `http.client` does."""
    host, port, deadline = address.host, address.port, time.monotonic() + TIMEOUT_SECONDS
    connection = (
        http.client.HTTPSConnection(host, port, timeout=TIMEOUT_SECONDS, context=_tls_context())
        if address.tls and not address.socket
        else http.client.HTTPConnection(host, port, timeout=TIMEOUT_SECONDS)
    )
    try:
        if address.socket:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(TIMEOUT_SECONDS)
            connection.sock.connect(address.socket)
        connection.request("GET", address.prefix + path, headers=headers)
        with connection.getresponse() as response:
            if response.status != 200:
                raise Refused(response.status)
            while piece := response.read1(1 << 16):
                if (limit := limit - len(piece)) < 0:
                    raise TooLarge
                if time.monotonic() > deadline:
                    raise TimeoutError
                yield piece
            if response.length:
                raise http.client.IncompleteRead(b"")
    finally:
        connection.close()


@cache
def _tls_context() -> ssl.SSLContext:
    """Returns one for all requests, since loading the system's certificates is slow."""
    return ssl.create_default_context()
