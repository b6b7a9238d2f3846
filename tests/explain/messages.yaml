# A line for each wording in the catalogue, and lines that only look like one. The wordings are
# their projects'; the figures and the text around them are made up, and the answers model-labelled.
#
# `cause` and `also` are explain's verdict on the line alone. `event` is what the line counts as in
# a worker's log; without one it counts as nothing. `says` is in the explanation.

- {cause: none, also: [token_overflow], event: token_overflow, lines: [
  "WARNING 03-08 10:44:02 scheduler.py:949] Input prompt (5120 tokens) is too long and exceeds limit of 4096",
  "Input prompt (5120 tokens) + lookahead slots (0) is too long and exceeds the capacity of block_manager",
  "Input prompt (5120 tokens) is too long and exceeds the capacity of block_manager",
  "The input (9000 tokens) is longer than the maximum allowed length (8192 tokens on this server). Truncating the input.",
  "Requested token count (8000 input + 512 new) exceeds the model's context length (8192 tokens on this server). Truncating max_new_tokens.",
  "Prompt 17 has length 4200 which is greater than max_prompt_len 4096 after applied chat template with tools.",
  "Initial observation length (7420) exceeds max_initial_length (6144). Truncating to fit within max_length (8192).",
  "Prompt length (6501) exceeds max_prompt_length (6144). Truncating to fit within max_length (8192).",
  "2026-02-09 14:20:03.118 | WARNING | flow:execute:106 - Token overflow detected at step 17. Current token count exceeds the limit.",
  "exceed max model, current_token_len=20000, max_response_length=2048, max_model_len=20480",
  "Warning: prompt_ids length 4200 exceeds max_prompt_len 4096, truncating.",
  "Warning: response_ids length 2100 exceeds max_response_len 2048, truncating.",
  "Token indices sequence length is longer than the specified maximum sequence length for this model (5120 > 4096). Running this sequence through the model will result in indexing errors",
  "WARNING 03-08 10:44:02 agent.py:12] skipping episode: max_tokens must be at least 1, got 0.",
]}
- {cause: token_overflow, event: token_overflow, lines: [
  "ValueError: The prompt (total length 9000) is too long to fit into the model (context length 8192).",
  "ValueError: Prompt length of 9000 is longer than the maximum model length of 8192.",
  "ValueError: The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
  "ValueError: The encoder prompt (length 8192) plus the number of requested output tokens (at least 1) is longer than the maximum model length of 8192.",
  "This model's maximum context length is 8192 tokens. However, you requested 9000 tokens (8000 in the messages, 1000 in the completion).",
  "This model's maximum context length is 8192 tokens. However, you requested 9000 tokens in the messages, Please reduce the length of the messages.",
  "This model's maximum context length is 8192 tokens. However, your request has 9000 input tokens.",
  "'max_tokens' or 'max_completion_tokens' is too large: 4096. This model's maximum context length is 8192 tokens and your request has 5000 input tokens (4096 > 8192 - 5000).",
  "This model's maximum context length is 8192 tokens. However, your prompt contains 9000 input tokens, which is too many.",
  "This model's maximum context length is 8192 tokens. However, your prompt contains 900000 characters",
  "Input length (9000) exceeds model's maximum context length (8192).",
  "ValueError: max_tokens must be at least 1, got -412.",
  "ValueError: max_tokens must be at least 1, got 0.",
  "ValueError: The input (9000 tokens) is longer than the model's context length (8192 tokens).",
  "ValueError: Requested token count exceeds the model's maximum context length of 8192 tokens.",
  "Requested token count exceeds the model's maximum context length. This model's maximum context length is 8192 tokens on this server. However, you requested 9000 tokens.",
  "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens).",
  "Multimodal prompt is too long after expanding multimodal tokens.",
  "openai.BadRequestError: Error code: 400 - {'error': {'message': \"This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens.\", 'code': 'context_length_exceeded'}}",
  "openai.BadRequestError: Error code: 400 - {'error': {'message': 'Your input exceeds the context window.', 'code': 'context_length_exceeded'}}",
  "BadRequestError('This model\\'s maximum context length is 8192 tokens. However, you requested 9000 tokens')",
  "BadRequestError('Requested token count exceeds the model\\'s maximum context length of 8192 tokens.')",
  "NotImplementedError: sequence_length=2290 is larger than max_length=2048",
  "NotImplementedError: sequence_length=2290 is larger than self.max_length=2048",
  "RuntimeError: Prompt length 2290 is longer than 2048.",
  "AssertionError: max_token_len must be greater than the sequence length. Got max_token_len=8192 and max_seq_len=9216",
  "ValueError: Prompt length (9000) exceeds the model's maximum context length (8192).",
  "ValueError: VLM prompt length (9000) exceeds max_initial_length (8192).",
  "ValueError: VLM prompt length (9000) exceeds max_prompt_length (8192). Truncating it would cut an image.",
  "RuntimeError: Prompt length exceeds maximum allowed length.",
  "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096. Given: 3811 `inputs` tokens and 512 `max_new_tokens`",
  "Input validation error: `inputs` must have less than 1024 tokens. Given: 1500",
  "ValueError: Input length of input_ids is 37, but `max_length` is set to 20.",
]}

