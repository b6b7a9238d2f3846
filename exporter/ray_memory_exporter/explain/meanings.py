"""What each message about a limit means, and what to try: the wording for `signatures.yaml`.

A text names a figure of the message in {braces}. A part in [brackets] is left out unless the
message has all of its figures.
"""

import re
from collections.abc import Mapping

from ray_memory_exporter.deaths import gpu
from ray_memory_exporter.deaths.verdict import Fact, Verdict, several, who
from ray_memory_exporter.explain.judge import LoggedDeath
from ray_memory_exporter.support.text import size

FEWER_OBJECTS = (
    "`ray memory` lists who holds objects: drop references you are done with, and keep fewer"
    " tasks in flight."
)
WITHOUT_RAYS_TABLE = (
    "Read the whole kill message, with its table of top users: run `ray-memory-exporter explain"
    " /tmp/ray/session_latest` on that node.",
    "Run fewer tasks at once (ask for more CPUs or `memory` for each), shrink the batch, or add"
    " RAM.",
)
_SEE_DMESG = "`dmesg -T` on the node names the process that was killed."
_MORE_RAM = "Give the job more memory, or find what the killed process keeps."
_MORE_SHM = (
    "Containers get 64 MiB by default. Give more: `docker run --shm-size=16g`, or in Kubernetes"
    " an emptyDir with `medium: Memory` at /dev/shm.",
    "If it is already large, see what fills it: `df -h /dev/shm`. Ray's object store is there.",
)
_NO_SHM = "Shared memory (/dev/shm, not the disk) ran out"
_NO_FILE = "A file or a socket could not be opened: the limit on open files was reached."
_UNCLOSED = (
    "If it came late in the run, something is never closed: watch `ls /proc/PID/fd | wc -l`."
)
_NO_TIME = "The job reached its time limit, and its scheduler ended it."
_HANG = "If it should have finished, look for a hang where its output stops."

