"""Why an allocation on a GPU failed, and the words for that: from the agent's record or a log."""

import re
from dataclasses import replace

from ray_memory_exporter.deaths.death import GpuLeak, GpuReason, Party
from ray_memory_exporter.deaths.incident import Allocation, CardShare
from ray_memory_exporter.deaths.verdict import Verdict, called, who
from ray_memory_exporter.model.snapshot import FailedAllocation, GpuShare
from ray_memory_exporter.support.text import label, size

_CONTEXT = 1 << 30  # Up to this much outside the allocator is what any process needs for CUDA.
_NOTABLE = 0.05  # of the card. Every allocator has a smaller share than this in pieces.
_BESIDE_A_CROWD = 0.25  # Beside a holder of most of the card, a cache must be this share of it.
_CROWD = 2  # Smaller processes crowd one out only if together they hold so many times as much.
_MOST_OTHERS = 16
ENGINES_POOL = 4 << 30  # Private pools of more than this are an engine's, and not CUDA graphs'.
_ENGINE = re.compile(r"(?i)vllm|sglang|engine|rollout|inference|llm")
_TRAINER = re.compile(r"(?i)train|learner|fsdp|megatron|deepspeed|ActorRollout")

WAKE = (
    "Lower gpu_memory_utilization (mem_fraction_static in SGLang), so that the engine fits beside"
    " what training leaves on the GPU; or offload the trainer's parameters and optimiser."
)
SHRINK = (
    "Shrink the micro-batch. Cap the length of samples: one long sequence's logits can do this."
    " Gradient checkpointing helps too. Offloading the optimiser frees more, and costs host RAM."
)
WAKING = "wake|resume"
# What to try in place of a smaller batch, by the name of a function, a call or a process.
_USE_LESS = {
    "backward": SHRINK,
    WAKING: WAKE,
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


def reason(failed: Allocation) -> GpuReason | None:
    """Returns why the allocation failed, or None if the figures do not settle it."""
    request, total, free = failed.request_bytes, failed.total_bytes, failed.free_bytes
    if not total or free is None:
        return None
    tensors, cache, outside = failed.allocated_bytes, failed.cache_bytes, failed.outside_bytes
    room = min(total - min(outside or 0, _CONTEXT), failed.limit_bytes or total)
    if request > room:
        return "request"
    if tensors is None:  # Only a neighbour that holds most of the card shows without them.
        return "neighbour" if (failed.others_bytes or 0) > total / 2 else None
    holders: dict[GpuReason | None, int] = {"tensors": tensors}
    if failed.limit_bytes and tensors + cache + request > failed.limit_bytes:
        free = min(free, failed.limit_bytes - tensors - cache)  # The rest had no part in it.
    elif outside is None:
        holders[None] = total - free - tensors - cache
    else:
        holders["outside_allocator"] = outside
        others, own = failed.others_bytes or 0, tensors + outside
        if others > own * (_CROWD if _is_the_largest(failed) else 1):
            holders["neighbour"] = others
    largest = max(holders, key=lambda each: holders[each])
    is_crowded = largest != "tensors" and holders[largest] > total / 2
    if free - request > _NOTABLE * room:
        return None
    least, spare = (
        (_BESIDE_A_CROWD * holders[largest], 0) if is_crowded else (_NOTABLE * room, free)
    )
    # If the pieces alone were too few, joining them must also win more than one step's respite.
    if cache > least and request <= max(cache, cache + spare - _NOTABLE * room):
        return "fragmentation"
    return "request" if request > room / 2 >= holders[largest] else largest


def gpu_reason(failed: FailedAllocation) -> GpuReason | None:
    """Returns `reason` for the agent's record."""
    return reason(allocation_of(failed))


def allocation_of(failed: FailedAllocation) -> Allocation:
    own, allocator = failed.own, failed.own.allocator
    assert allocator
    others = sorted(map(_share, failed.others), key=lambda each: -(each.bytes or 0))
    known = [each.allocator for each in (own, *failed.others) if each.allocator]
    found = Allocation(
        gpu=failed.gpu.gpu,
        method=failed.method,
        request_bytes=failed.request,
        free_bytes=failed.free,
        total_bytes=failed.total,
        limit_bytes=failed.limit,
        allocated_bytes=allocator.allocated,
        cache_bytes=allocator.cache,
        own=replace(_share(own), bytes=own.held),
        others=others[:_MOST_OTHERS],
        line=label(failed.line),
        is_in_backward=failed.is_in_backward,
        has_expandable_segments=failed.has_expandable_segments,
        has_sleeping_pool=any(each.asleep or each.private_pools > ENGINES_POOL for each in known),
    )
    if own.held is None and others:  # The driver hid the pids, and other agents tell their own.
        rest = failed.total - failed.free - sum(each.bytes or 0 for each in others)
        if rest - allocator.reserved < (others[0].bytes or 0):
            found.own.bytes = allocator.reserved
    return found


def _share(share: GpuShare) -> CardShare:
    held = share.allocator.reserved if share.held is None and share.allocator else share.held
    if not share.owner:
        return CardShare(share.pid, held, rank=share.rank)
    labels = share.owner.labels
    return CardShare(share.pid, held, labels.group, labels.role, int(labels.pid), share.rank)


def party(share: CardShare) -> Party:
    name = "a task worker" if share.role == "task" else share.group
    if share.owner_pid not in (None, share.pid):
        name = f"{name}'s child"
    return Party(share.pid, name, share.bytes, share.role, share.group, rank=share.rank)


def neighbour(failed: Allocation) -> Party | None:
    """Returns the process that is to blame, if that is another than the one that asked."""
    holder = _largest_other(failed)
    is_to_blame = reason(failed) == "neighbour" and not _is_the_largest(failed)
    return party(holder) if holder and is_to_blame else None


def _is_the_largest(failed: Allocation) -> bool:
    """Whether the process that asked is known to use more of the card than any other one holds."""
    holder, own = (
        _largest_other(failed),
        (failed.allocated_bytes or 0) + (failed.outside_bytes or 0),
    )
    return holder is not None and holder.bytes is not None and own > holder.bytes


def _largest_other(failed: Allocation) -> CardShare | None:
    """Returns None if it may be one that is out of sight, as in another container."""
    unlisted = (failed.others_bytes or 0) - sum(each.bytes or 0 for each in failed.others)
    return next((each for each in failed.others[:1] if (each.bytes or 0) >= unlisted), None)


def tell(verdict: Verdict, failed: Allocation, where: str = "", functions: str = "") -> None:
    """Adds the headline, who held the card, what had piled up on it, and the advice.

    `functions` are those of the error's traceback, if a log shows it.
    """
    free, total, own = failed.free_bytes, failed.total_bytes, failed.own
    asker = called(party(own), failed.method) if own.pid or failed.method else ""
    verdict.headline = (
        f"{f'GPU {failed.gpu}' if failed.gpu else 'GPU memory'} ran out{where}"
        + (f"{',' * bool(where)} in {asker}, which" if asker else ": PyTorch")
        + f" asked for {size(failed.request_bytes)}"
        + (f" with {size(free)} of {size(total)} free." if total and free is not None else ".")
    )
    why = verdict.death.gpu_reason
    facts = [("Because", because(failed, why))] if why else []
    facts += [("Held by", held) for held in [" ".join(_holders(failed))] if held]
    leak = verdict.death.gpu_leak if why != "request" else None
    if leak:
        name = "Its memory" if leak.is_asker else f"The memory of {who(leak.process, False)}"
        facts += [("Grew", f"{name} on this GPU {leak.process.trend}.")] * bool(leak.process.trend)
    if leak and leak.keeper:
        method, kept = leak.keeper
        call = method if leak.is_asker else called(leak.process, method)
        facts.append(("Leak", f"Each call of {call} kept {size(kept)} on this GPU."))
    verdict.gist = [text for _, text in facts]
    if failed.line:
        facts.append(("Line", failed.line + ", in the backward pass" * failed.is_in_backward))
    verdict.facts = facts + verdict.facts
    functions += " backward" * failed.is_in_backward
    verdict.advice = _advice(failed, why, use_less(functions, failed.method, own.group))
    if leak and why != "outside_allocator":
        culprit = verdict.death.culprit
        is_culprit = culprit is not None and culprit.group == leak.process.group
        is_the_reason = is_culprit or (leak.is_asker and why == "tensors")
        # If the leak is the reason, room that is won elsewhere would only put the end off.
        verdict.advice = [*verdict.advice * (not is_the_reason), _leak_advice(leak)]


def _leak_advice(leak: GpuLeak) -> str:
    keeper = f"{leak.keeper[0]} keeps" if leak.keeper else "are kept"
    return (
        f"Look for tensors that {keeper} from step to step, such as a loss without .detach()."
        " While the job runs, `ray-memory-exporter why` shows the line."
    )


def because(failed: Allocation, why: GpuReason) -> str:
    """Returns the reason as a sentence."""
    room = "the card"
    if failed.limit_bytes:
        room = f"the {size(failed.limit_bytes)} that per_process_memory_fraction allows"
    could_fit = failed.request_bytes + _CONTEXT < (failed.limit_bytes or failed.total_bytes or 0)
    share = "over half of" if could_fit else "too large for"
    holder = _largest_other(failed)
    are_several = holder and 2 * (holder.bytes or 0) <= (failed.others_bytes or 0)
    others = "Other processes" if are_several else "Another process"
    return {
        "request": f"That one request is {share} {room}.",
        "tensors": f"The process's own tensors left too little of {room}.",
        "fragmentation": "PyTorch had enough memory free, but in pieces.",
        "neighbour": f"{others} left too little of the card.",
        "outside_allocator": "The process held most of its memory outside PyTorch's allocator.",
    }[why]


def _holders(failed: Allocation) -> list[str]:
    tensors, cache, outside = failed.allocated_bytes, failed.cache_bytes, failed.outside_bytes
    notable, said = _NOTABLE * (failed.total_bytes or 0), []
    if tensors is not None:
        parts = [f"Its own tensors held {size(tensors)}"]
        parts += [f"PyTorch's cache {size(cache)}"] * (cache > notable)
        said.append(f"{', and '.join(parts)}.")
        said += [f"It held {size(outside or 0)} outside PyTorch."] * ((outside or 0) > notable)
    if failed.own.bytes is not None and (tensors is None or cache > notable):
        said.append(f"In all, the process held {size(failed.own.bytes)}.")
    named = [each for each in failed.others[:3] if (each.bytes or 0) > notable]
    said += [f"{who(party(each), False)} held {size(each.bytes or 0)}." for each in named]
    rest = failed.others_bytes
    unnamed = "Other processes"
    if rest is None and failed.total_bytes and tensors is not None:
        rest = failed.total_bytes - (failed.free_bytes or 0) - tensors - cache
        unnamed += ", or this one outside PyTorch,"
    if (rest := (rest or 0) - sum(each.bytes or 0 for each in named)) > notable:
        said.append(f"{unnamed} held {size(rest)}{' more' if named else ''}.")
    return said


def use_less(*names: str) -> str:
    """Returns how to use less of a GPU, by the first of these names that tells what used it."""
    found = (text for name in names for words, text in _USE_LESS.items() if re.search(words, name))
    return next(found, SHRINK)


def _advice(failed: Allocation, why: GpuReason | None, less: str) -> list[str]:
    engines = [each for each in (failed.own, *failed.others) if _ENGINE.search(each.group)]
    if why == "request":
        return [
            "Check the shape of that tensor, and compute it in chunks: logits and attention scores"
            " grow with the batch and the length of samples."
        ]
    if why == "fragmentation":
        other = (
            "Call torch.cuda.empty_cache() between phases, make long-lived tensors before"
            " short-lived ones, and pad batches to a few fixed sizes."
        )
        if failed.has_expandable_segments or failed.has_sleeping_pool or engines:
            return [other]  # An engine cannot sleep with expandable segments.
        unless = "unless an inference engine on this card sleeps"  # Not every engine shows.
        return [f"Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, {unless}.", other]
    if why == "neighbour" and _is_the_largest(failed):
        return ["Put fewer processes on this card. This one is the largest of them.", less]
    if why == "neighbour":
        holder = _largest_other(failed)
        if holder and _TRAINER.search(holder.group):
            return [
                f"Have pid {holder.pid} offload its parameters and optimiser, and call"
                " torch.cuda.empty_cache(), before this call; or give it a GPU of its own."
            ]
        if holder in engines:
            return [
                "Put the engine to sleep before this call, or lower its share of the card"
                " (gpu_memory_utilization; mem_fraction_static in SGLang)."
            ]
        name = f"pid {holder.pid}" if holder else "the other process, which `nvidia-smi` shows,"
        return [
            f"Move {name} to another GPU, or have it free its memory first; end it if it is left"
            " from an earlier run. If it is an inference engine, put it to sleep or lower its"
            " gpu_memory_utilization."
        ]
    if why == "outside_allocator":
        return [
            "Look at what else uses CUDA in this process: NCCL's buffers for each process group,"
            " an inference engine, CuPy or JAX. Lower their share, or free it before this call."
        ]
    return [less] if why else ["See who holds the GPU with `nvidia-smi`.", less]
