"""A child Python process that answers requests, for work that could hang the whole interpreter."""

import contextlib
import faulthandler
import marshal
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray_memory_exporter.support.process_title import set_title

_KILLED = (-9, -15)  # by SIGKILL or SIGTERM, which we never send


class HelperEnded(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(f"its process ended with status {status}")
        self.status = status


class HelperProcess:
    """Starts on the first request. A request blocks until the child answers or has truly ended,
    so a second child is never started beside one that is stuck in the kernel."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self, request: Any) -> Any:
        """Raises `HelperEnded` if the child ends over it."""
        message = marshal.dumps(request)
        try:
            return self._ask(message)
        except HelperEnded as ended:
            if ended.status not in _KILLED:
                raise
        # Not the request's fault. While it starts, the child is a `python` like any other to pkill.
        return self._ask(message)

    def _ask(self, message: bytes) -> Any:
        child = self._child = self._child or subprocess.Popen(
            [sys.executable, "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # `-m` imports from the working directory first: make that the package's own.
            cwd=Path(__file__).absolute().parents[2],
        )
        assert child.stdin and child.stdout
        try:
            child.stdin.write(message)
            child.stdin.flush()
            return marshal.load(child.stdout)
        except (OSError, EOFError, ValueError):
            self.stop()
            raise HelperEnded(child.returncode) from None

    def stop(self) -> None:
        child, self._child = self._child, None
        if child and child.stdin and child.stdout:
            with contextlib.suppress(OSError):
                child.stdin.close()
            child.wait()
            child.stdout.close()


def serve(role: str, answer: Callable[[Any], Any], deadline: float) -> None:
    """The child's side. It exits when its input closes, however the exporter ended, and when one
    request outlasts the deadline, even in code that holds the interpreter's lock."""
    set_title(role)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library's stray print must not corrupt the replies.
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def receive() -> None:
        with contextlib.suppress(OSError, EOFError, ValueError):
            while True:
                requests.put(marshal.load(sys.stdin.buffer))
        os._exit(0)

    threading.Thread(target=receive, daemon=True).start()
    while True:
        request = requests.get()
        faulthandler.dump_traceback_later(deadline, exit=True)
        reply = answer(request)
        faulthandler.cancel_dump_traceback_later()
        marshal.dump(reply, replies)
        replies.flush()