# The headline and then the advice, by the names of signatures. Of a log's messages, the one that
# comes first here is told. A cause stands for all of its signatures that have no entry.
MEANINGS: dict[str, tuple[str, ...]] = {
    "cgroup_kill": (
        "Host memory ran out: a cgroup reached its limit, and the kernel killed in it.",
        "Raise the memory limit of that container or job, or find what the killed process keeps.",
    ),
    "kernel_kill kernel_killer": (
        "Host memory ran out, and the kernel's out-of-memory killer stepped in.",
        _MORE_RAM,
    ),
    "daemon_kill": ("Host memory ran low, and earlyoom or systemd-oomd stepped in.", _MORE_RAM),
    "kubernetes_oom": (
        "Host memory ran out: Kubernetes reports the container[ {container}] as OOMKilled"
        "[, with a limit of {limit}].",
        "Raise the container's memory limit, or use less; the object store counts towards it."
        f" {_SEE_DMESG}",
    ),
    "kubernetes_memory_eviction": (
        "Host memory ran out on the node, and Kubernetes evicted the pod[, using {used_bytes}].",
        "Set the pod's memory request equal to its limit, so that it is evicted last.",
    ),
    "slurm_oom slurm_oom_row": (
        "Host memory ran out[ on {node}]: the job reached its Slurm memory limit and was killed.",
        "Ask Slurm for more (--mem), or use less. Ray may not see Slurm's limit, so it gives no"
        f" warning. {_SEE_DMESG}",
    ),
    "scheduler_oom": (
        "Host memory ran out: the job reached its memory limit, and its scheduler killed it.",
        _MORE_RAM,
    ),
    "store_larger_than_ram": (
        "Ray could not start: host memory is too small for the object store that was set.",
        "Lower object_store_memory (--object-store-memory), which is in bytes, or add RAM.",
    ),
    "allocation_failed memory_error": (
        "Host memory ran out: an allocation[ of {asked_bytes}] failed.",
        "Check that the size is what you meant; then shrink the batch, or add RAM.",
    ),
    "ray_kill_summary ray_kill_raised ray_kill_error host_memory": (
        "Host memory ran out[ on {node}], and Ray's memory monitor stepped in[, killing {victims}"
        " of its workers].",
        *WITHOUT_RAYS_TABLE,
    ),
    "engine_start": (
        "GPU memory ran out: the engine found {free_bytes} of {total_bytes} free at its start"
        "[ and wanted {asked_bytes}].",
        "Find what holds the rest with `nvidia-smi`: often the trainer, or a process left from an"
        " earlier run.",
        "If they must share the GPU, lower gpu_memory_utilization.",
    ),
    "engine_unequal_gpus": (
        "GPU memory was short: the engine found less free on one of its GPUs than on the others.",
        "Find what holds that GPU with `nvidia-smi`: often the trainer, or a process left from an"
        " earlier run.",
    ),
    "kv_cache": (
        "GPU memory ran out: the engine's KV cache is too small."
        "[ It holds {limit} tokens, and one request may need {tokens}.]"
        "[ It has {free_bytes}, and one request needs {asked_bytes}.]",
        "Raise gpu_memory_utilization (mem_fraction_static in SGLang), lower max_model_len,"
        " or spread the model over more GPUs.",
        "If the GPU should have had room, look for another process on it with `nvidia-smi`.",
    ),
    "engine_wake engine_wake_elsewhere": (
        "GPU memory ran out as the inference engine woke up or started.",
        gpu.WAKE,
    ),
    "sampler_warm_up": (
        "GPU memory ran out while the engine warmed up its sampler.",
        "Lower max_num_seqs or gpu_memory_utilization.",
    ),
    "engine_batch": (
        "GPU memory ran out: the engine's KV cache had no room for a batch.",
        "Lower max_running_requests or chunked_prefill_size.",
    ),
    "xla_allocation": (
        "GPU memory ran out in TensorFlow or XLA[, which asked for {asked_bytes}].",
        "Shrink the batch, or spread the model over more devices.",
        "Both take most of a GPU as they start. If `nvidia-smi` shows two processes on one, set"
        " TF_FORCE_GPU_ALLOW_GROWTH=true or XLA_PYTHON_CLIENT_PREALLOCATE=false.",
    ),
    "nccl_allocation": (
        "GPU memory ran out in NCCL[, which asked for {asked_bytes}].",
        "NCCL cannot use what PyTorch has cached. Leave it room: shrink the batch or the length"
        " of samples, lower gpu_memory_utilization, or call torch.cuda.empty_cache() first.",
    ),
    "gpu_memory": ("GPU memory ran out.", "See who holds the GPU with `nvidia-smi`.", gpu.SHRINK),
    "store_full object_store": (
        "Ray's object store[ of {total_bytes}] was full[: an object of {asked_bytes} did not fit].",
        FEWER_OBJECTS,
        "Split large objects, or raise object_store_memory. Check that the spill disk has room.",
    ),
    "kubernetes_disk_eviction": (
        "Disk space ran out, and Kubernetes evicted the pod[, which was using {used_bytes}].",
        "Request ephemeral-storage for the pod, or mount a volume for /tmp/ray, where Ray"
        " spills objects and writes logs.",
    ),
    "out_of_disk out_of_disk_reason fallback_failed": (
        "Disk space ran out: Ray's object store was full and could not spill.",
        "Free space on that node, or spill to a larger disk (`ray start"
        " --object-spilling-directory`). Old sessions in Ray's folder fill it too, and `--temp-dir`"
        " moves that.",
        FEWER_OBJECTS,
    ),
    "disk_quota": (
        "A disk quota was reached: a write[ to {file}] failed.",
        "Delete old checkpoints and caches, or write them where you have more quota.",
    ),
    "no_space disk": (
        "A disk was full: a write[ to {file}] failed.",
        "`df -h` and `df -i` on that node show which disk. Checkpoints, spilled objects and the"
        " logs under /tmp/ray are the usual causes.",
    ),
    "store_larger_than_shm": (
        _NO_SHM + ": the object store needs {asked_bytes} of its {total_bytes}.",
        *_MORE_SHM,
    ),
    "nccl_segment nccl_segment_no_reason": (
        _NO_SHM + ": NCCL could not get a segment[ of {asked_bytes}].",
        *_MORE_SHM,
    ),
    "data_loader data_loader_elsewhere": (
        _NO_SHM + ": a data loader could not get its share.",
        *_MORE_SHM,
    ),
    "shared_memory": (_NO_SHM + ".", *_MORE_SHM),
    "commit_limit": (
        "Windows reached its commit limit (error 1455): RAM and the paging file were all promised.",
        "Enlarge the paging file or add RAM, or run fewer trials and workers at once.",
        'Watch "Committed" in Task Manager: it can be at its limit while RAM looks free.',
    ),
    "thread_limit": (
        "A thread or a process could not be started: the limit[ of {limit}] on them was reached.",
        "Raise `ulimit -u` before Ray starts. In a container, raise the pids limit: the kubelet's"
        " podPidsLimit, or `docker run --pids-limit`.",
        "Or use fewer: Ray starts a worker for each CPU that it sees, so set num_cpus, and"
        " OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1.",
    ),
    "no_more_files_on_node": (
        _NO_FILE,
        "The limit is the whole node's, not `ulimit -n`: raise the sysctl fs.file-max.",
        _UNCLOSED,
    ),
    "file_limit": (
        _NO_FILE,
        "Run `ulimit -n 65536` before Ray starts, on every node. Sockets count as files.",
        _UNCLOSED,
    ),
    "kubernetes_deadline": (
        _NO_TIME,
        "Ask for more time (activeDeadlineSeconds), or save checkpoints and resume.",
        _HANG,
    ),
    "time_limit": (
        _NO_TIME,
        "Ask for more time (--time in Slurm), or save checkpoints and resume.",
        _HANG,
    ),
}
_OPTIONAL = re.compile(r"\[([^]]*)\]")
_FILE = re.compile(r"(?:on device|quota exceeded): b?'([^']+)'")


def tell(death: LoggedDeath) -> Verdict:
    """Returns what the most telling message of the death's cause means."""
    name, (headline, *advice) = next(
        (name, texts)
        for names, texts in MEANINGS.items()
        for name in names.split()
        if name == death.cause or any(finding.name == name for finding in death.findings)
    )
    named = [finding for finding in death.findings if finding.name == name] or death.findings
    finding = max(named, key=lambda each: len(each.sighting.words))
    figures = finding.sighting.words | {
        key: size(value) if key.endswith("_bytes") else f"{value:,.0f}"
        for key, value in finding.sighting.numbers.items()
    }
    if file := _FILE.search(finding.sighting.excerpt):
        figures["file"] = file[1]
    return Verdict(death, _fill(headline, figures), finding, whereabouts(death), advice)


def _fill(text: str, figures: Mapping[str, str]) -> str:
    def if_known(part: re.Match[str]) -> str:
        return part[1] if set(re.findall(r"\{(\w+)\}", part[1])) <= set(figures) else ""

    return _OPTIONAL.sub(if_known, text).format_map(figures)


def whereabouts(death: LoggedDeath) -> list[Fact]:
    """Says where an error was raised, and which processes died of it."""
    facts = [("Raised in", who(death.raiser) + ".")] if death.raiser else []
    return facts + ([("Died", several(death.ended) + ".")] if death.ended else [])
