"""The server's port, which `run` opens before it imports the server."""

import re
import socket
from typing import TYPE_CHECKING

from ray_memory_exporter.settings import ANY_LOCAL_PORT
from ray_memory_exporter.support.errors import UserError

if TYPE_CHECKING:
    from ray_memory_exporter.views.web.config import WatchedConfig

_BACKLOG = 1024


class Port:
    """Listens once it is built. That raises `UserError` for a bad address or config file."""

    def __init__(self, address: str, config_file: str | None) -> None:
        self.config: WatchedConfig | None = None
        if config_file:
            from ray_memory_exporter.views.web import config

            self.config = config.WatchedConfig(config_file)
        self.listeners = listen(address)
        host, port = self.listeners[0].getsockname()[:2]
        self.number: int = port
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        local = self.address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
        has_tls = self.config and self.config.current.tls
        self.local_url = f"{'https' if has_tls else 'http'}://{local}"

    def admit_owner_at(self, path: str) -> None:
        """Also listens on a Unix socket, with no TLS or password. Its folder must be private."""
        self.listeners.append(_without_blocking(socket.create_server(path, family=socket.AF_UNIX)))


def listen(address: str) -> list[socket.socket]:
    match = re.fullmatch(r"(?:\[([-:.%\w]+)\]|([^:\[\]/\s]*)):([0-9]{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise UserError(
            f"--web.listen-address must be HOST:PORT, [IPV6]:PORT or :PORT, not {address!r}"
        )
    try:
        if address == ANY_LOCAL_PORT:  # It is `run`'s, whose job would wait for Tornado's import.
            return [_without_blocking(socket.create_server(("127.0.0.1", 0)))]
        from tornado import netutil

        listeners = netutil.bind_sockets(
            int(match[3]), match[1] or match[2] or None, backlog=_BACKLOG
        )
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot listen on {address}: {cause}") from None
    if not listeners:  # Tornado skips IPv6 addresses that it cannot bind.
        raise UserError(f"cannot listen on {address}: this machine has no such address")
    return listeners


def _without_blocking(listener: socket.socket) -> socket.socket:
    listener.setblocking(False)
    return listener
