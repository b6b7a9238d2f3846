"""The command as users run it: its inputs, its errors, and what reaches their terminal."""

import argparse
import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_memory_exporter.commands import explain as command
from ray_memory_exporter.explain.evidence import Evidence
from ray_memory_exporter.explain.from_log import verdict_on
from ray_memory_exporter.explain.inputs import Log
from ray_memory_exporter.support.errors import UserError
from tests.explain import pastes
from tests.explain.explaining import CASES, HERE, case, explain, verdict_of

KILL = case("host-ray2-task-id-neighbour")
CHATTER = "(Trainer pid=5) INFO 06-02 10:31:18 [pool.py:264] Successfully reset prefix cache\n"
OVERFLOW = "(Gen pid=6) Input prompt (5120 tokens) is too long and exceeds limit of 4096\n"


def run(*argv):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args([str(word) for word in argv]))


@pytest.mark.parametrize("argv", [["-", "--json"], ["--json"]])
def test_standard_input_gives_one_object_and_nothing_else(argv):
    program = "import sys; from tests.explain.test_command import run; sys.exit(run(*sys.argv[1:]))"
    result = subprocess.run(
        [sys.executable, "-c", program, *argv],
        input=gzip.compress(KILL.encode("utf-16")),
        capture_output=True,
        cwd=HERE.parents[1],
    )
    assert (result.returncode, result.stderr) == (0, b"")
    assert json.loads(result.stdout) == {
        "cause": "host_memory",
        "culprit_pid": 1893,
        "victim_pid": 4471,
        "victims": [4471],
        "also": [],
        "method": None,
        "gpu_reason": None,
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b" \r\n\n", "is empty"),
        (b"\xff\xfe", "is empty"),
        (gzip.compress(b""), "is empty"),
        (bytes(5000), "holds no text"),
        (random.Random(1).randbytes(5000), "is binary"),
        (gzip.compress(random.Random(1).randbytes(5000)), "is binary"),
        (b"\x89PNG\r\n\x1a\n", "is a picture"),
        (b"PK\x03\x04", "unpack it first"),
        (b"\x1f\x8b\x07 not gzip at all", "damaged gzip"),
        (None, "No such file"),
    ],
    ids=range(11),
)
def test_input_without_a_log_names_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "run.log").write_bytes(content)
    with pytest.raises(UserError, match=rf"run\.log.*{cause}"):
        run(tmp_path / "run.log")


def test_a_folder_without_ray_logs_names_the_cause(tmp_path):
    with pytest.raises(UserError, match="holds no Ray logs"):
        run(tmp_path)


def test_a_cut_gzip_file_gives_a_verdict_and_a_warning(tmp_path, capsys):
    (tmp_path / "run.gz").write_bytes(gzip.compress((KILL + CHATTER * 100).encode())[:-20])
    assert run(tmp_path / "run.gz", "--json") == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["culprit_pid"] == 1893
    assert "cut short" in err


def test_nul_bytes_left_by_a_truncation_are_skipped():
    assert verdict_of(bytes(200_000) + KILL.encode()) == verdict_of(KILL)


@pytest.mark.parametrize("named", [".", "session_latest", "session_latest/logs"])
def test_a_session_folder(tmp_path, capsys, named):
    logs = tmp_path / "session_latest" / "logs"
    shutil.copytree(HERE / "recordings" / "2.61-sigkill" / "logs", logs)
    (logs / "worker-ab12-01000000-174.err").write_text(":job_id:01000000\n:actor_name:Env\n")
    (logs / "worker-ab13-01000000-175.err").write_text(case("token-tgi-validation"))
    (logs / "worker-ab14-01000000-176.out").write_bytes(random.Random(1).randbytes(5000))
    os.mkfifo(logs / "worker-ab15-01000000-177.out")
    assert run(tmp_path / named) == 0
    out, err = capsys.readouterr()
    assert out.startswith("A worker died")
    assert "events/event_RAYLET.log:1" in out
    assert "Env (pid 174)" in out
    assert "1 token overflow" in out
    assert "176.out is binary" in err


