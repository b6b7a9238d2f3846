"""python library_job.py LIBRARY FOLDER: it runs a user's code that spikes 120 MiB."""

import sys
import time
from pathlib import Path

import ray


def spike():
    held = b"x" * (120 << 20)
    time.sleep(0.4)
    return len(held)


def data():
    def decode(batch):
        return spike() and batch

    class Embed:
        def __call__(self, batch):
            return spike() and batch

    rows = ray.data.range(3, override_num_blocks=3).materialize().map_batches(decode).materialize()
    rows.map_batches(Embed, concurrency=1).materialize()


def serve():
    from ray import serve

    @serve.deployment
    class Model:
        def predict(self):
            return spike()

    handle = serve.run(Model.bind(), name="shop")
    for _ in range(4):
        handle.predict.remote().result()


def tune():
    from ray import tune

    def objective(config):
        for _ in range(4):
            tune.report({"size": spike()})

    tune.Tuner(objective).fit()


def train():
    from ray import train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def fit_model():
        for _ in range(4):
            train.report({"size": spike()})

    DataParallelTrainer(fit_model, scaling_config=train.ScalingConfig(num_workers=1)).fit()


library, folder = sys.argv[1:]
ray.init(num_cpus=2, object_store_memory=200 << 20, include_dashboard=False, _temp_dir=folder)
globals()[library]()
Path(folder, "done").touch()
time.sleep(600)
