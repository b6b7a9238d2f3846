"""Makes the process between the shell and the job invisible to signals. POSIX only.

The job stays in the supervisor's process group, so the terminal's Ctrl-C, Ctrl-Z and changes of
size reach it directly. A signal that was sent to the supervisor alone must be passed on, and one
that was sent to the whole group must not be, or the job would get it twice. A signal does not say
which it is. So another member of the group, a witness, is asked whether it got the signal too.

A signal that was sent by name, or to every process, must not be passed on either: the job got it
if it was meant to, and may even be the sender. A second witness tells of those. It is outside the
group, and looks exactly like the supervisor in `ps`.
"""

import os
import resource
import select
import signal
import socket
from typing import NoReturn

from ray_memory_exporter.run.descriptors import release_inherited
from ray_memory_exporter.support.process_title import set_title

_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP", "SIGSYS")
_NOT_PASSED_ON = ("SIGKILL", "SIGSTOP", "SIGCHLD", "SIGPIPE", "SIGXFSZ", *_FAULTS)
PASSED_ON = signal.valid_signals() - {signal.Signals[name] for name in _NOT_PASSED_ON}
REQUESTS_TO_PAUSE = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
# Slurm and systemd signal a job's processes one after another.
SPREAD_SECONDS = 0.03
_ANSWER_SECONDS = 1.0


class Witness:
    """A child that blocks every signal, and ends when the supervisor does."""

    def __init__(self, is_in_our_group: bool) -> None:
        self._channel, theirs = socket.socketpair()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        self.pid = os.fork()
        if not self.pid:
            self._channel.close()
            if is_in_our_group:
                set_title("signal-witness")
            _testify(theirs)
        if not is_in_our_group:
            os.setpgid(self.pid, self.pid)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        theirs.close()
        self._channel.settimeout(_ANSWER_SECONDS)

    def signals(self) -> set[int]:
        """Those that it got since it was last asked."""
        try:
            self._channel.send(b"?")
            return set(self._channel.recv(1024))
        except OSError:
            return set()


def _testify(channel: socket.socket) -> NoReturn:
    try:
        release_inherited()
        os.close(2)
        while channel.recv(1):
            got = {0}  # An answer is never empty.
            while pending := signal.sigpending():
                got.add(signal.sigwait(pending))
            channel.send(bytes(got))
    finally:
        os._exit(0)


class SignalInbox:
    """The signals that this process gets from now on, in place of their usual effect."""

    def __init__(self) -> None:
        self._reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        caught = (*PASSED_ON, signal.SIGCHLD)
        before = {number: signal.signal(number, lambda *_: None) for number in caught}
        self._ignored = [n for n, handler in before.items() if handler == signal.SIG_IGN]
        self._blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, caught)

    def take(self, timeout: float | None) -> list[int]:
        is_ready = select.select([self._reader], [], [], timeout)[0]
        return list(os.read(self._reader, 1024)) if is_ready else []

    def hand_down(self) -> None:
        """In the job, before its program starts: what `nohup` and the like had set up."""
        signal.set_wakeup_fd(-1)
        for number in (*PASSED_ON, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN if number in self._ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._blocked)


def suffer(number: int) -> None:
    """Be stopped or ended by the signal that stopped or ended the job, as the shell expects."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the job's core file.
    if number in (signal.SIGKILL, signal.SIGSTOP):
        signal.raise_signal(number)
        return
    handler = signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.signal(number, handler)
