"""An NVML that reports whatever a test sets: faults, MIG, any pid. cuda.py has a GPU to run on."""

import subprocess
from dataclasses import dataclass, field
from pathlib import Path

GIB = 1 << 30
NOT_AVAILABLE = 2**64 - 1
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH = 3, 4, 9, 15, 18
CALLS = "handle", "memory", "compute", "graphics", "mps"


@dataclass
class Device:
    uuid: str
    used: int
    compute: dict = field(default_factory=dict)  # bytes by pid
    graphics: dict = field(default_factory=dict)
    mps: dict = field(default_factory=dict)
    total: int = 80 * GIB
    error: int = 0  # of every call
    mig_parent: int = -1  # the parent's place in the list of devices
    errors: dict = field(default_factory=dict)  # by one of CALLS
    numa_node: int = -1
    model: str = "Stand-in GPU"


class NvmlStandIn:
    """Give `env` to the exporter."""

    def __init__(self, folder):
        self._state = Path(folder) / "nvml-state"
        source, library = Path(__file__).with_name("nvml_stand_in.c"), "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", Path(folder) / library, source], check=True)
        self.env = {"LD_LIBRARY_PATH": str(folder), "NVML_STAND_IN": str(self._state)}
        self.set()

    def set(self, *devices, driver="570.86.10", init_error=0, hangs=False, init_seconds=0):
        lines = [f"driver {driver} {init_error} {int(hangs)} {int(1000 * init_seconds)}"]
        for at, each in enumerate(devices):
            numbers = each.total, each.used, each.error, each.mig_parent, each.numa_node
            numbers += tuple(each.errors.get(call, 0) for call in CALLS)
            lines.append(f"device {each.uuid} {' '.join(map(str, numbers))} {each.model}")
            for kind, sizes in (("c", each.compute), ("g", each.graphics), ("m", each.mps)):
                lines += [f"process {at} {kind} {pid} {size}" for pid, size in sizes.items()]
        scratch = self._state.with_suffix(".new")
        scratch.write_text("\n".join(lines) + "\n")
        scratch.replace(self._state)

    @property
    def openings(self):
        return self._state.with_suffix(".opens").read_text().count("o")

    @property
    def is_open(self):
        """Whether a reset of a GPU would be refused."""
        return self._state.with_suffix(".opens").read_text().endswith("o")
