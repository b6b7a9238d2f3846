# The one catalogue of log messages, for the live counters and for `explain`.
#
# A message is literal text, with these in braces:
#   {name} or {}    a number              {name:size}     a number with a unit, read as bytes
#   {name:gib}      GiB, read as bytes    {name:kib}      KiB, read as bytes
#   {name:percent}  read as a ratio       {name:word}     a short run without spaces
#   {name:text}     a name or a path      {...}           up to 300 characters of anything
#   {a|b}, {a|}     alternative wordings  {....}          up to 2,000
#   {:end}          no digit follows
#
# A signature has:
#   level     kill: something was ended. error: an exception or a rejection. warning: the run
#             went on. clue: no resource problem, but `explain` may point it out. fact: figures
#             for the live counters alone.
#   event     the live counter that it feeds; without one, only `explain` uses it
#   source    the one kind of file that the event is counted from (default: worker)
#   counts    false if the line only adds figures or pids to an event counted on another line
#   messages  its wordings. {victims} is the number of events, {pid} a process that was ended.
#   each      repeats after the message, once for each process
#   unless    text on the same line that makes it something else
#   line      a regular expression that the line must match, for words that mean little alone.
#             Only `explain` reads it, and only where it reads line by line.
#   details   further figures near the message, for `explain`
#
# The first signature that fits a line counts it, so the narrower one comes first.

# A message is found by its anchor: one of these if it has one, and otherwise its longest plain
# text. The messages that are counted in workers' logs must all have one of these, since the search
# of those logs is fast only while its anchors are few and their first four bytes are rare.
anchors:
  - "too long"
  - "longer than"
  - "maximum context length"
  - "exceeds max"
  - ") exceeds the m"
  - "exceed max model"
  - "max_tokens must be at least"
  - "context_length_exceeded"
  - "larger than"
  - "greater than"
  - "Token overflow detected"
  - "`inputs` "
  - "`max_length` is set to"
  - "out of memory"
  - "startup is less than"
  - "No available memory for"
  - "KV cache is needed"
  - "--mem-fraction-static"
  - "CUresult error"
  - "CUDA calloc"
  - "because it is full"
  - "OutOfDiskError"
  - "No space left on device"
  - "Bus error"
  - "/dev/shm size"
  - "rror 1455"
  - "_length/clip_ratio"

