"""Each kind of fault in several wordings, and the near miss that must not get its verdict.

The wordings are their projects'. The logs are made up, and the answers model-labelled.
"""

import re

import pytest

from ray_memory_exporter.deaths.memory_verdict import about_threshold
from ray_memory_exporter.explain.from_log import read_output
from tests.explain.explaining import case, explain

STEPS = "".join(f"(Trainer pid=5) step:{step} - actor/pg_loss:0.004\n" for step in (7, 8, 9))
SUMMARY = (
    "(raylet) node_manager.cc:3252: 2 Workers (tasks / actors) killed due to memory pressure (OOM),"
    " 0 Workers crashed due to other reasons at node (ID: 4e9a, IP: 192.0.2.1) over the last time\n"
)
FULL_DISK = (
    "(raylet) file_system_monitor.cc:111: /tmp/ray/session_2026_1 is over 95% full, available"
    " space: 10485760; capacity: 105089261568. Object creation will fail if spilling is required.\n"
)
WAITING = (
    "(autoscaler +9s) Error: No available node types can fulfill resource request {'GPU': 8}\n"
)
NO_FIGURES = "RuntimeError: CUDA error: out of memory\n"
IN_PIECES = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 4.00 GiB. GPU 0 has a total"
    " capacity of 79.10 GiB of which 1.00 GiB is free. Including non-PyTorch memory, this process"
    " has 78.00 GiB memory in use. Of the allocated memory 57.00 GiB is allocated by PyTorch, and"
    " 20.00 GiB is reserved by PyTorch but unallocated. If reserved but unallocated memory is large"
    " try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.\n"
)
FULL_OF_TENSORS = IN_PIECES.replace("57.00", "76.50").replace("20.00", "0.50")


def died(pid, node="192.0.2.1"):
    return (
        "(raylet) A worker died or was killed while executing a task by an unexpected system error."
        f" Worker IP address: {node} Worker port: 10041 Worker PID: {pid} Worker exit type:"
        " SYSTEM_ERROR Worker exit detail: Worker unexpectedly exits with a connection error code"
        " 2. End of file. There are some potential root causes. (1) The process is killed by"
        " SIGKILL by OOM killer due to high memory usage.\n"
    )


def kill(used, total, rows, node="192.0.2.1", victim=99, first_pid=100):
    table = "".join(
        f"{pid}\t{gib:.2f}\t{name}\n" for pid, (gib, name) in enumerate(rows, first_pid)
    )
    return (
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.\n"
        f"Memory on the node (IP: {node}, ID: 5d1c) where the task (actor ID: a40f, name=Late."
        f"__init__, pid={victim}, memory used=0.50GB) was running was {used:.2f}GB / {total:.2f}GB"
        " (0.951), which exceeds the memory usage threshold of 0.95. Top 10 memory users:\n"
        f"PID\tMEM(GB)\tCOMMAND\n{table}"
    )


def by(prefix, *lines):
    return "".join(f"{prefix} {line}\n" for line in lines)


def check(log, cause, has=(), lacks=(), **fields):
    verdict, text = explain(log)
    text = re.sub(r"(?m)^Shown by.*", "", text)
    assert {name: verdict[name] for name in ("cause", *fields)} == {"cause": cause, **fields}, text
    assert [words for words in (*has, *lacks) if words in text] == list(has), text


@pytest.mark.parametrize(
    "reason",
    [
        "RpcError: RPC Error message: recvmsg:Connection reset by peer; RPC Error details: ",
        "RpcError: RPC error: keepalive watchdog timeout rpc_code: 14",
        "GrpcUnavailable: RPC Error message: failed to connect to all addresses",
        "IOError: The actor was restarted",
    ],
)
def test_an_actor_that_does_not_answer(reason):
    error = (
        "ray.exceptions.ActorUnavailableError: The actor 7be2 is unavailable: The actor is"
        f" temporarily unavailable: {reason}. The task may or maynot have been executed.\n"
    )
    check(error, "worker_died", ["stopped answering", "dmesg"], victims=[])
    caller = "ray.exceptions.RayTaskError(ActorUnavailableError): ray::Boss.run() (pid=41, ip=x)\n"
    check(caller + error, "worker_died", ["Raised in  Boss.run"], ["Died"], victims=[41])
    check(f"WARNING pool.py:9 -- retrying after {error}", "none")
    check(error + STEPS, "none")
    check(error + case("node-missed-heartbeats"), "node_died", ["On 198.51.100.61"])


