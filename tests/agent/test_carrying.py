"""`make test-pythons` runs this on 3.9, where a courier must still say why there is no watcher."""

import subprocess

from harness.agent_jobs import PYTHON
from harness.sandbox import ROOT


def test_what_carries_a_job_loads_on_the_jobs_python():
    code = "import ray_memory_exporter.run.cluster.courier, ray_memory_exporter.agent.carry"
    subprocess.run([PYTHON, "-S", "-c", code], cwd=ROOT / "exporter", check=True)