host_memory:
  - name: ray_kill_one
    level: kill
    event: ray_oom_kill
    source: raylet.out
    messages:
      - "Killing worker with task"
  - name: ray_kill_many
    level: kill
    event: ray_oom_kill
    source: raylet.out
    messages:
      - "Killing {victims} worker(s), kill details"
  - name: ray_kill_early
    level: kill
    event: ray_oom_kill
    source: raylet.out
    messages:
      - "System memory low at node with IP {node:text}. Used memory ({used_bytes:gib}GB) / total capacity ({total_bytes:gib}GB)"
    details:
      - "exceeds threshold {threshold_ratio},"
      - "killing latest task with name {name:word} {and actor ID|and task ID|to avoid}"
  - name: ray_victim
    level: kill
    event: ray_oom_kill
    source: raylet.out
    counts: false
    messages:
      - "pid={pid}, memory used={bytes:gib}GB"
      - "Selected to kill: ({....}pid={pid}, actual memory used={bytes:gib}GB"
  - name: ray_victim_list  # 2.55 lists the victims alone; later versions list bystanders too
    level: kill
    event: ray_oom_kill
    source: raylet.out
    counts: false
    messages:
      - "based on the killing policy: [("
    each: "pid={pid}, actual memory used={bytes:gib}GB"
    unless:
      - "Considered workers"
  - name: ray_considered
    level: clue
    messages:
      - "based on the killing policy{;|} Considered workers: ["
  - name: ray_exact_usage
    level: kill
    event: ray_oom_kill
    source: raylet.out
    counts: false
    messages:
      - "Memory usage {used_bytes}B exceeded threshold of {}B ({threshold_ratio:percent}% of {total_bytes}B limit)"
  - name: ray_usage
    level: kill
    event: ray_oom_kill
    source: raylet.out
    counts: false
    messages:
      - "Memory on the node {....}was {used_bytes:gib}GB {used |}/ {total_bytes:gib}GB"
    details:
      - "(IP: {node:word}, ID:"
      - "GB {limit |}({used_ratio})"  # more exact than the two rounded sizes
      - "memory usage threshold of {threshold_ratio}"
      - "- bytes in use: {store_bytes}"
  - name: ray_over_threshold  # also logged when there is nothing to kill
    level: warning
    event: ray_oom_kill
    source: raylet.out
    counts: false
    messages:
      - "Node memory usage above threshold, used: {used_bytes}, threshold_bytes: {}, total bytes: {total_bytes}"
  - name: ray_kill_retried
    level: kill
    messages:
      - "failed due to oom. There are {:word} oom retries remaining, so the task will be retried"
  - name: ray_kill_raised
    level: kill
    messages:
      - "OutOfMemoryError: Task was killed due to the node"
      - "OutOfMemoryError: {victims} worker(s) were killed"
  - name: ray_kill_error
    level: kill
    messages:
      - "{victims} worker(s) were killed due to the node running low on memory"
      - "Task was killed due to the node running low on memory"
      - "failed due to oom. There are"
      - "Worker exit type: NODE_OUT_OF_MEMORY"
      - "RayTaskError(RayOutOfMemoryError)"
      - "memory_monitor.RayOutOfMemoryError: "
  - name: ray_kill_summary
    level: kill
    messages:
      - "{victims} Workers (tasks / actors) killed due to memory pressure (OOM)"
    details:
      - "IP: {node:word}) over the last"
  - name: ray_top_users
    level: kill
    messages:
      - "PID MEM(GB) COMMAND"
      - "memory consumers are: {...}PID MEM COMMAND"
  - name: ray_kill_advice  # follows the table, and is what remains when the head is cut off
    level: kill
    messages:
      - "Refer to the documentation on how to address the out of memory issue"
  - name: ray_legacy_monitor
    level: kill
    messages:
      - "More than {threshold_ratio:percent}% of the memory on node {node:text} is used ({used_bytes:gib} / {total_bytes:gib} GB)"
    details:
      - "{store_bytes:size} of shared memory is currently being used by the Ray object store"
  - name: kernel_kill
    level: kill
    messages:
      - "Killed process {pid} ({name:text}){...}total-vm:{}kB, anon-rss:{bytes:kib}kB"
    details:
      - "shmem-rss:{shared_bytes:kib}kB"
  - name: kernel_killer
    level: kill
    messages:
      - "ut of memory: Kill{ed|} process {pid} ({name:text})"
      - "oom-kill:constraint={....}task={name:text},pid={pid},uid"
      - "invoked oom-killer: gfp_mask"
      - "A process of this unit has been killed by the OOM killer"
  - name: cgroup_kill
    level: kill
    messages:
      - "Memory cgroup out of memory: Kill"
      - "oom-kill:constraint=CONSTRAINT_MEMCG"
  - name: daemon_kill  # earlyoom and systemd-oomd
    level: kill
    messages:
      - "sending SIG{TERM|KILL} to process {pid} uid {} {name:text}: {badness|oom_score} {...}VmRSS {bytes:size}"
      - "{.scope|.service} due to memory {pressure for|used (}"
  - name: kernel_task_dump
    level: clue
    messages:
      - "uid tgid total_vm rss"
  - name: kubernetes_oom
    level: kill
    messages:
      - "{reason|Reason|status|Status}{\"|}:{ |}{\"|}OOMKilled"
      - "{}/{} OOMKilled {}"
      - "OOMKilled{\"|}: true"
  - name: kubernetes_memory_eviction
    level: kill
    messages:
      - "The node was low on resource: memory"
    details:
      - "Container {container:word} was using {used_bytes:size},"
  - name: slurm_oom
    level: kill
    messages:
      - "Detected {victims} oom_kill event"
      - "Detected {victims} oom-kill event"
      - "{State: |State=}OUT_OF_MEMORY"
      - "OUT_OF_ME+ 0:125"
      - "error: Exceeded {job|step} memory limit"
      - "exceeded {virtual |}memory limit ({} > {}), being killed"
      - "{task|tasks} {:word}: Out Of Memory"
      - "Run time {}:{}:{}, OUT_OF_MEMORY"
    details:
      - "srun: error: {node:word}: task"
  - name: slurm_oom_row  # of sacct, with any columns and at any width
    level: kill
    messages:
      - "OUT_OF_M{EMORY|EMOR+|EMO+|EM+|E+|+}"
    line: '^(?!.*(?:[a-z]: | = ))(?:.*[ |])?OUT_OF_M\w{0,5}\+?(?:[ |]|$)'
  - name: scheduler_oom  # LSF and PBS
    level: kill
    messages:
      - "TERM_MEMLIMIT: job killed"
      - "PBS: job killed: {mem|vmem} {:word} exceeded limit"
  - name: store_larger_than_ram
    level: error
    messages:
      - "the amount of memory on this node available for tasks and actors ({:word} GB) is less than"
      - "The requested object store memory size is greater than the total available memory"
  - name: allocation_failed
    level: error
    messages:
      - "MemoryError: Unable to allocate {asked_bytes:size}"
      - "DefaultCPUAllocator: can't allocate memory: you tried to allocate {asked_bytes} bytes"
      - "[Errno 12] Cannot allocate memory"
      - "{instance of '|what(): |Error: }std::bad_alloc"
      - "DefaultCPUAllocator: not enough memory: you tried to allocate {asked_bytes} bytes"
      - "{: |error }Cannot allocate memory"
      - "RayTaskError({Arrow|_Array|}MemoryError)"
      # Arrow, Rust, pandas, DuckDB, OpenCV and Java
      - "{m|re}alloc of size {asked_bytes} failed"
      - "memory allocation of {asked_bytes} bytes failed"
      - "C error: out of memory"
      - "Out of Memory Error: {failed to|could not} {allocate|pin}"
      - "(-4:Insufficient memory) Failed to allocate {asked_bytes} bytes"
      - "java.lang.OutOfMemoryError: {Java heap space|GC overhead}"
      # TensorFlow and XLA
      - "OOM when allocating tensor with shape{...}by allocator {cpu|mklcpu|gpu_host|cuda_host}"
      - "OOM when allocating tensor with shape{...}device:CPU:{} by allocator"
      - "Allocator ({cpu|mklcpu|gpu_host_bfc|cuda_host_bfc|xla_gpu_host_bfc}) ran out of memory trying to allocate {asked_bytes:size}"
      - "{RESOURCE_EXHAUSTED|Resource exhausted}: Out of memory allocating {asked_bytes} bytes"
    unless:
      - "static TLS"
      - "ibv_"  # RDMA's limit on locked memory
      - "cudaError"
      - "this is not a failure"
  - name: memory_error
    level: error
    messages:
      - "MemoryError"
    line: '^\s*MemoryError:?$|[)\]] ?MemoryError$'