@pytest.mark.parametrize(
    "logger", ["ERROR 03-09 21:19:01 [core.py:731]", "ERROR 03-09 21:19:01 core.py:291]", "ERROR"]
)
@pytest.mark.parametrize(
    "opening", ["EngineCore encountered a fatal error.", "EngineCore hit an exception:", ""]
)
@pytest.mark.parametrize(
    ("exception", "advice"),
    [
        ("ray.exceptions.RayChannelTimeoutError: System error: Timed out waiting", "hung or died"),
        ("TimeoutError: RPC call to execute_model timed out.", "hung or died"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "own traceback"),
    ],
)
def test_an_engine_that_dies_of_an_exception(logger, opening, exception, advice):
    log = by(f"(EngineCore_0 pid=948) {logger}", opening, '  File "a.py", line 3, in f', exception)
    log += by(f"(APIServer pid=702) {logger}", "vllm.EngineDeadError: EngineCore had an issue.")
    check(log, "worker_died", [exception, advice], ["EngineDeadError", "dmesg"], victims=[948])
    # A prompt that the server refused earlier did not kill it.
    check(case("token-vllm-decoder-prompt") + log, "worker_died", also=["token_overflow"])


def test_other_ends_of_an_engine():
    sglang = by(
        "(SGLangEngine pid=31)",
        "[2026-03-09 21:19:01 TP0] Scheduler hit an exception: Traceback (most recent call last):",
        "AssertionError",
        "[2026-03-09 21:19:02] Received sigquit from a child process.",
    )
    check(sglang, "worker_died", ["AssertionError (line 2)"], victims=[31])
    check(sglang.replace("AssertionError", NO_FIGURES), "gpu_memory")
    check("Rank 0 scheduler is dead. Please check the logs.\n", "worker_died", ["dmesg"])
    engine = case("died-engine-channel-timeout")
    check(died(77) + engine, "worker_died", ["dmesg"], victims=[77])


def test_a_wait_for_resources():
    waits = "waiting for resources that no node had"
    check("KeyError: 'x'\n" + WAITING, "none", [waits, "ray status"], ["dmesg"])
    check(WAITING + "ray.exceptions.GetTimeoutError: Get timed out\n", "none", [waits])
    check(WAITING + "KeyError: 'x'\n", "none", ["KeyError", "ray status"], [waits])
    check(WAITING + STEPS, "none", lacks=["ray status"])
    check(WAITING + "Job 'raysubmit_7' succeeded\n", "none", lacks=[waits])
    check(WAITING + case("probe-slurm-time-limit").splitlines()[-1], "time_limit", ["ray status"])


@pytest.mark.parametrize(
    "reason",
    [
        "Could not load library libcudnn_ops.so.9. Error: undefined symbol: cudnnCreate",
        "free(): invalid pointer: 0x00007f31a2096000",
        "*** stack smashing detected ***: terminated",
        "LLVM ERROR: out of registers",
        "no kernel image for this card",
    ],
)
@pytest.mark.parametrize(
    ("crash", "signal"),
    [
        ("*** SIGABRT received at time=1781002231 on cpu 12 ***", "SIGABRT"),
        ("Fatal Python error: Aborted", "SIGABRT"),
        ("*** SIGSEGV received at time=1781002231 on cpu 12 ***", "SIGSEGV"),
        ("Fatal Python error: Floating point exception", "SIGFPE"),
    ],
)
def test_a_crash_and_its_last_words(reason, crash, signal):
    own = by("(Critic pid=8)", reason, "") + by("(Other pid=9)", "failed to reach wandb")
    own += by("(Critic pid=8)", crash, "PC: @     0x7f31a20969fc  (unknown)  pthread_kill")
    for log in (own, own + died(8), died(8) + own):
        check(log, "worker_died", [signal, reason], ["dmesg", "wandb", "pthread"], victims=[8])


