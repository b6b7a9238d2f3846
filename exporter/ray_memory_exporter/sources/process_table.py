"""The hot loop: every process's memory, at one small read for each that has not changed."""

import contextlib
import mmap
import os
import re
import time
from collections.abc import Mapping

from ray_memory_exporter.model.readings import SMALLEST_FORK, Process, User

_PAGE = mmap.PAGESIZE
FORKED_WITHOUT_EXEC = 0x40
_KERNEL_THREAD = 0x200000
_STATUS = re.compile(rb"\n(Uid|Gid|Groups|NSpid|VmHWM|RssShmem):([^\n]*)")
_MEMORY_CGROUP = re.compile(rb"^\d+:(?:[^:\n]*,)?memory(?:,[^:\n]*)?:([^\0\n]*)", re.MULTILINE)
_UNIFIED_CGROUP = re.compile(rb"^0::([^\0\n]*)", re.MULTILINE)
# A process can change its parent, name, user or cgroup without changing size. The young often do,
# so they are read in full each time; the rest take turns.
_YOUNG_SECONDS = 5.0
_TURNS = 64
# Working processes change their size a little all the time, which says nothing else about them.
_DRIFT_PAGES = (1 << 20) // _PAGE
# It ended in mid-read, or hidepid hides it.
_UNREADABLE = (
    FileNotFoundError,
    ProcessLookupError,
    PermissionError,
    ValueError,
    IndexError,
    OverflowError,
)


def read_small(path: str, dir_fd: int | None = None, size: int = 8192) -> bytes:
    fd = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
    try:
        return os.read(fd, size)
    finally:
        os.close(fd)


class _Entry:
    __slots__ = ("inode", "process", "sizes", "statm", "statm_path")

    def __init__(self, name: str, inode: int) -> None:
        self.inode = inode
        self.statm_path: str | None = f"{name}/statm"  # None for a kernel thread
        self.statm = b""
        self.sizes: list[bytes] = []  # the fields of statm, when it was last read with the rest
        self.process: Process | None = None


