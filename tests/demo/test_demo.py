"""The `demo` command as a user runs it, in a sandbox that shows whatever it leaves behind."""

import contextlib
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from harness.exporter import COMMAND
from harness.sandbox import wait_for
from harness.slack import Slack
from harness.tools import program

pytestmark = pytest.mark.ray


class Demo:
    def __init__(self, sandbox, *flags, programs=(), env=None):
        self.sandbox, self.home = sandbox, sandbox.dir / "home"
        self.temp, tools = sandbox.dir / "t", sandbox.dir / "bin"
        for folder in (self.home, self.temp, tools):
            folder.mkdir()
        for name in programs:
            (tools / Path(program(name)).name).symlink_to(program(name))
        own = {"HOME": self.home, "TMPDIR": self.temp, "PATH": tools}
        if programs:  # which may be shell scripts
            own["PATH"] = f"{tools}:{os.defpath}"
        self.process = sandbox.start(*COMMAND, "demo", *flags, env=own | (env or {}))

    def running(self):
        """The command line and environment of each live process but the sandbox's own first."""
        found = {}
        for process in self.sandbox.path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if process.name != "1" and (command := (process / "cmdline").read_bytes()):
                    found[int(process.name)] = command + (process / "environ").read_bytes()
        return found

    def wait_for_process(self, words):
        def found():
            assert self.process.poll() is None, self.process.output
            return [pid for pid, text in self.running().items() if words in text]

        return wait_for(found, words, 120, 0.05)[0]

    def wait_for_output(self, pattern):
        def found():
            assert self.process.poll() is None, self.process.output
            return re.search(pattern, self.process.output)

        return wait_for(found, pattern, 240)

    def listeners(self):
        tables = (self.sandbox.path(f"/proc/1/net/{name}") for name in ("tcp", "tcp6"))
        rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()]
        return {row[1].partition(":")[0] for row in rows if row[3] == "0A"}

    def leftovers(self):
        return [*self.running().values(), *self.temp.iterdir(), *self.home.iterdir()]


def test_the_leak_reaches_the_terminal_and_the_webhook_and_ctrl_c_ends_it_all(sandbox):
    with Slack(sandbox) as slack, sandbox.socket() as users_cluster:
        users_cluster.bind(("127.0.0.1", 6379))
        users_cluster.listen()
        (sandbox.dir / "webhook").write_text(f"{slack.url}\n")
        demo = Demo(
            sandbox,
            "--slack-webhook-file=webhook",
            programs=["prometheus", "alertmanager"],
            env={"RAY_ADDRESS": "127.0.0.1:6379", "RAY_memory_usage_threshold": "0.001"},
        )
        named = demo.wait_for_output(
            r"RayProcessMemoryLeak\n  \| RolloutEnv \(pid (\d+),.*\n.*\n  \| Sent to your webhook"
        )
        assert f"RolloutEnv (pid {named[1]}," in slack.wait_for("RayProcessMemoryLeak").text
        assert "Status page: http://127.0.0.1:20265/ " in demo.process.output
        assert "shorter windows" in demo.process.output
        report = json.loads(sandbox.http(20265, "/status.json").body)
        actors = [each for each in report["processes"] if each["role"] == "actor"]
        assert (actors[0]["pid"], len(actors)) == (int(named[1]), 5)
        assert [each["group"] for each in actors if each["token_overflows"]] == ["Generator"]
        assert sum(report["raylets"][0]["spill_bytes"].values()) > 0
        assert demo.listeners() <= {"0100007F", "0000000000000000FFFF00000100007F"}
        assert not any(slack.url.encode() in text for text in demo.running().values())

        for _ in range(3):
            demo.process.kill(signal.SIGINT)
        assert demo.process.wait() == 0
        assert demo.leftovers() == []
        assert "The leak alert came after" in demo.process.output
        assert not re.search(f"{slack.url}|\x1b|Traceback", demo.process.output)
        users_cluster.setblocking(False)
        with pytest.raises(BlockingIOError):
            users_cluster.accept()


def test_without_prometheus_or_its_port_it_runs_the_rest_and_ends_by_itself(sandbox):
    with sandbox.socket() as taken:
        taken.bind(("0.0.0.0", 20265))
        taken.listen()
        demo = Demo(sandbox, "--duration=1")
        assert demo.process.wait(240) == 0, demo.process.output
    assert demo.leftovers() == []
    output = demo.process.output
    assert output.count("Prometheus and Alertmanager are not on PATH") == 1
    assert re.search(r"Status page: http://127.0.0.1:(?!20265)\d+/\n", output)
    assert len(re.findall(r" MiB .* RolloutEnv\n", output)) == 3


@pytest.mark.parametrize(
    ("number", "moment", "status"),
    [(signal.SIGTERM, b"demo.job", 0), (signal.SIGKILL, b"gcs_server", -signal.SIGKILL)],
)
def test_a_signal_while_it_starts_leaves_nothing(sandbox, number, moment, status):
    demo = Demo(sandbox)
    demo.wait_for_process(moment)
    assert list(demo.temp.iterdir())
    demo.process.kill(number)
    assert demo.process.wait() == status
    wait_for(lambda: not demo.leftovers(), "the cleaning up", 60 if status else 0)


def test_a_part_that_dies_is_named_and_the_rest_is_stopped(sandbox):
    demo = Demo(sandbox)
    sandbox.kill(demo.wait_for_process(b"--web.listen-address"))
    assert demo.process.wait() == 1
    assert "ray-memory-exporter: the demo's exporter ended with status -9" in demo.process.output
    assert demo.leftovers() == []


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        ("sys.modules['ray'] = None", "the demo needs Ray, this package's extra `ray`"),
        (
            "import psutil; full = psutil.virtual_memory()._replace(available=1 << 30);"
            " psutil.virtual_memory = lambda: full",
            "the demo needs 1.50 GiB of memory",
        ),
    ],
)
def test_it_does_not_start_without_what_it_needs(sandbox, prepare, words):
    code = f"import sys; {prepare}; from ray_memory_exporter.cli import main; exit(main(['demo']))"
    process = sandbox.start(sys.executable, "-c", code, env={"PATH": os.defpath})
    assert process.wait() == 1
    (line,) = process.output.splitlines()
    assert words in line
