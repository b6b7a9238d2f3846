"""A real Ray cluster on two machines, `head` and `far`, and a `laptop` to submit from.

Each machine is a sandbox. Veth pairs join the head to the other two, and nothing else can be
reached. Ray runs on both nodes with this package hidden from it, and they share none of its files.
"""

import contextlib
import os
from pathlib import Path

import pytest

from harness.cluster import NEWEST, ray_python
from harness.container import Container
from harness.sandbox import ROOT, Sandbox

HEAD, FAR = "10.77.0.1", "10.77.0.2"
GCS, DASHBOARD = f"{HEAD}:6379", "http://10.77.1.1:8265"
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0123456789abcdef"}
# So that the head misses a dead node after 4 s, and not after 20.
_HEALTH_CHECKS = {
    "RAY_health_check_initial_delay_ms": 0,
    "RAY_health_check_period_ms": 1000,
    "RAY_health_check_failure_threshold": 4,
}


class TwoNodes:
    """Tasks and actors reach a node through its resource, `head` or `far`.

    `far_limit` puts the far node in a `Container` of that size, where Ray kills for memory.
    """

    def __init__(self, version=NEWEST, dashboard=True, far_limit=None, far_joins=True):
        if os.geteuid():
            pytest.skip("needs root to join two network namespaces")
        self.python = ray_python(version)
        self._exits = contextlib.ExitStack()
        self._options = dashboard, far_limit, far_joins

    def __enter__(self):
        dashboard, far_limit, far_joins = self._options
        with contextlib.ExitStack() as exits:
            self.head, self.far, self.laptop = (exits.enter_context(Sandbox()) for _ in range(3))
            self.ray_folder = self.head.dir / "ray"  # Each machine has its own at this path.
            self.ray_folder.mkdir()
            (hosts := self.head.dir / "hosts").write_text(
                f"127.0.0.1 localhost\n{HEAD} head\n{FAR} far\n"
            )
            for machine in self.head, self.far, self.laptop:
                machine.env |= TOKEN
                machine.env["PATH"] = f"{Path(self.python).parent}:{machine.env['PATH']}"
                machine.run("mount", "--bind", hosts, "/etc/hosts")
                if machine is not self.head:
                    machine.run("mount", "-t", "tmpfs", "tmpfs", self.ray_folder)
            self._join(self.far, "far", "10.77.0")
            self._join(self.laptop, "laptop", "10.77.1")
            if far_limit:
                exits.enter_context(Container(self.far, far_limit, 0.1))
            flags = ["--dashboard-host=0.0.0.0"] if dashboard else ["--include-dashboard=false"]
            self._start("head", HEAD, "--head", f"--temp-dir={self.ray_folder}", *flags)
            if far_joins:
                self.start_far()
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    def start_far(self):
        self._start("far", FAR, f"--address={GCS}")

    def kill_far(self):
        """Ends all its processes at once, as a loss of power would."""
        self.far.kill(-1)

    def leftovers(self):
        """The processes and files of ours on the two nodes, other than in Ray's cache."""
        found = []
        for machine in self.head, self.far:
            for name in machine.path("/proc").glob("[0-9]*/comm"):
                with contextlib.suppress(OSError):
                    found += [str(name)] * (name.read_text() == "memory-exporter\n")
            for folder in machine.path(self.ray_folder), machine.dir:
                for parent, folders, files in os.walk(folder):
                    folders[:] = [each for each in folders if each != "runtime_resources"]
                    ours = (each for each in (*folders, *files) if "memory-exporter" in each)
                    found += [f"{parent}/{each}" for each in ours]
        return found

    def _join(self, other, link, network):
        ends = f"{link} netns {self.head.init_pid} type veth peer name head netns {other.init_pid}"
        if os.system(f"ip link add {ends}"):
            pytest.skip("needs iproute2, and a kernel with veth")
        for machine, name, host in (self.head, link, 1), (other, "head", 2):
            address = f"ip address add {network}.{host}/24 dev {name}"
            machine.run("sh", "-c", f"{address} && ip link set {name} up")

    def _start(self, name, address, *flags):
        hide = f'hostname {name} && mount -t tmpfs tmpfs "{ROOT}/exporter" && exec "$@"'
        getattr(self, name).run(
            *("unshare", "--mount", "--uts", "sh", "-c", hide, "sh", "ray", "start", *flags),
            f"--node-ip-address={address}",
            f'--resources={{"{name}": 100}}',
            "--num-cpus=0",
            "--object-store-memory=80000000",
            env=_HEALTH_CHECKS,
            timeout=180,
        )
