"""Runs the program of --guard.hook."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import duration


class Hook:
    """The user's program, run with no shell, under a deadline, with a notice on its input."""

    def __init__(self, program: str, timeout: float) -> None:
        path = os.path.expanduser(program)
        found = shutil.which(path) or shutil.which(os.path.abspath(path))
        if found is None:
            problem = "is not an executable file" if os.path.exists(path) else "does not exist"
            hint = "; it takes no arguments, so put those in a script" if " " in program else ""
            raise UserError(f"the guard's hook {program} {problem}{hint}")
        self._program, self._timeout = os.path.abspath(found), timeout
        self._running: set[subprocess.Popen[bytes]] = set()

    def run(self, notice: Notice) -> str | None:
        """Waits for it. Returns what went wrong, if anything did."""
        try:
            # Standard output may be the job's, and is not ours to write to.
            process = subprocess.Popen(
                [self._program], stdin=subprocess.PIPE, stdout=sys.stderr, start_new_session=True
            )
        except OSError as error:
            return f"could not be started ({error.strerror})"
        self._running.add(process)
        try:
            process.communicate(json.dumps(notice.to_json()).encode() + b"\n", self._timeout)
        except subprocess.TimeoutExpired:
            _kill(process)
            process.wait()
            return f"was killed after {duration(self._timeout)}"
        finally:
            self._running.discard(process)
        return f"failed with status {process.returncode}" if process.returncode else None

    def stop(self) -> None:
        """Gives running hooks two seconds and kills them, since nothing else would after this."""
        for process in self._running.copy():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
            _kill(process)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:  # Until it is reaped, its group's id cannot be reused.
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
