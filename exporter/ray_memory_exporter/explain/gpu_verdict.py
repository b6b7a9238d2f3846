"""Explains a lack of memory on a GPU or another accelerator."""

import re
from typing import TypeVar

from ray_memory_exporter.deaths import gpu
from ray_memory_exporter.deaths.verdict import Verdict
from ray_memory_exporter.explain.evidence import Evidence, first
from ray_memory_exporter.explain.judge import LoggedDeath, torch_error
from ray_memory_exporter.explain.resource_verdicts import whereabouts
from ray_memory_exporter.support.text import size

_T = TypeVar("_T")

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
# For calls that take no batch, by their names.
_NO_BATCH = {
    "init_model|load_model|load_checkpoint|^(?:__init__|init)$": "The model does not fit as it is"
    " loaded: shard it over more GPUs, load it in bf16, or offload its parameters.",
    "(?:update|sync|broadcast|load)_(?:weights?|model|to_vllm)": "Send the weights in smaller"
    " buckets, and offload the optimiser or lower gpu_memory_utilization to leave them room.",
    "^(?:\\w+_)?save_(?:checkpoint|model)": "Save a shard from each rank, or gather the state"
    " on the CPU, and call torch.cuda.empty_cache() first.",
}
_FIRST_USE = r"\b(?:set_device|_lazy_init|mem_get_info|init_process_group|init_device)$"


def tell(death: LoggedDeath, evidence: Evidence) -> Verdict:
    verdict = _verdict(death)
    if instead := _look_up(_NO_BATCH, death.method or ""):
        verdict.advice = [instead if each == gpu.SHRINK else each for each in verdict.advice]
    said = " ".join(finding.sighting.excerpt for finding in death.findings)
    if maker := _look_up(_MAKERS, said):
        tool, word = maker
        verdict.advice = [
            text.replace("nvidia-smi", tool).replace("PYTORCH_CUDA", f"PYTORCH_{word}")
            for text in verdict.advice
        ]
    return verdict


def _look_up(by_pattern: dict[str, _T], text: str) -> _T | None:
    return next((each for words, each in by_pattern.items() if re.search(words, text)), None)


def _verdict(death: LoggedDeath) -> Verdict:
    if death.allocation and (error := torch_error(death.findings, death.raiser)):
        verdict = Verdict(death, "", error, [f for f in whereabouts(death) if f[0] == "Died"])
        gpu.tell(verdict, death.allocation)
        if any(re.search("wake|resume", name) for name in error.sighting.functions):
            verdict.advice.insert(0, gpu.WAKE)
        return verdict
    # The wordings with figures first: the others often only report the same failure again.
    finding = (
        first(death.findings, "engine_start", "kv_cache", "engine_wake", "sampler_warm_up")
        or first(death.findings, "xla_allocation")
        or death.findings[0]
    )
    verdict = Verdict(death, "GPU memory ran out.", finding, whereabouts(death))
    n = finding.sighting.numbers
    functions = " ".join(name for each in death.findings for name in each.sighting.functions)
    if "backward" in functions and not first(death.findings, "engine_start", "kv_cache"):
        verdict.headline = "GPU memory ran out in the backward pass."
        verdict.advice = [gpu.SHRINK, "`nvidia-smi` shows whether another process shares the GPU."]
    elif finding.name == "engine_start":
        wanted = f" and wanted {size(n['asked_bytes'])}" if "asked_bytes" in n else ""
        verdict.headline = (
            f"GPU memory ran out: the engine found {size(n['free_bytes'])} of"
            f" {size(n['total_bytes'])} free at its start{wanted}."
        )
        verdict.advice = [
            f"Find what holds the other {size(n['total_bytes'] - n['free_bytes'])} with"
            " `nvidia-smi`: often the trainer, or a process left from an earlier run.",
            "If they must share the GPU, lower gpu_memory_utilization.",
        ]
    elif finding.name == "kv_cache":
        verdict.headline = f"GPU memory ran out: the engine's KV cache is too small{_cache(n)}."
        verdict.advice = [
            "Raise gpu_memory_utilization (mem_fraction_static in SGLang), lower max_model_len,"
            " or spread the model over more GPUs.",
            "If the GPU should have had room, look for another process on it with `nvidia-smi`.",
        ]
    elif finding.name.startswith("engine_wake"):
        verdict.headline = "GPU memory ran out as the inference engine woke up or started."
        verdict.advice = [gpu.WAKE]
    elif finding.name == "sampler_warm_up":
        verdict.headline = "GPU memory ran out while the engine warmed up its sampler."
        verdict.advice = ["Lower max_num_seqs or gpu_memory_utilization."]
    elif finding.name == "engine_batch":
        verdict.headline = "GPU memory ran out: the engine's KV cache had no room for a batch."
        verdict.advice = ["Lower max_running_requests or chunked_prefill_size."]
    elif finding.name == "nccl_allocation":
        asked = size(n["asked_bytes"]) if "asked_bytes" in n else "its buffers"
        verdict.headline = f"GPU memory ran out: NCCL could not allocate {asked}."
        verdict.advice = [
            "NCCL cannot use what PyTorch has cached. Leave it room: shrink the batch or the length"
            " of samples, lower gpu_memory_utilization, or call torch.cuda.empty_cache() first."
        ]
    elif finding.name == "xla_allocation":
        asked = size(n["asked_bytes"]) if "asked_bytes" in n else "a tensor"
        verdict.headline = f"GPU memory ran out: TensorFlow or XLA could not allocate {asked}."
        verdict.advice = [
            "Shrink the batch, or spread the model over more devices.",
            "Both take most of a GPU as they start. If `nvidia-smi` shows two processes on one, set"
            " TF_FORCE_GPU_ALLOW_GROWTH=true or XLA_PYTHON_CLIENT_PREALLOCATE=false.",
        ]
    elif re.search(_FIRST_USE, functions):
        verdict.headline = "GPU memory ran out as a process began to use the GPU."
        verdict.advice = [
            "The GPU was full already: `nvidia-smi` shows who holds it. End a process that is left"
            " from an earlier run, and check that each rank is given a GPU of its own."
        ]
    else:
        verdict.advice = ["See who holds the GPU with `nvidia-smi`.", gpu.SHRINK]
    return verdict


def _cache(n: dict[str, float]) -> str:
    if "limit" in n:
        return f". It holds {n['limit']:,.0f} tokens, and one request may need {n['tokens']:,.0f}"
    if "free_bytes" in n and "asked_bytes" in n:
        return f". It has {size(n['free_bytes'])}, and one request needs {size(n['asked_bytes'])}"
    return ""
