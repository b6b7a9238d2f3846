"""Ray's own libraries at work, and what Ray says of their actors."""

import json
from pathlib import Path

from harness.sandbox import ROOT, wait_for

PYTHON = ROOT / ".tools/workloads/bin/python"
NOT_INSTALLED = "needs Ray's libraries: `make .tools/workloads/.done` installs them"
_SCRIPT = Path(__file__).with_name("ray_libraries.py")
_DASHBOARD_PORT = 8265


class Workload:
    """One library at work on a cluster of its own."""

    def __init__(self, sandbox, library):
        assert PYTHON.exists(), f"This {NOT_INSTALLED}"
        self.sandbox = sandbox
        (sandbox.dir / "rounds").touch()
        environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        self.driver = sandbox.start(PYTHON, _SCRIPT, library, sandbox.dir, env=environment)
        wait_for(lambda: self.rounds, f"{library} to get going", 600, 1)

    @property
    def rounds(self):
        assert self.driver.poll() is None, self.driver.output
        return len((self.sandbox.dir / "rounds").read_text())

    def actors(self):
        """What Ray says of each actor that it has had, by id."""
        token = (self.sandbox.dir / ".ray/auth_token").read_text().strip()  # from `ray.init`
        headers = {"User-Agent": "accuracy", "Authorization": f"Bearer {token}"}
        response = self.sandbox.http(_DASHBOARD_PORT, "/api/v0/actors?limit=10000", headers=headers)
        assert response.status == 200, response.body
        rows = json.loads(response.body)["data"]["result"]["result"]
        return {row["actor_id"]: row for row in rows}


def identity(row):
    """The labels that a row of the State API calls for."""
    return {
        "actor_id": row["actor_id"],
        "pid": str(row["pid"]),
        "node_id": row["node_id"],
        "group": row["class_name"],
        "actor_name": row["name"],
        "ray_job": row["job_id"],
    }