def test_an_error_in_a_workers_own_file_is_that_workers(tmp_path):
    (tmp_path / "worker-ab12-01000000-174.err").write_text(case("gpu-torch-old-wording"))
    assert verdict_of(tmp_path)["victim_pid"] == 174


@pytest.mark.parametrize("name", ["host-ray2-prefixed-table", "cuda-oom-with-full-disk"])
@pytest.mark.parametrize("lines_before", range(770, 800, 3))
def test_a_failure_across_blocks_of_a_large_log(name, lines_before):
    log = CHATTER * lines_before + pastes.wrap_at(case(name), 120) + CHATTER * 2
    evidence = Evidence()  # a folder's files have a short tail, so this is skimmed
    evidence.read(Log("file", iter([(log + "x\n" * 5 + "y" * 200_000).encode()])))
    assert verdict_on(evidence).death.as_json() == verdict_of(case(name))


def test_a_large_log_keeps_exact_counts_and_line_numbers():
    half = (CHATTER * 99 + OVERFLOW) * 250
    verdict, text = explain(half + KILL + half)
    assert (verdict["culprit_pid"], verdict["also"]) == (1893, ["token_overflow"])
    assert "line 25004: Memory on the node" in text
    assert "500 token overflows" in text


@pytest.mark.parametrize("chunk", [CHATTER * 700, "no end of line " * 4000], ids=range(2))
def test_memory_does_not_grow_with_the_log(chunk):
    def peak(chunks):
        tracemalloc.start()
        try:
            Evidence().read(Log("file", (chunk.encode() for _ in range(chunks))))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(600) < peak(30) + (2 << 20)


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal_and_is_wiped(tmp_path, monkeypatch, capsys):
    (tmp_path / "run.log").write_text(CHATTER * 4000)
    monkeypatch.setattr(command, "_PROGRESS_INTERVAL", 0)
    run(tmp_path / "run.log")
    assert capsys.readouterr().err == ""
    screen, terminal = os.openpty()
    with open(screen, "rb", 0) as reader, open(terminal, "w") as writer:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", writer)
            run(tmp_path / "run.log")
        writer.write("END")
        writer.flush()
        shown = b""
        while not shown.endswith(b"END"):
            shown += reader.read(4096)
    assert b"(100%)" in shown
    assert shown.endswith(b"   \rEND")


ESCAPES = [
    "\x1b]0;title\x07",
    "\x1b[2J",
    "\x1bc",
    "\x9b31m",
    "\u202e",
    "\x08",
    "\\u001bc",
    "&#27;c",
]


@pytest.mark.parametrize("escape", ESCAPES, ids=ascii)
def test_no_escape_sequence_reaches_the_terminal(escape):
    log = KILL.replace("sweep", f"sw{escape}eep").replace("launch_", f"la{escape}unch_")
    log = log.replace("IP: 192", f"IP: {escape}192") + f"KeyError: {escape}\n"
    verdict, text = explain(log)
    assert verdict["culprit_pid"] == 1893
    assert text.replace("\n", "").isprintable()


def test_a_file_name_cannot_reach_the_terminal_either(tmp_path):
    with pytest.raises(UserError, match=r"a\\x1bc"):
        run(tmp_path / "a\x1bc")


@settings(max_examples=300)
@given(st.data())
def test_damaged_logs_still_get_a_verdict(data):
    log = data.draw(st.sampled_from(CASES)).read_text()
    for _ in range(data.draw(st.integers(1, 4))):
        start = data.draw(st.integers(0, len(log)))
        filler = data.draw(st.sampled_from(["", "\n", "0", " ", "."]) | st.text(max_size=4))
        log = log[:start] + filler + log[start + data.draw(st.integers(0, 40)) :]
    verdict, text = explain(CHATTER * 10 + log)
    assert verdict["cause"] not in verdict["also"]
    assert verdict["victim_pid"] == next(iter(verdict["victims"]), None)
    assert text.replace("\n", "").isprintable()
