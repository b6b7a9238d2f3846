"""`make test-gpu`: the real driver on a real card, which must be free: the test fills it.

It needs no network and no CUDA toolkit. The allocations are PyTorch's where that is installed,
and otherwise the driver's own.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.exporter import COMMAND, MIB, Exporter
from harness.sandbox import ROOT, wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.ray]

RECORDING = Path(os.environ.get("NVML_RECORDING", ROOT / "nvml-recording.jsonl"))
LEAK_SECONDS = 100

DRIVER_CALLS = """
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")
def call(name, *arguments):
    if status := getattr(cuda, name)(*arguments):
        text = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {text.value.decode()}")
def allocate(size):
    call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size))
def pin(size):
    call("cuMemAllocHost_v2", ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size))
device, context = ctypes.c_int(), ctypes.c_void_p()
call("cuInit", 0)
call("cuDeviceGet", ctypes.byref(device), 0)
call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
call("cuCtxSetCurrent", context)
"""
PYTORCH = """
import torch
def allocate(size):
    held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
def pin(size):
    held.append(torch.empty(size, dtype=torch.uint8, pin_memory=True))
allocate(1)
"""
HAS_PYTORCH = importlib.util.find_spec("torch") is not None
LEAK = """
try:
    while True:
        allocate({step})
        time.sleep(0.5)
except RuntimeError:
    import traceback
    traceback.print_exc()
"""
TRAINING = """
import sys, time, ray, torch

class Trainer:
    def __init__(self):
        self.model = torch.nn.Linear(1024, 1024).cuda()
        self.outputs, self.total = [], 0

    def loss(self, output):
        return output.tanh().square().mean()

    def batch(self):
        return torch.randn(1024, 1024, device="cuda")  # 4 MiB

class Hoarder(Trainer):
    def step(self):
        self.outputs.append(self.model(self.batch()).detach())

class Summer(Trainer):
    def step(self):
        self.total += self.loss(self.model(self.batch()))

class Healthy(Trainer):
    def step(self):
        self.loss(self.model(self.batch())).backward()

ray.init(num_gpus=1, object_store_memory=100 << 20, include_dashboard=False, _temp_dir=sys.argv[1])
actors = [ray.remote(num_cpus=0, num_gpus=0.25)(c).remote() for c in (Hoarder, Summer, Healthy)]
for step in range(10_000):
    ray.get([actor.step.remote() for actor in actors])
    if step == 10:
        print("training", flush=True)
    time.sleep(0.1)
