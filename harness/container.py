"""Stand-in files for a container's cgroup, which follow the real memory of a sandbox's processes.

Ray and the exporter read them, so both see the same usage whatever else the machine runs.
"""

import contextlib
import re
import threading

LIMIT = 4 << 30


class Container:
    """`padding` is charged to it beside its processes' anonymous memory."""

    def __init__(self, sandbox, limit=LIMIT, interval=0.2):
        sandbox.run("mount", "-t", "tmpfs", "tmpfs", "/sys/fs/cgroup")
        self._folder, self._proc = sandbox.path("/sys/fs/cgroup"), sandbox.path("/proc")
        assert not list(self._folder.iterdir())
        (self._folder / "memory.max").write_text(f"{limit}\n")
        (self._folder / "memory.stat").write_text("inactive_file 0\nactive_file 0\n")
        (self._folder / "memory.events").write_text("oom_kill 0\n")
        self._interval = interval
        self.padding, self._done = 0, threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def held(self):
        total = 0
        for process in self._proc.glob("[0-9]*"):
            with contextlib.suppress(OSError, TypeError):
                total += int(re.search(r"RssAnon:\s+(\d+)", (process / "status").read_text())[1])
        return total << 10

    def _update(self):
        (self._folder / "new").write_text(f"{self.held() + self.padding}\n")
        (self._folder / "new").replace(self._folder / "memory.current")

    def _follow(self):
        while not self._done.wait(self._interval):
            self._update()

    def __enter__(self):
        self._update()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
