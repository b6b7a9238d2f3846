"""Which exporter `status` and `top` ask when they are given no address."""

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


def local_exporter() -> ExporterAddress:
    """The default address, unless nothing listens there and a job runs under `run`."""
    address = default_address()
    jobs = [] if os.environ.get(URL_VARIABLE) else registry.running()
    if jobs:
        try:
            socket.create_connection((address.host, address.port), timeout=1).close()
        except OSError:
            return parse_exporter_address(jobs[0].url)
    return address
