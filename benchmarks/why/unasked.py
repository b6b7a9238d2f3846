"""python unasked.py SECONDS PID: what `why --json` prints, from a capture that nobody asked for."""

import json
import sys
import time

from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.why.diagnosis import diagnose
from ray_memory_exporter.why.recorder import CaptureRecorder

seconds, pid = float(sys.argv[1]), int(sys.argv[2])
key, began = Procfs().processes()[pid].key, time.monotonic()
recording = CaptureRecorder(key, seconds, "/proc", lambda _: None, is_automatic=True).record()
print(json.dumps(diagnose(recording, pid, "").to_json() | {"seconds": time.monotonic() - began}))
