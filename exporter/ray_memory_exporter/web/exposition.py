"""The body of a scrape."""

from collections.abc import Iterator

from prometheus_client import ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.metrics_core import Metric

from ray_memory_exporter.metrics import families
from ray_memory_exporter.snapshot import Snapshot

_OWN_FOOTPRINT = ProcessCollector(registry=None)


class _Scrape:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        yield from families(self._snapshot)
        yield from _OWN_FOOTPRINT.collect()


def expose(snapshot: Snapshot, accept: str) -> tuple[bytes, str]:
    encode, content_type = choose_encoder(accept)
    return encode(_Scrape(snapshot)), content_type
