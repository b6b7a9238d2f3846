"""Thousands of workers under a stand-in raylet, for scales and faults that real Ray cannot give."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from harness.sandbox import wait_for

OVERFLOW = b"Token overflow detected at step 23. Current token count exceeds the limit.\n"
_HERE = Path(__file__).parent
_numbers = itertools.count(1)


class Worker(NamedTuple):
    pid: int
    actor_id: str
    worker_id: str
    out: Path
    err: Path


def append(path, content):
    with open(path, "ab") as file:
        file.write(content)


class SyntheticRaylet:
    """`flags` add to, or replace, the raylet's own. `wrapper` goes before its command."""

    def __init__(self, sandbox, wrapper=(), env=None, threshold=None, **flags):
        number = next(_numbers)
        self.sandbox, self._port = sandbox, 22000 + number
        self.session, self.node_id = f"session_2030-01-01_00-00-00_0_{number}", os.urandom(28).hex()
        self.session_dir = sandbox.dir / "ray" / self.session
        self.logs = self.session_dir / "logs"
        (self.logs / "events").mkdir(parents=True)
        start = f"Raylet of id, {self.node_id} started.\n"
        if threshold:
            start += f"MemoryMonitor initialized with usage threshold at {threshold} bytes\n"
        (self.logs / "raylet.out").write_text(start + "Current usage: 0 / 0.104858 GB\n")
        for name in ("raylet.err", "events/event_RAYLET.log"):
            (self.logs / name).touch()

        program, worker = sandbox.dir / "raylet", sandbox.dir / "synthetic-worker"
        if not program.exists():
            program.symlink_to(os.path.realpath(sys.executable))
            subprocess.run(["cc", "-o", worker, _HERE / "synthetic_worker.c"], check=True)
        flags = {
            "node_id": self.node_id,
            "session-name": self.session,
            "session_dir": self.session_dir,
            "log_dir": self.logs,
            "fallback_directory": self.session_dir,
            "node_ip_address": "127.0.0.1",
            "object_store_memory": 100 << 20,
            "metrics_export_port": 0,
            "stand_in_port": self._port,
            "stand_in_worker": worker,
        } | flags
        command = [program, "-IS", _HERE / "synthetic_raylet.py"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        self.process = sandbox.start(*wrapper, *command, env=env)
        wait_for(
            lambda: sandbox.listening(self._port) or self.process.poll(), "the stand-in raylet"
        )
        assert self.process.poll() is None, self.process.output

    def _ask(self, name, *arguments):
        with self.sandbox.connect(self._port, 300) as client, client.makefile("rw") as channel:
            channel.write(json.dumps([name, arguments]) + "\n")
            channel.flush()
            return json.loads(channel.readline())

    def add(self, count=1, actor_class="Env", mebibytes=0, busy=False, phase_mebibytes=0):
        """Start workers. The class may be any bytes, or None for task workers."""
        name = None if actor_class is None else os.fsdecode(actor_class)
        return [
            Worker(
                w["pid"],
                w["actor_id"],
                w["worker_id"],
                *(Path(f"{w['stem']}.{end}") for end in ("out", "err")),
            )
            for w in self._ask("add", count, name, mebibytes, busy, phase_mebibytes)
        ]

    def remove(self, workers):
        self._ask("remove", [worker.pid for worker in workers])