gpu_memory:
  - name: sampler_warm_up
    level: error
    event: gpu_oom
    messages:
      - "CUDA out of memory occurred when warming up {sampler|pooler}"
  - name: torch_allocation
    level: error
    event: gpu_oom
    messages:
      - "{CUDA|HIP|XPU|NPU|MLU|MUSA} out of memory. Tried to allocate {asked_bytes:size}"
    details:
      - "{GPU|NPU|XPU|MLU} {gpu} has a total {capacity|capacty} of {total_bytes:size} of which {free_bytes:size} is free"
      - "({GPU|NPU|XPU|MLU} {gpu}; {total_bytes:size} total capacity; {allocated_bytes:size} already allocated;"
      - "; {free_bytes:size} free"
      - "this process has {own_bytes:size} memory in use"
      - "{unallocated_bytes:size} is reserved by PyTorch but unallocated"
      - "{reserved_bytes:size} reserved in total by PyTorch"
      - "free; {unallocated_bytes:size} cached)"
      - "allocated memory {allocated_bytes:size} is allocated by PyTorch"
      - "with {private_bytes:size} allocated in private pools"
      - "{free;|free.|in use.} {allowed_bytes:size} allowed;"
    each: "Process {pid} has {bytes:size} memory in use"
  - name: torch_async_allocation  # with backend:cudaMallocAsync
    level: error
    event: gpu_oom
    messages:
      - "Allocation on device {gpu} would exceed allowed memory. (out of memory)"
    details:
      - "Currently allocated : {allocated_bytes:size} Requested : {asked_bytes:size}"
      - "Device limit : {total_bytes:size} Free (according to CUDA): {free_bytes:size}"
  - name: engine_start
    level: error
    event: gpu_oom
    messages:
      - "({free_bytes:gib}/{total_bytes:gib} GiB) on startup is less than {desired GPU memory utilization|the engine's budget}"
    details:
      - "GPU memory utilization ({utilization}, {asked_bytes:size})"
  - name: engine_unequal_gpus
    level: error
    messages:
      - "The memory capacity is unbalanced. Some GPUs may be occupied"
  - name: kv_cache
    level: error
    event: gpu_oom
    messages:
      - "No available memory for the cache blocks."
      - "max seq len ({tokens}) is larger than the maximum number of tokens that can be stored in KV cache ({limit})"
      - "max seq len ({tokens}), {(|}{asked_bytes:size} KV cache is needed"
      - "Not enough memory. Please try to increase --mem-fraction-static"
    details:
      - "the available KV cache memory ({free_bytes:size})"
  - name: engine_wake
    level: error
    event: gpu_oom
    messages:
      - "{CUDA Error|cuda error}: out of memory at {...}cumem_allocator.cpp"
      - "{CUresult|cudaError|hipError_t} error: 2 (out of memory)"
      - "CUresult error{  | }result=2{:end}"
  - name: engine_wake_elsewhere
    level: error
    messages:
      - "hipError_t error{  | }result=2{:end}"
      - "cudaError{_t|} error{  | }result=2{:end}"
  - name: engine_batch
    level: error
    event: gpu_oom
    messages:
      - "{Prefill|Decode} out of memory. Try to lower your batch size"
  - name: nccl_allocation
    level: error
    event: gpu_oom
    messages:
      - "Cuda failure {2 |}'out of memory'"
      - "Failed to CUDA calloc {async |}{asked_bytes} bytes"
  - name: cuda_error
    level: error
    event: gpu_oom
    messages:
      - "{CUDA|HIP|cuda} {error|Error}: out of memory"
      - "Error{:|):} {CUDA|HIP|NPU|XPU} out of memory"
      - "CUDA {driver error:|runtime error:|failed with error} out of memory"
      - "Error [CUDA]: out of memory"
      - "cuda runtime error (2) : out of memory"
    unless:
      - "more than 1EB"
  - name: allocator_retry
    level: warning
    messages:
      - "CUDA_ERROR_OUT_OF_MEMORY (may not be an issue"
      - "from device: {CUDA|HIP}_ERROR_OUT_OF_MEMORY: out of memory"
      - "ran out of memory trying to allocate {:size}{ with freed_by_count=0|}. The caller indicates that this is not a failure"
  - name: xla_allocation  # TensorFlow and JAX
    level: error
    messages:
      - "Allocator ({:word}) ran out of memory trying to allocate {asked_bytes:size}"
      - "OOM when allocating tensor{ with shape| of shape}"
      - "{RESOURCE_EXHAUSTED|Resource exhausted}: {...}Out of memory while trying to allocate {asked_bytes:size}"
      - "RESOURCE_EXHAUSTED: {Out of memory|Failed to allocate request for|failed to allocate memory}"
      - "ResourceExhaustedError: {...}GPU:{}{...}failed to allocate memory"
      - "Ran out of memory in memory space {hbm|vmem|smem}"
      - "Attempting to {allocate|reserve} {...}That was not possible. There are"
  - name: ascend_allocation
    level: error
    messages:
      - "{error code is|runtime result =|error code:|ret =|ret=} 207001{:end}"
      - "EL0004{:|):} "
      - "[Error]: Failed to apply for memory"
      - "ACL_ERROR_RT_MEMORY_ALLOCATION"
  - name: other_gpu_library
    level: error
    messages:
      - "{CUBLAS|HIPBLAS|CUDNN|CUSOLVER|CUSPARSE}_STATUS_ALLOC_FAILED"
      - "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
      - "cudaErrorMemoryAllocation{:| }out of memory"
      - "{CUDA|HIP}_ERROR_OUT_OF_MEMORY{: out of memory|] Call to|)}"
      - "cupy.cuda.memory.OutOfMemoryError: Out of memory"
      - "Out of memory error on GPU {gpu}"
      - "hipErrorOutOfMemory"
      - "{HIP|Hip|hip} {failure|failure:|error|runtime error (2) :} {2 |}'out of memory'"
      - "HSA_STATUS_ERROR_OUT_OF_RESOURCES"
      - "{UR_RESULT|ZE_RESULT|PI}_ERROR_OUT_OF_DEVICE_MEMORY"
      - "PT_DEVMEM Allocation failed"
      - "MPS backend out of memory"
      - "OutOfMemoryError: Allocation on device"
  - name: kv_cache_pressure
    level: warning
    messages:
      - "Decode out of memory happened. #retracted_reqs"
      - "KV cache pool is full. Retract requests"
      - "mode because there is not enough KV cache space"

