"""Opens paths that another process chose.

Any local user can start a `raylet` whose flags point anywhere. So a path is resolved inside that
process's own root, nothing is opened that its user could not open, and only plain files are read.
"""

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ray_memory_exporter.model.readings import User

_HAS_DIR_FD = os.open in os.supports_dir_fd  # not on Windows
_DIRECTORY = getattr(os, "O_DIRECTORY", 0)
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_HANDLE = getattr(os, "O_PATH", os.O_RDONLY) | _DIRECTORY
_READ = os.O_RDONLY | _NO_FOLLOW | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_MAX_LINKS = 16
_MAY_READ, _MAY_ENTER = 4, 1

SELF = User(os.geteuid(), os.getegid()) if hasattr(os, "geteuid") else User()


class NotPlainFile(OSError):
    pass


class File(NamedTuple):
    fd: int
    status: os.stat_result

    def read(self, offset: int, size: int) -> bytes:
        os.lseek(self.fd, offset, os.SEEK_SET)
        return os.read(self.fd, size)


def _require(user: User, status: os.stat_result, permission: int) -> None:
    if user.uid in (0, SELF.uid):
        return  # The kernel's check of the exporter is then at least as strict.
    in_group = status.st_gid == user.gid or status.st_gid in user.groups
    shift = 6 if status.st_uid == user.uid else 3 if in_group else 0
    if not status.st_mode >> shift & permission:
        raise PermissionError(errno.EACCES, f"uid {user.uid} may not read it")


class Folder:
    """An open directory, which stays readable after the process that led to it has ended."""

    _fd: int | None = None

    def __init__(self, fd: int | None, path: str, user: User) -> None:
        self._fd, self.path, self.user = fd, path, user
        self._status = self.stat(".")

    def __del__(self) -> None:
        # Closed only when no thread, however long it hangs, can still use the descriptor.
        if self._fd is not None:
            os.close(self._fd)

    @classmethod
    def open(cls, path: str, root: str = "/", user: User = SELF) -> "Folder":
        return cls._resolve(path, root, user, to_file=False)[0]

    @classmethod
    def read_path(cls, path: str, root: str = "/", user: User = SELF, limit: int = 65536) -> bytes:
        """Read a small file, following links but never out of `root`."""
        folder, name = cls._resolve(path, root, user, to_file=True)
        return folder.read(name, limit)

    @classmethod
    def _resolve(cls, path: str, root: str, user: User, to_file: bool) -> tuple["Folder", str]:
        if not _HAS_DIR_FD:
            path, name = os.path.split(path) if to_file else (path, "")
            return cls(None, path, user), name
        trail = [cls(os.open(root, _HANDLE), "/", user)]
        pending, links = path.split("/")[::-1], 0
        while pending:
            name = pending.pop()
            if name == "..":
                del trail[max(1, len(trail) - 1) :]
            elif name in ("", "."):
                continue
            elif stat.S_ISLNK(trail[-1].stat(name).st_mode):
                if (links := links + 1) > _MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                target = os.readlink(name, dir_fd=trail[-1]._fd)
                pending += target.split("/")[::-1]
                if target.startswith("/"):
                    del trail[1:]
            elif to_file and not pending:
                return trail[-1], name
            else:
                trail.append(trail[-1].child(name))
        return trail[-1], ""

    def _at(self, name: str) -> str:
        return name if self._fd is not None else os.path.join(self.path, name)

    def child(self, name: str) -> "Folder":
        path = os.path.join(self.path, name)
        if self._fd is None:
            return Folder(None, path, self.user)
        folder = Folder(os.open(name, _HANDLE | _NO_FOLLOW, dir_fd=self._fd), path, self.user)
        _require(self.user, folder._status, _MAY_ENTER)
        return folder

    @property
    def identity(self) -> tuple[int, int]:
        return self._status.st_dev, self._status.st_ino

    @property
    def reopen_path(self) -> str:
        """A path to this very directory, for calls that take no descriptor. Linux only."""
        return f"/proc/self/fd/{self._fd}"

    def stat(self, name: str) -> os.stat_result:
        return os.stat(self._at(name), dir_fd=self._fd, follow_symlinks=False)

    def space(self) -> tuple[int, int]:
        """Available bytes and capacity as Ray reads them: root's reserve counts as used."""
        if self._fd is None:
            import shutil

            usage = shutil.disk_usage(self.path)
            return usage.free, usage.total
        status = os.statvfs(self._fd)
        return status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize

    def entries(self) -> Iterator[os.DirEntry[str]]:
        if self._fd is None:
            yield from os.scandir(self.path)
            return
        fd = os.open(".", os.O_RDONLY | _DIRECTORY, dir_fd=self._fd)
        try:
            _require(self.user, os.fstat(fd), _MAY_READ)
            with os.scandir(fd) as listing:
                yield from listing
        finally:
            os.close(fd)

    @contextmanager
    def file(self, name: str) -> Iterator[File]:
        # Looked at before it is opened too, since merely opening a device can act on it.
        _require_plain(self.stat(name))
        fd = _open_to_read(self._at(name), self._fd)
        try:
            status = os.fstat(fd)
            _require_plain(status)
            _require(self.user, status, _MAY_READ)
            yield File(fd, status)
        finally:
            os.close(fd)

    def read(self, name: str, limit: int = 65536) -> bytes:
        with self.file(name) as file:
            return os.read(file.fd, limit)


def _open_to_read(path: str, dir_fd: int | None) -> int:
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        # Held by `os.open`, a log could not be renamed, and its writer's rotation would fail.
        share_read_write_delete = 7
        handle = _winapi.CreateFile(
            path, _winapi.GENERIC_READ, share_read_write_delete, 0, _winapi.OPEN_EXISTING, 0, 0
        )
        return msvcrt.open_osfhandle(handle, os.O_RDONLY)
    return os.open(path, _READ, dir_fd=dir_fd)


def _require_plain(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise NotPlainFile(errno.EINVAL, "not a plain file")
