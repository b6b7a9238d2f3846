"""`make test-cuda`: a rank whose tensors stand out, on real Ray and PyTorch's real allocator."""

import pytest

from harness import cuda
from harness.run import Run

pytestmark = pytest.mark.gpu

JOB = """
import sys, time, ray
@ray.remote(num_cpus=0, num_gpus=0.25)
class Trainer:
    def load(self, kept, cached):
        import torch
        self.kept = torch.empty(kept << 30, dtype=torch.uint8, device="cuda")
        torch.empty(cached << 30, dtype=torch.uint8, device="cuda")
    def step(self):
        time.sleep(1)
ray.init(num_cpus=0, num_gpus=1, include_dashboard=False, _temp_dir=sys.argv[1],
         object_store_memory=80 << 20)
ranks = [Trainer.options(runtime_env={"env_vars": {"RANK": str(n)}}).remote() for n in range(3)]
ray.get([rank.load.remote(*sizes) for rank, sizes in zip(ranks, [(2, 12), (6, 0), (2, 0)])])
for _ in range(35):
    ray.get([rank.step.remote() for rank in ranks])
"""


def test_the_rank_with_more_tensors_is_named_and_not_the_one_with_a_large_cache(sandbox):
    sandbox.env |= cuda.stand_in(sandbox.dir)
    (job := sandbox.dir / "job.py").write_text(JOB)
    run = Run(sandbox, (cuda.PYTHON, job, sandbox.dir / "ray"))
    assert run.wait() == 0, run.process.output
    found = [
        (o["rank"], o["is_on_gpu"], o["bytes"], o["peer_bytes"]) for o in run.report["outliers"]
    ]
    assert found == [("1", True, 6 << 30, 2 << 30)], run.process.output
    assert any("holds 6.00 GiB of GPU tensors" in line for line in run.said)
