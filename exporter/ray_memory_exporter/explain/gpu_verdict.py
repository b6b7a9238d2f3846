"""Explains a lack of memory on a GPU or another accelerator."""

import re

from ray_memory_exporter.deaths import gpu
from ray_memory_exporter.deaths.verdict import Verdict
from ray_memory_exporter.explain import meanings
from ray_memory_exporter.explain.evidence import Evidence, first
from ray_memory_exporter.explain.holders import torch_error
from ray_memory_exporter.explain.judge import LoggedDeath

# By words in the errors: the maker's tool, and its word in PyTorch's names.
_MAKERS = {
    r"\bNPU\b|\baclnn|ACL_|EL0004|207001|apply for memory": ("npu-smi info", "NPU"),
    r"\b(?:HIP|Hip|hip)(?:\b|_|Error|BLAS)|HSA_|ROCm": ("rocm-smi", "HIP"),
    r"\bXPU\b|OUT_OF_DEVICE_MEMORY": ("xpu-smi", "XPU"),
    r"\bTPU|\bhbm\b|\b[vs]mem\b|That was not possible": ("tpu-info", "TPU"),
    r"\bMLU\b": ("cnmon", "MLU"),
    r"\bMUSA\b": ("mthreads-gmi", "MUSA"),
    "PT_DEVMEM": ("hl-smi", "HPU"),
    r"\bMPS\b": ("top", "MPS"),
}
_FIRST_USE = r"\b(?:set_device|_lazy_init|mem_get_info|init_process_group|init_device)$"


def tell(death: LoggedDeath, evidence: Evidence) -> Verdict:
    error = torch_error(death.findings, death.raiser)
    tracebacks = [error] if error else death.findings
    functions = " ".join(name for each in tracebacks for name in each.sighting.functions)
    verdict = meanings.tell(death)
    if error and death.allocation:
        verdict = Verdict(death, "", error, [each for each in verdict.facts if each[0] == "Died"])
        gpu.tell(verdict, death.allocation, functions=functions)
        if re.search(gpu.WAKING, functions) and gpu.WAKE not in verdict.advice:
            verdict.advice.insert(0, gpu.WAKE)
    elif "backward" in functions and not first(death.findings, "engine_start", "kv_cache"):
        verdict.headline = "GPU memory ran out in the backward pass."
        verdict.advice = [gpu.SHRINK, "`nvidia-smi` shows whether another process shares the GPU."]
    elif re.search(_FIRST_USE, functions) and gpu.SHRINK in verdict.advice:
        verdict.headline = "GPU memory ran out as a process began to use the GPU."
        verdict.advice = [
            "The GPU was full already: `nvidia-smi` shows who holds it. End a process that is left"
            " from an earlier run, and check that each rank is given a GPU of its own."
        ]
    else:
        less = gpu.use_less(
            functions, death.method or "", death.raiser.name if death.raiser else ""
        )
        verdict.advice = [less if each == gpu.SHRINK else each for each in verdict.advice]
    verdict.advice = [_for_the_maker(each, death) for each in verdict.advice]
    return verdict


def _for_the_maker(advice: str, death: LoggedDeath) -> str:
    """Puts the names of another maker's tools in place of NVIDIA's, if the errors show one."""
    said = " ".join(finding.sighting.excerpt for finding in death.findings)
    for words, (tool, word) in _MAKERS.items():
        if re.search(words, said):
            return advice.replace("nvidia-smi", tool).replace("PYTORCH_CUDA", f"PYTORCH_{word}")
    return advice
