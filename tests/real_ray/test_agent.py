"""The agent in real Ray actors."""

import json
import sys

import pytest

from harness.cluster import MINIMAL, NEWEST, Cluster
from ray_memory_exporter.actions.agent_client import agent_environment

pytestmark = pytest.mark.ray

POLICIES = """
import json, sys
from ray_memory_exporter.actions.guard.policy import restart_policy
print(json.dumps([restart_policy(int(pid), 30) for pid in sys.argv[1:]]))
"""


@pytest.mark.parametrize("version", [NEWEST, pytest.param(MINIMAL, marks=pytest.mark.slow)])
def test_it_tells_whether_ray_will_restart_an_actor(sandbox, version):
    cluster = Cluster(sandbox, version, env=agent_environment({}))
    plain = cluster.actor("plain", "Plain")["pid"]
    sandbox.kill(cluster.actor("hardy", "Hardy", max_restarts=3, max_task_retries=-1)["pid"])
    hardy = cluster.run("ray.get(hardy.who.remote())")["pid"]
    creates_an_actor = """
        import ray
        held.append(ray.remote(num_cpus=0)(type("Owned", (), {"__module__": "m"})).remote())
        ray.get(held[-1].__ray_ready__.remote())
    """
    cluster.in_actor("hardy", creates_an_actor)
    answers = sandbox.run(sys.executable, "-c", POLICIES, plain, hardy, cluster.driver.pid)
    assert json.loads(answers) == [[0, 0, 0, 0], [3, 1, -1, 1], None]
