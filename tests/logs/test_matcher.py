import functools
import json
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_memory_exporter.logs.catalogue import builtin_signatures, user_signature
from ray_memory_exporter.logs.matcher import Matcher
from tests.explain.explaining import HERE, MESSAGES, case

OVERFLOW = "Input prompt (5120 tokens) is too long and exceeds limit of 4096"
RAYLET_FILES = {
    "raylet.out": "raylet.out",
    "raylet.err": "raylet.err",
    "raylet.events": "events/event_RAYLET.log",
}
COUNTED = [(line, g["event"]) for g in MESSAGES if "event" in g for line in g["lines"]]


@functools.cache
def matcher(source):
    return Matcher(builtin_signatures(), source)


def scan(text, source="worker"):
    return matcher(source).scan(text if isinstance(text, bytes) else f"{text}\n".encode())


def counts(hits):
    totals = Counter()
    for hit in hits:
        totals[hit.event] += hit.count
    return dict(+totals)


def pids(hits):
    return [pid for hit in hits for pid in hit.pids]


@pytest.mark.parametrize("group", MESSAGES, ids=lambda group: group.get("event", group["cause"]))
def test_each_wording_counts_once_and_no_look_alike_does(group):
    for line in group["lines"]:
        assert counts(scan(line)) == ({group["event"]: 1} if "event" in group else {}), line


@pytest.mark.parametrize(
    "form",
    [
        "(GenActor pid=5507) {}",
        "\x1b[36m(GenActor pid=5507, ip=[2001:db8::1])\x1b[0m {}",
        "(pid=5507) {}",
        "(Worker[rank=0] pid=1) {}",
        "(MapBatches(score) pid=1) {}",
        "(GenActor pid=5507) (EngineCore_DP0 pid=8420) {}",
        "Epoch 1:  12%|#   | 6/50\r(GenActor pid=5507) {}",
        "(raylet) {}",
        "{} [repeated 14x across cluster]",
    ],
)
def test_a_drivers_copy_of_a_line_does_not_count(form):
    assert scan(form.format(OVERFLOW)) == []


@pytest.mark.parametrize(
    "form",
    [
        "(EngineCore_DP0 pid=8420) {}",
        "\x1b[1;36m(VllmWorker rank=0 pid=8420)\x1b[0;0m {}",
        "\x1b[0;36m(Worker pid=8420)\x1b[0;0m {}",
        "(APIServer pid=1) {}",
        "[rank3]: {}\r",
        "{} (pid=77)",
    ],
)
def test_a_line_from_a_workers_own_child_counts(form):
    assert counts(scan(form.format(OVERFLOW))) == {"token_overflow": 1}


def test_an_error_that_only_its_caller_prints_counts_there():
    # Ray sends a task's exception to the caller and writes it to no log of the worker that raised.
    assert counts(scan(case("gpu-nccl-calloc"))) == {"gpu_oom": 1}


@pytest.mark.parametrize(
    ("line", "values"),
    [
        (
            "step:1 - response_length/clip_ratio:0.012 - prompt_length/clip_ratio:0.000 - a:1",
            {"response": 0.012, "prompt": 0},
        ),
        ("step:1 - response_length/clip_ratio:np.float64(0.25)", {"response": 0.25}),
        ("step:1 - response_length/clip_ratio:9.765625e-05", {"response": 9.765625e-05}),
        ("{'prompt_length/clip_ratio': 1.0, 'a': 2}", {"prompt": 1}),
        ("wandb:   response_length/clip_ratio 0.5", {"response": 0.5}),
        (
            "response_length/clip_ratio:0.1 - response_length_non_aborted/clip_ratio:0.9"
            " - filtered_response_length/clip_ratio:0.8",
            {"response": 0.1},
        ),
        ("step:1 - response_length/clip_ratio:nan - prompt_length/clip_ratio:12.5", None),
        ("wandb:   response_length/clip_ratio ▁▃█", None),
    ],
)
def test_clip_ratios(line, values):
    expected = [("clip_ratio", 0, values)] if values else []
    assert [(hit.event, hit.count, hit.values) for hit in scan(line)] == expected


def test_only_the_latest_clip_ratios_of_a_block_are_reported():
    step = "step:1 - response_length/clip_ratio:{} - prompt_length/clip_ratio:0.5\n".format
    block = step(0.1) * 50 + step(0.2) + OVERFLOW + "\n(Copy pid=5) " + step(0.3)
    assert [(hit.event, hit.values) for hit in scan(block)] == [
        ("token_overflow", {}),
        ("clip_ratio", {"response": 0.2, "prompt": 0.5}),
    ]


@pytest.mark.parametrize("pattern", [r"clip_ratio:0\.9", r"response_length/clip_ratio:0"])
def test_a_users_pattern_sees_every_step_line(pattern):
    signatures = [*builtin_signatures(), user_signature("clipped", pattern)]
    block = b"response_length/clip_ratio:0.9\n" * 50
    hits = Matcher(signatures, "worker").scan(block)
    assert (counts(hits), hits[-1].values) == ({"clipped": 50}, {"response": 0.9})


