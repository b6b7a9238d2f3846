"""The `demo` command as a user runs it, in a sandbox that shows whatever it leaves behind."""

import contextlib
import json
import os
import re
import signal
import sys

import pytest

from harness.exporter import COMMAND
from harness.sandbox import wait_for
from harness.slack import Slack

pytestmark = pytest.mark.ray


class Demo:
    def __init__(self, sandbox, *flags, env=None):
        self.sandbox, self.home, self.temp = sandbox, sandbox.dir / "home", sandbox.dir / "t"
        for folder in (self.home, self.temp):
            folder.mkdir()
        own = {"HOME": self.home, "TMPDIR": self.temp}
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
        return [*self.running().values(), *self.temp.iterdir(), *self.home.glob(".ray*")]


@pytest.mark.slow
def test_the_leak_reaches_the_terminal_and_the_webhook_and_ctrl_c_ends_it_all(sandbox):
    with Slack(sandbox) as slack:
        (sandbox.dir / "webhook").write_text(f"{slack.url}\n")
        demo = Demo(sandbox, "--slack-webhook-file=webhook")
        port = int(demo.wait_for_output(r"open http://127.0.0.1:(\d+),")[1])
        named = demo.wait_for_output(r"RolloutEnv \(pid (\d+),.* grows")
        slack.wait_for(f"RolloutEnv (pid {named[1]},")
        report = json.loads(sandbox.http(port, "/status.json").body)
        actors = [each for each in report["processes"] if each["role"] == "actor"]
        assert (actors[0]["pid"], len(actors)) == (int(named[1]), 5)
        assert [each["group"] for each in actors if each["token_overflows"]] == ["Generator"]
        assert not any(slack.url.encode() in text for text in demo.running().values())
        why = sandbox.run(*COMMAND, "why", "--seconds=5")
        assert "self._kept" in why

        for _ in range(3):
            sandbox.kill(-demo.process.pid, signal.SIGINT)
        assert demo.process.wait() == 0
    print(demo.process.output, why, sandbox.run(*COMMAND, "report", env={"HOME": demo.home}))
    wait_for(lambda: not demo.leftovers(), "the cleaning up")
    assert re.search(r"RolloutEnv \(3 processes\): .* growing .*\n.*", demo.process.output)
    assert "and spilled" in demo.process.output
    assert not re.search(f"{slack.url}|Traceback", demo.process.output)


@pytest.mark.extended
def test_it_keeps_apart_from_the_users_cluster_and_ends_by_itself_with_a_report(sandbox):
    with sandbox.socket() as users_cluster:
        users_cluster.bind(("127.0.0.1", 6379))
        users_cluster.listen()
        users = {"RAY_ADDRESS": "127.0.0.1:6379", "RAY_memory_usage_threshold": "0.001"}
        demo = Demo(sandbox, "--duration=3", env=users)
        demo.wait_for_output("step 0")
        listeners = demo.listeners()
        assert demo.process.wait(240) == 0, demo.process.output
        users_cluster.setblocking(False)
        with pytest.raises(BlockingIOError):
            users_cluster.accept()
    assert listeners <= {"0100007F", "0000000000000000FFFF00000100007F"}
    wait_for(lambda: not demo.leftovers(), "the cleaning up")
    assert "RolloutEnv (3 processes)" in demo.process.output
    assert demo.process.output.splitlines()[-1].startswith("ray-memory-exporter: Report: ")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_it_starts_leaves_nothing(sandbox, number):
    demo = Demo(sandbox)
    demo.wait_for_process(b"gcs_server")
    assert list(demo.temp.iterdir())
    demo.process.kill(number)
    demo.process.wait()
    wait_for(lambda: not demo.leftovers(), "the cleaning up")


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        ("sys.modules['ray'] = None", "the demo needs Ray, this package's extra `ray`"),
        (
            "import psutil; full = psutil.virtual_memory()._replace(available=1 << 30);"
            " psutil.virtual_memory = lambda: full",
            "the demo needs 1.46 GiB of memory",
        ),
    ],
)
def test_it_does_not_start_without_what_it_needs(sandbox, prepare, words):
    code = f"import sys; {prepare}; from ray_memory_exporter.cli import main; exit(main(['demo']))"
    process = sandbox.start(sys.executable, "-c", code, env={"PATH": os.defpath})
    assert process.wait() == 1
    (line,) = process.output.splitlines()
    assert words in line
