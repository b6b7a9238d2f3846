"""A made-up /proc and /sys, for machines and cgroups that cannot be had for real."""

import mmap
import os
import shutil

from harness.exporter import Scrape
from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.settings import Settings
from ray_memory_exporter.support.clock import SYSTEM_CLOCK
from ray_memory_exporter.views.metrics import render

GIB = 1 << 30
TOTAL = 1480 * GIB + 7168


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.fsencode(str(content)))


class FixtureTree:
    def __init__(self, folder, clock=SYSTEM_CLOCK, **settings):
        self._clock, self._settings = clock, settings
        self.folder, self.proc, self.sys = folder, folder / "proc", folder / "sys"
        self._monitor = None
        self.memory(used=100 * GIB)
        self.kernel_kills(7)
        write(self.proc / "stat", "cpu 0\nbtime 1700000000\n")

    def restart_exporter(self):
        self._monitor = None

    def memory(self, used):
        sizes = f"MemTotal: {TOTAL >> 10} kB\nMemAvailable: {TOTAL - used >> 10} kB\n"
        write(self.proc / "meminfo", sizes)

    def kernel_kills(self, count):
        write(self.proc / "vmstat", f"pgfault 1\noom_kill {count}\n")

    def cgroup(self, version, path, limit=None, charged=0, kills=0, mount=None):
        """A quarter of `charged` is inactive cache and an eighth is active cache."""
        top = mount or self.sys / "fs/cgroup"
        inactive, active = charged // 4, charged // 8
        if version == 2:
            write(top / "cgroup.controllers", "memory")
            files = {
                "memory.max": limit or "max",
                "memory.current": charged,
                "memory.stat": f"anon 1\ninactive_file {inactive}\nactive_file {active}\n",
                "memory.events": f"oom 9\noom_kill {kills}\noom_group_kill 0\n",
            }
        else:
            top /= "memory"
            if path != "/" and not top.exists():
                self.cgroup(1, "/", mount=mount)
            files = {
                "memory.limit_in_bytes": limit or 9223372036854771712,
                "memory.usage_in_bytes": charged,
                "memory.stat": f"total_rss {charged // 2}\ntotal_cache {charged // 2 - 4096}\n"
                f"total_inactive_file {inactive}\ntotal_active_file {active}\n",
                "memory.oom_control": f"oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n",
            }
        for name, content in files.items():
            write(top / path.lstrip("/") / name, content)
        return top / path.lstrip("/")

    def process(
        self, pid, name, *command, size=0, cgroup="0::/", env=(), inner_pid=None, start=5, parent=1
    ):
        home, pages = self.proc / str(pid), size // mmap.PAGESIZE
        stat = ["S", parent, *[0] * 15, 1, 0, start, size, pages, *[0] * 30]
        write(home / "stat", f"{pid} ({name}) {' '.join(map(str, stat))}\n")
        write(home / "statm", f"{pages} {pages} 0 0 0 0 0\n")
        ids = f"Uid:\t{os.geteuid()}\nGid:\t{os.getegid()}\nNSpid:\t{pid}\t{inner_pid or ''}\n"
        write(home / "status", f"Name:\tx\n{ids}")
        write(home / "cmdline", "\0".join(command or [name]) + "\0")
        write(home / "environ", "\0".join(env))
        write(home / "cgroup", f"{cgroup}\n")
        (home / "root").mkdir(exist_ok=True)
        return home

    def raylet(self, pid=100, log="", old=False, **fields):
        """Returns its own root folder."""
        flags = [f"--session_dir=/tmp/ray/session_{pid}", *([] if old else [f"--node_id={pid:x}"])]
        root = self.process(pid, "raylet", "raylet", *flags, **fields) / "root"
        write(root / f"tmp/ray/session_{pid}/logs/raylet.out", log)
        write(root / f"tmp/ray/session_{pid}/logs/events/event_RAYLET.log", "")
        return root

    def end(self, pid):
        shutil.rmtree(self.proc / str(pid))

    def scrape(self, gpu=False):
        settings = {"procfs": str(self.proc), "sysfs": str(self.sys), **self._settings}
        collectors = frozenset({"memory", "processes", "logs", *["gpu"] * gpu})
        self._monitor = self._monitor or Monitor(
            Settings(collectors=collectors, **settings), clock=self._clock
        )
        return Scrape(render(*self._monitor.read_once()))
