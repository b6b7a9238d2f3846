"""Prints what NVML answers as JSON Lines, until it is stopped. `NvmlStandIn.play` plays them back.

    python nvml_recorder.py SECONDS_BETWEEN

It shares no code with the exporter. UUIDs are made up, so that a recording can be published.
"""

import contextlib
import json
import sys
import time

import pynvml

NOT_AVAILABLE = 2**64 - 1
LISTS = {"compute": "Compute", "graphics": "Graphics", "mps": "MPSCompute"}


def answers(index):
    device = {"uuid": f"GPU-00000000-0000-0000-0000-{index:012d}", "used": 0, "errors": {}}

    @contextlib.contextmanager
    def call(name):
        try:
            yield
        except pynvml.NVMLError as error:
            device["errors"][name] = error.value

    with call("handle"):
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        device["model"] = pynvml.nvmlDeviceGetName(handle)
        with call("memory"):
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            device |= {"total": memory.total, "used": memory.total - memory.free}
        for name, kind in LISTS.items():
            with call(name):
                found = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses")(handle)
                sizes = {each.pid: each.usedGpuMemory for each in found}
                device[name] = {p: NOT_AVAILABLE if n is None else n for p, n in sizes.items()}
        with contextlib.suppress(pynvml.NVMLError):
            device["numa_node"] = pynvml.nvmlDeviceGetNumaNodeId(handle)
    return device


if __name__ == "__main__":
    pynvml.nvmlInit()
    started, driver = time.monotonic(), pynvml.nvmlSystemGetDriverVersion()
    while True:
        seconds = round(time.monotonic() - started, 1)
        devices = [answers(index) for index in range(pynvml.nvmlDeviceGetCount())]
        print(json.dumps({"seconds": seconds, "driver": driver, "devices": devices}), flush=True)
        time.sleep(float(sys.argv[1]))
