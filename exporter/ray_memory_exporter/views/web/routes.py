"""What each path answers."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tornado.http1connection import HTTP1Connection
from tornado.iostream import IOStream, StreamClosedError
from tornado.web import Application, HTTPError, RequestHandler, stream_request_body

from ray_memory_exporter.monitor import Moment, Monitor
from ray_memory_exporter.support import shipped
from ray_memory_exporter.views.status import Status
from ray_memory_exporter.views.status_processes import COLUMNS
from ray_memory_exporter.views.web import limits
from ray_memory_exporter.views.web.auth import Passwords, TooManyGuesses, is_owner
from ray_memory_exporter.views.web.bodies import Bodies, View, json_body
from ray_memory_exporter.views.web.config import WatchedConfig
from ray_memory_exporter.views.web.limits import complain

_PAGE = Path(__file__).with_name("page")
_TEXT, _HTML = "text/plain; charset=utf-8", "text/html; charset=utf-8"
_JSON = "application/json"
_CONTENT_TYPES = {
    ".html": _HTML,
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}
_ERROR_HEADERS = {
    401: ("WWW-Authenticate", 'Basic realm="ray-memory-exporter", charset="UTF-8"'),
    405: ("Allow", "GET, HEAD"),
    429: ("Retry-After", "5"),
}
_ERRORS = {
    401: "Unauthorized",
    404: "Not found. There are /, /metrics, /status.json and /-/healthy",
    405: "Only GET and HEAD are served",
    413: "A request must not have a body",
    429: "Too many passwords wait to be checked",
    500: "The exporter failed; see its log",
}
_RUNBOOK_HEAD = (
    '<!doctype html><html lang="en"><meta name="viewport" content="width=device-width">'
    '<title>{}</title><link rel="stylesheet" href="../page/runbook.css">'
    '<link rel="icon" href="../page/icon.svg">\n'
)


class JobEnd:
    """Pages wait on a request for the end of the job, since nothing answers after it."""

    def __init__(self) -> None:
        self.has_come = asyncio.Event()
        self.waiting: set[asyncio.Task[Any]] = set()

    async def announce(self) -> None:
        self.has_come.set()
        if self.waiting:
            await asyncio.wait(self.waiting, timeout=limits.LAST_ANSWER_SECONDS)


@dataclass(frozen=True)
class Served:
    """What all requests share."""

    monitor: Monitor
    status: Status
    bodies: Bodies
    config: WatchedConfig
    passwords: Passwords
    connections: limits.Connections
    end: JobEnd = field(default_factory=JobEnd)


@stream_request_body  # So `prepare` can refuse a body before it arrives.
class _Handler(RequestHandler):
    """Admits a request and sends the answer. Paths that have no subclass are not found."""

    SUPPORTED_METHODS = ("GET", "HEAD")

    async def answer(self, *parts: str) -> tuple[bytes, str]:
        """The body and its type."""
        raise HTTPError(404)

    @property
    def site(self) -> Served:
        site: Served = self.settings["site"]
        return site

    @property
    def _stream(self) -> IOStream:
        assert isinstance(self.request.connection, HTTP1Connection)
        return self.request.connection.stream

    def set_default_headers(self) -> None:
        self.clear_header("Server")
        for name, value in {**_HEADERS, **self.site.config.current.headers}.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        headers = self.request.headers
        announced = "Transfer-Encoding" in headers or "Expect" in headers
        if announced or headers.get("Content-Length", "0") != "0":
            raise HTTPError(413)
        self.site.connections.wait_for_client(self._stream, limits.RESPONSE_SECONDS)

    async def get(self, *parts: str) -> None:
        if not is_owner(self._stream.socket):
            await self._check_password()
        self.site.connections.keep(self._stream)
        body, content_type = await self.answer(*parts)
        with contextlib.suppress(StreamClosedError):
            await self._send(body, content_type)

    head = get

    async def _check_password(self) -> None:
        users, given = self.site.config.current.users, self.request.headers.get("Authorization", "")
        try:
            if users and not await self.site.passwords.admit(users, given):
                raise HTTPError(401)
        except TooManyGuesses:
            complain("Too many passwords wait to be checked, so new ones are turned away")
            raise HTTPError(429) from None

    def _send(self, body: bytes, content_type: str) -> Awaitable[None]:
        self.set_header("Content-Type", content_type)
        self.set_header("Content-Length", len(body))
        self.site.connections.wait_for_client(self._stream, limits.RESPONSE_SECONDS, body)
        self.flush()  # Apart from the headers, the body is sent without a copy for each client.
        return self.finish(body)

    def write_error(self, status_code: int, **details: Any) -> None:
        if status_code in _ERROR_HEADERS:
            self.set_header(*_ERROR_HEADERS[status_code])
        error = details["exc_info"][1]
        text = getattr(error, "log_message", None) or _ERRORS.get(status_code, "Bad request")
        self._send(f"{text}\n".encode(), _TEXT)

    def log_exception(self, kind: object, error: BaseException | None, *_: object) -> None:
        if not isinstance(error, HTTPError):
            complain("A request failed", exc_info=True)


class _Figures(_Handler):
    async def fresh_moment(self) -> Moment:
        try:
            sweep = asyncio.wrap_future(self.site.monitor.request())
            return await asyncio.wait_for(sweep, limits.SWEEP_SECONDS)
        except asyncio.TimeoutError:
            late = f"Reading the node took over {limits.SWEEP_SECONDS:.0f} seconds"
            raise HTTPError(503, late) from None
        except Exception:  # The monitor has logged it.
            raise HTTPError(500, "Reading the node failed; see the exporter's log") from None

    def agree_on_gzip(self) -> bool:
        gzip = _accepts_gzip(self.request.headers.get("Accept-Encoding", ""))
        self.set_header("Vary", "Accept-Encoding")
        if gzip:
            self.set_header("Content-Encoding", "gzip")
        return gzip


class _Sweep(_Figures):
    async def answer(self, *parts: str) -> tuple[bytes, str]:
        moment, asked = await self.fresh_moment(), self.request.query_arguments
        view: View = "brief" if "brief" in asked else "leaders" if "leaders" in asked else "whole"
        content_type = _JSON
        if parts[0] == "metrics":
            view, content_type = "metrics", "text/plain; version=0.0.4; charset=utf-8"
        return self.site.bodies.get(moment, view, self.agree_on_gzip()), content_type


class _Processes(_Figures):
    async def answer(self, *parts: str) -> tuple[bytes, str]:
        """It is asked as someone types, so the latest sweep will do."""
        given = {"find": "", "sort": "growth", "rows": "100"}
        given |= {
            k: v[-1].decode(errors="replace") for k, v in self.request.query_arguments.items()
        }
        if given["sort"] not in COLUMNS or not re.fullmatch("[0-9]{1,7}", given["rows"]):
            raise HTTPError(400, f"rows must be a number, and sort one of: {', '.join(COLUMNS)}")
        moment = self.site.monitor.latest or await self.fresh_moment()
        choice = given["find"], given["sort"], "ascending" in given, int(given["rows"])
        return json_body(self.site.status.found(moment, *choice), self.agree_on_gzip()), _JSON


class _End(_Figures):
    async def get(self, *parts: str) -> None:
        task = asyncio.current_task()
        assert task
        self.site.end.waiting.add(task)
        task.add_done_callback(self.site.end.waiting.discard)
        await super().get(*parts)
        if self.site.end.has_come.is_set():  # Or the rest would be dropped as the server stops.
            self.site.connections.keep(self._stream)

    async def answer(self, *parts: str) -> tuple[bytes, str]:
        """The last report as the job ends, or an empty object after a while."""
        if self.site.status.program is None:
            raise HTTPError(404)
        # A scrape may take this connection's place.
        self.site.connections.wait_for_client(self._stream, limits.RESPONSE_SECONDS)
        last = None
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.site.end.has_come.wait(), limits.END_WAIT_SECONDS)
            last = self.site.status.last_report()
        return json_body(last or {}, self.agree_on_gzip()), _JSON


class _Health(_Handler):
    async def answer(self, *parts: str) -> tuple[bytes, str]:
        if not self.site.monitor.is_healthy:
            raise HTTPError(503, "The monitor has stopped")
        return b"Healthy\n", _TEXT


class _Page(_Handler):
    async def answer(self, *parts: str) -> tuple[bytes, str]:
        path = _PAGE / (parts[0] if parts else "index.html")
        return _read(path), _CONTENT_TYPES[path.suffix]


class _Runbook(_Handler):
    async def answer(self, *parts: str) -> tuple[bytes, str]:
        """HTML for a browser, and the Markdown itself for anyone else."""
        path = shipped.folder("runbooks") / parts[0]
        text = _read(path)
        self.set_header("Vary", "Accept")
        if "text/html" not in self.request.headers.get("Accept", ""):
            return text, _TEXT
        from markdown_it import MarkdownIt

        html = MarkdownIt("js-default").render(text.decode())
        return (_RUNBOOK_HEAD.format(path.stem) + html).encode(), _HTML


def application(site: Served) -> Application:
    handlers = {
        r"/(metrics|status\.json)": _Sweep,
        r"/processes\.json": _Processes,
        r"/end\.json": _End,
        r"/-/healthy": _Health,
        r"/": _Page,
        r"/page/([a-z]{1,60}\.(?:css|js|svg))": _Page,
        r"/runbooks/(Ray[A-Za-z]{1,60}\.md)": _Runbook,
    }
    return Application(
        # A client that is set to use a proxy sends the whole URL.
        [(f"(?:https?://[^/]*)?{path}", handler) for path, handler in handlers.items()],
        default_handler_class=_Handler,
        log_function=lambda _: None,
        site=site,
    )


def _accepts_gzip(accept_encoding: str) -> bool:
    codings = accept_encoding.lower().replace(" ", "").split(",")
    return any(re.fullmatch(r"gzip(;q=(1|0\.0*[1-9])[.0-9]*)?", coding) for coding in codings)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise HTTPError(404) from None
