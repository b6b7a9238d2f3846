"""The job's parent on Windows, where the console gives Ctrl-C to each of its processes."""

import ctypes
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from multiprocessing.process import BaseProcess
from typing import NoReturn

from ray_memory_exporter.run.messages import Ended


def step_aside() -> None:
    """Leaves Ctrl-C and Ctrl-Break to the job."""
    for number in (signal.SIGINT, getattr(signal, "SIGBREAK", signal.SIGINT)):
        signal.signal(number, lambda *_: None)


class Parent:
    START_METHOD = "spawn"
    helpers = ()

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        step_aside()
        # Windows itself would prefer a python.exe beside ours to the one on PATH, and find no .bat.
        command = shutil.which(command[0]) or command[0], *command[1:]
        self._job = subprocess.Popen(command, env=environment, close_fds=False)
        return self._job.pid

    def wait_for_job(self, watcher: BaseProcess) -> Ended:
        return Ended(self._job.wait(), time.time())

    def wait_for_watcher(self, watcher: BaseProcess, seconds: float, *_: object) -> int | None:
        watcher.join(seconds)
        status = watcher.exitcode
        watcher.kill()
        return status

    def exit(self, status: int) -> NoReturn:
        os._exit(ctypes.c_int32(status).value)
