"""Real captures of leaky.py, in recordings/. `python -m tests.why.recorded` makes them anew."""

import ast
import lzma
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import cattrs

from harness.agent_jobs import STARTED
from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.why.recorder import CaptureRecorder
from ray_memory_exporter.why.recording import Recording

LEAKY = Path(__file__).with_name("leaky.py")
SECONDS = 8
_STEPS = "retained", "received", "garbage", "allocator", "native", "children", "healthy"
# Each has leaky.py's step, its environment, and whether the capture ends with a collection.
CASES = {step: (step, STARTED, True) for step in _STEPS} | {
    "uncollected": ("garbage", STARTED, False),
    "untrimmed": ("allocator", STARTED, False),
    "no-agent": ("retained", {}, True),
}


def _file(name):
    return LEAKY.with_name("recordings") / f"{name}.txt.xz"


def load(name):
    """Returns the recording, and the text of leaky.py that its line numbers refer to."""
    recording, source = ast.literal_eval(lzma.decompress(_file(name).read_bytes()).decode())
    return cattrs.structure(recording, Recording), source


def _literal(value):
    """The same with plain tuples. JSON would not do, since stacks are keys."""
    if isinstance(value, dict):
        return {_literal(key): _literal(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_literal, value))
    return list(map(_literal, value)) if isinstance(value, list) else value


def _record(name):
    step, env, collect = CASES[name]
    options = {"env": env, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, LEAKY, step], **options) as job:
        try:
            job.stdout.readline()
            key = Procfs().processes()[job.pid].key
            recording = CaptureRecorder(key, SECONDS, "/proc", bool, collect=collect).record()
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    text = repr((_literal(asdict(recording)), LEAKY.read_text()))
    text = text.replace(str(LEAKY.parent), "/job")
    _file(name).write_bytes(lzma.compress(text.encode()))


if __name__ == "__main__":
    with ProcessPoolExecutor(4) as pool:
        list(pool.map(_record, sys.argv[1:] or CASES))