token_overflow:
  - name: input_truncated
    level: warning
    event: token_overflow
    messages:
      # SGLang
      - "The input ({tokens} tokens) is longer than the maximum allowed length ({limit} tokens on this server). Truncating"
      - "Requested token count ({} input + {} new) exceeds the model's context length ({limit} tokens"
      # OpenRLHF
      - "Initial observation length ({tokens}) exceeds max_initial_length ({limit}). Truncating"
      - "Prompt length ({tokens}) exceeds max_prompt_length ({limit}). Truncating"
      # AgentEvolver
      - "response_ids length {tokens} exceeds max_response_len {limit}, truncating"
      - "prompt_ids length {tokens} exceeds max_prompt_len {limit}, truncating"
  - name: input_too_long
    level: warning
    event: token_overflow
    messages:
      # vLLM
      - "Input prompt ({tokens} tokens) is too long and exceeds limit of {limit}"
      - "Input prompt ({tokens} tokens) + lookahead slots ({}) is too long and exceeds the capacity"
      - "Input prompt ({tokens} tokens) is too long and exceeds the capacity"
      # verl
      - "has length {tokens} which is greater than max_prompt_len {limit}"
      # AgentEvolver
      - "Token overflow detected at step {}"
      - "exceed max model, current_token_len={tokens}, max_response_length={}, max_model_len={limit}"
      # transformers
      - "Token indices sequence length is longer than the specified maximum sequence length for this model ({tokens} > {limit})"
  - name: request_too_long
    level: error
    event: token_overflow
    messages:
      # vLLM and OpenAI
      - "maximum context length is {limit} tokens{. However,| and} {you requested|your request has|your prompt contains|your messages resulted in}"
      # SGLang
      - "Requested token count exceeds the model's maximum context length of {limit} tokens"
      - "Requested token count exceeds the model's maximum context length. This model's maximum context length is {limit} tokens"
      # TGI
      - "`inputs` tokens + `max_new_tokens` must be <= {limit}. Given: {prompt_tokens}"
    details:
      - "you requested {tokens} tokens"
      - "You requested a total of {tokens} tokens"
      - "{your request has|your prompt contains|your prompt contains at least} {prompt_tokens} input tokens"
      - "your messages resulted in {prompt_tokens} tokens"
      - "({prompt_tokens} in the messages,"
      - "{prompt_tokens} tokens from the input messages"
      - "`inputs` tokens and {new_tokens} `max_new_tokens`"
  - name: prompt_too_long
    level: error
    event: token_overflow
    messages:
      # vLLM
      - "The prompt (total length {tokens}) is too long to fit into the model (context length {limit})"
      - "Prompt length of {tokens} is longer than the maximum model length of {limit}"
      - "prompt (length {tokens}) {plus the number of requested output tokens (at least 1) |}is longer than the maximum model length of {limit}"
      - "Input length ({tokens}) exceeds model's maximum context length ({limit})"
      # SGLang
      - "The input ({tokens} tokens) is longer than the {model's context|maximum allowed} length ({limit} tokens"
      - "Input length ({tokens} tokens) exceeds the maximum allowed length ({limit} tokens"
      - "Multimodal prompt is too long after expanding multimodal tokens"
      # OpenAI
      - "{'code': '|\"code\": \"|\"code\":\"|code=|code: }context_length_exceeded"
      # verl
      - "sequence_length={tokens} is larger than {self.|}max_length={limit}"
      - "Prompt length {tokens} is longer than {limit}"
      - "Prompt length ({tokens}) exceeds the model's maximum context length ({limit})"
      # OpenRLHF
      - "VLM prompt length ({tokens}) exceeds max_{initial|prompt}_length ({limit})"
      # AgentEvolver
      - "Prompt length exceeds maximum allowed length"
      # TGI
      - "`inputs` must have less than {limit} tokens. Given: {tokens}"
      # transformers
      - "Input length of {:word} is {tokens}, but `max_length` is set to {limit}"
  - name: no_tokens_left
    level: error
    event: token_overflow
    messages:
      - "max_tokens must be at least 1, got {-|}{}"
  - name: token_budget
    level: error
    event: token_overflow
    messages:
      - "max_token_len must be greater than the sequence length. Got max_token_len={limit} and max_seq_len={tokens}"
  - name: clip_ratio  # the matcher reads the figures, which verl prints in several forms
    level: fact
    event: clip_ratio
    counts: false
    messages:
      - "{prompt|response}_length/clip_ratio"

