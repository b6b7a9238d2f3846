"""The bodies of /metrics and /status.json. Clients that share a sweep share its bodies too."""

import asyncio
import json
import zlib
from collections.abc import Callable, Iterator
from typing import Literal

from prometheus_client import ProcessCollector, generate_latest

from ray_memory_exporter.monitor import Moment
from ray_memory_exporter.views.metrics import render
from ray_memory_exporter.views.status import Detail
from ray_memory_exporter.views.status_json import Json

View = Literal["metrics"] | Detail

_KEEP_SECONDS = 1.0
_OWN_FOOTPRINT = ProcessCollector(registry=None)


def expose(moment: Moment) -> bytes:
    """Every version of Prometheus reads the text format, whatever it asks for first."""
    return render(*moment).encode() + generate_latest(_OWN_FOOTPRINT)


class Bodies:
    def __init__(
        self, status: Callable[[Moment, Detail], Json], more_metrics: Callable[[], str] = str
    ) -> None:
        self._status, self._more_metrics = status, more_metrics
        self._moment: Moment | None = None
        self._made: dict[tuple[View, bool], bytes] = {}

    def get(self, moment: Moment, view: View, gzip: bool) -> bytes:
        if moment is not self._moment:
            self._moment, self._made = moment, {}
            asyncio.get_running_loop().call_later(_KEEP_SECONDS, self._forget, moment)
        if (view, gzip) not in self._made:
            if view == "metrics":
                pieces = iter([expose(moment), self._more_metrics().encode()])
            else:
                pieces = _json_pieces(self._status(moment, view))
            self._made[view, gzip] = b"".join(_gzip(pieces) if gzip else pieces)
        return self._made[view, gzip]

    def _forget(self, moment: Moment) -> None:
        if moment is self._moment:
            self._moment, self._made = None, {}


def json_body(fields: Json, gzip: bool) -> bytes:
    pieces = _json_pieces(fields)
    return b"".join(_gzip(pieces) if gzip else pieces)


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