"""


@pytest.fixture(autouse=True)
def card(sandbox):
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "-L"]).returncode:
        pytest.fail("there is no working NVIDIA driver here", pytrace=False)
    passed_on = "LD_LIBRARY_PATH", "PYTHONPATH", "CUDA_VISIBLE_DEVICES"
    sandbox.env |= {name: os.environ[name] for name in passed_on if name in os.environ}


def nvidia_smi(sandbox, query):
    lines = sandbox.run("nvidia-smi", query, "--format=csv,noheader,nounits").splitlines()
    return dict(line.split(", ") for line in lines)


def gpu_actor(cluster, exporter, name, code):
    pid = cluster.actor(name.lower(), name, num_gpus=0.25)["pid"]
    cluster.in_actor(name.lower(), code)
    # The sandbox is a pid namespace, as a sidecar's pod is.
    scrape = exporter.until(lambda s: s.all("gpu_info"), "the card")
    assert "old_driver" not in scrape.blind_spots, "per-process figures need driver 565 or newer"
    exporter.until(lambda s: s.all("process_gpu_memory_bytes", pid=pid), "its CUDA context")
    return pid


def test_an_actors_figures_match_nvidia_smi(sandbox):
    exporter, cluster = Exporter(sandbox), Cluster(sandbox, num_gpus=1)
    for name, code in [("Plain", DRIVER_CALLS)] + [("Torch", PYTORCH)] * HAS_PYTORCH:
        pid = gpu_actor(cluster, exporter, name, code)
        before = exporter.scrape()
        cluster.in_actor(name.lower(), "allocate(1024 * MIB)\npin(512 * MIB)")
        after = exporter.scrape()
        added, pinned = (
            (after.value(metric, pid=pid) - before.value(metric, pid=pid)) / MIB
            for metric in ("process_gpu_memory_bytes", "process_memory_bytes")
        )
        held = after.one("process_gpu_memory_bytes", pid=pid, group=name)
        listed = int(nvidia_smi(sandbox, "--query-compute-apps=pid,used_memory")[str(pid)])
        print(f"{name}: 1024 MiB read as {added:.1f}, and 512 MiB pinned as {pinned:.1f}.")
        print(f"It holds {held.value / MIB:.0f} MiB, and nvidia-smi says {listed}.")
        assert added == pytest.approx(1024, abs=8)
        assert pinned == pytest.approx(512, rel=0.1)
        assert held.value / MIB == pytest.approx(listed, abs=1)

    uuid = held.labels["uuid"]
    print(after.one("gpu_info", uuid=uuid).labels)
    total = int(nvidia_smi(sandbox, "--query-gpu=uuid,memory.total")[uuid])
    assert after.value("gpu_memory_capacity_bytes", uuid=uuid) / MIB == pytest.approx(total, abs=1)
    used = after.value("gpu_memory_used_bytes", uuid=uuid)
    assert after.sum("group_gpu_memory_bytes", uuid=uuid) == used
    assert not after.all("blind_spot_info", collector="gpu")


def test_a_leak_is_named_before_cuda_runs_out_and_explained_after(sandbox):
    config, incidents = sandbox.dir / "config.yaml", sandbox.dir / "incidents"
    config.write_text("forecast: {leak_normal_climb_seconds: 30}")  # so that minutes will do
    exporter = Exporter(sandbox, f"--config.file={config}", f"--incidents.directory={incidents}")
    cluster = Cluster(sandbox, num_gpus=1)
    recorder = sandbox.start(sys.executable, ROOT / "harness/nvml_recorder.py", 2)
    try:
        model = gpu_actor(cluster, exporter, "Model", DRIVER_CALLS)
        leaker = gpu_actor(cluster, exporter, "Leaker", PYTORCH if HAS_PYTORCH else DRIVER_CALLS)
        scrape = exporter.scrape()
        uuid = scrape.one("process_gpu_memory_bytes", pid=model).labels["uuid"]
        capacity = int(scrape.value("gpu_memory_capacity_bytes", uuid=uuid))
        cluster.in_actor("model", f"allocate({capacity * 6 // 10})")  # It stays the larger.
        step = capacity * 4 // 10 // (2 * LEAK_SECONDS) // (2 * MIB) * 2 * MIB
        cluster.run(f"leaking = leaker.run.remote({LEAK.format(step=step)!r})")

        warned = exporter.until(
            lambda s: s.all("warning_timestamp_seconds", alertname="RayGpuMemoryLeak"),
            "a warning",
            2 * LEAK_SECONDS,
        )
        rate = warned.value("process_gpu_memory_growth_bytes_per_second", pid=leaker)
        warning = warned.one("warning_timestamp_seconds", alertname="RayGpuMemoryLeak")
        foreseen = warned.value("gpu_memory_exhaustion_timestamp_seconds") - warning.value
        failed = exporter.until(
            lambda s: s.sum("events_total", event="gpu_oom"), "CUDA's error", 2 * LEAK_SECONDS
        )
        left = failed.value("forecast_timestamp_seconds") - warning.value
        print(f"Warned {left:.0f} s ahead, with {foreseen:.0f} s foreseen.")
        print(f"{2 * step / MIB:.0f} MiB/s read as {rate / MIB:.0f}.")
        path = wait_for(lambda: next(incidents.glob("incident*"), None), "an incident")
        told = sandbox.run(*COMMAND, "explain", path)
        print(told)
    finally:
        recorder.kill()
        RECORDING.write_text(recorder.output)

    assert (warning.labels["group"], warning.labels["pid"]) == ("Leaker", str(leaker))
    assert rate == pytest.approx(2 * step, rel=0.2)
    assert warned.value("process_gpu_memory_growth_bytes_per_second", pid=model) == 0
    assert left > 5 and foreseen == pytest.approx(left, rel=0.3, abs=5)
    verdict = json.loads(sandbox.run(*COMMAND, "explain", "--json", path))
    print(verdict)
    assert (verdict["cause"], verdict["victim_pid"]) == ("gpu_memory", leaker)


@pytest.mark.skipif(not HAS_PYTORCH, reason="`why` looks into PyTorch's tensors")
def test_why_names_the_line_and_the_holder_of_cuda_tensors(sandbox):
    script = sandbox.dir / "train.py"
    script.write_text(TRAINING)
    job = sandbox.start(*COMMAND, "run", "--", sys.executable, script, sandbox.dir / "ray")
    wait_for(lambda: "training" in job.output or job.poll() is not None, "the job", 180)
    assert job.poll() is None, job.output
    groups = "Hoarder", "Summer", "Healthy"
    asked = [sandbox.start(*COMMAND, "why", group, "--seconds=15", "--json") for group in groups]
    assert [each.wait(120) for each in asked] == [0] * 3, [each.output for each in asked]
    print(*(each.output for each in asked), sandbox.run(*COMMAND, "why", "Hoarder", "--seconds=8"))
    hoarder, summer, healthy = (json.loads(each.output) for each in asked)

    assert healthy["kind"] == "none"
    for found, path in ((hoarder, "self.outputs"), (summer, "self.total")):
        assert (found["kind"], found["holders"][0]["path"]) == ("retained", path)
        assert (found["sites"][0]["file"], found["sites"][0]["function"]) == (str(script), "step")
    assert hoarder["grew_bytes"] == pytest.approx(hoarder["seconds"] * 40 * MIB, rel=0.3)