- {cause: gpu_memory, event: gpu_oom, lines: [
  "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 7.93 GiB total capacity; 6.90 GiB already allocated; 0 bytes free; 31.20 MiB cached)",
  "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 224.00 MiB. GPU ",
  "torch.OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of memory)",
  "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 63.98 GiB of which 0 bytes is free.",
  "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.10 GiB of which 1.10 GiB is free. Process 811 has 48.00 GiB memory in use. Including non-PyTorch memory, this process has 30.00 GiB memory in use.",
  "ValueError: Free memory on device (12.47/79.19 GiB) on startup is less than desired GPU memory utilization (0.8, 63.35 GiB).",
  "ValueError: Free memory on device cuda:0 (12.47/79.19 GiB) on startup is less than the engine's budget (63.35 GiB).",
  "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization` when initializing the engine.",
  "ValueError: The model's max seq len (16384) is larger than the maximum number of tokens that can be stored in KV cache (11392).",
  "ValueError: To serve at least one request with the models's max seq len (32768), (4.50 GiB KV cache is needed, which is larger than the available KV cache memory (1.20 GiB).",
  "ValueError: To serve at least one request with the model's max seq len (32768), (4.5 GiB KV cache is needed",
  "RuntimeError: CUDA out of memory occurred when warming up sampler with 1024 dummy requests.",
  "CUDA Error: out of memory at /workspace/csrc/cumem_allocator.cpp:62",
  "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
  "RuntimeError: Prefill out of memory. Try to lower your batch size.",
  "RuntimeError: Decode out of memory. Try to lower your batch size.",
  "[torch_memory_saver.cpp] CUresult error: 2 (out of memory) file=csrc/core.cpp func=resume line=121",
  "[torch_memory_saver.cpp] cudaError error: 2 (out of memory) file=csrc/core.cpp func=resume line=121",
  "[torch_memory_saver.cpp] CUresult error  result=2 file=csrc/torch_memory_saver.cpp func=cu_mem_create line=103",
  "gpu-03:2291:2466 [0] include/alloc.h:123 NCCL WARN Cuda failure 'out of memory'",
  "Cuda failure 2 'out of memory'",
  "Failed to CUDA calloc 10485760 bytes",
  "RuntimeError: CUDA error: out of memory",
  "RuntimeError: CUDA out of memory.",
  "RuntimeError: Triton Error [CUDA]: out of memory",
  "RuntimeError: cuda runtime error (2) : out of memory at THCGeneral.cpp:50",
]}
- {cause: gpu_memory, lines: [
  "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
  "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
  "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1073741824 bytes.",
]}
- {cause: none, also: [gpu_memory], lines: [
  "[torch_memory_saver.cpp] cuMemCreate CUDA_ERROR_OUT_OF_MEMORY (may not be an issue e.g. torch allocator will free cache and retry)",
  "Decode out of memory happened. #retracted_reqs: 3, #new_token_ratio: 0.0980 -> 0.4201",
  "KV cache pool is full. Retract requests. #retracted_reqs: 1",
  "Sequence group 12 is preempted by PreemptionMode.RECOMPUTE mode because there is not enough KV cache space.",
]}

