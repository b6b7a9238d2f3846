"""Records an exporter's readings beside a scenario, and plays them back with no GPU or Ray.

    python -m harness.gpu_recordings FILE

records until SIGTERM. `RECORD_CUDA=1 make test-cuda` renews the files.
"""

import contextlib
import dataclasses
import json
import lzma
import signal
import sys
import time
from collections.abc import Mapping, Set

from harness.sandbox import ROOT, wait_for
from ray_memory_exporter.attribution.assembler import Assembler
from ray_memory_exporter.collect.node import SCRAPE, Node, local_system
from ray_memory_exporter.model import gpu_readings, readings
from ray_memory_exporter.notices.kinds import COUNTED_EVENTS
from ray_memory_exporter.settings import Settings

FOLDER = ROOT / "tests/gpu/recordings"
_TYPES = vars(readings) | vars(gpu_readings)
_LEFT_OUT = {"disks", "blind_spots", "hostname", "segments", "overlaps", "cgroup"}


def _encode(value):
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        fields = value._asdict() if hasattr(value, "_fields") else vars(value)
        kept = {name: _encode(each) for name, each in fields.items() if name not in _LEFT_OUT}
        return {"is": type(value).__name__, **kept}
    if isinstance(value, Mapping):
        return {"is": "dict", "items": [_encode(item) for item in value.items()]}
    return [_encode(each) for each in value] if isinstance(value, list | tuple | Set) else value


def _decode(value):
    if isinstance(value, dict):
        fields = {name: _decode(each) for name, each in value.items() if name != "is"}
        if value["is"] == "dict":
            return dict(fields["items"])
        kind = _TYPES[value["is"]]
        return kind(**{name: fields[name] for name in kind.__annotations__ if name in fields})
    return tuple(map(_decode, value)) if isinstance(value, list) else value


def recorded_readings(name, folder=FOLDER):
    """A sweep about each second, of a node with three cards of 80 GiB. The job has the last."""
    with lzma.open(folder / f"{name}.jsonl.xz", "rt") as lines:
        return [_decode(json.loads(line)) for line in lines]


def snapshots(name, folder=FOLDER, has_agent=True):
    """`name` is one of gpu_check.scenarios.SCENARIOS."""
    assembler, found = Assembler(0, COUNTED_EVENTS), recorded_readings(name, folder)
    if not has_agent:
        found = [dataclasses.replace(each, gpu_processes=()) for each in found]
    return [assembler.assemble(each) for each in found]


def snapshots_of_a_run(name):
    """As `snapshots`, with every process as the job of `run`."""
    assembler = Assembler(0, COUNTED_EVENTS)
    for each in recorded_readings(name):
        job = readings.JobReading("train.py", None, {p.key for p in each.processes.values()})
        yield assembler.assemble(dataclasses.replace(each, job=job))


@contextlib.contextmanager
def recording(sandbox, path):
    recorder = sandbox.start(sys.executable, "-m", "harness.gpu_recordings", path, cwd=ROOT)
    wait_for(lambda: recorder.output, "the recorder's first sweep")
    yield
    recorder.kill(signal.SIGTERM)
    assert recorder.wait() == 0, recorder.output


def _record(path):
    settings, stops = Settings(), []
    node = Node(settings, local_system(settings))
    node.calls.start()
    signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
    with lzma.open(path, "wt") as file:
        is_last = False
        while not is_last:
            is_last = bool(stops)
            node.tick()
            line = json.dumps(_encode(node.sweep(SCRAPE)))
            print(line.replace(str(ROOT), "/project"), file=file)
            print("swept", flush=True)
            time.sleep(0 if stops else 1)


if __name__ == "__main__":
    _record(sys.argv[1])