object_store:
  - name: store_full
    level: error
    event: object_store_full
    messages:
      - "Failed to put object {:word} in object store because it is full"
    details:
      - "Object size is {asked_bytes} bytes"
      - "(global lru) capacity: {total_bytes}"
  - name: store_full_of_live_objects
    level: error
    messages:
      - "The local object store is full of objects that are still in scope"
      - "ObjectStoreFullError{: |): ray::}"
      - "PlasmaStoreFull: object does not fit"
  - name: store_full_on_full_disk
    level: warning
    messages:
      - "cannot be created because the local object store is full"
  - name: spilling
    level: warning
    messages:
      - "Spilled {spilled_bytes:size}, {} objects, write throughput"
  - name: store_fallback
    level: warning
    messages:
      - "Shared memory store full, falling back to allocating from filesystem"

shared_memory:
  - name: nccl_segment
    level: error
    event: shared_memory_full
    messages:
      - "Error while creating shared memory segment {path:word} (size {asked_bytes}){...}No space left on device"
      - "Call to posix_fallocate failed{ |}: No space left on device"
  - name: nccl_segment_no_reason  # older NCCL leaves the reason out
    level: error
    messages:
      - "Error while creating shared memory segment {path:word} (size {asked_bytes})"
      - "failed to extend /dev/shm/{...}No space left on device"
    unless:
      - "), error:"
  - name: data_loader
    level: error
    event: shared_memory_full
    messages:
      - "DataLoader worker (pid {pid}) is killed by signal: Bus error"
      - "unable to {write to file <|allocate shared memory(shm) for file <}{...}No space left on device"
  - name: data_loader_elsewhere
    level: error
    messages:
      - "Unexpected bus error encountered in worker"
      - "unable to write to file </torch_"
  - name: shm_file
    level: error
    event: shared_memory_full
    messages:
      - "No space left on device: '/dev/shm"
  - name: shm_semaphore
    level: error
    messages:
      - "_multiprocessing.SemLock({...}No space left on device"
  - name: store_larger_than_shm
    level: error
    event: shared_memory_full
    messages:
      - "The configured object store size ({asked_bytes:size}) exceeds /dev/shm size ({total_bytes:size})"
  - name: store_not_in_shm
    level: warning
    messages:
      - "instead of /dev/shm because /dev/shm has only {free_bytes} bytes available"