def test_the_reason_of_a_crash_can_follow_it_or_bear_a_twins_pid():
    thrown = "terminate called after throwing an instance of 'c10::Error'"
    log = by("(Critic pid=8)", thrown, "  what():  CUDA error: misaligned address") + died(8)
    check(log, "worker_died", ["SIGABRT", "misaligned address"], ["dmesg"])
    log = by("(Critic pid=7)", "Cannot load symbol x") + by(
        "(Critic pid=8)", "Aborted (core dumped)"
    )
    check(log, "worker_died", ["Cannot load symbol x"])
    check(log.replace("x\n", f"x\n{STEPS}"), "worker_died", lacks=["Cannot load"])


def test_the_first_death_of_many_nodes_is_told_and_not_its_echoes():
    echo = by(
        "(Shard pid=22, ip=192.0.2.2)",
        "terminate called after throwing an instance of 'c10::DistBackendError'",
        "  what():  NCCL error: remote process exited or there was a network error",
        "*** SIGABRT received at time=1781002231 on cpu 12 ***",
    )
    echo += died(22, "192.0.2.2") + "The actor is dead because it was killed by `ray.kill`.\n"
    has = ["On 192.0.2.7, `dmesg"]
    check(died(11, "192.0.2.7") + echo, "worker_died", has, ["SIGABRT"], victims=[11, 22])
    crash = by("(Shard pid=11, ip=192.0.2.7)", "Fatal Python error: Segmentation fault")
    log = crash + echo + died(11) + "Raylet is terminated. Termination is unexpected.\n"
    check(log, "worker_died", ["SIGSEGV"], victims=[11, 22])

    first = kill(60, 63, [(40, "ray::Env.step")], "192.0.2.7", victim=11)
    second = kill(500, 520, [(400, "ray::Cache.fill")], "192.0.2.2", victim=22, first_pid=200)
    has = ["on 192.0.2.7: 60.0 GiB", "later killed on 192.0.2.2"]
    check(first + second, "host_memory", has, ["Cache"], culprit_pid=100, method="step")
    check(first + NO_FIGURES, "host_memory", also=["gpu_memory"])
    check(NO_FIGURES + died(11) + second, "gpu_memory", also=["host_memory"])


def test_a_caller_that_hears_of_a_death_is_not_the_call_that_ran_out():
    caller = "ray.exceptions.RayTaskError(ActorDiedError): ray::Boss.run() (pid=41, ip=x)\n"
    check(by("(Shard pid=8)", NO_FIGURES) + caller, "gpu_memory", method=None, victims=[8])


UNEVEN = [44, 30, 21, 17, 15, 12, 11, 10, 9, 8]


@pytest.mark.parametrize(
    "names",
    [
        ["ray::Buffer"] * 10,
        ["ray::Buffer.add", "ray::Buffer"] * 5,
        ["python train.py"] + ["ray::Buffer.add"] * 9,
    ],
)
def test_one_class_that_fills_the_table(names):
    log = kill(480, 504, zip(UNEVEN, names, strict=True))
    check(log, "host_memory", ["are Buffer", "lie below"], ["elsewhere"], culprit_pid=100)


@pytest.mark.parametrize(
    "rows",
    [
        [(33, "ray::Learner")] + [(0.9, "ray::Env")] * 9,
        [(20, "ray::Learner"), (19, "ray::Critic")] + [(0.1, "ray::IDLE")] * 8,
        [(15, "ray::Learner"), (4, "ray::Critic")] + [(0.1, "ray::IDLE")] * 8,
        [(0.3, "ray::IDLE")] + [(0.1, "ray::IDLE")] * 9,
    ],
)
def test_a_table_that_explains_little(rows):
    has = ["most of it was elsewhere", "shared memory"]
    check(kill(114, 120, rows), "host_memory", has, ["lie below"], culprit_pid=100)


def test_a_table_that_explains_it_or_is_cut_short_is_not_said_to_explain_little():
    check(kill(114, 120, [(90, "ray::A"), (2, "ray::B")]), "host_memory", lacks=["elsewhere"])
    check(kill(480, 504, [(58, "ray::A"), (57, "ray::A")]), "host_memory", lacks=["elsewhere"])


