"""The descriptors that `run` inherits belong to the job."""

import contextlib
import os
import stat
import sys
from typing import BinaryIO, NamedTuple


def reserve_standard() -> None:
    """One that came closed stays closed for the job, and never becomes a pipe of ours."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)


def release_inherited() -> None:
    """All but standard error. Whoever is at the other end of a pipe must see the job close it."""
    if sys.platform == "win32":
        return
    with open(os.devnull, "r+b") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if descriptor != 2 and os.get_inheritable(descriptor):
                    os.dup2(nothing.fileno(), descriptor)


class OutputFile(NamedTuple):
    path: str  # It may have been deleted.
    start: int  # its size before the job
    reader: BinaryIO

    def tail(self, most: int) -> bytes:
        self.reader.seek(max(self.start, self.reader.seek(0, os.SEEK_END) - most))
        return self.reader.read(most)


def output_files() -> list[OutputFile]:
    """Standard output and error, where they are files: only these can be read unnoticed."""
    files = {}
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            status, link = os.fstat(descriptor), f"/proc/self/fd/{descriptor}"
            if stat.S_ISREG(status.st_mode) and (path := os.readlink(link)) not in files:
                files[path] = OutputFile(path, status.st_size, open(link, "rb"))  # noqa: SIM115
    return list(files.values())
