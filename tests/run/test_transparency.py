"""A job must not be able to tell that `run` is there, and nor must the shell that started it."""

import contextlib
import os
import re
import select
import signal
import sys

import pytest

from harness.exporter import COMMAND, Scrape
from harness.run import Run
from harness.sandbox import Sandbox, wait_for
from harness.slack import Slack

RUN = " ".join((*COMMAND, "run"))
CUDA = "CUDA out of memory. Tried to allocate 2.00 GiB"
COUNTS_SIGNALS = """
import os, signal, sys, time
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
    signal.signal(number, lambda n, _: os.write(1, f"got {signal.Signals(n).name}\\n".encode()))
signal.signal(signal.SIGUSR2, lambda *_: sys.exit(7))
print("ready", os.getpid(), os.environ.get("RAY_MEMORY_EXPORTER_URL"), flush=True)
while True:
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as box:
        (box.dir / "counts.py").write_text(COUNTS_SIGNALS)
        yield box


def python(code):
    return sys.executable, "-c", code


def counting(sandbox, *flags):
    run = Run(sandbox, (sys.executable, "counts.py"), *flags)
    found = run.wait_for(r"ready (\d+) http://127.0.0.1:(\d+)\n")
    run.job, run.port = int(found[1]), int(found[2])
    return run


def helpers(sandbox, run):
    """The children of `run`, but for the job."""
    pid = run.process.pid
    children = sandbox.path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [int(child) for child in children if int(child) != run.job]


def test_bytes_pass_through_pipes_and_other_descriptors_untouched(sandbox):
    content = bytes(range(256)) * 4000
    (sandbox.dir / "in").write_bytes(content)
    job = "sh -c 'cat; echo own >&2; echo extra >&5'"
    sandbox.run("sh", "-c", f"cat in | {RUN} -- {job} 2>err 5>five | cat >out")
    assert (sandbox.dir / "out").read_bytes() == content
    assert (sandbox.dir / "five").read_text() == "extra\n"
    page, first, *rest = (sandbox.dir / "err").read_text().splitlines()
    assert page.startswith("ray-memory-exporter: Live page: http://127.0.0.1:")
    assert first == "own"
    assert rest
    assert all(line.startswith("ray-memory-exporter: ") for line in rest)


def test_the_job_inherits_what_it_would_without_run(sandbox):
    script = "grep -E '^Sig(Ign|Blk)' /proc/self/status\nls /proc/self/fd\nenv | sort\necho $@\n"
    (sandbox.dir / "show").write_text(script)  # It has no #! line.
    (sandbox.dir / "show").chmod(0o755)

    def shown(wrapper):
        command = f"trap '' HUP; unset LANG; {wrapper} ./show -- --help <&- 2>/dev/null"
        return sandbox.run("env", "--default-signal", "sh", "-c", command).splitlines()

    plain, wrapped = shown(""), shown(f"{RUN} --no-agent --")
    assert [line for line in wrapped if not line.startswith("RAY_MEMORY_EXPORTER_")] == plain


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (("sh", "-c", "exit 42"), 42, "sh exited with 42"),
        (("sh", "-c", "kill -TERM $$"), -signal.SIGTERM, "sh was ended by SIGTERM"),
        (("no-such-program",), 127, "no-such-program: no such program"),
        (("/etc/passwd",), 126, "Permission denied"),
    ],
)
def test_it_ends_as_the_job_did_even_under_the_gate(sandbox, command, status, words):
    run = Run(sandbox, command, "--max-growth=1MiB/min")
    assert run.wait() == status
    assert words in run.said[0 if status in (126, 127) else 1]
    assert "Incident" not in run.process.output


def test_each_signal_arrives_once_whether_sent_to_run_its_group_or_every_process(sandbox):
    run = counting(sandbox)
    pid, everyone = run.process.pid, [run.job, *helpers(sandbox, run), run.process.pid]
    sent = {"SIGTERM": [pid], "SIGINT": [-pid], "SIGHUP": everyone, "SIGUSR1": [pid]}
    for name, targets in sent.items():
        for target in targets:
            sandbox.kill(target, signal.Signals[name])
        run.wait_for(f"got {name}")
    run.process.kill(signal.SIGUSR2)
    assert run.wait() == 7
    assert re.findall(r"got (\w+)", run.process.output) == list(sent)
    assert run.report["exit_status"] == 7


def test_in_a_terminal_input_ctrl_z_and_ctrl_c_work(sandbox):
    keyboard, screen = os.openpty()
    seen = bytearray()

    def type_and_expect(keys, expected):
        def shows():
            while select.select([keyboard], [], [], 0)[0]:
                seen.extend(os.read(keyboard, 65536))
            return re.search(expected, seen)

        seen.clear()
        os.write(keyboard, keys.encode())
        wait_for(shows, seen, interval=0.02)

    (sandbox.dir / "asks.py").write_text(
        "import os, time\n"
        "print('ttys', *map(os.isatty, range(3)), os.tcgetpgrp(0) == os.getpgrp())\n"
        "for _ in range(2): print(input().upper())\n"
        "while True: time.sleep(0.1)"  # Python can miss a Ctrl-C that comes just before a read.
    )
    try:
        tty = os.ttyname(screen)
        sandbox.start("sh", "-c", f"exec <>{tty} >&0 2>&0; exec bash --norc --noediting -i")
        type_and_expect(f"{RUN} -- python asks.py\n", b"ttys True True True True")
        type_and_expect("hello\n", b"HELLO")
        type_and_expect("\x1a", b"Stopped")
        type_and_expect("fg\n", b"asks.py")
        type_and_expect("again\n", b"AGAIN")
        type_and_expect("\x03", rb"(?s)KeyboardInterrupt.*ended by SIGINT.*Report: ")
        assert seen.count(b"Traceback") == 1
        type_and_expect("echo status $?; exit\n", b"status 130")
    finally:
        os.close(keyboard)
        os.close(screen)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_watcher_neither_ends_nor_stalls_the_job(sandbox, fault):
    run = counting(sandbox)
    for pid in helpers(sandbox, run):
        sandbox.kill(pid, fault)
    run.process.kill(signal.SIGTERM)
    run.wait_for("got SIGTERM")
    run.process.kill(signal.SIGUSR2)
    assert run.wait() == 7
    assert ("goes on unwatched" in run.process.output) == (fault == signal.SIGKILL)


def test_if_run_is_killed_the_job_goes_on_and_is_still_reported(sandbox):
    run = counting(sandbox)
    # The job can print before the watcher is told of it. Figures show that it has been.
    wait_for(lambda: run.report["peak_bytes"], "figures", 30)
    run.process.kill(signal.SIGKILL)
    run.wait()
    sandbox.kill(run.job, signal.SIGHUP)
    wait_for(lambda: "got SIGHUP" in run.process.output, "a sign of life")
    sandbox.kill(run.job, signal.SIGUSR2)
    wait_for(lambda: "Report: " in run.process.output, "the report")
    assert run.report["exit_status"] is None


def test_two_runs_have_a_port_and_a_scope_each_and_are_found_from_another_shell(sandbox):
    runs = [counting(sandbox, f"--memory-limit={size}GiB") for size in (1, 2)]
    listing = "from ray_memory_exporter.run.registry import running; print(running())"
    for size, run in enumerate(runs, 1):
        scrape = Scrape(sandbox.http(run.port, "/metrics").body.decode())
        assert scrape.value("memory_limit_bytes", scope="job") == size << 30
        assert scrape.value("memory_kill_threshold_bytes", scope="job") == int(0.95 * (size << 30))
        held = scrape.sum("group_memory_bytes", scope="job", role="other")
        assert scrape.sum("group_processes", scope="job") == 1
        assert scrape.value("memory_used_bytes", scope="job") == held > 0
        assert scrape.value("group_memory_bytes", scope="host", group="job") == held
    listed = re.findall(r"127.0.0.1:(\d+)", sandbox.run(*python(listing)))
    assert sorted(map(int, listed)) == sorted(run.port for run in runs)
    for run in runs:
        run.process.kill(signal.SIGUSR2)
        run.wait()
    assert sandbox.run(*python(listing)) == "[]\n"


def test_a_daemon_that_the_job_leaves_is_neither_awaited_nor_ended(sandbox):
    run = Run(sandbox, ("sh", "-c", "setsid sleep 600 & echo daemon $!"))
    assert run.wait() == 0
    assert sandbox.path(f"/proc/{run.wait_for(r'daemon (.+)')[1]}").exists()


def test_the_agent_is_loaded_unless_refused(sandbox):
    code = python("import sys; print('agent', 'RayMemory' in str(sys.meta_path))")
    runs = Run(sandbox, code), Run(sandbox, code, "--no-agent")
    assert [run.wait_for(r"agent (\w+)")[1] for run in runs] == ["True", "False"]
    assert [run.wait() for run in runs] == [0, 0]


@pytest.mark.parametrize(
    ("code", "redirection", "words"),
    [
        (f"raise RuntimeError('{CUDA}')", "2>&1 | cat", ": PyTorch asked for 2.00 GiB"),
        (f"print('{CUDA}'); exit(1)", "", ": PyTorch asked for 2.00 GiB"),
        (f"print('{CUDA}'); exit(1)", "2>&1 | tee log", ": PyTorch asked for 2.00 GiB"),
        ("import os; os.abort()", "", "SIGABRT"),
    ],
)
def test_a_death_ends_with_its_verdict_there_and_in_slack(sandbox, code, redirection, words):
    with Slack(sandbox) as slack:
        (sandbox.dir / "hook").write_text(slack.url)
        (sandbox.dir / "dies.py").write_text(f"import time; time.sleep(0.3); {code}")
        command = f"{RUN} --slack.webhook-file hook -- python dies.py {redirection}"
        process = sandbox.start("bash", "-c", command)
        process.wait()
    last_words = process.output.partition("Report: ")[2]
    assert words in last_words
    assert os.path.exists(re.search(r"Incident: (.*)\n\Z", last_words)[1])
    (message,) = slack.messages
    assert words in message.text
    assert slack.url not in process.output


def test_an_ordinary_exception_is_no_incident_and_older_output_is_not_read(sandbox):
    (sandbox.dir / "old.log").write_text(f"RuntimeError: {CUDA}\n")
    sandbox.start("sh", "-c", f"{RUN} -- python -c 1/0 >>old.log 2>&1").wait()
    last_line = (sandbox.dir / "old.log").read_text().splitlines()[-1]
    assert last_line.startswith("ray-memory-exporter: Report: ")


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--memory-limit=64", "must be a size above 0 with a unit"),
        ("--max-growth=30MiB", "must be a size and a time"),
        ("--report=missing/report.json", "No such file or directory"),
        ("--report=/tmp", "not a folder"),
        ("--slack.webhook-file=counts.py", "URL"),
        ("--guard.hook=missing", "does not exist"),
        ("--web.listen-address=127.0.0.1:20500", "in use"),
    ],
)
def test_a_bad_flag_gets_one_line_before_the_job_starts(sandbox, flag, words):
    with contextlib.closing(sandbox.socket()) as taken:
        taken.bind(("127.0.0.1", 20500))
        taken.listen()
        run = Run(sandbox, ("echo", "started"), flag)
        assert run.wait() in (1, 2)
    (line,) = run.process.output.splitlines()
    assert words in line


def test_the_parent_for_windows_does_its_part_on_linux_too(sandbox):
    """Its watcher is spawned, not forked, so all that it gets must survive pickling."""
    code = (
        "from ray_memory_exporter import cli;"
        "from ray_memory_exporter.run import parent_windows, supervisor;"
        "supervisor.Parent = parent_windows.Parent;"
        "cli.main(['run', '--max-growth=1MiB/min', '--', 'true'])"
    )
    (sandbox.dir / "sitecustomize.py").write_text(  # On Windows, that function does nothing.
        "from ray_memory_exporter.run import descriptors; descriptors.release_inherited = bool"
    )
    process = sandbox.start(*python(code), env={"PYTHONPATH": sandbox.dir})
    assert process.wait() == 4
    assert "true finished" in process.output
