"""How much `run` slows a training step, on Ray and PyTorch's real allocator with the stand-in GPU.

python -m benchmarks.gpu_step [SECONDS [MICRO_BATCHES...]]

No kernel takes any time there, so a step is only the work of the CPU, which is what the agent can
delay. Actors with and without the agent take turns, so that both see the same machine.
"""

import json
import random
import statistics
import sys

from harness import cuda
from harness.run import Run
from harness.sandbox import Sandbox

JOB = """
import json, random, sys, time, ray

@ray.remote(num_cpus=0, num_gpus=0.1)
class Trainer:
    def __init__(self):
        import torch
        layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, dropout=0, batch_first=True)
        self.model = torch.nn.TransformerEncoder(layer.cuda(), 24)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.batch = torch.empty(2, 128, 1024, device="cuda")

    def step(self, micro_batches):
        for _ in range(micro_batches):
            self.model(self.batch).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def has_agent(self):
        return hasattr(sys, "_ray_memory_agent")

ray.init(num_cpus=0, num_gpus=1, object_store_memory=100 << 20, include_dashboard=False,
         _temp_dir=sys.argv[2])
plain = Trainer.options(runtime_env={"env_vars": {"PYTHONPATH": "/nowhere"}})
actors = [kind.remote() for kind in (Trainer, plain, plain, Trainer) * 2]
actors = [actors[index] for index in (0, 3, 4, 7, 1, 2, 5, 6)]
assert ray.get([each.has_agent.remote() for each in actors]) == [True] * 4 + [False] * 4
results = {}
for size in map(int, sys.argv[3:]):
    ray.get([each.step.remote(size) for each in actors * 10])
    rounds, end = results.setdefault(size, []), time.monotonic() + float(sys.argv[1])
    while time.monotonic() < end:
        rounds.append([0] * 8)
        for index in random.sample(range(8), 8):
            began = time.perf_counter()
            ray.get(actors[index].step.remote(size))
            rounds[-1][index] = time.perf_counter() - began
print("results", json.dumps(results))
"""


def main(seconds=45, *sizes):
    with Sandbox() as sandbox:
        sandbox.env |= cuda.stand_in(sandbox.dir)
        job = cuda.PYTHON, "-c", JOB, seconds, sandbox.dir / "ray", *(sizes or (1, 4))
        results = json.loads(Run(sandbox, job).wait_for(r"results (.*)\n", 3600)[1])
    for size, rounds in results.items():
        print(f"\nMicro-batches in a step: {size}.")
        report(rounds)


def report(rounds):
    ratios = [sum(each[:4]) / sum(each[4:]) for each in rounds]
    again = sorted(statistics.median(random.choices(ratios, k=len(ratios))) for _ in range(1000))
    steps = [statistics.median(times) * 1000 for times in zip(*rounds, strict=True)]
    print(f"{len(rounds)} rounds. Each actor's median step in ms, the first four with the agent:")
    print(*(f"{each:.2f}" for each in steps))
    print(
        f"The agent slows a step by {statistics.median(ratios) - 1:.2%}"
        f" (95% interval {again[25] - 1:.2%} to {again[-26] - 1:.2%})."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