# A worker that quotes one of Ray's kills counts nothing: the raylet's own line does.
- {cause: host_memory, lines: [
  "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
  "Memory on the node (IP: 192.0.2.1, ID: 3a4b) where the task was running was 32.53GB / 33.28GB (0.977449), which exceeds the memory usage threshold of 0.95.",
  "Memory on the node (IP: 192.0.2.1, ID: 3a4b) where the lease (lease ID: 02ff, name=f, pid=77, memory used=1.00GB) was running was 32.53GB / 33.28GB (0.977449)",
  "Task f failed due to oom. There are 0 oom retries remaining, so the task is not retriable.",
  "2 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed due to other reasons at node (ID: 3a4b, IP: 192.0.2.1)",
  "The actor is dead because its worker process has died. Worker exit type: NODE_OUT_OF_MEMORY",
  "ray.exceptions.RayTaskError(RayOutOfMemoryError): ray::Sampler.sample() (pid=9, ip=192.0.2.1)",
  "[812.118730] Memory cgroup out of memory: Killed process 277 (python3) total-vm:8812034kB, anon-rss:5241098kB, file-rss:0kB, shmem-rss:128kB",
  "[812.118730] Out of memory: Kill process 277 (python3) score 912 or sacrifice child",
  "      Reason:       OOMKilled",
  "{\"exitCode\":137,\"reason\":\"OOMKilled\",\"message\":\"\"}",
  "trainer-worker-b4n9q   0/1     OOMKilled   0          5h",
  "            \"OOMKilled\": true,",
  "  Warning  Evicted  2m  kubelet  The node was low on resource: memory. Container ray-worker was using 81220412Ki, request is 0.",
  "slurmstepd: error: Detected 2 oom_kill events in StepId=44.0. Some of the step tasks have been OOM Killed.",
  "slurmstepd: error: Detected 1 oom-kill event(s) in step 44.batch cgroup.",
  "State: OUT_OF_MEMORY (exit code 0)",
  "44.batch  batch  lab  8 OUT_OF_ME+    0:125",
  "slurmstepd: error: Exceeded job memory limit",
  "slurmstepd: error: Job 44 exceeded memory limit (9000000 > 8388608), being killed",
  "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB for an array with shape (100000, 100000)",
  "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 80000000000 bytes. Error code 12",
  "OSError: [Errno 12] Cannot allocate memory",
  "terminate called after throwing an instance of 'std::bad_alloc'",
]}
- {cause: none, also: [host_memory], lines: [
  "memory_monitor.cc:89: Node memory usage above threshold, used: 2185707520, threshold_bytes: 2148250624, total bytes: 25273536512, threshold fraction: 0.085",
]}

- {cause: object_store, event: object_store_full, lines: [
  "ray.exceptions.ObjectStoreFullError: Failed to put object 00ff01 in object store because it is full. Object size is 14220871904 bytes.",
]}
- {cause: object_store, lines: [
  "The local object store is full of objects that are still in scope and cannot be evicted.",
  "ray.exceptions.RayTaskError(ObjectStoreFullError): ray::load() (pid=9, ip=192.0.2.1)",
]}
- {cause: none, also: [object_store], lines: [
  "Spilled 2048 MiB, 16 objects, write throughput 663 MiB/s.",
  "Shared memory store full, falling back to allocating from filesystem: 31457283",
]}

- {cause: disk, event: disk_full, lines: [
  "ray.exceptions.OutOfDiskError: Local disk is full",
  "ray.exceptions.OutOfDiskError: ('00ff01', b'\\x1c\\xf9', '')",
  "OSError: [Errno 28] No space left on device: '/ckpt/step_40/model.pt'",
  "SafetensorError: Error while serializing: I/O error: No space left on device (os error 28)",
]}
- {cause: disk, lines: [
  "cp: error writing '/ckpt/model.pt': No space left on device",
  "OSError: [Errno 122] Disk quota exceeded",
  "Out of disk space with fallocate error: No space left on device",
  "ray.exceptions.RayTaskError(OutOfDiskError): ray::load() (pid=9, ip=192.0.2.1)",
  "Message: Pod ephemeral local storage usage exceeds the total limit of containers 10Gi.",
  "Message: Container ray-worker exceeded its local ephemeral storage limit \"10Gi\".",
  "Message: Usage of EmptyDir volume \"ray-logs\" exceeds the limit \"10Gi\".",
]}
- {cause: none, also: [disk], lines: [
  "/tmp/ray/session_1 is over 95% full, available space: 9.53674e-05 GB; capacity: 460 GB. Object creation will fail if spilling is required.",
]}

- {cause: shared_memory, event: shared_memory_full, lines: [
  "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-Qa71Zk (size 7340384), error: No space left on device (28)",
  "include/shm.h:28 NCCL WARN Call to posix_fallocate failed : No space left on device",
  "RuntimeError: DataLoader worker (pid 4410) is killed by signal: Bus error. It is possible that dataloader's workers are out of shared memory.",
  "RuntimeError: unable to write to file </torch_4410_1>: No space left on device (28)",
  "OSError: [Errno 28] No space left on device: '/dev/shm/batch'",
  "ValueError: The configured object store size (200.0 GB) exceeds /dev/shm size (0.067 GB).",
]}
- {cause: shared_memory, lines: [
  "Error while creating shared memory segment /dev/shm/nccl-Qa71Zk (size 9637888)",
]}
- {cause: none, also: [shared_memory], lines: [
  "WARNING: The object store is using /tmp instead of /dev/shm because /dev/shm has only 67108864 bytes available.",
]}

