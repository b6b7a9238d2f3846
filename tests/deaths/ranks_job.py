"""Two ranks that train until Ray kills: rank 0 either saves more each time, or leaks."""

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
        self.kept.append(b"k" * 50 * MIB * (leaks and self.rank == 0))
        batch = b"b" * 80 * MIB
        time.sleep(0.5)
        return len(batch)

    def save_checkpoint(self, mebibytes):
        state = b"s" * mebibytes * MIB * (self.rank == 0)
        time.sleep(1.5)
        return len(state)


folder, leaks = sys.argv[1], sys.argv[2] == "leak"
ray.init(
    "local", num_cpus=1, object_store_memory=80 * MIB, include_dashboard=False, _temp_dir=folder
)
ranks = [Worker.options(runtime_env={"env_vars": {"RANK": str(n)}}).remote(n) for n in range(2)]
for step in itertools.count(1):
    for _ in range(3):
        ray.get([rank.update.remote(leaks) for rank in ranks])
        time.sleep(0.3)
    ray.get([rank.save_checkpoint.remote(300 if leaks else 300 * step) for rank in ranks])
