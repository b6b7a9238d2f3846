"""What each path answers."""

import asyncio
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tornado.httputil import HTTPHeaders

from ray_memory_exporter import shipped
from ray_memory_exporter.monitor import Moment, Monitor
from ray_memory_exporter.views.status_json import Json
from ray_memory_exporter.views.web.exposition import expose

StatusView = Callable[[Moment, bool], Json]  # The second argument asks for a brief report.

SWEEP_SECONDS = 9.0  # Prometheus waits for ten.
_KEEP_RENDERINGS_SECONDS = 1.0
_PAGE = Path(__file__).with_name("page")
_TEXT = "text/plain; charset=utf-8"
_CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".md": _TEXT,
}


class Response(NamedTuple):
    status: int
    body: bytes
    headers: Mapping[str, str]


def plain(status: int, text: str, headers: Mapping[str, str] | None = None) -> Response:
    return Response(status, f"{text}\n".encode(), {"Content-Type": _TEXT, **(headers or {})})


_NOT_FOUND = plain(404, "Not found. There are /, /metrics, /status.json and /-/healthy")


class _Form(NamedTuple):
    is_report: bool
    gzip: bool
    brief: bool = False


class Routes:
    def __init__(self, monitor: Monitor, status: StatusView) -> None:
        self._monitor, self._status = monitor, status
        self._moment: Moment | None = None
        self._renderings: dict[_Form, Response] = {}

    async def get(self, target: str, headers: HTTPHeaders) -> Response:
        path = unquote(re.sub(r"^https?://[^/]*", "", target).partition("?")[0])
        gzip = _accepts_gzip(headers.get("Accept-Encoding", ""))
        if path == "/metrics":
            return await self._view(_Form(False, gzip))
        if path == "/status.json":
            return await self._view(_Form(True, gzip, brief=target.endswith("?brief")))
        if path == "/-/healthy":
            healthy = self._monitor.is_healthy
            return plain(200, "Healthy") if healthy else plain(503, "The monitor has stopped")
        if path == "/":
            return _file(_PAGE, "index.html")
        if match := re.fullmatch(r"/page/([a-z]+\.(?:css|js|svg))", path):
            return _file(_PAGE, match[1])
        if match := re.fullmatch(r"/runbooks/(Ray[A-Za-z]{1,60}\.md)", path):
            return _file(shipped.folder("runbooks"), match[1])
        return _NOT_FOUND

    async def _view(self, form: _Form) -> Response:
        """Clients that share a moment share its rendering too."""
        try:
            sweep = asyncio.wrap_future(self._monitor.request())
            moment = await asyncio.wait_for(sweep, SWEEP_SECONDS)
        except asyncio.TimeoutError:
            return plain(503, f"Reading the node took over {SWEEP_SECONDS:.0f} seconds")
        except Exception:  # The monitor has logged it.
            return plain(500, "Reading the node failed; see the exporter's log")
        if moment is not self._moment:
            self._moment, self._renderings = moment, {}
            asyncio.get_running_loop().call_later(_KEEP_RENDERINGS_SECONDS, self._forget, moment)
        if form not in self._renderings:
            self._renderings[form] = self._render(moment, form)
        return self._renderings[form]

    def _forget(self, moment: Moment) -> None:
        if moment is self._moment:
            self._moment, self._renderings = None, {}

    def _render(self, moment: Moment, form: _Form) -> Response:
        if form.is_report:
            pieces, content_type = (
                _json_pieces(self._status(moment, form.brief)),
                "application/json",
            )
        else:
            body, content_type = expose(moment)
            pieces = iter([body])
        headers = {"Content-Type": content_type, "Vary": "Accept-Encoding"}
        if form.gzip:
            pieces, headers["Content-Encoding"] = _gzip(pieces), "gzip"
        return Response(200, b"".join(pieces), headers)


def _accepts_gzip(accept_encoding: str) -> bool:
    codings = accept_encoding.lower().replace(" ", "").split(",")
    return any(re.fullmatch(r"gzip(;q=(1|0\.0*[1-9])[.0-9]*)?", coding) for coding in codings)


def _gzip(pieces: Iterator[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(level=1, wbits=16 + zlib.MAX_WBITS)
    yield from map(compressor.compress, pieces)
    yield compressor.flush()


def _json_pieces(report: Json) -> Iterator[bytes]:
    """Row by row: in one call, the encoder holds a string for every number in the history."""
    encode = json.JSONEncoder(separators=(",", ":")).encode
    yield b"{"
    for number, (key, value) in enumerate(report.items()):
        yield f"{',' if number else ''}{encode(key)}:".encode()
        if isinstance(value, list):
            yield b"["
            for index, row in enumerate(value):
                yield f"{',' if index else ''}{encode(row)}".encode()
            yield b"]"
        else:
            yield encode(value).encode()
    yield b"}\n"


def _file(folder: Path, name: str) -> Response:
    path = folder / name
    try:
        return Response(200, path.read_bytes(), {"Content-Type": _CONTENT_TYPES[path.suffix]})
    except FileNotFoundError:
        return _NOT_FOUND
