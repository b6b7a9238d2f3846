"""A stand-in GPU, on which PyTorch's real CUDA allocator runs, and which NVML reports.

Statistics, errors, expandable segments, pools, pinned memory, `nn.Linear`, `backward()` and Adam
work. No kernel runs and nothing is asynchronous, and it has no cuDNN, NCCL or CUDA graphs.
harness/nvml.py plays what this cannot: a driver's faults, MIG, and figures for any pid.
"""

import os
import uuid

import pytest

from harness.sandbox import ROOT

PYTHON = ROOT / ".tools/cuda/bin/python"
SCENARIOS_FOLDER = str(ROOT / "exporter/ray_memory_exporter/gpu_check")
_LIBRARIES = ROOT / ".tools/cuda/stand-in"


def stand_in(folder, gpus=1, capacity_mib=80 << 10, context_mib=512):
    """The variables that give a job and the exporter the same new, empty cards."""
    if not (_LIBRARIES / "libnvidia-ml.so.1").exists():
        pytest.fail("the stand-in GPU is not built; `make test-cuda` builds it", pytrace=False)
    # PyTorch's own search path comes before LD_LIBRARY_PATH, so what it ships must be preloaded.
    shipped = (*_LIBRARIES.glob("libcudart*"), *_LIBRARIES.glob("libcublas*"))
    return {
        "LD_PRELOAD": " ".join(map(str, shipped)),
        "LD_LIBRARY_PATH": str(_LIBRARIES),
        "CUDA_STAND_IN_LEDGER": os.path.join(folder, f"ledger-{uuid.uuid4().hex}"),
        "CUDA_STAND_IN_GPUS": str(gpus),
        "CUDA_STAND_IN_CAPACITY_MIB": str(capacity_mib),
        "CUDA_STAND_IN_CONTEXT_MIB": str(context_mib),  # what each process holds outside PyTorch
    }
