"""What the snapshot says of real calls, to a sidecar with no privilege that starts mid-call."""

import json
import sys
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.exporter import MIB
from harness.sandbox import wait_for
from harness.users import NEEDS_ROOT, as_user, open_to_all_users
from ray_memory_exporter.why.agent_client import agent_environment

pytestmark = [pytest.mark.ray, pytest.mark.extended, NEEDS_ROOT]

RANKS = """
__name__ = "__main__"
@ray.remote(num_cpus=0)
class Rank:
    def __init__(self, rank): self.rank, self.kept = rank, []
    def hold(self, until):
        held = b"x" * (60 * MIB)
        while not os.path.exists(until): time.sleep(0.05)
    def sample(self): return [b"x" * (40 * MIB)]
    def leak(self): self.kept.append(b"x" * (MIB // 4))
ranks = [Rank.remote(rank) for rank in range(2)]
pids = ray.get([rank.__ray_call__.remote(lambda _: os.getpid()) for rank in ranks])
holding = [rank.hold.remote("go") for rank in ranks]
pids
"""


def test_a_late_sidecar_sees_ranks_together_what_stays_and_a_call_cut_short(sandbox):
    open_to_all_users(sandbox)
    user = ["unshare", "--mount", *as_user(1000, 100)]
    cluster = Cluster(sandbox, env=agent_environment({}), wrapper=user)
    pids = cluster.run(RANKS)
    watcher = sandbox.start(*user, sys.executable, Path(__file__).with_name("print_calls.py"))

    def sweeps(method):
        lines = watcher.output.split("\n")[:-1]
        return [[call for call in json.loads(line) if call["method"] == method] for line in lines]

    def ended(method):
        return [call for sweep in sweeps(method) for call in sweep if call["ended"]]

    holders = lambda: [c for s in sweeps("hold")[-1:] for c in s if c["rise"] > 50 * MIB]  # noqa: E731
    wait_for(lambda: len(holders()) == 2, "the running calls")
    running = sweeps("hold")[-1]
    assert sorted(call["rank"] for call in running) == ["0", "1"]
    (sandbox.dir / "go").touch()
    cluster.run("for _ in range(4): ray.get(ranks[0].sample.remote()); time.sleep(0.2)")
    cluster.run("ray.get([ranks[1].leak.remote() for _ in range(400)])")
    wait_for(lambda: sum(call["calls"] for call in ended("leak")) == 400, "every brief call")
    assert sum(call["kept"] for call in ended("leak")) == pytest.approx(100 * MIB, rel=0.1)
    assert sum(call["kept"] for call in ended("sample")) < 20 * MIB  # of 160 returned
    assert not ended("__init__")

    cluster.run("holding = [rank.hold.remote('never') for rank in ranks]")
    are_together = lambda: [c["joint_rise"] > 100 * MIB for c in sweeps("hold")[-1]] == [True] * 2  # noqa: E731
    wait_for(are_together, "the ranks' joint rise")
    sandbox.kill(pids[0])
    wait_for(lambda: len(sweeps("hold")[-1]) == 1, "the death")
    assert not any(call["ended"] for call in [s for s in sweeps("hold") if len(s) == 2][-1])
