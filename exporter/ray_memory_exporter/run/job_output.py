"""What the job printed, as far as it can be read without standing between it and its reader."""

import contextlib
import glob
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ray_memory_exporter.support.text import OWN_LINE


class OutputFile(NamedTuple):
    path: str  # It may have been deleted.
    start: int  # its size before the job
    reader: BinaryIO

    def tail(self, most: int) -> bytes:
        """Returns the job's last bytes, without the lines of `run` itself."""
        self.reader.seek(max(self.start, self.reader.seek(0, os.SEEK_END) - most))
        lines = self.reader.read(most).splitlines(keepends=True)
        return b"".join(line for line in lines if OWN_LINE.encode() not in line)


def output_files() -> list[OutputFile]:
    """Returns the files that our output and errors go to, directly or by `tee`. Linux only."""
    files = {}
    for own in ("/proc/self/fd/1", "/proc/self/fd/2"):
        with contextlib.suppress(OSError):
            for link in _files_of_tee(own) if stat.S_ISFIFO(os.stat(own).st_mode) else [own]:
                if os.path.isfile(link):
                    if (path := os.readlink(link)) not in files:
                        reader = open(link, "rb")  # noqa: SIM115
                        files[path] = OutputFile(path, os.stat(link).st_size, reader)
                    break  # Any further file of `tee` is a copy.
    return list(files.values())


def _files_of_tee(pipe_link: str) -> Iterator[str]:
    pipe = os.readlink(pipe_link)
    for process in glob.glob("/proc/[0-9]*"):
        with contextlib.suppress(OSError):
            reads_the_pipe = os.readlink(f"{process}/fd/0") == pipe
            if reads_the_pipe and Path(process, "comm").read_bytes() == b"tee\n":
                numbers = sorted(map(int, os.listdir(f"{process}/fd")), reverse=True)
                yield from (f"{process}/fd/{number}" for number in numbers if number > 2)
