"""What the agent costs a process: asleep, during a capture, and on a heap of 20 million objects.

python -m benchmarks.agent_cost [asleep] [capture] [heap]
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.agent_jobs import PYTHON, job, prompt, with_agent
from harness.exporter import COMMAND, MIB

STEPS = {
    "small objects": "[{'a': n, 'b': str(n)} for n in range(5000)]",
    "large buffers": "hashlib.md5(bytes(1 << 20)).digest()",
}
# Each line of input starts a new tally, and gets the steps and the longest step of the last one.
LOOP = """
import hashlib, json, select, sys, time
{setup}
print('ready')
steps, longest, began = 0, 0, time.perf_counter()
last = began
while True:
    {step}
    now = time.perf_counter()
    steps, longest, last = steps + 1, max(longest, now - last), now
    if steps % 20 == 0 and select.select([0], [], [], 0)[0]:
        input()
        print(json.dumps([steps / (now - began), longest]))
        steps, longest, began = 0, 0, now
"""
HEAP = """
import collections, gc
gc.disable()  # only to build it sooner
class Row:
    def __init__(self, n):
        self.name, self.score = str(n), n + 0.5
rows = [Row(n) for n in range(2_000_000)]
index = {str(n): [n + 1000, n + 0.5] for n in range(2_000_000)}
seen = set(range(1000, 3_001_000))
recent = collections.deque((n + 1000, n + 0.5) for n in range(1_000_000))
gc.collect()
gc.enable()
leak = []
"""


def memory(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def tally(process):
    return json.loads(prompt(process))


def why(process, seconds):
    command = *COMMAND, "why", str(process.pid), "--json", "--no-collect", f"--seconds={seconds}"
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def asleep(folder):
    environments = {"without": dict(os.environ), "with": with_agent()}
    starts, sizes, speeds = ({name: [] for name in environments} for _ in range(3))
    for _ in range(30):
        for name, environment in environments.items():
            began = time.perf_counter()
            with job(folder, "print('ready'); input()", environment) as process:
                starts[name].append(time.perf_counter() - began)
                sizes[name].append(memory(process.pid, "VmRSS"))
    for _ in range(7):
        for name, environment in environments.items():
            code = LOOP.format(setup="", step=STEPS["small objects"])
            with job(folder, code, environment) as process:
                time.sleep(0.6)
                speeds[name].append(tally(process)[0])
    added = [
        statistics.median(s["with"]) - statistics.median(s["without"]) for s in (starts, sizes)
    ]
    print(f"asleep: the start takes {1000 * added[0]:.1f} ms and {added[1] / 1e6:.2f} MB more")
    for name, each in speeds.items():
        spread = f"{min(each):.0f} to {max(each):.0f}"
        print(f"  {name} the agent: {statistics.median(each):.0f} steps a second ({spread})")


def capture(folder):
    for name, step in STEPS.items():
        with job(folder, LOOP.format(setup="", step=step)) as process:
            time.sleep(2)
            before, _ = tally(process)
            why(process, 10)
            during, _ = tally(process)
            print(f"capture, {name}: {during / before:.0%} of its usual speed")


def heap(folder):
    step = "leak.extend([str(n) for n in range(20)]); time.sleep(0.001)"
    with job(folder, LOOP.format(setup=HEAP, step=step)) as process:
        tally(process)
        time.sleep(3)
        _, usual = tally(process)
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets VmHWM
        before = memory(process.pid, "VmRSS")
        found = why(process, 20)
        _, longest = tally(process)
        (holder,) = found["holders"]
        added = memory(process.pid, "VmHWM") - before - holder["grew_bytes"]
        print(f"heap of {before / MIB:.0f} MiB: found {holder['path']}")
        print(f"  longest pause {1000 * longest:.0f} ms ({1000 * usual:.0f} ms with no capture)")
        print(f"  peak memory, less the leak: {added / MIB:+.0f} MiB, {added / before:+.1%}")


if __name__ == "__main__":
    print(subprocess.run([PYTHON, "--version"], capture_output=True, text=True).stdout.strip())
    with tempfile.TemporaryDirectory() as scratch:
        for part in (asleep, capture, heap):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(Path(scratch))