- {cause: commit_limit, event: commit_limit, lines: [
  "OSError: [WinError 1455] Die Auslagerungsdatei ist zu klein, um diesen Vorgang durchzuführen.",
  "OSError: 页面文件太小，无法完成操作。 (os error 1455)",
]}
- {cause: commit_limit, lines: [
  "Check failed: *handle != nullptr CreateFileMapping() failed. GetLastError() = 1455",
]}

- {cause: worker_died, lines: [
  "ray.exceptions.WorkerCrashedError: The worker died unexpectedly while executing this task.",
  "ray.exceptions.ActorDiedError: The actor died because of an error raised in its creation task, ray::Env.__init__() (pid=9, ip=192.0.2.1)",
  "0 Workers (tasks / actors) killed due to memory pressure (OOM), 2 Workers crashed due to other reasons at node (ID: 3a4b, IP: 192.0.2.1)",
  "RuntimeError: DataLoader worker (pid 4410) is killed by signal: Killed.",
  "RuntimeError: DataLoader worker (pid(s) 4410, 4411) exited unexpectedly",
  "The actor died unexpectedly before finishing this task. The actor is dead because it was killed by `ray.kill`.",
  "The object's owner has exited. This is the Python worker that first created the ObjectRef.",
  "Job entrypoint command failed with exit code 137",
  "      Exit Code:    137",
  "Fatal Python error: Segmentation fault",
  "*** SIGSEGV received at time=1760000000 on cpu 3 ***",
  "train.sh: line 9: 4410 Segmentation fault (core dumped) python3 train.py",
]}
- {cause: node_died, lines: [
  "The actor died because its node has died. Node Id: 3a4b",
  "\tthe actor's node was terminated expectedly: received SIGTERM",
  "(raylet) Raylet is terminated. Termination is unexpected.",
  "ray.exceptions.NodeDiedError: Task failed due to the node (where this task was running) was dead or unavailable.",
]}

