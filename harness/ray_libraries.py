"""Ordinary uses of Ray's own libraries, each repeated until it is killed.

python ray_libraries.py rllib|data|serve|train FOLDER
"""

import itertools
import sys
import time
import urllib.request

import numpy as np
import ray

MIB = 1 << 20


def report_progress(folder):
    with open(f"{folder}/rounds", "a") as rounds:
        rounds.write(".")


def rllib(folder):
    from ray.rllib.algorithms.ppo import PPOConfig

    algorithm = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=2)
        .training(train_batch_size_per_learner=1000, num_epochs=2)
        .build_algo()
    )
    while True:
        algorithm.train()
        report_progress(folder)


def data(folder):
    class Normalize:
        def __call__(self, batch):
            return {"data": batch["data"] / 255}

    while True:
        images = ray.data.range_tensor(12_000, shape=(64, 64), override_num_blocks=24)  # 375 MiB
        pool = ray.data.ActorPoolStrategy(size=2)
        kept = images.map_batches(Normalize, compute=pool, batch_size=250).materialize()
        for _ in kept.iter_batches(batch_size=500):
            pass
        del kept
        report_progress(folder)


def serve(folder):
    from ray import serve

    @serve.deployment(num_replicas=2)
    class Model:
        def __init__(self):
            self.weights = np.ones(64 * MIB // 8)
            self.cache = {}

        def __call__(self, number):
            self.cache[number % 400] = np.full(MIB // 32, number)
            return float(self.weights[number % 1000])

    @serve.deployment
    class Ingress:
        def __init__(self, model):
            self.model = model

        async def __call__(self, request):
            return await self.model.remote(int(request.query_params["number"]))

    serve.run(Ingress.bind(Model.bind()), name="shop")
    for number in itertools.count():
        urllib.request.urlopen(f"http://127.0.0.1:8000/?number={number}").read()
        time.sleep(0.1)
        if number % 20 == 0:
            report_progress(folder)


def train(folder):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    def loop():
        import torch
        from ray.train.torch import prepare_model
        from torch.utils.data import DataLoader, TensorDataset

        # The loader forks, and its forks hand their batches over in shared memory.
        samples = TensorDataset(torch.randn(8192, 4096), torch.randn(8192, 1))
        loader = DataLoader(
            samples, 512, num_workers=2, persistent_workers=True, multiprocessing_context="fork"
        )
        model = prepare_model(torch.nn.Linear(4096, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        while True:
            for inputs, targets in loader:
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(inputs), targets).backward()
                optimizer.step()
                time.sleep(0.2)
            report_progress(folder)

    TorchTrainer(
        loop, scaling_config=ScalingConfig(num_workers=2), run_config=RunConfig(storage_path=folder)
    ).fit()


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    ray.init(num_cpus=4, object_store_memory=200 * MIB, _temp_dir=f"{folder}/ray")
    {"rllib": rllib, "data": data, "serve": serve, "train": train}[name](folder)
