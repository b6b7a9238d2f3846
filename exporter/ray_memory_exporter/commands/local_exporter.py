"""Which exporter `status` and `top` ask, and by which way."""

import os
import socket

from ray_memory_exporter.run import registry
from ray_memory_exporter.views.status_client import (
    URL_VARIABLE,
    ExporterAddress,
    default_address,
    parse_exporter_address,
)

DEFAULT_HELP = f"${URL_VARIABLE}, else this machine's exporter, else your newest `run`"


def find_exporter(given: str | None = None) -> ExporterAddress:
    """The exporter at the address that the user gave, or else this machine's."""
    return registry.with_socket(
        _local_exporter() if given is None else parse_exporter_address(given)
    )


def _local_exporter() -> ExporterAddress:
    """The default address, unless nothing listens there and a job runs under `run`."""
    address = default_address()
    jobs = [] if os.environ.get(URL_VARIABLE) else registry.running()
    if jobs:
        try:
            socket.create_connection((address.host, address.port), timeout=1).close()
        except OSError:
            return parse_exporter_address(jobs[0].url)
    return address
