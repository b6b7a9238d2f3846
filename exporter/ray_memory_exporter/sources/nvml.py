"""GPU memory, from the NVML helper process, with only the per-process figures that can be true."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.readings import GpuReading
from ray_memory_exporter.sources.probe import Probe
from ray_memory_exporter.support.clock import SYSTEM_CLOCK, Clock
from ray_memory_exporter.support.helper_process import HelperEnded, HelperProcess
from ray_memory_exporter.support.text import label

_RETRY_WITHOUT_DRIVER = 600.0
_RETRY_AFTER_FAILURE = 5.0
# Without persistence mode, opening NVML wakes each idle GPU, which takes seconds. It then stays
# closed for some multiple of that time, so that a reset finds the GPU free.
_QUICK_OPENING_SECONDS = 0.25
_REST_WHEN_IDLE, _REST_WHEN_IN_USE, _LONGEST_REST_SECONDS = 10, 4, 60.0
_LONGEST_OPENING_SECONDS = 30.0


class Gpus(NamedTuple):
    devices: list[GpuReading]
    problems: list[Blind]


def works_in_containers(driver: str) -> bool:
    """Whether a driver gives true figures by process inside a container.

    Before 535.113 NVML gives host pids, which can equal an unrelated local pid. From then until 565
    it gives local pids, but 0 bytes for each.
    """
    major = re.match(r"\d+", driver)
    return major is not None and int(major[0]) >= 565


class Nvml:
    def __init__(
        self,
        sees_host_pids: bool,
        sysfs: str = "/sys",
        clock: Clock = SYSTEM_CLOCK,
        host_memory: Callable[[], tuple[int, int]] = lambda: (0, 0),
    ) -> None:
        """`host_memory` returns what the machine has in use, and in all."""
        self._host_memory = host_memory
        self._sees_host_pids, self._sysfs, self._clock = sees_host_pids, sysfs, clock
        self._readable: set[str] = set()
        self._helper = HelperProcess("ray_memory_exporter.sources.nvml_helper")
        self._has_worked = False
        self._retry_at = 0.0
        self._latest = Gpus([], [])
        self._reopen_at: float | None = None  # set while NVML is closed and slow to open
        self._reopening: Probe[None] = Probe("NVML", clock, _LONGEST_OPENING_SECONDS)
        self._used: list[int] = []
        self.is_moving = False  # whether the last two readings differ

    def read(self) -> Gpus:
        """Returns the GPUs. Where NVML is slow to open, that is the reading before."""
        now = self._clock.monotonic()
        if self._reopen_at is None:
            if now >= self._retry_at:
                self._refresh()
            return self._latest
        if now >= self._reopen_at:
            self._reopening.start(self._refresh)
        return Gpus([], [problem]) if (problem := self._reopening.problem) else self._latest

    def _refresh(self) -> None:
        try:
            reply = self._helper.ask(None)
        except HelperEnded as ended:
            reply = {"error": str(ended), "absent": False}
        if "error" in reply:
            self._fail(reply["error"], reply["absent"] and not self._has_worked)
            return
        self._has_worked, self._latest = True, self._gpus_of(reply)
        is_in_use = any(device.get("by_pid") for device in reply["devices"])
        opening = reply["reopening_seconds"]
        rest = opening * (_REST_WHEN_IN_USE if is_in_use else _REST_WHEN_IDLE)
        reopen_at = self._clock.monotonic() + min(rest, _LONGEST_REST_SECONDS)
        self._reopen_at = reopen_at if opening > _QUICK_OPENING_SECONDS else None

    def _gpus_of(self, reply: dict[str, Any]) -> Gpus:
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
            sizes = device["used"], device["capacity"]
            if not device["capacity"]:  # With none of its own, as GB10, it shares the host's.
                host_used, host_limit = self._host_memory()
                sizes = max(device["used"], host_used), host_limit
            is_host_memory = not device["capacity"] or self._is_host_node(device["numa_node"])
            gpus.devices.append(GpuReading(gpu, *names, driver, *sizes, by_pid, is_host_memory))
        used = [device.used for device in gpus.devices]
        self.is_moving, self._used = used != self._used, used
        return gpus

    def _is_host_node(self, numa_node: int | None) -> bool:
        """Whether a GPU's memory is a NUMA node without CPUs, as GH200's and GB200's can be."""
        node = Path(self._sysfs, f"devices/system/node/node{numa_node}")
        try:
            return (
                numa_node is not None
                and not (node / "cpulist").read_text().strip()
                and re.search(r"MemTotal: +[1-9]", (node / "meminfo").read_text()) is not None
            )
        except OSError:
            return False

    def _fail(self, error: str, absent: bool) -> None:
        self._helper.stop()  # A node without GPUs keeps no second process.
        self._retry_at = self._clock.monotonic() + (
            _RETRY_WITHOUT_DRIVER if absent else _RETRY_AFTER_FAILURE
        )
        self._latest = Gpus([], [Blind("no_gpu") if absent else Blind("nvml_failed", error)])
        self._reopen_at = None