# Look-alikes, source code in tracebacks, and people talking.
- {cause: none, lines: [
  "ray.exceptions.RayTaskError(OutOfMemoryError): ray::Trainer.fit() (pid=9, ip=192.0.2.1)",
  "(1) raylet crashes unexpectedly (OOM, preempted node, etc.)",
  "(1) The process is killed by SIGKILL by OOM killer due to high memory usage.",
  "The worker may have exceeded K8s pod memory limits.",
  "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.",
  "RuntimeError: [enforce fail at inline_container.cc:778] . PytorchStreamWriter failed writing file data/12: file write failed",
  "Filtering prompts longer than 4096 tokens: 100%|██████████| 9000/9000",
  "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a (size 4), error: Permission denied (13)",
  "OSError: [Errno 28] No space left on device: inotify_add_watch failed",
  "OSError: unknown (os error 14550)",
  "CUresult error  result=201 file=csrc/torch_memory_saver.cpp",
  "            \"OOMKilled\": false,",
  "Top 10 memory users:",
  "    raise ValueError(f\"The {prompt_type} prompt (length {len(ids)}) is longer than the maximum model length of {limit}.\")",
  "    raise RuntimeError(\"Prompt length exceeds maximum allowed length.\")",
  "    raise RuntimeError(\"CUDA out of memory. Tried to allocate 2.00 GiB\")",
  "ERROR 04-02 11:08:19 [core.py:935]     raise ValueError(\"No available memory for the cache blocks. \"",
  "ERROR 04-02 11:08:19 [core.py:935]     \"No available memory for the cache blocks. \"",
  "    logger.warning(\"Multimodal prompt is too long after expanding multimodal tokens.\")",
  "    assert max_token_len >= max_seq_len, f\"max_token_len must be greater than the sequence length. Got {max_token_len=} and {max_seq_len=}\"",
  "    if \"CUDA error: out of memory\" in str(error):",
  "    message = \"Not enough memory. Please try to increase --mem-fraction-static.\"",
]}
- {cause: host_memory, lines: [
  "srun: error: node7: task 0: Out Of Memory",
  "Slurm Job_id=4411 Name=train Failed, Run time 01:02:03, OUT_OF_MEMORY",
  "4411_3       train  gpu   OUT_OF_MEMORY   209601220K",
  "OUT_OF_MEMORY|200G|cpu=8,mem=200G",
  "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.",
  "=>> PBS: job killed: mem 9437184kb exceeded limit 8388608kb",
  "ValueError: The requested object store memory size is greater than the total available memory.",
  "RuntimeError: DefaultCPUAllocator: not enough memory: you tried to allocate 4194304 bytes.",
  "RuntimeError: unable to mmap 4096 bytes from file <x.bin>: Cannot allocate memory (12)",
  "pyarrow.lib.ArrowMemoryError: realloc of size 1073741824 failed",
  "memory allocation of 17179869184 bytes failed",
  "pandas.errors.ParserError: Error tokenizing data. C error: out of memory",
  "duckdb.OutOfMemoryException: Out of Memory Error: failed to allocate data of size 256.0 KiB",
  "cv2.error: alloc.cpp:73: error: (-4:Insufficient memory) Failed to allocate 6220800 bytes in function",
  "java.lang.OutOfMemoryError: Java heap space",
  "W bfc_allocator.cc:485] Allocator (mklcpu) ran out of memory trying to allocate 9.00GiB (rounded to 9663676416)",
  "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 80000000000 bytes.",
  "MemoryError",
]}
- {cause: gpu_memory, lines: [
  "[torch_memory_saver.cpp] cudaError error  result=2 file=csrc/core.cpp",
  "ResourceExhaustedError: OOM when allocating tensor with shape[64,512] and type float on /job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc",
  "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes.",
  "XlaRuntimeError: RESOURCE_EXHAUSTED: Failed to allocate request for 2.00GiB (2147483648B) on device ordinal 0",
  "XlaRuntimeError: RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used 20.00G of 15.48G hbm.",
  "ValueError: RESOURCE_EXHAUSTED: Attempting to allocate 64.00M. That was not possible. There are 12.00M free.",
  "rtMalloc failed: ACL_ERROR_RT_MEMORY_ALLOCATION",
  "MemoryError: std::bad_alloc: out_of_memory: CUDA error at: pool.hpp:60: cudaErrorMemoryAllocation out of memory",
  "CUDADriverError: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
  "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000,000 bytes (allocated so far: 1,000 bytes).",
  "ResourceExhaustedError: Out of memory error on GPU 1. Cannot allocate 2.0GB memory on GPU 1",
  "RuntimeError: HIP error: hipErrorOutOfMemory",
  "NCCL WARN HIP failure 'out of memory'",
  ":0:rocdevice.cpp :2786: Callback: Queue aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES",
  "RuntimeError: Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
  "RuntimeError: FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::469762048 (448)MB",
  "RuntimeError: MPS backend out of memory (MPS allocated: 17.00 GB, other allocations: 1.00 GB)",
]}
- {cause: commit_limit, lines: [
  "RuntimeError: Couldn't open shared file mapping: <torch_88_1>, error code: <1455>",
  "ImportError: DLL load failed while importing _fblas: 页面文件太小,无法完成操作。",
  "ImportError: DLL load failed: Die Auslagerungsdatei ist zu klein, um diesen Vorgang durchzuführen.",
  "ImportError: DLL load failed: Le fichier de pagination est insuffisant pour terminer cette opération.",
  "ImportError: DLL load failed: El archivo de paginación es demasiado pequeño para completar la operación.",
  "ImportError: DLL load failed: Файл подкачки слишком мал для завершения операции.",
]}
- {cause: thread_limit, lines: [
  "logging.cc:108: Unhandled exception: St12system_error. what(): thread: Resource temporarily unavailable [system:11]",
  "PanicException: ThreadPoolBuildError { kind: IOError(Os { code: 11, message: \"Resource temporarily unavailable\" }) }",
  "RuntimeError: can't start new thread",
  "runtime: failed to create new OS thread (have 12 already; errno=11)",
  "java.lang.OutOfMemoryError: unable to create native thread: possibly out of memory",
  "thread 'main' panicked at OS can't spawn worker thread: os error 11",
  "F env.cc:74] Check failed: ret == 0 (11 vs. 0)Thread tf_pjrt creation via pthread_create() failed.",
  "OMP: Error #34: System unable to allocate necessary resources for OMP thread:",
  "bash: fork: Resource temporarily unavailable",
  "bash: fork: retry: No child processes",
  "    self.pid = os.fork()\nBlockingIOError: [Errno 11] Resource temporarily unavailable",
  "[ 81.5] cgroup: fork rejected by pids controller in /kubepods/pod1",
]}
- {cause: file_limit, lines: [
  "OSError: [Errno 24] Too many open files: '/data/shard-7'",
  "RuntimeError: received 0 items of ancdata",
]}
- {cause: time_limit, lines: [
  "State: TIMEOUT (exit code 0)",
  "Slurm Job_id=4411 Name=train Failed, Run time 1-00:00:03, TIMEOUT, ExitCode 0",
  "4411        train        gpu    TIMEOUT      0:0",
  "4411|train|TIMEOUT|",
  "TERM_RUNLIMIT: job killed after reaching LSF run time limit.",
  "=>> PBS: job killed: walltime 3630 exceeded limit 3600",
  "Message: Pod was active on the node longer than the specified deadline",
  "The RayJob has passed the activeDeadlineSeconds. ActiveDeadlineSeconds: 3600",
]}
- {cause: worker_died, lines: [
  "Fatal Python error: Bus error",
  "run.sh: line 4: 311 Bus error (core dumped) python train.py",
  "traceback : Signal 7 (SIGBUS) received by PID 311",
  "ProcessExitedException: process 1 terminated with signal SIGBUS",
  "Fatal Python error: Aborted",
  "*** Aborted at 1771000000 (unix time) try date -d @1771000000",
  "terminate called after throwing an instance of 'c10::Error'",
  "*** SIGABRT received at time=1771000000 on cpu 2 ***",
  "Illegal instruction (core dumped)",
  "traceback : Signal 9 (SIGKILL) received by PID 311",
  "ProcessExitedException: process 0 terminated with signal SIGKILL",
  "BrokenProcessPool: A process in the process pool was terminated abruptly while the future was running",
  "ERROR 04-02 11:08:19 [core_client.py:564] Engine core proc EngineCore_0 died unexpectedly, shutting down client.",
  "run.sh: line 4:   311 Killed                  python train.py",
  "[2026-07-07 13:30:44,120 C 812 812] core_worker.cc:97:  Check failed: _s.ok()",
]}
- {cause: node_died, lines: [
  "ray.exceptions.LocalRayletDiedError: The task's local raylet died.",
  "The raylet exited immediately because one Ray agent failed, agent_name = dashboard_agent.",
  "Some Ray subprocesses exited unexpectedly:",
  "Failed to connect to GCS within 60 seconds. GCS may have been killed.",
  "slurmstepd: error: *** JOB 4411 ON node7 CANCELLED AT 2026-03-03T08:00:11 DUE TO NODE FAILURE ***",
  "[2026-07-07 13:30:44,120 C 40 40] (gcs_server) redis_context.cc:97: Could not establish connection to Redis",
  "/ray/core/src/ray/gcs/gcs_server(+0x51aa10) [0x55d0c1f1aa10] ray::TerminateHandler()",
]}
- {cause: none, also: [gpu_memory], lines: [
  "I cuda_driver.cc:739] failed to allocate 1.00G (1073741824 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
  "W bfc_allocator.cc:243] Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.25GiB with freed_by_count=0. The caller indicates that this is not a failure, but may mean that there could be performance gains",
]}
- {cause: none, lines: [
  "export NCCL_TIMEOUT=600",
  "Saving checkpoint at step 40",
  "rank 1000 status: TIMEOUT",
  "    except MemoryError:",
  "OUT_OF_MEMORY = 22",
  "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
  "NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory",
  "BlockingIOError: [Errno 11] Resource temporarily unavailable",
  "OpenBLAS blas_thread_init: pthread_create failed for thread 1 of 8: Operation not permitted",
  "[2026-07-07 13:30:44,120 I 512 512] (raylet) node_manager.cc:97: Initializing NodeManager",
]}
- {cause: object_store, lines: [
  "pyarrow.lib.PlasmaStoreFull: object does not fit in the plasma store",
]}

