"""A private network, pid and mount namespace for one test.

Nothing in it can reach the network, ports cannot clash, an exporter inside sees only the test's
own processes, and closing it ends them all. The test stays outside and borrows sockets from it.
"""

import functools
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
UNSHARE = [
    "unshare",
    *([] if os.geteuid() == 0 else ["--user", "--map-root-user"]),
    *["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"],
]


@functools.cache
def _why_no_namespaces():
    if not shutil.which("unshare"):
        return "util-linux's unshare is not installed"
    result = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    return result.stderr.strip() if result.returncode else ""


def wait_for(condition, what, timeout=60, interval=0.05):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up after {timeout} s waiting for {what}"
        time.sleep(interval)
    return value


class Process:
    """A process in a sandbox. `pid` is the number that it has there."""

    def __init__(self, sandbox, pid, log):
        self.sandbox, self.pid, self.log = sandbox, pid, log

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def poll(self):
        return self.sandbox.request(do="poll", pid=self.pid)[0]["code"]

    def kill(self, number=signal.SIGKILL):
        self.sandbox.kill(self.pid, number)

    def wait(self, timeout=60):
        wait_for(lambda: self.poll() is not None, f"the end of {self.log.name}", timeout, 0.02)
        return self.poll()


class Sandbox:
    def __init__(self):
        if reason := _why_no_namespaces():
            pytest.skip(f"needs root or user namespaces to isolate its processes: {reason}")
        # Not pytest's tmp_path: Ray's socket paths must fit in 107 bytes.
        self.dir = Path(tempfile.mkdtemp(prefix="rm", dir="/tmp"))
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.dir),
            "LANG": "C.UTF-8",
            "PYTHONUNBUFFERED": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            # In /tmp/ray, `ray.init()` would find the address of the developer's own cluster.
            "RAY_TMPDIR": str(self.dir),
        }
        self._lock = threading.Lock()
        self._started = 0
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        init = [sys.executable, "-I", Path(__file__).with_name("sandbox_init.py")]
        with theirs:
            self._unshare = subprocess.Popen(
                [*UNSHARE, *init, str(theirs.fileno())], pass_fds=[theirs.fileno()]
            )
        self.request(do="poll", pid=0)
        pid = self._unshare.pid
        self.init_pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._channel.close()
        self._unshare.wait(60)
        shutil.rmtree(self.dir, ignore_errors=True)

    def request(self, fds=(), **request):
        with self._lock:
            socket.send_fds(self._channel, [json.dumps(request).encode()], list(fds))
            message, given, _, _ = socket.recv_fds(self._channel, 1 << 16, 1)
        answer = json.loads(message)
        if "errno" in answer:
            raise OSError(answer["errno"], answer["error"])
        return answer, given

    def path(self, inside):
        """Where a path of the sandbox's own mounts, `/proc` among them, is seen from outside."""
        return Path(f"/proc/{self.init_pid}/root{inside}")

    def start(self, *argv, env=None, cwd=None):
        """Start a process; its standard output and error go to one file."""
        self._started += 1
        log = self.dir / f"{self._started}-{Path(argv[0]).name}.log"
        with open(os.devnull) as stdin, log.open("ab") as output:
            answer, _ = self.request(
                [stdin.fileno(), output.fileno(), output.fileno()],
                do="spawn",
                argv=[str(word) for word in argv],
                env={name: str(value) for name, value in (self.env | (env or {})).items()},
                cwd=str(cwd or self.dir),
            )
        return Process(self, answer["pid"], log)

    def run(self, *argv, timeout=120, **options):
        """Run a process to a successful end and return its output."""
        process = self.start(*argv, **options)
        assert process.wait(timeout) == 0, process.output
        return process.output

    def kill(self, pid, number=signal.SIGKILL):
        self.request(do="kill", pid=pid, signal=int(number))

    def socket(self):
        """An unconnected TCP socket of the sandbox's network, to connect or to listen on."""
        return socket.socket(fileno=self.request(do="socket")[1][0])

    def connect(self, port, timeout=30):
        connection = self.socket()
        connection.settimeout(timeout)
        try:
            connection.connect(("127.0.0.1", port))
        except OSError:
            connection.close()
            raise
        return connection

    def listening(self, port):
        try:
            self.connect(port).close()
        except ConnectionRefusedError:
            return False
        return True

    def http(self, port, path, method="GET", body=None, headers=None, timeout=30):
        """One request to a server in the sandbox. The response has its content in `.body`."""
        client = http.client.HTTPConnection("127.0.0.1", port)
        with self.connect(port, timeout) as client.sock:
            client.request(method, path, body, headers or {})
            response = client.getresponse()
            response.body = response.read()
        return response
