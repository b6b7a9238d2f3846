"""What a job on a cluster takes to each node, and how a process of ours is left there."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import socket
import subprocess
import sys
import zlib
from typing import Any, NamedTuple

from .triggers import CARRIER_VARIABLE, PLAN_VARIABLE

METADATA_KEY = "ray-memory-exporter"  # of a submitted job; it holds the plan's id
NAMESPACE = b"ray-memory-exporter"  # in Ray's key-value store
RPC_SECONDS = 5
OWN_LINE = "ray-memory-exporter: "  # as in support/text.py, which Python 3.9 cannot import
# With these, a process would count as part of a job.
_WORKERS_OWN = ("RAY_RAYLET_PID", "RAY_JOB_ID", "RANK", PLAN_VARIABLE, CARRIER_VARIABLE)
# The folder that holds this package. It is on the path only for as long as the import takes.
LIBRARY = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_MAIN = (
    "import importlib, sys; sys.path.insert(0, sys.argv[1]); "
    "module = importlib.import_module(sys.argv[2]); del sys.path[0]; module.main(*sys.argv[3:])"
)


class Plan(NamedTuple):
    """What every node is told of a run. Others can read it in Ray, so it holds no secret."""

    id: str
    program: str
    parcel: str  # the URI of this package, in Ray's store
    settings: str  # for each node's watcher
    has_agent: bool
    home: str  # the `place` of `run`
    supervisor: int  # the pids of `run` there
    watcher: int
    submission: str = ""  # Ray's id of a submitted job; empty for a driver that joins
    hostname: str = ""  # of `run`

    def encode(self) -> str:
        """Returns text with no `$`, which Ray would expand."""
        return base64.b64encode(zlib.compress(json.dumps(self).encode())).decode()

    @classmethod
    def decode(cls, text: str) -> Plan:
        return cls(*json.loads(zlib.decompress(base64.b64decode(text))))

    def key(self, *names: str) -> bytes:
        return "/".join((self.id, *names)).encode()

    def folder(self, session: str) -> str:
        """Returns where this machine's watcher works. Machines can share Ray's session folder."""
        return os.path.join(session, f"{outbox_name(self.id)}-{place()}")


class ThisNode(NamedTuple):
    """What a courier is told of the node on which it starts."""

    gcs: str
    node_id: str
    hostname: str
    session: str  # Ray's folder
    raylet: int
    watches: bool  # False where `run` itself sees the job's processes
    outbox: str = ""  # for the lead courier alone
    job_supervisor: int = 0  # the Ray actor whose descendants are a submitted job's command
    job_log: str = ""


def outbox_name(plan_id: str) -> str:
    return f"ray-memory-exporter-{plan_id}"


def receipt_uri(plan_id: str) -> str:
    """Returns the package whose upload says that `run` has the last reports.

    A package is all that a client of the dashboard can put into Ray's store.
    """
    return f"gcs://_ray_pkg_received{plan_id}.zip"


def place() -> str:
    """Returns a name that is the same for processes that see each other, and only for those."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            name = f"{boot.read()} {os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        name = socket.gethostname()
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def node_state(node_id: str, hostname: str, state: str, why: str = "", **more: Any) -> bytes:
    """Returns a node's entry in Ray's store: `starting`, `watched`, `finished` or `unwatched`."""
    facts = {"node_id": node_id, "hostname": hostname, "state": state, "why": why}
    return json.dumps(facts | more).encode()


def detach(module: str, *arguments: str) -> None:
    """Calls `main` of a module of run/cluster/, in a process that is no child of this one.

    Ray ends a worker's children and process group with the worker, and its killer chooses among
    workers only.
    """
    name = f"ray_memory_exporter.run.cluster.{module}"
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-c", _MAIN, LIBRARY, name, *arguments],
        env={name: value for name, value in os.environ.items() if name not in _WORKERS_OWN},
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
