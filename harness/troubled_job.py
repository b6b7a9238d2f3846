"""A Ray job with one trouble after another, each of which it begins at a line on a named pipe.

python troubled_job.py RAY_FOLDER PIPE
"""

import sys
import time

import ray

MIB, GIB = 1 << 20, 1 << 30


def on_gpu(gib):
    return __import__("torch").empty(int(gib * GIB) // 4, device="cuda")


@ray.remote(num_cpus=0, num_gpus=0.5)
class Engine:
    def start(self):
        self.cache = on_gpu(46)


@ray.remote(num_cpus=0, num_gpus=0.5)
class Trainer:
    def load(self):
        self.weights = on_gpu(10)

    def find_batch_size(self):
        try:
            on_gpu(120)
        except __import__("torch").OutOfMemoryError:
            time.sleep(1)

    def update_actor(self, gib):
        activations = on_gpu(gib)
        time.sleep(1)
        del activations

    def save_checkpoint(self, mib):
        state = b"x" * (mib * MIB)
        time.sleep(1.5)
        del state


@ray.remote(num_cpus=0)
class Env:
    def __init__(self):
        self.episodes = []

    def step(self, mib):
        self.episodes.append(b"x" * (mib * MIB))
        time.sleep(0.4)


def main(folder, pipe):
    ray.init(
        num_cpus=0,
        num_gpus=1,
        object_store_memory=100 * MIB,
        include_dashboard=False,
        _temp_dir=folder,
    )
    engine, trainer, envs = Engine.remote(), Trainer.remote(), [Env.remote() for _ in range(3)]
    ray.get([engine.start.remote(), trainer.load.remote(), *(e.step.remote(30) for e in envs)])
    print("ready", flush=True)
    with open(pipe) as orders:
        orders.readline()
        ray.get(trainer.find_batch_size.remote())
        for step in range(8):
            ray.get(trainer.update_actor.remote(8 + 2 * step))
            ray.get(trainer.save_checkpoint.remote(200 + 70 * step))
            time.sleep(2)
        orders.readline()
        trainer.update_actor.remote(24)
        orders.readline()
        for _ in range(150):
            ray.wait([envs[0].step.remote(7), *(e.step.remote(0) for e in envs[1:])], num_returns=3)
        orders.readline()


if __name__ == "__main__":
    main(*sys.argv[1:])