@pytest.mark.parametrize(
    "folder", sorted((HERE / "recordings").iterdir()), ids=lambda folder: folder.name
)
def test_real_events_count_once_over_all_of_a_raylets_files(folder):
    files = {source: folder / "logs" / name for source, name in RAYLET_FILES.items()}
    hits = [h for s, path in files.items() if path.exists() for h in scan(path.read_bytes(), s)]
    driver = (folder / "driver.log").read_text()
    started = [int(pid) for pid in re.findall(r"^started (\d+)", driver, re.MULTILINE)]
    if folder.name.endswith("full-disk"):
        assert counts(hits) == {"disk_full_warning": 1}
        assert hits[0].values == {"threshold_ratio": 0.95}
        assert b"/tmp/spill is over" in hits[0].line
    elif folder.name.endswith("sigkill"):
        assert (counts(hits), pids(hits)) == ({"worker_crash": 1}, started[:1])
    else:
        assert (counts(hits), pids(hits)) == ({"ray_oom_kill": len(started)}, started[::-1])
        used = int(re.search(r"used: (\d+)", files["raylet.out"].read_text())[1])
        assert (hits[0].count, hits[0].values) == (0, {"used_bytes": used})


def worker_entry(pid):
    resources = ", ".join(f"CPU_group_{index}_{'a1' * 18}: 1" for index in range(8))
    return (
        f"(Task: job ID=01000000, task name=f, required resources={{{resources}}}, pid={pid},"
        " actual memory used=1.00GB, worker ID=c156)"
    )


@pytest.mark.parametrize(
    "victims",
    [
        f": [{worker_entry(11)}; {worker_entry(12)}]",
        f"; Considered workers: [; Selected to kill: {worker_entry(11)}; {worker_entry(99)};"
        f" Selected to kill: {worker_entry(12)}]",
    ],
    ids=["2.55", "2.56"],
)
def test_a_kill_of_several_on_one_line(victims):
    (hit,) = scan(
        "Killing 2 worker(s), kill details: Memory on the node (IP: 192.0.2.1, ID: 17f0) was"
        f" 59.50GB / 62.00GB (0.96); Ray killed 2 worker(s) based on the killing policy{victims}",
        "raylet.out",
    )
    assert (hit.count, hit.pids, hit.values) == (2, (11, 12), {"used_bytes": 59.5 * 2**30})


def test_considered_workers_and_the_summary_are_no_victims():
    assert pids(scan(case("host-ray261-considered-workers"), "raylet.out")) == [20931]
    assert scan(case("host-ray255-one-line").splitlines()[-1], "raylet.out") == []


@pytest.mark.parametrize(
    ("name", "worker"),
    [
        ("host-ray255-one-line", (7745, "score_batch", int(6.1 * 2**30))),
        ("host-ray2-task-id-neighbour", (4471, "launch_stage", int(0.09 * 2**30))),
    ],
)
def test_a_kill_carries_its_victims_name_and_size(name, worker):
    assert [each for hit in scan(case(name), "raylet.out") for each in hit.killed] == [worker]


def test_sigterm_is_not_a_crash():
    message = case("died-sigterm-after-success").splitlines()[-1]
    event = json.dumps({"label": "RAY_WORKER_FAILURE", "message": message, "pid": "74"})
    hits = scan(event, "raylet.events")
    assert (counts(hits), pids(hits)) == ({"worker_terminated": 1}, [9466])


def test_the_raylets_commit_limit_counts_from_one_file():
    line = case("windows-commit-limit").splitlines()[0].removeprefix("(raylet) ")
    assert counts(scan(line, "raylet.err")) == {"commit_limit": 1}
    assert scan(line, "raylet.out") == []


@pytest.mark.parametrize("pattern", [r"reward -?\d+ is too lo", r"(?i)REWARD -?\d+ IS"])
def test_a_users_pattern_comes_after_the_built_in_ones(pattern):
    signatures = [user_signature("bad_reward", pattern), *builtin_signatures()]
    block = f"reward -3 is too long\r\nreward x\nreward 1 is too low, {OVERFLOW}\n".encode()
    hits = Matcher(signatures, "worker").scan(block + b"\xff reward 2 is too low")
    assert [hit.event for hit in hits] == ["bad_reward", "token_overflow", "bad_reward"]
    assert hits[0].line == b"reward -3 is too long"
    assert Matcher(signatures, "raylet.out").scan(block) == []


def test_a_users_anchor_does_not_hide_a_built_in_one():
    signatures = [*builtin_signatures(), user_signature("mine", r"tokens\) is too l\d")]
    assert counts(Matcher(signatures, "worker").scan(OVERFLOW.encode())) == {"token_overflow": 1}


@given(st.lists(st.tuples(st.binary(max_size=40), st.sampled_from(COUNTED)), max_size=20))
def test_counts_are_exact_among_any_bytes(pairs):
    block = b"".join(noise + b"\n\xfe\xff" + line.encode() + b"\n" for noise, (line, _) in pairs)
    assert counts(scan(block)) == Counter(event for _, (_, event) in pairs)
