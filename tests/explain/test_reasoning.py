"""Logs that show several things, and what the explanation then says."""

import pytest

from tests.explain.explaining import CASES, HERE, case, explain, verdict_of

GPU = case("gpu-torch-capacty-typo")
DEATH = case("died-new-three-guesses")
KILL = case("host-ray2-task-id-neighbour")
REJECTION = case("token-openai-compatible-400")
STEPS = "".join(f"(Trainer pid=5) step:{step} - actor/pg_loss:0.004\n" for step in (7, 8, 9))


@pytest.mark.parametrize(
    ("log", "cause", "also"),
    [
        (GPU + DEATH, "gpu_memory", []),
        (GPU + STEPS + DEATH, "worker_died", ["gpu_memory"]),
        (REJECTION + STEPS + DEATH, "worker_died", ["token_overflow"]),
        (REJECTION + STEPS, "token_overflow", []),
        (GPU + REJECTION, "gpu_memory", ["token_overflow"]),
        (GPU + STEPS + KILL, "host_memory", ["gpu_memory"]),
        (KILL + STEPS + GPU, "gpu_memory", ["host_memory"]),
        (KILL + STEPS + case("died-sigterm-after-success"), "host_memory", []),
        (GPU + case("host-ray255-one-line"), "gpu_memory", ["host_memory"]),
        (case("node-missed-heartbeats") + DEATH, "node_died", []),
        (case("warn-disk-95-bytes") + DEATH, "worker_died", ["disk"]),
        (GPU + "Retrying with half the batch\n", "none", ["gpu_memory"]),
        (f"```\n{GPU}```\nSame here:\n```\n{KILL}```\n", "gpu_memory", ["host_memory"]),
        (f"```\n{DEATH}```\ndmesg:\n```\n{case('host-kernel-oom-dmesg')}```\n", "host_memory", []),
    ],
    ids=range(14),
)
def test_the_cause_among_several_problems(log, cause, also):
    verdict = verdict_of(log)
    assert (verdict["cause"], verdict["also"]) == (cause, also)


@pytest.mark.parametrize(
    "remark",
    [
        "This is probably a host OOM; Ray would say Task was killed due to the node running low on memory.",  # noqa: E501
        "Do you see `Out of memory: Killed process 123 (python)` in dmesg?",
        "I had the same and it was `RuntimeError: CUDA error: out of memory`.",
        "There is no ObjectStoreFullError: Failed to put object 1f in object store because it is full here",  # noqa: E501
        "Please grep for 'reason: OOMKilled' in the pod.",
        "`[Errno 28] No space left on device` is what a full disk looks like.",
        "ana commented 2026-01-02 09:30:00: maybe CUDA out of memory. Tried to allocate 2.00 GiB",
        "# Task was killed due to the node running low on memory",
        "(Trainer pid=5) [response] The error CUDA error: out of memory is raised when",
    ],
)
def test_a_remark_is_not_evidence(remark):
    assert verdict_of(f"{DEATH}\n{remark}\n") == verdict_of(DEATH)


@pytest.mark.parametrize(
    "lead",
    [
        "I get this error: ",
        "We hit ",
        "I think it is a bug. My run ends with ",
        "Task could not be run: ",
        "报错如下\uff1a",
    ],
)
def test_a_message_pasted_into_a_sentence_is(lead):
    assert verdict_of(lead + GPU.split("[rank3]: ")[-1])["cause"] == "gpu_memory"


@pytest.mark.parametrize("lead", ["If I start it, I get ``` ", "It ends with this error: **"])
def test_so_is_one_without_figures_that_is_set_apart(lead):
    assert verdict_of(f"{lead}RuntimeError: CUDA error: out of memory")["cause"] == "gpu_memory"


def test_a_remark_that_was_left_out_is_pointed_out():
    _, text = explain(f"{DEATH}\nI think it is CUDA error: out of memory\n")
    assert '"I think it is CUDA error: out of memory" (line 12) reads as a remark' in text


@pytest.mark.parametrize("log", CASES, ids=lambda log: log.stem)
def test_a_paste_that_lost_its_line_breaks_keeps_its_cause(log):
    text = "WARNING slow start\nTraceback:\n    raise ValueError(\n" + log.read_text()
    if log.stem.startswith(("token-", "gpu-torch")):
        assert verdict_of(" ".join(text.split()))["cause"] == verdict_of(log)["cause"]
    flat = verdict_of(" ".join(log.read_text().split()))
    assert all(flat[name] == verdict_of(log)[name] for name in ("cause", "culprit_pid"))


def test_every_victim_of_a_kill_of_several():
    log = case("host-ray255-one-line")
    entry = log[log.index("(Task: job") : log.index(")]; To see") + 1]
    many = "; ".join(entry.replace("7745", str(pid)) for pid in range(9000, 9021))
    verdict, text = explain(log.replace(entry, many))
    assert (verdict["victim_pid"], verdict["victims"]) == (9000, list(range(9000, 9021)))
    assert "18 more" in text


def test_the_kernels_task_dump_names_a_larger_user_than_its_victim():
    dump = (
        "[91204.1] [  pid  ]   uid  tgid total_vm      rss pgtables_bytes swapents oom_score_adj name\n"  # noqa: E501
        "[91204.2] [    900]  1001   900 90000000 80000000   700000000        0             0 sweep\n"  # noqa: E501
        "[91204.3] [  27716]  1001 27716 22030086 13102747   100000000        0          1000 ray::Env\n"  # noqa: E501
    )
    verdict, text = explain(dump + case("host-kernel-oom-dmesg"))
    assert (verdict["culprit_pid"], verdict["victims"]) == (900, [27716])
    assert "bystander" in text