# Engines, unreachable actors and ranks that wait.
- {cause: worker_died, lines: [
  "ray.exceptions.ActorUnavailableError: The actor 5c01 is unavailable: The actor is restarting.",
  "ERROR 04-02 11:08:19 [multiproc_executor.py:470] WorkerProc hit an exception.",
  "ERROR 04-02 11:08:19 async_llm_engine.py:57] Engine background task failed",
  "ERROR 04-02 11:08:19 [core.py:505]   File \"/env/vllm/v1/engine/core.py\", line 496, in run_engine_core",
  "[2026-04-02 11:08:19 TP1] Scheduler hit an exception: Traceback (most recent call last):",
  "TimeoutError: RPC call to sample_tokens timed out.",
  "ERROR 04-02 11:08:19 async_llm_engine.py:663] Engine iteration timed out. This should never happen!",
  "[2026-04-02 11:08:19 TP0] Watchdog timeout (self.watchdog_timeout=300)",
  "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}",
  "RuntimeError: Engine process failed to start. See stack trace for the root cause.",
  "ray.exceptions.RayChannelError: System error: Channel closed.",
  "[2026-04-02 11:08:19] Rank 0 scheduler is dead. Please check if there are relevant logs.",
  "[2026-04-02 11:08:19] Received sigquit from a child process. It usually means the child failed.",
  "*** SIGTERM received at time=1771000000 on cpu 2 ***",
  "traceback : Signal 11 (SIGSEGV) received by PID 311",
  "ProcessExitedException: process 0 terminated with signal SIGABRT",
  "[E ProcessGroupNCCL.cpp:1414] [PG 1 Rank 1] Process group watchdog thread terminated with exception: CUDA error: misaligned address",
  "[F ProcessGroupNCCL.cpp:1306] [PG ID 0 Rank 3] ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress",
  "/env/ray/_raylet.so(+0x13ae022) [0x7f00aa4f0022] ray::TerminateHandler()",
]}
- {cause: gpu_memory, event: gpu_oom, lines: [
  "RuntimeError: CUDA driver error: out of memory",
  "RuntimeError: NPU out of memory.",
]}
- {cause: none, lines: [
  "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.4]:4410",
  "ncclRemoteError: A call failed possibly due to a network error or a remote process exited",
  "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to complete",
  "Job 'raysubmit_7Hq' succeeded",
]}
- {cause: none, says: "`ray status`", lines: [
  "(autoscaler +9s) No available node types can fulfill placement group requests (detail=4c:STRICT_PACK|PENDING)",
  "WARNING worker.py:1245 -- The actor or task with ID ffff01 cannot be scheduled right now. It requires {GPU: 1.000000}",
  "Warning: The following resource request cannot be scheduled right now: {'CPU': 1.0}.",
  "(raylet) There are tasks with infeasible resource requests that cannot be scheduled.",
  "WARNING worker.py:1619 -- The actor or task with ID ffff01 is infeasible and cannot currently be scheduled.",
  "ray.exceptions.ActorUnschedulableError: The actor is not schedulable: The node does not exist any more",
  " {'GPU': 8.0} * 2 (STRICT_PACK): 1+ pending placement groups",
  "Status message: Job supervisor actor failed to start within 900.0 seconds.",
  "WARNING insufficient_resources_manager.py:163 -- No trial is running and no new trial has been started within the last 60 seconds.",
  "WARNING insufficient_resources_manager.py:163 -- Training has not started in the last 60 seconds.",
  "The worker group startup timed out after 30.0 seconds waiting for 16 workers.",
  "Insufficient cluster resources to launch training workers.",
  "Cluster resources are not enough to run any task from TaskPoolMapOperator[Map(embed)].",
  "Deployment 'Judge' in application 'default' has 2 replicas that have taken more than 30s to be scheduled.",
  "INFO 04-02 11:08:19 [ray_utils.py:242] Waiting for creating a placement group of specs for 70 seconds.",
  "WARNING 04-02 11:08:19 [ray_utils.py:342] The number of required GPUs exceeds the total number of available GPUs in the placement group.",
  "ValueError: Total available GPUs 4.0 is less than total desired GPUs 8",
  "Warning  FailedScheduling  3m  default-scheduler  0/6 nodes are available: 6 Insufficient nvidia.com/gpu.",
]}
- {cause: none, also: [disk], says: "--temp-dir", lines: [
  "/tmp/ray/session_1 is over 95% full, available space: 2.5 GB; capacity: 70 GB",
]}