class ProcessTable:
    def __init__(self, path: str) -> None:
        self._path = path
        self._ticks_per_second = os.sysconf("SC_CLK_TCK")
        self._entries: dict[str, _Entry] = {}
        self._users: dict[User, User] = {}
        self._sweeps = 0
        # Forks and their parents, whose page faults can move while their sizes do not.
        self._related: set[int] = set()

    def read(self) -> Mapping[int, Process]:
        root = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return self._sweep(root)
        finally:
            os.close(root)

    def _sweep(self, root: int) -> dict[int, Process]:
        self._sweeps += 1
        turn = self._sweeps % _TURNS
        young = time.clock_gettime(time.CLOCK_BOOTTIME) - _YOUNG_SECONDS
        is_copy = os.stat(".", dir_fd=root).st_size > 0  # of /proc; its files change in place
        known, entries, processes = self._entries, {}, {}
        related, self._related = self._related, set()
        with os.scandir(root) as listing:
            found = [(each.name, each.inode()) for each in listing if each.name.isdigit()]
        for name, inode in found:
            entry = known.get(name)
            # The kernel gives a reused pid a new inode, which saves reading every start time.
            if entry is None or entry.inode != inode:
                entry = _Entry(name, inode)
            entries[name] = entry
            if entry.statm_path is None:
                continue
            try:
                statm = read_small(entry.statm_path, root, 128)
                process = entry.process
                if process is None or process.key[1] > young or inode % _TURNS == turn or is_copy:
                    process = self._reread(root, name, entry, statm, None)
                elif process.key[0] in related:
                    process = self._reread(root, name, entry, statm, process)
                elif statm != entry.statm:
                    drifted = _drifted(entry, process, statm)
                    process = drifted or self._reread(root, name, entry, statm, process)
            except _UNREADABLE:
                continue
            if process is not None:
                processes[process.key[0]] = process
        self._entries = entries
        return processes

    def _reread(
        self, root: int, name: str, entry: _Entry, statm: bytes, before: Process | None
    ) -> Process | None:
        head, _, tail = read_small(f"{name}/stat", root).rpartition(b") ")
        stat, sizes = tail.split(b" ", 26), statm.split(b" ", 4)
        flags = int(stat[6])
        if flags & _KERNEL_THREAD:
            entry.statm_path = None
        if flags & _KERNEL_THREAD or (stat[0] in b"ZX" and stat[17] == b"1"):
            entry.process = None
            return None
        # `stat` is read later: if the process exec'd in between, `statm` is still its parent's.
        anonymous = int(sizes[1]) - int(sizes[2])
        if anonymous > 2 * int(stat[21]) and int(sizes[0]) * _PAGE != int(stat[20]):
            anonymous = int(stat[21])
        anonymous *= _PAGE
        pid = int(name)
        key = (pid, int(stat[19]) / self._ticks_per_second)
        if before is not None and before.key != key:
            before = None
        if before is None or sizes[2] != entry.sizes[2]:
            status = dict(_STATUS.findall(read_small(f"{name}/status", root)))
            shared = _kibibytes(status.get(b"RssShmem"))
            peak = _kibibytes(status.get(b"VmHWM")) - int(sizes[2]) * _PAGE
            pids = status.get(b"NSpid", b"").split() or [name.encode()]
            ray_pid, user = int(pids[-1]), self._user(status)
            if before is None:
                cgroup = self._cgroup(root, name)
                namespace = self._pid_namespace(root, name, cgroup) if len(pids) > 1 else ""
            else:
                cgroup, namespace = before.cgroup, before.pid_namespace
        else:
            ray_pid, user, shared, peak = (
                before.ray_pid,
                before.user,
                before.shared,
                before.peak_anonymous,
            )
            cgroup, namespace = before.cgroup, before.pid_namespace
        entry.statm, entry.sizes = statm, sizes
        entry.process = Process(
            key=key,
            parent=int(stat[1]),
            name=os.fsdecode(head.partition(b"(")[2]),
            anonymous=anonymous,
            ray_pid=ray_pid,
            shared=shared,
            pid_namespace=namespace,
            cgroup=cgroup,
            user=user,
            forked=bool(flags & FORKED_WITHOUT_EXEC),
            image=int(stat[25]),  # the stack's address, drawn at random by each exec
            faulted=(int(stat[7]) + int(stat[9])) * _PAGE,
            peak_anonymous=max(peak, anonymous),
        )
        if entry.process.forked and anonymous >= SMALLEST_FORK:
            self._related |= {pid, entry.process.parent}
        return entry.process

    def _user(self, status: dict[bytes, bytes]) -> User:
        # The real ids: a set-uid program's command line and environment are its caller's.
        uid, gid = (int(status.get(field, b"0").split()[0]) for field in (b"Uid", b"Gid"))
        user = User(uid, gid, tuple(map(int, status.get(b"Groups", b"").split())))
        if len(self._users) > 1000:
            self._users.clear()
        return self._users.setdefault(user, user)

    @staticmethod
    def _cgroup(root: int, name: str) -> str:
        with contextlib.suppress(FileNotFoundError):
            lines = read_small(f"{name}/cgroup", root)
            if match := _MEMORY_CGROUP.search(lines) or _UNIFIED_CGROUP.search(lines):
                return os.fsdecode(match[1])
        return ""

    @staticmethod
    def _pid_namespace(root: int, name: str, cgroup: str) -> str:
        try:
            return os.readlink(f"{name}/ns/pid", dir_fd=root)
        except OSError:
            return f"cgroup:{cgroup}"  # Out of reach; a container has one of each.


def _drifted(entry: _Entry, before: Process, statm: bytes) -> Process | None:
    """Returns the process at its new size, or None if it may have changed in more than that."""
    _, resident, shared, text, _ = statm.split(b" ", 4)
    _, old_resident, old_shared, old_text, _ = entry.sizes
    pages = int(resident)
    if shared != old_shared or text != old_text or abs(pages - int(old_resident)) > _DRIFT_PAGES:
        return None
    if before.forked:  # Its faults tell what it inherited.
        return None
    anonymous = (pages - int(shared)) * _PAGE
    entry.statm = statm
    entry.process = before._replace(anonymous=anonymous)
    return entry.process


def _kibibytes(field: bytes | None) -> int:
    return int(field.split()[0]) << 10 if field else 0
