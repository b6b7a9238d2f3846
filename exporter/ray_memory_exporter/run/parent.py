"""What it takes to be the job's parent without being noticed. POSIX only."""

import contextlib
import ctypes
import errno
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.process import BaseProcess
from typing import NoReturn

from ray_memory_exporter.run.messages import Ended, say
from ray_memory_exporter.run.signals import (
    PASSED_ON,
    REQUESTS_TO_PAUSE,
    SPREAD_SECONDS,
    SignalInbox,
    Witness,
    suffer,
)

_PR_SET_CHILD_SUBREAPER = 36
_IMPATIENT_SECONDS = 2.0
_REQUESTS_TO_END = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
_SHUTDOWN_SECONDS = 60.0  # `ray start --block` drains for up to 30, and then exits with 1.
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def step_aside() -> None:
    """Shields the watcher from whatever signal ends the job, so that it can say how that ended."""
    os.setsid()  # out of the terminal's reach
    for number in PASSED_ON:  # Slurm and systemd signal every process.
        signal.signal(number, lambda *_: None)  # The watcher's children would inherit SIG_IGN.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


class Parent:
    START_METHOD = "fork"

    def __init__(self) -> None:
        if sys.platform == "linux":
            # The job's orphans and daemons become our children, and so are still known as its.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._group_witness = Witness(is_in_our_group=True)
        self._name_witness = Witness(is_in_our_group=False)
        self.helpers = (self._group_witness.pid, self._name_witness.pid)
        self._statuses: dict[int | None, int] = {}  # of our own children that have ended
        self._was_asked_to_pause = False
        self._asked_to_end_at = -math.inf

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        self._inbox = SignalInbox()
        try:
            self._job = subprocess.Popen(
                command, env=environment, close_fds=False, preexec_fn=self._inbox.hand_down
            )
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            self._job = subprocess.Popen(  # a script with no #! line, run as a shell would
                ["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]],
                env=environment,
                close_fds=False,
                preexec_fn=self._inbox.hand_down,
            )
        self._pass_on(self._inbox.take(0))  # They may have come before the job could get them.
        return self._job.pid

    def wait_for_job(self, watcher: BaseProcess) -> Ended:
        while not (ended := self._reap(watcher)):
            numbers = self._inbox.take(None)
            if PASSED_ON.intersection(numbers):
                time.sleep(SPREAD_SECONDS)
                to_group, by_name = self._group_witness.signals(), self._name_witness.signals()
                numbers += self._inbox.take(0)
                self._was_asked_to_pause |= bool(REQUESTS_TO_PAUSE.intersection(numbers))
                if _REQUESTS_TO_END.intersection(numbers):
                    self._asked_to_end_at = time.monotonic()
                witnessed = by_name | to_group if self._shares_our_group() else by_name
                self._pass_on([number for number in numbers if number not in witnessed])
        return ended

    def _shares_our_group(self) -> bool:
        try:
            return os.getpgid(self._job.pid) == os.getpgrp()
        except OSError:
            return False

    def _pass_on(self, numbers: Sequence[int]) -> None:
        for number in filter(PASSED_ON.__contains__, numbers):
            with contextlib.suppress(OSError):
                os.kill(self._job.pid, number)  # Until we reap it, the pid is the job's.

    def _reap(self, watcher: BaseProcess) -> Ended | None:
        while (child := os.wait4(-1, os.WNOHANG | os.WUNTRACED))[0]:
            pid, status, usage = child
            if os.WIFSTOPPED(status):
                if pid == self._job.pid:
                    self._pause_too(os.WSTOPSIG(status))
            elif pid == self._job.pid:
                code = os.waitstatus_to_exitcode(status)
                was_asked = time.monotonic() - self._asked_to_end_at < _SHUTDOWN_SECONDS
                return Ended(code, time.time(), usage.ru_maxrss * _MAXRSS_UNIT, was_asked)
            elif pid in (watcher.pid, *self.helpers):
                self._statuses[pid] = os.waitstatus_to_exitcode(status)
                if pid == watcher.pid:
                    say("The watcher has ended. The job goes on unwatched.")
        return None

    def _pause_too(self, number: int) -> None:
        """Stops with the job, but not if it alone got a SIGSTOP: only it will get the SIGCONT."""
        if number in REQUESTS_TO_PAUSE or self._was_asked_to_pause:
            self._was_asked_to_pause = False
            suffer(number)

    def wait_for_watcher(
        self, watcher: BaseProcess, seconds: float, told: Callable[[], int | None] = lambda: None
    ) -> int | None:
        """Returns its exit status, or None if it had to be killed. Ctrl-C shortens the wait.

        `told` gives the status of a watcher that stays, and has woken us with SIGCHLD to say so.
        """
        assert watcher.pid
        deadline = time.monotonic() + seconds
        while watcher.pid not in self._statuses:
            pid, status = os.waitpid(watcher.pid, os.WNOHANG)
            if pid:
                return os.waitstatus_to_exitcode(status)
            if (gate := told()) is not None:
                return gate
            if (left := deadline - time.monotonic()) <= 0:
                os.kill(watcher.pid, signal.SIGKILL)
                return None
            os.kill(watcher.pid, signal.SIGCONT)
            if signal.SIGINT in self._inbox.take(left):
                deadline = min(deadline, time.monotonic() + _IMPATIENT_SECONDS)
        return self._statuses[watcher.pid]

    def exit(self, status: int) -> NoReturn:
        for witness in set(self.helpers) - self._statuses.keys():
            os.kill(witness, signal.SIGKILL)
            os.waitpid(witness, 0)
        if status < 0:
            suffer(-status)
        os._exit(status if status >= 0 else 128 - status)  # A container's pid 1 is immune.