disk:
  - name: disk_warning
    level: warning
    event: disk_full_warning
    source: raylet.err
    messages:
      - "is over {threshold_ratio:percent}% full, available space: {free_bytes:size}; capacity: {total_bytes:size}. Object creation"
      - "is over {threshold_ratio:percent}% full, available space: {free_bytes:size}; capacity: {total_bytes:gib} GB"
  - name: out_of_disk
    level: error
    event: disk_full
    messages:
      - "OutOfDiskError: {Local disk is full|(}"
  - name: out_of_disk_reason
    level: error
    messages:
      - "the local disk's utilization is over capacity"
      - "RayTaskError(OutOfDiskError)"
      - "Out-of-disk: Failed to create object"
      - "Pull of object failed due to out of disk"
  - name: fallback_failed
    level: error
    messages:
      - "Out of disk space with fallocate error"
  - name: no_space
    level: error
    event: disk_full
    messages:
      - "[Errno 28] No space left on device"
      - "No space left on device (os error 28)"
    unless:
      - "/dev/shm"
      - "inotify"
  - name: disk_quota
    level: error
    messages:
      - "{[Errno 122] |[errno 122] |: }{D|d}isk quota exceeded"
    unless:
      - "keyring"  # The kernel's keys have a quota too.
  - name: no_space_elsewhere
    level: error
    messages:
      - "{: |[errno 28] }{N|n}o space left on device"
      - "OSError: Not enough disk space"
      - "database or disk is full"
      - "There is not enough space on the disk"
    unless:
      - "/dev/shm"
      - "inotify"
      - "NCCL"
      - "shared memory"
      - "/torch_"
  - name: kubernetes_disk_eviction
    level: kill
    messages:
      - "The node was low on resource: ephemeral-storage"
      - "Pod ephemeral local storage usage exceeds the total limit of containers"
      - "exceeded its local ephemeral storage limit"
      - "Usage of EmptyDir volume {:word} exceeds the limit"
    details:
      - "Container {container:word} was using {used_bytes:size},"

commit_limit:
  - name: raylet_commit_limit
    level: kill
    event: commit_limit
    source: raylet.err
    messages:
      - "GetLastError() = 1455{:end}"
  - name: worker_commit_limit  # the text beside the number is localised
    level: error
    event: commit_limit
    messages:
      - "[WinError 1455]"
      - "os error 1455{:end}"
  - name: paging_file
    level: error
    messages:
      - "{T|t}he paging file is too small for this operation to complete"
      - "error code: <1455>"
      - "页面文件太小"
      - "Die Auslagerungsdatei ist zu klein"
      - "Le fichier de pagination est insuffisant"
      - "El archivo de paginación es demasiado pequeño"
      - "Файл подкачки слишком мал"

thread_limit:
  - name: no_more_threads
    level: error
    messages:
      - "pthread_create{ failed|() failed|}{ for thread|:}{...}Resource temporarily unavailable"
      - "{Thread creation failed|thread|Failed to create thread|what()|system:11}: Resource temporarily unavailable"
      - "{ThreadPoolBuildError|failed to spawn thread|Could not create thread}{...}Resource temporarily unavailable"
      - "{can't start|Failed to create} new thread"
      - "failed to create new OS thread"
      - "unable to create {new |}native thread"
      - "OS can't spawn worker thread"
      - "creation via pthread_create() failed"
      - "unable to allocate necessary resources for OMP thread"
      - "{fork|fork failed|Cannot fork|Failed to fork}: Resource temporarily unavailable"
      - "fork: retry: {Resource temporarily unavailable|No child processes}"
      - "{os.fork()|fork_exec(}{...}BlockingIOError: [Errno 11] Resource temporarily unavailable"
      - "fork rejected by pids controller"
    details:
      - "RLIMIT_NPROC {limit} current"

file_limit:
  - name: no_more_files_on_node
    level: error
    messages:
      - "{T|t}oo many open files in system"
  - name: no_more_files
    level: error
    messages:
      - "{T|t}oo many open files"
      - "received 0 items of ancdata"  # PyTorch, passing a tensor between processes

time_limit:
  - name: out_of_time
    level: kill
    messages:
      - "CANCELLED AT {:word} DUE TO TIME LIMIT"
      - "{State: |State=}TIMEOUT"
      - "Run time {:word}, TIMEOUT"
      - "TERM_RUNLIMIT: job killed"
      - "PBS: job killed: walltime {} exceeded limit"
  - name: out_of_time_row  # of sacct
    level: kill
    messages:
      - "TIMEOUT"
    line: '^(?!.*[a-z]: )(?:.* )?\d{3,}(?:[_+]\d+)?[ |](?:.*[ |])?TIMEOUT(?:[ |]|$)|\|TIMEOUT(?:\||$)|^TIMEOUT\||(?:^| )TIMEOUT +\d+:\d+(?: |$)'
  - name: kubernetes_deadline
    level: kill
    messages:
      - "was active {on the node |}longer than {the |}specified deadline"
      - "has passed the activeDeadlineSeconds"

