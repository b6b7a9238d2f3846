"""GPU memory, from the NVML helper process, with only the per-process figures that can be true."""

import re
from pathlib import Path
from typing import NamedTuple

from ray_memory_exporter.blind_spots import Blind
from ray_memory_exporter.clock import SYSTEM_CLOCK, Clock
from ray_memory_exporter.helper_process import HelperEnded, HelperProcess
from ray_memory_exporter.readings import GpuReading
from ray_memory_exporter.text import label

_RETRY_WITHOUT_DRIVER = 600.0
_RETRY_AFTER_FAILURE = 5.0


class Gpus(NamedTuple):
    devices: list[GpuReading]
    problems: list[Blind]


def works_in_containers(driver: str) -> bool:
    """Before 535.113 NVML gives host pids, which can equal an unrelated local pid. From then until
    565 it gives local pids, but 0 bytes for each."""
    major = re.match(r"\d+", driver)
    return major is not None and int(major[0]) >= 565


class Nvml:
    def __init__(
        self, sees_host_pids: bool, sysfs: str = "/sys", clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self._sees_host_pids, self._sysfs, self._clock = sees_host_pids, sysfs, clock
        self._readable: set[str] = set()
        self._helper = HelperProcess("ray_memory_exporter.sources.nvml_helper")
        self._has_worked = False
        self._retry_at = 0.0
        self._last_failure = Gpus([], [])
        self._used: list[int] = []
        self.is_moving = False  # whether the last two readings differ

    def read(self, host_memory: int = 0) -> Gpus:
        if self._clock.monotonic() < self._retry_at:
            return self._last_failure
        try:
            reply = self._helper.ask(None)
        except HelperEnded as ended:
            reply = {"error": str(ended), "absent": False}
        if "error" in reply:
            return self._fail(reply["error"], reply["absent"] and not self._has_worked)
        self._has_worked = True
        driver, gpus = label(reply["driver"]), Gpus([], [])
        trusted = self._sees_host_pids or works_in_containers(driver)
        if not trusted and reply["devices"]:
            gpus.problems.append(Blind("old_driver", driver))
        for device in reply["devices"]:
            gpu = device["gpu"]
            if "error" in device:
                if device["reason"] == "gpu_no_access" and gpu in self._readable:
                    gpus.problems.append(
                        Blind("nvml_failed", f"access to GPU {gpu} was taken away")
                    )
                else:
                    gpus.problems.append(Blind(device["reason"], gpu, device["error"]))
                continue
            self._readable.add(gpu)
            if trusted and not device["complete"]:
                gpus.problems.append(Blind("gpu_processes_hidden", gpu))
            names = label(device["uuid"]), label(device["model"])
            by_pid = device["by_pid"] if trusted else {}
            # A GPU with no memory of its own, such as GB10, can take all of the host's.
            sizes = device["used"], device["capacity"] or host_memory
            is_host_memory = not device["capacity"] or self._is_host_node(device["numa_node"])
            gpus.devices.append(GpuReading(gpu, *names, driver, *sizes, by_pid, is_host_memory))
        used = [device.used for device in gpus.devices]
        self.is_moving, self._used = used != self._used, used
        return gpus

    def _is_host_node(self, numa_node: int | None) -> bool:
        """GH200 and GB200 can give their memory to the kernel, as a NUMA node without CPUs."""
        node = Path(self._sysfs, f"devices/system/node/node{numa_node}")
        try:
            return (
                numa_node is not None
                and not (node / "cpulist").read_text().strip()
                and re.search(r"MemTotal: +[1-9]", (node / "meminfo").read_text()) is not None
            )
        except OSError:
            return False

    def _fail(self, error: str, absent: bool) -> Gpus:
        self._helper.stop()  # A node without GPUs keeps no second process.
        self._retry_at = self._clock.monotonic() + (
            _RETRY_WITHOUT_DRIVER if absent else _RETRY_AFTER_FAILURE
        )
        self._last_failure = Gpus([], [Blind("no_gpu") if absent else Blind("nvml_failed", error)])
        return self._last_failure