@pytest.mark.parametrize(
    "sign",
    [
        "(W pid=4) INFO:2026-01-22 11:47:01,120:[Rank 0] Saved model to /ck/global_step_9/model.pt",
        "(W pid=4) Saving sharded model checkpoint to /ck/global_step_9/actor",
        "(W pid=4) saving checkpoint at iteration      40 to /ck in torch_dist format",
        "(W pid=4) [INFO] [logging.py:107] [Rank 0] [Torch] Checkpoint step9 is about to be saved!",
        "(W pid=4) timer.py:24 - Timer save_model start",
        "(W pid=4) Writing model shards:  50%|#####     | 2/4",
        "(Boss pid=3) local_global_step_folder: /ck/global_step_9",
        '  File "/code/trainer.py", line 910, in _save_checkpoint\n    raise value',
        "    ray.get(group.async_save_model())",
    ],
)
def test_a_kill_during_a_save(sign):
    table = kill(114, 120, [(90, "ray::Boss.run"), (2, "ray::B")])
    for end in (SUMMARY, table):
        check(f"{STEPS}{sign}\n{end}", "host_memory", ["Saving a checkpoint is a peak"])
        check(f"{sign}\n{STEPS}{end}", "host_memory", lacks=["checkpoint"])
    check(f"{sign}\n{died(4)}", "worker_died", ["A checkpoint was being saved", "dmesg"])


@pytest.mark.parametrize(
    "line",
    [
        "Error executing job with overrides: ['trainer.save_freq=5', 'save_model=True']",
        "(W pid=4) 'save_contents': ['model', 'optimizer'],",
        "(W pid=4) Enabled gradient checkpointing to save memory",
        "(W pid=4) Loading checkpoint shards: 100%",
        '  File "/env/torch/utils/checkpoint.py", line 488, in checkpoint',
        "(W pid=4) Saving model to /ck/a.pt\n(W pid=4) successfully saved checkpoint to /ck",
    ],
)
def test_what_is_no_save(line):
    check(f"{line}\n{SUMMARY}", "host_memory", lacks=["checkpoint"])


@pytest.mark.parametrize(
    "error",
    [
        NO_FIGURES,
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'",
        "[torch_memory_saver.cpp] CUresult error: 2 (out of memory)",
    ],
)
def test_a_gpu_error_without_figures_in_the_backward_pass(error):
    log = (
        "ray.exceptions.RayTaskError(RuntimeError): ray::Policy.learn() (pid=45, ip=x)\n"
        f'  File "/env/torch/autograd/graph.py", line 841, in _engine_run_backward\n{error}\n'
    )
    check(log, "gpu_memory", ["backward", "length"], method="learn", gpu_reason=None)


def test_a_gpu_that_was_full_from_the_start_is_not_blamed_on_the_batch():
    log = f'  File "/env/torch/cuda/__init__.py", line 478, in set_device\n{NO_FIGURES}'
    check(log, "gpu_memory", ["full already"], ["batch"])


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        ("Status message: runtime_env setup failed: Failed to set up runtime environment.", "none"),
        ("RuntimeError: unexpected pos 704 vs 598", "none"),
        (died(4), "worker_died"),
        ("OSError: [Errno 28] No space left on device", "disk"),
    ],
)
def test_a_failure_after_rays_disk_filled(then, cause):
    check(f"{FULL_DISK}{then}\n", cause, ["--temp-dir"], ["Not fatal", "recognised nothing"])


def test_a_failed_runtime_environment_alone_is_not_blamed_on_a_disk():
    check("RuntimeEnvSetupError: Failed to set up runtime environment.\n", "none", lacks=["disk"])


@pytest.mark.parametrize(
    ("total", "advice"),
    [
        (64, "Do not raise"),
        (768, "Do not raise"),
        (1008, "leaves 50.4 GiB unused. RAY_memory_usage_threshold=0.98 gives the job 30.2 GiB"),
        (2400, "leaves 120 GiB unused. RAY_memory_usage_threshold=0.99 gives the job 96.0 GiB"),
    ],
)
def test_the_threshold_may_be_raised_only_where_it_leaves_much(total, advice):
    log = kill(0.951 * total, total, [(total / 9, "ray::Shard")] * 8)
    check(log, "host_memory", [advice])
    check(log.replace("threshold of 0.95", "threshold of 0.99"), "host_memory", ["Do not raise"])