def test_a_kill_cut_off_before_its_table():
    verdict = verdict_of(case("host-ray261-considered-workers").split("Top 10")[0])
    assert (verdict["culprit_pid"], verdict["victims"]) == (20117, [20931])
    verdict = verdict_of(KILL.split("Top 10")[0])
    assert (verdict["culprit_pid"], verdict["victims"]) == (None, [4471])


def test_numbers_in_a_command_are_no_row():
    assert verdict_of(KILL.replace("--trials 400", "--grid 400 99.50 7"))["culprit_pid"] == 1893
    one_line = case("env-actor-leak").replace("12.90 ray::PolicyShard", "12.90 fit --n 4 999.50")
    assert verdict_of(one_line)["culprit_pid"] == 90412


def test_a_line_number_before_a_size_is_no_pid():
    lines = case("env-actor-leak").replace("90412 ", "90412\n").splitlines()
    numbered = "".join(f"{number} {line}\n" for number, line in enumerate(lines, 1))
    assert verdict_of(numbered)["culprit_pid"] == 90412


def test_figures_above_a_kill_are_no_row():
    summary = case("host-ray255-one-line").splitlines()[-1]
    advice = KILL.splitlines()[-1]
    assert verdict_of(f"  12 845.30 reward\n{summary}\n{advice}\n")["culprit_pid"] is None
    table = KILL[KILL.index("PID\t") :]
    assert verdict_of(f"  12 845.30 reward\n{table}")["culprit_pid"] == 1893


def test_only_training_steps_show_that_a_run_went_on():
    assert "went on" in explain(GPU + STEPS)[1]
    assert "went on" not in explain(GPU + "Step 1: install\nStep 2: run\njob step 44.0\n")[1]


def test_the_innermost_prefix_names_the_writer():
    line = (
        "(A pid=1) (Worker[rank=0] pid=2, ip=[2001:db8::1]) RuntimeError: CUDA error: out of memory"
    )
    assert verdict_of(line)["victim_pid"] == 2
    assert verdict_of(f"(Bar pid=7) 12%|#   | 6/50 [41:10]{line}")["victim_pid"] == 2


@pytest.mark.parametrize(
    ("name", "said", "unsaid"),
    [
        ("env-actor-leak", ["730 GiB of 768 GiB", "pid 90288", "bystander", "subprocess"], []),
        ("host-ray2-even-workers", ["none stands out", "add nodes"], ["leak", "bystander"]),
        ("host-ray2-head-cut-off", ["Others may be larger"], ["leak"]),
        ("host-ray2-prefixed-table", ["109 GiB of the 489 GiB", "shared memory"], ["leak"]),
        ("host-ray2-task-id-neighbour", ["not a Ray worker"], ["leak"]),
        ("rllib-legacy-monitor", ["38.6 GiB", "object store held"], ["not a Ray worker"]),
        ("cuda-oom-with-full-disk", ["GPU 0", "76.0 GiB", "PolicyShard", "not filling"], ["91.4"]),
        ("gpu-vllm-wake-up", ["Lower gpu_memory_utilization"], ["Raise "]),
        ("gpu-vllm-kv-cache-too-small", ["Raise gpu_memory_utilization", "11,392"], ["Lower"]),
        ("silent-sigkill", ["does not show why", "is a guess", "dmesg"], ["ran out"]),
        ("died-sigterm-after-success", ["Probably nothing"], []),
        ("windows-commit-limit", ["1455", "follow from that"], []),
        ("warn-token-vllm-and-tokenizer", ["15 token overflows in GenActor"], []),
    ],
)
def test_the_explanation_fits_the_evidence(name, said, unsaid):
    _, text = explain(case(name))
    assert [words for words in said if words not in text] == []
    assert [words for words in unsaid if words in text] == []


def test_an_ordinary_exception_is_pointed_out():
    verdict, text = explain("Traceback (most recent call last):\nKeyError: 'reward'\n")
    assert verdict["cause"] == "none"
    assert "KeyError: 'reward' (line 2)" in text


@pytest.mark.parametrize("log", CASES, ids=lambda log: log.stem)
def test_an_explanation_is_a_few_lines(log):
    assert 3 <= len(explain(log)[1].splitlines()) <= 10


def test_an_unknown_death_is_not_denied():
    verdict, text = explain(STEPS + "(Trainer pid=5) libfrob: FATAL: the flux ran dry\nbye\n")
    assert verdict["cause"] == "none"
    assert "recognised nothing" in text
    assert "libfrob: FATAL: the flux ran dry (line 4)" in text


def test_a_worker_whose_size_is_what_it_wrote_to_the_store_is_not_told_to_keep_less():
    log = (HERE / "recordings/2.61-memory-kill/driver.log").read_text()
    assert "Look at what pid 174 keeps" in explain(log)[1]
    verdict, text = explain(log.replace("bytes in use: 0", "bytes in use: 1150000000"))
    assert "Held by    The object store (1.07 GiB) held 53% of all in use" in text
    assert "drop the refs" in text and "Look at what pid" not in text
    assert verdict["culprit_pid"] == 174  # the largest row of Ray's table, as for any log
