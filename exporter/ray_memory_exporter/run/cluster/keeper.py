"""For deploy/ray/launch.py: keeps one exporter running on a node, for as long as its Ray does."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ray_memory_exporter.agent.plan import LIBRARY, detach, place
from ray_memory_exporter.run.cluster.detached import stop_being_a_worker
from ray_memory_exporter.run.cluster.lead import write_whole
from ray_memory_exporter.support.errors import UserError

_USUAL_PORT = 20265
_START_SECONDS = 90.0
_POLL_SECONDS = 5.0
# After the last raylet: time for Prometheus to learn of its end.
_LINGER_SECONDS = 300.0


def _raylet_flag(pid: int | str, name: str) -> str:
    """Returns the value of a raylet's flag, or "" if the process is no raylet or has ended."""
    with contextlib.suppress(OSError):
        if Path(f"/proc/{pid}/comm").read_bytes() == b"raylet\n":
            words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes())
            return match[1] if (match := re.search(rf"\0--{name}=([^\0]*)", words)) else ""
    return ""


def _wait(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)


class Keeper:
    """A Ray task calls `start` and `stop`, which raise `UserError` with the cause of a failure."""

    def __init__(self, raylet: int) -> None:
        self._raylet = raylet
        self._session = _raylet_flag(raylet, "session_dir")
        self._host = _raylet_flag(raylet, "node_ip_address")
        if not self._session or not self._host:
            raise UserError(f"process {raylet} is no raylet: is the worker in its own container?")
        # One exporter for all the raylets that it can see. Ray's folder may be shared by machines.
        self._folder = Path(self._session, "ray-memory-exporter", place())
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._state, self._log = self._folder / "state.json", self._folder / "exporter.log"
        # Held by the keeper and its exporter, and so free exactly when both have ended.
        self._lock = os.open(self._folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)

    def start(self, flags: list[str]) -> str:
        """Returns the exporter's HOST:PORT."""
        if self._take_lock():
            self._state.unlink(missing_ok=True)
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            detach("keeper", str(self._raylet), *flags)
        _wait(self._state.exists, _START_SECONDS)
        if self._state.exists() and (
            address := json.loads(self._state.read_bytes()).get("address")
        ):
            return str(address)
        cause = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise UserError(cause or f"the exporter did not start; see {self._log}")

    def stop(self) -> str:
        if self._take_lock():
            return "no exporter was running"
        with contextlib.suppress(FileNotFoundError, KeyError, ProcessLookupError):
            os.killpg(json.loads(self._state.read_bytes())["process_group"], signal.SIGTERM)
        _wait(self._take_lock, 30)
        if not self._take_lock():
            raise UserError("the exporter has not ended yet")
        return "stopped"

    def _take_lock(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _write_state(self, **state: object) -> None:
        write_whole(self._state, json.dumps(state).encode())

    def keep(self, flags: list[str]) -> None:
        if not self._take_lock():
            return
        # Ray may drop its own copy from its cache while the exporter still runs.
        shutil.rmtree(self._folder / "library", ignore_errors=True)
        shutil.copytree(LIBRARY, self._folder / "library")
        exporter, port = self._run(_USUAL_PORT, flags)
        if not port:
            exporter, port = self._run(0, flags)
        if not port:
            self._write_state()
            return
        host = f"[{self._host}]" if ":" in self._host else self._host
        last_seen = time.monotonic()
        try:
            self._write_state(address=f"{host}:{port}", process_group=os.getpgrp())
            while time.monotonic() - last_seen < _LINGER_SECONDS:
                time.sleep(_POLL_SECONDS)
                if self._ray_is_running():
                    last_seen = time.monotonic()
                if exporter.poll() is not None:
                    with contextlib.suppress(OSError):  # no memory to fork: try at the next turn
                        exporter, _ = self._run(port, flags)
        finally:
            exporter.terminate()

    def _run(self, port: int, flags: list[str]) -> tuple["subprocess.Popen[bytes]", int]:
        """Starts the exporter. Returns it with its port, which is 0 if it did not start."""
        # Beside Ray's sessions, which is where a container has a volume if it has one.
        incidents = Path(self._session).with_name("ray-memory-incidents") / socket.gethostname()
        defaults = [
            f"--web.listen-address=:{port}",
            f"--incidents.directory={incidents}",
            f"--history.directory={self._folder / 'history'}",
        ]
        flags = [*defaults, *flags, "--log.level=info"]  # A line of that level gives the port.
        with self._log.open("ab") as output, self._log.open("rb") as log:
            log.seek(0, os.SEEK_END)
            exporter = subprocess.Popen(
                [sys.executable, "-m", "ray_memory_exporter", *flags],
                env={**os.environ, "PYTHONPATH": str(self._folder / "library")},
                cwd=self._folder,
                stdout=output,
                stderr=output,
                pass_fds=[self._lock],
            )
            said, deadline = b"", time.monotonic() + _START_SECONDS
            while exporter.poll() is None and time.monotonic() < deadline:
                said += log.read()
                if match := re.search(rb" is listening on \S*:(\d+)\n", said):
                    return exporter, int(match[1])
                time.sleep(0.1)
        exporter.kill()
        exporter.wait()
        return exporter, 0

    def _ray_is_running(self) -> bool:
        if _raylet_flag(self._raylet, "session_dir") == self._session:
            return True
        for pid in filter(str.isdigit, os.listdir("/proc")):
            if _raylet_flag(pid, "session_dir") == self._session:
                self._raylet = int(pid)
                return True
        return False


def main(raylet: str, *flags: str) -> None:
    stop_being_a_worker("keeper", int(raylet))
    Keeper(int(raylet)).keep(list(flags))
