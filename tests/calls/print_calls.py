"""Runs the exporter's monitor, and prints each sweep's calls as a line of JSON."""

import json
import time

from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.settings import Settings


def show(moment):
    calls = moment.snapshot.calls
    print(json.dumps([c._asdict() | c.host._asdict() | {"gpus": None} for c in calls]), flush=True)


monitor = Monitor(Settings())
monitor.subscribe(show)
monitor.start()
while True:
    monitor.sweep_now(5)
    time.sleep(0.5)
