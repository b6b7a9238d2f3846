"""The part of launch.py that is sent to each node: it keeps one exporter running there.

    ray_memory_keeper.py RAYLET_PID start [EXPORTER FLAGS] < packages.zip    prints HOST:PORT
    ray_memory_keeper.py RAYLET_PID stop

It leaves the Ray worker that starts it. Ray's killer chooses among its workers only, so it can
never choose the exporter. Only the standard library is used, as a node may have nothing else.
"""

import contextlib
import fcntl
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

_USUAL_PORT = 20265
_START_SECONDS = 90.0
_POLL_SECONDS = 5.0
# After the last raylet: time for Prometheus to learn of its end.
_LINGER_SECONDS = 300.0


def _raylet_flag(pid: int | str, name: str) -> str:
    """Empty if the process is no raylet, or has ended."""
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
    def __init__(self, raylet: int) -> None:
        self._raylet = raylet
        self._session = _raylet_flag(raylet, "session_dir")
        self._host = _raylet_flag(raylet, "node_ip_address")
        if not self._session or not self._host:
            sys.exit(f"process {raylet} is no raylet: is this worker in a container of its own?")
        # One exporter for all the raylets that it can see. Ray's folder may be shared by machines.
        place = f"{socket.gethostname()}-{os.stat('/proc/self/ns/pid').st_ino}"
        self._folder = Path(self._session, "ray-memory-exporter", place)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._state, self._log = self._folder / "state.json", self._folder / "exporter.log"
        # Held by the keeper and its exporter, and so free exactly when both have ended.
        self._lock = os.open(self._folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._environment = dict(os.environ)

    def start(self, flags: list[str], packages: bytes) -> str:
        if self._take_lock():
            self._state.unlink(missing_ok=True)
            self._unpack(packages)
            if os.fork() == 0:
                self._detach()
                self._rename()
                self._keep(flags)
                sys.exit(0)
            os.close(self._lock)
            self._lock = os.open(self._folder / "lock", os.O_RDWR)
        _wait(lambda: self._state.exists() or self._take_lock(), _START_SECONDS)
        if not self._state.exists():
            cause = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            if "No module named ray_memory_exporter" in cause:
                cause = "the exporter is not installed there; pass --packages"
            sys.exit(cause or f"the exporter did not start; see {self._log}")
        return str(json.loads(self._state.read_bytes())["address"])

    def stop(self) -> str:
        if self._take_lock():
            return "no exporter was running"
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            os.killpg(json.loads(self._state.read_bytes())["process_group"], signal.SIGTERM)
        _wait(self._take_lock, 30)
        if not self._take_lock():
            sys.exit("the exporter has not ended yet")
        return "stopped"

    def _take_lock(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _unpack(self, packages: bytes) -> None:
        if packages:
            folder = self._folder / "packages"
            shutil.rmtree(folder, ignore_errors=True)
            zipfile.ZipFile(io.BytesIO(packages)).extractall(folder)
            self._environment["PYTHONPATH"] = str(folder)

    def _detach(self) -> None:
        os.setsid()  # Ray ends a worker's process group with the worker.
        os.chdir(self._folder)
        with open(os.devnull) as nothing, self._log.open("ab") as log:
            for number, file in enumerate((nothing, log, log)):
                os.dup2(file.fileno(), number)
        # Ray marks its workers as the kernel's first victims, and their children inherit the mark.
        try:
            raylets = Path(f"/proc/{self._raylet}/oom_score_adj").read_text()
            Path("/proc/self/oom_score_adj").write_text(raylets)
        except OSError as error:
            print(f"The kernel may kill the exporter early: {error}", flush=True)

    def _rename(self) -> None:
        """Takes the exporter's name in `ps`, which a job's `pkill ray` or `pkill python` spares."""
        sys.path.insert(0, str(self._folder / "packages"))
        with contextlib.suppress(ImportError):  # Then the exporter will not start, and say why.
            from ray_memory_exporter.support.process_title import set_title

            set_title("keeper")

    def _keep(self, flags: list[str]) -> None:
        exporter, port = self._run(_USUAL_PORT, flags)
        if not port:
            exporter, port = self._run(0, flags)
        if not port:
            return
        host = f"[{self._host}]" if ":" in self._host else self._host
        draft = self._state.with_suffix(".new")
        state = {"address": f"{host}:{port}", "process_group": os.getpid()}
        last_seen = time.monotonic()
        try:
            draft.write_text(json.dumps(state))
            draft.replace(self._state)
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
        """The exporter and the port that it got, which is 0 if it did not start."""
        # Beside Ray's sessions, which is where a container has a volume if it has one.
        incidents = Path(self._session).with_name("ray-memory-incidents") / socket.gethostname()
        defaults = [
            f"--web.listen-address=:{port}",
            f"--incidents.directory={incidents}",
            f"--history.directory={self._folder / 'history'}",
        ]
        flags = [*defaults, *flags, "--log.level=info"]  # A line of that level gives the port.
        with self._log.open("rb") as log:
            log.seek(0, os.SEEK_END)
            exporter = subprocess.Popen(
                [sys.executable, "-m", "ray_memory_exporter", *flags],
                env=self._environment,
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


def main(raylet: str, action: str, *flags: str) -> None:
    keeper = Keeper(int(raylet))
    print(keeper.stop() if action == "stop" else keeper.start(list(flags), sys.stdin.buffer.read()))


if __name__ == "__main__":
    main(*sys.argv[1:])
