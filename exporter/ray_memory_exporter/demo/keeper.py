"""Owns the demo's processes and its temporary folder, so that neither outlives the demo.

The keeper is a process of its own, outside the terminal's reach. It starts what the demo asks for,
and cleans up when the pipe from the demo closes, as it does even when the demo gets SIGKILL.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from ray_memory_exporter.errors import UserError

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 10.0
_LONGEST_TEMP_PATH = 20  # Ray's socket paths lie under it, and must fit in 103 bytes.


class Keeper:
    """The demo's end of the pipe. Use as a context manager."""

    def __enter__(self) -> "Keeper":
        self._started: list[psutil.Process] = []
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(__file__).parents[2],  # so that no file of the user's is taken for a module
            start_new_session=True,
        )
        try:
            self.folder = Path(self._ask(do="make_folder"))
        except UserError:
            self._process.communicate()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        if self._process.returncode:  # It was killed itself.
            _end(self._started, self._started)
            shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        pid = self._ask(do="start", name=name, command=command, environment=dict(environment))
        with contextlib.suppress(psutil.Error):
            self._started.append(psutil.Process(pid))

    def check(self) -> None:
        """Raises UserError if one of the processes has ended."""
        for name, status in self._ask(do="list_ended").items():
            lines = (self.folder / f"{name}.log").read_text(errors="replace").strip().splitlines()
            words = f"; its last line: {lines[-1].strip():.400}" if lines else ""
            raise UserError(f"the demo's {name} ended with status {status}{words}")

    def _ask(self, **request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            answer = json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            raise UserError("the process that keeps the demo's servers has ended") from None
        if "error" in answer:
            raise UserError(answer["error"])
        return answer["value"]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _end(children: Sequence[psutil.Process], roots: Sequence[psutil.Process]) -> None:
    """SIGTERM first, since a raylet that is killed would alarm any other exporter on the node."""
    known = set(children)

    def living() -> list[psutil.Process]:
        for root in roots:
            with contextlib.suppress(psutil.Error):
                known.update(root.children(recursive=True))
        return [process for process in known if _is_alive(process)]

    def send(processes: Sequence[psutil.Process], how: str) -> None:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                getattr(process, how)()

    def wait(processes: Sequence[psutil.Process], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.05)

    living()
    send(children, "terminate")
    wait(children, _GRACE_SECONDS)
    send(rest := living(), "terminate")
    wait(rest, 1.0)
    deadline = time.monotonic() + _GRACE_SECONDS
    while (rest := living()) and time.monotonic() < deadline:
        send(rest, "kill")
        wait(rest, 1.0)


class _Kept:
    def __init__(self) -> None:
        self.folder = ""
        self.children: dict[str, subprocess.Popen[bytes]] = {}

    def make_folder(self) -> str:
        parent = tempfile.gettempdir()
        if len(os.fsencode(parent)) > _LONGEST_TEMP_PATH and os.path.isdir("/tmp"):
            parent = "/tmp"
        self.folder = tempfile.mkdtemp(prefix="raymem-", dir=parent)
        return self.folder

    def start(self, name: str, command: list[str], environment: dict[str, str]) -> int:
        with open(os.path.join(self.folder, f"{name}.log"), "wb") as log:
            self.children[name] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=environment,
                start_new_session=True,
            )
        return self.children[name].pid

    def list_ended(self) -> dict[str, int]:
        statuses = {name: child.poll() for name, child in self.children.items()}
        return {name: status for name, status in statuses.items() if status is not None}

    def clean_up(self) -> None:
        running = [psutil.Process(c.pid) for c in self.children.values() if c.poll() is None]
        _end(running, [psutil.Process()])
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


def main() -> None:
    for number in STOP_SIGNALS:  # The demo gets them too, and then closes the pipe.
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":  # Orphans of Ray's processes stay within reach.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    kept = _Kept()
    try:
        for line in sys.stdin:
            request = json.loads(line)
            try:
                answer = {"value": getattr(kept, request.pop("do"))(**request)}
            except OSError as error:
                answer = {"error": f"the demo cannot start: {error}"}
            os.write(sys.stdout.fileno(), json.dumps(answer).encode() + b"\n")
    except OSError:
        pass  # The demo was killed in mid-request.
    finally:
        kept.clean_up()


if __name__ == "__main__":
    main()
