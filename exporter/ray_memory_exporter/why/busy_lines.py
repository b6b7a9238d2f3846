"""Where a process that has no agent spends its time, if py-spy is there and may read it."""

import contextlib
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Iterator

from ray_memory_exporter.why.recording import Frame

_FRAME = re.compile(r"([^;]+?) \(([^;]+):(\d+)\)")
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3\.\d+/|^(<|(python/)?ray/)")
_MOST_LINES = 3
_PATIENCE = 5.0


@contextlib.contextmanager
def sample_busy_lines(pid: int, seconds: float) -> Iterator[list[Frame]]:
    """Runs py-spy, which never pauses the process, and fills the list when the block ends."""
    found: list[Frame] = []
    folders = os.pathsep.join((sysconfig.get_path("scripts"), *os.get_exec_path()))
    if not (program := shutil.which("py-spy", path=folders)):
        yield found
        return
    with tempfile.NamedTemporaryFile("r", errors="replace") as stacks:
        command = [program, "record", "--nonblocking", "--full-filenames", "--format=raw"]
        command += ["--rate=25", f"--duration={max(1, int(seconds) - 1)}"]
        command += [f"--pid={pid}", f"--output={stacks.name}"]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet) as py_spy:
            try:
                yield found
                with contextlib.suppress(subprocess.TimeoutExpired):
                    py_spy.wait(_PATIENCE)
            finally:
                py_spy.kill()
        found += _busiest(stacks.read())


def _busiest(stacks: str) -> list[Frame]:
    """Returns the user's lines seen most. Each input line is a stack and its count."""
    counts: Counter[Frame] = Counter()
    for stack, _, count in (line.rpartition(" ") for line in stacks.splitlines()):
        frames = [Frame(file, int(line), name) for name, file, line in _FRAME.findall(stack)]
        users = [frame for frame in frames if not _LIBRARY.search(frame.file)]
        if users and count.isdigit():
            counts[users[-1]] += int(count)
    return [frame for frame, _ in counts.most_common(_MOST_LINES)]
