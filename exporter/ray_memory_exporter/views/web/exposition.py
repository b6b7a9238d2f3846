"""The body of a scrape."""

from prometheus_client import ProcessCollector, generate_latest

from ray_memory_exporter.monitor import Moment
from ray_memory_exporter.views.metrics import render

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_OWN_FOOTPRINT = ProcessCollector(registry=None)


def expose(moment: Moment) -> tuple[bytes, str]:
    """Every version of Prometheus reads the text format, whatever it asks for first."""
    return render(*moment).encode() + generate_latest(_OWN_FOOTPRINT), CONTENT_TYPE