worker_died:
  - name: worker_terminated
    level: kill
    event: worker_terminated
    source: raylet.events
    messages:
      - "Worker PID: {pid} Worker exit type: {...}The process receives a SIGTERM"
  - name: worker_crashed
    level: kill
    event: worker_crash
    source: raylet.events
    messages:
      - "Worker PID: {pid} Worker exit type: "
    unless:
      - "NODE_OUT_OF_MEMORY"
  - name: worker_lost
    level: kill
    messages:
      - "A worker died or was killed while executing"
      - "The actor is dead because its worker process has died"
      - "The worker died unexpectedly while executing this task"
      - "Worker exit type: {SYSTEM_ERROR|UNEXPECTED_SYSTEM_EXIT} Worker exit detail"
    details:
      - "Worker PID: {pid} Worker"  # sure of a pid that a wrap has split
      - "Worker PID: {pid}"
      - "Worker IP address: {node:word} Worker port"
  - name: actor_died
    level: kill
    messages:
      - "The actor died unexpectedly before finishing this task"
      - "RayTaskError({ActorDied|RayActor|WorkerCrashed}Error)"
    details:
      - "class_name: {name:word} actor_id:"
      - "actor_id: {...}pid: {pid}"
      - "ip: {node:word} The actor"
  - name: owner_lost
    level: kill
    messages:
      - "The object's owner has exited"
      - "RayTaskError(OwnerDiedError)"
      - "The actor is dead because its owner has died"
    details:
      - "at IP address {node:word})"
      - "Owner Ip address: {node:word} Owner"
  - name: actor_unavailable
    level: error
    messages:
      - "The actor is temporarily unavailable"
      - "ActorUnavailableError{: |): }"
  - name: actor_failed_to_start
    level: kill
    messages:
      - "The actor died because of an error raised in its creation task"
  - name: engine_failed
    level: kill
    messages:
      # vLLM
      - "EngineCore {encountered a fatal error|hit an exception|failed to start}"
      - "WorkerProc {hit an exception|failed to start}"
      - "Engine background task failed"
      - ", in run_engine_core"
      # SGLang
      - "{Scheduler|Client|Manager|Controller} hit an exception"
  - name: engine_timeout
    level: error
    messages:
      - "RayChannelTimeoutError{: |): }"
      - "RPC call to {:word} timed out"
      - "Engine iteration timed out"
      - "Watchdog timeout ({self.|}watchdog_timeout="
  - name: engine_lost  # what an engine's caller sees
    level: kill
    messages:
      - "EngineDeadError{: |): }"
      - "Engine core initialization failed"
      - "Engine process failed to start"
      - "RayChannelError: System error: Channel closed"
      - "{Engine core|Worker} proc {:word} died unexpectedly"
      - "Rank {} scheduler is dead"
      - "Received sigquit from a child process"
  - name: crash_summary
    level: kill
    messages:
      - ", {victims} Workers crashed due to other reasons"
  - name: sigkill
    level: kill
    messages:
      - "{exit|Exit} code 137{:end}"
      - "{exitC|ExitC|Exit C|exit c|Exit c}ode: 137{:end}"
      - "{exit|Exit} code -9{:end}"
      - "{exitc|Exit c|exit c}ode: -9{:end}"
      - "exits with return code = -9{:end}"
      - "(SIGKILL) received by PID"
      - "terminated with signal SIGKILL"
      - "exit codes of the workers are {...}SIGKILL(-9)"
      - "srun: error: {...}{task|tasks} {:word}: Killed"
    details:
      - "received by PID {pid}"
    unless:
      - "OOMKilled"
  - name: sigterm_received
    level: kill
    messages:
      - "*** SIGTERM received at"
  - name: bus_error
    level: kill
    messages:
      - "Fatal Python error: Bus error"
      - "*** SIGBUS received at"
      - "Bus error (core dumped)"
      - "Signal 7 (SIGBUS) received by PID"
      - "terminated with signal SIGBUS"
  - name: fatal_signal
    level: kill
    messages:
      - "Fatal Python error: {Aborted|Segmentation fault|Illegal instruction|Floating point exception|Floating-point exception}"
      - "*** SIG{ABRT|SEGV|ILL|FPE|TRAP} received at"
      - "{Aborted|Segmentation fault|Illegal instruction|Floating point exception|trap} (core dumped)"
      - "(SIG{ABRT|SEGV|ILL|FPE}) received by PID"
      - "terminated with signal SIG{ABRT|SEGV|ILL|FPE}"
      - "*** Aborted at {} (unix time)"
  - name: killed_in_a_shell
    level: kill
    messages:
      - "Killed"
    line: '^Killed$|: line \d+: +\d+ Killed\b|^\[\d+\][+-]? +Killed\b'
  - name: failed_check
    level: kill
    messages:
      - "{.cc|.h}:{}{:|]} {...}Check failed: "
      - "*** StackTrace Information ***"
      - "Unhandled exception: {:word}. what():"
      - "terminate called {after throwing an instance of|without an active exception}"
      - "Process group watchdog thread terminated with exception"
      - "_raylet.so({...}ray::TerminateHandler()"
  - name: child_died
    level: kill
    messages:
      - "DataLoader worker (pid {pid}) is killed by signal"
      - "DataLoader worker (pid(s) {pid}{...}exited unexpectedly"
      - "in the process pool was terminated abruptly"
  - name: ended_on_purpose
    level: clue
    messages:
      - "The actor is dead because {it was killed by `ray.kill`|all references to the actor}"
  - name: sigterm
    level: clue
    messages:
      - "The process receives a SIGTERM"
  - name: unschedulable
    level: clue
    messages:
      # Ray's core, Jobs, Tune, Train, Data and Serve
      - "No available node types can fulfill"
      - "cannot be scheduled right now"
      - "resource requests that cannot be scheduled"
      - "is infeasible and cannot currently be scheduled"
      - "{Task|Actor}UnschedulableError: "
      - "{}+ pending {placement groups|tasks/actors}"
      - "Job supervisor actor failed to start within"
      - "No trial is running and no new trial has been started"
      - "Training has not started in the last"
      - "The worker group startup timed out"
      - "Insufficient cluster resources to launch"
      - "Cluster resources are not enough to run"
      - "taken more than {}s to be scheduled"
      # vLLM, verl and Kubernetes
      - "{Waiting for creating|Cannot provide} a placement group of"
      - "The number of required {:word} exceeds the total number of available"
      - "is less than total desired"
      - "nodes are available: {...}Insufficient"
  - name: raylet_unreachable
    level: clue
    messages:
      - "Unable to register worker with raylet"
  - name: launcher_ends_ranks
    level: clue
    messages:
      - "Sending process {} closing signal SIGTERM"
  - name: cancelled
    level: clue
    messages:
      - "CANCELLED AT {}-{}-{}T{}:{}:{}"
    unless:
      - "TIME LIMIT"
      - "NODE FAILURE"
  - name: network_error
    level: clue
    messages:
      - "The client socket has timed out after"
      - "{G|g}ot completion with error"
      - "Call to ibv_modify_qp failed"
  - name: object_lost
    level: clue
    messages:
      - "timed out because no locations were found for the object"
      - "The object cannot be reconstructed because"
  - name: runtime_env_failed
    level: clue
    messages:
      - "Failed to set up runtime environment"
  - name: run_finished
    level: clue
    messages:
      - "Final validation metrics"
      - "Job '{:word}' succeeded"
  - name: collective_timeout
    level: kill
    messages:
      - "Watchdog caught collective operation timeout"
      - "ProcessGroupNCCL's watchdog got stuck"
  - name: peer_lost
    level: clue
    messages:
      - "Connection closed by peer"
      - "remote process exited"
      - "Timed out waiting {}ms for {recv|send} operation"
  - name: three_guesses
    level: clue
    messages:
      - "Worker exit type: SYSTEM_ERROR {...}OOM killer due to high memory usage"
  - name: kubernetes_guess
    level: clue
    messages:
      - "The worker may have exceeded K8s pod memory limits"
  - name: impossible_allocation
    level: clue
    messages:
      - "out of memory. Tried to allocate more than 1EB memory"
  - name: failed_write
    level: clue
    messages:
      - "PytorchStreamWriter failed writing file"
      - "unexpected pos {} vs {}"

