"""Explains a lack of memory on a GPU or another accelerator."""

import re
from typing import TypeVar

from ray_memory_exporter.deaths import gpu
from ray_memory_exporter.deaths.verdict import Verdict
from ray_memory_exporter.explain import meanings
from ray_memory_exporter.explain.evidence import Evidence, first
from ray_memory_exporter.explain.holders import torch_error
from ray_memory_exporter.explain.judge import LoggedDeath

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
_WAKING = "wake|resume"
# What to try in place of a smaller batch, by the name of a function, a call or a process.
_BY_NAME = {
    "backward": gpu.SHRINK,
    _WAKING: gpu.WAKE,
    "pin_memory": "CUDA says the same when it cannot pin host memory, as here: check the node's"
    " RAM, or set pin_memory=False.",
    "(?:update|sync|broadcast)_(?:weights?|model|to_vllm)": "Send the weights in"
    " smaller buckets, and offload the optimiser or lower gpu_memory_utilization to leave them"
    " room.",
    "init_model|load_model|load_checkpoint|from_pretrained|^(?:__init__|init)$": "The model does"
    " not fit as it is loaded: shard it over more GPUs, load it in bf16, or offload its"
    " parameters.",
    "save_(?:checkpoint|model)": "Save a shard from each rank, or gather the state"
    " on the CPU, and call torch.cuda.empty_cache() first.",
    "_init_group|_tensor_adam": "The optimiser's state does not fit, whatever the batch: shard it"
    " over more GPUs (FSDP or ZeRO), or keep it on the CPU.",
    "execute_model|run_batch|profile_run|_dummy_run|capture_model|initialize_(?:kv_)?cache"
    "|RayWorkerWrapper|VllmWorker|EngineCore|Worker_TP|SGLangEngine|LLMRayActor": "Leave the engine"
    " room beside its KV cache: lower gpu_memory_utilization (mem_fraction_static in SGLang),"
    " max_num_batched_tokens or max_num_seqs.",
    "MapBatches": "Lower the batch_size of map_batches, or raise its num_gpus so that fewer workers"
    " share a GPU.",
}
_FIRST_USE = r"\b(?:set_device|_lazy_init|mem_get_info|init_process_group|init_device)$"


def tell(death: LoggedDeath, evidence: Evidence) -> Verdict:
    error = torch_error(death.findings, death.raiser)
    tracebacks = [error] if error else death.findings
    functions = " ".join(name for each in tracebacks for name in each.sighting.functions)
    verdict = meanings.tell(death)
    if error and death.allocation:
        verdict = Verdict(death, "", error, [each for each in verdict.facts if each[0] == "Died"])
        gpu.tell(verdict, death.allocation)
        if re.search(_WAKING, functions):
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
    names = (functions, death.method or "", death.raiser.name if death.raiser else "")
    instead = next(filter(None, (_look_up(_BY_NAME, each) for each in names)), gpu.SHRINK)
    advice = dict.fromkeys(instead if each == gpu.SHRINK else each for each in verdict.advice)
    said = " ".join(finding.sighting.excerpt for finding in death.findings)
    tool, word = _look_up(_MAKERS, said) or ("nvidia-smi", "CUDA")
    verdict.advice = [
        each.replace("nvidia-smi", tool).replace("PYTORCH_CUDA", f"PYTORCH_{word}")
        for each in advice
    ]
    return verdict


def _look_up(by_pattern: dict[str, _T], text: str) -> _T | None:
    return next((each for words, each in by_pattern.items() if re.search(words, text)), None)
