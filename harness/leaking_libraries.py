"""Jobs on Ray's libraries whose own code leaks, for the guard. Each fails at its first error.

python leaking_libraries.py rllib|serve|data FOLDER

Each goes on until a process that leaked has been replaced, and its successor has done some work.
"""

import os
import sys
import time
from collections import Counter

import numpy as np
import ray

MIB = 1 << 20
LEAKERS = 2


def is_done(work_by_pid, least):
    return sum(count >= least for count in work_by_pid.values()) > LEAKERS


def rllib():
    import gymnasium
    from ray.rllib.algorithms.ppo import PPOConfig

    class Recorded(gymnasium.Wrapper):
        def __init__(self, config=None):
            super().__init__(gymnasium.make("CartPole-v1"))
            self.frames = []

        def step(self, action):
            self.frames.append(np.full((84, 84, 4), 7, np.uint8))
            return self.env.step(action)

    config = PPOConfig().environment(Recorded).env_runners(num_env_runners=LEAKERS)
    algorithm = config.training(train_batch_size_per_learner=2000, num_epochs=1).build_algo()
    frames = {}
    while not is_done(frames, 2000):
        algorithm.train()
        frames |= algorithm.env_runner_group.foreach_env_runner(
            lambda runner: (os.getpid(), len(runner.env.unwrapped.get_attr("frames")[0])),
            local_env_runner=False,
        )


def serve():
    from ray import serve

    @serve.deployment(num_replicas=LEAKERS, ray_actor_options={"num_cpus": 0})
    class Model:
        def __init__(self):
            self.seen = []

        def __call__(self):
            self.seen.append(np.ones(MIB // 16))
            time.sleep(0.03)
            return os.getpid()

    serve.start(proxy_location="Disabled")
    handle, answers = serve.run(Model.bind(), name="shop", route_prefix=None), Counter()
    while not is_done(answers, 20):
        answers.update(each.result() for each in [handle.remote() for _ in range(4)])


def data():
    class Embed:
        def __init__(self):
            self.seen = []

        def __call__(self, batch):
            self.seen.append(np.ones(MIB // 4))
            time.sleep(0.2)
            return {"pid": [os.getpid()]}

    ray.data.DataContext.get_current().enable_progress_bars = False
    pool, batches = ray.data.ActorPoolStrategy(size=LEAKERS), Counter()
    rows = ray.data.range(10_000, override_num_blocks=1000).map_batches(
        Embed, batch_size=1, compute=pool
    )
    for batch in rows.iter_batches(batch_size=None):
        batches.update(batch["pid"])
        if is_done(batches, 20):
            return
    raise SystemExit("No actor was replaced.")


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    ray.init(
        num_cpus=3,
        object_store_memory=200 * MIB,
        include_dashboard=False,
        _temp_dir=f"{folder}/ray",
    )
    {"rllib": rllib, "serve": serve, "data": data}[name]()