# What survivors and launchers say.
- {cause: worker_died, says: "ray.put", lines: [
  "The actor is dead because its owner has died. Owner Id: 01ff Owner Ip address: 192.0.2.4 Owner worker exit type: INTENDED_USER_EXIT",
  "trainer.1.k3m9@a-swarm-node-whose-name-is-rather-long-as-they-often-are-1 | The object's owner has exited.",
]}
- {cause: worker_died, says: dmesg, lines: [
  "Job entrypoint command failed with exit code -9",
  "ERROR api.py:869] failed (exitcode: -9) local_rank: 2 (pid: 311) of binary: python",
  "\"2026-04-02 11:08:19,447 WARNING worker.py:1091 -- A worker died or was killed while executing task ff01.\",",
]}
- {cause: node_died, lines: [
  "The actor is dead because its owner has died. Owner worker exit type: SYSTEM_ERROR Worker exit detail: Owner's node has crashed.",
  "All copies of 5c01 have been lost due to node failure.",
]}
- {cause: node_died, says: "health checks", lines: [
  "[Timeout] Exiting because this node manager has mistakenly been marked as dead by the GCS",
]}
- {cause: none, says: NCCL_SOCKET_IFNAME, lines: [
  "[E socket.cpp:922] [c10d] The client socket has timed out after 1800s while trying to connect to (192.0.2.4, 4410).",
  "mlx5: node7: got completion with error:",
  "ibvwrap.c:160 NCCL WARN Call to ibv_modify_qp failed with error Connection timed out",
]}
- {cause: none, says: num_cpus, lines: ["IOError: [RayletClient] Unable to register worker with raylet. End of file"]}
- {cause: none, says: quota, lines: ["RuntimeError: [enforce fail at inline_container.cc:659] . unexpected pos 704 vs 598"]}
- {cause: none, says: sacct, lines: [
  "slurmstepd: error: *** JOB 4411 ON node7 CANCELLED AT 2026-03-03T08:00:11 DUE TO PREEMPTION ***",
]}
- {cause: none, says: torchrun, lines: ["W0303 08:00:11.059103 api.py:851] Sending process 311 closing signal SIGTERM"]}