@pytest.mark.parametrize("end", [SUMMARY, died(4)])
def test_run_is_not_advised_to_someone_who_used_it(end):
    advice = "ray-memory-exporter run"
    check(end, explain(end)[0]["cause"], [advice])
    for between in ("", "(W pid=4) Running: 6 reqs\n" * 60_000):
        assert advice not in explain(f"ray-memory-exporter: Watching\n{between}{end}")[1]
    assert advice not in read_output(end.encode(), set()).verdict.text()
    text = explain(f"{end}ray-memory-exporter: Incident: /my runs/a.json\n")[1]
    assert "`ray-memory-exporter explain '/my runs/a.json'`" in text


@pytest.mark.parametrize(
    ("setting", "unset", "error", "advice"),
    [
        ("+ export PYTORCH_ALLOC_CONF=expandable_segments:True", "False", IN_PIECES, "expandable"),
        ("(Boss pid=3)  'enable_gradient_checkpointing': True,", "False", NO_FIGURES, "Gradient"),
        ("['actor.fsdp_config.optimizer_offload=True', 'n=8']", "false", NO_FIGURES, "Offloading"),
        ("train --gradient_checkpointing --bf16 True", None, NO_FIGURES, "Gradient"),
        ("actor.ppo_micro_batch_size_per_gpu=1 ", None, NO_FIGURES, "Shrink the micro-batch"),
        ("data.filter_overlong_prompts=True", "False", case("token-vllm-decoder-prompt"), "Drop"),
    ],
)
def test_what_the_log_shows_to_be_done_is_not_advised(setting, unset, error, advice):
    assert advice in explain(error)[1]
    text = explain(f"{setting}\n{error}")[1]
    assert advice not in text and "Try" in text
    assert not unset or advice in explain(f"{setting.replace('True', unset)}\n{error}")[1]


def test_the_sigterm_of_a_launcher_that_cleans_up_is_an_echo():
    log = (
        "W0303 08:00:11 api.py:851] Sending process 311 closing signal SIGTERM\n"
        "*** SIGTERM received at time=1771000000 on cpu 2 ***\n"
        "  traceback : Signal 9 (SIGKILL) received by PID 312\n"
    )
    check(log, "worker_died", ["dmesg", "once one of them has failed"], ["died of a SIGTERM"])


@pytest.mark.parametrize(
    ("method", "advice"),
    [
        ("actor_rollout_init_model", "shard it over more GPUs"),
        ("update_weights", "smaller buckets"),
        ("save_checkpoint", "a shard from each rank"),
    ],
)
def test_a_call_that_takes_no_batch_is_not_told_to_shrink_it(method, advice):
    log = f"RayTaskError(RuntimeError): ray::Policy.{method}() (pid=45, ip=x)\n{NO_FIGURES}"
    check(log, "gpu_memory", [advice], ["batch"], method=method)


def test_the_growth_of_rays_gcs_has_a_remedy():
    log = kill(60, 63, [(40, "/env/ray/gcs/gcs_server --log_dir=/tmp/ray"), (2, "ray::Env")])
    check(log, "host_memory", ["RAY_task_events_max_num_task_in_gcs"], culprit_pid=100)


def test_a_higher_threshold_is_no_cure_for_a_known_leak():
    assert "only buys time" in about_threshold(0.95, 2400 << 30, is_leak=True)


def test_the_call_of_a_class_that_fills_the_table_is_its_own():
    rows = zip(UNEVEN, ["ray::Boss.run"] + ["ray::Buffer.add"] * 9, strict=True)
    check(kill(480, 504, rows), "host_memory", method="add")
    rows = [(size, "ray::MapWorker(MapBatches(Embed))") for size in UNEVEN]
    check(kill(480, 504, rows), "host_memory", lacks=["In call"], method=None)


def test_a_large_victim_that_leads_the_table_is_no_bystander():
    log = kill(480, 504, [(71, "ray::Late.fit"), (6, "ray::B")], victim=100)
    check(log.replace("=0.50GB", "=71GB"), "host_memory", ["elsewhere"], ["bystander", "newest"])