node_died:
  - name: missed_heartbeats
    level: kill
    messages:
      - "and address: {node:word} and node name: {...}has been marked dead because"
      - "and ip: {node:word} has been marked dead because"
      - "has been marked dead because the {detector|monitor} has missed too many heartbeats"
  - name: node_lost
    level: kill
    messages:
      - "The actor {is dead|died} because its node has died"
      - "the actor's node was {terminated|preempted}"
      - "Raylet is terminated{:|.} "
      - "ray.exceptions.NodeDiedError: "
      - "ray.exceptions.LocalRayletDiedError: "
      - "The raylet exited immediately because"
      - "Some Ray subprocesses exited unexpectedly"
      - "GCS may have been killed"
      - "DUE TO NODE FAILURE"
      - "Owner's node has crashed"
      - "have been lost due to node failure"
      - "RayTaskError({NodeDied|LocalRayletDied}Error)"
      - "Task failed because the node it was running on is dead"
      - "Node is dead because the health check failed"
    details:
      - "Node IP: {node:word}, node ID"
  - name: missed_health_checks
    level: kill
    messages:
      - "has mistakenly been marked {as |}dead"
  - name: daemon_abort
    level: kill
    messages:
      - "] (raylet) "
      - "] (gcs_server) "
    line: ' C \d+ \d+\] \((?:raylet|gcs_server)\) '
  - name: daemon_crash
    level: kill
    messages:
      - "{node_manager|worker_pool|object_manager|pull_manager|cluster_task_manager|local_task_manager|agent_manager|dependency_manager|gcs_server|gcs_actor_manager|plasma_allocator|dlmalloc}.cc:{}{:|]} {...}Check failed: "
      - "ray/raylet/raylet({+0x|_Z}"
      - "ray/gcs/gcs_server({+0x|_Z}"
