"""What the agent costs a process: asleep, on each call, in captures, and on 20 million objects.

python -m benchmarks.agent_cost [asleep] [call] [capture] [unasked] [heap]
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from bisect import bisect
from pathlib import Path

from harness.agent_jobs import PYTHON, as_under_run, job, prompt, with_agent
from harness.cluster import Cluster
from harness.exporter import COMMAND, MIB
from harness.sandbox import Sandbox
from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.why.agent_client import agent_environment
from ray_memory_exporter.why.diagnosis import diagnose
from ray_memory_exporter.why.recorder import CaptureRecorder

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
# It leaks, and has enough objects to keep the walks long. It prints when each step ended, and the
# CPU time of a yardstick that allocates nothing: a shared machine's speed can halve for seconds.
TIMED_LOOP = """
import asyncio, json, select, time
table = {n: [{'a': str(m)} for m in range(40)] for n in range(3000)}
kept, ends = [], []
print('ready')
while len(ends) % 50 or not select.select([0], [], [], 0)[0]:
    batch = [{'a': n, 'b': str(n)} for n in range(2000)]
    kept.append(bytes(range(250)) * 10)
    began, count = time.thread_time(), 250
    while count:
        count = (count ^ 1 ^ 2 ^ 4 ^ 7 ^ 1 ^ 2 ^ 4 ^ 7) - 1
    ends.append((time.monotonic(), time.thread_time() - began))
print(json.dumps(ends))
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
# One actor is its own peer: the hook is on and off in turn, for a hundred calls at a time.
NOTHING = """
class Actor:
    def __init__(self):
        self.hook = ray._private.worker._changeproctitle
        cells = dict(zip(self.hook.__code__.co_freevars, self.hook.__closure__))
        self.plain = cells["change_title"].cell_contents
    def switch(self, is_on):
        ray._private.worker._changeproctitle = self.hook if is_on else self.plain
        return time.process_time()
    {kind}def nothing(self):
        pass
Actor.__module__ = "__main__"
subject, costs = ray.remote(Actor).options(num_cpus=0).remote(), ([], [])
for turn in range(200):
    cpu, began = ray.get(subject.switch.remote(turn % 2)), time.perf_counter()
    for _ in range(100):
        ray.get(subject.nothing.remote())
    took = time.perf_counter() - began
    costs[turn % 2].append((took / 100, (ray.get(subject.switch.remote(0)) - cpu) / 100))
costs
"""


def memory(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def tally(process):
    return json.loads(prompt(process))


def why(process, seconds):
    command = *COMMAND, "why", str(process.pid), "--json", "--no-collect", f"--seconds={seconds}"
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def asleep(folder):
    """The Python has loaded what Ray or PyTorch would have, so only the agent's own cost shows."""
    environments = {"without": dict(os.environ), "waiting": as_under_run(), "started": with_agent()}
    code = "import contextlib, ctypes, dis, json, socket, tracemalloc, typing, weakref\n"
    starts, sizes, spaces = ({name: [] for name in environments} for _ in range(3))
    for _ in range(30):
        for name, environment in environments.items():
            began = time.perf_counter()
            with job(folder, code + "print('ready'); input()", environment) as process:
                starts[name].append(time.perf_counter() - began)
                time.sleep(0.02)
                sizes[name].append(memory(process.pid, "VmRSS"))
                spaces[name].append(memory(process.pid, "VmSize"))
    for name in "waiting", "started":
        start, size, space = (
            statistics.median(each[name]) - statistics.median(each["without"])
            for each in (starts, sizes, spaces)
        )
        print(f"{name}: {1000 * start:+.1f} ms to start, {size / MIB:+.2f} MiB of memory,", end=" ")
        print(f"{space / MIB:+.0f} MiB of address space")


def call(_):
    """The target is 5% of a call that does nothing, from its sending to its result."""
    with Sandbox() as sandbox:
        cluster = Cluster(sandbox, env=agent_environment({}))
        for kind in "", "async ":
            plain, followed = cluster.run(NOTHING.format(kind=kind))
            for index, what in enumerate(("round trip", "worker's CPU time")):
                usual = statistics.median(each[index] for each in plain)
                pairs = zip(plain, followed, strict=True)
                ratio = statistics.median(on[index] / off[index] for off, on in pairs)
                print(f"{kind or 'sync '}call, {what}: {1e6 * usual:.0f} µs, {ratio - 1:+.1%}")


def unasked(folder):
    """The target is 1.5 in the slowest second. The seconds around the capture are its peer."""
    for seconds in 5, 20:
        with job(folder, TIMED_LOOP) as process:
            time.sleep(4)
            began, key = time.monotonic(), Procfs().processes()[process.pid].key
            recorder = CaptureRecorder(key, seconds, "/proc", lambda _: None, is_automatic=True)
            found = diagnose(recorder.record(), process.pid, "job")
            ended = time.monotonic()
            time.sleep(3)
            ends = json.loads(prompt(process))
        around = steps_by_second(ends, began - 3, began) + steps_by_second(ends, ended, ended + 3)
        usual, during = statistics.median(around), steps_by_second(ends, began, ended + 0.2)
        print(
            f"unasked, {ended - began:.1f} s of {seconds}: {usual / min(during):.2f} times as slow "
            f"in its slowest second, {usual / statistics.mean(during):.2f} on average; "
            f"{usual / min(around):.2f} in the slowest second with no capture"
        )
        print(f"  found {found.holders[0].path}, {found.sites[0].action} at {found.sites[0].line}")


def steps_by_second(ends, start, end):
    """The steps in one second, starting at each tenth, had the machine kept one speed."""
    starts = (start + tenth / 10 for tenth in range(int(10 * (end - start - 1)) + 1))
    seconds = (ends[bisect(ends, [each]) : bisect(ends, [each + 1])] for each in starts)
    return [sum(yardstick for _, yardstick in steps) for steps in seconds]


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
        for part in (asleep, call, capture, unasked, heap):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(Path(scratch))