def test_victims_that_are_not_named_can_be_listed():
    check("".join(map(died, range(1, 6))), "worker_died", ["--json"], victims=[1, 2, 3, 4, 5])
    check(died(1), "worker_died", lacks=["--json"])


def test_a_garbled_size_points_to_another_rank():
    log = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.\n"
    check(log, "none", ["garbled", "the rank that stopped first"])


@pytest.mark.parametrize(
    "exception",
    ["_queue.Empty", "zmq.error.Again: No reply", "ray.exceptions.ActorDiedError: It is dead."],
)
def test_an_engines_exception_is_shown_whatever_its_name(exception):
    said = ("EngineCore encountered a fatal error.", "    self.step()", exception)
    log = by("(EngineCore pid=9) ERROR 03-09 21:19:01 [core.py:731]", *said)
    check(log, "worker_died", [exception], victims=[9])


def test_the_last_error_of_a_worker_that_died_without_a_signal():
    own = by("(Critic pid=8)", "python: symbol lookup error: undefined symbol: ncclCommRegister")
    own += by("(Other pid=9)", "failed to reach wandb")
    for log in (own + died(8), died(8) + own):
        check(log, "worker_died", ["ncclCommRegister"], ["wandb"])
    check(own + STEPS + died(8), "worker_died", lacks=["ncclCommRegister"])


def test_a_save_in_the_traceback_that_follows_a_kill():
    log = SUMMARY + '  File "/code/trainer.py", line 910, in _save_checkpoint\n'
    log += "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task."
    check(log, "host_memory", ["Saving a checkpoint is a peak"])


def frames(*functions):
    return "".join(f'  File "/env/lib.py", line 7, in {name}\n' for name in functions)


@pytest.mark.parametrize("error", [NO_FIGURES, FULL_OF_TENSORS])
@pytest.mark.parametrize(
    ("where", "advice"),
    [
        (frames("step", "execute_model", "forward"), "beside its KV cache"),
        (frames("event_loop", "run_batch"), "mem_fraction_static"),
        ("(RayWorkerWrapper pid=9) ", "beside its KV cache"),
        (frames("__init__", "load_model", "load_weights"), "as it is loaded"),
        (frames("from_pretrained", "to"), "as it is loaded"),
        (frames("step", "_init_group"), "optimiser's state"),
        (frames("_pin_memory_loop"), "pin host memory"),
        ("RayTaskError(UserCodeException): ray::MapBatches(Embed)() (pid=9, ip=x)\n", "batch_size"),
    ],
)
def test_advice_on_training_is_not_given_where_nothing_trains(where, advice, error):
    check(where + error, "gpu_memory", [advice], ["micro-batch", "Gradient"])


def test_a_trainer_that_also_runs_an_engine_is_advised_on_training():
    log = frames("execute_model") + "KeyError: 3\n" + frames("backward") + FULL_OF_TENSORS
    check(log, "gpu_memory", ["micro-batch"], ["KV cache"])


def test_a_kill_without_figures_still_says_where_and_how_many():
    check(SUMMARY, "host_memory", ["on 192.0.2.1", "killing 2 of its workers", "fewer tasks"])
    retried = (
        "Task f failed due to oom. There are 3 oom retries remaining, so the task will be retried"
    )
    check(retried, "host_memory", ["Ray will retry"], ["killing", " on {"])
    check("srun: error: node7: task 0: Out Of Memory", "host_memory", ["Slurm"])
    log = "slurmstepd: error: Detected 1 oom_kill event\nsrun: error: node7: task 0: Out Of Memory"
    check(log, "host_memory", ["on node7"])


def test_a_failed_write_names_its_file_and_the_save():
    error = "OSError: [Errno 28] No space left on device: '/ck/{a}/[1].pt'\n"
    check(error, "disk", ["a write to /ck/{a}/[1].pt failed"], ["fewer checkpoints"])
    check(frames("_save_checkpoint") + error, "disk", ["Keep fewer checkpoints"])
    check("OSError: [Errno 122] Disk quota exceeded: '/home/a'", "disk", ["quota", "to /home/a"])
    check(error.replace("/ck", "/dev/shm"), "shared_memory", lacks=["data loader"])


