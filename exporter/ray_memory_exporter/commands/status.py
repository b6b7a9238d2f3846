"""`status`: one reading, as a table or as JSON."""

import json
import sys

from ray_memory_exporter.config import Settings
from ray_memory_exporter.incidents.store import Store
from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.views.status_json import report
from ray_memory_exporter.views.status_table import render

_DISK_PATIENCE = 3.0


def show_status(settings: Settings, incidents: Store, as_json: bool) -> int:
    monitor = Monitor(settings)
    reading = report(
        monitor.read_once(), monitor.history.past(), incidents.read_once(_DISK_PATIENCE)
    )
    sys.stdout.write(json.dumps(reading, indent=2) + "\n" if as_json else render(reading))
    return 0
