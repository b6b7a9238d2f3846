"""Two ranks that train until Ray kills: rank 0 or both save more each time, or rank 0 leaks."""

import itertools
import sys
import time

import ray

MIB = 1 << 20


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, rank):
        self.rank, self.kept = rank, [b"w" * (100 + 150 * rank) * MIB]

    def update(self, leaks):
        self.kept.append(b"k" * (50 * MIB if leaks and self.rank == 0 else 0))
        batch = b"b" * 80 * MIB
        time.sleep(0.5)
        return len(batch)

    def save_checkpoint(self, mebibytes, savers):
        state = b"s" * (mebibytes * MIB if self.rank < savers else 0)
        time.sleep(1.5)
        return len(state)


folder, leaks, savers = sys.argv[1], sys.argv[2] == "leak", 1 + (sys.argv[2] == "together")
ray.init(
    "local", num_cpus=1, object_store_memory=80 * MIB, include_dashboard=False, _temp_dir=folder
)
ranks = [Worker.options(runtime_env={"env_vars": {"RANK": str(n)}}).remote(n) for n in range(2)]
for step in itertools.count(1):
    for _ in range(3):
        ray.get([rank.update.remote(leaks) for rank in ranks])
        time.sleep(0.3)
    mebibytes = 300 if leaks else 500 * step // savers
    ray.get([rank.save_checkpoint.remote(mebibytes, savers) for rank in ranks])