def test_an_object_is_set_against_the_size_of_the_store():
    log = by(
        "(read pid=4)",
        "Failed to put object 1f in object store because it is full.",
        "Object size is 8589934592 bytes.",
        "(global lru) capacity: 2147483648",
    )
    check(log, "object_store", ["store of 2.00 GiB was full: an object of 8.00 GiB"])


def test_a_rank_that_was_killed_is_named():
    check("traceback : Signal 9 (SIGKILL) received by PID 312", "worker_died", victims=[312])


def test_an_exception_that_a_person_quotes_counts_only_if_there_is_nothing_else():
    said = (
        "My job stops after an hour with `RuntimeError: CUDA error: out of memory` and I am lost.\n"
    )
    check(said, "gpu_memory", lacks=["remark"])
    check(died(4) + said, "worker_died", ["remark"])
    check("I never saw `RuntimeError: CUDA error: out of memory` in it.\n", "none")
    check("Maybe it is `RuntimeError: CUDA error: out of memory`.\n", "none")


def test_a_class_fills_the_table_even_if_another_has_its_last_row():
    names = ["ray::Buffer"] * 9 + ["python train.py"]
    log = kill(480, 504, zip(UNEVEN, names, strict=True))
    check(log, "host_memory", ["9 are Buffer", "lie below"], ["elsewhere"])
    check(log.replace("\t8.00\t", "\t0.10\t"), "host_memory", ["elsewhere"], ["lie below"])


@pytest.mark.parametrize("count", [1, 6, 10])
@pytest.mark.parametrize(
    ("name", "advice"), [("ray::IDLE", "max_calls=1"), ("ray::MapBatches(split)", "batch_size")]
)
def test_workers_that_ray_starts_by_itself_have_their_own_remedy(name, advice, count):
    log = kill(60, 63, [(50 / count, name)] * count)
    check(log, "host_memory", [advice], ["offload"])


def test_a_process_that_ray_did_not_start_has_no_log_of_rays():
    loader = "RuntimeError: DataLoader worker (pid 77) is killed by signal: Killed.\n"
    check(loader, "worker_died", ["dmesg"], ["worker-*"], victims=[77])
    check(died(4), "worker_died", ["worker-*-4.err"])


def test_an_error_logged_as_a_warning_just_before_a_death_is_not_called_harmless():
    warned = f"WARNING executor.py:3] {NO_FIGURES}"
    check(warned + died(4), "worker_died", ["Also"], ["Not fatal"], also=["gpu_memory"])
    check(warned + STEPS + died(4), "worker_died", ["Not fatal"])


def test_a_driver_that_says_a_process_holds_nothing_is_not_believed():
    log = FULL_OF_TENSORS.replace("has 78.00 GiB", "has 0 bytes")
    check(log, "gpu_memory", ["tensors held 76.5 GiB"], gpu_reason="tensors")
    log = log.replace("Including non-PyTorch memory, this process", "Process 7")
    check(log, "gpu_memory", ["tensors held 76.5 GiB"], gpu_reason="tensors")


def test_a_kernel_kill_of_a_process_that_mostly_maps_shared_memory():
    log = "Out of memory: Killed process 50 (raylet) total-vm:9kB, anon-rss:{}kB, shmem-rss:{}kB"
    check(log.format(1 << 20, 50 << 20), "host_memory", ["50.0 GiB of the killed", "object_store"])
    check(log.format(50 << 20, 1 << 20), "host_memory", lacks=["shared memory"])


def test_only_an_environment_is_advised_to_run_in_a_subprocess():
    for name in ("ray::CodeEnv.step", "ray::run_env"):
        check(kill(60, 63, [(50, name)]), "host_memory", ["subprocess"])
    check(kill(60, 63, [(50, "ray::QwenVision.encode")]), "host_memory", lacks=["subprocess"])


@pytest.mark.parametrize("sizes", ["1.76GB used / 1.86GB limit", "1.76GB / 1.86GB"])
def test_rounded_sizes_do_not_put_the_usage_below_the_threshold(sizes):
    log = (
        f"Memory on the node (IP: 192.0.2.1, ID: 71a5) was {sizes} (0.951019), which exceeds the"
        " memory usage threshold of 0.95.\n"
    )
    check(log, "host_memory", ["(95.1%), over Ray's threshold of 95%"])
