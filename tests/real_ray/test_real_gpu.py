"""`make test-gpu`: the real driver on a real card. It needs no CUDA toolkit and no PyTorch."""

import os
import shutil
import subprocess

import pytest

from harness.cluster import Cluster
from harness.exporter import MIB, Exporter

pytestmark = [pytest.mark.gpu, pytest.mark.ray]

START_CUDA = """
import ctypes
cuda = ctypes.CDLL("libcuda.so.1")
def call(name, *arguments):
    status = getattr(cuda, name)(*arguments)
    assert status == 0, f"{name} failed with {status}"
def allocate(size):
    call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size))
device, context = ctypes.c_int(), ctypes.c_void_p()
call("cuInit", 0)
call("cuDeviceGet", ctypes.byref(device), 0)
call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
call("cuCtxSetCurrent", context)
"""
PIN = 'call("cuMemAllocHost_v2", ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(512 * MIB))'


def nvidia_smi(sandbox, query):
    lines = sandbox.run("nvidia-smi", query, "--format=csv,noheader,nounits").splitlines()
    return [line.split(", ") for line in lines]


def test_an_actors_allocation_matches_nvidia_smi(sandbox):
    if not shutil.which("nvidia-smi") or subprocess.run(["nvidia-smi", "-L"]).returncode:
        pytest.fail("there is no working NVIDIA driver here", pytrace=False)
    sandbox.env |= {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}
    exporter, cluster = Exporter(sandbox), Cluster(sandbox, num_gpus=1)
    pid = cluster.actor("a", "Trainer", num_gpus=1)["pid"]
    cluster.in_actor("a", START_CUDA)
    before = exporter.until(lambda s: s.all("gpu_info"), "the card")
    print(before.all("gpu_info")[0].labels)
    # The sandbox is a pid namespace, as a sidecar's pod is.
    assert "old_driver" not in before.blind_spots, "per-process figures need driver 565 or newer"
    before = exporter.until(lambda s: s.all("process_gpu_memory_bytes", pid=pid), "its context")

    cluster.in_actor("a", "allocate(1024 * MIB)")
    cluster.in_actor("a", PIN)
    after = exporter.scrape()
    held = after.one("process_gpu_memory_bytes", pid=pid)
    added = held.value - before.value("process_gpu_memory_bytes", pid=pid)
    assert added == pytest.approx(1024 * MIB, abs=8 * MIB)
    listed = dict(nvidia_smi(sandbox, "--query-compute-apps=pid,used_memory"))
    assert held.value == pytest.approx(int(listed[str(pid)]) * MIB, abs=MIB)
    uuid = held.labels["uuid"]
    total = dict(nvidia_smi(sandbox, "--query-gpu=uuid,memory.total"))[uuid]
    assert after.value("gpu_memory_capacity_bytes", uuid=uuid) == pytest.approx(
        int(total) * MIB, abs=MIB
    )
    assert after.sum("group_gpu_memory_bytes", uuid=uuid) == after.value(
        "gpu_memory_used_bytes", uuid=uuid
    )
    pinned = after.value("process_memory_bytes", pid=pid) - before.value(
        "process_memory_bytes", pid=pid
    )
    assert pinned == pytest.approx(512 * MIB, rel=0.1)