# Killers beside the kernel, and other libraries' words for a lack of room.
- {cause: host_memory, says: "earlyoom or systemd-oomd", lines: [
  "earlyoom[88]: sending SIGTERM to process 311 uid 1000 \"ray::Env\": badness 900, VmRSS 51200 MiB",
  "earlyoom[88]: sending SIGKILL to process 311 uid 0 \"python\": oom_score 900, oom_score_adj 0, VmRSS 900 MiB",
  "systemd-oomd[90]: Killed /user.slice/job.scope due to memory pressure for /user.slice being 71.20% > 50.00%",
  "systemd-oomd[90]: Killed /system.slice/ray.service due to memory used (950) / total (1000)",
]}
- {cause: host_memory, lines: [
  "systemd[1]: ray.service: A process of this unit has been killed by the OOM killer.",
  "slurmstepd: error: Step 44.0 exceeded virtual memory limit (9000000 > 8388608), being killed",
]}
- {cause: host_memory, says: "a cgroup reached its limit", lines: [
  "[812.1] oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),task=python3,pid=277,uid=0",
]}
- {cause: gpu_memory, says: nvidia-smi, lines: [
  "RuntimeError: The memory capacity is unbalanced. Some GPUs may be occupied by other processes.",
  "torch.OutOfMemoryError: Allocation on device ",
]}
- {cause: shared_memory, says: "a data loader", lines: [
  "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).",
  "RuntimeError: unable to write to file </torch_4410_1>",
]}
# The live counters read one line at a time, and this one alone looks like a full disk.
- {cause: shared_memory, event: disk_full, lines: [
  "    sl = self._semlock = _multiprocessing.SemLock(\nOSError: [Errno 28] No space left on device",
]}
- {cause: disk, says: "A disk was full", lines: [
  "OSError: [Errno 28] Error writing bytes to file. Detail: [errno 28] No space left on device",
  "failed to register layer: write /usr/lib/libbig.so: no space left on device",
  "OSError: Not enough disk space. Needed: 120.00 GiB",
  "sqlite3.OperationalError: database or disk is full",
  "OSError: [WinError 112] There is not enough space on the disk",
]}
- {cause: disk, says: quota, lines: ["SafetensorError: I/O error: Disk quota exceeded (os error 122)"]}
- {cause: none, lines: ["runc: unable to join session keyring: unable to create session key: disk quota exceeded"]}
- {cause: file_limit, says: fs.file-max, lines: ["OSError: [Errno 23] Too many open files in system"]}
- {cause: worker_died, says: dmesg, lines: [
  "[ERROR] [launch.py:325:sigkill_handler] ['python', 'train.py'] exits with return code = -9",
  "TerminatedWorkerError: The exit codes of the workers are {SIGKILL(-9)}",
  "srun: error: node7: task 2: Killed",
]}

# Ray's errors in a paste that stops early, and those about lost nodes and objects.
- {cause: worker_died, says: "Raised in  Boss.run", lines: [
  "ray.exceptions.RayTaskError(ActorDiedError): ray::Boss.run() (pid=9, ip=192.0.2.1)",
  "ray.exceptions.RayTaskError(OwnerDiedError): ray::Boss.run() (pid=9, ip=192.0.2.1)",
]}
- {cause: node_died, says: "On 192.0.2.6", lines: [
  "Task failed because the node it was running on is dead or unavailable. Node IP: 192.0.2.6, node ID: 3a4b.",
  "The node with node id: 3a4b and ip: 192.0.2.6 has been marked dead because the detector has missed too many heartbeats",
]}
- {cause: node_died, lines: [
  "ray.exceptions.RayTaskError(NodeDiedError): ray::Boss.run() (pid=9, ip=192.0.2.1)",
  "gcs_health_check_manager.cc:96: Node is dead because the health check failed. node_id=3a4b",
]}
- {cause: none, says: "`ray list nodes`", lines: [
  "Fetch for object 5c01 timed out because no locations were found for the object.",
  "The object cannot be reconstructed because it was created by an actor.",
]}
- {cause: gpu_memory, says: TensorFlow, lines: [
  "ResourceExhaustedError: {{function_node __wrapped__Add_device_/job:localhost/replica:0/task:0/device:GPU:0}} failed to allocate memory [Op:Add]",
]}
- {cause: disk, lines: ["pull_manager.cc:40: Pull of object failed due to out of disk: 5c01"]}
- {cause: host_memory, lines: ["ray.memory_monitor.RayOutOfMemoryError: More than"]}
