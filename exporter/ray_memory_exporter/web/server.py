"""The HTTP server. It runs on one event loop, so a stalled client holds no thread."""

import asyncio
import gzip
import json
import logging
import os
import re
import signal
import socket
from collections.abc import Callable

import tornado.httpserver
import tornado.netutil
import tornado.web

from ray_memory_exporter import __version__, shipped
from ray_memory_exporter.errors import UserError
from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.snapshot import Snapshot
from ray_memory_exporter.status.report import Json
from ray_memory_exporter.web.exposition import expose

log = logging.getLogger(__name__)

StatusView = Callable[[Snapshot], Json]

_SNAPSHOT_TIMEOUT = 9.0
_LANDING_PAGE = """<!doctype html><title>ray-memory-exporter</title>
<h1>ray-memory-exporter</h1><p><a href="metrics">Metrics</a> <a href="status.json">Status</a>
"""


def listen(address: str) -> list[socket.socket]:
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.%\w]+)\]|([^:\[\]/\s]*)):([0-9]{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise UserError(f"--web.listen-address must be HOST:PORT or :PORT, not {address!r}")
    try:
        return tornado.netutil.bind_sockets(int(match[3]), match[1] or match[2] or None)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot listen on {address}: {cause}") from None


class _Handler(tornado.web.RequestHandler):
    def initialize(self, monitor: Monitor, status: StatusView) -> None:
        self.monitor, self.status = monitor, status

    def set_default_headers(self) -> None:
        self.clear_header("Server")
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.set_header("X-Content-Type-Options", "nosniff")

    def compute_etag(self) -> None:
        return None

    async def send_view(self, view: Callable[[Snapshot], tuple[bytes, str]]) -> None:
        snapshot = await asyncio.wait_for(
            asyncio.wrap_future(self.monitor.request()), _SNAPSHOT_TIMEOUT
        )
        body, content_type = view(snapshot)
        if "gzip" in self.request.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, 1)
            self.set_header("Content-Encoding", "gzip")
        self.set_header("Content-Type", content_type)
        self.write(body)


class _Metrics(_Handler):
    async def get(self) -> None:
        await self.send_view(
            lambda snapshot: expose(snapshot, self.request.headers.get("Accept", ""))
        )


class _Status(_Handler):
    async def get(self) -> None:
        await self.send_view(lambda s: (json.dumps(self.status(s)).encode(), "application/json"))


class _Healthy(_Handler):
    def get(self) -> None:
        self.set_status(200 if self.monitor.is_healthy else 503)
        self.write("Healthy\n" if self.monitor.is_healthy else "The monitor has stopped\n")


class _Page(_Handler):
    def get(self) -> None:
        self.set_header("Content-Type", "text/html; charset=utf-8")
        self.write(_LANDING_PAGE)


class _Runbook(_Handler):
    def get(self, name: str) -> None:
        try:
            self.write((shipped.folder("runbooks") / name).read_bytes())
        except OSError:
            raise tornado.web.HTTPError(404) from None


async def _serve(sockets: list[socket.socket], monitor: Monitor, status: StatusView) -> None:
    routes = {
        "/": _Page,
        "/metrics": _Metrics,
        "/status.json": _Status,
        "/-/healthy": _Healthy,
        r"/runbooks/(\w+\.md)": _Runbook,
    }
    application = tornado.web.Application(
        [
            (path, handler, {"monitor": monitor, "status": status})
            for path, handler in routes.items()
        ],
        log_function=lambda _: None,
    )
    tornado.httpserver.HTTPServer(application).add_sockets(sockets)
    await asyncio.Event().wait()


def serve(monitor: Monitor, status: StatusView, address: str, web_config_file: str | None) -> int:
    sockets = listen(address)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    monitor.start()
    host, port = sockets[0].getsockname()[:2]
    log.info("ray-memory-exporter %s is listening on %s:%d", __version__, host, port)
    asyncio.run(_serve(sockets, monitor, status))
    return 0
